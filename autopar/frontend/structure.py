"""Taking the tensors out of arguments and results of any shape, and putting others back.

Pickle does the walking, so dataclasses, caches and user classes work without being registered anywhere.
The bytes never leave the process.
"""

import argparse
import copyreg
import enum
import inspect
import io
import pickle
import types
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.frontend.origin import is_scripts_class
from autopar.frontend.raw_copies import PICKLING, raw_reduction

_BY_REFERENCE = (type, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module, torch.Generator)
_CONTAINERS = (dict, UserDict, list, set, deque, np.ndarray, types.SimpleNamespace, argparse.Namespace)


@dataclass(frozen=True, eq=False)
class Identity:
    """Stands for an object, and compares by `is`. It keeps the object alive, so that its id is not reused."""

    item: Any

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.item is other.item


@dataclass(frozen=True)
class Template:
    """An object less its tensors. Equal templates mean equal objects."""

    data: bytes = b""
    references: tuple[Any, ...] = ()

    def mapped(self, function: Callable[[Any], Any]) -> "Template":
        return Template(self.data, tuple(map(function, self.references)))

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        if not self.data:
            return tensors[0]
        references = [item.item if type(item) is Identity else item for item in self.references]
        return _Filler(self.data, tensors, references).load()


class _Filler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Tensor], references: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._references = tensors, references

    def persistent_load(self, index: int) -> Any:
        return self._tensors[index] if index >= 0 else self._references[~index]


class Parts(NamedTuple):
    template: Template
    tensors: list[Tensor]
    copied: list[Any]
    """The objects of the script's own classes and the changeable containers, of which the template has copies."""


class Splitter(pickle.Pickler):
    """For one object."""

    def __init__(self, kept: tuple[type, ...] = (), known: Mapping[int, Any] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._known = known or {}
        self._kept = (*_BY_REFERENCE, torch.SymInt, torch.SymFloat, torch.SymBool, *kept)
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._references: list[Any] = []
        self._copied: list[Any] = []

    def parts_of(self, item: Any) -> Parts:
        try:
            self.dump(item)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            kind = type(item).__name__
            raise CaptureError(f"a {kind} passed to or from the model cannot be copied: {error}") from None
        tensors = [tensor for _, tensor in self._tensors.values()]
        return Parts(Template(self._file.getvalue(), tuple(self._references)), tensors, self._copied)

    def refer(self, reference: Any) -> int:
        self._references.append(reference)
        return -len(self._references)

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, Tensor):
            return self._tensors.setdefault(id(item), (len(self._tensors), item))[0]
        if type(item) is object or (isinstance(item, self._kept) and not isinstance(item, bool)):
            return self.refer(bool(item) if isinstance(item, torch.SymBool) else item)
        if id(item) in self._known:
            return self.refer(self._known[id(item)])
        if is_scripts_class(type(item)) and isinstance(item, enum.Enum):  # its attributes may change
            return self.refer(item)
        if isinstance(item, _CONTAINERS) or is_scripts_class(type(item)):
            self._copied.append(item)
        return None

    def reducer_override(self, item: Any) -> Any:
        """A model's output may be a dataclass and a dict at once. Its constructor would put the keys in field order."""
        if isinstance(item, OrderedDict) and is_dataclass(item):
            return copyreg.__newobj__, (type(item),), dict(vars(item)), None, iter(item.items())  # type: ignore[attr-defined]
        if isinstance(item, dict) and id(getattr(item, "__dict__", None)) == id(item):
            return _own_attributes, (type(item),), None, None, iter(dict.items(item))
        return raw_reduction(item)


def _own_attributes(kind: type[dict[Any, Any]]) -> dict[Any, Any]:
    """An empty dict whose entries are its attributes. Pickle would give it a separate table of those."""
    item = kind.__new__(kind)
    object.__setattr__(item, "__dict__", item)
    return item


def split(
    item: Any, kept: tuple[type, ...] = (), known: Mapping[int, Any] | None = None
) -> tuple[Template, list[Tensor]]:
    """Take the tensors out of an object.

    Objects of the `kept` types go among the template's references, as functions and modules do. So does what `known`
    has for an object's id, in place of that object.
    """
    return _split(item, kept, known or {})[:2]


def _split(item: Any, kept: tuple[type, ...], known: Mapping[int, Any]) -> tuple[Template, list[Tensor], list[Any]]:
    return (Template(), [item], []) if isinstance(item, Tensor) else Splitter(kept, known).parts_of(item)


