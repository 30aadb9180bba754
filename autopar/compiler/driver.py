"""The compiler, from top to bottom. `autopar.compile`, `autopar.plan`, decoding and `autopar bench` all use it."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch

from autopar.analysis.rules.decoding import caches
from autopar.codegen.backend.flexible import Library
from autopar.codegen.build import build_program
from autopar.codegen.program import Program
from autopar.codegen.transport import Place
from autopar.compiler.call import ModelCall
from autopar.compiler.kernels import choose_kernels, compile_share
from autopar.compiler.planning import Planner, Room
from autopar.compiler.settings import Settings
from autopar.compiler.stored.fakes import stored_fakes
from autopar.distributed import gpus
from autopar.distributed.channels import Channels
from autopar.distributed.profile import quick_profile
from autopar.distributed.world import World
from autopar.errors import NeedsStaticShapes, PlanError, UsageError
from autopar.ir.hardware import Hardware, as_configured
from autopar.ir.options import Options
from autopar.ir.plan import ModelEntry
from autopar.ir.sizes import Lengths
from autopar.passes.traced import Traced
from autopar.planner.bind import bind
from autopar.planner.plan import Plan
from autopar.planner.transfer import last_microbatch
from autopar.schedule.instructions import Convert, Schedule
from autopar.schedule.lower import lower
from autopar.schedule.ragged import check_ragged
from autopar.schedule.verify import verify

log = logging.getLogger("autopar")

OpenTier = Callable[[str | None, torch.device], Any]
"""Gives the place where a device's offloaded tensors wait, for a value of `offload_to`."""
Solve = Callable[[Options, Room | None], Plan]
"""Plans one call on all ranks, with these options and within this room."""


class Sharing(Protocol):
    """A model's part in the cap that all compiled models of a device share."""

    def plan(self, traced: Traced, hardware: Hardware, solve: Solve, stored: Plan | None) -> Plan: ...

    def allocated_by_others(self) -> int: ...


