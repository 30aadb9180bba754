import argparse
import dis
import inspect
from types import CodeType

from autopar.frontend.bytecode import instructions_of


def codes_in(code):
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def test_instructions_are_those_of_dis():
    many = "def f(x):\n" + "".join(f"    v{i} = x.a{i} + g{i} + {i}.5\n" for i in range(300))
    closure = "def g(a, b):\n    c = [a for _ in b]\n    return lambda d: lambda: (a, c, d)\n"
    named = {*dis.hasname, *dis.haslocal, *dis.hasfree, dis.opmap["LOAD_CONST"]}
    for code in codes_in(compile(inspect.getsource(argparse) + many + closure, "sample", "exec")):
        wanted = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        for ours, theirs in zip(instructions_of(code), wanted, strict=True):
            assert ours.opname == theirs.opname
            assert ours.argval == theirs.argval or theirs.opcode not in named
