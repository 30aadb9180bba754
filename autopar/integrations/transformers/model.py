"""What a compiled module needs to stand in for one of transformers' models: `generate`, `save_pretrained` and caches.

Every model passes through here, so transformers is never imported unless the script has done that.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autopar.compiler.settings import Settings
from autopar.distributed.deputy import Errand
from autopar.errors import UsageError
from autopar.integrations.peft import configs_of
from autopar.integrations.transformers.packing import call_module
from autopar.integrations.transformers.together import generate_together
from autopar.integrations.trl import with_plain_head
from autopar.ir.hardware import Hardware
from autopar.passes.traced import Traced
from autopar.planner.plan import Plan
from autopar.runtime.losses import as_share
from autopar.runtime.module import Integration
from autopar.runtime.parameters.ledger import meet
from autopar.runtime.parameters.tensors import Spread
from autopar.runtime.runner import Runner
from autopar.runtime.whole import whole, whole_parameters


def plan_generation(
    model: nn.Module, inputs: Mapping[str, Any], settings: Settings, hardware: Hardware
) -> tuple[Plan, Traced]:
    """For `plan(decode=)`: the plan of one token, and its graph."""
    if (generating := _generating_model(model)) is None:
        raise UsageError("decode= is for a model that generates with transformers")
    from autopar.integrations.transformers.decoding.planning import plan_decoding  # it imports transformers

    return plan_decoding(generating, inputs, settings, hardware)


def _call(runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    if any(isinstance(x, cache) for x in (*args, *kwargs.values())):
        return _call_with_cache(runner, args, kwargs)
    with with_plain_head(kwargs):
        outputs = call_module(runner, runner.model, args, kwargs)
    return as_share(runner, runner.model, args, kwargs, outputs) if runner.returns_shares else outputs


def _call_with_cache(runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """In plain PyTorch, on this rank's own arguments. Each weight is gathered when an operator reads it."""
    runner.warn_once(
        "a call that is given a cache runs uncompiled. `generate()` has a cache of its own, and is faster."
    )
    args, kwargs = runner.on_device((args, dict(kwargs)))
    with torch.set_grad_enabled(torch.is_grad_enabled() and not runner.options.inference):
        return runner.model.forward(*args, **kwargs)


def _methods(runner: Runner, forward: Callable[..., Any]) -> dict[str, Any]:
    methods: dict[str, Any] = {}
    if callable(generate := getattr(runner.model, "generate", None)):
        planned = functools.wraps(generate)(functools.partial(_generation(runner), generate))
        methods["generate"] = _Generate(planned, forward)
    if callable(getattr(runner.model, "save_pretrained", None)):
        methods["save_pretrained"] = _save_pretrained
    return methods


TRANSFORMERS = Integration(_call, _methods)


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


def _generating_model(model: nn.Module) -> Any:
    """The first module that generates with transformers, if any."""
    mixin = getattr(sys.modules.get("transformers"), "GenerationMixin", ())
    return next((module for module in model.modules() if isinstance(module, mixin)), None)


def _generation(runner: Runner) -> Callable[..., Any]:
    if (model := _generating_model(runner.model)) is None:
        return functools.partial(_generate_plainly, runner)
    from autopar.integrations.transformers.decoding.generation import Generation  # it imports transformers

    return Generation(runner, model)


def _generate_plainly(runner: Runner, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A `generate` of the model's own, which is not transformers'."""
    if runner.is_alone("generating"):
        return runner.by_itself(generate, *args, **kwargs)
    return generate_together(runner, generate, *args, **kwargs)


def _save_pretrained(self: Any, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
    """If every rank calls it, the first writes the files. A rank that calls it alone writes them itself."""
    runner: Runner = self._autopar_runner
    model: Any = runner.model
    is_whole = runner.is_bypassed or (state_dict and not any(isinstance(x, Spread) for x in state_dict.values()))
    if is_whole or meet(runner.world, "saving the model", Errand.STEP, 0) is None:
        return model.save_pretrained(*args, **kwargs | ({"state_dict": state_dict} if state_dict else {}))
    if state_dict:
        kwargs["state_dict"] = whole(state_dict, runner.world, runner.world.is_first)
    if configs_of(model):  # of a PEFT model, only the adapters are read
        return runner.world.from_first(lambda: model.save_pretrained(*args, **kwargs))
    with whole_parameters(runner, runner.world.is_first):
        return runner.world.from_first(lambda: model.save_pretrained(*args, **kwargs))
