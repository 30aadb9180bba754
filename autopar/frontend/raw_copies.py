"""Copying an object by what it holds.

Pickle builds a copy with the class's own `__new__`, `append`, `__setitem__` and the like. If those convert what they
are given, or fill in defaults, the copy differs from the original.
"""

import abc
import functools
import typing
from collections import OrderedDict
from types import BuiltinFunctionType
from typing import Any

from autopar.frontend.origin import is_scripts_class

PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
_RUN_BY_PICKLE: dict[type, tuple[str, ...]] = {
    OrderedDict: ("__setitem__", "items", "__init__"),
    dict: ("__setitem__", "items"),
    list: ("append", "extend", "__iter__"),
    tuple: ("__getnewargs__",),
    object: (),
}


def raw_class(table: dict[Any, Any]) -> Any:
    """The class that holds a dict's entries. Its methods bypass a subclass's, which may convert or count."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


def raw_entries(table: dict[Any, Any]) -> dict[Any, Any]:
    return dict(raw_class(table).items(table))


def raw_reduction(item: Any) -> Any:
    """For pickle, if the object's class is the script's and pickle would run its code. Otherwise `NotImplemented`."""
    kind: type = type(item)
    if (base := _base_of(kind)) is None:
        return NotImplemented
    contents = raw_entries(item) if issubclass(base, dict) else list(list.__iter__(item)) if base is list else None
    given = [tuple(tuple.__iter__(item))] if base is tuple else []
    return _new, (base, kind, *given), (contents, getattr(item, "__dict__", None)), None, None, _fill


def with_items(table: dict[Any, Any], entries: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """A dict of the same class, with these in place of its own."""
    _fill(result := _new(raw_class(table), type(table)), (entries, attributes))
    return result


@functools.lru_cache(maxsize=1024)
def _base_of(kind: type) -> type | None:
    """The built-in class that has its contents, unless it needs no raw copy, or may hold more than those show."""
    base = next(each for each in _RUN_BY_PICKLE if issubclass(kind, each))
    own = [each for each in kind.__mro__ if each not in (*base.__mro__, abc.ABC, typing.Generic)]
    names = {name for each in own if "_fields" not in vars(each) for name in vars(each)}  # a named tuple's are harmless
    is_plain = names.isdisjoint(PICKLING) and all(
        is_scripts_class(each)
        and not vars(each).get("__slots__")
        and not isinstance(vars(each).get("__new__"), BuiltinFunctionType)
        for each in own
    )
    return base if is_plain and names & {"__new__", "__setstate__", *_RUN_BY_PICKLE[base]} else None


def _new(base: Any, kind: type, *given: Any) -> Any:
    return base.__new__(kind, *given)


def _fill(item: Any, state: tuple[Any, dict[str, Any] | None]) -> None:
    contents, attributes = state
    if attributes:
        vars(item).update(attributes)
    if isinstance(contents, list):
        list.extend(item, contents)
    elif contents:
        for key, value in contents.items():
            raw_class(item).__setitem__(item, key, value)
