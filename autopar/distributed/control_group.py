"""The control group, in which ranks check that they are about to do the same, lest their collectives hang.

A *sync* is one pass up and down the tree of the hosts (distributed/tree.py). It never waits for a GPU.
"""

import contextlib
import datetime
import functools
import itertools
import logging
import operator
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from autopar import _torch
from autopar._torch.groups import timeouts_set
from autopar.distributed.shared_memory import SharedGroup
from autopar.distributed.tree import ByRank, Runs, Timer, Tree, merged
from autopar.distributed.whereabouts import Board, describe, users_line
from autopar.errors import AutoparError, UsageError

log = logging.getLogger("autopar")

T = TypeVar("T")

WARN_AFTER = 60.0
NOTICE = 1.0
"""A rank that has waited for this many seconds leaves word of where it is."""
PATIENCE = 3600.0
"""The least that a rank waits for the result of another's work, such as a plan, whatever the timeouts are."""
LONGEST = 2e6
"""Seconds. Longer timeouts overflow the milliseconds that the system counts."""
ABSENT = "out of batches"
"""What a rank is that has no batches left under `Join`. It goes along with whatever the others do."""
READING = "reading an output that is sharded"
"""The one thing that a rank may do alone. Its number says which small result it wants, or if 0, the whole output."""
WAITING = "waiting for the other ranks' results"
_BROKEN = "in a collective"
_OF_GLOO = ("gloo", "pair closure")
"""gloo raises plain RuntimeErrors. The second is for the other messages on a connection on which one has timed out."""

Row = tuple[str, tuple[Any, ...]]
"""What a rank is about to do, and the numbers or bytes that it brings."""
_Message = tuple[Runs[Row], int, tuple[int, ...]]
"""Of a subtree: its ranks' rows, the sharded outputs that any of them uses, and the largest of each of some numbers."""


class Mirror(Protocol):
    """What lets absent ranks repeat what the others do. See runtime/joining.py."""

    divisor: int
    """How many ranks' losses a gradient is the mean of."""
    timeout: float

    def doing(self, what: str, order: Callable[[], Any] | None) -> contextlib.AbstractContextManager[list[Any]]: ...


class DeferredGathers(Protocol):
    """This rank's rows of the outputs that stay sharded. See runtime/outputs/deferred_gather.py."""

    def in_use(self) -> int:
        """A bit for each that this rank's script still holds."""

    def keep(self, uses: int) -> None:
        """Drop those that no rank's script holds, and whose bit is therefore not set."""

    def gather_all(self) -> None:
        """Make them whole, on all ranks together."""


