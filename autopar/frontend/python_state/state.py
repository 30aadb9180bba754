"""Everything outside its arguments that a model's forward pass depends on: tensors, and facts about Python objects.

Before a trace, a `State` covers what lies near the model. Given what the trace then read, it covers just that, however
far away: globals, closures, class attributes, slots, context variables, the environment and the hooks on all modules.
Its `key` says whether a trace still holds.
"""

import argparse
import builtins
import contextlib
import contextvars
import enum
import functools
import gc
import importlib.util
import inspect
import io
import logging
import os
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend import successors, surface
from autopar.frontend.origin import is_machinery, is_script, is_scripts_class, is_users
from autopar.frontend.python_state import contents, flags, memoized
from autopar.frontend.python_state.reads import Namespace, Reads, mentions
from autopar.frontend.structure import Identity
from autopar.frontend.watch import MISSING, Slot, Watch, entries_of, join, name_in

NEAR, FAR = 3, 48
"""How many objects deep the walk goes without reads, and with them. Beyond, objects count by identity."""
NEAR_IN_SCRIPT = 8
LIBRARY = "(library "
"""How the path of a library's global begins."""
MAX_ITEMS = 10_000
"""A larger container is looked into only if the code has its name."""
MAX_COPIED = 2**26
"""In bytes."""

_ATOMS = (type(None), bool, int, str, bytes, torch.dtype, torch.device, enum.Enum, range)
_NUMBERS = (float, complex, slice, np.generic)
_DATA = (*_ATOMS, *_NUMBERS, Tensor, tuple, frozenset, list, set, deque, dict, np.ndarray)
_OPAQUE = (logging.Logger, torch.distributed.ProcessGroup, type(os.environ), io.IOBase, torch.Generator)
_VIEWS = (types.MappingProxyType, KeysView, ValuesView, ItemsView)
_LOGGING = frozenset(("isEnabledFor", "getEffectiveLevel", "debug", "info", "warning", "error"))
_STRUCTURE = frozenset(("training", "_parameters", "_buffers", "_modules"))


