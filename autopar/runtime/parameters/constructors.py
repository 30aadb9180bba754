"""Finding initialization that the meta device forgets, in a model's constructors and in the script before `compile`.

There `self.head.bias.data.fill_(-4)` and `model.head.weight = Parameter(torch.eye(n))` leave no values and count as no
write. Only their code shows them.
"""

import dis
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from autopar.frontend.origin import is_script

_REPEATED = ("reset_parameters", "_reset_parameters", "_init_weights")


def forgotten_in_constructor(module: nn.Module, names: Collection[str]) -> str | None:
    """Where the module's construction gives a tensor values in such a way, and its initializers do not repeat that.

    `names` are the last parts of the names of its tensors, such as "weight".
    """
    kinds = [type(module)]
    repeated = set(_reached(kinds, _REPEATED, {}))
    for code in _reached(kinds, ("__init__",), {}):
        for line, instructions in _lines(code).items() if code not in repeated else ():
            if _uses_data(instructions, names) or _replaces(instructions, names):
                return f"{code.co_filename}:{line}"
    return None


def forgotten_in_script(model: nn.Module, names: Collection[str]) -> str | None:
    """The same for what the running script has done so far, such as `model.apply(initialize)`."""
    kinds = list(dict.fromkeys(map(type, model.modules())))
    repeated = set(_reached(kinds, _REPEATED, {}))
    for frame in _script_frames():
        past = _lines(frame.f_code, frame.f_lasti)
        loaded = [each.argval for line in past.values() for each in line if each.opname.startswith("LOAD_")]
        named = [name for name in loaded if isinstance(name, str)]
        called = _reached(kinds, named, frame.f_globals | frame.f_locals)
        lambdas = (item for item in loaded if isinstance(item, CodeType) and item.co_name.startswith("<"))
        codes = {code: _lines(code) for code in (*called, *lambdas) if code not in repeated} | {frame.f_code: past}
        for code, lines in codes.items():
            for line, instructions in lines.items():
                if (_uses_data(instructions, names) and _writes(instructions)) or _replaces(instructions, names):
                    return f"{code.co_filename}:{line}"
    return None


def _script_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_script(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _reached(kinds: Sequence[type], names: Iterable[str], namespace: Mapping[str, Any]) -> Iterator[CodeType]:
    """The script's code in the methods and functions of these names, and in those that they name."""
    methods = [vars(base) for kind in kinds for base in kind.__mro__]

    def named(names: Iterable[str], namespace: Mapping[str, Any]) -> list[tuple[CodeType, Mapping[str, Any]]]:
        items = (table[name] for name in names for table in (namespace, *methods) if name in table)
        unbound = (item.__func__ if isinstance(item, staticmethod | classmethod) else item for item in items)
        functions = (inspect.unwrap(item) for item in unbound if isinstance(item, FunctionType))
        return [(each.__code__, each.__globals__) for each in functions if isinstance(each, FunctionType)]

    stack, seen = named(names, namespace), set[CodeType]()
    while stack:
        code, namespace = stack.pop()
        if code not in seen and is_script(code.co_filename):
            seen.add(code)
            yield code
            stack += named(code.co_names, namespace)
            stack += [(inner, namespace) for inner in code.co_consts if isinstance(inner, CodeType)]


def _lines(code: CodeType, end: int = sys.maxsize) -> dict[int | None, list[dis.Instruction]]:
    """The instructions before the offset `end`, by line."""
    found = defaultdict(list)
    for each in dis.get_instructions(code):
        if each.offset < end and each.opname != "EXTENDED_ARG" and each.positions:
            found[each.positions.lineno].append(each)
    return found


def _uses_data(line: Sequence[dis.Instruction], names: Collection[str]) -> bool:
    """Whether it has a `.data` that follows a tensor's name, or that an in-place method follows."""
    for before, each, after in zip(line, line[1:], [*line[2:], None], strict=False):
        is_data = each.argval == "data" and each.opname in ("LOAD_ATTR", "STORE_ATTR")
        if is_data and (str(before.argval) in names or (after and _is_in_place(after))):
            return True
    return False


def _writes(line: Sequence[dis.Instruction]) -> bool:
    stores = (each.opname == "STORE_SUBSCR" or (each.opname, each.argval) == ("STORE_ATTR", "data") for each in line)
    return any(stores) or any(map(_is_in_place, line))


def _is_in_place(instruction: dis.Instruction) -> bool:
    is_name = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
    return is_name and instruction.argval.endswith("_") and not instruction.argval.endswith("__")


def _replaces(line: Sequence[dis.Instruction], names: Collection[str]) -> bool:
    """Whether it gives another module a new `Parameter`, which that module's own initializer would overwrite."""
    stores = (x for x, each in itertools.pairwise(line) if each.opname == "STORE_ATTR" and each.argval in names)
    return any(each.argval == "Parameter" for each in line) and any(owner.argval != "self" for owner in stores)
