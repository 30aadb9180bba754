"""Finding out that the other ranks are not coming.

    if rank == 0:                     Rank 0 comes to a meeting, to read a weight, and waits for a moment.
        torch.save(...)               It then calls the deputies: a thread on each other rank.
    dist.barrier()                    Those ranks have started a collective that rank 0 has not, so they are past this
                                      point. Their deputies come in their place, and rank 0 goes on alone.

A rank that is merely slow is waited for, so work that all ranks do stays one collective.
"""

import contextlib
import functools
import math
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from autopar._torch.groups import counter_of
from autopar.distributed.peers import Address, Peers
from autopar.distributed.tree import ByRank, parent_of, subtrees
from autopar.distributed.whereabouts import users_line

MOMENT = 0.02
"""Seconds that a rank waits at a meeting before it calls the deputies."""
GRACE = 10.0
"""Seconds after which a rank counts as absent with no proof, as when it polls for a file."""


class Errand(IntEnum):
    """Why a rank passes through the tree. If the ranks' errands differ, the one that is listed first goes first."""

    READ = 0
    WRITE = 1
    EVALUATE = 2
    STEP = 3
    """Work that costs much more alone, or gives other results. Only proof that the others are absent will do."""
    BOUNDARY = 4
    """The same, at the start or end of a pass of the model. It waits for ranks that are in the middle of one."""
    REQUIRED = 5
    """Work that cannot be done alone."""
    END = 6
    DEPUTY = 7


class Claim(NamedTuple):
    """Where a rank stands in a pass."""

    errand: Errand
    collectives: int
    """How many the script has started in the default group, since the ranks last had to sync."""
    has_group: bool
    """Whether the script has yet to destroy that group."""
    line: str = ""
    """Of an absent script."""

    def goes_before(self, other: "Claim") -> bool:
        """Whether the other rank, which has come to a meeting, should wait until this one has caught up."""
        return self.errand < Errand.REQUIRED and (self.collectives, self.errand) < (other.collectives, other.errand)


def may_communicate(claims: ByRank[Claim]) -> bool:
    """Whether all ranks can start a collective now. One that lags in the script's would get them in another order."""
    distinct = claims.distinct
    return len({x.collectives for x in distinct}) == 1 and all(x.has_group and x.errand < Errand.END for x in distinct)


class _Call(NamedTuple):
    """A rank with this claim is waiting in the pass with this number."""

    number: int
    claim: Claim


class _Word(NamedTuple):
    """All ranks of a subtree have passed the point `key`, or if it `is_final`, all ranks."""

    key: int
    is_final: bool


