"""Which rank is the busiest. It travels with the syncs that the ranks make anyway, as a few numbers for all of them."""

from collections.abc import Sequence

_RANKS = 2**20
_LONGEST = 2**40
"""Microseconds."""


class Standings:
    """Each rank reports its own figures, and a sync gives all ranks the largest of each."""

    SIZE = 3

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.own: Sequence[int] = (0,) * self.SIZE
        self.largest: Sequence[int] = self.own

    def report(self, busy: float, peak: int) -> None:
        """`busy` is the seconds of a step in which this rank does not wait, and `peak` its bytes."""
        micros = round(busy * 1e6)
        self.own = micros * _RANKS + self._rank, _LONGEST - micros, peak

    @property
    def slowest(self) -> int | None:
        return self.largest[0] % _RANKS if self.largest[1] else None

    @property
    def lag(self) -> float:
        """By how many seconds a step the slowest rank is busier than the fastest."""
        return (self.largest[0] // _RANKS - (_LONGEST - self.largest[1])) / 1e6 if self.largest[1] else 0.0

    @property
    def peak(self) -> int:
        return self.largest[2]
