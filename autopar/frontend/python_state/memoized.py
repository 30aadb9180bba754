"""Functions under `functools.lru_cache`, whose entries no watch can undo."""

import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from autopar import _torch
from autopar.frontend.origin import is_script, is_scripts_object

KIND = type(functools.cache(print))


def is_filling(functions: Iterable[Any]) -> bool:
    """Whether one of these is running, and is the script's. Later calls find its result, and do not repeat its work."""
    codes = {code for x in functions if (code := getattr(inspect.unwrap(x), "__code__", None))}
    frame: FrameType | None = sys._getframe() if codes else None
    while frame and not (frame.f_code in codes and is_script(frame.f_code.co_filename)):
        frame = frame.f_back
    return frame is not None


def take_fakes(function: Any) -> Sequence[Tensor]:
    """Empty its cache if a trace has left fake tensors there, and return those."""
    entries = [x for x in gc.get_referents(function) if x is not vars(function) and not callable(x)]
    if found := [x for x in tensors_in(entries) if isinstance(x, _torch.FakeTensor)]:
        function.cache_clear()
    return found


def wrappers_of(code: CodeType, functions: Iterable[Any]) -> list[Any]:
    """Those of these that memoize this code, if it is the script's."""
    is_plain = is_script(code.co_filename) and not code.co_flags & inspect.CO_GENERATOR
    return [x for x in functions if is_plain and getattr(inspect.unwrap(x), "__code__", None) is code]


def mutable_results(function: Any) -> tuple[Any, ...]:
    """The containers and the script's objects that it has cached, in an order that its use does not change."""
    return tuple(x for x in _results(function) if isinstance(x, dict | list | set) or is_scripts_object(x))


def oldest_tensor(function: Any) -> Tensor | None:
    """It is another once the cache has been cleared, and stays as more are added."""
    return next(_constants(function), None)


def count_writes(function: Any) -> int:
    return sum(_torch.version(x) for x in _constants(function) if not x.is_inference())


def tensors_in(item: Any, depth: int = 6) -> Iterator[Tensor]:
    """Those that an object holds, other than through a function or a module."""
    if isinstance(item, Tensor):
        yield item
    elif depth and not callable(item):
        for child in gc.get_referents(item):
            yield from tensors_in(child, depth - 1)


def _results(function: Any) -> list[Any]:
    """From the oldest. The collector sees each key of a bounded cache, and then its result."""
    parts = gc.get_referents(function)
    *bounded, table = parts[: next(i for i, x in enumerate(parts) if x is function.__wrapped__)]
    following = {id(key): x for key, x in itertools.pairwise(bounded) if not isinstance(x, type)}
    return [following.get(id(key), item) for key, item in table.items()]


def _constants(function: Any) -> Iterator[Tensor]:
    """The tensors that it has cached alone or in tuples. A graph holds them, and not the state."""
    found = (x for item in _results(function) for x in (item if isinstance(item, tuple) else (item,)))
    return (x for x in found if isinstance(x, Tensor))
