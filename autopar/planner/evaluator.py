"""The predicted time and memory of decisions, for one graph on one mesh."""

import math
from dataclasses import replace
from functools import cached_property

from autopar.analysis.cost import Costs
from autopar.analysis.memory import Footprint
from autopar.analysis.offloading import feasible, offload_of
from autopar.codegen.memory.simulator import Simulator
from autopar.errors import CannotSplit
from autopar.ir.decisions import Decisions, Offload, Passes, Pipeline
from autopar.ir.graph import Graph
from autopar.ir.hardware import with_a_disk, with_fixed_rates
from autopar.ir.mesh import Mesh
from autopar.ir.plan import PlanData
from autopar.passes.traced import Traced
from autopar.planner.candidates import Candidate
from autopar.planner.constraints import Commitments, Constraints
from autopar.planner.stages import balanced_stages, first_readers, stages_around
from autopar.planner.transfer import can_run_early, transfer
from autopar.schedule.instructions import Schedule
from autopar.schedule.lower import lower_abridged
from autopar.schedule.timing import Timing, time_step
from autopar.solver.problem import Problem
from autopar.solver.rounds import Solution


class Evaluator:
    """Times and simulates the solutions of one problem."""

    def __init__(
        self,
        traced: Traced,
        constraints: Constraints,
        problem: Problem,
        least_regions: int = 0,
        simulator: Simulator | None = None,
    ) -> None:
        """The problem's graph was cut for `least_regions`. Evaluators on one mesh should share a `simulator`."""
        self.traced, self.constraints, self.problem, self.least_regions = traced, constraints, problem, least_regions
        self.simulator = simulator or simulator_for(constraints, problem.mesh)

    @staticmethod
    def of(
        traced: Traced, constraints: Constraints, candidate: Candidate, simulator: Simulator | None = None
    ) -> "Evaluator":
        """For a candidate. Raises CannotSplit if the step cannot have its microbatches or stages."""
        problem, least_regions = problem_for(traced, constraints, candidate.mesh), 0
        if candidate.strategy != "auto":
            problem = replace(problem, options=replace(problem.options, strategy=candidate.strategy))
        if candidate.is_split:
            graph, least_regions = _split_graph(traced, candidate, constraints.committed)
            pipeline = _pipeline(traced, constraints, candidate, graph)
            offload = feasible(_required_offload(constraints, graph), graph, pipeline)
            problem = replace(problem, graph=graph, batched=frozenset(), pipeline=pipeline, offload=offload)
        return Evaluator(traced, constraints, problem, least_regions, simulator)

    @staticmethod
    def like(traced: Traced, constraints: Constraints, plan: PlanData, decisions: Decisions) -> "Evaluator":
        """For a plan's decisions, as they are on `traced.graph_for(plan)`."""
        problem = replace(problem_for(traced, constraints, plan.stage_mesh), offload=decisions.offload)
        if plan.pipeline is None:
            return Evaluator(traced, constraints, problem)
        problem = replace(problem, graph=traced.graph_for(plan), batched=frozenset(), pipeline=decisions.pipeline)
        return Evaluator(traced, constraints, problem, plan.pipeline.least_regions)

    def with_problem(self, problem: Problem) -> "Evaluator":
        """For another problem with the same graph and mesh."""
        return Evaluator(self.traced, self.constraints, problem, self.least_regions, self.simulator)

    def __call__(self, solution: Solution) -> "Evaluation":
        return Evaluation(self, solution)


