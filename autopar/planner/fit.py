"""Solving one candidate so that its emitted code, as simulated, fits the cap.

The integer program's count of memory is close, and the simulation's is exact. So a solution gets its chunk loops and is
simulated; each phase's difference, and the host's, becomes a margin in the program; and the second round is solved
again.
"""

import logging
import math
from dataclasses import replace
from functools import cached_property

from autopar.ir.decisions import Decisions
from autopar.ir.units import show_bytes
from autopar.planner.chunks import Chunker
from autopar.planner.evaluator import Evaluation, Evaluator, best_of
from autopar.solver.rounds import Goal, Solution, Solver

log = logging.getLogger("autopar")

CHUNKS = 12
"""How many chunks the integer program counts on. A loop may really have up to about the square of this."""
CORRECTIONS = 4
"""How often the second round is solved for one goal, at most."""
CUSHION = 0.003
"""After each correction that was not enough, the program aims this share of the cap lower."""
FULL = 0.97
"""A first solution that uses this share of the cap is not corrected for the rest."""
NEAR = 1.15
"""If a plan passes the cap by less than this factor, other strategies may bring it under."""
HOPELESS = 1.5
"""If it passes the cap by more than this factor, nothing else is tried."""
COSTLY_LOOPS, FEWER_CHUNKS = 0.01, (3, 1)
"""The program takes loops to be free. While they cost this share of the step, it counts on fewer chunks."""
SAME = 1.0005
"""Two solutions whose times are within this factor are taken to be one."""
WORTH_SOLVING = 1.005
"""A plan without overlap is solved only if its bound is better by this factor."""
COSTLY_LOSS_LOOP = 0.03
"""If the loop around a fused loss costs this share of the step, only a cap brings it in."""


