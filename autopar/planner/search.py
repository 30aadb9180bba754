"""The search: one loop over the candidates, which always works on the one that may still be the fastest.

Each candidate has a hopeful step time, its *bound*. Working on it replaces that by a better one, at a greater cost:

    estimate    a formula (estimate.py), corrected by what has been solved on the same mesh (bounds.py)
    time        the integer program without the cap, whose plan is timed
    relax       its first round under the cap
    fit         the second round, the chunk loops and the simulation (fit.py), which give a plan
    refine      the same for other goals: fewer chunks, no overlap, other strategies

The loop ends when no bound is below the best plan's time. The best few plans then get staggered loops (staggering.py).
The thresholds are below.
"""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from autopar.errors import CannotSplit, InfeasibleError, UsageError
from autopar.garbage import collecting_seldom, with_room_for_frames
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Node
from autopar.ir.mesh import with_stages
from autopar.ir.plan import CandidateEntry
from autopar.ir.units import show_bytes
from autopar.passes.traced import Traced
from autopar.planner.baselines import baselines
from autopar.planner.bounds import Bounds
from autopar.planner.candidates import Candidate, candidates
from autopar.planner.constraints import Constraints
from autopar.planner.describe import describe, rounded
from autopar.planner.estimate import Estimator
from autopar.planner.evaluator import Evaluation, Evaluator, problem_for, simulator_for
from autopar.planner.fit import Fitter
from autopar.planner.plan import Plan
from autopar.planner.smallest import from_the_smallest, refusal
from autopar.planner.staggering import least_seconds, with_staggered_loops
from autopar.planner.workload import workload_of

log = logging.getLogger("autopar")

HANDICAPS = (1, 1.015, 1.02)
"""Factors on a candidate's time: with neither, one or both of microbatches or stages, and offload, unasked."""
MOVING_STATE = 1.25
"""The handicap of more offload once a model has a plan, and so its state has a place."""
LEAST_GAIN = 0.005
"""A candidate is worked on only if it may save this share of the best plan's time."""
BEHIND = 1.01
"""Where a plan without offload is this much slower than its bound, the one with offload is expected to be too."""
STAYS_BEHIND = 0.25
"""Apart from its loops' cost, this share of what a plan is behind its bound is expected to outlast refining."""
OUT_OF_REACH = 1.25
"""If the integer program counts this many times the cap, the simulation will not find less than the cap."""
MAY_FIT_FREELY = 1.5
"""The plan without a cap is simulated only if its estimated peak is below this many times the cap."""
RELAXED_NODES, MOST_RELAXED = 3000, 24
"""Limits on relaxing: the distinct nodes of all first rounds together, and the number of candidates."""
FITTED_NODES, LEAST_FITTED, MOST_FITTED = 1200, 2, 8
"""Once there is a plan, FITTED_NODES over the distinct nodes more candidates are fitted, within these limits."""
MOST_STAGGERED = 3
"""How many of the best plans may get staggered loops."""


@with_room_for_frames
@collecting_seldom()
def search(
    traced: Traced, constraints: Constraints, strategies: Mapping[Node, Strategy] | None = None, compares: bool = False
) -> Plan:
    """The fastest plan within the cap. Raises InfeasibleError if there is none.

    Given `strategies`, it chooses only what to recompute and chunk. With `compares`, the plan also lists hand-written
    layouts as baselines.
    """
    hardware = constraints.hardware
    if constraints.options.precision == "fp8" and hardware.device == "cuda" and not hardware.float8_flops:
        raise UsageError(
            f"precision='fp8' needs a GPU with float8 matmuls, such as an H100, and {hardware.name} has none"
        )
    state = _Search(traced, constraints, strategies)
    best = state.run()
    return replace(
        describe(best),
        candidates=state.entries(),
        unsplit=state.unsplit,
        baselines=baselines(best, state.fitter) if compares else (),
    )


