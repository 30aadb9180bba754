"""Taking the tensors out of arguments and results of any shape, and putting others back.

Pickle does the walking, so dataclasses, caches and user classes work without being registered anywhere.
The bytes never leave the process.
"""

import copy
import dataclasses
import inspect
import io
import operator
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.errors import CaptureError

_BY_REFERENCE = (type, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module, torch.Generator)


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
        references = self.references

        class Filler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return tensors[index] if index >= 0 else references[~index]

        return Filler(io.BytesIO(self.data)).load()


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, kept: tuple[type, ...], known: Mapping[int, Any]) -> None:
        super().__init__(file)
        self._known = known
        self._kept = (*_BY_REFERENCE, torch.SymInt, torch.SymFloat, torch.SymBool, *kept)
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.references: list[Any] = []

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, Tensor):
            return self.tensors.setdefault(id(item), (len(self.tensors), item))[0]
        if isinstance(item, self._kept) and not isinstance(item, bool):
            self.references.append(bool(item) if isinstance(item, torch.SymBool) else item)
            return -len(self.references)
        if id(item) in self._known:
            self.references.append(self._known[id(item)])
            return -len(self.references)
        return None


def split(
    item: Any, kept: tuple[type, ...] = (), known: Mapping[int, Any] | None = None
) -> tuple[Template, list[Tensor]]:
    """Take the tensors out of an object.

    Objects of the `kept` types go among the template's references, as functions and modules do. So does what `known`
    has for an object's id, in place of that object.
    """
    if isinstance(item, Tensor):
        return Template(), [item]
    file = io.BytesIO()
    splitter = _Splitter(file, kept, known or {})
    try:
        splitter.dump(item)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CaptureError(f"a {type(item).__name__} passed to or from the model cannot be copied: {error}") from None
    return Template(file.getvalue(), tuple(splitter.references)), [tensor for _, tensor in splitter.tensors.values()]


@dataclass(frozen=True)
class Argument:
    name: str
    keyword: bool
    template: Template
    tensors: int


@dataclass(frozen=True)
class Arguments:
    """One call's arguments, in an order that does not depend on how the caller spelled them."""

    parts: tuple[Argument, ...]
    tensors: list[Tensor]
    repeats: tuple[tuple[int, int], ...] = ()
    """The place of each tensor that is passed again, with the place where it first was."""

    @staticmethod
    def of(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        """`names` are those of the callee's positional parameters."""
        given = [(names[i] if i < len(names) else f"arg{i}", False, item) for i, item in enumerate(args)]
        given += [(name, True, kwargs[name]) for name in sorted(kwargs)]
        parts, tensors = [], []
        for name, keyword, item in given:
            template, found = split(item)
            parts.append(Argument(name, keyword, template, len(found)))
            tensors += found
        firsts: dict[int, int] = {}
        places = [(place, firsts.setdefault(id(x), place)) for place, x in enumerate(tensors)]
        return Arguments(tuple(parts), tensors, tuple(pair for pair in places if pair[0] != pair[1]))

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
        return [item for p, item in filled if not p.keyword], {p.name: item for p, item in filled if p.keyword}


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def scalars_only(output: Any) -> tuple[Any, list[str]]:
    """If `output` has a scalar `loss` to differentiate, blank the fields that hold larger tensors, and name them."""
    if isinstance(output, Mapping):
        fields = dict(output)
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        fields = output._asdict()
    elif dataclasses.is_dataclass(output):
        fields = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    else:
        fields = {} if isinstance(output, Tensor) else getattr(output, "__dict__", {})
    loss = fields.get("loss")
    if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
        return output, []
    blank = {name: None for name, item in fields.items() if any(tensor.ndim for tensor in split(item)[1])}
    if dataclasses.is_dataclass(output) and isinstance(output, Mapping):  # its constructor leaves None out of the keys
        return dataclasses.replace(output, **blank), list(blank)
    if isinstance(output, tuple):
        return output._replace(**blank), list(blank)  # type: ignore[attr-defined]
    result = copy.copy(output)
    for name in blank:
        (operator.setitem if isinstance(result, Mapping) else object.__setattr__)(result, name, None)
    return result, list(blank)
