"""Putting off the gather of a large output, for as long as any rank may still want the whole.

A script may read an output on one rank alone. The others then join the gather at the next sync that they come to,
whatever it is for, and if they are absent, their servers send their rows. Until then, each rank keeps its rows.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from autopar import _torch
from autopar.distributed.deputy import Errand
from autopar.distributed.tree import ByRank
from autopar.distributed.world import World
from autopar.ir.layout import by_rows
from autopar.runtime.boundary import from_layout
from autopar.runtime.parameters.ledger import Ledger, meet
from autopar.runtime.parameters.shards import Form, Share

READING = "reading an output that is sharded"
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
    share: Share
    on_gather: Callable[[], None]


class DeferredGathers:
    """The outputs that the ranks have yet to gather, which are the same on all. It is a `Service` of theirs."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._pending = ledger, list[_Pending]()
        self._serials = itertools.count()
        self._is_wanted = False

    @staticmethod
    def of(world: World) -> "DeferredGathers":
        ledger = Ledger.of(world)
        assert world.control_group is not None and ledger is not None
        if not isinstance(found := world.control_group.services.get("outputs"), DeferredGathers):
            found = world.control_group.services["outputs"] = DeferredGathers(ledger)
        return found

    def defer(self, part: Tensor, world: World, on_gather: Callable[[], None]) -> Output | None:
        """Keep this rank's `part` of an output until some rank wants the whole. None if too many are in use."""
        if len(self._pending) == MAX_DEFERRED:
            return None
        output = Output(next(self._serials), part.nbytes * world.size, world)
        share = Share(part.detach(), Form((len(part) * world.size, *part.shape[1:]), by_rows(world.mesh), world))
        self._ledger.name([share])
        self._pending.append(_Pending(weakref.ref(output), share, on_gather))
        return output

    @_torch.clean_slate()
    def make_whole(self, world: World) -> None:
        """Give the outputs that this rank holds their `whole`. The other ranks get theirs by their next sync."""
        self._is_wanted = True
        meet(world, READING, Errand.READ, 0)
        for each in self._pending:
            if (output := each.output()) and output.whole is None:
                output.whole = self._ledger.parts.whole(each.share).to(each.share.device)

    def note(self) -> tuple[int, bool]:
        """A bit for each output that this rank's script still holds, and whether it has wanted them whole."""
        return sum(1 << index for index, each in enumerate(self._pending) if each.output()), self._is_wanted

    def hear(self, notes: ByRank[tuple[int, bool]], _together: Errand | None) -> None:
        uses = functools.reduce(operator.or_, (bits for bits, _ in notes.distinct))
        for index, each in enumerate(self._pending):
            if not uses >> index & 1:
                self._ledger.parts.remove(each.share)
        self._pending = [each for index, each in enumerate(self._pending) if uses >> index & 1]
        if any(is_wanted for _, is_wanted in notes.distinct):
            self.gather_all()

    @_torch.clean_slate()
    def gather_all(self) -> None:
        pending, self._pending, self._is_wanted = self._pending, [], False
        for each in pending:
            whole = from_layout(each.share.local, each.share.form.layout, each.share.form.world)
            self._ledger.parts.remove(each.share)
            each.on_gather()
            if (output := each.output()) and output.whole is None:
                output.whole = whole
