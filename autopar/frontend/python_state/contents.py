"""Objects that keep their state where no attribute shows it: arrays, random generators, iterators and wrappers."""

import array
import ctypes
import enum
import functools
import gc
import inspect
import io
import operator
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autopar.frontend.origin import is_scripts_class, is_users
from autopar.frontend.watch import Slot

_BUFFERS: Any = (bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)
KINDS: Any = (np.ndarray, *_BUFFERS, random.Random, np.random.RandomState, np.random.Generator)
"""Those that have a slot."""
_CONSTANT = frozenset(
    """builtins torch re datetime zoneinfo decimal fractions pathlib operator types typing functools _abc _struct
    _thread _contextvars""".split()
)
"""The packages whose objects without attributes never change, or show it only through methods that a trace hears of."""


def may_change(item: Any) -> bool:
    """Of an object that has neither attributes nor a slot. A trace notices draws from NumPy's global generator."""
    if isinstance(item, np.dtype | np.random.RandomState) or callable(item) or "__slots__" in vars(type(item)):
        return False
    if inspect.isdatadescriptor(item):  # such as a named tuple's field
        return False
    return isinstance(item, memoryview) or str(type(item).__module__).partition(".")[0] not in _CONSTANT


def slot_for(item: Any) -> Slot | None:
    """One that holds the object's state as bytes, if it is of such a kind."""
    if isinstance(item, np.ndarray):
        return _pickled(lambda: item, functools.partial(np.copyto, item))
    if isinstance(item, _BUFFERS):
        return Slot(lambda: bytes(item), functools.partial(_fill, item), is_opaque=True)
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return None if item is random.random.__self__ else _pickled(item.getstate, item.setstate)  # type: ignore[attr-defined]
    if isinstance(item, np.random.RandomState):
        return None if item is np.random.rand.__self__ else _pickled(item.get_state, item.set_state)  # type: ignore[attr-defined]
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return _pickled(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def is_table(item: Any) -> bool:
    """Such as a data frame, which can be compared but not put back."""
    return hasattr(type(item), "__array__") and hasattr(type(item), "to_numpy")


def is_consumed(item: Iterator[Any]) -> bool:
    """Whether taking from it changes what cannot be put back. The script's own kinds have attributes to watch."""
    advance = type(item).__next__
    is_watched = inspect.isfunction(advance) and is_users(advance.__code__.co_filename)
    return not (is_watched or isinstance(item, io.IOBase))


def _pickled(read: Any, write: Any) -> Slot:
    return Slot(lambda: pickle.dumps(read()), lambda state: write(pickle.loads(state)), is_opaque=True)


def _fill(buffer: Any, content: bytes) -> None:
    memoryview(buffer).cast("B")[:] = content


def behind_value(item: Any) -> Any:
    """What may change in an object that otherwise counts by its value. NumPy's records are views of an array."""
    if isinstance(item, slice):
        return item.start, item.stop, item.step
    return item.value if isinstance(item, enum.Enum) else item.base if isinstance(item, np.void) else None


def parts_of(item: Any) -> Iterable[Any] | None:
    """Of an object that only wraps a function."""
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):  # a list's `append`, or `Function.apply`
        owner = item.__self__
        is_free = not is_scripts_class(owner) if isinstance(owner, type) else isinstance(owner, types.ModuleType | None)
        return None if is_free else (item.__name__, owner)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, operator.itemgetter | operator.attrgetter | operator.methodcaller):
        return tuple(x for x in gc.get_referents(item) if x is not type(item))
    if isinstance(item, staticmethod | classmethod):
        return (item.__func__,)
    return (item.fget, item.fset) if isinstance(item, property) else None
