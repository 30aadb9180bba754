"""Reading a function's bytecode. `dis` also finds each instruction's line, label and text, which takes far longer."""

import dis
import sys
from types import CodeType
from typing import Any, NamedTuple

_FLAG_BITS = {"LOAD_GLOBAL": 1} | ({"LOAD_ATTR": 1, "LOAD_SUPER_ATTR": 2} if sys.version_info >= (3, 12) else {})
"""How many low bits of the argument are flags, and no part of the name's index."""
_CACHE = dis.opmap["CACHE"]
_CONSTANTS, _NAMES, _VARIABLES = frozenset(dis.hasconst), frozenset(dis.hasname), frozenset(dis.haslocal + dis.hasfree)


class Instruction(NamedTuple):
    opname: str
    argval: Any
    """The constant, or the name of the global, attribute or variable. None for any other argument."""


def instructions_of(code: CodeType) -> list[Instruction]:
    """In order, without `EXTENDED_ARG`."""
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    variables, words = [*code.co_varnames, *cells, *code.co_freevars], code.co_code
    found, high = [], 0
    for opcode, low in zip(words[::2], words[1::2], strict=True):
        if opcode == _CACHE:
            continue
        if opcode == dis.EXTENDED_ARG:
            high = (high | low) << 8
            continue
        name, index, high, value = dis.opname[opcode], high | low, 0, None
        if opcode in _VARIABLES:
            value = variables[index]
        elif opcode in _NAMES:
            value = code.co_names[index >> _FLAG_BITS.get(name, 0)]
        elif opcode in _CONSTANTS:
            value = code.co_consts[index]
        found.append(Instruction(name, value))
    return found
