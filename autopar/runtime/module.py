"""The module that `compile` returns: the model itself, but for `forward`."""

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

from torch import fx, nn

from autopar.errors import UsageError
from autopar.planning.plan import Plan
from autopar.runtime.runner import Runner


class _Forward:
    """Goes before the shared attribute table, so that a wrapper which is assigned to it never reaches the original."""

    def __init__(self, unbound: Callable[..., Any], bound: Callable[..., Any]) -> None:
        self._unbound, self._bound = unbound, bound

    def __get__(self, instance: object, _owner: type) -> Callable[..., Any]:
        return self._unbound if instance is None else self._bound  # libraries read the class's signature

    def __set__(self, _instance: object, wrapper: Callable[..., Any]) -> None:
        self._bound = wrapper


class CompiledModule:
    """Mixed into a subclass of the model's class. The instance shares the model's attribute table, so names, hooks,
    modes and methods are the model's own, and the two cannot drift apart."""

    _autopar_runner: Runner

    @property
    def plan(self) -> Plan | None:
        """That of the latest call. None until there is one, unless a plan or examples were given."""
        runner = self._autopar_runner
        return cast(Plan, runner.program.plan) if runner.program else runner.planner.given

    @property
    def graphs(self) -> list[fx.GraphModule]:
        """The forward and backward modules of the latest call, then each distinct piece of code that they call."""
        return program.graphs if (program := self._autopar_runner.program) else []

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        runner = self._autopar_runner
        return wrap(Runner(copy.deepcopy(runner.model, memo), runner.world, runner.settings, copy.copy(runner.planner)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError("a compiled model cannot be pickled. Save its state_dict with torch.distributed.checkpoint.")


def wrap(runner: Runner) -> nn.Module:
    model = runner.model

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return runner(*args, **kwargs)

    attributes: dict[str, Any] = {
        "_autopar_runner": runner,
        "forward": _Forward(type(model).forward, forward),
        "__module__": type(model).__module__,
    }
    if callable(generate := getattr(model, "generate", None)):
        attributes["generate"] = staticmethod(functools.wraps(generate)(functools.partial(runner.gathered, generate)))
    compiled: nn.Module = object.__new__(type(type(model).__name__, (CompiledModule, type(model)), attributes))
    object.__setattr__(compiled, "__dict__", vars(model))
    return compiled


def runner_of(model: object) -> Runner | None:
    return model._autopar_runner if isinstance(model, CompiledModule) else None


def original(model: nn.Module) -> nn.Module:
    return model._autopar_runner.model if isinstance(model, CompiledModule) else model
