"""Keeping Python's garbage collector out of the compiler's way."""

import contextlib
import gc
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
