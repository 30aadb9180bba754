"""What Python can tell of a symbol other than by arithmetic: its text and its type.

`f"len{x.size(1)}"` may be a key, so the symbol becomes a constant, under a guard. Only in a message does it stay open.
"""

import ast
import contextlib
import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from autopar.frontend.callers import running
from autopar.frontend.origin import is_machinery, is_users
from autopar.ir.sizes import hint

_NUMBER_OF: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_MESSENGERS = re.compile(
    r"print|debug|info|warn(ing)?(_once)?|error|\w*(Error|Exception|Warning)|record_function|range_push"
    r"|_check\w*|_assert\w*|torch_compilable_check"
)


def is_in_a_message() -> bool:
    """Whether the model's running expression only makes text for a log, an assertion or an error."""
    frames = running()
    if not frames:
        return True
    code = frames[0].f_code
    line, _, column, _ = list(code.co_positions())[frames[0].f_lasti // 2]
    spans = _messages("".join(linecache.getlines(code.co_filename)))
    return any(start <= (line or 0, column or 0) < end for start, end in spans)


@contextlib.contextmanager
def symbols_as_numbers(in_type_tests: bool) -> Iterator[None]:
    """Meanwhile the model's own code gets a number's text from a symbol, and perhaps a number's type."""
    with contextlib.ExitStack() as stack:
        for kind, number in _NUMBER_OF.items():
            stack.enter_context(_overridden(kind, "__repr__", _text(kind.__repr__, number)))
            stack.enter_context(_overridden(kind, "__format__", _text(kind.__repr__, number)))
            if in_type_tests:
                stack.enter_context(_overridden(kind, "__getattribute__", _attribute(number)))
        yield


def _text(original: Callable[..., str], number: type) -> Callable[..., str]:
    def text(symbol: Any, spec: str = "") -> str:
        if not is_machinery(sys._getframe(1).f_code.co_filename) and not is_in_a_message():
            return format(number(symbol), spec)
        return format(hint(symbol), spec) if spec else original(symbol)

    return text


def _attribute(number: type) -> Callable[[Any, str], Any]:
    def attribute(symbol: Any, name: str) -> Any:
        if name == "__class__" and _tests_types(sys._getframe(1)):
            return number
        return object.__getattribute__(symbol, name)

    return attribute


def _tests_types(frame: FrameType) -> bool:
    if frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    return is_users(frame.f_code.co_filename) and "isinstance" in frame.f_code.co_names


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
def _messages(source: str) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Where each begins and ends, by line and column."""
    found: list[ast.expr] = []
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assert) and node.msg:
                found.append(node.msg)
            elif isinstance(node, ast.Call) and _MESSENGERS.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
                found.append(node)
    return [((x.lineno, x.col_offset), (x.end_lineno or 0, x.end_col_offset or 0)) for x in found]
