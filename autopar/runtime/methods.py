"""A model's methods that use its parameters and bypass `forward`, as `encode` does. They are compiled too."""

import contextlib
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.bytecode import instructions_of
from autopar.runtime.runner import Runner

log = logging.getLogger("autopar")

_ONE_LEVEL_UP = frozenset(("forward", "__call__", "generate", "backward"))
"""A method that uses one of these of the model, or any `backward`, is a loop around calls, and no call itself."""
_STEPS = "a loop over steps"
"""Stands among a method's attributes if it has a `while` or a `range`."""
_ITSELF = "a call of the model"
"""And this if it has `self(...)` or `self.forward(...)`."""


class Methods:
    """Those of one compiled model."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.has_called_forward = runner, False
        self._has_trained_forward = False
        self._methods = {name: _Method(self, name, _STEPS in used) for name, used in _bypassing_forward(runner.model)}

    def replacements(self) -> dict[str, Callable[..., Any]]:
        """By name, what takes the place of each in the compiled model's class."""
        return {name: method.replacement() for name, method in self._methods.items()}

    def before_forward(self) -> None:
        """A method's plan may know only some of the parameters. So once `forward` trains, that lays them out anew."""
        self.has_called_forward = True
        if torch.is_grad_enabled() and not self._has_trained_forward:
            self._has_trained_forward = True
            if any(method.has_compiled for method in self._methods.values()):
                self.runner.start_again()


