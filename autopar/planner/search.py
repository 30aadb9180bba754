"""The search: one loop over the candidates, which always works on the one that may still be the fastest.

Each candidate has a hopeful step time, its *bound*. Working on it replaces that by a better one, at a greater cost:

    estimate    a formula (estimate.py), corrected by what has been solved on the same mesh
    relax       the integer program without the cap, and then its first round under the cap
    fit         the second round, the chunk loops and the simulation (fit.py), which give a plan

The loop ends when no bound is below the best plan's time. All of its thresholds are here.
"""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from autopar.errors import CannotSplit, InfeasibleError, UsageError
from autopar.garbage import collecting_seldom
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Node
from autopar.ir.mesh import Mesh, with_stages
from autopar.ir.plan import CandidateEntry
from autopar.ir.units import show_bytes
from autopar.passes.traced import Traced
from autopar.planner.baselines import baselines
from autopar.planner.candidates import Candidate, candidates
from autopar.planner.constraints import Constraints
from autopar.planner.describe import describe, rounded
from autopar.planner.estimate import Estimator
from autopar.planner.evaluator import Evaluation, Evaluator, problem_for, simulator_for
from autopar.planner.fit import Fitter
from autopar.planner.plan import Plan
from autopar.planner.smallest import from_the_smallest, refusal
from autopar.planner.workload import workload_of

log = logging.getLogger("autopar")

HANDICAPS = (1, 1.015, 1.02)
"""A candidate's time counts this many times over, if it has none, one or both of a split and offload unasked."""
MOVING_STATE = 1.25
"""The handicap of more offload once a model has a plan, and so its state has a place."""
LEAST_GAIN = 0.005
"""A candidate is worked on only if it may save this share of the best plan's time."""
FEWER_MICROBATCHES = 0.97
"""How much of an estimate's correction still holds for a candidate with fewer microbatches."""
OUT_OF_REACH = 1.25
"""If the integer program counts this many times the cap, the simulation will not find less than the cap."""
MAY_FIT_FREELY = 1.5
"""The plan without a cap is simulated only if its estimated peak is below this many times the cap."""
EFFORT, LEAST_SIZE = 3000, 125
"""Candidates are relaxed until their sizes add up to this. A size is the distinct nodes, for each integer program of
the first round, and at least the second number."""
FITS = 1200, 2, 8
"""Once there is a plan, this over the distinct nodes is how many more are fitted, within these two limits."""
ENOUGH = "skipped: enough candidates were solved"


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
    """As `search`, for a cap that is only a wish."""
    try:
        return search(traced, constraints)
    except InfeasibleError as error:
        return search(traced, constraints.with_options(memory=error.min_memory))


@dataclass
class Trial:
    """What the search knows of one candidate."""

    candidate: Candidate
    handicap: float
    estimate: float
    """Seconds, by the formula alone."""
    relaxed: float | None = None
    """Seconds, by the integer program's first round."""
    result: Evaluation | None = None
    outcome: str = ""
    """Empty for as long as the candidate is open."""


Family = tuple[Mesh, int, int, str]
"""The candidates for which the formula errs alike: a stage's mesh, the stages, the virtual stages and the strategy."""


