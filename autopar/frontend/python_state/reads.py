"""What a trace really read: the code that it ran, and the attributes of modules that it looked at."""

import contextlib
import functools
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor, nn

from autopar.frontend.bytecode import Instruction, instructions_of
from autopar.frontend.callers import may_catch
from autopar.frontend.origin import (
    NAMESPACES,
    is_distributions,
    is_script,
    is_scripts_class,
    is_scripts_object,
    is_users,
)
from autopar.frontend.python_state import outside
from autopar.garbage import noting_collections

Namespace = dict[str, Any]
Surrounding = Callable[[FrameType], Callable[[Any], None] | None]
"""Hears of a call as it begins. What it returns gets the call's result, or None after an error."""

_SYMBOLS = re.compile(r"Sym(Int|Float|Bool)")
_NAME = re.compile(r"(?!\d)\w+(\.\w+)*")
_REFLECTION = frozenset(("__dict__", "asdict", "astuple", "attrgetter", "getmembers", "format_map"))
"""These read attributes that the code does not name."""
_WHOLE = frozenset(("__dict__", "__reduce_ex__"))
"""Whoever reads one of these has all attributes."""
_COPYING = frozenset(("dump", "dumps", "deepcopy", "packb"))
_FORMATTING = frozenset(("repr", "str", "format", "print", "pprint", "pformat"))


@dataclass(frozen=True)
class Mentions:
    """The names in a piece of code."""

    globals: tuple[str, ...]
    names: frozenset[str]
    """Of globals, attributes and a closure's variables, and strings, which `getattr` may be given."""
    appended: frozenset[str]
    """Variables and attributes that it calls `append` on, or on an item of which it does."""
    indexed: frozenset[str]
    """The second kind alone."""
    used: frozenset[str]
    """Those that it does anything else with."""
    compares_identities: bool
    """Whether it may ask if two tensors are one."""
    compared: frozenset[str]
    """The globals that the script's code compares with `is`. Few of them are tensors."""
    assigned: frozenset[str]
    """The attributes that it may set or delete."""
    rebound: tuple[str, ...]
    """The variables of its closure that it may assign to."""
    computes_names: bool
    """Whether it may reach an attribute by a name that is not in it."""
    formats: bool
    """Whether it may turn an object into text."""
    imports: tuple[str, ...]
    """The modules that it imports, and their packages. A relative one's name begins with dots."""