def with_original(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments, with the model in the place of its compiled module. Its code may compare them with `self`."""

    def original(x: Any) -> Any:
        return model if isinstance(x, nn.Module) and vars(x) is vars(model) else x

    return tuple(map(original, args)), {name: original(x) for name, x in kwargs.items()}


def calls_itself(model: nn.Module) -> bool:
    """Whether the model's `forward` may, as a recursive one does."""
    return _ITSELF in _attributes_used("forward", _functions_of(model))


def _functions_of(model: nn.Module) -> dict[str, list[FunctionType]]:
    """By name, those of its class and then of its bases."""
    functions: dict[str, list[FunctionType]] = {}
    for kind in type(model).__mro__:
        for name, item in vars(kind).items() if kind is not nn.Module else ():
            if isinstance(item, FunctionType):
                functions.setdefault(name, []).append(item)
    return functions


def _bypassing_forward(model: nn.Module) -> Iterator[tuple[str, set[str]]]:
    """The public methods that return something, use parameters and do not call the model, with their attributes."""
    owners = {name.partition(".")[0] for name, _ in nn.Module.named_parameters(model, remove_duplicate=False)}
    functions = _functions_of(model)
    for name, (function, *_) in functions.items():
        is_public = not name.startswith("_") and inspect.getattr_static(type(model), name) is function
        if is_public and name not in _ONE_LEVEL_UP and "generat" not in name and _returns_something(function):
            used = _attributes_used(name, functions)
            if used & owners and not used & _ONE_LEVEL_UP:
                yield name, used


class _Method:
    """One such method. To the runner it is a module, with the method as its `forward`."""

    def __init__(self, methods: Methods, name: str, has_steps: bool) -> None:
        self._methods, self._runner, self._name, self._has_steps = methods, methods.runner, name, has_steps
        self._function = getattr(type(self._runner.model), name)
        self.has_compiled = self._is_refused = self._has_warned = False

    @property
    def forward(self) -> Any:
        """The class's. A wrapper that the script has put on the instance is what has called this."""
        model = self._runner.model
        found = getattr(model, self._name)  # a trace sees this read
        return getattr(type(model), self._name).__get__(model) if self._name in vars(model) else found

    def replacement(self) -> Callable[..., Any]:
        @functools.wraps(self._function)
        @torch.compiler.disable
        def method(compiled: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _has_tensors((args, kwargs)) and self._is_worth_a_plan():
                try:
                    result = self._runner.call(self, *with_original(self._runner.model, args, kwargs))  # type: ignore[arg-type]
                except CaptureError as error:
                    self._refuse(str(error))
                else:
                    self.has_compiled = True
                    return compiled if result is self._runner.model else result
            return getattr(type(self._runner.model), self._name)(compiled, *args, **kwargs)

        return method

    def _is_worth_a_plan(self) -> bool:
        """Evaluation needs none beside a `forward` that has one, and a sampler's steps would make a huge graph."""
        runner = self._runner
        if self._is_refused or runner.is_bypassed or _torch.is_under_dispatch_mode():
            return False
        is_evaluating = not torch.is_grad_enabled() or _turns_gradients_off(self._function)
        if is_evaluating and not self.has_compiled and (self._methods.has_called_forward or self._has_steps):
            self._warn("it loops over steps without gradients")
            return False
        if runner.world.has_own_rows and runner.world.size > 1:
            self._refuse("under batch='local' each rank runs it on its own rows")
        return not self._is_refused

    def _refuse(self, cause: str) -> None:
        self._is_refused = True
        self._warn(cause)

    def _warn(self, cause: str) -> None:
        """Once, and only if the script may be left without a plan, or trains outside its cap."""
        runner = self._runner
        matters = not self._methods.has_called_forward or (self._is_refused and runner.options.memory)
        if matters and runner.world.is_first and not self._has_warned:
            self._has_warned = True
            log.warning("autopar: `%s` runs uncompiled, and outside any plan and cap: %s", self._name, cause)


def _has_tensors(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(map(_has_tensors, item.values()))
    return any(map(_has_tensors, item)) if isinstance(item, list | tuple) else isinstance(item, Tensor)


def _attributes_used(name: str, functions: Mapping[str, list[FunctionType]]) -> set[str]:
    """The attributes of `self` that a method uses, by itself or through other methods."""
    found, pending = set[str](), {name}
    while pending:
        used = set[str]().union(*map(_own_attributes, functions.get(pending.pop(), ())))
        pending |= used - found
        found |= used
    return found


@functools.cache
def _own_attributes(function: FunctionType) -> frozenset[str]:
    """Those that this function names, or one that it decorates. `self(...)` counts as "__call__"."""
    found: set[str] = set()
    for each in _with_decorated(function):
        if each.__code__.co_argcount:
            found.update(_named_in(each.__code__, each.__code__.co_varnames[0]))
    return frozenset(found)


def _named_in(code: CodeType, own: str) -> Iterator[str]:
    steps = instructions_of(code)
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval == own:
            if after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield from (after.argval, _ITSELF) if after.argval == "forward" else (after.argval,)
            elif before.opname == "PUSH_NULL":
                yield from ("__call__", _ITSELF)
    names = {step.opname for step in steps}
    if "range" in code.co_names or ("FOR_ITER" not in names and any("BACKWARD" in name for name in names)):
        yield _STEPS
    if "super" in code.co_names or "backward" in code.co_names:
        yield from _ONE_LEVEL_UP.intersection(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _named_in(inner, own)


def _with_decorated(function: FunctionType) -> list[FunctionType]:
    """The function and those in its closure, since not every decorator sets `__wrapped__`."""
    found = [function]
    for each in found:
        for cell in each.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                if isinstance(cell.cell_contents, FunctionType) and cell.cell_contents not in found:
                    found.append(cell.cell_contents)
    return found


def _turns_gradients_off(function: FunctionType) -> bool:
    """By one of torch's decorators, or in its own body."""
    names = inspect.unwrap(function).__code__.co_names
    is_decorated = any(each.__code__.co_name == "decorate_context" for each in _with_decorated(function))
    return is_decorated or "no_grad" in names or "inference_mode" in names


def _returns_something(function: FunctionType) -> bool:
    """Whether it may return more than None, as one that only sets weights does not."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    pairs = itertools.pairwise(instructions_of(code))
    return any(
        last.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, last in pairs
    )
