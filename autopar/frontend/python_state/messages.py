"""What a script prints or logs in a forward pass. A trace holds it back, and each call emits it with its own values.

print(f"loss {loss.item():.2f}")    ->    the line "loss \\0 0 \\0", and the field (the symbol, ".2f")
"""

import builtins
import contextlib
import functools
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.effects import Effect
from autopar.frontend.structure import split
from autopar.frontend.watch import Change, Slot
from autopar.ir.sizes import is_symbolic

_FIELD = re.compile("\0 (\\d+) \0")
_Line = tuple[Callable[..., object], list[Any]]


class Messages:
    """The lines of one trace."""

    def __init__(self) -> None:
        self.lines: list[_Line] = []
        self.is_open = True
        """False once the forward pass is over."""
        self._fields: list[tuple[Any, str | None]] = []

    def field(self, value: Any, spec: str | None) -> str:
        """Text that stands for a symbol's or a tensor's, with this format, or else for its `repr`."""
        self._fields.append((value.detach().clone() if isinstance(value, Tensor) else value, spec))
        return f"\0 {len(self._fields) - 1} \0"

    def effect(self) -> tuple[Effect, list[Tensor]]:
        """The effect that emits the lines, and the tensors that the graph must return for it."""
        template, tensors = split((self.lines, self._fields))
        change = Change("(messages)", Slot(lambda: None, _emit), None, None, None)
        return Effect(change, template, len(tensors), (None,) * len(tensors), is_message=True), tensors

    @contextlib.contextmanager
    def held_back(self, is_trial: Callable[[], bool]) -> Iterator[None]:
        """Meanwhile the script's lines are collected. Those of a plain function's trial are dropped."""
        plain_print, plain_handle = builtins.print, logging.Logger.handle

        def held_print(*args: Any, file: Any = None, **kwargs: Any) -> None:
            if not _is_from_script():
                plain_print(*args, file=file, **kwargs)
            elif not is_trial():
                self._add(_printer(file, kwargs), list(map(str, args)))

        def held_handle(logger: logging.Logger, record: logging.LogRecord) -> None:
            if not _is_from_script():
                plain_handle(logger, record)
            elif not is_trial() and isinstance(record.args, Mapping):
                self._add(_logger(logger, record), [record.getMessage()])
            elif not is_trial():
                self._add(_logger(logger, record), list(map(_portable, (record.msg, *(record.args or ())))))

        builtins.print, logging.Logger.handle = held_print, held_handle  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            builtins.print, logging.Logger.handle = plain_print, plain_handle  # type: ignore[method-assign]

    def _add(self, emit: Callable[..., object], args: list[Any]) -> None:
        if not self.is_open:
            raise Escape("its backward pass prints or logs")
        self.lines.append((emit, args))


def _is_from_script() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "logging":
        frame = frame.f_back
    return is_script(frame.f_code.co_filename)


def _portable(item: Any) -> Any:
    """A logger's argument, as something that a call can have its own value of."""
    if isinstance(item, Tensor):
        return item.detach().clone()
    return item if isinstance(item, int | float) or is_symbolic(item) else str(item)


def _printer(file: Any, kwargs: Mapping[str, Any]) -> Callable[..., None]:
    stream = next((name for name in ("stdout", "stderr") if file is getattr(sys, name)), None)
    return lambda *args: print(*args, file=getattr(sys, stream) if stream else file, **kwargs)


def _logger(logger: logging.Logger, record: logging.LogRecord) -> Callable[..., None]:
    make = functools.partial(logger.makeRecord, record.name, record.levelno, record.pathname, record.lineno)
    function = record.funcName
    return lambda message, *args: logger.handle(make(message, args, None, function))


def _emit(transcript: tuple[Sequence[_Line], Sequence[tuple[Any, str | None]]]) -> None:
    lines, fields = transcript

    def text(match: re.Match[str]) -> str:
        value, spec = fields[int(match[1])]
        return repr(value) if spec is None else format(value, spec)

    for emit, args in lines:
        emit(*(_FIELD.sub(text, x) if isinstance(x, str) else x for x in args))
