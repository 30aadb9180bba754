"""Saying which rank is where in the user's script, and which did not come."""

import contextlib
import datetime
import json
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import FrameType

import torch.distributed as dist

from autopar.frontend.origin import is_users

Whereabouts = tuple[str, str]
"""What a rank is doing, and at which line of the user's script."""

READERS = 8
"""How many ranks look up all the others. Later ones take over the report of those."""
STORE_TIMEOUT = 20.0
"""Seconds that a report may take. The store may lie in the very process that has frozen."""


class Board:
    """Where a rank that has to wait leaves word, in the process group's store. Ranks that come in time need none."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size

    def leave_word(self, count: int | None, own: Whereabouts) -> None:
        """Note where this rank is at the sync with this `count`. One that gives up passes None, for all later syncs."""
        with contextlib.suppress(RuntimeError):  # the store may have ended with its rank
            self._store.set(str(self._rank), json.dumps([count, *own]))

    def report(self, count: int, occasion: str, own: Whereabouts) -> str:
        """Who is at this sync, and who is not. On one `occasion`, all N ranks together make O(N) lookups."""
        key = f"{count}/{occasion}"
        reports = [f"{describe({self._rank: own})}, but another rank did not come"]

        def look_up() -> None:
            if self._store.add(f"{key}/readers", 1) <= READERS:
                reports.append(self._read_all(count, own))
                self._store.set(key, reports[-1])
            else:
                self._store.wait([key], datetime.timedelta(seconds=STORE_TIMEOUT / 2))
                reports.append(self._store.get(key).decode())

        _attempt(look_up, STORE_TIMEOUT)
        return reports[-1]

    def _read_all(self, count: int, own: Whereabouts) -> str:
        found = {self._rank: own}
        for rank in range(self._size):
            if self._store.check([str(rank)]):
                at, what, line = json.loads(self._store.get(str(rank)))
                if at in (count, None):
                    found[rank] = what, line
        if missing := [rank for rank in range(self._size) if rank not in found]:
            return f"{describe(found)}, but {name_ranks(missing)} did not come"
        return describe(found)


def _attempt(work: Callable[[], None], seconds: float) -> None:
    """Run a use of the store, but go on without it if it fails or takes longer."""

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            work()

    thread = threading.Thread(target=run, name="autopar-report", daemon=True)
    thread.start()
    thread.join(seconds)


def users_line(frame: FrameType | None = None) -> str:
    """The innermost line of the script itself, or failing that of a library other than torch."""
    frames: list[FrameType] = []
    frame = frame or sys._getframe()
    while frame:
        if is_users(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    frames.sort(key=lambda frame: "-packages" in frame.f_code.co_filename)
    return f"{frames[0].f_code.co_filename}:{frames[0].f_lineno}" if frames else ""


def line_number() -> int:
    """A number for the innermost line outside torch and autopar, which is the same in every process."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return hash((frame.f_code.co_firstlineno, frame.f_lineno or 0)) if frame else 0


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:16]))
    if len(ranks) > 16:
        shown += f" and {len(ranks) - 16} more"
    return f"ranks {shown}" if len(ranks) > 1 else f"rank {shown}"


def describe(whereabouts: Mapping[int, Whereabouts]) -> str:
    """A sentence that says where the ranks are.

    Ranks at the same place are named together. Of many places, those with the fewest ranks are shown.
    """
    together = defaultdict(list)
    for rank, place in sorted(whereabouts.items()):
        together[place].append(rank)
    shown = set(sorted(together, key=lambda place: len(together[place]))[:16])
    return "; ".join(
        f"{name_ranks(ranks)} {'are' if len(ranks) > 1 else 'is'} {what}{f' at {line}' if line else ''}"
        for (what, line), ranks in together.items()
        if (what, line) in shown
    )
