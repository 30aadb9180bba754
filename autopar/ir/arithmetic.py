"""Evaluating sizes and their guards in Python's integers. Sympy would take milliseconds at each new length."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
"""By the names of sympy's classes, and of torch's own."""
_ANY_SIZE = 1_000_003


def evaluated(expression: Any, values: Mapping[Any, Any], missing: int | None = None) -> int | None:
    """Its value, with `missing` for symbols that have none. None if integers and those functions do not give it."""
    if expression.is_Symbol:
        return evaluated(values[expression], values) if expression in values else missing
    if expression.is_Integer:
        return int(expression)
    if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
        return None
    arguments = [evaluated(argument, values, missing) for argument in expression.args]
    if None in arguments or (function in (operator.floordiv, operator.mod) and not arguments[1]):
        return None
    return function(*arguments)


def holds(guard: Any, values: Mapping[Any, Any]) -> bool:
    """Whether a guard is true for these values. That two sizes differ also counts if it depends on another symbol."""
    if evaluated(guard, values, _ANY_SIZE if isinstance(guard, sympy.Ne) else None):
        return True
    result = guard.xreplace(values)
    return result is sympy.true or isinstance(result, sympy.Ne)