class Evaluation:
    """A solution with its time and memory, each worked out when it is first asked for."""

    def __init__(self, evaluator: Evaluator, solution: Solution) -> None:
        self.evaluator, self.solution, self.decisions = evaluator, solution, solution.decisions

    @cached_property
    def timing(self) -> Timing:
        problem = self.evaluator.problem
        return time_step(self._schedule, problem.costs, problem.options)

    @cached_property
    def footprint(self) -> Footprint:
        """The last microbatch can need more than the wider ones, if it cannot be split as far."""
        evaluator, graph = self.evaluator, self.evaluator.problem.graph
        footprint, split = evaluator.simulator(self._schedule), graph.microbatches
        if split is None or split.sizes[-1] == split.width:
            return footprint
        splitter = evaluator.traced.splitter
        narrow = splitter.graph(split.sizes, split.sizes[-1], evaluator.least_regions, split.holds_weights)
        decisions = transfer(self.decisions, narrow, [(split.width, split.sizes[-1])])
        other = evaluator.simulator(lower_abridged(narrow, decisions))
        phases, stages = map(max, footprint.phases, other.phases), map(max, footprint.stages, other.stages)
        kinds = max(footprint, other, key=lambda each: each.peak).kinds
        return Footprint(tuple(phases), kinds, tuple(stages), footprint.host)

    @property
    def seconds(self) -> float:
        return self.timing.total

    @property
    def peak(self) -> int:
        return self.footprint.peak

    @property
    def fits_the_host(self) -> bool:
        return self.footprint.host <= self.evaluator.problem.hardware.host_memory

    @property
    def fits(self) -> bool:
        return self.peak <= self.evaluator.constraints.cap and self.fits_the_host

    def but(self, decisions: Decisions) -> "Evaluation":
        """The evaluation of other decisions, which were derived from these."""
        return self.evaluator(replace(self.solution, decisions=decisions))

    @cached_property
    def _schedule(self) -> Schedule:
        return lower_abridged(self.evaluator.problem.graph, self.decisions)


def best_of(*evaluations: Evaluation | None) -> Evaluation | None:
    """The fastest that fits, or if none does, the smallest."""
    given = [each for each in evaluations if each]
    if fitting := [each for each in given if each.fits]:
        return min(fitting, key=lambda each: each.seconds)
    return min(given, key=lambda each: each.peak, default=None)


def problem_for(traced: Traced, constraints: Constraints, mesh: Mesh) -> Problem:
    """The problem without microbatches or stages."""
    graph, options = traced.graph, constraints.options
    hardware = with_a_disk(constraints.hardware) if options.offload_to else constraints.hardware
    offload = feasible(_required_offload(constraints, graph), graph, None)
    return Problem(graph, mesh, hardware, options, constraints.storage, traced.batched(options), offload=offload)


def simulator_for(constraints: Constraints, mesh: Mesh) -> Simulator:
    options, hardware = constraints.options, constraints.hardware
    sends_16_bits = hardware.sends_16_bits and not options.offload_to
    return Simulator(mesh, options, hardware.device, constraints.resident, sends_16_bits, hardware)


def _required_offload(constraints: Constraints, graph: Graph) -> Offload:
    return offload_of(constraints.options.offload, graph) | (constraints.committed or Commitments()).offload


def _split_graph(traced: Traced, candidate: Candidate, committed: Commitments | None) -> tuple[Graph, int]:
    """The graph of one microbatch, and how many regions with matmuls it was cut to have."""
    splitter = traced.splitter
    sizes = splitter.sizes(candidate.microbatches, math.prod(candidate.mesh))
    regions = candidate.stages * candidate.virtual_stages if candidate.stages > 1 else 0
    regions = committed.least_regions if committed else regions
    try:
        return splitter.graph(sizes, sizes[0], regions, candidate.holds_weights), regions
    except CannotSplit:
        if not committed:
            raise
    return splitter.graph(sizes, sizes[0], 0, candidate.holds_weights), 0  # as for the call of a small submodule


def _pipeline(traced: Traced, constraints: Constraints, candidate: Candidate, graph: Graph) -> Pipeline:
    stages, owners = candidate.stages, constraints.committed.owners if constraints.committed else {}
    if stages == 1 or owners:
        virtual_stages = stages_around(graph, owners, stages)
    else:
        hardware, cap = constraints.hardware, constraints.cap
        if candidate.is_smallest:  # the stages get equal state
            hardware, cap = with_fixed_rates(hardware), 1
        costs = Costs(graph, candidate.mesh, hardware, fuses=False)
        virtual_stages = balanced_stages(graph, costs, constraints.options, stages, candidate.virtual_stages, cap)
    owners = {x.name: owners.get(x.name, virtual_stages[region] % stages) for x, region in first_readers(graph).items()}
    if traced.has_its_loss and can_run_early(graph):
        passes = Passes.EARLY
    else:
        passes = Passes.KEPT if candidate.keeps_activations else Passes.AGAIN
    return Pipeline(stages, virtual_stages, owners, candidate.schedule, passes)
