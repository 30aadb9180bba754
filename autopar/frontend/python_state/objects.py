"""The walk from a model to all that it can reach, which finds its tensors and notes facts about the rest."""

import abc
import contextvars
import functools
import gc
import inspect
import io
import logging
import operator
import os
import pickle
import re
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import ItemsView, Iterable, Iterator, KeysView, MutableMapping, ValuesView
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend import successors, surface
from autopar.frontend.origin import NAMESPACES, is_script, is_scripts_class, is_scripts_object
from autopar.frontend.python_state import contents, memoized
from autopar.frontend.python_state.classes import is_builtin_type_in
from autopar.frontend.python_state.namespaces import (
    ATOMS,
    DATA,
    FAR,
    LIBRARY,
    NEAR,
    NUMBERS,
    CodeWalk,
    is_watched,
)
from autopar.frontend.python_state.reads import Reads
from autopar.frontend.structure import Identity
from autopar.frontend.watch import MISSING, Slot, entries_of, join, name_in

NEAR_IN_SCRIPT = 8
MAX_ITEMS = 10_000
"""A larger container is looked into only if the code has its name, or may pick it from one that it has."""
MAX_COPIED = 2**26
"""In bytes."""

_OPAQUE = (logging.Logger, torch.distributed.ProcessGroup, type(os.environ), io.IOBase, torch.Generator)
_BOOKKEEPERS = (logging.Logger, torch.optim.Optimizer)
_BOOKKEEPING = frozenset(("manager", "parent", "handlers", "state", "param_groups"))
"""Their attributes that are large, or are watched in another way."""
_WITH_EXTRAS: Any = (*ATOMS, *NUMBERS, *_BOOKKEEPERS, *contents.KINDS, tuple, frozenset, dict, list, set, deque)
_WITH_EXTRAS += (functools.partial, io.IOBase)
"""Objects of these kinds are not looked into by their attributes."""
_VIEWS = (types.MappingProxyType, KeysView, ValuesView, ItemsView)
_LOGS = (list, dict, OrderedDict, defaultdict)
"""A subclass's `append` may read what is there."""
_STRUCTURE = frozenset(("training", "_parameters", "_buffers", "_modules"))


