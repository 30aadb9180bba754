"""Keeping each rank's rows of an output for as long as any rank may still want the whole.

A script may read an output on one rank alone. That rank then waits at a meeting, and the others hand their rows over
at the next meeting that they come to, whatever it is for.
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

MAX_LENT = 62
"""Each has a bit in a meeting's message."""


@dataclass(eq=False)
class Output:
    serial: int
    """The same on all ranks."""
    nbytes: int
    world: World
    whole: Tensor | None = None


@dataclass(frozen=True)
class _Loan:
    output: "weakref.ref[Output]"
    part: Tensor
    world: World
    on_gather: Callable[[], None]


class Lender:
    """One for each `Meeting`. All its ranks have the same loans."""

    def __init__(self) -> None:
        self._loans: list[_Loan] = []
        self._serials = itertools.count()
        atexit.register(self._see_others_out)

    @staticmethod
    def of(world: World) -> "Lender":
        assert world.meeting is not None
        if not isinstance(world.meeting.lender, Lender):
            world.meeting.lender = Lender()
        return world.meeting.lender

    def lend(self, part: Tensor, world: World, on_gather: Callable[[], None]) -> Output | None:
        """None if too many are in use."""
        if len(self._loans) == MAX_LENT:
            return None
        output = Output(next(self._serials), part.nbytes * world.size, world)
        self._loans.append(_Loan(weakref.ref(output), part.detach(), world, on_gather))
        return output

    def in_use(self) -> int:
        return sum(1 << index for index, loan in enumerate(self._loans) if loan.output())

    def keep(self, uses: int) -> None:
        self._loans = [loan for index, loan in enumerate(self._loans) if uses >> index & 1]

    def hand_over(self) -> None:
        loans, self._loans = self._loans, []
        for loan in loans:
            whole = from_layout(loan.part, by_rows(loan.world.mesh), loan.world)
            loan.on_gather()
            if output := loan.output():
                output.whole = whole

    def _see_others_out(self) -> None:
        """Another rank may read an output after this one's script has ended."""
        if self._loans and dist.is_initialized() and not hasattr(sys, "last_value"):
            with contextlib.suppress(AutoparError):
                self._loans[0].world.meet("ending")
