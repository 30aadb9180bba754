"""Solving the integer program so that the emitted code, as simulated, fits the cap.

A solve has two rounds. The first picks the strategies, knowing what recomputation can save; on a mesh of several
axes it takes one axis at a time. The second fixes them and decides, exactly, what each block recomputes and holds.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from autopar.analysis.memory import Footprint
from autopar.analysis.rules import has_plain_functions
from autopar.errors import InfeasibleError
from autopar.ir.decisions import Decisions, Strategy
from autopar.ir.graph import Node, Role, Value
from autopar.ir.hardware import PRESETS, Hardware
from autopar.ir.mesh import show_mesh
from autopar.ir.units import show_bytes
from autopar.planner.chunks import Chunker, Shrinkable
from autopar.schedule.instructions import Schedule
from autopar.schedule.lower import lower
from autopar.schedule.order import order
from autopar.schedule.timing import Timing, time_step
from autopar.solver.choices import Choices, Chooser
from autopar.solver.ilp import IntegerProgram
from autopar.solver.linear import ONE
from autopar.solver.liveness import Liveness
from autopar.solver.problem import Problem, Twins
from autopar.solver.restrictions import Restrictions

log = logging.getLogger("autopar")

WHOLE_SPACE = 400
"""Up to this many strategies in all, every axis is solved at once."""
GAP, CAPPED_GAP, SMALLEST_GAP = 1e-4, 4e-3, 2e-2
CORRECTIONS = 4
CHUNKS = 12
OUT_OF_REACH = 16
"""If the integer program needs this many times the cap, not even the finest chunks can fit its plan."""
WORTH_NESTING = 0.97
"""Nesting runs the forward pass once more, so it must leave at most this share of the peak."""

Simulate = Callable[[Schedule], Footprint]


@dataclass(frozen=True)
class Goal:
    cap: float | None = None
    """None: the least time, whatever the memory. 0: the least memory."""
    chunks: int = 1
    """How many chunks the program counts on, wherever a loop is possible. The loops themselves come afterwards."""
    margins: tuple[float, ...] = ()
    """For each phase, the bytes that the simulation found beyond the integer program's count."""
    overlap: bool = False


@dataclass(frozen=True)
class Solution:
    decisions: Decisions
    gap: float
    seconds: float = 0.0
    """As the program counts them, with its charge for passing the cap."""
    peaks: tuple[float, ...] = ()
    """Of each phase, as the program counts them."""


@dataclass(frozen=True)
class Checked:
    """A solution with its loops, timed and simulated."""

    solution: Solution
    timing: Timing
    footprint: Footprint


class DoesNotFit(Exception):
    """The error for the user, with the smallest solution."""

    def __init__(self, error: InfeasibleError, smallest: Solution, footprint: Footprint) -> None:
        self.error, self.smallest, self.footprint = error, smallest, footprint


def solve(search: "Search", cap: int) -> Solution | None:
    """None if this first search finds no plan."""
    if cap < search.problem.least_state:
        return None
    if search.fastest.footprint.peak <= cap:
        return search.fastest.solution
    log.info("fitting %s into %s", show_mesh(search.problem.mesh), show_bytes(cap))
    if max(search.shard(search.goal(cap)).peaks) > OUT_OF_REACH * cap:
        return None
    found, search.corrected = search.best_fit(search.goal(cap))
    return found.solution if found else None


def squeeze(search: "Search", cap: int) -> Solution:
    """For when `solve` has found none. It starts from the smallest plan, and raises DoesNotFit if that is too large."""
    problem, goal = search.problem, search.corrected or search.goal(cap)
    log.info("looking for the smallest plan")
    # With fixed rates, the smallest plan is the same on every machine.
    anywhere = replace(problem, hardware=fixed_rates(problem.hardware))
    flat, nested = Search(anywhere, search.simulate).smallest()
    if (footprint := (nested or flat).footprint).peak > cap:
        error = InfeasibleError(
            f"no plan fits in {show_bytes(cap)} per device. The smallest needs {show_bytes(footprint.peak)}"
            f" (memory={footprint.peak}): {footprint}.{_advice(problem, footprint, cap)}"
            + _offloaded(problem, footprint),
            footprint.peak,
        )
        raise DoesNotFit(error, (nested or flat).solution, footprint)
    if nested and flat.footprint.peak > cap:
        return search.least_nested(nested.solution, cap)
    if cap < 1.01 * flat.footprint.peak:
        return flat.solution
    log.info("solving again, with the margins that the simulation found")
    goal = replace(goal, overlap=False)
    found = search.fit(search.shard(goal), goal)[0] or search.fit(flat.solution, Goal(cap, search.chunks))[0]
    return (found or flat).solution


