"""The control group, in which ranks check that they are about to do the same, lest their collectives hang.

A *sync* is one pass up and down the tree of the hosts (distributed/tree.py). It never waits for a GPU.
At a *meeting* the other ranks may be absent, and distributed/deputy.py says how a rank finds that out.
"""

import contextlib
import datetime
import itertools
import logging
import math
import multiprocessing.util
import operator
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from autopar import _torch, stopwatch
from autopar._torch.groups import timeouts_set
from autopar.distributed.deputy import Claim, Deputy, Errand, may_communicate
from autopar.distributed.shared_memory import SharedGroup
from autopar.distributed.sockets import Timer
from autopar.distributed.standings import Standings
from autopar.distributed.tree import ByRank, Runs, Tree, merged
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
WAITING = "waiting for the other ranks' results"
_BROKEN = "in a collective"
_ELSEWHERE = "waiting in a collective of the script's"
_OF_GLOO = ("gloo", "pair closure")
"""gloo raises plain RuntimeErrors. The second is for the other messages on a connection on which one has timed out."""

Row = tuple[str, tuple[Any, ...]]
"""What a rank is about to do, and the numbers or bytes that it brings."""
_Message = tuple[Runs[Row], Runs[Claim], Runs[dict[str, Any]], tuple[int, ...]]
"""Of a subtree: its ranks' rows, claims and services' notes, and the largest of each of some numbers."""


class Mirror(Protocol):
    """What lets absent ranks repeat what the others do. See runtime/joining.py."""

    divisor: int
    """How many ranks' losses a gradient is the mean of."""
    timeout: float

    def doing(self, what: str, order: Callable[[], Any] | None) -> contextlib.AbstractContextManager[list[Any]]: ...

    def forget(self, share: Any) -> None: ...

    def see_operator(self, op: Any, args: Any, kwargs: Any, written: Sequence[Any]) -> None: ...


class Service(Protocol):
    """Collectives that some ranks want, and in which all take part at whatever sync they come to next."""

    def note(self) -> Any:
        """What this rank wants. It goes with each sync."""

    def hear(self, notes: ByRank[Any], together: Errand | None) -> None:
        """Run on all ranks, with each one's note. `together` is their errand, if they have all come for the same."""


