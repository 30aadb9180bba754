"""The model's functions that are running at some point of a trace, and how to put others in their place."""

import contextlib
import dis
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from autopar.frontend.origin import is_script, is_users
from autopar.frontend.watch import assign


@dataclass(frozen=True)
class Function:
    name: str
    code: CodeType | None = None
    bindings: tuple[tuple[Any, str], ...] = field(default=(), compare=False)
    """The namespaces and classes through which it is called, each with its name there."""

    @property
    def is_forward(self) -> bool:
        return self is MODEL or self.name.endswith(".forward")

    @property
    def is_scripts(self) -> bool:
        """Whether it may be the script's own code."""
        return self is MODEL or (self.code is not None and is_script(self.code.co_filename))


MODEL = Function("the model's forward")


class FrameKey(NamedTuple):
    """One call of a function. Unlike its frame, it keeps neither the callers nor their variables alive."""

    code: CodeType
    serial: int


class FrameKeys(dict[FrameType, FrameKey]):
    """Gives each frame its key, during one trace. Nothing else may keep a frame.

    It holds the frames, as a later one could take a freed one's `id`, and lets them go at the end of a `with`.
    Otherwise the call's outputs would live until the next collection.
    """

    def __missing__(self, frame: FrameType) -> FrameKey:
        return self.setdefault(frame, FrameKey(frame.f_code, len(self)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.clear()


def running(frame: FrameType | None = None) -> list[FrameType]:
    """The frames of the model's code and of torch's layers, innermost first."""
    found, frame = [], frame or sys._getframe()
    while frame and frame.f_code.co_name != "_run_model":
        is_layer = frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module)
        if is_users(frame.f_code.co_filename) or is_layer:
            found.append(frame)
        frame = frame.f_back
    return found if frame else []


def running_at(error: BaseException) -> list[FrameType]:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return running(trace.tb_frame) if trace else []


def may_catch(frame: FrameType) -> bool:
    """Whether it may be inside a `try` that has an `except`."""
    code = dis.Bytecode(frame.f_code)
    names = [each.opname for each in code]
    has_except = "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return has_except and any(x.start <= frame.f_lasti < x.end for x in code.exception_entries)  # type: ignore[attr-defined]


def is_in_a_while(frame: FrameType) -> bool:
    """And in no `for` loop."""
    steps, place = list(dis.get_instructions(frame.f_code)), frame.f_lasti
    is_in_a_for = any(x.opname == "FOR_ITER" and x.offset < place < x.argval for x in steps)
    return not is_in_a_for and any("JUMP_BACKWARD" in x.opname and x.argval <= place <= x.offset for x in steps)


def callers(frames: list[FrameType], model: nn.Module) -> Iterator[tuple[Function, FrameType | None]]:
    """Those of the frames' functions that can be replaced, and last the `MODEL`."""
    for index, frame in enumerate(frames):
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if owner is model and code.co_name == "forward":
            break
        places = [*type(owner).__mro__, *(each.f_globals for each in frames[index:])]
        places += [vars(owner)] if isinstance(owner, nn.Module) else []
        found = {id(place): place for place in places if _leads_to(_table(place).get(code.co_name), code)}
        if found:
            yield Function(code.co_qualname, code, tuple((place, code.co_name) for place in found.values())), frame
    yield MODEL, None


@contextlib.contextmanager
def replaced(functions: Iterable[Function], call: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, each of them is `call(function, original, args, kwargs)`."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            for place, name in function.bindings:
                if (original := _table(place).get(name)) is not None:
                    assign(place, name, Replacement(function, original, call))
                    stack.callback(assign, place, name, original)
        yield


class Replacement:
    def __init__(self, function: Function, original: Any, call: Callable[..., Any]) -> None:
        self._function, self._original, self._call = function, original, call
        self.__wrapped__ = getattr(original, "__func__", original) if isinstance(original, staticmethod) else original

    def __get__(self, instance: object, _owner: type) -> Any:
        return (
            self if instance is None or isinstance(self._original, staticmethod) else types.MethodType(self, instance)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._function, self.__wrapped__, args, kwargs)


def _table(place: Any) -> Any:
    return vars(place) if isinstance(place, type) else place


def _leads_to(item: Any, code: CodeType, depth: int = 6) -> bool:
    """Whether it is the function with this code, perhaps decorated."""
    if isinstance(item, staticmethod | Replacement):
        return _leads_to(item.__wrapped__, code, depth)
    if not isinstance(item, types.FunctionType) or not depth:
        return False
    inner = [getattr(item, "__wrapped__", None)]
    with contextlib.suppress(ValueError):  # an empty cell
        inner += [cell.cell_contents for cell in item.__closure__ or ()]
    return item.__code__ is code or any(_leads_to(each, code, depth - 1) for each in inner)
