"""The time and memory of decisions for one graph and mesh, and the plan that writes them down."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

from autopar.analysis.cost import Costs
from autopar.analysis.memory import Footprint
from autopar.analysis.offloading import feasible
from autopar.analysis.rules import find_rule
from autopar.codegen.memory.simulator import Simulator
from autopar.ir.decisions import Decisions, Offload, Passes, Pipeline
from autopar.ir.graph import Graph
from autopar.ir.hardware import Hardware, with_a_disk
from autopar.ir.mesh import Mesh, with_stages
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.ir.plan import MeshEntry, PlanData
from autopar.passes.traced import Traced
from autopar.planner import describe
from autopar.planner.alternatives import alternatives
from autopar.planner.bind import bind
from autopar.planner.estimate import Arrangement
from autopar.planner.fit import Search, Solution
from autopar.planner.plan import Plan
from autopar.planner.stages import balanced_spans, first_readers, spans_around
from autopar.planner.transfer import can_run_early, last_microbatch
from autopar.schedule.instructions import Schedule
from autopar.schedule.lower import lower
from autopar.schedule.timing import Timing, time_step
from autopar.solver.problem import Problem


class Predictor:
    def __init__(
        self,
        traced: Traced,
        mesh: Mesh,
        hardware: Hardware,
        options: Options,
        storage: Storage | None = None,
        resident: int = 0,
    ) -> None:
        self._traced, self._hardware, self._options, self._least_regions = traced, hardware, options, 0
        rates = with_a_disk(hardware) if options.offload_to else hardware
        self.problem = Problem(traced.graph, mesh, rates, options, storage or {}, traced.batched(options))
        self._simulator = Simulator(mesh, options, hardware.device, resident)
        self.cap = options.cap(hardware)

    def arrange(self, way: Arrangement, homes: Mapping[str, int] | None, least_regions: int) -> "Predictor":
        """Give it microbatches and stages, before it is used. Parameters may have `homes` already."""
        mesh, splitter = self.problem.mesh, self._traced.splitter
        sizes = splitter.sizes(way.microbatches, math.prod(mesh))
        graph = splitter.graph(sizes, sizes[0], least_regions, way.holds_weights)
        if way.stages == 1 or homes:
            spans = spans_around(graph, homes or {}, way.stages)
        else:
            costs = Costs(graph, mesh, self._hardware, fuses=False)
            spans = balanced_spans(graph, costs, self._options, way.stages, way.depth, self.cap)
        stages = {x.name: (homes or {}).get(x.name, spans[i] % way.stages) for x, i in first_readers(graph).items()}
        is_early = self._traced.has_its_loss and can_run_early(graph)
        passes = Passes.EARLY if is_early else Passes.KEPT if way.keeps else Passes.AGAIN
        return self._with(graph, Pipeline(way.stages, spans, stages, way.schedule, passes), least_regions)

    def adopt(self, plan: PlanData, transferred: Decisions | None = None) -> Solution:
        """Arrange it as a plan is, before it is used. Returns that plan's solution, bound or as `transferred`."""
        graph = self._traced.graph_for(plan)
        decisions = transferred or bind(plan, graph)
        if plan.pipeline and decisions.pipeline:
            self._with(graph, decisions.pipeline, plan.pipeline.least_regions)
        self.problem = replace(self.problem, offload=decisions.offload)
        return Solution(decisions, plan.predicted.solver_gap)

    def offloading(self, offload: Offload) -> "Predictor":
        """Another one, which offloads as much of this as can be."""
        if not offload:
            return self
        other, problem = copy.copy(self), self.problem
        vars(other).pop("search", None)
        other.problem = replace(problem, offload=feasible(offload, problem.graph, problem.pipeline))
        return other

    def _with(self, graph: Graph, pipeline: Pipeline, least_regions: int) -> "Predictor":
        self.problem = replace(self.problem, graph=graph, batched=frozenset(), pipeline=pipeline)
        self._least_regions = least_regions
        return self

    @cached_property
    def search(self) -> Search:
        return Search(self.problem, self._simulate)

    def with_loops(self, solution: Solution) -> Solution | None:
        """None if no loops bring it within the cap."""
        checked = self.search.chunk(solution, self.search.chunks, self.cap)
        return checked.solution if checked.footprint.peak <= self.cap else None

    def fitted(self, solution: Solution) -> Solution | None:
        return solution if self.footprint(solution.decisions).peak <= self.cap else self.with_loops(solution)

    def footprint(self, decisions: Decisions) -> Footprint:
        return self._simulate(lower(self.problem.graph, decisions))

    def timing(self, decisions: Decisions) -> Timing:
        return time_step(lower(self.problem.graph, decisions), self.problem.costs, self._options)

    def describe(self, decisions: Decisions, gap: float = 0.0) -> Plan:
        traced, problem, graph = self._traced, self.problem, self.problem.graph
        schedule, costs = lower(graph, decisions), problem.costs
        timing, footprint = time_step(schedule, costs, self._options), self._simulate(schedule)
        return Plan(
            MeshEntry(with_stages(problem.mesh, problem.stages)),
            traced.model,
            traced.inputs,
            self._options,
            self._hardware,
            describe.predict(timing, footprint, self.cap, gap, problem.stages),
            traced.decomposed,
            dict(Counter(n.call.name for n in graph.nodes if n.call and n.results and not find_rule(n.call))),
            describe.parameter_entries(graph, decisions),
            tuple(describe.region_entries(schedule, costs, partial(alternatives, problem, decisions))),
            decisions.overlap,
            boundary=describe.boundary_entries(graph, decisions),
            plain=tuple(describe.plain_entries(graph, decisions, costs, traced.capture.guards)),
            experts=tuple(describe.experts_entries(schedule, costs)),
            stages=problem.stages,
            microbatches=problem.microbatches,
            pipeline=describe.pipeline_entry(schedule, timing, footprint, self._least_regions),
            compressed=tuple(sorted(decisions.compression.axes)) if decisions.compression else (),
            offload=describe.offload_entry(decisions.offload, footprint),
        )

    def _simulate(self, schedule: Schedule) -> Footprint:
        """The last microbatch can need more than the wider ones, if it cannot be split as far."""
        footprint, split = self._simulator(schedule), schedule.graph.microbatches
        if split is None or split.sizes[-1] == split.width:
            return footprint
        graph = self._traced.splitter.graph(split.sizes, split.sizes[-1], self._least_regions, split.holds_weights)
        other = self._simulator(last_microbatch(schedule, graph))
        phases, stages = (
            tuple(map(max, a, b)) for a, b in ((footprint.phases, other.phases), (footprint.stages, other.stages))
        )
        return Footprint(phases, max(footprint, other, key=lambda each: each.peak).kinds, stages, footprint.host)
