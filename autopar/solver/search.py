"""Solving the integer program so that the emitted code, as simulated, fits the cap.

A solve has two stages. The first picks the strategies, knowing what recomputation can save; on a mesh of several
axes it takes one axis at a time. The second fixes them and decides, exactly, what each block recomputes and holds.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from autopar.analysis.memory import Footprint
from autopar.errors import InfeasibleError
from autopar.ir.decisions import Decisions, Strategy
from autopar.ir.graph import Node
from autopar.ir.hardware import PRESETS
from autopar.ir.units import show_bytes
from autopar.solver.choices import Choices, Chooser
from autopar.solver.ilp import Program
from autopar.solver.linear import ONE
from autopar.solver.liveness import Liveness
from autopar.solver.problem import Problem, Twins
from autopar.solver.restrictions import Restrictions

log = logging.getLogger("autopar")

WHOLE_SPACE = 400
"""Up to this many strategies in all, every axis is solved at once."""
GAP, CAPPED_GAP, SMALLEST_GAP = 1e-4, 4e-3, 1e-2
CORRECTIONS = 4

Simulate = Callable[[Decisions], Footprint]


@dataclass(frozen=True)
class Goal:
    cap: float | None = None
    """None: the least time, whatever the memory. 0: the least memory."""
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
    least = sum(node.results[0].type.nbytes for node in problem.graph.parameters.values()) / math.prod(problem.mesh)
    if cap >= least:
        log.info("solving")
        fastest = search.recompute(search.shard(Goal()), Goal())
        if simulate(fastest.decisions).peak <= cap:
            return fastest
        log.info("solving under the cap of %s", show_bytes(cap))
        if found := search.within(cap):
            return found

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
    return search.fit(smallest, Goal(cap))[0] or smallest


class Search:
    def __init__(self, problem: Problem, simulate: Simulate) -> None:
        self._problem = problem
        self._simulate = simulate
        self._restrictions = Restrictions(problem)
        self._chooser = Chooser(problem, self._restrictions)

    def within(self, cap: int) -> Solution | None:
        goal = Goal(cap)
        for _ in range(2):
            found, goal = self.fit(self.shard(goal), goal)
            if found:
                return found
        return None

    def smallest(self) -> tuple[Solution, Footprint]:
        goal, found = Goal(0), []
        sharded = self.shard(goal)
        for _ in range(2):
            solution = self.recompute(sharded, goal)
            found.append((solution, self._simulate(solution.decisions)))
            goal = Goal(0, _margins(*found[-1]))
        return min(found, key=lambda pair: pair[1].peak)

    def fit(self, sharded: Solution, goal: Goal) -> tuple[Solution | None, Goal]:
        """The fastest recomputation with these strategies that the simulation accepts, and the goal as corrected."""
        assert goal.cap
        fitting: list[Solution] = []
        for attempt in range(CORRECTIONS):
            solution = self.recompute(sharded, goal)
            footprint = self._simulate(solution.decisions)
            margins = _margins(solution, footprint)
            if footprint.peak <= goal.cap:
                fitting.append(solution)
                if attempt or footprint.peak > 0.97 * goal.cap:
                    break
            elif attempt:  # from here on margins only grow, so the attempts cannot go round in a circle
                margins = tuple(max(pair) for pair in zip(margins, goal.margins, strict=True))
                if max(map(sum, zip(solution.peaks, goal.margins, strict=True))) > 1.001 * goal.cap:
                    break
            goal = Goal(goal.cap, margins)
        return min(fitting, key=lambda solution: solution.time, default=None), goal

    def shard(self, goal: Goal) -> Solution:
        mesh = self._problem.mesh
        axes = [axis for axis, size in enumerate(mesh) if size > 1]
        if len(axes) < 2 or self._problem.is_small:
            choices = self._chooser.along(axes, {})
            if len(axes) < 2 or sum(len(choices[node]) for node in self._problem.blocks.count) <= WHOLE_SPACE:
                return self._solve(self._problem.blocks, choices, goal, exact=False)
        current: Mapping[Node, Strategy] = {}
        for turn, axis in enumerate(axes * 2):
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

    def _solve(self, twins: Twins, choices: Choices, goal: Goal, exact: bool) -> Solution:
        recomputes = goal.cap is not None or (exact and bool(self._problem.costs.fused))
        program = Program(self._problem, self._restrictions, twins, choices, recomputes, exact)
        objective = (program.time + program.preference) * (1 / program.least_time)
        liveness, gap = None, GAP
        if goal.cap is not None:
            liveness, excess = Liveness(program), program.model.variable()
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
