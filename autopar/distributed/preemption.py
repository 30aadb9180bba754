"""`should_stop`: a signal that asks one rank to end becomes a step at which all do."""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch.distributed as dist

from autopar._torch.loaders import before_each_worker
from autopar.distributed import rendezvous
from autopar.distributed.tree import Tree
from autopar.distributed.world import TIMEOUT, all_hosts
from autopar.errors import AutoparError

log = logging.getLogger("autopar")

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
ASKING = "asking whether to stop"


def should_stop() -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. Every rank calls it, and all get the same answer.

    From its first call on, those signals no longer end the process. Only the hosts communicate: no GPU is waited for.
    """
    _listen()
    return _agree().is_stopping


@contextlib.contextmanager
def listening(earlier: Mapping[Any, Any] | None = None) -> Iterator[Callable[[], signal.Signals | None]]:
    """Listen for the length of a framework's loop. `earlier` has the script's handlers, if others are in their place.

    It gives a function that every rank calls. That returns each signal once, so a later loop does not stop for it.
    """

    def take() -> signal.Signals | None:
        inbox = _agree()
        number, inbox.agreed = inbox.agreed, 0
        return signal.Signals(number) if number else None

    replaced = _listen(earlier)
    try:
        yield take
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)


@dataclass
class _Inbox:
    """The signals of this process, by number."""

    own: int = 0
    """One that the other ranks have not been told of."""
    agreed: int = 0
    """One that all ranks know of, and for which no framework has stopped."""
    is_stopping: bool = False


@dataclass(frozen=True)
class _Handler:
    """Notes a signal, and passes it on to the script's own handler."""

    previous: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _inbox().own = number
        if callable(self.previous):
            self.previous(number, frame)


def _listen(earlier: Mapping[Any, Any] | None = None) -> dict[int, Any]:
    """Install the handlers where they are missing, and return those that they replace. Only the main thread can."""
    _inbox()
    found = {number: signal.getsignal(number) or signal.SIG_DFL for number in SIGNALS}
    replaced: dict[int, Any] = {n: handler for n, handler in found.items() if not isinstance(handler, _Handler)}
    if replaced and threading.current_thread() is not threading.main_thread():
        _warn_of_thread()
        return {}
    for number, handler in replaced.items():
        signal.signal(number, _Handler((earlier or {}).get(number, handler)))
    return replaced


@functools.cache
def _warn_of_thread() -> None:
    log.warning("autopar: signals still end this process. To stop at a step, call `should_stop()` on the main thread.")


@functools.cache
def _inbox() -> _Inbox:
    """The process's one inbox. Making it also prepares the child processes for signals.

    torchrun signals a rank's whole process group, and a loader raises as soon as a worker dies. So the workers get
    groups of their own. They still end with their rank.
    """
    for child in multiprocessing.active_children():
        if child.daemon and child.pid:
            with contextlib.suppress(OSError):  # only one that was forked can be moved
                os.setpgid(child.pid, 0)
    before_each_worker(os.setpgrp)
    os.register_at_fork(after_in_child=_stop_listening)
    return _Inbox()


def _stop_listening() -> None:
    """A forked process must still end when its parent terminates it."""
    for number in SIGNALS:
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.previous or signal.SIG_DFL)


def _agree() -> _Inbox:
    """Tell the other ranks of this one's signal, and learn of theirs."""
    inbox = _inbox()
    if number := _largest(inbox.own):
        inbox.own, inbox.agreed, inbox.is_stopping = 0, number, True
    return inbox


def _largest(number: int) -> int:
    if dist.is_initialized():
        with (world := all_hosts()).mirrored(ASKING, lambda: ("function", _agree)):
            return max(world.sync(ASKING, number)[0].distinct)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return number
    if rendezvous.missing_variables():  # the ranks cannot meet until the script starts its group
        return 0
    try:
        return _early_tree()[0].all_reduce(number, max, lambda: TIMEOUT.total_seconds())
    except OSError as error:
        raise AutoparError(f"this rank is {ASKING}, but another has ended or did not come") from error


@functools.cache
def _early_tree() -> tuple[Tree, dist.Store]:
    """Connections for the time before there is a process group, which the script may still want to start itself."""
    store, rank, size = rendezvous.meet(TIMEOUT)
    (tree := Tree(rank, size)).connect(store, TIMEOUT.total_seconds())
    return tree, store
