"""What a forward pass prints, logs or warns of. A trace holds it back, and each call emits it with its own values.

print(f"loss {loss.item():.2f}")    ->    the line "loss \\0 0 \\0", and the field (the symbol, ".2f")
"""

import builtins
import contextlib
import functools
import io
import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from autopar.errors import CaptureError
from autopar.frontend.callers import may_catch, running
from autopar.frontend.hints import Escape
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.effects import Effect
from autopar.frontend.structure import Template, split
from autopar.frontend.watch import Change, Slot
from autopar.ir.sizes import is_symbolic

_FIELD = re.compile("\0 (\\d+) \0")
_Line = tuple[Callable[..., object], list[Any]]


class Messages:
    """The lines of one trace, or those of the plain functions in one run of a program."""

    def __init__(self, is_run: bool = False, is_lasting: Callable[[Any], bool] = lambda _: False) -> None:
        """In a run, a line is emitted at once if it is redirected, or its file is not one that `is_lasting`.

        The function may close that file, or read the line back.
        """
        self._is_run, self._is_lasting = is_run, is_lasting
        self.lines: list[_Line] = []
        self.is_open = True
        """False once the forward pass is over."""
        self.dropped = 0
        """How many lines trials have tried to emit."""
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

    def emit(self) -> None:
        """Emit the lines of a run, and forget them."""
        lines, self.lines = self.lines, []
        _emit((lines, ()))

    def refuse_leaks(self, kept: Sequence[Any]) -> None:
        """A function of the script's own that is called `info`, say, may store the text that it is given."""
        for item in kept if self._fields else ():
            with contextlib.suppress(CaptureError):  # what cannot be copied
                data = item.data if isinstance(item, Template) else split(item)[0].data
                if _FIELD.search(data.decode("latin-1")):
                    raise Escape("it keeps or returns a message with a value in it")

    @contextlib.contextmanager
    def held_back(
        self,
        is_trial: Callable[[], bool] = bool,
        is_for_script: Callable[[], bool] = bool,
        is_once: Callable[[], bool] = bool,
        on_file: Callable[[str], None] = lambda _: None,
    ) -> Iterator[None]:
        """Meanwhile the script's lines are collected, and those that a library emits for it. A trial's are dropped.

        A line that `is_once`, as no later call would come to it, is emitted now. `on_file` hears of each line that
        goes to a file at once.
        """

        threads = {threading.get_ident()}  # emptied at the end, as a module that is imported meanwhile may keep `emit`

        streams, filters = (sys.stdout, sys.stderr), warnings.filters

        def held(original: Callable[..., None], line: Callable[..., _Line]) -> Callable[..., None]:
            def emit(*args: Any, **kwargs: Any) -> None:
                is_redirected = (sys.stdout, sys.stderr) != streams or (
                    original is _WARN and warnings.filters is not filters
                )
                file = (kwargs.get("file") or sys.stdout) if line is _printed else streams[0]
                is_own = self._is_run and (is_redirected or not (file in streams or self._is_lasting(file)))
                is_traced = threading.get_ident() in threads
                if is_own and is_traced and file not in streams and not isinstance(file, io.StringIO):
                    on_file("it prints to a file")
                is_traced = is_traced and not is_own
                if not (is_traced and (is_script(_caller().f_code.co_filename) or is_for_script())) or is_once():
                    if original is _WARN:  # which counts frames
                        args, kwargs = _one_frame_further(*args, **kwargs)
                    original(*args, **kwargs)
                elif is_trial():
                    self.dropped += 1
                elif is_redirected:
                    raise Escape("it prints or warns while it redirects or filters that")
                elif original is _WARN and any(is_script(x.f_code.co_filename) and may_catch(x) for x in running()):
                    raise Escape("it warns inside a `try`, and a filter may make that an error")
                else:
                    self._add(*line(*args, **kwargs))

            return emit

        with contextlib.ExitStack() as stack:
            stack.callback(threads.clear)
            for owner, name, line in _EMITTERS:
                stack.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, held(original, line))
            yield

    def _add(self, emit: Callable[..., object], args: list[Any]) -> None:
        if not self.is_open:
            raise Escape("its backward pass prints or logs")
        self.lines.append((emit, args))


@contextlib.contextmanager
def silenced() -> Iterator[Messages]:
    """Meanwhile the script's lines are dropped, and counted."""
    with (messages := Messages()).held_back(is_trial=lambda: True):
        yield messages


def _caller() -> FrameType:
    """The innermost frame outside this module and `logging`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "logging"):
        frame = frame.f_back
    return frame


def _portable(item: Any) -> Any:
    """A logger's argument, as something that a call can have its own value of."""
    if isinstance(item, Tensor):
        return item.detach().clone()
    return item if isinstance(item, int | float) or is_symbolic(item) else str(item)


def _printed(*args: Any, file: Any = None, **kwargs: Any) -> _Line:
    stream = next((name for name in ("stdout", "stderr") if file is getattr(sys, name)), None)
    return lambda *texts: print(*texts, file=getattr(sys, stream) if stream else file, **kwargs), list(map(str, args))


def _logged(logger: logging.Logger, record: logging.LogRecord) -> _Line:
    make = functools.partial(logger.makeRecord, record.name, record.levelno, record.pathname, record.lineno)
    function, error, stack = record.funcName, record.exc_info, record.stack_info
    usual = vars(make("", (), None))
    extra = {name: item for name, item in vars(record).items() if name not in usual}
    given = [record.getMessage()] if isinstance(record.args, Mapping) else [record.msg, *(record.args or ())]

    def emit(extra: dict[str, Any], message: str, *args: Any) -> None:
        logger.handle(make(message, args, error, function, extra, stack))

    return emit, [map_tensors(extra, _portable), *map(_portable, given)]


def _warned(message: Any, category: Any = None, *_: Any, **__: Any) -> _Line:
    frame, kind = _caller(), type(message) if isinstance(message, Warning) else category or UserWarning
    where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    return lambda text: warnings.warn_explicit(text, kind, *where, registry), [str(message)]


def _one_frame_further(message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **kwargs: Any) -> Any:
    return (message, category, stacklevel + 1, *rest), kwargs


_WARN = warnings.warn
_EMITTERS: Any = ((builtins, "print", _printed), (logging.Logger, "handle", _logged), (warnings, "warn", _warned))


def _emit(transcript: tuple[Sequence[_Line], Sequence[tuple[Any, str | None]]]) -> None:
    lines, fields = transcript

    def text(match: re.Match[str]) -> str:
        value, spec = fields[int(match[1])]
        return repr(value) if spec is None else format(value, spec)

    def filled(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: filled(child) for key, child in item.items()}
        return _FIELD.sub(text, item) if isinstance(item, str) else item

    for emit, args in lines:
        emit(*map(filled, args))
