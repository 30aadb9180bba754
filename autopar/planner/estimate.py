"""Which numbers of stages and microbatches to try. A rough estimate ranks them, and only the best few are solved."""

import functools
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from autopar.analysis.cost import is_heavy
from autopar.ir.graph import Role
from autopar.ir.mesh import Mesh, with_stages
from autopar.planner.meshes import estimate, work_of
from autopar.planner.stages import seconds_alone
from autopar.schedule.timing import TASK
from autopar.solver.problem import Problem

MOST_MICROBATCHES = 256
"""That the planner chooses by itself."""
DEEPEST = 4
"""Spans on one stage."""
LEAST_KEPT = 0.08
"""The share of the activations that full recomputation still keeps."""
WEIGHT_PASSES = 5
"""For each microbatch, a weight is read twice, and its gradient is written and added to the total."""


@dataclass(frozen=True)
class Arrangement:
    mesh: Mesh
    """Of one stage."""
    stages: int = 1
    microbatches: int = 1
    schedule: str = "1f1b"
    depth: int = 1
    keeps: bool = False
    """If backward must wait for the script: whether all microbatches' activations are kept until then."""
    holds_weights: bool = False

    @property
    def is_plain(self) -> bool:
        return self.stages == self.microbatches == 1


class Estimator:
    """For the graph of a problem that has no microbatches."""

    def __init__(self, problem: Problem, cap: int, rows: int, is_early: bool) -> None:
        """If it `is_early`, backward need not wait for the script."""
        graph, self._hardware, self._options = problem.graph, problem.hardware, problem.options
        self._cap, self._rows, self._is_early = cap, rows, is_early
        self._matmuls = functools.cache(functools.partial(estimate, work_of(graph), hardware=self._hardware))
        self._alone = sum(seconds_alone(graph, self._hardware, self._options))
        self._kernels = sum(
            bool(node.call) and not problem.costs.fused.issuperset(node.results) for node in graph.nodes
        )
        self._weights = sum(node.type.nbytes for node in graph.parameters.values())
        self._state = problem.least_state * (1 if self._options.strategy == "ddp" else math.prod(problem.mesh))
        self._trains = any(node.role is Role.GRADIENT for node in graph.nodes)
        made = (x for x, maker in graph.producer.items() if maker.call and graph.is_forward(maker))
        kept = (x for x in made if x not in problem.costs.fused and not all(map(graph.is_forward, graph.consumers[x])))
        self.activations = sum(value.type.nbytes for value in kept if value not in problem.exchanged)
        self._blocks = sum(any(map(is_heavy, region.forward)) for region in graph.regions)
        passed = (max((x.type.nbytes for x in region.inputs), default=0) for region in graph.regions)
        self._crossing = statistics.median(passed)

    def ranked(self, meshes: Iterable[tuple[int, Mesh]], counts: Iterable[int] | None) -> list[Arrangement]:
        """For these numbers of stages, each with its mesh. The `counts` of microbatches are by default any."""
        given = None if counts is None else list(counts)
        found = (
            each
            for stages, mesh in meshes
            for count in given or self._counts(mesh)
            for each in self._ways(mesh, stages, count)
        )
        return sorted(found, key=self.seconds)

    def seconds(self, way: Arrangement) -> float:
        """A hopeful step time. Where even full recomputation may not fit, it grows with what is missing."""
        hardware, stages, count, devices = self._hardware, way.stages, way.microbatches, math.prod(way.mesh)
        busy = (self._matmuls(way.mesh) + max(0.0, self._alone - self._matmuls((1,))) / devices) / stages
        weights, room = self._weights_and_room(way.mesh, stages)
        each = self._kernels * hardware.kernel_latency / stages + WEIGHT_PASSES * weights / hardware.memory_bandwidth

        if devices > 1 and 1.5 * weights > room / 2:  # they are gathered and reduced for each microbatch
            sending = 2 * weights / hardware.link(way.mesh, 0)[0]
            each += max(sending * (1 - hardware.overlap), sending - busy / count)
        elif devices > 1:
            room -= 1.5 * weights
        held = count if way.keeps else min(count, stages * (1 + (way.depth > 1) / way.depth))
        need = self.activations / (stages * devices) * held / count or 1.0
        again = self._trains * (max(0.0, 1 - room / need) + (not self._is_early and not way.keeps)) / 3
        busy = (
            busy * (1 + again) * max(1.0, LEAST_KEPT * need / room) + (count - 1) * each + 3 * count * way.depth * TASK
        )

        bubbles = (stages - 1) / (count * way.depth) / (2 if way.schedule == "zero-bubble" and self._is_early else 1)
        bandwidth, latency = hardware.link(with_stages(way.mesh, stages), 0)
        hop = (stages > 1) * (self._crossing / devices / count / bandwidth + latency)
        return max(busy * (1 + bubbles), 2 * count * way.depth * hop) + 2 * (stages * way.depth - 1) * hop

    def _weights_and_room(self, mesh: Mesh, stages: int) -> tuple[float, float]:
        """The bytes of a stage's weights if only its last axis splits them, and what the state leaves of the cap."""
        weights = self._weights / stages / (mesh[-1] if len(mesh) > 1 else 1)
        return weights, max(1.0, 0.95 * self._cap - self._state / (stages * math.prod(mesh)))

    def _counts(self, mesh: Mesh) -> list[int]:
        """Each node keeps a row or more. A prime number of rows is split unevenly."""
        most = min(
            MOST_MICROBATCHES,
            self._rows * min(math.prod(mesh), self._hardware.devices_per_node or math.inf) // math.prod(mesh),
        )
        counts = range(2, int(most) + 1)
        even = [count for count in counts if self._rows % count == 0]
        return even if len(even) > 1 else [count for count in counts if count in even or count.bit_count() == 1] or [1]

    def _ways(self, mesh: Mesh, stages: int, count: int) -> Iterator[Arrangement]:
        asked, depth = self._options.schedule, max(2, min(DEEPEST, self._blocks // (2 * stages)))
        weights, room = self._weights_and_room(mesh, stages)
        holds = math.prod(mesh) > 1 and count > 1 and weights < room
        for schedule in ("1f1b", "zero-bubble", "interleaved") if stages > 1 else ("1f1b",):
            is_useful = schedule == "1f1b" or (count > 1 and (schedule != "interleaved" or self._blocks >= 2 * stages))
            if schedule == asked or (asked == "auto" and is_useful) or stages == 1:
                for keeps in (False,) if self._is_early else (True, False)[: 1 + (self._trains and count > 1)]:
                    yield Arrangement(
                        mesh, stages, count, schedule, depth if schedule == "interleaved" else 1, keeps, holds
                    )