def fixed_rates(hardware: Hardware) -> Hardware:
    return replace(PRESETS["h100"], device=hardware.device)


def _advice(problem: Problem, footprint: Footprint, cap: int) -> str:
    """All but the inputs can be divided among more devices."""
    whole = footprint.kinds.get("inputs and buffers", 0)
    if 2 * whole > cap:
        return ""
    devices = math.prod(problem.mesh) * problem.stages
    factor = 2 ** math.ceil(math.log2((footprint.peak - whole) / (cap - whole)))
    return f" Or, by an estimate, at least {devices * factor:,} devices."


def _offloaded(problem: Problem, footprint: Footprint) -> str:
    if problem.offload:
        return f" That is with {show_bytes(footprint.host)} offloaded."
    state = sum(footprint.kinds.get(kind, 0) for kind in ("parameters", "gradients", "optimizer"))
    blocks = (
        sum(x.type.nbytes for x in region.forward if x.role is Role.PARAMETER) for region in problem.graph.regions
    )
    rest = footprint.peak - state + 2 * max(blocks)
    if rest > 0.8 * footprint.peak:
        return ""
    how = "offload_to=<a folder>" if problem.hardware.device == "cpu" else "offload, and enough host memory,"
    return f" With {how} about {show_bytes(rest)} would do, and {show_bytes(state)} would wait off the device."


