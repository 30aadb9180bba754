"""The module that `compile` returns: the model itself, but for `forward` and methods like it."""

import abc
import copy
import functools
import inspect
import operator
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx, nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.callers import running
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_script, is_users
from autopar.planner.plan import Plan
from autopar.runtime.joining import join_hook
from autopar.runtime.methods import Methods, calls_itself, with_original
from autopar.runtime.runner import Runner
from autopar.runtime.uncompiled import in_precision


class _Forward:
    """Goes before the shared attribute table, so that a wrapper which is assigned to it never reaches the original."""

    def __init__(self, model: nn.Module, run: Callable[..., Any]) -> None:
        self.run, self._unbound = run, type(model).forward
        self._function = model.forward.__func__ if inspect.ismethod(model.forward) else None
        self.method = self._function and _as_method(self._function)
        self.wrapper: Callable[..., Any] | None = None
        """What has been assigned in its place."""
        self.recursing: nn.Module | None = None
        """The compiled model, if it may call itself and the script has wrapped `forward`. No trace would see that."""

    def __get__(self, instance: object, _owner: type) -> Callable[..., Any]:
        if instance is None:
            return self._unbound  # libraries read the class's signature
        if self.wrapper is not None:
            return self.wrapper
        return types.MethodType(self.method, instance) if self.method else self.run

    def __set__(self, instance: nn.Module, wrapper: Callable[..., Any]) -> None:
        if self._is_own(instance, wrapper):
            self.wrapper = self.recursing = None
            return
        code = getattr(getattr(wrapper, "func", wrapper), "__code__", None)
        is_scripts = code is None or is_script(code.co_filename)
        self.wrapper, self.recursing = wrapper, instance if is_scripts and calls_itself(original(instance)) else None

    def __delete__(self, instance: nn.Module) -> None:
        if vars(instance).pop("forward", None) is None and self.wrapper is None:
            raise AttributeError("forward")
        self.wrapper = self.recursing = None

    def _is_own(self, instance: nn.Module, function: Callable[..., Any]) -> bool:
        """Accelerate takes its wrapper off by binding the innermost function again. A script means to shed more."""
        if self.method and inspect.ismethod(function) and function.__self__ is instance:
            is_innermost = function.__func__ is inspect.unwrap(self.method)
            is_whole = function.__func__ is self._function
            return function.__func__ is self.method or is_whole or (is_innermost and not _is_called_by_script())
        return function is self.run


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """A model's `forward` as one that runs the program of whichever copy of the model it is bound to."""

    @functools.wraps(function)
    @torch.compiler.disable
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, CompiledModule):
            return _forward_of(module).run(*args, **kwargs)
        return function(module, *args, **kwargs)

    method.__wrapped__ = getattr(function, "__wrapped__", function)  # a script may skip a decorator that way
    return method


def _is_called_by_script() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return is_script(next(filter(is_users, files), None))


def _forward_of(compiled: "CompiledModule") -> _Forward:
    return cast(_Forward, vars(type(compiled))["forward"])


class Integration(NamedTuple):
    """What another library's models need of the compiled module."""

    call: Callable[[Runner, Sequence[Any], Mapping[str, Any]], Any]
    """Runs one call of `forward`."""
    methods: Callable[[Runner, Callable[..., Any]], Mapping[str, Any]]
    """Gives the methods to override, from the runner and the function of the compiled `forward`."""


