"""Putting off the gather of a large output, for as long as any rank may still want the whole.

A script may read an output on one rank alone. That rank then waits at a sync, and the others join the gather at the
next sync that they come to, whatever it is for. Until then, each rank keeps its rows.
"""

import atexit
import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from autopar.distributed.world import World
from autopar.errors import AutoparError
from autopar.ir.layout import by_rows
from autopar.runtime.boundary import from_layout

MAX_DEFERRED = 62
"""Each has a bit in a sync's message."""


@dataclass(eq=False)
class Output:
    """A sharded output, which has its `whole` once it has been gathered."""

    serial: int
    """The same on all ranks."""
    nbytes: int
    world: World
    whole: Tensor | None = None


@dataclass(frozen=True)
class _Pending:
    output: "weakref.ref[Output]"
    part: Tensor
    world: World
    on_gather: Callable[[], None]


class DeferredGathers:
    """The outputs that a `ControlGroup`'s ranks have yet to gather. They are the same on all of them."""

    def __init__(self) -> None:
        self._pending: list[_Pending] = []
        self._serials = itertools.count()
        atexit.register(self._see_others_out)

    @staticmethod
    def of(world: World) -> "DeferredGathers":
        assert world.control_group is not None
        if not isinstance(world.control_group.deferred, DeferredGathers):
            world.control_group.deferred = DeferredGathers()
        return world.control_group.deferred

    def defer(self, part: Tensor, world: World, on_gather: Callable[[], None]) -> Output | None:
        """Keep this rank's `part` of an output until some rank wants the whole. None if too many are in use."""
        if len(self._pending) == MAX_DEFERRED:
            return None
        output = Output(next(self._serials), part.nbytes * world.size, world)
        self._pending.append(_Pending(weakref.ref(output), part.detach(), world, on_gather))
        return output

    def in_use(self) -> int:
        return sum(1 << index for index, each in enumerate(self._pending) if each.output())

    def keep(self, uses: int) -> None:
        self._pending = [each for index, each in enumerate(self._pending) if uses >> index & 1]

    def gather_all(self) -> None:
        pending, self._pending = self._pending, []
        for each in pending:
            whole = from_layout(each.part, by_rows(each.world.mesh), each.world)
            each.on_gather()
            if output := each.output():
                output.whole = whole

    def _see_others_out(self) -> None:
        """Sync once more at exit, as another rank may read an output after this one's script has ended."""
        if self._pending and dist.is_initialized() and not hasattr(sys, "last_value"):
            with contextlib.suppress(AutoparError):
                self._pending[0].world.sync("ending")
