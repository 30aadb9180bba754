"""What Python can tell of a symbol other than by algebra: its text, its type, and how floats round.

`f"len{x.size(1)}"` may be a key, so the symbol becomes a constant, under a guard. Only in a message does it stay open.
"""

import ast
import contextlib
import dis
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from autopar.frontend.callers import may_catch, running
from autopar.frontend.origin import is_machinery, is_script, is_users
from autopar.frontend.python_state import messages
from autopar.ir.sizes import hint

_NUMBER_OF: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_HELPERS = ("functools", "torch.utils._pytree")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_OUTPUTS = re.compile(r"(.*\.)?(print|debug|info|warning|error)|warnings\.warn")
_REWORKED = "(reworked)"
"""In place of a messenger's name, for a part of an output whose text is cut or padded. That needs the true text."""
_MESSENGERS = re.compile(
    r"print|debug|info|warn(ing)?(_once)?|error|\w*(Error|Exception|Warning)|record_function|range_push"
    r"|_check\w*|_assert\w*|torch_compilable_check"
)


def is_in_a_message() -> bool:
    """Whether the model's running expression only makes text for a log, an assertion or an error."""
    frames = running()
    return not frames or bool(_messengers_around(frames[0]))


def is_for_output() -> bool:
    """Whether the running expression makes text that the script prints or logs."""
    frames = running()
    is_own = bool(frames) and is_script(frames[0].f_code.co_filename)
    return is_own and any(map(_OUTPUTS.fullmatch, _messengers_around(frames[0])))


def is_inside_output() -> bool:
    """Whether the script's innermost running call prints or logs, perhaps through a library."""
    frame = next((frame for frame in running() if is_script(frame.f_code.co_filename)), None)
    return frame is not None and any(map(_OUTPUTS.fullmatch, _messengers_around(frame)))


def _messengers_around(frame: FrameType) -> list[str]:
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    spans = _messages("".join(linecache.getlines(frame.f_code.co_filename)))
    names = [name for name, start, end in spans if start <= (line or 0, column or 0) < end]
    if is_script(frame.f_code.co_filename):  # its own `_check_cache(key)` may do anything with the text
        names = [name for name in names if name.startswith("torch.") or not name.split(".")[-1].startswith("_")]
    return [] if _REWORKED in names else names


@contextlib.contextmanager
def symbols_as_numbers(field: Callable[[Any, str], str]) -> Iterator[None]:
    """Meanwhile the model's own code gets a number's text from a symbol, and a number's type.

    In what it prints or logs, the text is what `field` gives for the symbol and its format.
    """
    with contextlib.ExitStack() as stack:
        for kind, number in _NUMBER_OF.items():
            stack.enter_context(_overridden(kind, "__repr__", _text(kind.__repr__, number, field)))
            stack.enter_context(_overridden(kind, "__format__", _text(kind.__repr__, number, field)))
            stack.enter_context(_overridden(kind, "__getattribute__", _attribute(number)))
        for name, method in _FLOAT_ARITHMETIC.items():
            stack.enter_context(_overridden(torch.SymFloat, name, method(getattr(torch.SymFloat, name))))
        for kind, name in itertools.product((torch.SymInt, torch.SymFloat), _COMPARISONS):
            stack.enter_context(_overridden(kind, name, _decided(getattr(kind, name))))
        for name in ("__and__", "__rand__", "__or__", "__ror__", "__xor__", "__rxor__"):
            stack.enter_context(_overridden(torch.SymInt, name, _on_bits(name)))
        yield


def _text(original: Callable[..., str], number: type, field: Callable[[Any, str], str]) -> Callable[..., str]:
    def text(symbol: Any, spec: str = "") -> str:
        caller = sys._getframe(1)
        is_models = not is_machinery(caller.f_code.co_filename) or caller.f_globals.get("__name__") == messages.__name__
        if is_models and is_for_output():
            return field(symbol, spec)
        if is_models and not is_in_a_message():
            return format(number(symbol), spec)
        return format(hint(symbol), spec) if spec or is_models else original(symbol)

    return text


def _in_order(original: Callable[..., Any]) -> Callable[..., Any]:
    """Sympy would make `n * 0.1 * 10` into `n`, whose ceiling differs. It leaves a quotient as it is."""

    def sealed(x: Any) -> Any:
        return x / 1.0 if isinstance(x, torch.SymFloat) and (x.node.expr.is_Add or x.node.expr.is_Mul) else x

    def method(a: Any, b: Any) -> Any:
        return original(sealed(a), sealed(b)) if is_users(sys._getframe(1).f_code.co_filename) else original(a, b)

    return method


def _decided(original: Callable[..., Any]) -> Callable[..., Any]:
    """The script gets a guarded `bool` from a comparison, as it may add that up or use it as a key."""

    def method(a: Any, b: Any) -> Any:
        found = original(a, b)
        is_scripts = is_script(sys._getframe(1).f_code.co_filename)
        return bool(found) if is_scripts and isinstance(found, torch.SymBool) else found

    return method


def _on_bits(name: str) -> Callable[..., Any]:
    """Torch's algebra does not know that the result is an integer, so its value would be a float."""
    return lambda a, b: getattr(int(a), name)(int(b)) if isinstance(b, int | torch.SymInt) else NotImplemented