class _StandIn(abc.ABCMeta):
    """The type of a compiled model's class. That class is for one instance, and passes on what is done to itself.

    So `type(model)(config)`, and a slice of a `Sequential`, are plain models that do not run the first one's program.
    A class that is derived from it is derived from the original's.
    """

    def __new__(mcs, name: str, bases: tuple[type, ...], names: dict[str, Any], /, **kwargs: Any) -> Any:
        if "_autopar_runner" in names:
            return super().__new__(mcs, name, bases, names, **kwargs)
        return types.new_class(name, tuple(map(_plain_class, bases)), kwargs, lambda table: table.update(names))

    @property
    def __bases__(cls) -> tuple[type, ...]:  # type: ignore[override]
        """`parametrize` takes the first for the class to go back to."""
        return tuple(_plain_class(cls).__bases__)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _plain_class(cls)(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        if name.startswith(("__", "_abc_")):
            super().__setattr__(name, value)
        else:
            setattr(_plain_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        if name in vars(cls):
            super().__delattr__(name)
        else:
            delattr(_plain_class(cls), name)


def _plain_class(kind: type) -> Any:
    return vars(type)["__bases__"].__get__(kind)[-1] if isinstance(kind, _StandIn) else kind


class CompiledModule(Joinable):
    """Mixed into a subclass of the model's class. The instance shares the model's attribute table, so names, hooks,
    modes and methods are the model's own, and the two cannot drift apart."""

    _autopar_runner: Runner
    _autopar_integration: Integration

    @property
    def plan(self) -> Plan | None:
        """That of the latest call. None until there is one, unless a plan or examples were given."""
        runner = self._autopar_runner
        return cast(Plan, runner.program.plan) if runner.program else runner.settings.given

    @property
    def graphs(self) -> list[fx.GraphModule]:
        """The forward and backward modules of the latest call, then each distinct piece of code that they call."""
        return program.graphs if (program := self._autopar_runner.program) else []

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Gradients are those of the rows that are left, unless `divide_by_initial_world_size` is set, as for DDP."""
        return join_hook(self, self._autopar_runner, kwargs.get("divide_by_initial_world_size", False))

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return self._autopar_runner.world.process_group

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        runner = self._autopar_runner
        if (begun := memo.get(id(runner.model))) is not None and not vars(begun):
            return cast(nn.Module, begun)  # the original is being copied, and has led here
        memo[id(self)] = result = object.__new__(type(self))  # the model may hold a method that is bound to this
        object.__setattr__(result, "__dict__", vars(model := copy.deepcopy(runner.model, memo)))
        object.__setattr__(result, "__class__", _class_for(runner.for_a_copy(model), self._autopar_integration))
        memo[id(_forward_of(self).run)] = _forward_of(result).run
        return with_copied_wrapper(cast(nn.Module, result), self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the plain model with whole tensors, and opens without autopar."""
        model = self._autopar_runner.model
        state = [_Assignment(model, name, wrapper) for name, wrapper in _replacement(self).items()]
        return operator.getitem, ((model,), 0), state or None, None, None, operator.is_  # which does nothing more

    def __copy__(self) -> nn.Module:
        vars(result := copy.copy(self._autopar_runner.model)).update(_replacement(self))
        return result


class _Assignment:
    """Sets an attribute as it is unpickled. A model's `__setstate__` may need its whole state."""

    def __init__(self, model: nn.Module, name: str, value: object) -> None:
        self._arguments = model, name, value

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, self._arguments


def _replacement(compiled: CompiledModule) -> dict[str, Callable[..., Any]]:
    """What a plain model would have in its attribute table, and a copy gets too."""
    wrapper = getattr(_forward_of(compiled), "wrapper", None)  # DDP's class has an ordinary method
    return {} if wrapper is None else {"forward": wrapper}


def with_copied_wrapper(result: nn.Module, compiled: CompiledModule, memo: dict[int, Any]) -> nn.Module:
    """A deep copy of a compiled model, with a copy of what has been assigned to that one's `forward`."""
    memo[id(compiled)] = result
    for name, wrapper in _replacement(compiled).items():
        setattr(result, name, copy.deepcopy(wrapper, memo))
    return result


def wrap(runner: Runner, integration: Integration) -> nn.Module:
    """The compiled module for a runner's model."""
    compiled: nn.Module = object.__new__(_class_for(runner, integration))
    object.__setattr__(compiled, "__dict__", vars(runner.model))
    return compiled


def _class_for(runner: Runner, integration: Integration) -> type:
    model, methods = runner.model, Methods(runner)

    @functools.wraps(model.forward)
    @torch.compiler.disable
    def forward(*args: Any, **kwargs: Any) -> Any:
        if _torch.is_under_dispatch_mode() and running():
            raise Escape("it calls a compiled model")
        if descriptor.recursing is not None:
            return _recurse(runner, descriptor.recursing, args, kwargs)
        methods.before_forward()
        return integration.call(runner, *with_original(model, args, kwargs))

    descriptor = _Forward(model, forward)

    def set_attribute(compiled: nn.Module, name: str, value: Any) -> None:
        if name != "__class__":
            type(model).__setattr__(compiled, name, value)
            return
        model.__class__ = _plain_class(value)
        object.__setattr__(compiled, name, _class_for(runner, integration))
        if descriptor.wrapper is not None:
            compiled.forward = descriptor.wrapper

    attributes: dict[str, Any] = {
        "_autopar_runner": runner,
        "_autopar_integration": integration,
        "forward": descriptor,
        "__module__": type(model).__module__,
        "__setattr__": set_attribute,
        **methods.replacements(),
        **integration.methods(runner, descriptor.method or forward),
    }
    if type(model).__eq__ is object.__eq__:  # the model's own code has the original as `self`, and may look that up
        attributes["__eq__"] = lambda compiled, other: other is compiled or other is model or NotImplemented
        attributes["__hash__"] = lambda _: hash(model)
        # A trainer that holds the original puts the wrapper in its place if the two differ.
        attributes["__ne__"] = lambda compiled, other: other is not compiled
    return types.new_class(
        type(model).__name__,
        (CompiledModule, type(model)),
        {"metaclass": _stand_in_for(type(type(model)))},
        exec_body=lambda names: names.update(attributes, __init__=type(model).__init__),
    )


def _recurse(runner: Runner, compiled: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the model's `forward` in plain PyTorch, so that its calls of itself go through the script's wrapper."""
    cause = "the model may call itself, and the script has wrapped `forward` since `compile`. Wrap it before"
    if obstacle := runner.obstacle():
        raise CaptureError(f"the call cannot be compiled: {cause}.\nNor can it run uncompiled: {obstacle}.")
    runner.warn_once(f"this call runs uncompiled, whole on every rank: {cause}")
    with in_precision(runner.options, runner.world.device):
        return type(runner.model).forward(compiled, *args, **kwargs)


def _stand_in_for(metaclass: type) -> type:
    return _StandIn if issubclass(_StandIn, metaclass) else type("_StandIn", (_StandIn, metaclass), {})


def runner_of(model: object) -> Runner | None:
    return model._autopar_runner if isinstance(model, CompiledModule) else None


def original(model: nn.Module) -> nn.Module:
    return model._autopar_runner.model if isinstance(model, CompiledModule) else model
