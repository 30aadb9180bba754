"""Keeping Python's garbage collector, and its allocation of frames, out of the compiler's way."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SELDOM = 400_000
"""New objects between two collections."""
_WIDE_FRAME = 2**15
"""In words. Python doubles a chunk until the frame fits, so nearly as many stay free behind it."""


def with_room_for_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Let all the calls that a function makes share one large chunk of Python's stack.

    Python keeps frames in chunks of 16 KiB, and unmaps one as soon as it is empty. A loop whose calls cross the end of
    a chunk pays two system calls and a page fault for each, and a deep stack always has such loops.
    """

    def wide(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    wide.__code__ = wide.__code__.replace(co_stacksize=_WIDE_FRAME)
    return functools.wraps(function)(wide)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Make collections rare meanwhile. A graph is millions of objects that stay, and each would go over them all."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _SELDOM) if thresholds[0] else 0, max(thresholds[1], 50), thresholds[2])
    try:
        yield
    finally:
        if gc.isenabled() and 0 < thresholds[0] < _SELDOM and gc.get_count()[0] > _SELDOM // 8:
            _settle()
        gc.set_threshold(*thresholds)


def _settle() -> None:
    """Free the young garbage, and move the rest to the oldest generation in the same pass.

    That would make a full collection due, which takes half a second once torch is imported. Freezing resets its count.
    """
    gc.collect(1)
    if not gc.get_freeze_count():  # what the script has frozen must stay so
        gc.freeze()
        gc.unfreeze()


@contextlib.contextmanager
def noting_collections() -> Iterator[None]:
    """Meanwhile `is_collecting` can tell."""
    gc.callbacks.append(_note)
    try:
        yield
    finally:
        gc.callbacks.remove(_note)


def is_collecting() -> bool:
    """Whether the collector is at work on this thread, so that the code which runs is some object's finalizer."""
    return getattr(_collector, "phase", "stop") == "start"


_collector = threading.local()


def _note(phase: str, _counts: object) -> None:
    _collector.phase = phase