def lost_in_a_copy(item: Any) -> set[str]:
    """The attributes that an object's own way of pickling leaves out or replaces."""
    kind, attributes = type(item), getattr(item, "__dict__", {})
    if not is_scripts_class(kind):  # of a library's, only those that a script has put on a batch count
        is_batch = isinstance(item, UserDict)
        attributes = {k: x for k, x in attributes.items() if k != "data" and k[:1] != "_"} if is_batch else {}
    if not attributes or all(getattr(kind, name) is getattr(object, name) for name in PICKLING):
        return set()
    if isinstance(reduced := item.__reduce_ex__(pickle.DEFAULT_PROTOCOL), str):  # a global, which is not copied
        return set()
    given, state = reduced[1], reduced[2] if len(reduced) > 2 else None
    parts = state.values() if isinstance(state, dict) else state if isinstance(state, tuple | list) else [state]
    kept = {*map(id, given), *map(id, parts)}
    return {name for name, value in attributes.items() if id(value) not in kept}


def lost_in_copies(item: Any, known: Mapping[int, Any]) -> set[str]:
    """The same for all that `split` would copy."""
    return {f"`{name}` of a {type(x).__name__}" for x in _split(item, (), known)[2] for name in lost_in_a_copy(x)}


def without_tensors(items: Sequence[Any]) -> list[Any]:
    """Those of the objects that hold no tensor."""
    return [item for item in items if not split(item)[1]]


@dataclass(frozen=True)
class Argument:
    name: str
    keyword: bool
    template: Template
    tensors: int
    position: int = -1
    """If `**kwargs` takes it, its position there. The model can see that order."""


@dataclass(frozen=True)
class Arguments:
    """One call's arguments, in an order that does not depend on how the caller spelled them."""

    parts: tuple[Argument, ...]
    tensors: list[Tensor]
    repeats: tuple[tuple[int, int], ...] = ()
    """The place of each tensor that is passed again, with the place where it first was."""
    copied: tuple[Any, ...] = ()
    """The containers and the script's objects of which a trace would get copies."""
    shares: bool = False
    """Whether one of those, or a tuple of tensors, is in several arguments. Each argument gets a copy of its own."""
    containers: tuple[int, ...] = ()
    """The ids of the arguments that are dicts or lists. A trace gets a copy of each, too."""

    @staticmethod
    def of(
        names: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_held: Callable[[Any], bool] = lambda _: False,
    ) -> "Arguments":
        """`names` are those of the callee's positional parameters.

        An object that the model holds too, such as one of its tasks, is passed itself, as it may be compared with `is`.
        """
        given = [(names[i] if i < len(names) else f"arg{i}", False, item) for i, item in enumerate(args)]
        given += [(name, True, kwargs[name]) for name in sorted(kwargs)]
        positions = {name: index for index, name in enumerate(name for name in kwargs if name not in names)}
        parts, tensors, copied, ids = [], [], [], list[int]()
        for name, keyword, item in given:
            template, found, objects = _split(item, (), {})
            if held := without_tensors(list(filter(is_held, objects))):
                template, found, objects = _split(item, (), {id(x): Identity(x) for x in held})
            parts.append(Argument(name, keyword, template, len(found), positions.get(name, -1)))
            copied += objects
            ids += {*map(id, objects), *([id(item)] if found and isinstance(item, tuple) else ())}
            tensors += found
        firsts: dict[int, int] = {}
        places = [(place, firsts.setdefault(id(x), place)) for place, x in enumerate(tensors)]
        repeats = tuple(pair for pair in places if pair[0] != pair[1])
        containers = tuple(id(item) for _, _, item in given if isinstance(item, dict | list))
        return Arguments(tuple(parts), tensors, repeats, tuple(copied), len(set(ids)) < len(ids), containers)

    @property
    def references(self) -> list[Any]:
        """The functions, modules and objects among them that a trace gets themselves."""
        return [item for part in self.parts for item in part.template.references]

    def shared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Stand-ins for its tensors, with one for all the places of a tensor that is passed again."""
        firsts = dict(self.repeats)
        return [tensors[firsts.get(place, place)] for place in range(len(tensors))]

    @property
    def names(self) -> list[str]:
        return [f"{p.name}.{i}" if p.template.data else p.name for p in self.parts for i in range(p.tensors)]

    def fill(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        rest = iter(tensors)
        filled = [(part, part.template.fill([next(rest) for _ in range(part.tensors)])) for part in self.parts]
        filled.sort(key=lambda pair: pair[0].position if pair[0].keyword else -1)
        return [item for p, item in filled if not p.keyword], {p.name: item for p, item in filled if p.keyword}


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