class ObjectWalk(CodeWalk):
    """The half of a `State`'s walk that looks into objects."""

    def __init__(self, model: nn.Module, reads: Reads | None = None) -> None:
        super().__init__(reads)
        self.tensors: list[Tensor] = []
        """Each tensor once: the parameters, in the model's order, then the rest."""
        self.names: list[str] = []
        self.facts: dict[str, object] = {}
        self.places: dict[int, int] = {}
        """By id, the place in `tensors` of each tensor that the model can reach, or of its successor."""
        self.buffers = list(model.buffers())
        self.iterators: dict[int, str] = {}
        """The path of each, by its id."""
        self.unknown: list[str] = []
        """The paths of objects that may change where no watch can see it."""
        self.keyed: dict[str, bool] = {}
        """The paths of dicts and sets whose keys are the model's own tensors, and of the ids of those."""
        self.fixed: dict[str, bool] = {}
        """The paths of its own tensors in a tuple or a closure. Both say whether `compile` has replaced one since."""
        self.recognized: set[int] = set()
        """The ids by which the model may know an argument: those of tensors in keys and weak references, and ints."""
        self.spelled: set[str] = set()
        """The names that objects such as an `attrgetter` hold, and no code may have."""
        self.objects: MutableMapping[str, Any] = {}
        """The mutable objects that were looked into, by path."""
        self.has_optimizer = False
        self.caches: list[Any] = []
        """Memoized functions."""
        self.logs: list[list[Any]] = []
        """The lists that the model only appends to. What they hold is not watched."""
        self._instances: list[Any] = []
        """The modules, and the objects of the script's classes. A script may give them other classes."""
        self._homes: list[tuple[Any, Any, int]] = []
        self._homeless: dict[int, str] = {}
        """By place, the paths of its other tensors in a tuple, a closure or a default."""
        self._paths: dict[int, str] = {}
        self._reached: MutableMapping[str, Any] = {}
        """The modules, functions and other objects, by path."""
        self._handles: dict[int, int] = {}
        self._unopened: set[int] = set()
        """The ids of the objects that lay too deep or were too large, and that no other way has led into since."""
        self._picked: set[int] = set()
        """The ids of the objects that the code may reach by a key, an index or a name that it computes."""
        self._registered = set(map(id, chain(model.parameters(), self.buffers)))
        self._former_ids = successors.former_ids(model.parameters()) if reads and "id" in reads.script_names else set()
        for name, parameter in model.named_parameters():
            self._number(parameter, name)
        self.parameters = len(self.tensors)
        modules = list(model.named_modules())
        self._paths.update((id(module), name) for name, module in modules)
        self._reached.update(modules)
        for name, module in modules:
            self._walk_module(module, name)
        if reads:
            self._walk_beyond(reads)
        else:
            self._walk_global_hooks()

    def _number(self, tensor: Tensor, path: str) -> int:
        current = successors.current(tensor, self._registered)
        if id(current) not in self.places:
            self.places[id(current)] = len(self.tensors)
            self.tensors.append(current)
            self.names.append(path)
        return self.places.setdefault(id(tensor), self.places[id(current)])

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
        self._instances.append(module)
        if self.reads is None:
            self._walk_dict(table, path, 0)
            self._walk(inspect.unwrap(type(module).forward), join(path, "forward()"), 1)
            self._walk_class(type(module))
            return
        read = self.reads.by_class.get(type(module), set())
        if "__dict__" in read or "__reduce_ex__" in read:
            self._walk_object(module, path, 0)
        names = (read | _STRUCTURE).difference(*_torch.module_tables(module), table["_modules"], ["__dict__"])
        for name in [*(name for name in table if name in names), *sorted(names - table.keys())]:
            self._walk_entry(table, name, path, 0)
        self._walk_class(type(module))

    def _walk_entry(self, container: Any, key: str, path: str, depth: int) -> None:
        if key == "type" and is_builtin_type_in(container):
            return
        is_new, table = (
            self.watch.entry(path, container, key),
            vars(container) if isinstance(container, type) else container,
        )
        if (item := table.get(key, MISSING)) is not MISSING and (is_new or isinstance(item, types.ModuleType)):
            self._walk_named(key, item, join(path, key), depth, (table, key) if isinstance(table, dict) else None)

    def _walk_slot(self, slot: Slot, path: str, depth: int, name: str = "") -> None:
        self._walk_named(name, self.watch.slot(f"{path}()", slot), path, depth)

    def _walk_named(self, name: Any, item: Any, path: str, depth: int, home: tuple[Any, Any] | None = None) -> None:
        if not (self.reads and name in self.reads.only_appended and type(item) in _LOGS):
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
            if type(child) is list:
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
            self._walk(item, join(path, index if isinstance(key, Tensor | nn.Module) else shown), depth, (items, key))
            if type(key) not in (str, int) and not isinstance(key, Tensor):
                self._walk(key, f"{path}.keys().{index}", depth)
        return tuple(Identity(key) if isinstance(key, Tensor) else key for key in keys)

    def _walk(
        self, item: Any, path: str, depth: int, home: tuple[Any, Any] | None = None, is_named: bool = False
    ) -> None:
        """A library's class that is only an item of a registry, and not named by the code, is not looked into."""
        kind = type(item)
        is_empty = (
            kind in (dict, OrderedDict) and not item and ("_hooks" in path or not getattr(item, "__dict__", None))
        )
        if is_empty and id(item) not in self._paths:  # as most tables of hooks are
            self._paths[id(item)], self.objects[path], self.facts[path] = path, item, (kind, ())
            self.watch.table(path, item)
            return
        if item is None or kind in (bool, str):
            self.facts[path] = (kind, item)
            return
        if kind is int:
            self._note_key(item, path)
        counters = self.reads.counters if self.reads and type(item) in (int, float) else ()
        if counters and home and (id(home[0]), home[1]) in counters:
            self.facts[path] = type(item)
        elif type(item) in weakref.ProxyTypes or isinstance(item, weakref.ref):
            self._walk_weakly(item, path, depth)
        elif isinstance(item, (*ATOMS, *NUMBERS)):
            self.facts[path] = (kind, item) if isinstance(item, ATOMS) else kind if kind is slice else repr(item)
            if (inner := contents.behind_value(item)) is not None:
                self._walk(inner, join(path, "()"), depth)
            self._walk_extras(item, path, depth)
        elif isinstance(item, Tensor):
            index = self._number(item, path)
            is_on_host = index >= self.parameters and self.tensors[index].is_cpu
            self.facts[path] = (index, item.shape, item.dtype, item.requires_grad, codec_of(item), is_on_host)
            if home:
                self._homes.append((*home, index))
            elif id(self.tensors[index]) in self._registered:
                self.fixed[path] = self.tensors[index] is not item
            else:
                self._homeless[index] = path
            self._walk_attributes(self.tensors[index], path, depth)
        elif isinstance(item, type | types.ModuleType):
            self.facts[path] = Identity(item)
            if isinstance(item, types.ModuleType):
                self._walk_python_module(item, depth)
            elif is_named or is_scripts_class(item):
                self._walk_class(item)
        elif isinstance(item, tuple | frozenset) and (
            len(children := _items(item)) <= MAX_ITEMS or self._is_named(item, path)
        ):
            self.facts[path] = (type(item), len(children))
            self._note_picked(item, path)
            self._note_keys(item, path)
            self._walk_extras(item, path, depth)
            for index, child in enumerate(children):
                self._walk(child, join(path, index), depth)
        elif id(item) in self._paths and id(item) not in self._unopened:
            self.facts[path] = ("same as", self._paths[id(item)])
        else:
            self._paths[id(item)], self._reached[path] = path, item
            self._unopened.discard(id(item))
            self.facts[path] = fact = self._walk_inside(item, path, depth)
            if not isinstance(fact, Identity):
                self.objects[path] = item
            self._walk_extras(item, path, depth)

    def _walk_extras(self, item: Any, path: str, depth: int) -> None:
        """Whatever kind an object is of, it may have attributes too. Those that the script's code names count."""
        table = vars(item) if type(item).__dictoffset__ and isinstance(item, _WITH_EXTRAS) else None
        if table is None or id(table) in self._paths or not (table or is_scripts_class(type(item))) or depth >= FAR:
            return
        is_named = name_in(path) in self.reads.script_names if self.reads else isinstance(item, dict | list)
        if not (is_named or is_scripts_class(type(item)) or (self.reads and self.reads.script_names & table.keys())):
            return
        self._paths[id(table)] = path = join(path, "vars()")
        names = table.keys() & self.reads.script_names if self.reads else {x for x in table if x[:1] != "_"}
        if self.reads:
            self._watch_length(table)
        else:
            self.watch.table(path, table)
        for name in sorted(names - _BOOKKEEPING if isinstance(item, _BOOKKEEPERS) else names):
            self._walk_entry(table, name, path, depth + 1)
        if is_scripts_class(type(item)):
            self._walk_class(type(item))

    def _note_keys(self, container: Any, path: str) -> None:
        keys = dict.keys(container) if isinstance(container, dict) else container
        for key in keys if isinstance(container, dict | set | frozenset) else ():
            if type(key) is int or isinstance(key, Tensor):
                self._note_key(key, path)

    def _note_key(self, key: Tensor | int, path: str) -> None:
        if isinstance(key, Tensor):
            own, now = id(key), id(successors.current(key, self._registered))
        else:
            own = now = key
        if isinstance(key, Tensor) or (self.reads and "id" in self.reads.script_names):
            self.recognized.add(own)
        if now in self._registered or own in self._former_ids:
            self.keyed[path] = self.keyed.get(path, False) or own not in self._registered

    def _walk_inside(self, item: Any, path: str, depth: int) -> object:
        if isinstance(item, dict | list | set | deque):
            return self._walk_container(item, path, depth)
        if isinstance(item, np.ndarray) and item.size > MAX_ITEMS and not self._may_be_named(item, path):
            self._unopened.add(id(item))
            return Identity(item)
        if self.reads and contents.is_table(item) and self._is_named(item, path):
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
        if depth >= FAR or isinstance(item, _OPAQUE) or surface.is_ours(type(item)):
            return Identity(item)
        is_far = self.reads is None and depth >= (NEAR_IN_SCRIPT if is_scripts_object(item) else NEAR)
        if is_far and name_in(path) not in self._followed:
            self._unopened.add(id(item))
            self._walk_once_named(item, path, depth)
            return Identity(item)
        if isinstance(item, types.FunctionType):
            self._walk_function(item, path, depth + 1)
            return Identity(item.__code__)
        if isinstance(item, memoized.KIND):
            self.caches.append(item)
            if is_script(getattr(getattr(item.__wrapped__, "__code__", None), "co_filename", None)):
                self._walk_memoized(item, path, depth)
        if isinstance(item, operator.attrgetter):
            self.spelled.update(re.findall(r"\w+", repr(item).partition("(")[2]))
        if isinstance(item, torch.optim.Optimizer):
            self._walk_optimizer(item, path, depth + 1)
        elif isinstance(item, _VIEWS) and not hasattr(item, "_mapping"):
            self._walk(tuple(gc.get_referents(item)), join(path, "()"), depth)
        elif isinstance(item, contextvars.ContextVar):
            self._walk_slot(Slot(item.get, item.set, may_be_empty=True), join(path, "get()"), depth)
        elif (parts := contents.parts_of(item)) is not None:
            self._walk(parts, join(path, "()"), depth)
        elif not self._walk_object(item, path, depth + 1):
            self.unknown += [path] if contents.may_change(item) else []
            return Identity(item)
        return type(item)

    def _is_named(self, item: Any, path: str) -> bool:
        return id(item) in self._picked or name_in(path) in (self.reads.names if self.reads else self._nearby)

    def _note_picked(self, container: Any, path: str) -> None:
        if self.reads and self._is_named(container, path):
            self._picked.update(map(id, _items(container)))

    def _may_be_named(self, array: np.ndarray, path: str) -> bool:
        """Before a trace nobody knows, and a change that it makes must be undone."""
        return self._is_named(array, path) or (self.reads is None and array.nbytes <= MAX_COPIED)

    def _walk_container(self, item: Any, path: str, depth: int) -> object:
        if is_scripts_class(type(item)):
            self._walk_object(item, join(path, "vars()"), depth + 1)
            self._paths.update({id(vars(item)): path} if hasattr(item, "__dict__") else {})
        if isinstance(item, defaultdict):
            self._walk(item.default_factory, join(path, "default_factory"), depth)
        count = (dict if isinstance(item, dict) else type(item)).__len__
        if count(item) > MAX_ITEMS and not self._is_named(item, path):
            self._unopened.add(id(item))
            if self.reads is None:
                (self.watch.table if isinstance(item, dict) else self.watch.sequence)(path, item)
            return Identity(item), self.watch.slot(f"len({path})", Slot(functools.partial(count, item), lambda _: None))
        self._note_keys(item, path)
        self._note_picked(item, path)
        if isinstance(item, dict):
            return type(item), self._walk_dict(item, path, depth)
        self.watch.sequence(path, item)
        for index, child in enumerate(item):
            self._walk(child, join(path, index), depth, None if isinstance(item, set) else (item, index))
        return type(item), len(item), item.maxlen if isinstance(item, deque) else None

    def _walk_memoized(self, function: Any, path: str, depth: int) -> None:
        """One of the script's. It gives every caller the same object, such as the settings, which any may change.

        What it reads counts even if the trace has found all results cached, as the script may clear those.
        """
        if self.reads:
            self._ran.add(id((wrapped := function.__wrapped__).__code__))
            self._walk(wrapped, join(path, "__wrapped__"), depth)
            self.walk_globals(wrapped.__code__, wrapped.__globals__, depth)
            self._walk_slot(Slot(lambda: function.cache_info().currsize > 0), join(path, "cache_info"), depth)
            self.watch.slot(f"id({path})", Slot(lambda: repr(list(map(id, memoized.mutable_results(function))))))
            self._walk_slot(Slot(functools.partial(memoized.count_writes, function)), join(path, "writes"), depth)
            oldest = join(path, "oldest()")
            self.facts[oldest] = Identity(self.watch.slot(oldest, Slot(lambda: memoized.oldest_tensor(function))))
        self._walk(memoized.mutable_results(function), join(path, "results()"), depth)

    @abc.abstractmethod
    def _walk_weakly(self, reference: Any, path: str, depth: int) -> None: ...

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
            self._watch_length(group)
            for name in (name for name in group if name != "params"):
                self._walk_entry(group, name, join(path, index), depth)

    def _walk_object(self, item: Any, path: str, depth: int) -> bool:
        """Its data, and the objects in it whose names were read. Returns whether it has any attributes to walk."""
        table = getattr(item, "__dict__", None)
        self._instances += [item] if is_scripts_class(type(item)) else []
        if isinstance(item, threading.local):  # each thread has its own table
            self.watch.slot(f"id({path})", Slot(lambda: id(item.__dict__), lambda _: None))
        slots = [
            (n, x)
            for c in type(item).__mro__
            if "__slots__" in vars(c) and is_watched(c)
            for n, x in vars(c).items()
            if inspect.ismemberdescriptor(x)
        ]
        is_read_whole = self.reads is not None and self.reads.may_read_whole(item)
        if isinstance(table, dict):
            self.watch.table(path, table)
            inner = self.reads.names_in(type(item)) if self.reads and not isinstance(item, nn.Module) else ()
            may_pick = bool(self.reads and self.reads.computes_names) and is_scripts_object(item)
            self._picked.update(map(id, table.values()) if may_pick else ())
            for name, child in table.items():
                is_section = type(child) is type(item) or {type(child), type(item)} <= {*NAMESPACES}  # of a config
                is_data = issubclass(type(child), DATA) or is_section or self._may_be_computed(name, child)
                is_data = is_data or (callable(child) and may_pick)
                if is_read_whole and (type(child) in _LOGS or is_scripts_object(child)):
                    self._walk(child, join(path, name), depth, (table, name), is_named=True)
                elif self.reads is None or is_data or name in self.reads.names or name in inner:
                    self._walk_named(name, child, join(path, name), depth, (table, name))
        for name, member in slots:
            read, write = functools.partial(member.__get__, item), functools.partial(member.__set__, item)
            slot = Slot(read, write, key=(id(item), name), may_be_empty=True)
            self._walk_slot(slot, join(path, name), depth, "" if is_read_whole else name)
        self._walk_class(type(item))
        return isinstance(table, dict) or bool(slots)


def _items(container: Any) -> list[Any]:
    """What a container holds, or a dict's values. A subclass's own `__len__` and `__iter__` may mean something else."""
    base = next(kind for kind in (dict, tuple, list, set, frozenset, deque) if isinstance(container, kind))
    return list(dict.values(container) if base is dict else base.__iter__(container))  # type: ignore[attr-defined]


def codec_of(tensor: Tensor) -> object:
    """A quantized weight loses its own when the script writes to it."""
    return getattr(tensor, "codec", None) if type(tensor) is not nn.Parameter else None