class Fitter:
    """Finds the plans of one evaluator's problem."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.problem, self.cap = evaluator, evaluator.problem, evaluator.constraints.cap
        self.chunker = Chunker(self.problem)
        self.solver = Solver(self.problem, self.chunker.shrinkable)
        self.chunks = CHUNKS if self.problem.options.recompute == "auto" else 1
        self._fitted: dict[bool, Evaluation | None] = {}
        self._refined: dict[bool, Evaluation | None] = {}
        self._margins: dict[tuple[bool, int], tuple[float, ...]] = {}
        """The latest for each kind of goal, which the next such goal starts from."""

    def goal(self, offloads: bool) -> Goal:
        return Goal(self.cap, self.chunks, overlap=math.prod(self.problem.mesh) > 1, offloads=offloads)

    @cached_property
    def fastest(self) -> Evaluation:
        """The best plan if there were no cap. No other plan of this problem is faster."""
        free = replace(self.goal(offloads=False), cap=None, chunks=1)
        solution = self.solver.recompute(self.solver.shard(free), free)
        looped = self.with_loops(solution, math.inf)
        is_costly = looped.decisions.chunkings and looped.timing.kinds["chunking"] > COSTLY_LOSS_LOOP * looped.seconds
        return looped.but(replace(looped.decisions, chunkings=())) if is_costly else looped

    def relaxed(self, offloads: bool) -> Solution:
        """The first round under the cap, which shows for little work what `fit` will reach."""
        solution = self.solver.shard(goal := self.goal(offloads))
        if max(solution.peaks) > 1.01 * self.cap and solution.is_held_up_by_chunks:
            return self.solver.shard(replace(goal, chunks=self.chunks**2))
        return solution

    def expected_seconds(self, solution: Solution) -> float:
        """The program's own count leaves out bubbles and some overheads. `fastest` shows how much those add."""
        return self.fastest.seconds * max(1.0, solution.seconds / (self.fastest.solution.seconds or math.inf))

    def fit(self, offloads: bool, to_beat: float = math.inf) -> Evaluation | None:
        """The fastest plan within the cap, or else the smallest that it saw. None if all are slower than `to_beat`."""
        if offloads not in self._fitted:
            goal = self.goal(offloads)
            self._fitted[offloads] = self.corrected(self.solver.shard(goal), goal, to_beat)
        return self._fitted[offloads]

    def refined(self, offloads: bool, to_beat: float = math.inf) -> Evaluation | None:
        """The best of `fit`'s plan and those with fewer chunks, without overlap, or with other strategies."""
        if offloads not in self._refined:
            self._refined[offloads] = self._refine(self.fit(offloads, to_beat), self.goal(offloads), to_beat)
        return self._refined[offloads]

    def corrected(self, sharded: Solution, goal: Goal, to_beat: float = math.inf) -> Evaluation | None:
        """As `fit`, with these strategies and for this goal alone."""
        found, previous, kind = None, None, (goal.overlap, goal.chunks)
        goal = replace(goal, margins=goal.margins or self._margins.get(kind, ()))
        for attempt in range(CORRECTIONS):
            solution = self.solver.recompute(sharded, goal)
            if self.expected_seconds(solution) > 1.01 * to_beat:
                break
            if attempt and _counted_peak(solution, goal) > NEAR * self.cap:
                break
            if found and found.fits and solution.decisions == previous:
                break
            previous = solution.decisions
            evaluation = self.with_loops(solution, self.cap)
            log.info("a plan needs %s, with a gap of %.1f%%", show_bytes(evaluation.peak), 100 * solution.gap)
            found, margins = best_of(found, evaluation), margins_of(evaluation)
            if not evaluation.fits_the_host:
                goal = replace(goal, host_margin=max(goal.host_margin, evaluation.footprint.host - solution.host))
            if evaluation.peak <= self.cap:
                if evaluation.fits_the_host and (attempt or evaluation.peak > FULL * self.cap):
                    break
            elif attempt:
                if _counted_peak(solution, goal) > 1.001 * self.cap:
                    break  # the program itself found nothing smaller
                # From here on margins only grow, so the attempts cannot go round in a circle.
                margins = tuple(map(max, margins, goal.margins))
                goal = replace(goal, cap=self.cap * (1 - CUSHION * attempt))
            goal = replace(goal, margins=margins)
            self._margins[kind] = margins
        return found

    def with_loops(self, solution: Solution, cap: float) -> Evaluation:
        """The solution with the loops that bring each phase within `cap`, as far as that goes."""
        unlooped = self.quieted(replace(solution.decisions, chunkings=()), cap)
        start = self.evaluator(replace(solution, decisions=unlooped))
        excess = [0.0] * (len(self.problem.graph.phases) + 1)
        best = latest = start.but(self.chunker.with_loops(start.decisions, excess))
        for attempt in range(4 if self.chunks > 1 and cap < math.inf else 0):
            peaks = latest.footprint.phases
            if max(peaks[:-1]) <= cap:
                break
            # The chunker starts from no loops at all, and even the first plan may have one around its loss.
            levels = start.footprint.phases if not attempt and latest.decisions.chunkings else peaks
            excess = [
                x + level - cap if peak > cap else x for x, peak, level in zip(excess, peaks, levels, strict=True)
            ]
            before, latest = latest, start.but(self.chunker.with_loops(start.decisions, excess))
            if latest.peak <= best.peak:
                best = latest
            if latest.footprint == before.footprint:
                break
        return best

    def quieted(self, decisions: Decisions, cap: float) -> Decisions:
        """The decisions with offloaded tensors travelling only during the phases that have room for them."""
        busy = replace(decisions, offload=replace(decisions.offload, quiet=frozenset()))
        if not (busy.offload.parameters or busy.offload.activations) or cap == math.inf:
            return busy
        peaks = self.evaluator(Solution(busy)).footprint.phases
        quiet = frozenset(phase for phase, peak in enumerate(peaks[:-1]) if peak > cap)
        return replace(busy, offload=replace(busy.offload, quiet=quiet))

    def _refine(self, found: Evaluation | None, goal: Goal, to_beat: float) -> Evaluation | None:
        if found and found.peak > HOPELESS * self.cap:
            return found

        def also(other: Goal, sharded: Solution | None = None) -> Evaluation | None:
            seconds = min(to_beat, found.seconds) if found and found.fits else to_beat
            return best_of(found, self.corrected(sharded or self.solver.shard(other), other, seconds))

        for chunks in FEWER_CHUNKS if goal.chunks > 1 else ():
            if not (found and found.fits and found.timing.kinds["chunking"] > COSTLY_LOOPS * found.seconds):
                break
            if self.solver.shard(replace(goal, chunks=chunks)).seconds <= SAME * self.solver.shard(goal).seconds:
                continue  # the program did not count on more, and would find the same again
            if (coarser := also(replace(goal, chunks=chunks))) is not found:
                found, goal = coarser, replace(goal, chunks=chunks)
        if goal.overlap and not (found and found.fits and self._is_worth_its_overlap(found, goal)):
            sharded, goal = self.solver.shard(goal), replace(goal, overlap=False)
            found = also(goal, sharded)
        if found and not found.fits and found.peak < NEAR * self.cap:
            found = also(replace(goal, margins=margins_of(found)))
        return found

    def _is_worth_its_overlap(self, found: Evaluation, goal: Goal) -> bool:
        """Whether overlap saves more than all that the cap costs, or its bytes would buy next to nothing."""
        gain = found.but(replace(found.decisions, overlap=False)).seconds - found.seconds
        if gain >= found.seconds - self.fastest.seconds:
            return True
        if found.timing.kinds["chunking"] > COSTLY_LOOPS * found.seconds:  # which the program does not count
            return False
        goal = replace(goal, margins=margins_of(found))
        with_it, without = (self.solver.bound(found.solution, replace(goal, overlap=x)) for x in (True, False))
        return with_it < WORTH_SOLVING * without


def _counted_peak(solution: Solution, goal: Goal) -> float:
    """The integer program's count, with its margins."""
    return max(peak + margin for peak, margin in zip(solution.peaks, goal.margins, strict=True))


def margins_of(evaluation: Evaluation) -> tuple[float, ...]:
    """For each phase, the bytes that the simulation found beyond the integer program's count."""
    pairs = zip(evaluation.footprint.phases, evaluation.solution.peaks, strict=True)
    return tuple(simulated - counted for simulated, counted in pairs)
