"""Solving the integer program so that the emitted code, as simulated, fits the cap.

A solve has two stages. The first picks the strategies, knowing what recomputation can save; on a mesh of several
axes it takes one axis at a time. The second fixes them and decides, exactly, what each block recomputes and holds.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from autopar.analysis.memory import Footprint
from autopar.analysis.timing import time_step
from autopar.errors import InfeasibleError
from autopar.ir.decisions import Decisions, Strategy
from autopar.ir.graph import Node, Value
from autopar.ir.hardware import PRESETS
from autopar.ir.units import show_bytes
from autopar.solver.choices import Choices, Chooser
from autopar.solver.chunks import Chunker, Shrinkable
from autopar.solver.ilp import Program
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

Simulate = Callable[[Decisions], Footprint]


@dataclass(frozen=True)
class Goal:
    cap: float | None = None
    """None: the least time, whatever the memory. 0: the least memory."""
    chunks: int = 1
    """How many chunks the program counts on, wherever a loop is possible. The loops themselves come afterwards."""
    margins: tuple[float, ...] = ()
    """For each stage, the bytes that the simulation found beyond the program's row."""


@dataclass(frozen=True)
class Solution:
    decisions: Decisions
    time: float
    gap: float
    peaks: tuple[float, ...] = ()
    """Of each stage, as the program counts them."""


def solve(problem: Problem, cap: int, simulate: Simulate) -> Solution:
    search = Search(problem, simulate)
    goal = Goal(cap, search.chunks)
    least = sum(node.results[0].type.nbytes for node in problem.graph.parameters.values()) / math.prod(problem.mesh)
    if cap >= least:
        log.info("solving")
        fastest = search.recompute(search.shard(Goal()), Goal())
        if simulate(fastest.decisions).peak <= cap:
            return fastest
        log.info("solving under the cap of %s", show_bytes(cap))
        found, goal = search.fit(search.shard(goal), goal)
        if found:
            return search.or_without_loops(found, cap)

    log.info("looking for the smallest plan")
    # With fixed rates, the smallest plan is the same on every machine.
    anywhere = replace(problem, hardware=replace(PRESETS["h100"], device=problem.hardware.device))
    smallest, footprint = Search(anywhere, simulate).smallest()
    if footprint.peak > cap:
        raise InfeasibleError(
            f"no plan fits in {show_bytes(cap)} per device. The smallest needs {show_bytes(footprint.peak)}"
            f" (memory={footprint.peak}): {footprint}.",
            footprint.peak,
        )
    if cap < 1.01 * footprint.peak:
        return smallest
    log.info("solving again, with the margins that the simulation found")
    return search.fit(search.shard(goal), goal)[0] or search.fit(smallest, Goal(cap, search.chunks))[0] or smallest


