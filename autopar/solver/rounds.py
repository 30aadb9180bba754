"""Solving the integer program in two rounds.

The first picks the strategies, knowing what recomputation and offload can save. On a mesh of several axes it takes one
axis at a time. The second fixes the strategies and decides, exactly, what each block recomputes, holds and offloads.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from autopar.ir.decisions import Decisions, Strategy
from autopar.ir.graph import Node, Value
from autopar.solver.choices import Choices, Chooser
from autopar.solver.ilp import IntegerProgram
from autopar.solver.linear import ONE
from autopar.solver.liveness import Liveness
from autopar.solver.offloading import Offloading
from autopar.solver.problem import Problem, Twins
from autopar.solver.restrictions import Restrictions

WHOLE_SPACE = 400
"""Up to this many strategies in all, every axis is solved at once."""
GAP, CAPPED_GAP, SMALLEST_GAP = 1e-4, 4e-3, 2e-2
"""The relative gaps at which a solve stops: without a cap, under one, and in the smallest plan's first round."""
LARGE, OFFLOAD_GAP = 300, 1.5e-2
"""With more distinct nodes than this, the last percent of a plan that offloads takes seconds to find."""
FULL_HOST = 0.95
"""So it does if the first round fills this share of the host's memory, as two caps then pull against each other."""

Shrinkable = dict[tuple[Value, bool], int]
"""For a value in forward (False) or backward (True): the most chunks that a loop can make it in."""


@dataclass(frozen=True)
class Goal:
    """What one solve minimizes, and what it may count on."""

    cap: float | None = None
    """None: the least time, whatever the memory. 0: the least memory."""
    chunks: int = 1
    """How many chunks the program counts on, wherever a loop is possible. The loops themselves come afterwards."""
    margins: tuple[float, ...] = ()
    """For each phase, the bytes that the simulation found beyond the integer program's count."""
    overlap: bool = False
    offloads: bool = False
    """Whether it may offload more than the problem says."""
    host_margin: float = 0
    """As `margins`, for the host's memory."""


@dataclass(frozen=True)
class Solution:
    """Decisions, with the time and memory that the integer program counts for them."""

    decisions: Decisions
    gap: float = 0.0
    seconds: float = 0.0
    peaks: tuple[float, ...] = ()
    """Of each phase, if there was a cap. They may pass it, as the cap is soft."""
    is_held_up_by_chunks: bool = False
    """Of a first round that passes the cap: whether finer chunks would lower its peak."""
    host: float = 0.0
    """The bytes that the fullest stage offloads, if there was a cap."""


