"""From a graph to a plan: solve for each promising mesh, keep the fastest, and write its decisions down."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from autopar.analysis.rules import find_rule, operator_of, rule_of
from autopar.analysis.weights import expert_count
from autopar.codegen.memory.simulator import Simulator
from autopar.errors import InfeasibleError, UsageError
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.ir.plan import MeshEntry
from autopar.ir.units import show_bytes
from autopar.planning import describe
from autopar.planning.bind import bind
from autopar.planning.plan import Plan
from autopar.planning.tracing import Traced, collecting_seldom
from autopar.schedule.lower import lower
from autopar.schedule.timing import Timing, time_step
from autopar.solver.alternatives import alternatives
from autopar.solver.baselines import baselines
from autopar.solver.meshes import promising
from autopar.solver.problem import Problem
from autopar.solver.search import DoesNotFit, Search, Solution, fixed_rates, solve

log = logging.getLogger("autopar")

WORTH_SOLVING = 0.85
"""Estimates are hopeful. Once there is a plan, another mesh is solved only if estimated below this share of it."""

_SMALLEST: list[tuple[object, Plan]] = []
"""The plan behind the latest InfeasibleError, with its problem. People's next try is that error's `min_memory`."""


@collecting_seldom()
def make_plan(
    traced: Traced,
    mesh: Mesh | int,
    hardware: Hardware,
    options: Options,
    storage: Storage | None = None,
    resident: int = 0,
    compares: bool = False,
) -> Plan:
    """The fastest plan that the search finds within the cap. Given a number of devices, it picks the mesh's shape.

    `storage` fixes parameters' layouts. `resident` is the bytes of optimizer state beside a call that trains nothing.
    With `compares`, the plan lists hand-written set-ups as baselines.
    """
    contest = _Contest(lambda shape: Predictor(traced, shape, hardware, options, storage, resident))
    shapes, fallback = _shapes(traced.graph, mesh, hardware, storage or {}, options)
    cap, devices = contest.predictor(fallback).cap, math.prod(fallback)
    problem = (problem_key(traced), mesh, hardware.device, replace(options, memory=None), storage or {}, resident)
    if known := next((plan for key, plan in _SMALLEST if key == problem and plan.peak_memory == cap), None):
        contest.enter(Solution(bind(known, traced.graph), known.predicted.solver_gap))
    try:
        contest.run(shapes, fallback, cap)
    except DoesNotFit as failure:
        _SMALLEST[:] = [
            (problem, contest.predictor(fallback).describe(failure.smallest.decisions, failure.smallest.gap))
        ]
        raise failure.error from None
    assert contest.best is not None

    # The search takes several axes one at a time, and can end behind what people write by hand.
    search, may_adopt = contest.predictor(contest.best.decisions.mesh).search, devices > 4 and not storage
    is_compared = options.strategy == options.recompute == "auto" and (may_adopt or (compares and devices > 1))
    by_hand = list(baselines(search.problem, cap, search.simulate)) if is_compared else []
    for entry, theirs in by_hand if may_adopt else ():
        if theirs and (entry.step_time or 0) < contest.seconds and mesh in (entry.mesh, devices):
            contest.enter(contest.predictor(entry.mesh).fitted(theirs))
    plan = contest.predictor(contest.best.decisions.mesh).describe(contest.best.decisions, contest.best.gap)
    return replace(plan, baselines=tuple(entry for entry, _ in by_hand if compares))


def problem_key(traced: Traced) -> object:
    """Equal for graphs that get the same plans. A script may register rules of its own."""
    calls = filter(None, dict.fromkeys(node.call for node in traced.graph.nodes))
    return traced.model, traced.inputs, [(rule_of(x).factors, operator_of(x.op).recomputable) for x in calls]


class _Contest:
    """Keeps the fastest of the solutions, which may be for different meshes."""

    def __init__(self, predictor: Callable[[Mesh], "Predictor"]) -> None:
        self.predictor = cache(predictor)
        self.best: Solution | None = None
        self.seconds = math.inf

    def run(self, shapes: Sequence[Mesh], fallback: Mesh, cap: int) -> None:
        """Unless there is a solution already."""
        searches = [] if self.best else [self.predictor(shape).search for shape in shapes]
        for search in sorted(searches, key=lambda search: search.estimate(cap)) if len(searches) > 1 else searches:
            if not self.best or search.estimate(cap) < WORTH_SOLVING * self.seconds:
                self.enter(solve(search, cap, tries_hard=list(shapes) == [fallback]))
        if not self.best:
            self.enter(solve(self.predictor(fallback).search, cap))

    def enter(self, solution: Solution | None) -> None:
        seconds = self.predictor(solution.decisions.mesh).timing(solution.decisions).total if solution else math.inf
        if seconds < self.seconds:
            self.best, self.seconds = solution, seconds


@collecting_seldom()
def complete_plan(traced: Traced, sharded: Decisions, hardware: Hardware, options: Options, resident: int) -> Plan:
    """A plan with given strategies, and the recomputation and loops that they need."""
    predictor = Predictor(traced, sharded.mesh, hardware, options, None, resident)
    search, goal = predictor.search, predictor.search.goal(predictor.cap)
    for each in (goal, replace(goal, overlap=False)):
        if found := search.fit(Solution(sharded, 0), each)[0]:
            return predictor.describe(found.solution.decisions, found.solution.gap)
    least = search.chunk(search.recompute(Solution(sharded, 0), replace(goal, overlap=False)), goal.chunks, 0).footprint
    raise InfeasibleError(f"the activations then take the peak to {show_bytes(least.peak)}, past the cap", least.peak)


def _shapes(
    graph: Graph, mesh: Mesh | int, hardware: Hardware, storage: Storage, options: Options
) -> tuple[list[Mesh], Mesh]:
    """The mesh shapes to try, and one to fall back on if none fits the cap, which is the same on every machine."""
    axes, experts = next(map(len, storage.values()), None), expert_count(graph) if options.strategy == "ep" else 0
    if options.strategy == "ep" and not experts and not storage:
        raise UsageError("strategy='ep' needs a layer of routed experts that it can split, and this model has none")

    def is_allowed(shape: Mesh) -> bool:
        return axes in (None, len(shape)) and experts % shape[-1] == 0

    if isinstance(mesh, int):
        shapes, fixed = (promising(graph, mesh, rates, is_allowed) for rates in (hardware, fixed_rates(hardware)))
    else:
        shapes = fixed = [mesh] * is_allowed(mesh)
    if not shapes and experts % (mesh if isinstance(mesh, int) else mesh[-1]):
        raise UsageError(f"strategy='ep' needs a last axis that divides the {experts} experts, and the mesh is {mesh}")
    if not shapes:
        raise UsageError(f"the pins have placements for {axes} axes, and the mesh {mesh} cannot have that many")
    return shapes, fixed[0]


class Predictor:
    """Predicts the time and memory of decisions for one graph and mesh, and writes them down as a plan."""

    def __init__(
        self,
        traced: Traced,
        mesh: Mesh,
        hardware: Hardware,
        options: Options,
        storage: Storage | None = None,
        resident: int = 0,
    ) -> None:
        self._traced, self._mesh, self._hardware, self._options = traced, mesh, hardware, options
        self.problem = Problem(traced.graph, mesh, hardware, options, storage or {}, traced.batched(options))
        self._simulate = Simulator(mesh, options, hardware.device, resident)
        self.cap = options.memory or hardware.memory - hardware.reserve

    @cached_property
    def search(self) -> Search:
        return Search(self.problem, self._simulate)

    def with_loops(self, solution: Solution) -> Solution | None:
        """None if no loops bring it within the cap."""
        checked = self.search.chunk(solution, self.search.chunks, self.cap)
        return checked.solution if checked.footprint.peak <= self.cap else None

    def fitted(self, solution: Solution) -> Solution | None:
        peak = self._simulate(lower(self._traced.graph, solution.decisions)).peak
        return solution if peak <= self.cap else self.with_loops(solution)

    def timing(self, decisions: Decisions) -> Timing:
        return time_step(lower(self._traced.graph, decisions), self.problem.costs, self._options)

    def describe(self, decisions: Decisions, gap: float = 0.0) -> Plan:
        traced, graph = self._traced, self._traced.graph
        schedule, costs = lower(graph, decisions), self.problem.costs
        timing, priced = time_step(schedule, costs, self._options), partial(alternatives, self.problem, decisions)
        return Plan(
            MeshEntry(self._mesh),
            traced.model,
            traced.inputs,
            self._options,
            self._hardware,
            describe.predict(timing, self._simulate(schedule), self.cap, gap),
            traced.decomposed,
            dict(Counter(n.call.name for n in graph.nodes if n.call and n.results and not find_rule(n.call))),
            describe.parameter_entries(graph, decisions),
            tuple(describe.region_entries(schedule, costs, priced)),
            decisions.overlap,
            boundary=describe.boundary_entries(graph, decisions),
            plain=tuple(describe.plain_entries(graph, decisions, costs, traced.capture.guards)),
            experts=tuple(describe.experts_entries(schedule, costs)),
        )