class Search:
    def __init__(self, problem: Problem, simulate: Simulate) -> None:
        self._problem = problem
        self._simulate = simulate
        self._restrictions = Restrictions(problem)
        self._chooser = Chooser(problem, self._restrictions)
        self._chunker = Chunker(problem)
        self._shrinkable: dict[tuple[Strategy, ...], Shrinkable] = {}
        self.chunks = CHUNKS if problem.options.recompute == "auto" else 1

    def or_without_loops(self, found: Solution, cap: int) -> Solution:
        """The program takes loops to be free. Where they turn out not to be, plans without them get a try."""
        problem = self._problem
        if (
            time_step(problem.graph, found.decisions, problem.costs, problem.options).kinds["chunking"]
            < 0.05 * found.time
        ):
            return found
        other = self.fit(self.shard(Goal(cap)), Goal(cap))[0]
        return other if other and other.time < found.time else found

    def smallest(self) -> tuple[Solution, Footprint]:
        goal, found = Goal(0, self.chunks**2), []
        sharded = self.shard(goal)
        for _ in range(2):
            solution = self.recompute(sharded, goal)
            found.append(self._chunk(solution, goal, self._floor(solution) * 1.005 if goal.chunks > 1 else 0))
            goal = replace(goal, margins=_margins(*found[-1]))
        return min(found, key=lambda pair: pair[1].peak)

    def _floor(self, solution: Solution) -> float:
        """The peak that the finest chunks would leave."""
        peaks = self._simulate(solution.decisions).stages
        savings = self._chunker.savings(
            solution.decisions, [i for i, peak in enumerate(peaks[:-1]) if peak > peaks[-1]]
        )
        return max(peak - savings.get(stage, 0) for stage, peak in enumerate(peaks))

    def fit(self, sharded: Solution, goal: Goal) -> tuple[Solution | None, Goal]:
        """The fastest plan with these strategies that the simulation accepts, and the goal as corrected."""
        cap = goal.cap
        assert cap
        fitting: list[Solution] = []
        for attempt in range(CORRECTIONS):
            solution, footprint = self._chunk(self.recompute(sharded, goal), goal, cap)
            margins = _margins(solution, footprint)
            if footprint.peak <= cap:
                fitting.append(solution)
                if attempt or footprint.peak > 0.97 * cap or solution.decisions.chunkings:
                    break
            elif attempt:  # from here on margins only grow, so the attempts cannot go round in a circle
                margins = tuple(max(pair) for pair in zip(margins, goal.margins, strict=True))
                if max(map(sum, zip(solution.peaks, goal.margins, strict=True))) > 1.001 * cap:
                    break
            goal = replace(goal, margins=margins)
        return min(fitting, key=lambda solution: solution.time, default=None), goal

    def _chunk(self, solution: Solution, goal: Goal, cap: float) -> tuple[Solution, Footprint]:
        """Add the loops that bring each stage within `cap`, as far as that goes."""
        best = solution, self._simulate(solution.decisions)
        excess, footprint = [0.0] * len(best[1].stages), best[1]
        for _ in range(3 if goal.chunks > 1 else 0):
            if max(footprint.stages[:-1]) <= cap:
                break
            excess = [old + max(0, peak - cap) for old, peak in zip(excess, footprint.stages, strict=True)]
            decisions, seconds = self._chunker.lower(solution.decisions, excess)
            before, footprint = footprint, self._simulate(decisions)
            if footprint.peak <= best[1].peak:
                best = replace(solution, decisions=decisions, time=solution.time + seconds), footprint
            if footprint == before:
                break
        return best

    def shard(self, goal: Goal) -> Solution:
        mesh = self._problem.mesh
        axes = [axis for axis, size in enumerate(mesh) if size > 1]
        if len(axes) < 2 or self._problem.is_small:
            choices = self._chooser.along(axes, {})
            if len(axes) < 2 or sum(len(choices[node]) for node in self._problem.blocks.count) <= WHOLE_SPACE:
                return self._solve(self._problem.blocks, choices, goal, exact=False)
        current: Mapping[Node, Strategy] = {}
        for turn, axis in enumerate([*axes, *axes[:-1]]):
            # The axes that have yet to get a turn can be counted on to divide the memory.
            later = math.prod(mesh[other] for other in axes[turn + 1 :])
            relaxed = replace(goal, cap=goal.cap and goal.cap * later)
            solution = self._solve(self._problem.blocks, self._chooser.along([axis], current), relaxed, exact=False)
            if solution.decisions.strategies == current and turn >= len(axes):
                break
            current = solution.decisions.strategies
        return solution

    def recompute(self, sharded: Solution, goal: Goal) -> Solution:
        twins = self._problem.blocks
        if goal.cap:
            twins = Twins(self._problem.graph, [part for group in twins.groups.values() for part in _halves(group)])
        choices = {node: [strategy] for node, strategy in sharded.decisions.strategies.items()}
        solution = self._solve(twins, choices, goal, exact=True)
        return replace(solution, gap=max(solution.gap, sharded.gap))

    def _shares(self, choices: Choices, goal: Goal) -> dict[tuple[Value, bool], float]:
        """Loops are looked for under each node's simplest strategy, which in the second stage is its only one."""
        if goal.chunks == 1:
            return {}
        key = tuple(choices[node][0] for node in self._problem.blocks.count)
        if key not in self._shrinkable:
            simplest = Decisions(self._problem.mesh, {node: strategies[0] for node, strategies in choices.items()})
            self._shrinkable[key] = self._chunker.shrinkable(simplest)
        return {value: 1 / min(most, goal.chunks) for value, most in self._shrinkable[key].items()}

    def _solve(self, twins: Twins, choices: Choices, goal: Goal, exact: bool) -> Solution:
        recomputes = goal.cap is not None or (exact and bool(self._problem.costs.fused))
        program = Program(self._problem, self._restrictions, twins, choices, recomputes, exact)
        objective = (program.time + program.preference) * (1 / program.least_time)
        liveness, gap = None, GAP
        if goal.cap is not None:
            liveness, excess = Liveness(program, self._shares(choices, goal)), program.model.variable()
            graph = self._problem.graph
            unit = (
                goal.cap or sum(value.type.nbytes for value in graph.producer) / math.prod(self._problem.mesh)
            ) / 1e3
            liveness.limit(ONE * (goal.cap / unit) + excess, goal.margins or [0] * (len(graph.stages) + 1), unit)
            # The cap is soft, so that there is always a solution. The first stage's may be a little over.
            steepness = 1 if exact or self._problem.is_small else 0.1
            objective, gap = (
                (objective + excess * steepness, CAPPED_GAP) if goal.cap else (objective * 1e-2 + excess, SMALLEST_GAP)
            )
        values, gap = program.model.minimize((objective + program.penalty * 1e4) * 100, gap)
        peaks = tuple(liveness.peaks(values)) if liveness else ()
        return Solution(program.decisions(values), program.time.at(values), gap, peaks)


def _margins(solution: Solution, footprint: Footprint) -> tuple[float, ...]:
    return tuple(real - counted for real, counted in zip(footprint.stages, solution.peaks, strict=True))


def _halves(group: Sequence[int]) -> Iterator[Sequence[int]]:
    """Runs of a half, a quarter and so on, from which any number of the regions can be made up."""
    while group:
        yield group[: (half := max(1, len(group) // 2))]
        group = group[half:]