@functools.lru_cache(maxsize=2**14)
def mentions(code: CodeType) -> Mentions:
    instructions = instructions_of(code)
    strings = {item for item in _constants(code.co_consts) if isinstance(item, str) and _NAME.fullmatch(item)}
    appended, indexed, used = set[str](), set[str](), set(strings)
    for index, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
            after = instructions[index + 1 : index + 4]
            method = after[-1] if len(after) == 3 and after[1].opname == "BINARY_SUBSCR" else after[0]
            (appended if method.argval == "append" else used).add(each.argval)
            if method.argval == "append" and method is not after[0]:
                indexed.add(each.argval)
    names = dict.fromkeys(x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"))
    tests = [instructions[index - 2 : index] for index, x in enumerate(instructions) if x.opname == "IS_OP"]
    is_own = is_script(code.co_filename)
    compares = (is_own and ("id" in names or any(x.opname == "BUILD_SET" for x in instructions))) or any(
        _may_be_tensors(pair, is_own) for pair in tests
    )
    assigned = {x.argval for x in instructions if x.opname in ("STORE_ATTR", "DELETE_ATTR")}
    computes = (
        "vars" in names
        or not _REFLECTION.isdisjoint(code.co_names)
        or any(map(_is_computed, _after(instructions, "getattr", ("CALL",))))
    )
    everything = frozenset({*code.co_names, *code.co_freevars, *strings})
    return Mentions(
        tuple(names),
        everything,
        frozenset(appended),
        frozenset(indexed),
        frozenset(used),
        compares,
        frozenset(x.argval for pair in tests for x in pair if is_own and _is_compared_global(x, pair)),
        frozenset(assigned | strings if "setattr" in names else assigned),
        tuple(x.argval for x in instructions if x.opname == "STORE_DEREF" and x.argval in code.co_freevars),
        computes,
        not _FORMATTING.isdisjoint(code.co_names) or any(x.opname.startswith("FORMAT") for x in instructions),
        tuple(dict.fromkeys(_imports(instructions))),
    )


def _imports(instructions: Sequence[Instruction]) -> Iterator[str]:
    for level, _, each in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if each.opname == "IMPORT_NAME":
            parts = each.argval.split(".")
            yield from ("." * level.argval + ".".join(parts[: end + 1]) for end in range(len(parts)))


def _after(instructions: Sequence[Instruction], name: str, ends: Sequence[str]) -> Iterator[Sequence[Instruction]]:
    """From each load of this global to the next of the `ends`, if that is near."""
    for index, each in enumerate(instructions):
        if each.opname == "LOAD_GLOBAL" and each.argval == name:
            after = instructions[index + 1 : index + 16]
            yield after[: next((i for i, x in enumerate(after) if x.opname in ends), 0)]


def _may_be_tensors(operands: Sequence[Instruction], is_own: bool) -> bool:
    """By the last two instructions before an `is`. Libraries compare much else, so there only variables count."""
    if not is_own:
        return all(x.opname == "LOAD_FAST" for x in operands)
    return operands[-1].opname != "LOAD_CONST" and not any(
        x.opname == "LOAD_GLOBAL" or x.argval == "__class__" for x in operands
    )


def _is_compared_global(operand: Instruction, operands: Sequence[Instruction]) -> bool:
    return operand.opname == "LOAD_GLOBAL" and all(x.opname not in ("LOAD_CONST", "LOAD_ATTR") for x in operands[1:])


def _is_computed(arguments: Sequence[Instruction]) -> bool:
    """Unless they end in a string, and perhaps a default."""
    last = [x for x in arguments if x.opname != "PRECALL"][-2:]
    return not any(x.opname == "LOAD_CONST" and isinstance(x.argval, str) for x in last) or any(
        x.opname.startswith(("FORMAT", "BINARY", "BUILD_STRING", "LOAD_METHOD")) for x in arguments
    )


def _constants(items: Any) -> Iterator[Any]:
    for item in items:
        yield from _constants(item) if isinstance(item, tuple | frozenset) else (item,)


@dataclass(frozen=True)
class Reads:
    codes: tuple[CodeType, ...]
    """Outside Python's own library and torch, but for its distributions, in the order in which they first ran."""
    attributes: frozenset[tuple[type, str]]
    """Of modules, by class. "__dict__" stands for all."""
    passed: tuple[Any, ...]
    """Functions and modules among the call's arguments, and functions that nothing else of the model's leads to."""
    namespaces: Sequence[Namespace] = field(compare=False)
    """The globals of each of the `codes`."""
    variables: frozenset[str] = frozenset()
    """Of the environment."""
    counters: frozenset[tuple[int, str]] = frozenset()
    """Numbers that the program reads when it runs, by the id of their dict and their key."""
    methods: Mapping[str, frozenset[str]] = field(default_factory=dict, compare=False)
    """The names in the methods of Python's and torch's own classes that ran, by the class's name."""
    touched: frozenset[str] = frozenset()
    """The attributes that were read of the script's other objects, and those that lead to these objects."""
    hashes_tensors: bool = False
    """Whether the script has used one as a key."""
    unnamed: frozenset[str] = frozenset()
    """The attributes that code has read which does not name them."""
    receivers: Mapping[int, Sequence[weakref.ref[Any]]] = field(default_factory=dict, compare=False)
    """By the id of the script's code, those of the script's objects that its first call was passed, such as `self`."""

    def __hash__(self) -> int:
        return len(self.codes)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset({"__call__", *self.touched, *(name for _, name in self.attributes)}).union(
            *(mentions(c).names for c in self.codes)
        )

    @functools.cached_property
    def compares_identities(self) -> bool:
        return self.script_compares_identities or any(mentions(code).compares_identities for code in self.codes)

    @functools.cached_property
    def script_compares_identities(self) -> bool:
        """Whether the script's own code may ask if two tensors or containers are one."""
        pairs = zip(self.codes, self.namespaces, strict=True)
        own = [(mentions(code), table) for code, table in pairs if is_script(code.co_filename)]
        compared = (table.get(name) for found, table in own for name in found.compared)
        is_asked = self.hashes_tensors or any(found.compares_identities for found, _ in own)
        return is_asked or any(isinstance(x, Tensor | dict | list) for x in compared)

    @functools.cached_property
    def computes_names(self) -> bool:
        """In the script's own code."""
        return any(mentions(code).computes_names for code in self.codes if is_script(code.co_filename))

    @functools.cached_property
    def formats(self) -> bool:
        """In the script's own code."""
        return any(mentions(code).formats for code in self.codes if is_script(code.co_filename))

    @functools.cached_property
    def script_names(self) -> frozenset[str]:
        """Those in the script's own code."""
        return frozenset[str]().union(*(mentions(code).names for code in self.codes if is_script(code.co_filename)))

    @functools.cached_property
    def only_appended(self) -> frozenset[str]:
        """A list under such a name is written and never read, so the graph does not depend on what it holds."""
        found = list(map(mentions, self.codes))
        return frozenset[str]().union(*(x.appended for x in found)).difference(self.unnamed, *(x.used for x in found))

    @functools.cached_property
    def indexed(self) -> frozenset[str]:
        """A list under such a name has lists in it that are appended to."""
        return frozenset[str]().union(*(mentions(code).indexed for code in self.codes))

    def may_read_whole(self, item: Any) -> bool:
        """Whether `vars`, `pickle` or a `repr` in C may have read all of an object, even what is only appended to."""
        if not _WHOLE.isdisjoint(read := self.by_class.get(type(item), ())):
            return "__reduce_ex__" in read or is_scripts_object(item)
        if isinstance(item, NAMESPACES):
            return self.computes_names or self.formats or not _COPYING.isdisjoint(self.script_names)
        return self.computes_names and is_scripts_object(item) and not isinstance(item, nn.Module)

    def names_in(self, kind: type) -> frozenset[str]:
        """Those by which the methods of Python's or torch's own may have read an object of this class."""
        return frozenset[str]().union(*(self.methods.get(base.__qualname__, ()) for base in kind.__mro__))

    @functools.cached_property
    def by_class(self) -> Mapping[type, set[str]]:
        found = defaultdict(set)
        for kind, name in self.attributes:
            found[kind].add(name)
        return dict(found)


class Reader:
    """Collects the `Reads` of one trace, through Python's tracing hook and a spy on modules' attributes."""

    def __init__(
        self,
        on_new_code: Callable[[FrameType], None],
        on_module: Callable[[FrameType], None],
        on_outside: Callable[[], None],
    ) -> None:
        self._on_new_code, self._debugger, self._profiler = on_new_code, sys.gettrace(), outside.profiler(on_outside)
        self._on_module, self._on_outside = on_module, on_outside
        self._seen: dict[int, CodeType] = {}
        self._handling: set[int] = set()
        """The ids of the model's code that has a `try` or a `with`."""
        self._unlisted: set[int] = set()
        """The ids of Python's own code that the script may not call."""
        self._codes: list[tuple[CodeType, Namespace]] = []
        self._attributes: set[tuple[type, str]] = set()
        self._variables: set[str] = set()
        self._methods: dict[str, frozenset[str]] = {}
        self.touched: set[str] = set()
        self._hashes_tensors = False
        self._unnamed: set[str] = set()
        self._receivers: dict[int, list[weakref.ref[Any]]] = {}
        self._reflecting: set[int] = set()
        """The ids of libraries' code that may read any attribute of what it is passed."""
        self._surroundings: dict[int, Surrounding] = {}

    def has_read(self, module: nn.Module, name: str) -> bool:
        return not self._attributes.isdisjoint([(type(module), name), (type(module), "__dict__")])

    def count_as_read(self, module: nn.Module, name: str) -> None:
        self._attributes.add((type(module), name))

    def see_read(self, item: Any, name: str, code: CodeType) -> None:
        """Of an attribute of one of the script's objects, by this code."""
        if name in _WHOLE:
            self._attributes.add((type(item), name))
        elif name not in code.co_names:
            self._unnamed.add(name)

    def surround(self, code: CodeType, surrounding: Surrounding) -> None:
        """Each call of this code, from the one that is beginning."""
        self._surroundings[id(code)] = surrounding

    def count_as_run(self, function: FunctionType) -> None:
        """The trace depends on this function's globals, although something else has run in its place."""
        if id(code := function.__code__) not in self._seen:
            self._seen[id(code)] = code
            self._codes.append((code, function.__globals__))

    def reads(self, passed: Sequence[Any]) -> Reads:
        codes, namespaces = ([pair[side] for pair in self._codes] for side in (0, 1))
        attributes, variables = frozenset(self._attributes), frozenset(self._variables)
        unnamed, receivers = frozenset(self._unnamed), dict(self._receivers)
        more = dict(self._methods), frozenset(self.touched), self._hashes_tensors, unnamed, receivers
        return Reads(tuple(codes), attributes, tuple(passed), namespaces, variables, frozenset(), *more)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        def spy(module: nn.Module, name: str) -> Any:
            is_new = (type(module), name) not in self._attributes
            if is_new and (name != "__dict__" or is_users(sys._getframe(1).f_code.co_filename)):
                self._attributes.add((type(module), name))
            item = object.__getattribute__(module, name)
            if type(item) is list and is_users((code := sys._getframe(1).f_code).co_filename):
                self.see_read(module, name, code)
            return item

        nn.Module.__getattribute__ = spy  # type: ignore[method-assign, assignment]
        try:
            with noting_collections(), self.resumed():
                yield
        finally:
            del nn.Module.__getattribute__

    @contextlib.contextmanager
    def collecting(self) -> Iterator[set[str]]:
        """Gives a set that afterwards has the names in the code that has first run meanwhile."""
        names, count = set[str](), len(self._codes)
        yield names
        names.update(name for code, _ in self._codes[count:] for name in mentions(code).names)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Around torch's own work on fake tensors, which the hook would only slow down."""
        return _Hooked(self._debugger, None)

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        return _Hooked(self._on_call, self._profiler)

    def _on_call(self, frame: FrameType, event: Any, argument: Any) -> Any:
        if id(code := frame.f_code) in outside.WATCHED:
            outside.see_call(frame)
            if variable := outside.variable_read_by(frame):
                self._variables.add(variable)
            if outside.encodes_a_symbol(frame):
                self._on_outside()
            self._hashes_tensors |= outside.hashes_a_tensor(frame)
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            if code.co_name == "<module>":
                self._on_module(frame)
            elif is_users(code.co_filename) or is_distributions(code.co_filename):
                outside.see_first_call(frame)
                self._codes.append((code, frame.f_globals))
                self._receivers[id(code)] = _scripts_objects_in(frame)
                self._on_new_code(frame)
                self._handling |= {id(code)} if code.co_exceptiontable else set()
                if mentions(code).computes_names and not is_script(code.co_filename):
                    self._reflecting.add(id(code))
            elif owner := code.co_qualname.partition(".<locals>")[0].rpartition(".")[0]:
                self._methods[owner] = self._methods.get(owner, frozenset()).union(code.co_names)
            if outside.is_unlisted(frame):
                self._unlisted.add(id(code))
        if id(code) in self._unlisted:
            outside.see_unlisted(frame)
        for item in frame.f_locals.values() if id(code) in self._reflecting else ():
            if type(item) in NAMESPACES:  # no spy can sit in these
                self._attributes.add((type(item), "__dict__"))
        debugger = self._debugger and self._debugger(frame, event, argument)
        end = self._surroundings[id(code)](frame) if id(code) in self._surroundings else None
        if id(code) not in self._handling and not end:
            return debugger
        frame.f_trace_lines = bool(debugger)
        return functools.partial(self._on_event, debugger, end)

    def _on_event(self, debugger: Any, end: Any, frame: FrameType, event: Any, argument: Any) -> Any:
        """The model must not catch an error that a symbol raises and a number would not, as in `table[length]`."""
        if event == "return" and end:
            end(argument)
        if event == "exception" and isinstance(error := argument[1], Exception):
            is_symbols = any(isinstance(part, str) and _SYMBOLS.search(part) for part in error.args)
            if is_symbols and (may_catch(frame) or "suppress" in frame.f_code.co_names):
                self._on_outside()
        return functools.partial(self._on_event, debugger and debugger(frame, event, argument), end)


def _scripts_objects_in(frame: FrameType) -> list[weakref.ref[Any]]:
    items = frame.f_locals.values() if is_script(frame.f_code.co_filename) else ()
    return [weakref.ref(x) for x in items if type(x).__weakrefoffset__ and is_scripts_class(type(x))]


class _Hooked:
    """Sets Python's tracing and profiling hooks. A generator would make them fire a dozen times for each operator.

    Another's profiler, such as cProfile, stays: Python could not put it back.
    """

    def __init__(self, hook: Any, profiler: Any) -> None:
        self._hook, self._profiler = hook, profiler

    def __enter__(self) -> None:
        self._before, self._other = sys.gettrace(), sys.getprofile()
        self._is_free = self._other is None or getattr(self._other, "__module__", None) == outside.__name__
        if self._is_free:
            sys.setprofile(self._profiler)
        sys.settrace(self._hook)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._before)
        if self._is_free:
            sys.setprofile(self._other)