class State:
    def __init__(self, model: nn.Module, reads: Reads | None = None) -> None:
        self.reads, self.watch = reads, Watch()
        self.tensors: list[Tensor] = []
        """Each tensor once: the parameters, in the model's order, then the rest."""
        self.names: list[str] = []
        self.facts: dict[str, object] = {}
        self.places: dict[int, int] = {}
        """By id, the place in `tensors` of each tensor that the model can reach, or of its successor."""
        self.every_place = self.places
        """With those that are `substituted`."""
        self.buffers = list(model.buffers())
        self.iterators: dict[int, str] = {}
        """The path of each, by its id."""
        self.objects: dict[str, Any] = {}
        """The mutable objects that were looked into, by path."""
        self.has_optimizer = False
        self.caches: list[Any] = []
        """Memoized functions."""
        self.logs: list[list[Any]] = []
        """The lists that the model only appends to. What they hold is not watched."""
        self._modules: list[nn.Module] = []
        self._homes: list[tuple[Any, Any, int]] = []
        self._paths: dict[int, str] = {}
        self._handles: dict[int, int] = {}
        self._classes: set[type] = set()
        self._visits: set[tuple[int, int]] = set()
        self._nearby: frozenset[str] = frozenset()
        """The names in the code whose globals are being walked."""
        self._is_script_nearby = False
        self._ran = set(map(id, reads.codes)) if reads else set()
        self._registered = set(map(id, chain(model.parameters(), self.buffers)))
        for name, parameter in model.named_parameters():
            self._number(parameter, name)
        self.parameters = len(self.tensors)
        modules = list(model.named_modules())
        self._paths.update((id(module), name) for name, module in modules)
        for name, module in modules:
            self._walk_module(module, name)
        if reads:
            self._walk_beyond(reads)
        self.key = frozenset(self.facts.items())
        self._types = self._read_types()

    def is_current(self) -> bool:
        """Whether nothing was touched since this was taken. Far cheaper than taking a new one."""
        return self.watch.is_unchanged() and self._read_types() == self._types

    def holds(self, item: Any) -> bool:
        """Whether the model can reach this object."""
        return id(item) in self._paths

    def differences(self, other: "State") -> list[str]:
        return sorted({path for path, _ in self.key ^ other.key}, key=len)

    def replace(self, tensors: Sequence[Tensor]) -> None:
        """Put `tensors` wherever the model holds its own."""
        for container, key, index in self._homes:
            container[key] = tensors[index]

    @contextlib.contextmanager
    def substituted(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        self.replace(tensors)
        self.every_place = self.places | {id(tensor): place for place, tensor in enumerate(tensors)}
        try:
            yield
        finally:
            self.replace(self.tensors)
            self.every_place = self.places

    @contextlib.contextmanager
    def swapped(self, tensors: Mapping[int, Tensor]) -> Iterator[None]:
        """Meanwhile the model holds these at their places, whatever it held before."""
        homes = [(container, key, container[key], place) for container, key, place in self._homes if place in tensors]
        for container, key, _, place in homes:
            container[key] = tensors[place]
        try:
            yield
        finally:
            for container, key, old, _ in homes:
                container[key] = old

    def walk_globals(self, code: types.CodeType, namespace: Namespace, depth: int = 1) -> None:
        with self._near(code):
            for name in mentions(code).globals:
                self._walk_entry(namespace, name, _namespace_path(namespace), depth)
                is_scripts_builtin = name in vars(builtins) and not callable(vars(builtins)[name])
                if is_scripts_builtin and name not in namespace:
                    self._walk_entry(vars(builtins), name, "(builtins)", depth)
            if is_script(code.co_filename):
                for name in mentions(code).imports:
                    name = importlib.util.resolve_name(name, namespace.get("__package__") or "__main__")
                    self._walk(sys.modules.get(name), join("(imports)", name), depth)
                for name, slot in flags.named(self._nearby):
                    if f"{name}()" not in self.watch.containers:
                        self._walk_slot(slot, name, depth)

    @contextlib.contextmanager
    def _near(self, code: types.CodeType) -> Iterator[None]:
        outer = self._nearby, self._is_script_nearby
        self._nearby, self._is_script_nearby = mentions(code).names, is_script(code.co_filename)
        yield
        self._nearby, self._is_script_nearby = outer

    def walk_passed(self, references: Sequence[Any]) -> None:
        """Add the functions, modules and objects among a call's arguments."""
        self._walk(tuple(x.item if isinstance(x, Identity) else x for x in references), "(arguments)", 1)

    def _read_types(self) -> list[Any]:
        tensors = ((t.shape, t.dtype, t.requires_grad, t.device, _codec(t)) for t in self.tensors)
        return [*tensors, *map(type, self._modules)]

    def _number(self, tensor: Tensor, path: str) -> int:
        current = successors.current(tensor, self._registered)
        if id(current) not in self.places:
            self.places[id(current)] = len(self.tensors)
            self.tensors.append(current)
            self.names.append(path)
        return self.places.setdefault(id(tensor), self.places[id(current)])

    def _walk_beyond(self, reads: Reads) -> None:
        for code, namespace in zip(reads.codes, reads.namespaces, strict=True):
            self.walk_globals(code, namespace)
        self.walk_passed(reads.passed)
        for name, hooks in _torch.global_hooks().items():
            self._walk(hooks, name, 1)
        for name in sorted(name for name in reads.script_names if hasattr(Tensor, name) and name[0] != "_"):
            self._walk_entry(Tensor, name, "(Tensor)", FAR - 1)  # a script may add or replace methods
        for name in sorted(reads.variables):
            self._walk_slot(Slot(functools.partial(os.environ.get, name)), f"${name}", 0)
        if _LOGGING & reads.script_names or {"logging", "level"} <= reads.script_names:
            self._walk_slot(Slot(_logging_levels), "(logging).levels", 0)

    def _walk_module(self, module: nn.Module, path: str) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(
                f"{path or 'the model'} is a TorchScript module, whose state lies outside Python. Use the module that"
                " it was made from."
            )
        for name, buffer in _torch.module_tables(module)[1].items():
            if buffer is not None:
                self._number(buffer, join(path, name))
        self.facts[path], table = type(module), vars(module)
        self._modules.append(module)
        if self.reads is None:
            self._walk_dict(table, path, 0)
            self._walk(inspect.unwrap(type(module).forward), join(path, "forward()"), 1)
            self._walk_methods(type(module))
            return
        read = self.reads.by_class.get(type(module), set())
        if "__dict__" in read:
            self._walk_object(module, path, 0)
        names = (read | _STRUCTURE).difference(*_torch.module_tables(module), table["_modules"], ["__dict__"])
        for name in [*(name for name in table if name in names), *sorted(names - table.keys())]:
            self._walk_entry(table, name, path, 0)
        self._walk_class(type(module))

    def _walk_methods(self, kind: type) -> None:
        """The script's own, whose closures a trace may change."""
        for base in filter(is_scripts_class, kind.__mro__):
            for name, item in vars(base).items():
                if isinstance(item, types.FunctionType) and item.__closure__ and not name.startswith("__"):
                    self._walk(item, self._unique(f"{base.__module__}.{base.__qualname__}.{name}", item), 1)

    def _walk_entry(self, container: Any, key: str, path: str, depth: int) -> None:
        is_new, table = (
            self.watch.entry(path, container, key),
            vars(container) if isinstance(container, type) else container,
        )
        if (item := table.get(key, MISSING)) is not MISSING and (is_new or isinstance(item, types.ModuleType)):
            self._walk_named(key, item, join(path, key), depth, (table, key) if isinstance(table, dict) else None)

    def _walk_slot(self, slot: Slot, path: str, depth: int, name: str = "") -> None:
        self._walk_named(name, self.watch.slot(f"{path}()", slot), path, depth)

    def _walk_named(self, name: Any, item: Any, path: str, depth: int, home: tuple[Any, Any] | None = None) -> None:
        if not (self.reads and name in self.reads.only_appended and isinstance(item, list | dict)):
            self._walk(item, path, depth, home, is_named=True)
        elif isinstance(item, dict):
            self.watch.table(path, item)
            self.facts[path] = tuple(item)
            self._walk_logs(item.items(), path, depth)
        elif name in self.reads.indexed and item and isinstance(item[0], list):
            self.watch.sequence(path, item)
            self.facts[path] = len(item)
            self._walk_logs(enumerate(item), path, depth)
        else:
            self._note_log(item, path)

    def _walk_logs(self, children: Iterable[tuple[Any, Any]], path: str, depth: int) -> None:
        for key, child in children:
            if isinstance(child, list):
                self._note_log(child, join(path, key))
            else:
                self._walk(child, join(path, key), depth)

    def _note_log(self, log: list[Any], path: str) -> None:
        self.watch.containers[path], self.facts[path] = log, list
        self.logs.append(log)

    def _walk_dict(self, items: dict[Any, Any], path: str, depth: int) -> object:
        """A hook's number changes whenever it is registered again, so hooks are numbered anew."""
        self.watch.table(path, items)
        entries = entries_of(items)
        are_hooks = "_hooks" in path.rpartition(".")[2] and all(type(key) is int for key in entries)
        keys = [self._handles.setdefault(key, len(self._handles)) for key in entries] if are_hooks else list(entries)
        for index, (shown, (key, item)) in enumerate(zip(keys, entries.items(), strict=True)):
            self._walk(item, join(path, index if isinstance(key, Tensor) else shown), depth, (items, key))
        return tuple(Identity(key) if isinstance(key, Tensor) else key for key in keys)

    def _walk(
        self, item: Any, path: str, depth: int, home: tuple[Any, Any] | None = None, is_named: bool = False
    ) -> None:
        """A library's class that is only an item of a registry, and not named by the code, is not looked into."""
        kind = type(item)
        if kind in (dict, OrderedDict) and not item and id(item) not in self._paths:  # as most tables of hooks are
            self._paths[id(item)], self.objects[path], self.facts[path] = path, item, ()
            self.watch.table(path, item)
            return
        if item is None or kind in (bool, str):
            self.facts[path] = (kind, item)
            return
        counters = self.reads.counters if self.reads and type(item) in (int, float) else ()
        if counters and home and (id(home[0]), home[1]) in counters:
            self.facts[path] = type(item)
        elif type(item) in weakref.ProxyTypes or isinstance(item, weakref.ref):
            self._walk_weakly(item, path, depth)
        elif isinstance(item, _ATOMS):
            self.facts[path] = (type(item), item)
        elif isinstance(item, _NUMBERS):
            self.facts[path] = repr(item)
        elif isinstance(item, Tensor):
            index = self._number(item, path)
            self.facts[path] = (index, item.shape, item.dtype, item.requires_grad, _codec(item))
            if home:
                self._homes.append((*home, index))
            self._walk_attributes(self.tensors[index], path, depth)
        elif isinstance(item, type | types.ModuleType):
            self.facts[path] = Identity(item)
            if isinstance(item, types.ModuleType):
                self._walk_python_module(item, depth)
            elif is_named or is_scripts_class(item):
                self._walk_class(item)
        elif isinstance(item, tuple | frozenset) and (len(item) <= MAX_ITEMS or self._is_named(path)):
            self.facts[path] = (type(item), len(item))
            for index, child in enumerate(item):
                self._walk(child, join(path, index), depth)
        elif id(item) in self._paths:
            self.facts[path] = ("same as", self._paths[id(item)])
        else:
            self._paths[id(item)] = path
            self.facts[path] = fact = self._walk_inside(item, path, depth)
            if not isinstance(fact, Identity):
                self.objects[path] = item

    def _walk_inside(self, item: Any, path: str, depth: int) -> object:
        if isinstance(item, dict | list | set | deque):
            return self._walk_container(item, path, depth)
        if isinstance(item, np.ndarray) and item.size > MAX_ITEMS and not self._may_be_named(item, path):
            return Identity(item)
        if self.reads and contents.is_table(item) and self._is_named(path):
            return type(item), self.watch.slot(path, Slot(functools.partial(pickle.dumps, item)))
        if (slot := contents.slot_for(item)) is not None:
            return type(item), self.watch.slot(path, slot)
        if isinstance(item, Iterator) and contents.is_consumed(item):
            if not path.startswith(LIBRARY):
                self.iterators[id(item)] = path
            return Identity(item)
        if isinstance(item, nn.Module):  # one that the model uses without registering it
            self._walk_module(item, path)
            return type(item)
        if (
            depth >= (FAR if self.reads else NEAR_IN_SCRIPT if _is_scripts_object(item) else NEAR)
            or isinstance(item, _OPAQUE)
            or surface.is_ours(type(item))
        ):
            return Identity(item)
        if isinstance(item, types.FunctionType):
            self._walk_function(item, path, depth + 1)
            return Identity(item.__code__)
        if isinstance(item, memoized.KIND):
            self.caches.append(item)
            if self.reads and is_script(getattr(getattr(item.__wrapped__, "__code__", None), "co_filename", None)):
                self._walk_slot(Slot(lambda: item.cache_info().currsize > 0), join(path, "cache_info"), depth)
        if isinstance(item, torch.optim.Optimizer):
            self._walk_optimizer(item, path, depth + 1)
        elif isinstance(item, _VIEWS) and not hasattr(item, "_mapping"):
            self._walk(tuple(gc.get_referents(item)), join(path, "()"), depth)
        elif isinstance(item, contextvars.ContextVar):
            self._walk_slot(Slot(_reader(item.get), item.set), join(path, "get()"), depth)
        elif (parts := _parts(item)) is not None:
            self._walk(parts, join(path, "()"), depth)
        elif not self._walk_object(item, path, depth + 1):
            return Identity(item)
        return type(item)

    def _is_named(self, path: str) -> bool:
        return name_in(path) in (self.reads.names if self.reads else self._nearby)

    def _may_be_named(self, array: np.ndarray, path: str) -> bool:
        """Before a trace nobody knows, and a change that it makes must be undone."""
        return self._is_named(path) or (self.reads is None and array.nbytes <= MAX_COPIED)

    def _walk_container(self, item: Any, path: str, depth: int) -> object:
        if is_scripts_class(type(item)):
            self._walk_object(item, join(path, "vars()"), depth + 1)
        count = (dict if isinstance(item, dict) else type(item)).__len__
        if count(item) > MAX_ITEMS and not self._is_named(path):
            if self.reads is None:
                (self.watch.table if isinstance(item, dict) else self.watch.sequence)(path, item)
            return Identity(item), self.watch.slot(f"len({path})", Slot(functools.partial(count, item), lambda _: None))
        if isinstance(item, dict):
            return self._walk_dict(item, path, depth)
        self.watch.sequence(path, item)
        for index, child in enumerate(item):
            self._walk(child, join(path, index), depth, None if isinstance(item, set) else (item, index))
        return len(item)

    def _walk_weakly(self, reference: Any, path: str, depth: int) -> None:
        """Of tensors, only the script's own. Torch's and libraries' point at those that the model holds anyway."""
        self.facts[path] = type(reference)
        is_scripts = self.reads is not None and name_in(path) in self.reads.script_names
        with contextlib.suppress(ReferenceError):
            item = reference.__repr__.__self__ if type(reference) in weakref.ProxyTypes else reference()
            if item is not None and (is_scripts or not isinstance(item, Tensor)):
                self._walk(item, join(path, "()"), depth)

    def _walk_attributes(self, tensor: Tensor, path: str, depth: int) -> None:
        if id(table := vars(tensor)) in self._paths:
            return
        self._paths[id(table)] = path = join(path, "vars()")
        if not isinstance(tensor, _torch.FakeTensor):
            self.watch.table(path, table)
        for name, item in surface.attributes(tensor).items():
            if self.reads is None or name in self.reads.names:
                self._walk(item, join(path, name), depth + 1, (table, name))

    def _walk_optimizer(self, optimizer: torch.optim.Optimizer, path: str, depth: int) -> None:
        """Its settings, if the code reads them."""
        self.has_optimizer = True
        if self.reads and "param_groups" not in self.reads.names:
            return
        self._walk_slot(Slot(lambda: id(optimizer.param_groups)), join(path, "param_groups"), depth)
        self.watch.sequence(path, optimizer.param_groups)
        for index, group in enumerate(optimizer.param_groups):
            for name in (name for name in group if name != "params"):
                self._walk_entry(group, name, join(path, index), depth)

    def _walk_object(self, item: Any, path: str, depth: int) -> bool:
        """Its data, and the objects in it whose names were read. Returns whether it has any attributes to walk."""
        table = getattr(item, "__dict__", None)
        if isinstance(item, threading.local):  # each thread has its own table
            self.watch.slot(f"id({path})", Slot(lambda: id(item.__dict__), lambda _: None))
        slots = [
            (n, x)
            for c in type(item).__mro__
            if "__slots__" in vars(c) and _is_watched(c)
            for n, x in vars(c).items()
            if inspect.ismemberdescriptor(x)
        ]
        if isinstance(table, dict):
            self.watch.table(path, table)
            inner = self.reads.names_in(type(item)) if self.reads and not isinstance(item, nn.Module) else ()
            for name, child in table.items():
                is_data = issubclass(type(child), _DATA) or self._may_be_computed(name, child)
                if self.reads is None or is_data or name in self.reads.names or name in inner:
                    self._walk_named(name, child, join(path, name), depth, (table, name))
        for name, member in slots:
            slot = Slot(_reader(functools.partial(member.__get__, item)), functools.partial(member.__set__, item))
            self._walk_slot(slot, join(path, name), depth, name)
        self._walk_class(type(item))
        return isinstance(table, dict) or bool(slots)

    def _may_be_computed(self, name: str, item: Any) -> bool:
        """Whether the script may have read this setting by a name that is not in its code."""
        if self.reads is None or not self.reads.computes_names or name.startswith("__"):
            return False
        return issubclass(type(item), _DATA) or _is_scripts_object(item)

    def _walk_class(self, kind: type) -> None:
        names = self.reads.names if self.reads else self._nearby
        for base in kind.__mro__ if names else ():
            if base in self._classes or base is nn.Module or not _is_watched(base):
                continue
            if self.reads:
                self._classes.add(base)
                self.watch.slot(f"len({id(base)})", Slot(vars(base).__len__))  # a new attribute may hide a base's
            path = self._unique(f"{base.__module__}.{base.__qualname__}", base)
            for name, item in list(vars(base).items()):
                is_named = name in names and (not name.startswith("__") or isinstance(item, types.FunctionType))
                if is_named or (self._may_be_computed(name, item) and is_scripts_class(base)):
                    self._walk_entry(base, name, path, 1)
                    if self.reads and isinstance(item, types.FunctionType) and is_machinery(item.__code__.co_filename):
                        self._walk_callees(item)

    def _walk_callees(self, method: types.FunctionType) -> None:
        """Of one of torch's layers or functions. A script may replace them, as in `F.gelu = ...`."""
        code, namespace = method.__code__, method.__globals__
        with self._near(code):
            for name in mentions(code).globals:
                if isinstance(item := namespace.get(name), types.ModuleType):
                    self._walk_python_module(item, 1)
                elif namespace is vars(F) and callable(item):
                    self._walk_entry(namespace, name, _namespace_path(namespace), 1)

    def _walk_python_module(self, module: types.ModuleType, depth: int) -> None:
        """Of a library, only what the code at hand names. Its objects, such as a `config`, if that is the script."""
        table = vars(module)
        is_own = (
            is_script(table.get("__file__"))
            if "__file__" in table
            else type(module) is types.ModuleType and not module.__spec__
        )
        names = self.reads.names if self.reads and is_own else self._nearby
        if (visit := (id(module), id(names))) in self._visits or depth >= FAR:
            return
        self._visits.add(visit)
        if self.reads and table.get("__name__", "").startswith("torch.backends."):
            self._walk_flags(module, _namespace_path(table), names)
        if is_own and self.reads and self.reads.computes_names:
            names = names.union(name for name, item in table.items() if self._may_be_computed(name, item))
        has_data = is_own or (self._is_script_nearby and is_users(table.get("__file__") or "<built in>"))
        for name in sorted(names & table.keys()):
            if has_data or callable(item := table[name]) or isinstance(item, (*_ATOMS, *_NUMBERS, types.ModuleType)):
                self._walk_entry(table, name, _namespace_path(table), depth + 1)

    def _walk_flags(self, owner: Any, path: str, names: frozenset[str]) -> None:
        """Torch keeps its backends' flags in C++, behind properties."""
        for name in sorted(name for name in names if not name.startswith("_")):
            with contextlib.suppress(AttributeError, RuntimeError):
                if isinstance(item := getattr(owner, name), bool | str):
                    self._walk_slot(Slot(functools.partial(getattr, owner, name)), join(path, name), 0)
                elif type(item).__module__.startswith("torch.backends.") and not isinstance(item, types.ModuleType):
                    self._walk_flags(item, join(path, name), names)

    def _walk_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        if self.reads and is_script(function.__code__.co_filename):  # a notebook's reload replaces these in place
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self.watch.slot(join(path, name), Slot(functools.partial(getattr, function, name)))
        if self.reads and function.__globals__ is vars(F):
            self._walk_callees(function)
        if self.reads and id(function.__code__) not in self._ran and is_users(function.__code__.co_filename):
            return
        self._walk(
            (function.__defaults__, function.__kwdefaults__, vars(function) or None), join(path, "defaults"), depth
        )
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read, write = (
                functools.partial(getattr, cell, "cell_contents"),
                functools.partial(setattr, cell, "cell_contents"),
            )
            self._walk_slot(Slot(_reader(read), write), join(path, name), depth, name)
        if self.reads is None and is_users(function.__code__.co_filename):
            self.walk_globals(function.__code__, function.__globals__, depth)

    def _unique(self, path: str, owner: object) -> str:
        while self.watch.containers.get(path, owner) is not owner:
            path += "'"
        return path


def _logging_levels() -> str:
    loggers = [logging.root, *(x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger))]
    return repr(
        (logging.root.manager.disable, [(x.name, x.level, x.disabled) for x in loggers if x.level or x.disabled])
    )


