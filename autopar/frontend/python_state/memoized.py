"""Functions under `functools.lru_cache`, whose entries no watch can undo."""

import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from autopar import _torch
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.namespaces import is_scripts_object

KIND = type(functools.cache(print))


def is_filling(functions: Iterable[Any]) -> bool:
    """Whether one of these is running, and is the script's. Later calls find its result, and do not repeat its work."""
    codes = {code for x in functions if (code := getattr(x.__wrapped__, "__code__", None))}
    frame: FrameType | None = sys._getframe() if codes else None
    while frame and not (frame.f_code in codes and is_script(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame is not None


def take_fakes(function: Any) -> list[Tensor]:
    """Empty its cache if a trace has left fake tensors there, and return those."""
    entries = [x for x in gc.get_referents(function) if x is not vars(function) and not callable(x)]
    if found := list(_fakes(entries)):
        function.cache_clear()
    return found


def mutable_results(function: Any) -> tuple[Any, ...]:
    """The containers and the script's objects that it has cached, in an order that its use does not change."""
    parts = gc.get_referents(function)
    *bounded, table = parts[: next(i for i, x in enumerate(parts) if x is function.__wrapped__)]
    found = (x for x in (*bounded, *table.values()) if isinstance(x, dict | list | set) or is_scripts_object(x))
    return tuple(sorted(found, key=id))


def _fakes(item: Any, depth: int = 6) -> Iterator[Tensor]:
    if isinstance(item, _torch.FakeTensor):
        yield item
    elif depth and not isinstance(item, Tensor) and not callable(item):
        for child in gc.get_referents(item):
            yield from _fakes(child, depth - 1)
