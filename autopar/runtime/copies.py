"""Outputs that would share memory in plain PyTorch, and cannot.

Under `batch="local"` a returned tensor has one rank's rows, and a stored one has all. If the model both returns and
stores a tensor, or views of one, the two are *copies*. So are an argument and a stored view of it. Once the script has
written to one, the other cannot be read.
"""

import contextlib
import re
import weakref
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend import surface
from autopar.frontend.patched import past_patches
from autopar.frontend.views import View
from autopar.ir.graph import leaves
from autopar.runtime.views import Writes, guard_backward

_STALE = (
    "the model both returns and stores a tensor or views of one, or it stores an argument, and a rank has changed one"
    " of them in place. With batch='local' the other cannot follow, as only the stored one has all ranks' rows. Change"
    " a clone instead."
)
_EXPORTS = ("numpy", "__array__", "__dlpack__")
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z].*_|__setitem__|__i(?!nt|ter|ndex|nvert)\w+__")


class _Memory:
    """That of one copy, which several tensors may view."""

    def __init__(self) -> None:
        self.writes: list[Writes] = []
        """One for each version counter: `.data` has its own."""
        self.is_marked = False
        """Whether an operator has written to it. Under inference mode, no counter shows that."""
        self.snapshots: dict[object, tuple[Tensor, Tensor]] = {}
        """The parts that NumPy can write to, which no counter shows either, each with its values."""
        self.was_read = False
        self.argument: weakref.ref[Tensor] | None = None
        """If it is an argument's memory. That stays a plain tensor, which cannot refuse a read."""

    def expose(self, x: Tensor) -> None:
        if x.is_cpu and (key := (x.storage_offset(), x.shape, x.stride())) not in self.snapshots:
            self.snapshots[key] = x.detach(), x.detach().clone()

    def is_written(self) -> bool:
        are_same = (torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in self.snapshots.values())
        return self.is_marked or any(writes.exist() for writes in self.writes) or not all(are_same)


class _Side(NamedTuple):
    """A copy's memory, and that of the other copy."""

    memory: _Memory
    other: _Memory


class Copy(Tensor):
    """A plain tensor that raises when it is read, if the script has written to the other copy. So do its views."""

    _side: _Side

    @classmethod
    @past_patches
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = surface.name_of(func), kwargs or {}
        operands = [x for x in leaves((args, kwargs)) if isinstance(x, Copy)]
        if not surface.reads_no_values(name):
            refuse_stale(operands)
            for x in operands:
                x._side.memory.was_read = True
        target = kwargs.get("out", args[0] if args and (_IN_PLACE.fullmatch(name) or kwargs.get("inplace")) else None)
        if isinstance(target, Copy):
            if (argument := target._side.other.argument) and argument() is not None:
                raise UsageError(_STALE)
            target._side.memory.is_marked = True
        sides = {_torch.storage_id(x): x._side for x in operands}
        with _as_plain(operands):
            result = func(*args, **kwargs)
            if name in _EXPORTS:
                sides[_torch.storage_id(args[0])].memory.expose(args[0])
        for x in result if isinstance(result, tuple) else (result,):
            if type(x) is Tensor and x.layout == torch.strided and (side := sides.get(_torch.storage_id(x))):
                _adopt(x, side, has_own_counter=name == "data")
        return result


class Copies:
    """Those of one model's calls."""

    def __init__(self) -> None:
        self._count = 0
        self._pairs = weakref.WeakKeyDictionary[_Memory, tuple[int, _Memory]]()
        """For each stored copy's memory, the pair's number, and the memory of this rank's rows."""
        self._recent: list[_Memory] = []
        """The stored ones stay until the ranks have compared them once."""

    def watch(
        self,
        outputs: Sequence[Tensor],
        views: Mapping[int, View],
        with_own_rows: Container[int],
        arguments: Mapping[int, Tensor],
    ) -> None:
        """Turn the copies among a call's outputs into `Copy` tensors.

        The outputs at the given ports have one rank's rows. So do the `arguments`, which go by their places.
        """
        roots, groups = dict[int, tuple[bool, int]](), defaultdict[tuple[bool, int], list[int]](list)
        for port, view in views.items():
            roots[port] = (True, view.base) if view.is_of_input else roots.get(view.base, (False, view.base))
            groups[roots[port]].append(port)
        for (is_input, root), ports in groups.items():
            argument = arguments.get(root) if is_input else None
            ports = ports if is_input else [root, *ports]
            stored = [port for port in ports if port not in with_own_rows]
            if not stored or (argument is None and len(stored) == len(ports)):
                continue
            own, whole = self._pair(argument)
            for port in (port for port in ports if not isinstance(outputs[port], Copy)):
                if port in stored or argument is None:
                    side = _Side(whole, own) if port in stored else _Side(own, whole)
                    guard_backward(outputs[port], side.other.is_written, _STALE)
                    _adopt(outputs[port], side, has_own_counter=True)

    def _pair(self, argument: Tensor | None) -> tuple[_Memory, _Memory]:
        own, whole = _Memory(), _Memory()
        if argument is not None:
            own.argument = weakref.ref(argument if (base := _torch.base_of(argument)) is None else base)
            own.writes.append(Writes(argument))
            own.expose(argument)
        self._count += 1
        self._pairs[whole] = self._count, own
        self._recent.append(whole)
        return own, whole

    def compare(self, world: World) -> None:
        """On all ranks, before a call: learn of the others' writes to their rows. Raises if a read has missed one."""
        if not self._count:
            return
        pairs = {number: (own, whole) for whole, (number, own) in self._pairs.items()}
        self._recent, written = [], sorted(number for number, (own, _) in pairs.items() if own.is_written())
        has_missed = False
        if world.sync("calling the model", zlib.crc32(repr(written).encode()))[0].differs:
            missed = set[int]().union(*world.gather(written)).difference(written) & pairs.keys()
            has_missed = any(world.gather(any(pairs[number][1].was_read for number in missed)))
            written += missed
        for own, whole in map(pairs.__getitem__, written):
            own.is_marked = True
            del self._pairs[whole]
        if has_missed:
            raise UsageError(_STALE)


def refuse_stale(read: Iterable[Tensor]) -> None:
    """Raises if one of these has missed a write."""
    if any(isinstance(x, Copy) and x._side.other.is_written() for x in read):
        raise UsageError(_STALE)


def _adopt(x: Tensor, side: _Side, has_own_counter: bool) -> None:
    if has_own_counter:
        side.memory.writes.append(Writes(x))
    if type(x) is Tensor:
        x.__class__, vars(x)["_side"] = Copy, side


@contextlib.contextmanager
def _as_plain(tensors: Sequence[Copy]) -> Iterator[None]:
    """Meanwhile these are plain tensors, so they print, pickle and meet other subclasses as such."""
    copies = {id(x): (x, x._side) for x in tensors}.values()
    for x, _ in copies:
        del x._side
        x.__class__ = Tensor  # type: ignore[assignment]
    try:
        yield
    finally:
        for x, side in copies:
            x.__class__, x._side = Copy, side