class Search:
    def __init__(self, problem: Problem, simulate: Simulate) -> None:
        self.problem = problem
        self.simulate = simulate
        self._restrictions = Restrictions(problem)
        self._chooser = Chooser(problem, self._restrictions)
        self._chunker = Chunker(problem)
        self._shrinkable: dict[tuple[Strategy, ...], Shrinkable] = {}
        self.shard = cache(self._shard)
        self.corrected: Goal | None = None
        """With the margins that `solve` has found."""
        self.chunks = CHUNKS if problem.options.recompute == "auto" else 1

    def goal(self, cap: int) -> Goal:
        return Goal(cap, self.chunks, overlap=math.prod(self.problem.mesh) > 1)

    @cached_property
    def fastest(self) -> Checked:
        """Whatever the memory."""
        log.info("solving for the mesh %s", show_mesh(self.problem.mesh))
        free = Goal(overlap=math.prod(self.problem.mesh) > 1)
        return self.chunk(self.recompute(self.shard(free), free), self.chunks, math.inf)

    def estimate(self, cap: int) -> float:
        """The step time that `solve` is likely to reach, for a fraction of its work."""
        if cap < self.problem.least_state:
            return math.inf
        return self.fastest.timing.total if self.fastest.footprint.peak <= cap else self.shard(self.goal(cap)).seconds

    def best_fit(self, goal: Goal) -> tuple[Checked | None, Goal]:
        """The program takes loops to be free, and overlap to need no memory. If that shows, plans without get a try."""
        sharded = self.shard(goal)
        found, corrected = self.fit(sharded, goal)
        if goal.overlap and (
            not found or found.timing.total - self.fastest.timing.total > self._gain_from_overlap(found)
        ):
            other, corrected = self.fit(sharded, goal := replace(goal, overlap=False))
            found = _fastest(found, other)
        if found and goal.chunks > 1 and found.timing.kinds["chunking"] > 0.05 * found.timing.total:
            found = _fastest(found, self.fit(self.shard(goal := replace(goal, chunks=1)), goal)[0])
        return found, corrected

    def smallest(self) -> tuple[Checked, Checked | None]:
        """Without nested regions, and with them if that is worthwhile."""
        goal, found = Goal(0, self.chunks**2), []
        sharded = self.shard(goal)
        for _ in range(2):
            found.append(self._finest(self.recompute(sharded, goal)))
            goal = replace(goal, margins=_margins(found[-1]))
        flat = min(found, key=lambda checked: checked.footprint.peak)
        replays = _nests(len(self.problem.graph.regions)) if self.chunks > 1 and not self.problem.pipeline else ()
        if (
            has_plain_functions(self.problem.graph)
            or not replays
            or flat.footprint.phases[-1] > WORTH_NESTING * flat.footprint.peak
        ):
            return flat, None
        decisions = replace(flat.solution.decisions, chunkings=(), replays=replays)
        nested = self._finest(replace(flat.solution, decisions=decisions))
        return flat, nested if nested.footprint.peak <= WORTH_NESTING * flat.footprint.peak else None

    def least_nested(self, solution: Solution, cap: int) -> Solution:
        decisions = solution.decisions
        fewer = (replace(decisions, replays=decisions.replays[:count]) for count in range(1, len(decisions.replays)))
        return replace(solution, decisions=next((d for d in fewer if self._footprint(d).peak <= cap), decisions))

    def fit(self, sharded: Solution, goal: Goal) -> tuple[Checked | None, Goal]:
        """The fastest plan with these strategies that the simulation accepts, and the goal as corrected."""
        cap = goal.cap
        assert cap
        fitting: list[Checked] = []
        for attempt in range(CORRECTIONS):
            checked = self.chunk(self.recompute(sharded, goal), goal.chunks, cap)
            margins, peak = _margins(checked), checked.footprint.peak
            log.info("a plan needs %s, with a gap of %.1f%%", show_bytes(peak), 100 * checked.solution.gap)
            if peak <= cap:
                fitting.append(checked)
                if attempt or peak > 0.97 * cap:
                    break
            elif attempt:  # from here on margins only grow, so the attempts cannot go round in a circle
                margins = tuple(max(pair) for pair in zip(margins, goal.margins, strict=True))
                if max(map(sum, zip(checked.solution.peaks, goal.margins, strict=True))) > 1.001 * cap:
                    break
            goal = replace(goal, margins=margins)
        return _fastest(*fitting), goal

    def chunk(self, solution: Solution, chunks: int, cap: float) -> Checked:
        """Add the loops that bring each phase within `cap`, as far as that goes."""
        graph, excess = self.problem.graph, [0.0] * (len(self.problem.graph.phases) + 1)
        ordered = order(graph, solution.decisions)
        solution = replace(solution, decisions=self.quieted(solution.decisions, cap))

        def looped() -> tuple[Schedule, Footprint]:
            schedule = lower(graph, self._chunker.with_loops(solution.decisions, excess), ordered)
            return schedule, self.simulate(schedule)

        best = schedule, footprint = looped()
        for attempt in range(4 if chunks > 1 else 0):
            if max(footprint.phases[:-1]) <= cap:
                break
            # The chunker starts from no loops at all.
            has_loops = not attempt and schedule.decisions.chunkings
            over = self.simulate(lower(graph, solution.decisions, ordered)) if has_loops else footprint
            pairs = zip(footprint.phases, over.phases, strict=True)
            excess = [old + (total - cap) * (peak > cap) for old, (peak, total) in zip(excess, pairs, strict=True)]
            before, (schedule, footprint) = footprint, looped()
            if footprint.peak <= best[1].peak:
                best = schedule, footprint
            if footprint == before:
                break
        return Checked(replace(solution, decisions=best[0].decisions), self._time(best[0]), best[1])

    def quieted(self, decisions: Decisions, cap: float) -> Decisions:
        """Offloaded tensors travel during the phases that have room for them."""
        if not decisions.offload:
            return decisions
        peaks = self._footprint(
            busy := replace(decisions, offload=replace(decisions.offload, quiet=frozenset()))
        ).phases
        quiet = frozenset(phase for phase, peak in enumerate(peaks[:-1]) if peak > cap)
        return replace(busy, offload=replace(busy.offload, quiet=quiet))

    def _finest(self, solution: Solution) -> Checked:
        """With loops down to the peak that the finest chunks would leave."""
        if self.chunks == 1:
            return self.chunk(solution, 1, 0)
        peaks = self._footprint(self.quieted(solution.decisions, 0)).phases
        high = [phase for phase, peak in enumerate(peaks[:-1]) if peak > peaks[-1]]
        savings = self._chunker.savings(solution.decisions, high)
        return self.chunk(solution, self.chunks, 1.005 * max(peak - savings.get(i, 0) for i, peak in enumerate(peaks)))

    def _footprint(self, decisions: Decisions) -> Footprint:
        return self.simulate(lower(self.problem.graph, decisions))

    def _time(self, schedule: Schedule) -> Timing:
        return time_step(schedule, self.problem.costs, self.problem.options)

    def _gain_from_overlap(self, checked: Checked) -> float:
        serial = lower(self.problem.graph, replace(checked.solution.decisions, overlap=False))
        return self._time(serial).total - checked.timing.total

    def _shard(self, goal: Goal) -> Solution:
        mesh = self.problem.mesh
        axes = [axis for axis, size in enumerate(mesh) if size > 1]
        if len(axes) < 2 or self.problem.is_small:
            choices = self._chooser.along(axes, {})
            if len(axes) < 2 or sum(len(choices[node]) for node in self.problem.blocks.count) <= WHOLE_SPACE:
                return self._solve(self.problem.blocks, choices, goal, exact=False)
        if (
            self.problem.options.strategy == "tp" and len(axes) > 2
        ):  # so that the heads' leading digit is the last axis's
            axes = [axes[-1], *axes[:-1]]
        current: Mapping[Node, Strategy] = {}
        for turn, axis in enumerate([*axes, *axes[:-1]]):
            # The axes that have yet to get a turn can be counted on to divide the memory.
            later = math.prod(mesh[other] for other in axes[turn + 1 :])
            relaxed = replace(goal, cap=goal.cap and goal.cap * later)
            solution = self._solve(self.problem.blocks, self._chooser.along([axis], current), relaxed, exact=False)
            if solution.decisions.strategies == current and turn >= len(axes):
                break
            current = solution.decisions.strategies
        return solution

    def recompute(self, sharded: Solution, goal: Goal, blocks_differ: bool = True) -> Solution:
        twins = self.problem.blocks
        if goal.cap and blocks_differ:
            twins = Twins(self.problem.graph, [part for group in twins.groups.values() for part in self._parts(group)])
        choices = {node: [strategy] for node, strategy in sharded.decisions.strategies.items()}
        solution = self._solve(twins, choices, goal, exact=True)
        return replace(solution, gap=max(solution.gap, sharded.gap))

    def _parts(self, group: Sequence[int]) -> Iterator[Sequence[int]]:
        """Of equal regions, those that recompute alike. Early stages hold more microbatches, and may recompute more."""
        stages = self.problem.stages
        for stage in range(stages if self.problem.options.recompute == "auto" else 0):
            own = [region for region in group if self.problem.stage_of(region) == stage]
            yield from _halves(own) if stages <= 2 else [own] * bool(own)
        if self.problem.options.recompute != "auto":
            yield from _halves(group) if stages == 1 else [group]

    def _shares(self, choices: Choices, goal: Goal) -> dict[tuple[Value, bool], float]:
        """Loops are looked for under each node's simplest strategy, which in the second round is its only one."""
        if goal.chunks == 1:
            return {}
        key = tuple(choices[node][0] for node in self.problem.blocks.count)
        if key not in self._shrinkable:
            simplest = Decisions(self.problem.mesh, {node: strategies[0] for node, strategies in choices.items()})
            self._shrinkable[key] = self._chunker.shrinkable(simplest)
        return {value: 1 / min(most, goal.chunks) for value, most in self._shrinkable[key].items()}

    def _solve(self, twins: Twins, choices: Choices, goal: Goal, exact: bool) -> Solution:
        recomputes = goal.cap is not None or (exact and bool(self.problem.costs.fused))
        program = IntegerProgram(self.problem, self._restrictions, twins, choices, recomputes, exact, goal.overlap)
        objective = (program.time + program.preference) * (1 / program.least_time)
        liveness, gap = None, GAP
        if goal.cap is not None:
            liveness, excess = Liveness(program, self._shares(choices, goal)), program.model.variable()
            graph = self.problem.graph
            everything = sum(value.type.nbytes for value in graph.producer) / math.prod(self.problem.mesh)
            # Measured in parts of a cap that is far out of reach, sizes would be too large for the solver's arithmetic.
            unit = (max(goal.cap, everything / 1e4) if goal.cap else everything) / 1e3
            liveness.limit(ONE * (goal.cap / unit) + excess, goal.margins or [0] * (len(graph.phases) + 1), unit)
            # The cap is soft, so that there is always a solution. The first round's may be a little over.
            steepness = 1 if exact or self.problem.is_small else 0.1
            objective, gap = (
                (objective + excess * steepness, CAPPED_GAP) if goal.cap else (objective * 1e-2 + excess, SMALLEST_GAP)
            )
        values, gap = program.model.minimize((objective + program.penalty * 1e4) * 100, gap)
        peaks = tuple(liveness.peaks(values)) if liveness else ()
        seconds = objective.at(values) * program.least_time * self.problem.microbatches / self.problem.stages
        return Solution(program.decisions(values), gap, seconds, peaks)


def _fastest(*candidates: Checked | None) -> Checked | None:
    return min(filter(None, candidates), key=lambda checked: checked.timing.total, default=None)


def _margins(checked: Checked) -> tuple[float, ...]:
    return tuple(real - counted for real, counted in zip(checked.footprint.phases, checked.solution.peaks, strict=True))


def _nests(regions: int) -> tuple[range, ...]:
    """Runs that shorten towards the end, as each earlier one leaves an input behind. The last run needs no replay."""
    spans, start, length = [], 1, math.isqrt(2 * regions)
    while length > 1 and start + length < regions - 1:
        spans.append(range(start, start + length - 1))
        start, length = start + length, length - 1
    return tuple(spans)


def _halves(group: Sequence[int]) -> Iterator[Sequence[int]]:
    """Runs of a half, a quarter and so on, from which any number of the regions can be made up."""
    while group:
        yield group[: (half := max(1, len(group) // 2))]
        group = group[half:]
