"""Where ranks check that they are about to do the same thing, before they start collectives that would hang otherwise.

A meeting is one all-gather of a few numbers between the hosts, over gloo. It never waits for a GPU.
"""

import contextlib
import datetime
import json
import logging
import pickle
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
import torch.distributed as dist

from autopar import _torch
from autopar.errors import AutoparError, UsageError
from autopar.frontend.origin import is_users
from autopar.runtime.shared_memory import SharedGroup

log = logging.getLogger("autopar")

WIDTH = 6
"""How many numbers a rank may bring."""
WARN_AFTER = 60.0
NOTICE = 1.0
"""A rank that has waited for this many seconds leaves word of where it is."""
ABSENT = -1
"""The tag of a rank that has no batches left under `Join`, and goes along with whatever the others do."""
READING = "reading an output that is sharded"
"""The one thing that a rank may do alone. Its number says which small result it wants, or if 0, the whole output."""

Whereabouts = tuple[str, str]
"""What a rank is doing, and at which line of the user's script."""


class Mirror(Protocol):
    """Lets absent ranks repeat what the others do. See runtime/joining.py."""

    divisor: int
    """How many ranks' losses a gradient is the mean of."""

    def doing(self, what: str, order: Callable[[], Any] | None) -> contextlib.AbstractContextManager[list[Any]]: ...


class Lender(Protocol):
    """Has this rank's rows of the outputs that stay sharded. See runtime/outputs/lending.py."""

    def in_use(self) -> int:
        """A bit for each that this rank's script still holds."""

    def keep(self, uses: Sequence[int]) -> None:
        """Drop those that no rank's script holds."""

    def hand_over(self) -> None:
        """On all ranks together: make them whole."""


