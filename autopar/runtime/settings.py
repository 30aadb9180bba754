"""Checking the arguments of `compile` and `plan`, against the model and between the ranks."""

import math
import os
from dataclasses import asdict
from itertools import chain
from typing import Any

from torch import nn

from autopar.compiler.settings import Settings
from autopar.distributed.world import MeshLike, World, wanted_mesh
from autopar.errors import PlanError, UsageError
from autopar.frontend.quantization import codecs_of
from autopar.ir.graph import TensorType
from autopar.ir.hardware import Hardware, load_hardware
from autopar.ir.layout import parse_layout, stored_dims
from autopar.ir.mesh import show_mesh
from autopar.ir.options import SWITCHES, Options
from autopar.ir.pins import Storage, resolve
from autopar.ir.units import show_bytes
from autopar.planner.bind import check_parameters
from autopar.planner.plan import Plan
from autopar.runtime.parameters.aliases import with_aliases_whole
from autopar.runtime.parameters.probe import with_optimizer_measured

Path = str | os.PathLike[str]


def parse_settings(
    model: nn.Module,
    mesh: MeshLike,
    hardware: Hardware | Path | None,
    plan: Plan | Path | None,
    pin: Any,
    options: dict[str, Any],
) -> Settings:
    """The arguments as `Settings`. A given plan must be for this model and mesh, and supplies the missing options."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = nn.Module.named_parameters(model, remove_duplicate=False)  # an override may hide some, or lack the option
    aliases = {name: first[parameter] for name, parameter in every if parameter in first}
    pins = {} if pin is None else resolve(pin, {name: tuple(p.shape) for p, name in first.items()}, aliases)
    wanted, machine = wanted_mesh(mesh), None if hardware is None else load_hardware(hardware)
    pins = with_aliases_whole(pins, model, wanted)
    options = with_optimizer_measured(options, model, wanted if isinstance(wanted, int) else math.prod(wanted))
    switches = {name: options.get(name, False) for name in SWITCHES}
    options = {name: x for name, x in options.items() if name not in switches}
    for name in (name for name, x in switches.items() if not isinstance(x, bool)):
        raise UsageError(f"{name} must be True or False, not {switches[name]!r}")
    if plan is None:
        return Settings(wanted, Options.parse(options), pins, machine, **switches)
    if not isinstance(plan, Plan | str | os.PathLike):
        raise UsageError(f"plan must be an autopar.Plan or a path, not a {type(plan).__name__}")
    given = plan if isinstance(plan, Plan) else Plan.load(plan)
    if wanted not in (given.mesh.shape, math.prod(given.mesh.shape)):
        asked = wanted if isinstance(wanted, int) else show_mesh(wanted)
        raise PlanError(f"the plan is for the mesh {show_mesh(given.mesh.shape)}, not {asked}")
    merged = Options.parse(asdict(given.options) | options)
    types = {name: TensorType.of(parameter) for name, parameter in model.named_parameters()}
    packed = {name: TensorType(*x.packed(types[name].shape)) for name, x in codecs_of(model, merged.quantize).items()}
    check_parameters(given, types | packed)
    _check_plan_obeys(given, merged, pins)
    return Settings(given.mesh.shape, merged, pins, machine, given, **switches)


def _check_plan_obeys(plan: Plan, options: Options, pins: Storage) -> None:
    for name in ("precision", "inference", "accumulate", "quantize", "compress"):
        if getattr(options, name) != getattr(plan.options, name):
            raise PlanError(f"the plan is for {name}={getattr(plan.options, name)!r}, not {getattr(options, name)!r}")
    for name in ("stages", "microbatches"):
        if (count := getattr(options, name)) not in ("auto", getattr(plan.options, name), getattr(plan, name)):
            raise PlanError(f"the plan has {name}={getattr(plan, name)}, not {count}")
    if options.memory and plan.peak_memory > options.memory:
        raise PlanError(f"the plan needs {show_bytes(plan.peak_memory)}, and the cap is {show_bytes(options.memory)}")
    for name, dims in pins.items():
        if stored_dims(parse_layout(plan.parameters[name].layout)) != dims:
            raise PlanError(f"the plan lays {name} out as {plan.parameters[name].layout}, against its pin")


def check_ranks_agree(world: World, model: nn.Module, settings: Settings) -> None:
    """Raises on all ranks unless they have the same tensors and settings. Otherwise their collectives would hang."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    facts = {name: f"{TensorType.of(x)}{' on the meta device' if x.is_meta else ''}" for name, x in tensors}
    facts |= {f"the option {name}": repr(value) for name, value in asdict(settings.options).items()}
    facts["the option offload_to"] = "given" if settings.options.offload_to else "missing"  # each rank may have its own
    facts["the plan"] = settings.given.digest if settings.given else "missing"
    facts |= {
        "the pin": repr(settings.pins),
        "the hardware": "missing" if settings.hardware is None else "given",
        "the mesh": str(settings.mesh),
        **{f"the option {name}": str(getattr(settings, name)) for name in SWITCHES},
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
