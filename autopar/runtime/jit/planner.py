"""Which plan each variant of a compiled model runs under."""

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from autopar import _torch
from autopar.analysis.offloading import offload_of
from autopar.cache import cached
from autopar.distributed import gpus
from autopar.distributed.profile import quick_profile
from autopar.distributed.world import World
from autopar.errors import CannotSplit, CaptureError, PlanError
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec
from autopar.ir.decisions import Offload
from autopar.ir.hardware import Hardware, as_configured, this_machine
from autopar.ir.layout import R, Shard, local_shape, parse_layout, stored, stored_dims
from autopar.ir.mesh import of_a_stage
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.passes.traced import Traced
from autopar.planner.by_batch import split_by_batch
from autopar.planner.constraints import Commitments
from autopar.planner.plan import Plan
from autopar.planner.reuse import reuse
from autopar.planner.solving import complete_plan, make_plan, problem_key, smallest_if_need_be
from autopar.runtime.jit.request import Request
from autopar.runtime.offload import tier_for
from autopar.runtime.offload.tier import Tier
from autopar.runtime.settings import Settings

log = logging.getLogger("autopar")

MOST = 0.8
"""Of a plan's FLOPs."""


class Planner:
    """The first plan lays the parameters out, and the later ones keep to that."""

    def __init__(self, world: World, settings: Settings) -> None:
        self.world, self.options, self.given = world, settings.options, settings.given
        """The world's mesh gets its final shape with the first plan."""
        self._mesh, self._storage, self._stated = settings.mesh, settings.pins, settings.hardware
        self._has_run = False
        self._settled: Commitments | None = None
        self.first = self.given
        """The plan that laid the parameters out, or once there is one, the first that trains."""
        self.preferred: Plan | None = None
        """A resumed run goes on with its plan, and so bit for bit, if nothing that the plan depends on has changed."""
        self._hardware: Hardware | None = None
        self._as_planned, self._spare = settings.as_planned, settings.spare
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._solved = [self.given] if self.given else []
        """On the first rank."""
        if self.given:
            self._settle(self.given)

    def plan(self, request: Request, traced: Traced, has_fixed_rows: bool) -> Plan:
        """The plan for `traced`, which is the request's graph at given lengths. The first rank solves for all."""
        self._forget_reshaped(traced)
        is_split = (self.options.count_of("microbatches") or 1) > 1 or (self._settled and self._settled.stages > 1)
        if is_split and (traced.own_rows or not has_fixed_rows):
            raise PlanError("microbatches and stages need a fixed number of rows, of one length")
        options = self.options if has_fixed_rows else replace(self.options, microbatches=1)
        plan = self._by_batch(request, traced) if traced.own_rows else self._freely(request, traced, options)
        self._reshape_world(plan)
        return plan

    @functools.cached_property
    def tier(self) -> Tier:
        return tier_for(self.options.offload_to, self.world.device)

    def must_offload(self, model: nn.Module, codecs: Mapping[str, Codec]) -> bool:
        """Whether the parameters should leave the device before there is a plan, as their state may not fit."""
        options, hardware = self.options, self._stated or this_machine(self.world.device)
        if not options.may_offload(hardware.device):
            return options.offload in ("parameters", "all")
        trained = (p for p in model.parameters() if p.requires_grad and not options.inference)
        named = model.named_parameters()
        state = sum(math.prod(codecs[n].packed(tuple(p.shape))[0]) if n in codecs else p.nbytes for n, p in named)
        state += sum(p.nbytes + int(p.numel() * options.optimizer_bytes(p.itemsize)) for p in trained)
        return state / self.world.size > options.cap(hardware)

    def lay_out_parameters(self, request: Request) -> None:
        """See to it that the mesh's shape and the parameters' layouts are decided, as if the lengths were equal."""
        if not self._settled:
            self._reshape_world(self._freely(request, request.trace().planned, self.options))

    def ranks_by_rows(self) -> int:
        """Among how many ranks the first plan shares out the rows, or would if their number allowed it."""
        if self.first and self.first.pipeline:
            return 1
        if (plan := self.first) is None or self.options.strategy in ("ddp", "fsdp", "ep"):
            return self.world.size
        heavy = [node for region in plan.regions for node in region.nodes if node.flops and ":grad." not in node.name]
        results = [(node.flops, parse_layout(node.strategy.partition(" =")[0].split(" ")[0])) for node in heavy]
        rows = max((entry.shape[:1] for entry in plan.inputs.values()), default=()) or (1,)
        total, ranks = sum(flops for flops, _ in results), 1
        for axis, size in enumerate(plan.mesh.shape):
            by_rows = sum(flops for flops, layout in results if layout[axis] == Shard(0, ranks))
            by_tokens = sum(
                flops for flops, layout in results if getattr(layout[axis], "dim", 1) == 0 or layout[axis] == R
            )
            ranks *= size if max(by_rows, by_tokens * bool(rows[0] % (ranks * size))) > MOST * total else 1
        return ranks

    def _reshape_world(self, plan: Plan) -> None:
        if plan.mesh.shape != self.world.mesh:
            self.world = self.world.on(plan.mesh.shape, self.world.device.type)

    def _freely(self, request: Request, traced: Traced, options: Options) -> Plan:
        if self.given and self._is_meant_for(self.given, traced):
            self._has_run |= self.given.model.fingerprint == traced.model.fingerprint
            return self.given
        if self.given and self.given.model.grad == traced.model.grad and self.world.is_first:
            inputs = ", ".join(f"{name} {entry}" for name, entry in traced.inputs.items())
            log.warning(
                "the given plan is for other inputs or modes than (%s): planning again, with its parameter layouts",
                inputs,
            )
        hardware = self._find_hardware(request)
        plan = Plan.from_json(self.world.from_first(lambda: self._solve(traced, request, hardware, options).to_json()))
        self._settle(plan)
        self.first = self.first if self.first and (self.first.model.grad or not plan.model.grad) else plan
        return plan

    def _by_batch(self, request: Request, traced: Traced) -> Plan:
        """One that splits activations by batch alone. An earlier plan has laid the parameters out."""
        mesh, options, hardware = self._mesh, self.options, self._find_hardware(request)
        assert isinstance(mesh, tuple) and (settled := self._settled)
        layouts = {name: stored(dims, mesh) for name, dims in self._storage.items()}
        resident = 0 if traced.model.grad or options.inference else self._optimizer_bytes(request.state)

        def solve() -> str:
            sharded = split_by_batch(traced.graph, mesh, traced.batched(options), layouts)
            away = Offload(frozenset(settled.offloaded_state), frozenset(settled.offloaded_parameters))
            away |= offload_of(options.offload, traced.graph)
            return complete_plan(traced, sharded, hardware, options, resident, away).to_json()

        return Plan.from_json(self.world.from_first(solve))

    def _find_hardware(self, request: Request) -> Hardware:
        """On all ranks together, once. On GPUs, the default cap is held to what the fullest card has free."""
        if self._hardware is None:
            self._hardware = self._as_planned(as_configured(self._stated or quick_profile(self.world)))
            if self.world.device.type == "cuda" and not self.options.memory:
                tensors = [*request.state.tensors, *request.example.tensors]
                available = gpus.available_bytes(self.world.device, _bytes_on_cards(tensors))
                self._hardware = gpus.within(self._hardware, min(self.world.gather(available)))
        return self._hardware

    def _forget_reshaped(self, traced: Traced) -> None:
        """A parameter that the script has removed or given another shape is laid out anew."""
        shapes = {node.name: node.type.shape for node in traced.graph.parameters.values()}
        if self._shapes and shapes != self._shapes:
            self._storage = {
                name: dims for name, dims in self._storage.items() if shapes.get(name) == self._shapes.get(name)
            }
            self._solved, self._shapes = [], shapes

    def _settle(self, plan: Plan) -> None:
        self._mesh, self._storage, self._settled = plan.mesh.shape, _storage_of(plan), Commitments.of(plan)
        self._shapes = {name: entry.shape for name, entry in plan.parameters.items()}

    def _is_meant_for(self, plan: Plan, traced: Traced) -> bool:
        """If the graphs differ although the calls do not, the plan is for another model, and binding it says so."""
        same_call = (plan.inputs, plan.model.training, plan.model.grad) == (
            traced.inputs,
            traced.model.training,
            traced.model.grad,
        )
        return plan.model.fingerprint == traced.model.fingerprint or (
            same_call and not (self._has_run or traced.capture.guards)
        )

    def _solve(self, traced: Traced, request: Request, hardware: Hardware, options: Options) -> Plan:
        resident = 0
        if self.preferred and self._still_holds(self.preferred, traced, hardware):
            self._solved.append(self.preferred)
            return self.preferred
        if not traced.model.grad and not options.inference:
            if not self._settled and self.world.control is not None:
                # This call may be one that cannot be differentiated, or larger than any that will be trained on.
                with contextlib.suppress(CaptureError):
                    training = request.but(mode=replace(request.mode, grad=True)).trace().planned
                    self._settle(self._smallest_if_need_be(training, hardware, self.options))
            resident = self._optimizer_bytes(request.state)
        for earlier in reversed(self._solved):
            is_usable = Commitments.of(earlier) == self._settled and (
                options.microbatches != 1 or earlier.microbatches == 1
            )
            if plan := is_usable and reuse(earlier, traced, hardware, options, resident):
                return plan
        if self._spare and not self._settled:
            self._solved.append(self._smallest_if_need_be(traced, hardware, options.sparing(self._spare, hardware)))
        else:
            self._solved.append(self._make(traced, hardware, options, resident))
        return self._solved[-1]

    def _still_holds(self, plan: Plan, traced: Traced, hardware: Hardware) -> bool:
        return (
            (plan.model, plan.options) == (traced.model, self.options)
            and self._mesh in (plan.mesh.shape, math.prod(plan.mesh.shape))
            and self._storage.items() <= _storage_of(plan).items()
            and (plan.hardware.name, plan.hardware.memory) == (hardware.name, hardware.memory)
            and plan.peak_memory <= self.options.cap(hardware)
        )

    def _make(self, traced: Traced, hardware: Hardware, options: Options, resident: int = 0) -> Plan:
        def made(*given: Any) -> Plan:
            return cached(
                "plans", (problem_key(traced), given), lambda: make_plan(traced, *given).to_json(), Plan.from_json
            )

        try:
            return made(self._mesh, hardware, options, self._storage, resident, self._settled)
        except CannotSplit as error:
            if options.count_of("stages") or not self._settled:
                raise
            log.warning("autopar: %s. The parameters leave their stages.", error)
            return made(self._mesh, hardware, options, {}, resident, replace(self._settled, stages=1, owners={}))

    def _smallest_if_need_be(self, traced: Traced, hardware: Hardware, options: Options) -> Plan:
        return smallest_if_need_be(functools.partial(self._make, traced, hardware), options)

    def _optimizer_bytes(self, state: State) -> int:
        """On the fullest stage."""
        settled, totals = self._settled or Commitments(), Counter[int]()
        away = set(settled.offloaded_state)
        mesh = of_a_stage(self._mesh if isinstance(self._mesh, tuple) else (self._mesh,), settled.stages)
        for name, parameter in zip(state.names[: state.parameters], state.tensors, strict=False):
            shape = local_shape(tuple(parameter.shape), stored(self._storage.get(name, ())[: len(mesh)], mesh), mesh)
            each = (parameter.requires_grad and name not in away) * self.options.optimizer_bytes(
                parameter.dtype.itemsize
            )
            totals[settled.owners.get(name, 0)] += int(math.prod(shape) * each)
        return max(totals.values(), default=0)


def _storage_of(plan: Plan) -> Storage:
    return {name: stored_dims(parse_layout(entry.layout)) for name, entry in plan.parameters.items()}


def _bytes_on_cards(tensors: Sequence[Tensor]) -> int:
    """Of these tensors and their gradients, which a plan counts itself."""
    both = [*tensors, *(x.grad for x in tensors if x.is_leaf and x.grad is not None)]
    storages = (x.untyped_storage() for x in map(_torch.local_of, both) if x.is_cuda)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