class Meeting:
    """One for each set of ranks, whatever models they run."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.patience = _torch.timeout_of(group).total_seconds()
        self.count = 0
        """How many meetings have begun, which is the same on all ranks."""
        self.mirror: Mirror | None = None
        self.lender: Lender | None = None
        self.carriers: set[dist.ProcessGroup] = set()
        """The other groups that a rank may be stuck in."""
        self._verdict: str | None = None

    def hold(self, what: str, numbers: Sequence[int], timeout: float, tag: int | None = None) -> list[list[int]]:
        """Each rank's tag and numbers. Raises on all ranks if they differ in `what`, or if one does not come."""
        if self._verdict:
            raise AutoparError(self._verdict)
        tag = _tag(what) if tag is None else tag
        rows = self._exchange(what, [tag, *numbers, *[0] * (WIDTH - len(numbers))], timeout)
        wishes = {row[1] if row[0] == _tag(READING) else None for row in rows}
        if self.lender and (len(wishes) > 1 or wishes == {0}):
            self.lender.hand_over()
            return rows if what == READING else self.hold(what, numbers, timeout, tag)
        if len({row[0] for row in rows} - {ABSENT}) > 1:
            everyone: list[Any] = [None] * len(rows)
            with _torch.without_dispatch_modes():
                dist.all_gather_object(everyone, (what, users_line()), group=self.group)
            raise UsageError(f"the ranks are out of step: {_describe(dict(enumerate(everyone)))}. {_ADVICE}")
        return rows

    def gather(self, item: Any) -> list[Any]:
        """It begins with a meeting too, as gloo aborts the process if the ranks' messages differ in size."""
        data = pickle.dumps(item)
        sizes = [row[1] for row in self.hold("waiting for the other ranks' results", [len(data)], self.patience)]
        with _torch.without_dispatch_modes():
            table = torch.empty(len(sizes), max(sizes), dtype=torch.uint8, device="cpu")
            own = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
            dist.all_gather(list(table), own, group=self.group)
            return [pickle.loads(row.numpy().tobytes()) for row in table]  # it ignores what follows a pickle's end

    @contextlib.contextmanager
    def guarding(self, timeout: float) -> Iterator[None]:
        """Around collectives. If only some ranks raise, the others are woken from theirs, and told why."""
        try:
            yield
        except AutoparError:
            raise
        except Exception as error:
            is_echo = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
            what = "in a collective" if is_echo else f"failing with {type(error).__name__}: {str(error)[:200]}"
            try:
                self.hold(what, (), min(timeout, 10 * NOTICE), tag=0)
            except AutoparError as verdict:
                if is_echo:
                    raise verdict from error
                error.add_note(f"autopar: {verdict}")
            raise

    def _exchange(self, what: str, numbers: list[int], timeout: float) -> list[list[int]]:
        self.count += 1
        with _torch.without_dispatch_modes():
            own = torch.tensor([*numbers, self.lender.in_use() if self.lender else 0], device="cpu")
            table = own.new_zeros(self.group.size(), len(own))
            try:
                self._wait(dist.all_gather(list(table), own, group=self.group, async_op=True), what, timeout)
            except RuntimeError as error:
                raise self._give_up(what, timeout) from error
            rows = table.tolist()
        if self.lender:
            self.lender.keep([row[-1] for row in rows])
        return [row[:-1] for row in rows]

    def _wait(self, work: Any, what: str, timeout: float) -> None:
        start = time.monotonic()
        for limit in sorted({min(seconds, timeout) for seconds in (NOTICE, WARN_AFTER, timeout)}):
            try:
                work.wait(datetime.timedelta(seconds=max(0.01, start + limit - time.monotonic())))
                return
            except RuntimeError:
                if work.is_completed():  # it has failed, or has ended just now
                    work.wait()
                    return
                if limit == timeout:
                    raise
            self._leave_word(what)
            if limit == WARN_AFTER:
                log.warning("autopar: %s. This rank waits for up to %g s.", self._who_is_where(what), timeout)

    def _give_up(self, what: str, timeout: float) -> AutoparError:
        """Closing the connections ends every gloo collective that another rank is in, or starts later."""
        self._leave_word(what)
        self._verdict = (
            f"{self._who_is_where(what)}. A rank gives up when another has ended or has not come within {timeout:g} s,"
            f" and the run cannot go on after that. {_READING_ADVICE if what == READING else _ADVICE}"
        )
        _torch.disconnect(self.group)  # first, or a rank that is woken could still complete this meeting
        for group in self.carriers:
            group.disconnect() if isinstance(group, SharedGroup) else _torch.disconnect(group)
        return AutoparError(self._verdict)

    def _leave_word(self, what: str) -> None:
        with contextlib.suppress(RuntimeError):  # the store may have ended with its rank
            _torch.default_store().set(self._key(self.group.rank()), json.dumps([self.count, what, users_line()]))

    def _who_is_where(self, what: str) -> str:
        found, store = {self.group.rank(): (what, users_line())}, _torch.default_store()
        with contextlib.suppress(RuntimeError):
            for rank in range(self.group.size()):
                if store.check([self._key(rank)]) and (word := json.loads(store.get(self._key(rank))))[0] == self.count:
                    found[rank] = word[1], word[2]
        missing = [rank for rank in range(self.group.size()) if rank not in found]
        return _describe(found) + f", but {name_ranks(missing)} did not come" * bool(missing)

    def _key(self, rank: int) -> str:
        return f"autopar/waiting/{self.group.group_name}/{rank}"


_ADVICE = "Every rank must call the model, run backward, read whole parameters, save and load at the same points."
_READING_ADVICE = "To read it on one rank while the others wait elsewhere, compile with outputs='all'."


def _tag(what: str) -> int:
    return zlib.crc32(what.encode())


def users_line() -> str:
    """The innermost line of the script itself, or failing that of a library other than torch."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        frames += [frame] * is_users(frame.f_code.co_filename)
        frame = frame.f_back
    frames.sort(key=lambda frame: "-packages" in frame.f_code.co_filename)
    return f"{frames[0].f_code.co_filename}:{frames[0].f_lineno}" if frames else ""


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + f" and {len(ranks) - 16} more" * (len(ranks) > 16)
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


def _describe(whereabouts: Mapping[int, Whereabouts]) -> str:
    together = defaultdict(list)
    for rank, place in sorted(whereabouts.items()):
        together[place].append(rank)
    return "; ".join(
        f"{name_ranks(ranks)} {'are' if len(ranks) > 1 else 'is'} {what}{f' at {line}' * bool(line)}"
        for (what, line), ranks in together.items()
    )
