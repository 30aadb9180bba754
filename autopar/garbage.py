"""Keeping Python's garbage collector out of the compiler's way."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Make collections rare meanwhile. A graph is millions of objects that stay, and each would go over them all."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000) if thresholds[0] else 0, max(thresholds[1], 50), thresholds[2])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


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
