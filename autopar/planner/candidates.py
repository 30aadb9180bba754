"""The candidates: each is all that the integer program takes as given. An option fixes one of its fields."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autopar.analysis.weights import expert_count
from autopar.errors import CannotSplit, UsageError
from autopar.ir.hardware import Hardware, with_fixed_rates
from autopar.ir.mesh import MAX_AXES, Mesh, of_a_stage, show_mesh
from autopar.passes.traced import Traced
from autopar.planner.constraints import Constraints
from autopar.planner.meshes import promising
from autopar.planner.workload import Workload

MOST_MICROBATCHES = 256
"""The most microbatches that the planner chooses by itself."""
SMALLEST_MICROBATCHES = 64
"""The most microbatches that the smallest plan has."""
MOST_VIRTUAL_STAGES = 4
"""The most virtual stages on one stage of an interleaved pipeline."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a step, before any node's sharding or recomputation is chosen."""

    mesh: Mesh
    """Of one stage."""
    stages: int = 1
    microbatches: int = 1
    schedule: str = "1f1b"
    virtual_stages: int = 1
    """On each stage."""
    keeps_activations: bool = False
    """If backward must wait for the script: whether all microbatches keep theirs until then, or run forward again."""
    holds_weights: bool = False
    """Whether a gathered weight may stay so for all microbatches."""
    strategy: str = "auto"
    """A hand-written layout to keep to, beside any that the options name."""
    offloads: bool = False
    """Whether the integer program may offload more than it is told to."""
    is_smallest: bool = False
    """Whether to start from the plan with the least memory, whose regions may nest. That is the same under any cap."""

    @property
    def is_split(self) -> bool:
        """Whether it has microbatches or stages."""
        return self.stages > 1 or self.microbatches > 1


def candidates(traced: Traced, constraints: Constraints, workload: Workload) -> list[Candidate]:
    """All that the constraints allow, the simplest first. Raises UsageError if they contradict each other."""
    space = _Space(traced, constraints, workload)
    on_device = [*space.regular(), *space.hand_written(), *space.smallest()]
    if not constraints.options.may_offload(constraints.hardware.device):
        return on_device
    return on_device + [replace(each, offloads=True) for each in on_device if each.strategy == "auto"]


