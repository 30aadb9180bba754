"""Frozen dataclasses to and from JSON values, checked against their annotations."""

import dataclasses
import functools
import math
import types
import typing
from typing import Any


def encode(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {field.name: encode(getattr(item, field.name)) for field in dataclasses.fields(item)}
    if isinstance(item, dict):
        return {key: encode(item[key]) for key in sorted(item)}
    return [encode(child) for child in item] if isinstance(item, tuple) else item


def decode(kind: Any, item: Any, path: str = "") -> Any:
    """Raises ValueError, with the path of what is wrong."""
    origin, parameters = _parts(kind)
    if origin is types.UnionType:
        matching = [option for option in parameters if _is_json_for(option, item)]
        return decode((matching or parameters)[0], item, path)
    if not _is_json_for(kind, item):
        raise ValueError(f"{path or 'the file'} cannot be {repr(item)[:40]}")
    if origin is tuple:
        return tuple(decode(parameters[0], child, f"{path}[{index}]") for index, child in enumerate(item))
    if origin is dict:
        return {key: decode(parameters[1], child, f"{path}[{key!r}]") for key, child in item.items()}
    if type(item) is not dict:
        return int(item) if kind is int else item
    given = {}
    for name, hint, is_required in _fields(kind):
        where = f"{path}.{name}" if path else name
        if name in item:
            given[name] = decode(hint, item[name], where)
        elif is_required:
            raise ValueError(f"{where} is missing")
    return kind(**given)


def _is_json_for(kind: Any, item: Any) -> bool:
    if kind in (int, float):
        is_number = type(item) in (int, float) and 0 <= item < (math.inf if kind is float else 2**100)
        return is_number and (kind is float or item % 1 == 0)  # some tools write every number as a float
    return type(item) is _json_type(kind)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _json_type(kind: Any) -> Any:
    container = dict if dataclasses.is_dataclass(kind) else typing.get_origin(kind) or kind
    return list if container is tuple else container


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, bool]]:
    """Each one's name, its annotation, and whether it has no default."""
    hints, missing = typing.get_type_hints(kind), dataclasses.MISSING
    return [(x.name, hints[x.name], x.default is x.default_factory is missing) for x in dataclasses.fields(kind)]
