"""The module that `compile` returns: the model itself, but for `forward`."""

import copy
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import fx, nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from autopar.errors import UsageError
from autopar.planner.plan import Plan
from autopar.runtime.joining import join_hook
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.runner import Runner
from autopar.runtime.whole import whole, whole_parameters


class _Forward:
    """Goes before the shared attribute table, so that a wrapper which is assigned to it never reaches the original."""

    def __init__(self, unbound: Callable[..., Any], bound: Callable[..., Any]) -> None:
        self._unbound, self._bound = unbound, bound

    def __get__(self, instance: object, _owner: type) -> Callable[..., Any]:
        return self._unbound if instance is None else self._bound  # libraries read the class's signature

    def __set__(self, _instance: object, wrapper: Callable[..., Any]) -> None:
        self._bound = wrapper


class _Generate:
    """The planned `generate` calls the original's `forward`. If the script wraps this one's, the plain one runs."""

    def __init__(self, planned: Callable[..., Any], forward: Callable[..., Any]) -> None:
        self._planned, self._forward = planned, forward

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None or self._is_unwrapped(instance.forward):
            return self._planned
        return getattr(super(owner, instance), "generate", self._planned)  # type: ignore[arg-type]

    def _is_unwrapped(self, function: Any) -> bool:
        """Accelerate's wrappers, for mixed precision, do not count."""
        while (function := getattr(function, "__func__", function)) is not self._forward:
            module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
            if module.partition(".")[0] not in ("accelerate", "torch", "autopar"):
                return False
            function = getattr(function, "__wrapped__", None)
        return True


class CompiledModule(Joinable):
    """Mixed into a subclass of the model's class. The instance shares the model's attribute table, so names, hooks,
    modes and methods are the model's own, and the two cannot drift apart."""

    _autopar_runner: Runner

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
        twin = Runner(copy.deepcopy(runner.model, memo), runner.compiler.for_a_copy())
        return wrap(twin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError("a compiled model cannot be pickled. Save its state_dict with torch.distributed.checkpoint.")


def wrap(runner: Runner) -> nn.Module:
    model = runner.model

    @functools.wraps(model.forward)
    @torch.compiler.disable
    def forward(*args: Any, **kwargs: Any) -> Any:
        cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
        if any(isinstance(x, cache) for x in (*args, *kwargs.values())):
            return runner.uncompiled("a call that is given a cache", args, kwargs)
        return runner(*args, **kwargs)

    attributes: dict[str, Any] = {
        "_autopar_runner": runner,
        "forward": _Forward(type(model).forward, forward),
        "__module__": type(model).__module__,
    }
    if callable(generate := getattr(model, "generate", None)):
        planned = functools.wraps(generate)(functools.partial(_generation(runner), generate))
        attributes["generate"] = _Generate(planned, forward)
    if callable(getattr(model, "save_pretrained", None)):
        attributes["save_pretrained"] = _save_pretrained
    kind = types.new_class(
        type(model).__name__,
        (CompiledModule, type(model)),
        exec_body=lambda names: names.update(attributes, __init__=type(model).__init__),
    )
    compiled: nn.Module = object.__new__(kind)
    object.__setattr__(compiled, "__dict__", vars(model))
    return compiled


def generating_model(model: nn.Module) -> Any:
    """The first module that generates with transformers, if any."""
    mixin = getattr(sys.modules.get("transformers"), "GenerationMixin", ())
    return next((module for module in model.modules() if isinstance(module, mixin)), None)


def _generation(runner: Runner) -> Callable[..., Any]:
    if (model := generating_model(runner.model)) is None:
        return runner.gathered
    from autopar.integrations.transformers.decoding.generation import Generation  # it imports transformers

    return Generation(runner, model)


def _save_pretrained(self: Any, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
    """Every rank calls it, and the first writes the files. A rank may call it alone with a whole `state_dict`."""
    runner: Runner = self._autopar_runner
    model: Any = runner.model
    if runner.is_bypassed or (state_dict and not any(isinstance(x, Spread) for x in state_dict.values())):
        return model.save_pretrained(*args, **kwargs | ({"state_dict": state_dict} if state_dict else {}))
    kwargs |= {"state_dict": whole(state_dict, runner.world, runner.world.is_first)} if state_dict else {}
    with whole_parameters(runner, runner.world.is_first):
        return runner.world.from_first(lambda: model.save_pretrained(*args, **kwargs))


def runner_of(model: object) -> Runner | None:
    return model._autopar_runner if isinstance(model, CompiledModule) else None


def original(model: nn.Module) -> nn.Module:
    return model._autopar_runner.model if isinstance(model, CompiledModule) else model