class _Space:
    """Lists the candidates that do not offload, by kind."""

    def __init__(self, traced: Traced, constraints: Constraints, workload: Workload) -> None:
        self._traced, self._constraints, self._workload = traced, constraints, workload
        self._options, self._rows = constraints.options, traced.splitter.rows
        self._stages, self._microbatches = _fixed_stages(constraints), self._fixed_microbatches()
        """None where the planner chooses."""
        self._meshes, committed = functools.cache(self._find_meshes), constraints.committed
        self._schedule = committed.schedule if committed and committed.stages > 1 else self._options.schedule

    def regular(self) -> Iterator[Candidate]:
        for stages in self._stage_counts():
            meshes = self._meshes(stages, self._constraints.hardware)
            for mesh in meshes if stages == 1 else meshes[:1]:
                for microbatches in self._microbatch_counts(mesh):
                    yield from self._schedules(mesh, stages, microbatches)

    def hand_written(self) -> Iterator[Candidate]:
        """The layouts that people write. The solver takes several axes one at a time, and can end behind them."""
        is_free = self._options.strategy == "auto" and not self._constraints.storage and self._constraints.devices > 4
        if not is_free or self._schedule != "auto" or (self._stages or 1) > 1 or (self._microbatches or 1) > 1:
            return
        experts = expert_count(self._traced.graph)
        for mesh in self._meshes(1, self._constraints.hardware):
            if len(mesh) > 1:
                yield Candidate(mesh, strategy="ep" if experts and experts % mesh[-1] == 0 else "tp")
                yield Candidate(mesh, strategy="fsdp")

    def smallest(self) -> Iterator[Candidate]:
        """Without microbatches, and with the finest. Neither the cap nor the hardware's speed changes these."""
        stages = self._stage_counts()[0]
        mesh = self._meshes(stages, with_fixed_rates(self._constraints.hardware))[0]
        rows = self._rows // math.gcd(self._rows, math.prod(mesh))
        finest = max(1, min(rows, SMALLEST_MICROBATCHES))
        schedule = "1f1b" if self._schedule == "auto" or stages == 1 else self._schedule
        for count in [self._microbatches] if self._microbatches else sorted({1, finest}):
            virtual_stages = 2 if schedule == "interleaved" else 1
            keeps = (stages > 1 or count > 1) and not (self._traced.model.grad and count > 1)
            yield Candidate(mesh, stages, count, schedule, virtual_stages, keeps, is_smallest=True)

    def _stage_counts(self) -> list[int]:
        if self._stages:
            return [self._stages]
        mesh, devices = self._constraints.mesh, self._constraints.devices
        most = min(devices, len(self._traced.graph.regions) // 2 + 1)
        counts = [n for n in range(2, most + 1) if devices % n == 0 and (isinstance(mesh, int) or mesh[0] == n)]
        if self._schedule == "auto":
            return [1, *counts]
        return counts or [devices]

    def _find_meshes(self, stages: int, hardware: Hardware) -> list[Mesh]:
        """The shapes to try for one stage, the most promising first."""
        given, storage = self._constraints.mesh, self._constraints.storage
        mesh = given // stages if isinstance(given, int) else of_a_stage(given, stages)
        axes = next(map(len, storage.values()), None)
        experts = expert_count(self._traced.graph) if self._options.strategy == "ep" else 0
        if self._options.strategy == "ep" and not experts and not storage:
            raise UsageError("strategy='ep' needs a layer of routed experts that it can split, and this model has none")

        def is_allowed(shape: Mesh) -> bool:
            return axes in (None, len(shape)) and experts % shape[-1] == 0

        if isinstance(mesh, int):
            shapes = promising(self._workload.matmuls, mesh, hardware, is_allowed)
        else:
            shapes = [mesh] if is_allowed(mesh) else []
        if shapes:
            return shapes
        if experts % (mesh if isinstance(mesh, int) else mesh[-1]):
            raise UsageError(
                f"strategy='ep' needs a last axis that divides the {experts} experts, and the mesh is {mesh}"
            )
        raise UsageError(f"the pins have placements for {axes} axes, and the mesh {mesh} cannot have that many")

    def _microbatch_counts(self, mesh: Mesh) -> list[int]:
        """The numbers of microbatches that leave each machine a row. Rows with few divisors also split unevenly."""
        if self._microbatches:
            return [self._microbatches]
        devices = math.prod(mesh)
        nodes = devices / min(devices, self._constraints.hardware.devices_per_node or devices)
        counts = range(2, min(MOST_MICROBATCHES, int(self._rows / nodes)) + 1)
        even = [count for count in counts if self._rows % count == 0]
        uneven = [count for count in counts if count.bit_count() == 1] if len(even) < 2 else []
        return sorted({1, *even, *uneven})

    def _schedules(self, mesh: Mesh, stages: int, microbatches: int) -> Iterator[Candidate]:
        if stages == microbatches == 1:
            yield Candidate(mesh)
            return
        workload, devices = self._workload, math.prod(mesh)
        state = workload.state / (1 if self._options.strategy == "ddp" else devices)
        gathered = workload.gathered(mesh)
        holds = devices > 1 and microbatches > 1 and (state + gathered) / stages < 0.95 * self._constraints.cap

        schedules = ["1f1b"]
        if stages > 1 and self._schedule != "auto":
            schedules = [self._schedule]
        elif stages > 1 and microbatches > 1:
            schedules += ["zero-bubble", "interleaved"] if workload.blocks >= 2 * stages else ["zero-bubble"]
        keeping = [True, False] if self._traced.model.grad and microbatches > 1 else [True]
        interleaved = max(2, min(MOST_VIRTUAL_STAGES, workload.blocks // (2 * stages)))
        for schedule in schedules:
            for keeps in [False] if self._traced.has_its_loss else keeping:
                virtual_stages = interleaved if schedule == "interleaved" else 1
                yield Candidate(mesh, stages, microbatches, schedule, virtual_stages, keeps, holds)

    def _fixed_microbatches(self) -> int | None:
        """The number that was asked for, if any. A model's first call must have it; a later one gets what it can."""
        count, is_first = self._options.count_of("microbatches"), self._constraints.committed is None
        if count in (None, 1):
            return count
        count = count if is_first else min(count, self._rows)
        try:
            self._traced.splitter.check(count)
        except CannotSplit as error:
            if is_first:
                raise CannotSplit(f"the call cannot run as {count} microbatches: {error}") from None
            return 1
        return count


def _fixed_stages(constraints: Constraints) -> int | None:
    """The number of stages, or None if the planner is to choose. Pins and `batch="local"` leave it no choice."""
    if constraints.committed:
        return constraints.committed.stages
    mesh, options, devices = constraints.mesh, constraints.options, constraints.devices
    stages = options.count_of("stages")
    if stages is None and isinstance(mesh, tuple) and (len(mesh) == MAX_AXES or options.schedule != "auto"):
        stages = mesh[0]
    if stages and stages > 1 and (devices % stages if isinstance(mesh, int) else mesh[0] != stages):
        shown = f"{mesh} devices" if isinstance(mesh, int) else f"the mesh {show_mesh(mesh)}"
        raise UsageError(f"stages={stages} needs an outermost axis of that size, which {shown} cannot have")
    if options.schedule != "auto" and (stages or devices) == 1:
        raise UsageError(f"schedule={options.schedule!r} is for a pipeline, which needs several devices")
    if stages is None and (constraints.storage or options.batch == "local" or devices == 1):
        return 1 if options.schedule == "auto" else devices
    return stages
