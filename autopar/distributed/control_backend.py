"""The control group as a process group, for the parts of torch that need one: `Join` and distributed checkpoints."""

import functools
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar._torch.groups import register_as_made
from autopar.distributed.control_group import ControlGroup

_REDUCTIONS: dict[str, Any] = {"SUM": torch.add, "MAX": torch.maximum, "MIN": torch.minimum}


class ControlBackend(dist.ProcessGroup):
    """Has the collectives that those use, on dense CPU tensors. Each is over when its call returns."""

    def __init__(self, control_group: ControlGroup) -> None:
        super().__init__(control_group.tree.rank, control_group.tree.size)  # type: ignore[call-arg, arg-type]
        self._control_group = control_group
        self._user: threading.Thread | None = None
        register_as_made(self, control_group.ranks, "autopar")

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        """`Join` counts the ranks with it. One that waits for the count has run out, and so is in no hurry."""
        (x,), mirror = tensors, self._control_group.mirror
        name = next(name for name in _REDUCTIONS if options.reduceOp == getattr(dist.ReduceOp, name))
        timeout = mirror.timeout if mirror and options.asyncOp else None
        runs = self._control_group.all_gather(_bytes(x), "counting the ranks under Join", timeout)
        first, *others = (_like(x, data) * (len(ranks) if name == "SUM" else 1) for ranks, data in runs)
        x.copy_(first)
        for other in others:
            _REDUCTIONS[name](x, other, out=x)
        return _torch.finished_work(tensors)

    def allgather(self, results: list[list[Tensor]], tensors: list[Tensor], _options: Any = None) -> Any:  # type: ignore[override]
        for ranks, data in self._control_group.all_gather(_bytes(tensors[0])):
            item = _like(tensors[0], data)
            for rank in ranks:
                results[0][rank].copy_(item)
        return _torch.finished_work(results[0])

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        (x,) = tensors
        runs = self._control_group.all_gather(_bytes(x) if self.rank() == options.rootRank else b"")
        x.copy_(_like(x, next(data for ranks, data in runs if options.rootRank in ranks)))
        return _torch.finished_work(tensors)

    def gather(self, results: list[list[Tensor]], tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        assert options.rootRank == 0
        for rank, data in enumerate(self._control_group.gather(_bytes(tensors[0]))):
            results[0][rank].copy_(_like(tensors[0], data))
        return _torch.finished_work(tensors)

    def scatter(self, results: list[Tensor], parts: list[list[Tensor]], options: Any) -> Any:  # type: ignore[override]
        assert options.rootRank == 0
        data = self._control_group.scatter([_bytes(x) for own in parts for x in own])
        results[0].copy_(_like(results[0], data))
        return _torch.finished_work(results)

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        self._control_group.all_gather(None)
        return _torch.finished_work([])

    def outlive(self, thread: threading.Thread) -> None:
        """Make `destroy_process_group` wait for a thread that uses this group, and through torch the default one."""
        self._user = thread

    def shutdown(self) -> None:
        if self._user:
            self._user.join()


@functools.cache
def as_process_group(control_group: ControlGroup) -> ControlBackend:
    """Always the same one, as `Join` wants of all its models."""
    return ControlBackend(control_group)


def _bytes(x: Tensor) -> bytes:
    return x.numpy().tobytes()


def _like(x: Tensor, data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=x.dtype).view(x.shape) if data else x