class Solver:
    """The two rounds for one problem."""

    def __init__(self, problem: Problem, shrinkable: Callable[[Decisions], Shrinkable]) -> None:
        self.problem, self._shrinkable = problem, shrinkable
        self._restrictions = Restrictions(problem)
        self._chooser = Chooser(problem, self._restrictions)
        self._known: dict[tuple[Strategy, ...], Shrinkable] = {}
        self.shard = functools.cache(self._shard)

    def _shard(self, goal: Goal) -> Solution:
        """The first round. Only the strategies of its decisions count, as blocks may recompute in part."""
        problem, mesh = self.problem, self.problem.mesh
        if problem.strategies:
            return self._solve(problem.blocks, _only(problem.strategies), goal, exact=False)
        axes = [axis for axis, size in enumerate(mesh) if size > 1]
        if len(axes) < 2 or problem.is_small:
            choices = self._chooser.along(axes, {})
            if len(axes) < 2 or sum(len(choices[node]) for node in problem.blocks.count) <= WHOLE_SPACE:
                return self._solve(problem.blocks, choices, goal, exact=False)
        if problem.options.strategy == "tp" and len(axes) > 2:
            axes = [axes[-1], *axes[:-1]]  # so that the heads' leading digit is the last axis's
        current: Mapping[Node, Strategy] = {}
        for turn, axis in enumerate([*axes, *axes[:-1]]):
            # The axes that have yet to get a turn can be counted on to divide the memory.
            later = math.prod(mesh[other] for other in axes[turn + 1 :])
            relaxed = replace(goal, cap=goal.cap and goal.cap * later)
            solution = self._solve(problem.blocks, self._chooser.along([axis], current), relaxed, exact=False)
            if solution.decisions.strategies == current and turn >= len(axes):
                break
            current = solution.decisions.strategies
        return solution

    def recompute(self, sharded: Solution, goal: Goal, blocks_differ: bool = True) -> Solution:
        """The second round, with the strategies of `sharded`."""
        twins = self._parts if goal.cap and blocks_differ else self.problem.blocks
        is_full = sharded.host > FULL_HOST * self.problem.hardware.host_memory
        is_hard = goal.offloads and (is_full or len(self.problem.blocks.count) > LARGE)
        solution = self._solve(twins, _only(sharded.decisions.strategies), goal, exact=True, is_hard=is_hard)
        return replace(solution, gap=max(solution.gap, sharded.gap))

    def bound(self, sharded: Solution, goal: Goal) -> float:
        """The seconds that the second round can hope for with these strategies. Infinite if it passes the cap."""
        solution = self._solve(self.problem.blocks, _only(sharded.decisions.strategies), goal, exact=False)
        peaks = (sum(pair) for pair in zip_longest(solution.peaks, goal.margins, fillvalue=0.0))
        return math.inf if goal.cap and max(peaks) > 1.001 * goal.cap else solution.seconds

    @functools.cached_property
    def _parts(self) -> Twins:
        """Equal regions, in groups that recompute alike. Early stages hold more microbatches, so stages differ."""
        problem, parts = self.problem, list[Sequence[int]]()
        for group in problem.blocks.groups.values():
            if problem.stages == 1:
                parts += _halves(group)
            elif problem.options.recompute != "auto":
                parts.append(group)
            else:
                by_stage = ([x for x in group if problem.stage_of(x) == stage] for stage in range(problem.stages))
                for own in filter(None, by_stage):
                    parts += _halves(own) if problem.stages == 2 else [own]
        return Twins(problem.graph, parts)

    def _shares(self, choices: Choices, goal: Goal) -> dict[tuple[Value, bool], float]:
        """The part of each value that a loop leaves alive. Loops are looked for under each node's simplest strategy."""
        if goal.chunks == 1:
            return {}
        key = tuple(choices[node][0] for node in self.problem.blocks.count)
        if key not in self._known:
            simplest = {node: strategies[0] for node, strategies in choices.items()}
            self._known[key] = self._shrinkable(Decisions(self.problem.mesh, simplest))
        return {value: 1 / min(most, goal.chunks) for value, most in self._known[key].items()}

    def _solve(self, twins: Twins, choices: Choices, goal: Goal, exact: bool, is_hard: bool = False) -> Solution:
        problem = self.problem
        recomputes = goal.cap is not None or (exact and bool(problem.costs.fused))
        program = IntegerProgram(problem, self._restrictions, twins, choices, recomputes, exact, goal.overlap)
        offloading = Offloading(program, goal.offloads)
        time = program.time + offloading.time
        objective, gap, liveness = (time + program.preference) * (1 / program.least_time), GAP, None
        shares = self._shares(choices, goal) if goal.cap is not None else {}
        on_hosts = []
        if goal.cap is not None:
            # The cap is soft, so that there is always a solution.
            liveness, excess = Liveness(program, offloading, shares), program.model.variable()
            # Measured in parts of a cap that is far out of reach, sizes would be too large for the solver's arithmetic.
            unit = (max(goal.cap, problem.all_bytes / 1e4) if goal.cap else problem.all_bytes) / 1e3
            liveness.limit(ONE * (goal.cap / unit) + excess, goal.margins, unit)
            if goal.cap:
                on_hosts = offloading.limit_host(excess, goal.host_margin)
                steepness = 1 if exact or problem.is_small else 0.1  # the first round's may be a little over
                objective, gap = objective + excess * steepness, OFFLOAD_GAP if is_hard else CAPPED_GAP
            else:
                objective, gap = (
                    (objective * 1e-3 + excess, GAP) if exact else (objective * 1e-2 + excess, SMALLEST_GAP)
                )
        values, gap = program.model.minimize((objective + program.penalty * 1e4) * 100, gap)
        decisions = replace(program.decisions(values), offload=offloading.decisions(values))
        seconds = time.at(values) * problem.microbatches / problem.stages
        peaks = tuple(liveness.peaks(values)) if liveness else ()
        host = max((size.at(values) for size in on_hosts), default=0.0)
        solution = Solution(decisions.deferring(problem.options.accumulate), gap, seconds, peaks, host=host)
        if shares and not exact and goal.cap and max(peaks) > 1.01 * goal.cap:
            finest = Liveness(program, offloading, dict.fromkeys(shares, 0.0)).peaks(values)
            return replace(solution, is_held_up_by_chunks=max(finest) < 0.995 * max(peaks))
        return solution


def _only(strategies: Mapping[Node, Strategy]) -> Choices:
    return {node: [strategy] for node, strategy in strategies.items()}


def _halves(group: Sequence[int]) -> Iterator[Sequence[int]]:
    """Runs of a half, a quarter and so on, from which any number of the regions can be made up."""
    while group:
        yield group[: (half := max(1, len(group) // 2))]
        group = group[half:]
