"""`compile` and `plan`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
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
from autopar.ir.mesh import Mesh, show_mesh
from autopar.ir.options import Options
from autopar.ir.plan import Plan
from autopar.ir.units import show_bytes
from autopar.planning import make_plan, trace
from autopar.runtime.module import CompiledModule, original, wrap
from autopar.runtime.planner import Planner
from autopar.runtime.runner import Runner
from autopar.runtime.world import MeshLike, World, join, mesh_shape

Path = str | os.PathLike[str]


def compile(
    model: nn.Module,
    mesh: MeshLike = None,
    *,
    example_args: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    hardware: Hardware | Path | None = None,
    plan: Plan | Path | None = None,
    **options: Any,
) -> nn.Module:
    """Spread `model` over `mesh`. The result computes what `model` does on one device, given the whole batch.

    It takes over the model's parameters. docs/guide.md describes the options.
    """
    _check_model(model)
    if any(isinstance(module, CompiledModule) for module in model.modules()):
        raise UsageError("the model, or a part of it, is already compiled")
    world = join(mesh, _device_of(model).type if not _is_meta(model) else "cpu")

    def configure() -> tuple[Options, Hardware, Plan | None]:
        if _is_meta(model):
            raise UsageError(
                "the model has tensors on the meta device. Load its weights first; autopar.plan needs none."
            )
        given, settings = _settle(model, world.mesh, plan, options)
        _examples(example_args, example_kwargs)
        return settings, this_machine(world.device) if hardware is None else load_hardware(hardware), given

    settings, machine, given = world.together(configure)
    _check_ranks_agree(world, model, settings, given)
    runner = Runner(model.to(world.device), world, settings, Planner(world, machine, settings, given))
    if examples := _examples(example_args, example_kwargs):
        with torch.random.fork_rng(devices=[]):
            runner.prepare(*examples, grad=True)
    return wrap(runner)


def plan(
    model: nn.Module,
    mesh: MeshLike = None,
    *,
    example_args: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    hardware: Hardware | Path | None = None,
    plan: Plan | Path | None = None,
    **options: Any,
) -> Plan:
    """The plan that `compile` would make. It needs no process group and no GPU, and the model may be on `meta`."""
    _check_model(model)
    model, shape = original(model), mesh_shape(mesh)
    given, settings = _settle(model, shape, plan, options)
    if not (examples := _examples(example_args, example_kwargs)):
        raise UsageError("a plan is for inputs of one shape: pass example_args or example_kwargs")
    device = _device_of(model)
    machine = this_machine(device) if hardware is None else load_hardware(hardware)
    arguments = Arguments.of(positional_names(model.forward), *examples)
    traced, _ = trace(model, model.forward, arguments, current_mode(settings, device.type, grad=True))
    if given is None:
        return make_plan(traced, shape, machine, settings)
    bind(given, traced.graph)
    return given


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def _device_of(model: nn.Module) -> torch.device:
    devices = [tensor.device for tensor in chain(model.parameters(), model.buffers())]
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))


def _examples(args: Any, kwargs: Any) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    if args is None and kwargs is None:
        return None
    if not isinstance(args, tuple | list | Tensor | None) or not isinstance(kwargs, Mapping | None):
        raise UsageError("example_args must be a tuple, and example_kwargs a dict")
    return (args,) if isinstance(args, Tensor) else args or (), kwargs or {}


def _settle(
    model: nn.Module, mesh: Mesh, plan: Plan | Path | None, options: dict[str, Any]
) -> tuple[Plan | None, Options]:
    """A given plan must be for this model and mesh. It supplies the options that are left out."""
    if plan is None:
        return None, Options.parse(options)
    if not isinstance(plan, Plan | str | os.PathLike):
        raise UsageError(f"plan must be an autopar.Plan or a path, not a {type(plan).__name__}")
    given = plan if isinstance(plan, Plan) else Plan.load(plan)
    if given.mesh.shape != mesh:
        raise PlanError(f"the plan is for the mesh {show_mesh(given.mesh.shape)}, not {show_mesh(mesh)}")
    check_parameters(given, {name: TensorType.of(parameter) for name, parameter in model.named_parameters()})
    settings = Options.parse(asdict(given.options) | options)
    for name in ("precision", "inference"):
        if getattr(settings, name) != getattr(given.options, name):
            raise PlanError(f"the plan is for {name}={getattr(given.options, name)!r}, not {getattr(settings, name)!r}")
    if settings.memory and given.peak_memory > settings.memory:
        raise PlanError(f"the plan needs {show_bytes(given.peak_memory)}, and the cap is {show_bytes(settings.memory)}")
    return given, settings


def _check_ranks_agree(world: World, model: nn.Module, options: Options, given: Plan | None) -> None:
    """Broadcasting tensors that differ in shape, or following different plans, would hang."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    facts = {name: repr(TensorType.of(tensor)) for name, tensor in tensors}
    facts |= {f"the option {name}": repr(value) for name, value in asdict(options).items()}
    facts["the plan"] = given.digest if given else "missing"
    first = world.from_first(lambda: facts)

    def compare() -> None:
        for name in dict.fromkeys([*first, *facts]):
            if first.get(name) != facts.get(name):
                here, there = facts.get(name, "missing"), first.get(name, "missing")
                raise UsageError(
                    f"the ranks must compile the same thing, but {name} is {there} on rank 0 and {here} on another"
                )

    world.together(compare)