class _Search:
    def __init__(self, traced: Traced, constraints: Constraints, strategies: Mapping[Node, Strategy] | None) -> None:
        self._traced, self._constraints, self._strategies = traced, constraints, strategies
        self._cap, alone = constraints.cap, problem_for(traced, constraints, (1,))
        workload, shards_state = workload_of(alone), constraints.options.strategy != "ddp"
        self._estimator = Estimator(workload, alone.hardware, shards_state, traced.has_its_loss)
        self._trials = [
            Trial(each, self._handicap(each), self._estimator.seconds(each, self._cap))
            for each in candidates(traced, constraints, workload)
            if not (strategies and (each.is_split or each.strategy != "auto"))
        ]
        self._nodes, self._effort_left = len(alone.blocks.count), EFFORT
        self._fits_left = min(FITS[2], max(FITS[1], FITS[0] // self._nodes))
        self._simulator = functools.cache(functools.partial(simulator_for, constraints))
        self._fitters: dict[Candidate, Fitter] = {}
        self._corrections: dict[Family, dict[int, float]] = {}
        """By number of microbatches: a solved candidate's time without a cap, over the formula's."""
        self._too_large: dict[tuple[Family, bool], float] = {}
        """With and without offload: what a candidate needed beside its state, over its share of the activations."""
        self._best: Trial | None = None
        self.unsplit = ""
        """Why the step cannot have microbatches or stages, once that has been tried."""

    def run(self) -> Evaluation:
        while trials := [trial for trial in self._trials if not trial.outcome]:
            trial = min(trials, key=self._priority)
            if self._bound(trial) * trial.handicap > self._to_beat() * (1 - LEAST_GAIN):
                for each in trials:
                    each.outcome = self._reason_to_skip(each) or "skipped: it cannot be faster"
            elif reason := self._reason_to_skip(trial):
                trial.outcome = reason
            else:
                self._work_on(trial)
        if self._best and self._best.result:
            self._best.outcome = "chosen"
            return self._best.result
        if (smallest := self._smallest()) is None:
            raise CannotSplit(f"the call cannot run as {self._trials[0].candidate.stages} stages: {self.unsplit}")
        raise refusal(smallest)

    def entries(self) -> tuple[CandidateEntry, ...]:
        """The candidates for the plan to list: those that gave a plan first, then the others, each by their time."""
        entries = map(self._entry, self._trials)
        return tuple(sorted(entries, key=lambda x: (x.outcome != "chosen", not x.step_time, x.step_time or x.estimate)))

    def _entry(self, trial: Trial) -> CandidateEntry:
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

    def _work_on(self, trial: Trial) -> None:
        candidate = trial.candidate
        try:
            is_new, fitter = _problem_of(candidate) not in self._fitters, self.fitter(candidate)
        except CannotSplit as error:
            self.unsplit, trial.outcome = str(error), f"skipped: {error}"
            return
        to_beat = self._to_beat() / trial.handicap
        if self._best and (candidate.is_smallest or trial.relaxed is not None):
            self._fits_left -= 1
        if candidate.is_smallest:
            log.info("looking for a plan from the least memory: %s", self._entry(trial))
            self._finish(trial, from_the_smallest(fitter, candidate.offloads, to_beat))
        elif trial.relaxed is None:
            log.info("solving for %s", self._entry(trial))
            if is_new:
                self._effort_left -= self._size(candidate)
            self._relax(trial, fitter, to_beat)
        else:
            log.info("fitting %s into %s", self._entry(trial), show_bytes(self._cap))
            self._finish(trial, fitter.fit(candidate.offloads, to_beat))

    def _relax(self, trial: Trial, fitter: Fitter, to_beat: float) -> None:
        candidate, fastest = trial.candidate, fitter.fastest
        corrections = self._corrections.setdefault(_family(candidate), {})
        corrections[candidate.microbatches] = fastest.seconds / (self._estimator.seconds(candidate) or math.inf)
        trial.relaxed = fastest.seconds
        if fastest.seconds >= to_beat:
            return
        if self._estimator.most_memory(candidate) < MAY_FIT_FREELY * self._cap and fastest.fits:
            self._finish(trial, fastest)
            return
        solution = fitter.relaxed(candidate.offloads)
        trial.relaxed = fitter.expected_seconds(solution)
        if (peak := max(solution.peaks)) > OUT_OF_REACH * self._cap:
            self._note_too_large(candidate, peak)
            trial.outcome = f"does not fit: it needs about {show_bytes(peak)}"

    def _finish(self, trial: Trial, result: Evaluation | None) -> None:
        trial.result, trial.outcome = result, "slower"
        if result and not result.fits:
            trial.outcome = "does not fit" if result.fits_the_host else "does not fit the host's memory"
            self._note_too_large(trial.candidate, result.peak)
        elif result and result.seconds * trial.handicap < self._to_beat():
            self._best = trial
        elif result and self._best and self._best.result and result.seconds < self._best.result.seconds:
            trial.outcome = "not enough faster"

    def _priority(self, trial: Trial) -> tuple[bool, float]:
        """What cannot fit by its state alone comes last, and of that the smallest first."""
        state = self._estimator.state(trial.candidate)
        if state > self._cap:
            return True, state + self._estimator.activation_share(trial.candidate)
        return False, self._bound(trial) * trial.handicap

    def _bound(self, trial: Trial) -> float:
        if trial.relaxed is not None:
            return trial.relaxed
        candidate = trial.candidate
        corrections = self._corrections.get(_family(candidate), {})
        factors = (x if count <= candidate.microbatches else x * FEWER_MICROBATCHES for count, x in corrections.items())
        return trial.estimate * min(factors, default=1)

    def _to_beat(self) -> float:
        return self._best.result.seconds * self._best.handicap if self._best and self._best.result else math.inf

    def _reason_to_skip(self, trial: Trial) -> str:
        candidate, estimator = trial.candidate, self._estimator
        least, is_started = estimator.least_memory(candidate), _problem_of(candidate) in self._fitters
        if not self._fits_left:
            return ENOUGH
        if candidate.is_smallest:
            # Until something fits, these must be solved even if they do not, for the error to say what would.
            smallest = None if self._best else self._smallest()
            room = self._cap if self._best else smallest.peak if smallest and smallest.fits_the_host else math.inf
            if self._best and candidate.is_split:
                return "skipped: another plan fits, and microbatches cannot nest"
            return f"skipped: its state alone is {show_bytes(least)}" if least > room else ""
        if trial.relaxed is not None:
            return ""
        if beside := self._too_large.get((_family(candidate), candidate.offloads)):
            least = max(least, estimator.state(candidate) + beside * estimator.activation_share(candidate))
        if least > self._cap:
            return f"skipped: it needs about {show_bytes(least)}"
        is_first = candidate.stages == 1 and all(each.stages > 1 for each in self._fitters)
        return (
            "" if is_started or is_first or self._size(candidate) <= self._effort_left or not self._fitters else ENOUGH
        )

    def _size(self, candidate: Candidate) -> int:
        programs = max(1, 2 * sum(size > 1 for size in candidate.mesh) - 1)
        return max(LEAST_SIZE, self._nodes * programs)

    def _note_too_large(self, candidate: Candidate, peak: float) -> None:
        if not candidate.is_smallest:
            beside = (peak - self._estimator.state(candidate)) / self._estimator.activation_share(candidate)
            self._too_large[_family(candidate), candidate.offloads] = beside

    def _smallest(self) -> Evaluation | None:
        results = (trial.result for trial in self._trials if trial.candidate.is_smallest and trial.result)
        return min(results, key=lambda each: (not each.fits_the_host, each.peak), default=None)

    def _handicap(self, candidate: Candidate) -> float:
        if candidate.offloads and self._constraints.committed:
            return MOVING_STATE
        return HANDICAPS[sum([candidate.is_split, candidate.offloads])]

    def fitter(self, candidate: Candidate) -> Fitter:
        """Raises CannotSplit if the step cannot have the candidate's microbatches or stages."""
        key = _problem_of(candidate)
        if key not in self._fitters:
            evaluator = Evaluator.of(self._traced, self._constraints, key, self._simulator(key.mesh))
            if self._strategies:
                evaluator = evaluator.with_problem(replace(evaluator.problem, strategies=self._strategies))
            self._fitters[key] = Fitter(evaluator)
        return self._fitters[key]


def _problem_of(candidate: Candidate) -> Candidate:
    """Equal for candidates that differ only in their goal. They share a fitter, and so all that it has solved."""
    return replace(candidate, offloads=False, is_smallest=candidate.is_smallest and candidate.stages > 1)


def _family(candidate: Candidate) -> Family:
    return candidate.mesh, candidate.stages, candidate.virtual_stages, candidate.strategy