def _floor_division(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's gives an integer, and rounds the quotient first. For Python, `1 // 0.1` is 9.0."""

    def method(a: Any, b: Any) -> Any:
        is_whole = type(b) is int or (type(b) is float and b.is_integer())
        return torch.sym_float(original(a, b)) if is_whole else float(a) // b

    return method


def _remainder(_original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's is for integers."""
    return lambda a, b: float(a) % b


def _power(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's refuses a negative base."""

    def method(a: Any, b: Any) -> Any:
        if type(b) in (int, float) and b % 2 == 0:
            return original(abs(a), b)
        return float(a) ** b if a < 0 else original(a, b)

    return method


def _dividing(original: Callable[..., Any], divisor: int) -> Callable[..., Any]:
    """If the model may catch the error of a division by zero, a guard says which way it goes."""

    def method(*operands: Any) -> Any:
        is_caught = is_users(sys._getframe(1).f_code.co_filename) and any(map(may_catch, running()))
        if is_caught and isinstance(operands[divisor], torch.SymFloat) and operands[divisor] == 0:
            raise ZeroDivisionError("float division by zero")
        return original(*operands)

    return method


_FLOAT_ARITHMETIC: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {
    "__truediv__": functools.partial(_dividing, divisor=1),
    "__rtruediv__": functools.partial(_dividing, divisor=0),
    **dict.fromkeys(("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__"), _in_order),
    "__floordiv__": _floor_division,
    "__mod__": _remainder,
    "__pow__": _power,
}


def _attribute(number: type) -> Callable[[Any, str], Any]:
    """The script finds a number's attributes, and no others. Those that a symbol lacks make it a constant."""

    def attribute(symbol: Any, name: str) -> Any:
        frame = sys._getframe(1)
        if name == "__class__" and _tests_types(frame):
            return number
        is_scripts = is_script(frame.f_code.co_filename)
        if name == "__array__" and is_scripts and "CALL" in _operation(frame):  # or NumPy makes an array of objects
            return functools.partial(np.array, number(symbol))
        if is_scripts and not name.startswith("__"):
            if not hasattr(number, name):
                raise AttributeError(f"{number.__name__!r} object has no attribute {name!r}")
            if name not in vars(type(symbol)):
                return getattr(number(symbol), name)
        return object.__getattribute__(symbol, name)

    return attribute


def _tests_types(frame: FrameType) -> bool:
    """Whether the model does, or a helper that the script has called, such as `singledispatch` or `tree_map_only`."""
    if frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    if is_users(frame.f_code.co_filename):
        return "isinstance" in frame.f_code.co_names or _operation(frame) == "MATCH_CLASS"
    while frame.f_globals.get("__name__") in _HELPERS and frame.f_back:
        frame = frame.f_back
    return is_script(frame.f_code.co_filename)


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@contextlib.contextmanager
def _overridden(kind: type, name: str, method: Any) -> Iterator[None]:
    original = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        if original is None:
            delattr(kind, name)
        else:
            setattr(kind, name, original)


@functools.lru_cache(maxsize=32)
def _messages(source: str) -> list[tuple[str, tuple[int, int], tuple[int, int]]]:
    """What each is passed to, and where it begins and ends, by line and column."""
    found: list[tuple[str, ast.expr]] = []
    with contextlib.suppress(SyntaxError):
        nodes = list(ast.walk(ast.parse(source)))
        ends = {end for node in nodes for end in _dead_ends(node)}
        for node in nodes:
            if isinstance(node, ast.Assert) and node.msg:
                found.append(("assert", node.msg))
            elif isinstance(node, ast.Call) and _MESSENGERS.fullmatch((name := ast.unparse(node.func)).split(".")[-1]):
                if node not in ends and name != "print":
                    continue
                found.append((name, node))
                if _OUTPUTS.fullmatch(name):
                    parts = (part for given in (*node.args, *node.keywords) for part in ast.walk(given))
                    found += [(_REWORKED, part) for part in parts if isinstance(part, ast.expr) and _reworks(part)]
    return [(name, (x.lineno, x.col_offset), (x.end_lineno or 0, x.end_col_offset or 0)) for name, x in found]


def _dead_ends(node: ast.AST) -> list[ast.expr | None]:
    """Its parts whose values the model does not compute with. `loss = self.error(key, x)` is no message."""
    match node:
        case ast.Expr(ast.BoolOp(values=parts)):
            return [*parts]
        case ast.Expr(part) | ast.Raise(part) | ast.withitem(part):
            return [part]
        case ast.BoolOp(ast.Or(), [*parts, _]):
            return [*parts]
    return []


def _reworks(node: ast.expr) -> bool:
    """Whether an expression may do more to the texts inside it than to put them one after another."""
    match node:
        case ast.Call(func=ast.Name("str" | "repr" | "format") | ast.Attribute(ast.Constant(), "format" | "join")):
            return False
        case ast.BinOp(ast.Constant(str(template)), ast.Mod()):
            return re.search(r"%[-.\d]+[sr]", template) is not None
        case ast.FormattedValue(value, conversion, spec) if spec:
            is_text = isinstance(value, ast.Call) and ast.unparse(value.func) in ("str", "repr", "format")
            return conversion != -1 or is_text or isinstance(value, ast.JoinedStr)
    return isinstance(node, ast.Call | ast.Subscript)