class ControlGroup:
    """The hosts of a set of ranks, whatever models those run. They connect at their first sync."""

    def __init__(self, ranks: Sequence[int], store: dist.Store, patience: float) -> None:
        """`ranks` are the job's, and `store` is for these alone."""
        self.ranks, self._store = ranks, store
        self.tree = Tree(ranks.index(dist.get_rank()), len(ranks))
        self.patience = max(PATIENCE, patience)
        self.count = 0
        """How many syncs have begun, which is the same on all ranks."""
        self.mirror: Mirror | None = None
        self.deferred: DeferredGathers | None = None
        self.carriers: set[dist.ProcessGroup] = set()
        """The groups that carry tensors, which a rank may be stuck in."""
        self._beside: list[ControlGroup] = []
        self._board = Board(dist.PrefixStore("board", store), self.tree.rank, len(ranks))
        self._verdict: str | None = None

    def beside(self) -> "ControlGroup":
        """Make another group, with connections of its own, for another thread. All ranks call it together."""
        self.sync("starting work in the background", (), self.patience)
        other = ControlGroup(self.ranks, dist.PrefixStore(f"beside {self.count}", self._store), self.patience)
        other.sync("starting work in the background", (), self.patience)
        self._beside.append(other)
        return other

    def sync(self, what: str, items: Sequence[Any], timeout: float, tag: str | None = None) -> ByRank[Row]:
        """Wait for all ranks, and return each one's row. It raises on all if one does not come, or differs in `tag`."""
        return self._sync(what, (tag or what, tuple(items)), (), timeout)[0]

    def largest(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """The largest of each number, over all ranks."""
        return self._sync(WAITING, (f"{WAITING}, {len(numbers)} numbers", ()), tuple(numbers), self.patience)[1]

    def all_gather(self, item: T, what: str = WAITING, timeout: float | None = None) -> list[tuple[range, T]]:
        """Runs of ranks, each with the item that they have in common. It travels once."""
        rows = self.sync(what, [pickle.dumps(item)], timeout or self.patience)
        with _torch.without_dispatch_modes():
            return [(ranks, pickle.loads(data)) for ranks, (_, (data,)) in rows.spans()]

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data` on the first rank, and nothing on the others."""
        self.sync("sending results to the first rank", (), self.patience)
        with self._waiting(WAITING, self.patience) as timer:
            return self.tree.gather(data, timer)

    def scatter(self, parts: Sequence[bytes]) -> bytes:
        """This rank's one of the first rank's `parts`."""
        self.sync("waiting for the first rank's results", (), self.patience)
        with self._waiting(WAITING, self.patience) as timer:
            return self.tree.scatter(parts, timer)

    @contextlib.contextmanager
    def guarding(self, timeout: float) -> Iterator[None]:
        """A context for collectives, none of which then waits for longer than `timeout`.

        If only some ranks raise, the others are woken from theirs, and told why.
        """
        try:
            with timeouts_set(self.carriers, datetime.timedelta(seconds=min(timeout, LONGEST))):
                yield
        except AutoparError:
            raise
        except Exception as error:
            is_echo = isinstance(error, dist.DistError) or any(word in str(error).lower() for word in _OF_GLOO)
            what = _BROKEN if is_echo else f"failing with {type(error).__name__}: {str(error)[:200]}"
            try:
                self.sync(what, (), min(timeout, 10 * NOTICE), tag=_BROKEN if is_echo else "failing")
            except AutoparError as verdict:
                if is_echo:
                    raise verdict from error
                error.add_note(f"autopar: {verdict}")
            raise

    def _sync(
        self, what: str, row: Row, maxima: tuple[int, ...], timeout: float
    ) -> tuple[ByRank[Row], tuple[int, ...]]:
        own = [(1, row)], self.deferred.in_use() if self.deferred else 0, maxima
        with self._waiting(what, timeout) as timer:
            runs, uses, largest = self.tree.all_reduce(own, _combined, timer)
        rows = ByRank(runs)
        if self.deferred:
            self.deferred.keep(uses)
            if (wishes := rows.map(_wish)).differs or wishes[0] == 0:
                self.deferred.gather_all()
                return (rows, largest) if what == READING else self._sync(what, row, maxima, timeout)
        tags = rows.map(operator.itemgetter(0)).distinct
        if _BROKEN in tags:  # its connections are closed or hold half a message, even if all ranks are still there
            raise self._give_up(f"a collective has failed or timed out: {self._who_is_here(what, timeout)}", timeout)
        if len(tags - {ABSENT}) > 1:
            raise UsageError(f"the ranks are out of step: {self._who_is_here(what, timeout)}. {_ADVICE}")
        return rows, largest

    def _who_is_here(self, what: str, timeout: float) -> str:
        """A sentence on what each rank is doing, when all have come to the sync."""
        with self._waiting(what, timeout) as timer:
            return describe(dict(enumerate(self.tree.all_gather((what, users_line()), timer))))

    @contextlib.contextmanager
    def _waiting(self, what: str, timeout: float) -> Iterator[Timer]:
        """Around one pass through the tree. A pass that is broken off cannot be taken up again."""
        if self._verdict:
            raise AutoparError(self._verdict)
        self.count += 1
        start, alarms, timeout = time.monotonic(), [NOTICE, WARN_AFTER], min(timeout, LONGEST)

        def timer() -> float:
            while alarms and alarms[0] < timeout and time.monotonic() - start >= alarms[0]:
                self._board.leave_word(self.count, (what, users_line()))
                if alarms.pop(0) == WARN_AFTER:
                    log.warning("autopar: %s. This rank waits for up to %g s.", self._report(what, "late"), timeout)
            if (waited := time.monotonic() - start) >= timeout:
                raise TimeoutError
            return max(1e-3, min([*alarms, timeout]) - waited)

        try:
            if self.count == 1:
                self._board.leave_word(self.count, (what, users_line()))
                self.tree.connect(dist.PrefixStore("addresses", self._store), timeout)
            yield timer
        except OSError as error:
            self._board.leave_word(None, (what, users_line()))
            time.sleep(max(0.0, start + 1.5 * NOTICE - time.monotonic()))  # until the others have left word
            report = self._report(what, "gone")
            if isinstance(error, TimeoutError) and report.endswith("did not come"):
                report += f" within {timeout:g} s"
            raise self._give_up(report, timeout, _READING_ADVICE if what == READING else _ADVICE) from error
        except BaseException as error:
            self._give_up(f"rank {self.tree.rank} was {what}, and stopped with {error!r}", timeout)
            raise

    def _give_up(self, report: str, timeout: float, advice: str = "") -> AutoparError:
        """Closing the connections ends every sync and gloo collective that another rank is in, or starts later."""
        self._verdict = (
            f"{report}. A rank gives up when another has ended or has not come within {timeout:g} s,"
            f" and the run cannot go on after that. {advice}"
        ).rstrip()
        self.tree.close()  # first, or a rank that is woken could still complete this sync
        for other in self._beside:  # a save gets time to end, but must not keep the process alive for a frozen rank
            (timer := threading.Timer(min(timeout, LONGEST), other.tree.close)).daemon = True
            timer.start()
        for group in self.carriers:
            if isinstance(group, SharedGroup):
                group.disconnect()
            else:
                _torch.disconnect(group)
        return AutoparError(self._verdict)

    def _report(self, what: str, occasion: str) -> str:
        return self._board.report(self.count, occasion, (what, users_line()))


_ADVICE = "Every rank must call the model, run backward, read whole parameters, save and load at the same points."
_READING_ADVICE = "To read it on one rank while the others wait elsewhere, compile with outputs='all'."


def _combined(messages: list[_Message]) -> _Message:
    runs, uses, maxima = zip(*messages, strict=True)
    return (
        merged(runs),
        functools.reduce(operator.or_, uses),
        tuple(map(max, itertools.zip_longest(*maxima, fillvalue=0))),
    )


def _wish(row: Row) -> int | None:
    """What a rank that is `READING` wants: its number. None for any other rank."""
    what, numbers = row
    if what != READING:
        return None
    return numbers[0] if numbers else 0
