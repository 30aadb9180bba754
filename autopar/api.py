"""`compile` and `plan`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from autopar.compiler.call import ModelCall
from autopar.compiler.driver import Compiler
from autopar.distributed import launched
from autopar.distributed.world import MeshLike, World, join
from autopar.errors import UsageError
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments, positional_names
from autopar.garbage import collecting_seldom
from autopar.integrations.bitsandbytes import take_over_codes, with_codes_taken_over
from autopar.integrations.transformers.model import TRANSFORMERS, plan_generation
from autopar.ir.hardware import Hardware, this_machine
from autopar.ir.options import Options
from autopar.options import CompileOptions, PlanOptions
from autopar.passes.traced import Traced
from autopar.planner.bind import bind
from autopar.planner.plan import Plan
from autopar.runtime import malloc
from autopar.runtime.local_batch import as_if_joined
from autopar.runtime.module import CompiledModule, original, wrap
from autopar.runtime.offload import tier_for
from autopar.runtime.parameters.gathering import share_random_state
from autopar.runtime.parameters.weights import Weights
from autopar.runtime.progress import progress_on_terminal
from autopar.runtime.runner import Runner, device_of
from autopar.runtime.settings import Path, check_ranks_agree, parse_settings
from autopar.runtime.takeover import is_meta, take_over

Examples = tuple[Sequence[Any], Mapping[str, Any]]


def compile(
    model: nn.Module,
    mesh: MeshLike = None,
    *,
    example_args: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    hardware: Hardware | Path | None = None,
    plan: Plan | Path | None = None,
    pin: Mapping[str, Any] | None = None,
    weights: Path | None = None,
    **options: Unpack[CompileOptions],
) -> nn.Module:
    """Spread `model` over `mesh`. The result computes what `model` does on one device, given the whole batch.

    It takes over the model's parameters. Each kind of call is compiled when it is first made, or here if examples are
    given: `Compiler.compile` traces, plans, binds, lowers, emits and links it. docs/guide.md describes the options.
    """
    given: dict[str, Any] = {"mesh": mesh, "hardware": hardware, "plan": plan, "pin": pin, "weights": weights}
    given |= {"example_args": example_args, "example_kwargs": example_kwargs}
    arguments = dict(options) | {name: x for name, x in given.items() if x is not None}
    with collecting_seldom():
        return wrap(runner_for(model, arguments), TRANSFORMERS)


def runner_for(
    model: nn.Module, arguments: Mapping[str, Any], has_own_calls: bool = False, shares_buffers: bool = True
) -> Runner:
    """The runner that takes a model over, given `compile`'s `arguments` by name. DDP's class sets the two flags."""
    _check_uncompiled(model)
    options = {**launched.take_options(), **arguments}
    names = ("mesh", "hardware", "plan", "pin", "weights", "example_args", "example_kwargs")
    mesh, hardware, plan, pin, weights, example_args, example_kwargs = (options.pop(name, None) for name in names)
    world = join(mesh, _device_type(model), Options(timeout=options.get("timeout")).timeout)
    with world.all_or_none():
        take_over_codes(model)
        settings = parse_settings(model, mesh, hardware, plan, pin, options)
        examples = _examples(example_args, example_kwargs)
        if settings.options.decode:
            raise UsageError("decode= is for `plan`. A compiled model plans `generate()` when that is called.")
        files = open_weights(model, weights)
    check_ranks_agree(world, model, settings)
    world = replace(_configured(world, settings.options), has_own_calls=has_own_calls and world.size > 1)
    runner = take_over(model, Compiler(settings, world, tier_for), files, shares_buffers)
    if examples:
        runner.compile_ahead(*examples)
    malloc.plug_holes()
    return runner


def plan(
    model: nn.Module,
    mesh: MeshLike = None,
    *,
    example_args: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    hardware: Hardware | Path | None = None,
    plan: Plan | Path | None = None,
    pin: Mapping[str, Any] | None = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """The plan that `compile` would make. It needs no process group and no GPU, and the model may be on `meta`."""
    return traced_plan(model, mesh, example_args, example_kwargs, hardware, plan, pin, dict(options))[0]


def traced_plan(
    model: nn.Module,
    mesh: MeshLike,
    args: Any,
    kwargs: Any,
    hardware: Hardware | Path | None,
    plan: Plan | Path | None,
    pin: Any,
    options: dict[str, Any],
) -> tuple[Plan, Traced, State, list[Tensor]]:
    """As `plan`: the plan, its graph, the model's state, and the graph's inputs."""
    _check_model(model)
    model = with_codes_taken_over(original(model))
    settings = parse_settings(model, mesh, hardware, plan, pin, options)
    if not (examples := _examples(args, kwargs)):
        raise UsageError("a plan is for inputs of one shape: pass example_args or example_kwargs")
    device, given = device_of(model), settings.given
    machine = settings.hardware or (given.hardware if given else this_machine(device))
    if settings.options.decode:
        inputs = dict(zip(positional_names(model.forward), examples[0], strict=False)) | dict(examples[1])
        with progress_on_terminal():
            return *plan_generation(model, inputs, settings, machine), State(model), []
    arguments = Arguments.of(positional_names(model.forward), *examples)
    if settings.options.batch == "local":
        devices = settings.mesh if isinstance(settings.mesh, int) else math.prod(settings.mesh)
        arguments = as_if_joined(arguments, settings.options, devices)
    mode = replace(settings.planned_mode(device, True, machine.device), quantize=settings.options.quantize)
    mode = mode.passed(arguments.tensors) if device == mode.home else mode
    with progress_on_terminal():
        call = ModelCall(model, model.forward, arguments, mode).at_its_bounds()
        found = Compiler.for_planning(replace(settings, hardware=machine)).plan(call)
    traced = call.trace()
    if found is given:
        bind(found, traced.graph_for(found))  # a damaged plan is refused here, and not only when it runs
    return found, traced, call.state, traced.ports([*call.state.tensors, *arguments.tensors])


def _device_type(model: nn.Module) -> str:
    """Where the model is to run. One without values goes to a GPU, if there is one."""
    return "cuda" if is_meta(model) and torch.cuda.is_available() else device_of(model).type


def open_weights(model: nn.Module, weights: Path | None) -> Weights | None:
    if weights is None:
        return None
    if not (is_meta(model) and isinstance(weights, str | os.PathLike)):
        raise UsageError("weights= takes a path or a hub name, for a model built under `torch.device('meta')`")
    return Weights(os.path.expanduser(weights))


def _configured(world: World, options: Options) -> World:
    """The ranks as these options need them. If they all get one batch, they also get one random state."""
    world = replace(world, timeout=options.timeout or world.timeout, has_own_rows=options.batch == "local")
    if not world.has_own_rows:
        share_random_state(world)
    return world


def _check_uncompiled(model: nn.Module) -> None:
    _check_model(model)
    if any(isinstance(module, CompiledModule) for module in model.modules()):
        raise UsageError("the model, or a part of it, is already compiled")
    for name in (name for name, x in model.named_parameters() if nn.parameter.is_lazy(x)):
        raise UsageError(f"{name} is lazy, and has no shape yet. Call the model once before `compile`.")


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def _examples(args: Any, kwargs: Any) -> Examples | None:
    if args is None and kwargs is None:
        return None
    if not isinstance(args, tuple | list | Tensor | None) or not isinstance(kwargs, Mapping | None):
        raise UsageError("example_args must be a tuple, and example_kwargs a dict")
    return (args,) if isinstance(args, Tensor) else args or (), kwargs or {}
