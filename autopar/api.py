"""`compile` and `plan`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compiler.tracing import trace
from autopar.distributed.world import MeshLike, join
from autopar.errors import UsageError
from autopar.frontend.capture import current_mode
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec, codecs_of
from autopar.frontend.structure import Arguments, positional_names
from autopar.ir.hardware import Hardware, as_configured, this_machine
from autopar.ir.options import Options
from autopar.passes.traced import Traced
from autopar.planner.bind import bind
from autopar.planner.plan import Plan
from autopar.planner.solving import make_plan
from autopar.runtime import malloc
from autopar.runtime.jit.planner import Planner
from autopar.runtime.local_batch import as_if_joined
from autopar.runtime.module import CompiledModule, generating_model, original, runner_of, wrap
from autopar.runtime.offload.host import HostMemory
from autopar.runtime.parameters.gathering import share_random_state
from autopar.runtime.parameters.loading import materialize
from autopar.runtime.parameters.store import ParameterStore
from autopar.runtime.parameters.weights import Weights
from autopar.runtime.progress import progress_on_terminal
from autopar.runtime.runner import Runner, device_of
from autopar.runtime.settings import Path, Settings, check_ranks_agree, settle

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
    **options: Any,
) -> nn.Module:
    """Spread `model` over `mesh`. The result computes what `model` does on one device, given the whole batch.

    It takes over the model's parameters. Each kind of call is compiled when it is first made, or here if examples are
    given: `Driver.compile` traces, plans, binds, lowers, emits and links it. docs/guide.md describes the options.
    """
    _check_model(model)
    if any(isinstance(module, CompiledModule) for module in model.modules()):
        raise UsageError("the model, or a part of it, is already compiled")
    is_meta = any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))
    device_type = "cuda" if is_meta and torch.cuda.is_available() else device_of(model).type
    world = join(mesh, device_type, Options(timeout=options.get("timeout")).timeout)
    with world.all_or_none():
        if weights is not None and not (is_meta and isinstance(weights, str | os.PathLike)):
            raise UsageError("weights= takes a path or a hub name, for a model built under `torch.device('meta')`")
        settings = settle(model, mesh, hardware, plan, pin, options)
        if settings.options.decode:
            raise UsageError("decode= is for `plan`. A compiled model plans `generate()` when that is called.")
        examples = _examples(example_args, example_kwargs)
        files = None if weights is None else Weights(os.path.expanduser(weights))
    check_ranks_agree(world, model, settings)
    world = replace(
        world, timeout=settings.options.timeout or world.timeout, has_own_rows=settings.options.batch == "local"
    )
    if not world.has_own_rows:
        share_random_state(world)
    planner = Planner(world, settings)
    if settings.options.memory and world.device.type == "cpu":
        malloc.return_freed_memory(planner)
    codecs = world.together(lambda: codecs_of(model, settings.options.quantize))
    tier = world.together(lambda: planner.tier if planner.must_offload(model, codecs) else None)
    if isinstance(tier, HostMemory):
        world.together(lambda: tier.reserve(_parameter_bytes(model, codecs) // world.size))
    if is_meta:
        materialize(model, world, files, tier, codecs)
    if codecs:
        ParameterStore(world, is_trained=False).quantize(State(model), codecs)
    runner = Runner(model, world, settings, planner)
    runner.source = files.source if files else None
    runner.store.adopt(State(model), buffers=True)
    if tier:
        runner.offload_early()
    if examples:
        runner.compile_ahead(*examples)
    malloc.plug_holes()
    return wrap(runner)


def plan(
    model: nn.Module,
    mesh: MeshLike = None,
    *,
    example_args: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    hardware: Hardware | Path | None = None,
    plan: Plan | Path | None = None,
    pin: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """The plan that `compile` would make. It needs no process group and no GPU, and the model may be on `meta`."""
    return traced_plan(model, mesh, example_args, example_kwargs, hardware, plan, pin, options)[0]


def compiled_for_framework(model: nn.Module, options: Mapping[str, Any], reads_outputs: bool = True) -> nn.Module:
    """For a framework that gives each rank its own rows. The model may have been compiled already."""
    if (runner := runner_of(model)) is None:
        return compile(model, **{"batch": "local", "outputs": "all" if reads_outputs else "auto", **options})
    if runner.options.batch != "local":
        raise UsageError("each rank gets its own rows here, so the model must be compiled with batch='local'")
    if reads_outputs and options.get("outputs") != "auto":
        runner.return_everything()
    return model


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
    """A plan, its graph, the model's state, and the graph's inputs."""
    _check_model(model)
    model = original(model)
    settings = settle(model, mesh, hardware, plan, pin, options)
    if not (examples := _examples(args, kwargs)):
        raise UsageError("a plan is for inputs of one shape: pass example_args or example_kwargs")
    device = device_of(model)
    machine = as_configured(settings.hardware or this_machine(device))
    if settings.options.decode:
        inputs = dict(zip(positional_names(model.forward), examples[0], strict=False)) | dict(examples[1])
        return *_plan_decoding(model, inputs, settings, machine), State(model), []
    arguments = Arguments.of(positional_names(model.forward), *examples)
    if settings.options.batch == "local":
        devices = settings.mesh if isinstance(settings.mesh, int) else math.prod(settings.mesh)
        arguments = as_if_joined(arguments, settings.options, devices)
    mode = current_mode(settings.options, device.type, True, settings.features(machine.device))
    mode = replace(mode, quantize=settings.options.quantize)
    with progress_on_terminal():
        traced, state = trace(model, model.forward, arguments, mode)
        traced = traced.planned
        if settings.given:
            bind(settings.given, traced.graph_for(settings.given))
        found = settings.given or make_plan(
            traced, settings.mesh, machine, settings.options, settings.pins, compares=True
        )
    return found, traced, state, traced.ports([*state.tensors, *arguments.tensors])


def _plan_decoding(
    model: nn.Module, inputs: Mapping[str, Any], settings: Settings, hardware: Hardware
) -> tuple[Plan, Traced]:
    if (generating := generating_model(model)) is None:
        raise UsageError("decode= is for a model that generates with transformers")
    from autopar.integrations.transformers.decoding.planning import plan_decoding  # it imports transformers

    with progress_on_terminal():
        return plan_decoding(generating, inputs, settings, hardware)


def _parameter_bytes(model: nn.Module, codecs: Mapping[str, Codec]) -> int:
    named = model.named_parameters()
    return sum(math.prod(codecs[name].packed(tuple(x.shape))[0]) if name in codecs else x.nbytes for name, x in named)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def _examples(args: Any, kwargs: Any) -> Examples | None:
    if args is None and kwargs is None:
        return None
    if not isinstance(args, tuple | list | Tensor | None) or not isinstance(kwargs, Mapping | None):
        raise UsageError("example_args must be a tuple, and example_kwargs a dict")
    return (args,) if isinstance(args, Tensor) else args or (), kwargs or {}