def _namespace_path(namespace: Namespace) -> str:
    name = namespace.get("__name__", id(namespace))
    return f"({name})" if is_script(namespace.get("__file__", "<string>")) else f"{LIBRARY}{name})"


def _codec(tensor: Tensor) -> object:
    """A quantized weight loses its own when the script writes to it."""
    return getattr(tensor, "codec", None) if type(tensor) is not nn.Parameter else None


def _reader(read: Callable[[], Any]) -> Callable[[], Any]:
    def or_missing() -> Any:
        try:
            return read()
        except (LookupError, AttributeError, ValueError):
            return MISSING

    return or_missing


def _parts(item: Any) -> Iterable[Any] | None:
    """Of an object that only wraps a function."""
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):  # such as a list's `append`
        is_bound = not isinstance(item.__self__, type | types.ModuleType | None)
        return (item.__name__, item.__self__) if is_bound else None
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, staticmethod | classmethod):
        return (item.__func__,)
    return (item.fget,) if isinstance(item, property) else None


def _is_scripts_object(item: Any) -> bool:
    return type(item) in (types.SimpleNamespace, argparse.Namespace) or is_scripts_class(type(item))


def _is_watched(kind: type) -> bool:
    """Python's own classes, and torch's other than its layers, are taken to stay as they are."""
    package = kind.__module__.partition(".")[0] if isinstance(kind.__module__, str) else ""
    return issubclass(kind, nn.Module) or not (
        package in sys.stdlib_module_names or package in ("torch", "numpy", "autopar")
    )
