"""`compile` and `plan`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autopar.analysis.entries import bind, check_parameters
from autopar.errors import PlanError, UsageError
from autopar.frontend.capture import current_mode
from autopar.frontend.structure import Arguments, positional_names
from autopar.ir.graph import TensorType
from autopar.ir.hardware import Hardware, load_hardware, this_machine
from autopar.ir.layout import parse_layout, stored_dims
from autopar.ir.mesh import Mesh, show_mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage, resolve
from autopar.ir.plan import Plan
from autopar.ir.units import show_bytes
from autopar.planning import Traced, make_plan, trace
from autopar.runtime.loading import materialize
from autopar.runtime.module import CompiledModule, original, wrap
from autopar.runtime.planner import Planner
from autopar.runtime.profile import quick_profile
from autopar.runtime.rows import as_if_joined
from autopar.runtime.runner import Runner
from autopar.runtime.weights import Weights
from autopar.runtime.world import MeshLike, World, join, wanted_mesh

Path = str | os.PathLike[str]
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

    It takes over the model's parameters. docs/guide.md describes the options.
    """
    _check_model(model)
    if any(isinstance(module, CompiledModule) for module in model.modules()):
        raise UsageError("the model, or a part of it, is already compiled")
    is_meta = _is_meta(model)
    world = join(mesh, "cuda" if is_meta and torch.cuda.is_available() else _device_of(model).type)

    def configure() -> tuple[_Settings, Hardware | None, Examples | None, Weights | None]:
        if weights is not None and not (is_meta and isinstance(weights, str | os.PathLike)):
            raise UsageError("weights= takes a path or a hub name, for a model built under `torch.device('meta')`")
        settings = _settle(model, wanted_mesh(mesh), plan, pin, options)
        machine = None if hardware is None else load_hardware(hardware)
        return settings, machine, _examples(example_args, example_kwargs), None if weights is None else Weights(weights)

    settings, machine, examples, files = world.together(configure)
    _check_ranks_agree(world, model, settings, machine is None)
    planner = Planner(
        world, settings.mesh, machine or quick_profile(world), settings.options, settings.given, settings.pins
    )
    if is_meta:
        materialize(model, world, files)
    runner = Runner(model.to(world.device), world, settings.options, planner)
    if examples:
        with torch.random.fork_rng(devices=[]):
            runner.prepare(*runner.arguments(*examples), grad=True)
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


def traced_plan(
    model: nn.Module,
    mesh: MeshLike,
    args: Any,
    kwargs: Any,
    hardware: Hardware | Path | None,
    plan: Plan | Path | None,
    pin: Any,
    options: dict[str, Any],
) -> tuple[Plan, Traced, list[Tensor]]:
    """A plan, its graph, and that graph's inputs."""
    _check_model(model)
    model = original(model)
    settings = _settle(model, wanted_mesh(mesh), plan, pin, options)
    if not (examples := _examples(args, kwargs)):
        raise UsageError("a plan is for inputs of one shape: pass example_args or example_kwargs")
    device = _device_of(model)
    machine = this_machine(device) if hardware is None else load_hardware(hardware)
    arguments = Arguments.of(positional_names(model.forward), *examples)
    if settings.options.batch == "local":
        devices = settings.mesh if isinstance(settings.mesh, int) else math.prod(settings.mesh)
        arguments = as_if_joined(arguments, settings.options.unbatched, devices)
    traced, state = trace(model, model.forward, arguments, current_mode(settings.options, device.type, grad=True))
    if settings.given:
        bind(settings.given, traced.graph)
    found = settings.given or make_plan(traced, settings.mesh, machine, settings.options, settings.pins, compares=True)
    return found, traced, traced.ports([*state.tensors, *arguments.tensors])


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def _device_of(model: nn.Module) -> torch.device:
    devices = [tensor.device for tensor in chain(model.parameters(), model.buffers())]
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))


def _examples(args: Any, kwargs: Any) -> Examples | None:
    if args is None and kwargs is None:
        return None
    if not isinstance(args, tuple | list | Tensor | None) or not isinstance(kwargs, Mapping | None):
        raise UsageError("example_args must be a tuple, and example_kwargs a dict")
    return (args,) if isinstance(args, Tensor) else args or (), kwargs or {}


@dataclass(frozen=True)
class _Settings:
    mesh: Mesh | int
    options: Options
    pins: Storage
    given: Plan | None = None


def _settle(
    model: nn.Module, mesh: Mesh | int, plan: Plan | Path | None, pin: Any, options: dict[str, Any]
) -> _Settings:
    """A given plan must be for this model and mesh. It supplies the options that are left out."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    aliases = {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    pins = {} if pin is None else resolve(pin, {name: tuple(p.shape) for p, name in first.items()}, aliases)
    if plan is None:
        return _Settings(mesh, Options.parse(options), pins)
    if not isinstance(plan, Plan | str | os.PathLike):
        raise UsageError(f"plan must be an autopar.Plan or a path, not a {type(plan).__name__}")
    given = plan if isinstance(plan, Plan) else Plan.load(plan)
    if mesh not in (given.mesh.shape, math.prod(given.mesh.shape)):
        asked = mesh if isinstance(mesh, int) else show_mesh(mesh)
        raise PlanError(f"the plan is for the mesh {show_mesh(given.mesh.shape)}, not {asked}")
    check_parameters(given, {name: TensorType.of(parameter) for name, parameter in model.named_parameters()})
    settings = Options.parse(asdict(given.options) | options)
    for name in ("precision", "inference", "accumulate"):
        if getattr(settings, name) != getattr(given.options, name):
            raise PlanError(f"the plan is for {name}={getattr(given.options, name)!r}, not {getattr(settings, name)!r}")
    if settings.memory and given.peak_memory > settings.memory:
        raise PlanError(f"the plan needs {show_bytes(given.peak_memory)}, and the cap is {show_bytes(settings.memory)}")
    for name in (
        name for name, dims in pins.items() if stored_dims(parse_layout(given.parameters[name].layout)) != dims
    ):
        raise PlanError(f"the plan lays {name} out as {given.parameters[name].layout}, against its pin")
    return _Settings(given.mesh.shape, settings, pins, given)


def _check_ranks_agree(world: World, model: nn.Module, settings: _Settings, measures: bool) -> None:
    """Broadcasting tensors that differ in shape, or following different plans, would hang."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    facts = {name: repr(TensorType.of(tensor)) + " on the meta device" * tensor.is_meta for name, tensor in tensors}
    facts |= {f"the option {name}": repr(value) for name, value in asdict(settings.options).items()}
    facts["the plan"] = settings.given.digest if settings.given else "missing"
    facts |= {
        "the pin": repr(settings.pins),
        "the hardware": "missing" if measures else "given",
        "the mesh": str(settings.mesh),
    }
    first = world.from_first(lambda: facts)

    def compare() -> None:
        for name in dict.fromkeys([*first, *facts]):
            if first.get(name) != facts.get(name):
                here, there = facts.get(name, "missing"), first.get(name, "missing")
                raise UsageError(
                    f"the ranks must compile the same thing, but {name} is {there} on rank 0 and {here} on another"
                )

    world.together(compare)
