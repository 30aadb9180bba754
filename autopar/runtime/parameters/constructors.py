"""Finding initialization through `.data` in a model's constructors.

On the meta device, `self.head.bias.data.fill_(-4)` leaves no values and counts as no write. Only its code shows it.
"""

import dis
import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType

from torch import nn

from autopar.frontend.origin import is_script

_REPEATED = ("reset_parameters", "_reset_parameters", "_init_weights")


def writes_through_data(module: nn.Module, names: Collection[str]) -> str | None:
    """Where the module's construction uses `.data` of a tensor in a way that its initializers do not repeat.

    `names` are the last parts of the names of its tensors, such as "weight".
    """
    kind = type(module)
    repeated = set(_reached(kind, _REPEATED))
    for code in _reached(kind, ("__init__",)):
        if code not in repeated and (line := _line_with_data(code, names)):
            return f"{code.co_filename}:{line}"
    return None


def _reached(kind: type, methods: Collection[str]) -> Iterator[CodeType]:
    """The script's code in these methods, and in the methods and global functions that they name."""

    def named(names: Collection[str], namespace: dict[str, object]) -> list[tuple[CodeType, dict[str, object]]]:
        tables = [namespace, *map(vars, kind.__mro__)]
        items = (getattr(table[name], "__func__", table[name]) for table in tables for name in names if name in table)
        functions = (inspect.unwrap(item) for item in items if isinstance(item, FunctionType))
        return [(each.__code__, each.__globals__) for each in functions if isinstance(each, FunctionType)]

    stack, seen = named(methods, {}), set[CodeType]()
    while stack:
        code, namespace = stack.pop()
        if code not in seen and is_script(code.co_filename):
            seen.add(code)
            yield code
            stack += named(code.co_names, namespace)
            stack += [(inner, namespace) for inner in code.co_consts if isinstance(inner, CodeType)]


def _line_with_data(code: CodeType, names: Collection[str]) -> int | None:
    """Of a `.data` that follows a tensor's name, or that an in-place method follows."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for before, each, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if each.argval == "data" and each.opname in ("LOAD_ATTR", "STORE_ATTR"):
            is_in_place = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval.endswith("_")
            if is_in_place or str(before.argval) in names:
                return each.positions.lineno if each.positions else code.co_firstlineno
    return None