class ControlGroup:
    """The hosts of a set of ranks, whatever models those run. They connect at their first sync."""

    def __init__(self, ranks: Sequence[int], store: dist.Store, patience: float, is_scripts: bool = True) -> None:
        """`ranks` are the job's, and `store` is for these alone. Only the script's own threads can be stood in for."""
        self.ranks, self._store = ranks, store
        self.tree = Tree(ranks.index(dist.get_rank()), len(ranks))
        self.patience = max(PATIENCE, patience)
        self.count = 0
        """How many syncs the ranks have had together."""
        self.errand = Errand.REQUIRED
        """This rank's, in the latest pass."""
        self.mirror: Mirror | None = None
        self.standings = Standings(self.tree.rank)
        self.services: dict[str, Service] = {}
        self.models_services = weakref.WeakValueDictionary[str, Service]()
        """Those that end with a model. A pass holds them, as the collector may run at any time."""
        self.carriers: set[dist.ProcessGroup] = set()
        """The groups that carry tensors, which a rank may be stuck in."""
        self.deputy = Deputy(self.tree.rank, len(ranks), self._stand_in)
        self._is_scripts, self._is_serving = is_scripts, False
        self._passes, self._lock = 0, threading.RLock()
        """How many passes through the tree have begun, and the right to begin one."""
        self._trainer = threading.get_ident()
        """The thread that last came for more than a read."""
        self._beside: list[ControlGroup] = []
        self._board = Board(dist.PrefixStore("board", store), self.tree.rank, len(ranks))
        self._verdict: str | None = None
        if is_scripts:  # unlike `atexit`, this also runs in a process that `multiprocessing` has forked
            multiprocessing.util.Finalize(None, self._see_others_out, (patience,), exitpriority=0)

    @property
    def is_aside(self) -> bool:
        """Whether the caller is another thread than the one that trains. Its meetings would mix with that one's."""
        return threading.get_ident() != self._trainer and not _torch.is_in_backward()

    @contextlib.contextmanager
    def between_passes(self) -> Iterator[None]:
        """Keep this rank from any sync meanwhile, and so the others from getting past theirs."""
        with self._lock:
            yield

    def beside(self) -> "ControlGroup":
        """Make another group, with connections of its own, for another thread. All ranks call it together."""
        self.sync("starting work in the background", (), self.patience)
        store = dist.PrefixStore(f"beside {self.count}", self._store)
        other = ControlGroup(self.ranks, store, self.patience, is_scripts=False)
        other.sync("starting work in the background", (), self.patience)
        self._beside.append(other)
        return other

    def sync(self, what: str, items: Sequence[Any], timeout: float, tag: str | None = None) -> ByRank[Row]:
        """Wait for all ranks, and return each one's row. It raises on all if one does not come, or differs in `tag`."""
        return self._sync(what, (tag or what, tuple(items)), (), timeout)[0]

    def meet(
        self, what: str, row: Row, errand: Errand, timeout: float, is_served: Callable[[], bool]
    ) -> ByRank[Row] | None:
        """A sync for something that this rank can do alone. None if not all come for it, or once it `is_served`.

        Of ranks that come for different things, those that are furthest behind go on, and the others wait for them.
        """
        while True:
            rows, claims, own, _ = self._pass(what, row, (), errand, timeout)
            if are_together(rows.map(_tag).distinct, claims):
                return rows
            if is_served() or not any(claim.goes_before(own) for claim in claims.distinct):
                return None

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
            with self.deputy.busy(), timeouts_set(self.carriers, datetime.timedelta(seconds=min(timeout, LONGEST))):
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

    def _see_others_out(self, timeout: float) -> None:
        """At exit, wait until all scripts have ended, as one may still read this rank's shards, or one cannot end."""
        has_failed = hasattr(sys, "last_value") or isinstance(sys.exception(), Exception)
        if self._passes and not has_failed:
            with contextlib.suppress(AutoparError):
                self._sync("ending", ("ending", ()), (), timeout, Errand.END)

    def _sync(
        self, what: str, row: Row, maxima: tuple[int, ...], timeout: float, errand: Errand = Errand.REQUIRED
    ) -> tuple[ByRank[Row], tuple[int, ...]]:
        """Pass through the tree until no rank is busy with something that it can do alone."""
        rows, claims, _, largest = self._pass(what, row, maxima, errand, timeout)
        while any(claim.errand < Errand.REQUIRED for claim in claims.distinct):
            rows, claims, _, largest = self._pass(what, row, maxima, errand, timeout)
        if deputies := {ranks[0]: (_ELSEWHERE, x.line) for ranks, x in claims.spans() if x.errand is Errand.DEPUTY}:
            places = describe({self.tree.rank: (what, users_line())} | deputies)
            raise UsageError(f"the ranks are out of step: {places}. {_ADVICE}")
        if not are_together(rows.map(_tag).distinct, claims):
            raise UsageError(f"the ranks are out of step: {self._who_is_here(what, timeout)}. {_ADVICE}")
        return rows, largest

    def _pass(
        self, what: str, row: Row, maxima: tuple[int, ...], errand: Errand, timeout: float
    ) -> tuple[ByRank[Row], ByRank[Claim], Claim, tuple[int, ...]]:
        """Exchange rows once, and run the services. Returns all rows and claims, this rank's claim, and the maxima."""
        with self._lock:
            self.errand = errand
            if Errand.READ < errand < Errand.DEPUTY and not (self._is_serving or _torch.is_in_backward()):
                self._trainer = threading.get_ident()
            services = dict(sorted([*self.services.items(), *self.models_services.items()]))
            if self._is_serving or errand >= Errand.END:
                services = {}
            own, notes = self.deputy.claim(errand), {name: service.note() for name, service in services.items()}
            message = [(1, row)], [(1, own)], [(1, notes)], (*self.standings.own, *maxima)
            is_the_script_waiting = self._is_scripts and errand is not Errand.DEPUTY
            all_reduce = stopwatch.waits(self.tree.all_reduce) if is_the_script_waiting else self.tree.all_reduce
            with self._waiting(what, timeout, own) as timer:
                found = all_reduce(message, _combined, timer)
            self.standings.largest = found[3][: Standings.SIZE]
            rows, claims, all_notes = ByRank(found[0]), ByRank(found[1]), ByRank(found[2])
            tags = rows.map(_tag).distinct
            if _BROKEN in tags:  # its connections are closed or hold half a message, even if all ranks are still there
                raise self._give_up(
                    f"a collective has failed or timed out: {self._who_is_here(what, timeout)}", timeout
                )
            is_together = are_together(tags, claims)
            self.count += is_together
            self.deputy.see_pass(errand, is_together)
            if is_together or may_communicate(claims):
                self._serve(services, all_notes, errand if is_together else None)
            return rows, claims, own, found[3][Standings.SIZE :]

    def _serve(self, services: dict[str, Service], notes: ByRank[dict[str, Any]], together: Errand | None) -> None:
        for name, service in services.items():
            if all(name in theirs for _, theirs in notes.runs):
                self._is_serving = True
                try:
                    service.hear(notes.map(operator.itemgetter(name)), together)
                finally:
                    self._is_serving = False

    def _stand_in(self, number: int, may: Callable[[], bool]) -> bool:
        """In the deputy's thread: take part in the pass with this number, if it `may`. Returns whether that is over."""
        if self._passes < number and self._lock.acquire(blocking=False):
            try:
                if self._passes < number and may():
                    self._pass(_ELSEWHERE, (_ELSEWHERE, ()), (), Errand.DEPUTY, self.patience)
            except AutoparError:  # the script learns of it at its next sync
                return True
            finally:
                self._lock.release()
        return self._passes >= number

    def _who_is_here(self, what: str, timeout: float) -> str:
        """A sentence on what each rank is doing, when all have come to the sync."""
        with self._waiting(what, timeout) as timer:
            return describe(dict(enumerate(self.tree.all_gather((what, users_line()), timer))))

    @contextlib.contextmanager
    def _waiting(self, what: str, timeout: float, claim: Claim | None = None) -> Iterator[Timer]:
        """Around one pass through the tree. A pass that is broken off cannot be taken up again.

        With a `claim`, a rank that has waited for a while asks the deputies of those that have not come.
        """
        if self._verdict:
            raise AutoparError(self._verdict)
        self._passes += 1
        start, alarms, timeout = time.monotonic(), [NOTICE, WARN_AFTER], min(timeout, LONGEST)
        if claim and claim.errand is Errand.END:  # another script may have much left to do
            alarms.clear()
        call_after = self.deputy.delay(claim.errand) if claim and self._is_scripts else math.inf

        def timer() -> float:
            nonlocal call_after
            if claim and time.monotonic() - start >= call_after:
                self.deputy.call_others(self._passes, claim)
                call_after = math.inf
            while alarms and alarms[0] < timeout and time.monotonic() - start >= alarms[0]:
                self._board.leave_word(self._passes, (what, users_line()))
                if alarms.pop(0) == WARN_AFTER:
                    log.warning("autopar: %s. This rank waits for up to %g s.", self._report(what, "late"), timeout)
            if (waited := time.monotonic() - start) >= timeout:
                raise TimeoutError
            return max(1e-3, min([*alarms, call_after, timeout]) - waited)

        try:
            if self._passes == 1:
                self._board.leave_word(self._passes, (what, users_line()))
                self.tree.connect(dist.PrefixStore("addresses", self._store), timeout)
                if self._is_scripts:
                    self.deputy.start(lambda address: self.tree.all_gather(address, timer))
            yield timer
        except OSError as error:
            self._board.leave_word(None, (what, users_line()))
            time.sleep(max(0.0, start + 1.5 * NOTICE - time.monotonic()))  # until the others have left word
            report = self._report(what, "gone")
            if isinstance(error, TimeoutError) and report.endswith("did not come"):
                report += f" within {timeout:g} s"
            raise self._give_up(report, timeout, _ADVICE) from error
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
        return self._board.report(self._passes, occasion, (what, users_line()))


_ADVICE = (
    "Every rank must call the model with gradients, run backward, step its optimizer, and call `autopar.save` and"
    " `autopar.load` at the same points."
)
_tag = operator.itemgetter(0)


def are_together(tags: set[str], claims: ByRank[Claim]) -> bool:
    """Whether all ranks have come for the same thing."""
    if len(tags - {ABSENT}) > 1:
        return False
    return claims[0].errand >= Errand.REQUIRED or may_communicate(claims)


def _combined(messages: list[_Message]) -> _Message:
    rows, claims, notes, maxima = zip(*messages, strict=True)
    return merged(rows), merged(claims), merged(notes), tuple(map(max, itertools.zip_longest(*maxima, fillvalue=0)))
