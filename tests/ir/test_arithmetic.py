import itertools

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from autopar.ir.arithmetic import evaluated, holds

a, b, c = sympy.symbols("a b c", integer=True, positive=True)


def test_it_agrees_with_sympy():
    sizes = [3 * a * b - 7, FloorDiv(a - 5, b), Mod(a, b), PythonMod(a - 9, b), Max(a, b + 1, 4), Min(a, 2 * b)]
    relations = (sympy.Eq, sympy.Ne, sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt)
    guards = [relation(a, 2 * b) for relation in relations]
    for numbers in itertools.product((1, 4, 11), (2, 3)):
        values = dict(zip((a, b), map(sympy.Integer, numbers), strict=True))
        assert [evaluated(x, values) for x in sizes] == [x.xreplace(values) for x in sizes]
        assert [holds(x, values) for x in guards] == [bool(x.xreplace(values)) for x in guards]


def test_what_is_no_integer_is_left_to_sympy():
    values = {a: sympy.Integer(4), b: sympy.Float(0.5)}
    assert [evaluated(x, values) for x in (a / 3, a * b, a + c, a**2)] == [None] * 4
    assert holds(sympy.Gt(a, b), values) and holds(sympy.Ne(c, a), values)
    assert not holds(sympy.Ne(c * (a - 4), 0), values) and not holds(sympy.Le(c, a), values)
