"""Point-to-point messages between the stages of a pipeline."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch, stopwatch
from autopar._torch.groups import group_of_own
from autopar.distributed.world import World, backend_for
from autopar.ops.raw import bytes_of


class Channels:
    """Sends tensors to the same device of other stages, and receives theirs.

    NCCL runs a group's messages one after another, so there each direction between two stages has a group of its own,
    and a receive that starts early holds nothing up. gloo needs only the axis's, and carries the host's memory.
    """

    def __init__(self, world: World) -> None:
        assert world.device_mesh is not None and world.control_group is not None
        self._device, self._stage = world.device, world.place.coordinate[0]
        self._axis, self._carriers = world.device_mesh.get_group(0), world.control_group.carriers
        self._is_direct = _has_nccl(self._axis, world.device)
        self._groups: dict[tuple[int, int], dist.ProcessGroup] = {}

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Make the groups for these senders and receivers.

        Each rank makes only the groups that it is in. NCCL's first message blocks, so all go in one order.
        """
        ranks = dist.get_process_group_ranks(self._axis)
        for pair in sorted(set(pairs)) if self._is_direct else ():
            if self._stage in pair:
                self._groups[pair] = _pair_group(self._axis, ranks[pair[0]], ranks[pair[1]], self._device)
                self._carriers.add(self._groups[pair])

    def send(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        group, peer = self._route(self._stage, stage, stage)
        dense = [_bytes(x.contiguous() if self._is_direct else x.cpu().contiguous()) for x in tensors if x.numel()]
        works = [dist.isend(x, group=group, group_dst=peer) for x in dense]
        return lambda: [self._wait(work) for work, _ in zip(works, dense, strict=True) if work]

    def receive(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        group, peer = self._route(stage, self._stage, stage)
        targets = [_bytes(x) for x in tensors if x.numel()]
        buffers = [x if self._is_direct or x.is_cpu else torch.empty_like(x, device="cpu") for x in targets]
        works = [dist.irecv(x, group=group, group_src=peer) for x in buffers]

        def wait() -> None:
            for work, buffer, target in zip(works, buffers, targets, strict=True):
                assert work is not None
                self._wait(work)
                if buffer is not target:
                    target.copy_(buffer)

        return wait

    @stopwatch.waits
    def _wait(self, work: dist.Work) -> bool:
        """Wait for a message.

        gloo's messages ignore a change to their group's timeout. NCCL's heed it, and a `wait(timeout)` blocks.
        """
        return work.wait() if self._is_direct else work.wait(_torch.timeout_of(self._axis))

    def _route(self, sender: int, receiver: int, other: int) -> tuple[dist.ProcessGroup, int]:
        return (self._groups[sender, receiver], int(other > self._stage)) if self._is_direct else (self._axis, other)


def _has_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device.type == "cuda" and "nccl" in dist.get_backend_config(group)


def _bytes(x: Tensor) -> Tensor:
    return bytes_of(x.detach().resolve_conj().view(-1))


@functools.cache
def _pair_group(axis: dist.ProcessGroup, sender: int, receiver: int, device: torch.device) -> dist.ProcessGroup:
    """A group of two of the job's ranks, connected by a first message. It lasts as long as the `axis`."""
    name = f"autopar/{axis.group_name}/{sender}-{receiver}"
    group = group_of_own(sorted((sender, receiver)), name, backend_for(device.type), _torch.timeout_of(axis))
    greeting = torch.zeros(1, device=device)
    if dist.get_rank() == sender:
        dist.send(greeting, receiver, group)
    else:
        dist.recv(greeting, sender, group)
    return group
