"""What the search expects of the candidates that it has not solved: the formula, corrected by those that it has."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable

from autopar.planner.candidates import Candidate
from autopar.planner.estimate import Estimator

FEWER_MICROBATCHES = 0.97
"""How much of a correction still holds for a candidate with fewer microbatches, whose nodes may split better."""


class Bounds:
    """Hopeful times and peaks under one cap."""

    def __init__(self, estimator: Estimator, cap: int) -> None:
        self.estimator = estimator
        self._cap = cap
        self._estimate = functools.cache(functools.partial(estimator.seconds, cap=cap))
        self._corrections: dict[Hashable, dict[int, float]] = defaultdict(dict)
        """By number of microbatches: a solved candidate's time without a cap, over the formula's."""
        self._needs: dict[Hashable, float] = {}
        """What a candidate that was too large needed beside its state, over its share of the activations."""

    def seconds(self, candidate: Candidate) -> float:
        factors = (
            factor if count <= candidate.microbatches else factor * FEWER_MICROBATCHES
            for count, factor in self._corrections[_likeness(candidate)].items()
        )
        return self._estimate(candidate) * min(factors, default=1)

    def memory(self, candidate: Candidate) -> float:
        """It is less exact below the cap."""
        estimator, need = self.estimator, self._needs.get((_likeness(candidate), candidate.offloads), 0)
        scaled = estimator.state(candidate) + need * estimator.activation_share(candidate)
        if estimator.most_memory(candidate) <= self._cap:
            return scaled
        return max(estimator.least_memory(candidate), scaled)

    def note_time(self, candidate: Candidate, uncapped_seconds: float) -> None:
        factor = uncapped_seconds / (self.estimator.seconds(candidate) or math.inf)
        self._corrections[_likeness(candidate)][candidate.microbatches] = factor

    def note_too_large(self, candidate: Candidate, peak: float) -> None:
        need = (peak - self.estimator.state(candidate)) / self.estimator.activation_share(candidate)
        self._needs[_likeness(candidate), candidate.offloads] = need


def _likeness(candidate: Candidate) -> Hashable:
    """Equal for the candidates for which the formula errs alike."""
    return candidate.mesh, candidate.stages, candidate.virtual_stages, candidate.strategy
