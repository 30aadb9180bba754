"""Everything outside its arguments that a model's forward pass can depend on.

A trace has no guards, so a `State` is taken before each call: its `key` says which trace applies.
It covers what is reachable from the model: attributes, containers, config objects, hooks, closures, and the
globals that a `forward` or hook names.
"""

import contextlib
import enum
import functools
import inspect
import logging
import operator
import types
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.frontend import successors

MAX_OBJECT_DEPTH = 3
"""Plain objects are followed this far from a module; beyond it they are compared by identity."""
MAX_ITEMS = 10_000

_ATOMS = (type(None), bool, int, str, bytes, torch.dtype, torch.device, enum.Enum, type, range)
_NUMBERS = (float, complex, slice, np.generic)
_OPAQUE = (types.ModuleType, logging.Logger, torch.optim.Optimizer, torch.distributed.ProcessGroup)


@dataclass(frozen=True, eq=False)
class _Identity:
    """Compares by `is`, and keeps the object alive so that its id is not reused."""

    item: Any

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.item is other.item


class State:
    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        """Each tensor once: the parameters, in the model's order, then the rest."""
        self.names: list[str] = []
        self.dicts: dict[str, dict[Any, Any]] = {}
        """Every dict that was walked, modules' attribute tables included, by path."""
        self.facts: dict[str, object] = {}
        self.places: dict[int, int] = {}
        """By id, the place in `tensors` of each tensor that the model can reach, or of its successor."""
        self._homes: list[tuple[Any, Any, int]] = []
        self._sequences: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._paths: dict[int, str] = {}

        self.buffers = list(model.buffers())
        self._registered = set(map(id, chain(model.parameters(), self.buffers)))
        for name, parameter in model.named_parameters():
            self._number(parameter, name)
        self.parameters = len(self.tensors)
        modules = list(model.named_modules())
        self._paths.update((id(module), name) for name, module in modules)
        for name, module in modules:
            self._walk_module(module, name)
        self.key = frozenset(self.facts.items())
        self._copies = {path: dict(items) for path, items in self.dicts.items()}
        self._contents = self._read_contents()
        self._types = self._read_types()

    def is_current(self) -> bool:
        """Whether nothing was touched since this was taken. Far cheaper than taking a new one."""
        contents = self._read_contents()
        return (
            len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and self._read_types() == self._types
            and all(array.tobytes() == data for array, data in self._arrays)
        )

    def changes(self, other: "State") -> list[str]:
        return sorted({path for path, _ in self.key ^ other.key}, key=len)

    def stored_tensors(self) -> Iterator[tuple[str, Any, list[Any]]]:
        """Each dict entry that has been given a tensor since: the dict's path, the key, and the old item if any."""
        for path, before in self._copies.items():
            for key, item in list(self.dicts[path].items()):
                if isinstance(item, Tensor) and item is not before.get(key):
                    yield path, key, [before[key]] if key in before else []

    def replace(self, tensors: Sequence[Tensor]) -> None:
        """Put `tensors` wherever the model holds its own."""
        for container, key, index in self._homes:
            container[key] = tensors[index]

    @contextlib.contextmanager
    def substituted(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put `tensors` where the model's are. Afterwards, undo that and any other change that stored a fake."""
        contents = [(item, dict(item)) for item in self.dicts.values()] + [(item, [*item]) for item in self._sequences]
        cells = [(cell, cell.cell_contents) for cell in self._cells]
        self.replace(tensors)
        try:
            yield
        finally:
            for container, before in contents:
                _remove_fakes(container, before)
            self.replace(self.tensors)
            for cell, before in cells:
                if _holds_fake(cell.cell_contents):
                    cell.cell_contents = before

    def _read_contents(self) -> list[Any]:
        dicts = self.dicts.values()
        return [
            *chain.from_iterable(map(dict.values, filter(None, dicts))),
            *chain.from_iterable(self._sequences),
            *[names.get(name) for names, name in self._globals],
            *[cell.cell_contents for cell in self._cells],
        ]

    def _read_types(self) -> list[Any]:
        lengths = [*map(len, self.dicts.values()), *map(len, self._sequences)]
        return [lengths, [(t.shape, t.dtype, t.requires_grad, t.device) for t in self.tensors]]

    def _number(self, tensor: Tensor, path: str) -> int:
        current = successors.current(tensor, self._registered)
        if id(current) not in self.places:
            self.places[id(current)] = len(self.tensors)
            self.tensors.append(current)
            self.names.append(path)
        return self.places.setdefault(id(tensor), self.places[id(current)])

    def _walk_module(self, module: nn.Module, path: str) -> None:
        for name, buffer in _torch.module_tables(module)[1].items():
            if buffer is not None:
                self._number(buffer, _join(path, name))
        self.facts[path] = type(module)
        self._walk_dict(vars(module), path, 0)
        self._walk(inspect.unwrap(type(module).forward), _join(path, "forward()"), 1)

    def _walk_dict(self, items: dict[Any, Any], path: str, depth: int) -> None:
        self.dicts[path] = items
        for key, item in items.items():
            self._walk(item, _join(path, key), depth, (items, key))

    def _walk(self, item: Any, path: str, depth: int, home: tuple[Any, Any] | None = None) -> None:
        if isinstance(item, _ATOMS):
            self.facts[path] = (type(item), item)
        elif isinstance(item, _NUMBERS):
            self.facts[path] = repr(item)
        elif isinstance(item, Tensor):
            index = self._number(item, path)
            self.facts[path] = (index, item.shape, item.dtype, item.requires_grad)
            if home:
                self._homes.append((*home, index))
        elif isinstance(item, tuple | frozenset) and len(item) <= MAX_ITEMS:
            self.facts[path] = (type(item), len(item))
            for index, child in enumerate(item):
                self._walk(child, _join(path, index), depth)
        elif id(item) in self._paths:
            self.facts[path] = ("same as", self._paths[id(item)])
        else:
            self._paths[id(item)] = path
            self.facts[path] = self._walk_inside(item, path, depth)

    def _walk_inside(self, item: Any, path: str, depth: int) -> object:
        if isinstance(item, dict) and len(item) <= MAX_ITEMS:
            self._walk_dict(item, path, depth)
            return tuple(item)
        if isinstance(item, list | set | deque) and len(item) <= MAX_ITEMS:
            self._sequences.append(item)
            for index, child in enumerate(item):
                self._walk(child, _join(path, index), depth, None if isinstance(item, set) else (item, index))
            return len(item)
        if isinstance(item, np.ndarray) and item.size <= MAX_ITEMS:
            self._arrays.append((item, item.tobytes()))
            return item.shape, item.dtype, item.tobytes()
        if isinstance(item, nn.Module):  # one that the model uses without registering it
            self._walk_module(item, path)
            return type(item)
        if depth >= MAX_OBJECT_DEPTH or isinstance(item, _OPAQUE):
            return _Identity(item)
        if isinstance(item, types.FunctionType):
            self._walk_function(item, path, depth + 1)
            return item.__code__
        if isinstance(item, types.MethodType):
            parts: tuple[Any, ...] = (item.__func__, item.__self__)
        elif isinstance(item, functools.partial):
            parts = (item.func, item.args, item.keywords)
        elif hasattr(item, "__dict__") and isinstance(item.__dict__, dict):
            self._walk_dict(item.__dict__, path, depth + 1)
            return type(item)
        elif isinstance(item, weakref.ref):
            return type(item)
        else:
            return _Identity(item)
        self._walk(parts, _join(path, "()"), depth)
        return type(item)

    def _walk_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        self._walk(function.__defaults__, _join(path, "defaults"), depth)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                self._walk(cell.cell_contents, _join(path, name), depth)
                self._cells.append(cell)
        names = function.__globals__
        for name in function.__code__.co_names:
            if name in names and (isinstance(names[name], nn.Module) or not callable(names[name])):
                self._globals.append((names, name))
                self._walk(names[name], _join(path, name), depth)


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _holds_fake(item: Any, depth: int = 3) -> bool:
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple | deque):
        return depth > 0 and any(_holds_fake(child, depth - 1) for child in item)
    return isinstance(item, _torch.FakeTensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _remove_fakes(container: Any, before: Any) -> None:
    if isinstance(container, dict):
        for key, item in list(container.items()):
            if key in before and item is not before[key] and _holds_fake(item):
                container[key] = before[key]
            elif key not in before and _holds_fake(item):
                del container[key]
    elif _holds_fake(container):
        container.clear()
        container.extend(before)