def search_or_smallest(traced: Traced, constraints: Constraints) -> Plan:
    """As `search`, but if nothing fits the cap, the plan for the least cap that does."""
    try:
        return search(traced, constraints)
    except InfeasibleError as error:
        return search(traced, constraints.with_options(memory=error.min_memory))


@dataclass(eq=False)
class _Trial:
    """What the search knows of one candidate."""

    candidate: Candidate
    handicap: float
    twin: "_Trial | None" = None
    """The one whose candidate differs only in whether it offloads."""
    uncapped: float | None = None
    """Its seconds if there were no cap, once they are known."""
    relaxed: float | None = None
    """Its bound in seconds, once the first round under the cap has given one."""
    is_fitted: bool = False
    result: Evaluation | None = None
    host_need: int | None = None
    """If its smallest plan lacks only the host's memory: the bytes of that which would do."""
    outcome: str = ""
    """Empty for as long as the candidate is open."""


class _Search:
    """The state of one search: a trial for each candidate, and the best of them so far."""

    def __init__(self, traced: Traced, constraints: Constraints, strategies: Mapping[Node, Strategy] | None) -> None:
        self._traced, self._constraints, self._strategies, self._cap = traced, constraints, strategies, constraints.cap
        alone = problem_for(traced, constraints, (1,))
        workload, shards_state = workload_of(alone), constraints.options.strategy != "ddp"
        self._estimator = Estimator(workload, alone.hardware, shards_state, traced.has_its_loss)
        self._bounds = Bounds(self._estimator, self._cap)

        listed = candidates(traced, constraints, workload)
        if strategies:
            listed = [each for each in listed if not each.is_split and each.strategy == "auto"]
        must_split = all(each.is_split for each in listed)
        self._trials = [_Trial(each, self._handicap(each, must_split)) for each in listed]
        by_candidate = {trial.candidate: trial for trial in self._trials}
        for trial in self._trials:
            trial.twin = by_candidate.get(replace(trial.candidate, offloads=not trial.candidate.offloads))
        self._best: _Trial | None = None
        self.unsplit = ""
        """Why the step cannot have microbatches or stages, once that has been tried."""

        self._simulator = functools.cache(functools.partial(simulator_for, constraints))
        self._fitters: dict[Candidate, Fitter] = {}
        self._nodes = len(alone.blocks.count)
        self._fits_left = min(MOST_FITTED, max(LEAST_FITTED, FITTED_NODES // self._nodes))

    def run(self) -> Evaluation:
        """The best plan. Raises the error for the smallest, if none fits."""
        while trial := min(filter(self._is_promising, self._trials), key=self._priority, default=None):
            trial.outcome = self._reason_to_skip(trial)
            if not trial.outcome:
                self._work_on(trial)
        for trial in (trial for trial in self._trials if not trial.outcome):
            if trial.is_fitted:
                self._finish(trial, trial.result)
            else:
                trial.outcome = self._lack_of_room(trial.candidate) or "skipped: it cannot be faster"
        self._stagger()
        if self._best and self._best.result:
            self._best.outcome = "chosen"
            return self._best.result
        if (smallest := self._smallest()) is None:
            raise CannotSplit(f"the call cannot run as {self._trials[0].candidate.stages} stages: {self.unsplit}")
        raise refusal(smallest, min((trial.host_need for trial in self._trials if trial.host_need), default=None))

    def fitter(self, candidate: Candidate) -> Fitter:
        """Raises CannotSplit if the step cannot have the candidate's microbatches or stages."""
        if (key := _problem_of(candidate)) not in self._fitters:
            evaluator = Evaluator.of(self._traced, self._constraints, key, self._simulator(key.mesh))
            if self._strategies:
                evaluator = evaluator.with_problem(replace(evaluator.problem, strategies=self._strategies))
            self._fitters[key] = Fitter(evaluator)
        return self._fitters[key]

    def entries(self) -> tuple[CandidateEntry, ...]:
        """The candidates for the plan to list: those that gave a plan first, then the others, each by their time."""
        entries = map(self._entry, self._trials)
        return tuple(sorted(entries, key=lambda x: (x.outcome != "chosen", not x.step_time, x.step_time or x.estimate)))

    def _work_on(self, trial: _Trial) -> None:
        """Take the trial's next step."""
        candidate, to_beat = trial.candidate, self._to_beat() / trial.handicap
        try:
            fitter = self.fitter(candidate)
        except CannotSplit as error:
            self.unsplit, trial.outcome = str(error), f"skipped: {error}"
            return
        if candidate.is_smallest:
            self._begin_fitting(trial)
            result, trial.host_need = from_the_smallest(fitter, candidate.offloads, to_beat)
            self._finish(trial, result)
        elif trial.uncapped is None:
            log.info("solving for %s", self._entry(trial))
            trial.uncapped = fitter.fastest.seconds
            self._bounds.note_time(candidate, trial.uncapped)
        elif trial.relaxed is None:
            self._relax(trial, fitter)
        elif not trial.is_fitted:
            self._begin_fitting(trial)
            self._record(trial, fitter.fit(candidate.offloads, to_beat))
        else:
            self._finish(trial, fitter.refined(candidate.offloads, to_beat))

    def _relax(self, trial: _Trial, fitter: Fitter) -> None:
        candidate, fastest = trial.candidate, fitter.fastest
        if self._estimator.most_memory(candidate) < MAY_FIT_FREELY * self._cap and fastest.fits:
            trial.relaxed = fastest.seconds
            self._finish(trial, fastest)
            return
        solution = fitter.relaxed(candidate.offloads)
        trial.relaxed = fitter.expected_seconds(solution)
        if (peak := max(solution.peaks)) > OUT_OF_REACH * self._cap:
            self._bounds.note_too_large(candidate, peak)
            trial.outcome = f"does not fit: it needs about {show_bytes(peak)}"

    def _begin_fitting(self, trial: _Trial) -> None:
        log.info("fitting %s into %s", self._entry(trial), show_bytes(self._cap))
        trial.is_fitted = True
        if self._best:
            self._fits_left -= 1

    def _stagger(self) -> None:
        """Give staggered loops to the best plan, and to those of the next best that they may put ahead of it."""
        fitting = [(trial, trial.result) for trial in self._trials if trial.result and trial.result.fits]
        for trial, result in sorted(fitting, key=lambda pair: pair[1].seconds * pair[0].handicap)[:MOST_STAGGERED]:
            if least_seconds(result) * trial.handicap < self._to_beat():
                self._record(trial, with_staggered_loops(result))

    def _record(self, trial: _Trial, result: Evaluation | None) -> None:
        trial.result = result
        if result and result.fits and result.seconds * trial.handicap < self._to_beat():
            self._best = trial

    def _finish(self, trial: _Trial, result: Evaluation | None) -> None:
        self._record(trial, result)
        trial.outcome = "no better"
        if result and not result.fits:
            trial.outcome = "does not fit" if result.fits_the_host else "does not fit the host's memory"
            if not trial.candidate.is_smallest:
                self._bounds.note_too_large(trial.candidate, result.peak)

    def _is_promising(self, trial: _Trial) -> bool:
        if trial.outcome:
            return False
        seconds, result = self._bound(trial), trial.result
        if result and result.fits and trial is not self._best:
            seconds += STAYS_BEHIND * max(0.0, result.seconds - result.timing.kinds["chunking"] - seconds)
        return seconds * trial.handicap <= self._to_beat() * (1 - LEAST_GAIN)

    def _priority(self, trial: _Trial) -> tuple[bool, float, float]:
        """The lowest bound comes first. What cannot fit by its state alone comes last, the smallest first.

        Refining seldom gets a plan to its bound, so it counts as going half the way.
        """
        if (state := self._estimator.state(trial.candidate)) > self._cap:
            return True, state, self._estimator.activation_share(trial.candidate)
        seconds = self._bound(trial)
        if trial.result and trial.result.fits:
            seconds = (seconds + trial.result.seconds) / 2
        return False, seconds * trial.handicap, 0

    def _bound(self, trial: _Trial) -> float:
        """The seconds that the trial can be hoped to reach, by its own steps so far and its twin's."""
        candidate, twin = trial.candidate, trial.twin or trial
        if trial.relaxed is None:
            seconds = self._bounds.seconds(candidate)
            if twin.relaxed and twin.candidate.offloads:
                # That one may do all that this one may. Half of what the formula has it gain is believed.
                seconds = max(seconds, twin.relaxed + (seconds - self._bounds.seconds(twin.candidate)) / 2)
            return max(seconds, trial.uncapped or 0)
        if candidate.offloads and not trial.is_fitted and twin.relaxed and twin.result and twin.result.fits:
            return trial.relaxed * min(BEHIND, twin.result.seconds / twin.relaxed)
        return trial.relaxed

    def _to_beat(self) -> float:
        return self._best.result.seconds * self._best.handicap if self._best and self._best.result else math.inf

    def _handicap(self, candidate: Candidate, must_split: bool) -> float:
        if candidate.offloads and self._constraints.committed:
            return MOVING_STATE
        return HANDICAPS[[candidate.is_split and not must_split, candidate.offloads].count(True)]

    def _reason_to_skip(self, trial: _Trial) -> str:
        """Empty if there is none."""
        candidate = trial.candidate
        if trial.is_fitted:
            return ""
        if candidate.is_smallest and not self._best:
            # Until something fits, these are solved even if they do not, for the error to say what would.
            state, smallest = self._estimator.state(candidate), self._smallest()
            is_larger = smallest and smallest.fits_the_host and state > smallest.peak
            return f"skipped: its state alone is {show_bytes(state)}" if is_larger else ""
        if candidate.is_smallest and candidate.is_split:
            return "skipped: another plan fits, and microbatches cannot nest"
        if reason := self._lack_of_room(candidate):
            return reason
        if not self._fits_left or not (candidate.is_smallest or self._may_relax(candidate)):
            return "skipped: enough candidates were solved"
        return ""

    def _lack_of_room(self, candidate: Candidate) -> str:
        """The reason to skip a candidate that cannot fit. Empty for one that may."""
        least = self._estimator.state(candidate) if candidate.is_smallest else self._bounds.memory(candidate)
        return f"skipped: it needs about {show_bytes(least)}" if least > self._cap else ""

    def _may_relax(self, candidate: Candidate) -> bool:
        """Whether there is effort left for it. There always is for the first, and for the first without stages."""
        begun = self._fitters.keys()
        if _problem_of(candidate) in begun or all(each.stages > 1 and candidate.stages == 1 for each in begun):
            return True
        programs = (max(1, 2 * sum(size > 1 for size in each.mesh) - 1) for each in (*begun, candidate))
        return len(begun) < MOST_RELAXED and self._nodes * sum(programs) <= RELAXED_NODES

    def _smallest(self) -> Evaluation | None:
        results = (trial.result for trial in self._trials if trial.candidate.is_smallest and trial.result)
        return min(results, key=lambda each: (not each.fits_the_host, each.peak), default=None)

    def _entry(self, trial: _Trial) -> CandidateEntry:
        candidate, result = trial.candidate, trial.result
        return CandidateEntry(
            mesh=with_stages(candidate.mesh, candidate.stages),
            stages=candidate.stages,
            microbatches=candidate.microbatches,
            schedule=candidate.schedule,
            keeps_activations=candidate.keeps_activations,
            strategy=candidate.strategy,
            offloads=candidate.offloads,
            is_smallest=candidate.is_smallest,
            estimate=rounded(self._bound(trial)),
            step_time=rounded(result.seconds) if result else None,
            peak_memory=result.peak if result else None,
            outcome=trial.outcome,
        )


def _problem_of(candidate: Candidate) -> Candidate:
    """Equal for candidates that differ only in their goal. They share a fitter, and so all that it has solved."""
    return replace(candidate, offloads=False, is_smallest=candidate.is_smallest and candidate.stages > 1)