class Deputy:
    """The thread that comes to a meeting for a script that never will. Calls spread along the tree."""

    def __init__(self, rank: int, size: int, stand_in: Callable[[int, Callable[[], bool]], bool]) -> None:
        self.peers = Peers(self._receive)
        self.is_stepping = False
        """Whether the script is in an optimizer's step, and so has values that are still to be made."""
        self._rank, self._stand_in, self._script = rank, stand_in, threading.get_ident()
        self._parent, self._children = parent_of(rank, size), [ranks[0] for ranks in subtrees(rank, size)]
        self._group, self._counter = dist.group.WORLD, counter_of(dist.group.WORLD)
        self._base = self._counter()
        self._frozen: int | None = None
        """The count of the script's collectives, while autopar's own run."""
        self._is_alone = False
        """Whether this rank has been to a meeting since all were last together."""
        self._idle_at: int | None = None
        """The count at which the script was absent for `GRACE`, if it has not been back since."""
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._calls: dict[_Call, float] = {}
        """Those that are open, with the time of their arrival."""
        self._seen: set[_Call] = set()
        self._words: Counter[int] = Counter()
        self._callbacks: dict[int, Callable[[], None]] = {}

    def start(self, exchange: Callable[[Address], Sequence[Address]]) -> None:
        self.peers.start(exchange)
        threading.Thread(target=self._run, name="autopar-deputy", daemon=True).start()

    def claim(self, errand: Errand) -> Claim:
        line = users_line(next(self._frames(), None)) if errand is Errand.DEPUTY else ""
        return Claim(errand, self._collectives(), dist.group.WORLD is self._group, line)

    def see_pass(self, errand: Errand, is_together: bool) -> None:
        """After each pass through the tree."""
        if errand is not Errand.DEPUTY:
            self._is_alone, self._idle_at = not is_together, None
        if is_together and errand is Errand.REQUIRED:
            self._base, self._frozen = self._counter(), None if self._frozen is None else 0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around autopar's own collectives. They are not counted, as a pipeline's stages differ in their number."""
        if self._frozen is not None:
            yield
            return
        self._frozen = self._collectives()
        try:
            yield
        finally:
            self._base = self._counter() - self._frozen
            self._frozen = None

    def delay(self, errand: Errand) -> float:
        """Seconds to wait before calling the others' deputies."""
        if errand >= Errand.REQUIRED:
            return math.inf if errand is Errand.DEPUTY else 1.0
        return 0.0 if self._is_alone else MOMENT

    def call_others(self, number: int, claim: Claim) -> None:
        self._inbox.put(functools.partial(self._spread, _Call(number, claim), self._rank))

    def after_all(self, key: int, callback: Callable[[], None]) -> None:
        """Run `callback` in the background once every rank has called this with the `key`. A finalizer may call it."""
        self._callbacks[key] = callback
        self._inbox.put(functools.partial(self._take, _Word(key, False)))

    def _collectives(self) -> int:
        frozen = self._frozen
        return self._counter() - self._base if frozen is None else frozen

    def _receive(self, message: Any) -> None:
        """In the server's thread. That passes calls on, as this one's may be waiting in a pass."""
        content, sender = message
        if isinstance(content, _Word):
            self._inbox.put(functools.partial(self._take, content))
        else:
            self._spread(content, sender)
            self._inbox.put(functools.partial(self._calls.__setitem__, content, time.monotonic()))

    def _spread(self, call: _Call, sender: int) -> None:
        if call in self._seen:  # many ranks may be waiting for one
            return
        self._seen = {call, *(x for x in self._seen if x.number == call.number)}
        for rank in (self._parent, *self._children):
            if rank is not None and rank != sender:
                self.peers.tell(rank, (call, self._rank))

    def _take(self, word: _Word) -> None:
        if not word.is_final:
            self._words[word.key] += 1
            if self._words[word.key] <= len(self._children):
                return
            del self._words[word.key]
            if self._parent is not None:
                self.peers.tell(self._parent, (word, self._rank))
                return
        for rank in self._children:
            self.peers.tell(rank, (_Word(word.key, True), self._rank))
        self._callbacks.pop(word.key)()

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                waited = time.monotonic() - max(self._calls.values(), default=0.0)
                self._inbox.get(timeout=min(0.25, 0.002 + waited / 8) if self._calls else None)()
            for call, since in list(self._calls.items()):
                if self._stand_in(call.number, functools.partial(self._is_absent, call.claim, since)):
                    del self._calls[call]

    def _is_absent(self, waiting: Claim, since: float) -> bool:
        """Whether this rank's script will not come for what a rank has been `waiting` for."""
        if self._frozen is not None:
            return False
        own = self._collectives()
        is_ahead = own > waiting.collectives
        if waiting.errand is Errand.END:
            return is_ahead
        in_torchs = [x.f_code.co_name for x in self._frames() if x.f_globals is vars(dist.distributed_c10d)]
        if waiting.errand is Errand.REQUIRED:  # this ends in an error, so the script must also be seen to wait
            return is_ahead and bool(in_torchs)
        if is_ahead or dist.group.WORLD is not self._group or "destroy_process_group" in in_torchs:
            return True
        if waiting.errand < Errand.STEP and not self.is_stepping and time.monotonic() - since > GRACE:
            self._idle_at = own
        return waiting.errand < Errand.STEP and self._idle_at == own

    def _frames(self) -> Iterator[FrameType]:
        frame = sys._current_frames().get(self._script)
        while frame:
            yield frame
            frame = frame.f_back
