"""What code can reach by name: its globals and closures, and the attributes of classes and of Python modules."""

import abc
import builtins
import contextlib
import enum
import functools
import importlib.util
import itertools
import logging
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar import _torch
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_machinery, is_script, is_scripts_class, is_scripts_object, is_users
from autopar.frontend.python_state import flags
from autopar.frontend.python_state.reads import Namespace, Reads, mentions
from autopar.frontend.structure import Identity
from autopar.frontend.watch import Slot, Watch, join, name_in

NEAR, FAR = 3, 48
"""How many objects deep the walk goes without reads, and with them. Beyond, objects count by identity."""
LIBRARY = "(library "
"""How the path of a library's global begins."""

ATOMS = (type(None), bool, int, str, bytes, torch.dtype, torch.device, enum.Enum)
NUMBERS = (float, complex, slice, range, np.generic)
DATA = (*ATOMS, *NUMBERS, Tensor, tuple, frozenset, list, set, deque, dict, np.ndarray)
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OPERATORS = [f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")] + ["__getitem__", "__setitem__"]
"""The methods of `Tensor` that code calls without naming them."""
_LOGGING = frozenset(("isEnabledFor", "getEffectiveLevel", "debug", "info", "warning", "error"))


class CodeWalk(abc.ABC):
    """The half of a `State`'s walk that goes from code to objects. The other half looks into those."""

    def __init__(self, reads: Reads | None) -> None:
        self.reads, self.watch = reads, Watch()
        self._classes: set[type] = set()
        self._visits: set[tuple[int, int]] = set()
        self._nearby: frozenset[str] = frozenset()
        """The names in the code whose globals are being walked."""
        self._is_script_nearby = False
        self._followed: set[str] = set()
        """During a trace: the names in the code that has run."""
        self._assignable: set[str] = set()
        """Of those, the attributes that the script's code may assign to."""
        self._owners: dict[int, tuple[Any, str]] = {}
        """The script's classes, and the globals of its Python modules, by id and with their paths."""
        self._ran = set(map(id, reads.codes)) if reads else set()
        self._accounted: set[int] = set()
        """The ids of the code of the functions that were walked, and of those that a trace may make itself."""
        self._beyond: dict[str, list[tuple[Any, str, int]]] = {}
        """Before a trace: by name, what is walked only once code with that name runs, with its path and depth."""

    @abc.abstractmethod
    def _walk(self, item: Any, path: str, depth: int) -> None: ...

    @abc.abstractmethod
    def _walk_entry(self, container: Any, key: str, path: str, depth: int) -> None: ...

    @abc.abstractmethod
    def _walk_slot(self, slot: Slot, path: str, depth: int, name: str = "") -> None: ...

    def follow(self, frame: types.FrameType) -> None:
        """In a trace, before code first runs: watch all that it may change, however far away that is."""
        found = mentions(code := frame.f_code)
        self._followed |= found.names
        if is_script(code.co_filename) and (names := found.assigned - self._assignable):
            self._assignable |= names
            self._walk_assignable(list(self._owners.values()), names)
        self.walk_globals(code, frame.f_globals)
        if is_script(code.co_filename) and id(code) not in self._accounted:
            self._walk_free_variables(frame)
        self._accounted.update(id(x) for x in code.co_consts if isinstance(x, types.CodeType))
        for name in sorted(self._beyond.keys() & found.names):
            for item, path, depth in self._beyond.pop(name):
                self._walk(item, path, depth)

    def _walk_free_variables(self, frame: types.FrameType) -> None:
        """Of a function that no walk has led to, such as a patch of one of torch's."""
        code = frame.f_code
        for name in mentions(code).rebound:
            raise Escape(f"`{code.co_qualname}` assigns to the variable `{name}` of its closure")
        with self._near(code):
            for name in (name for name in code.co_freevars if name != "__class__"):
                self._walk(frame.f_locals.get(name), f"({code.co_qualname} {id(code)}).{name}", 1)

    def _walk_once_named(self, item: Any, path: str, depth: int) -> None:
        if (name := name_in(path)) in self._followed:
            self._walk(item, path, depth)
        else:
            self._beyond.setdefault(name, []).append((item, path, depth))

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

    def _note_owner(self, owner: Any, path: str) -> None:
        """Before a trace. Whatever the script assigns to there must be watched, also if it is not there yet."""
        if self.reads is None and id(owner) not in self._owners:
            self._owners[id(owner)] = owner, self._unique(path, owner)
            self._walk_assignable([self._owners[id(owner)]], self._assignable)

    def _walk_assignable(self, owners: Sequence[tuple[Any, str]], names: Iterable[str]) -> None:
        for (owner, path), name in itertools.product(owners, sorted(names)):
            self._walk_entry(owner, name, path, 1)

    def _watch_length(self, table: Sized) -> None:
        """Of a table of which only some entries are watched. A new one may be one that the code has asked for."""
        self.watch.slot(f"len({id(table)})", Slot(table.__len__, lambda _: None))

    def walk_passed(self, references: Sequence[Any]) -> None:
        """Add the functions, modules and objects among a call's arguments."""
        self._walk(tuple(x.item if isinstance(x, Identity) else x for x in references), "(arguments)", 1)

    @contextlib.contextmanager
    def _near(self, code: types.CodeType) -> Iterator[None]:
        outer = self._nearby, self._is_script_nearby
        self._nearby, self._is_script_nearby = mentions(code).names, is_script(code.co_filename)
        yield
        self._nearby, self._is_script_nearby = outer

    def _walk_beyond(self, reads: Reads) -> None:
        for code, namespace in zip(reads.codes, reads.namespaces, strict=True):
            self.walk_globals(code, namespace)
        self.walk_passed(reads.passed)
        for name, hooks in _torch.global_hooks().items():
            self._walk(hooks, name, 1)
        for name in sorted(name for name in reads.script_names if hasattr(Tensor, name) and name[0] != "_"):
            self._walk_entry(Tensor, name, "(Tensor)", FAR - 1)  # a script may add or replace methods
        for name in _OPERATORS:
            if _is_torchs_own(vars(Tensor).get(name)):
                self.watch.entry("(Tensor)", Tensor, name)
            else:
                self._walk_entry(Tensor, name, "(Tensor)", FAR - 1)
        for name, slot in flags.consulted(reads.script_names):
            self._walk_slot(slot, name, 0)
        for name in sorted(reads.variables):
            self._walk_slot(Slot(functools.partial(os.environ.get, name)), f"${name}", 0)
        if _LOGGING & reads.script_names or {"logging", "level"} <= reads.script_names:
            self._walk_slot(Slot(_logging_levels), "(logging).levels", 0)

    def _walk_global_hooks(self) -> None:
        """Before a trace. Not their tables, which it adds its own to, nor torch's, which only count."""
        hooks = (hook for table in _torch.global_hooks().values() for hook in table.values())
        self._walk(tuple(x for x in hooks if not str(getattr(x, "__module__", "")).startswith("torch.")), "(hooks)", 1)

    def _walk_members(self, kind: type) -> None:
        """Before a trace, which may change the containers that a class holds, and what the script's methods do."""
        self._classes.add(kind)
        path, is_own = f"{kind.__module__}.{kind.__qualname__}", is_scripts_class(kind)
        if is_own:
            self._note_owner(kind, path)
        path = self._owners[id(kind)][1] if is_own else f"{LIBRARY}{path})"
        for name, item in list(vars(kind).items()):
            if is_own and (name in ("forward", "__call__") or isinstance(item, Tensor)):
                self._walk(item, join(path, name), 1)
            elif not name.startswith("__") and (is_own or isinstance(item, dict | list | set | deque)):
                self._walk_once_named(item, join(path, name), 1)

    def _walk_class(self, kind: type) -> None:
        names = self.reads.names if self.reads else self._nearby
        lineage = (*kind.__mro__, *filter(is_scripts_class, type(kind).__mro__))
        bases = [base for base in lineage if base is not nn.Module and is_watched(base)]
        for base in bases if self.reads is None else ():
            if base not in self._classes:
                self._walk_members(base)
        for base in bases if names else ():
            if self.reads and base in self._classes:
                continue
            if self.reads:
                self._classes.add(base)
                self.watch.slot(f"len({id(base)})", Slot(vars(base).__len__))  # a new attribute may hide a base's
            path = self._unique(f"{base.__module__}.{base.__qualname__}", base)
            for name, item in list(vars(base).items()):
                is_named = name in names and (not name.startswith("__") or isinstance(item, types.FunctionType))
                if is_named or ((self._has_run(item) or self._may_be_computed(name, item)) and is_scripts_class(base)):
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
            for name in code.co_names if namespace is vars(F) else ():
                if name[0] != "_" and callable(getattr(Tensor, name, None)):
                    self._walk_entry(Tensor, name, "(Tensor)", FAR - 1)

    def _walk_python_module(self, module: types.ModuleType, depth: int) -> None:
        """Of a library, only what its own code at hand names, or the script. For that, its objects too."""
        table = vars(module)
        is_own = (
            is_script(table.get("__file__"))
            if "__file__" in table
            else type(module) is types.ModuleType and not module.__spec__
        )
        names, is_scripts = self._nearby, self._is_script_nearby
        if self.reads and (is_own or is_scripts or not names):  # the script may keep it in a closure or an attribute
            names, is_scripts = self.reads.names if is_own else self.reads.script_names, True
        if (visit := (id(module), id(names))) in self._visits or depth >= FAR:
            return
        self._visits.add(visit)
        if is_own:
            self._note_owner(table, _namespace_path(table))
        if is_own and self.reads:
            self._watch_length(table)
        if self.reads and table.get("__name__", "").startswith("torch.backends."):
            self._walk_flags(module, _namespace_path(table), names)
        if is_own and self.reads and self.reads.computes_names:
            names = names.union(name for name, item in table.items() if self._may_be_computed(name, item))
        has_data = is_own or (is_scripts and is_users(table.get("__file__") or "<built in>"))
        for name in sorted(names & table.keys()):
            is_plain = isinstance(item := table[name], (*ATOMS, *NUMBERS, types.ModuleType))
            if has_data or is_plain or callable(item) or (is_scripts and isinstance(item, list)):
                self._walk_entry(table, name, _namespace_path(table), depth + 1)
            elif item is sys.modules and self.reads and is_scripts:
                self._walk_slot(Slot(functools.partial(_imported, names)), "(sys).modules", 0)

    def _walk_flags(self, owner: Any, path: str, names: frozenset[str]) -> None:
        """Torch keeps its backends' flags in C++, behind properties."""
        for name in sorted(name for name in names if not name.startswith("_")):
            with contextlib.suppress(AttributeError, RuntimeError):
                if isinstance(item := getattr(owner, name), bool | str):
                    self._walk_slot(Slot(functools.partial(getattr, owner, name)), join(path, name), 0)
                elif type(item).__module__.startswith("torch.backends.") and not isinstance(item, types.ModuleType):
                    self._walk_flags(item, join(path, name), names)

    def _walk_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        self._accounted.add(id(function.__code__))
        if is_own := is_script(function.__code__.co_filename):
            self._walk(vars(function), join(path, "vars()"), depth)
        if self.reads and is_own:  # a notebook's reload replaces these in place
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self.watch.slot(join(path, name), Slot(functools.partial(getattr, function, name)))
        if self.reads and function.__globals__ is vars(F):
            self._walk_callees(function)
        if self.reads and id(function.__code__) not in self._ran and is_users(function.__code__.co_filename):
            return
        table = None if is_own else vars(function) or None
        self._walk((function.__defaults__, function.__kwdefaults__, table), join(path, "defaults"), depth)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read, write = (
                functools.partial(getattr, cell, "cell_contents"),
                functools.partial(setattr, cell, "cell_contents"),
            )
            self._walk_slot(Slot(read, write, key=id(cell), may_be_empty=True), join(path, name), depth, name)
        if self.reads is None and is_users(function.__code__.co_filename):
            self.walk_globals(function.__code__, function.__globals__, depth)

    def _has_run(self, member: Any) -> bool:
        """No code names a method such as `__getitem__` or `backward`."""
        function = member.__func__ if type(member) in (staticmethod, classmethod) else member
        return type(function) is types.FunctionType and id(function.__code__) in self._ran

    def _may_be_computed(self, name: str, item: Any) -> bool:
        """Whether the script may have read this setting by a name that is not in its code."""
        if self.reads is None or not self.reads.computes_names or name.startswith("__"):
            return False
        return issubclass(type(item), DATA) or is_scripts_object(item)

    def _unique(self, path: str, owner: object) -> str:
        while self.watch.containers.get(path, owner) is not owner:
            path += "'"
        return path


def _is_torchs_own(method: Any) -> bool:
    if isinstance(method, types.FunctionType):
        return is_machinery(method.__code__.co_filename)
    return method is None or isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType)


def _imported(names: frozenset[str]) -> str:
    return " ".join(sorted(name for name in names if name in sys.modules))


def _logging_levels() -> str:
    loggers = [logging.root, *(x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger))]
    return repr(
        (logging.root.manager.disable, [(x.name, x.level, x.disabled) for x in loggers if x.level or x.disabled])
    )


def _namespace_path(namespace: Namespace) -> str:
    name = namespace.get("__name__", id(namespace))
    return f"({name})" if is_script(namespace.get("__file__", "<string>")) else f"{LIBRARY}{name})"


def is_watched(kind: type) -> bool:
    """Python's own classes, and torch's other than its layers and distributions, are taken to stay as they are."""
    package = kind.__module__.partition(".")[0] if isinstance(kind.__module__, str) else ""
    return issubclass(kind, nn.Module | torch.distributions.Distribution | torch.distributions.Transform) or not (
        package in sys.stdlib_module_names or package in ("torch", "numpy", "autopar")
    )