class Compiler:
    """Compiles the calls of one model. All ranks use it together, and if a step fails on one, it raises on all."""

    def __init__(self, settings: Settings, world: World, open_tier: OpenTier | None) -> None:
        """Without `open_tier` it is a dry run, which only plans."""
        self.settings, self.world = settings, world
        """The world's mesh gets its final shape with the first plan."""
        self._open_tier, self._is_dry_run = open_tier, open_tier is None
        self.planner = Planner(settings, self._is_dry_run)
        self.sharing: Sharing | None = None
        """None if the model has the cap to itself."""
        self._hardware: Hardware | None = None
        self._library = Library()
        self._kernels: dict[ModelEntry, set[Any]] = {}
        """For each mode that the model has run in, the Triton kernels that won for its first shape."""

    @staticmethod
    def for_planning(settings: Settings) -> "Compiler":
        """A compiler that only plans. It needs no other process, and none of the hardware that the settings state."""
        return Compiler(settings, World(torch.device("cpu"), Place.first((1,), "cpu")), None)

    def compile(self, call: ModelCall, lengths: Lengths | None = None) -> Program:
        """Trace a call, run the passes, plan, bind, lower, emit and link it, and return this rank's program.

        If the trace's sizes are symbols, so are the program's, and the plan is made for these `lengths`. What rules
        that out is raised as NeedsStaticShapes.
        """
        traced = call.trace()  # compiler/tracing.py, with compiler/passes.py. The cache has had it traced already.
        plan = self.plan(call, lengths)
        return self.build(plan, traced, lengths, call.is_repeated)

    def plan(self, call: ModelCall, lengths: Lengths | None = None) -> Plan:
        """The stored plan if it is for this call, or else one that the first rank finds for all."""
        traced = call.trace().at(lengths)
        with _refusing_symbols(lengths):
            plan = self.planner.stored_for(traced, self.world.is_first)
        solve = functools.partial(self._solved, call, traced, lengths)
        if self.sharing:
            plan = self.sharing.plan(traced, plan.hardware if plan else self._find_hardware(call), solve, plan)
        elif plan is None:
            plan = solve(self.settings.options, None)
        self.planner.keep_to(plan, traced)
        if plan.mesh.shape != self.world.mesh and not self._is_dry_run:
            self.world = self.world.on(plan.mesh.shape, self.world.device.type)
        return plan

    def build(self, plan: Plan, traced: Traced, lengths: Lengths | None = None, is_repeated: bool = False) -> Program:
        """Bind, lower, emit and link a plan, and choose the program's kernels."""
        log.info("emitting the program; its kernels compile when they first run")
        world, mode = self.world, replace(traced.model, fingerprint="")
        will_vary = lengths or (mode in self._kernels and not is_repeated)  # a second shape will not be the last
        with world.all_or_none():
            with _refusing_symbols(lengths):
                schedules = _lowered(plan, traced, lengths)
                if plan.offload:
                    self.tier.reserve(plan.offload.host_memory)
                    self.tier.sends_16_bits = plan.hardware.sends_16_bits
            for schedule in schedules:
                verify(schedule)
            tier, channels = self.tier if plan.offload else None, Channels(world) if plan.stages > 1 else None
            build = functools.partial(
                build_program, schedules, plan, world.place, world.device, tier=tier, channels=channels
            )
            with stored_fakes((plan.model, plan.mesh, world.rank)):
                program = build(self.settings.options.backend, library=self._library if will_vary else None)
            program.watched = functools.cache(lambda: build("eager", is_watched=True))
            compile_share(program)
        choose_kernels(program, world, self._kernels.get(mode))
        if lengths is None:
            self._kernels.setdefault(mode, program.linker.kernels_used)
        return program

    @functools.cached_property
    def tier(self) -> Any:
        """Where this device's offloaded tensors wait."""
        assert self._open_tier is not None
        return self._open_tier(self.settings.options.offload_to, self.world.device)

    def for_a_copy(self) -> "Compiler":
        """A compiler for a copy of the model, whose parameters lie as the original's do."""
        other = copy.copy(self)
        other.planner, other._library, other._kernels = copy.copy(self.planner), Library(), {}
        return other

    def forget_plans(self, resumed: Plan | None) -> None:
        """The next plan is a first one again, and so may lay the parameters out anew."""
        self.planner = Planner(self.settings, self._is_dry_run)
        self.planner.resumed, self._library, self._kernels = resumed, Library(), {}

    def _solved(
        self, call: ModelCall, traced: Traced, lengths: Lengths | None, options: Options, room: Room | None
    ) -> Plan:
        """The first rank solves, and sends the plan to the others."""
        hardware = self._find_hardware(call)

        def solve() -> Plan:
            with _refusing_symbols(lengths):
                return self.planner.solve(call, traced, hardware, options, room)

        if self.world.size == 1:
            return solve()
        return Plan.from_json(self.world.from_first(lambda: solve().to_json()))

    def _find_hardware(self, call: ModelCall) -> Hardware:
        """The stated hardware, or the measured. On GPUs, its memory and the host's are held to what is free."""
        if self._hardware is None:
            self._hardware = self._as_planned(self.settings.hardware or quick_profile(self.world))
            if self.world.device.type == "cuda" and not self.settings.options.memory:
                counted = gpus.bytes_with_gradients([*call.state.tensors, *call.example.tensors])
                counted += self.sharing.allocated_by_others() if self.sharing else 0
                available = gpus.available_bytes(self.world.device, counted)
                self._hardware = gpus.within(self._hardware, min(self.world.gather(available)))
            if self.world.device.type == "cuda" and not self.settings.options.offload_to:
                free = self.world.gather(gpus.available_host_bytes(self.tier.pool.size if "tier" in vars(self) else 0))
                self._hardware = replace(self._hardware, host_memory=min(self._hardware.host_memory, *free))
        return self._hardware

    def _as_planned(self, hardware: Hardware) -> Hardware:
        """The rates that hold for this work. Between a token's collectives, ranks have no time to drift apart."""
        hardware = as_configured(hardware)
        return replace(hardware, skew=0.0) if self.settings.is_decoding else hardware


def _lowered(plan: Plan, traced: Traced, lengths: Lengths | None) -> list[Schedule]:
    """Bind and lower a plan. There is a second schedule if the last microbatch has fewer rows than the first."""
    if plan.pipeline and not traced.splitter.is_fixed:
        raise PlanError("microbatches and stages need a fixed number of rows")
    graph = traced.graph_for(plan)
    schedule = lower(graph, bind(plan, graph, lengths))
    written = caches(graph)
    if any(isinstance(x, Convert) and x.inputs[0].value in written for phase in schedule.order for x in phase):
        raise PlanError("the plan would append to a copy of a cache")
    if rows := traced.own_rows:
        check_ragged(schedule, rows.whole, rows.lengths | {rows.own})
    if plan.pipeline is None or len(set(plan.pipeline.rows)) == 1:
        return [schedule]
    if lengths:
        raise PlanError("microbatches of two sizes need fixed lengths")
    return [schedule, last_microbatch(schedule, traced.graph_for(plan, is_last=True))]


@contextlib.contextmanager
def _refusing_symbols(lengths: Lengths | None) -> Iterator[None]:
    """Around a step that may refuse a plan. If that was made for sample `lengths`, the call's own may still do.

    Only a refusal is passed on so. Any other exception is a fault of autopar's, and reaches the caller as it is.
    """
    try:
        yield
    except (PlanError, UsageError) as refusal:
        if lengths is None:
            raise
        raise NeedsStaticShapes(str(refusal)) from refusal
