"""The plans that are predicted to be nearly as fast as the chosen one, and so may really be faster."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from autopar.errors import CannotSplit, InfeasibleError
from autopar.ir.plan import CandidateEntry
from autopar.planner.constraints import Constraints
from autopar.planner.plan import Plan

MODEL_ERROR = 1.2
"""A plan that is predicted to take this many times the best one's time is believed to be slower."""
MOST_RIVALS = 3


def rivals(plan: Plan, constraints: Constraints, search: Callable[[Constraints], Plan]) -> list[Plan]:
    """Other plans within the `constraints` that gave `plan`, the most promising first. They state its options."""
    found = {_work(plan): plan}
    for narrowed in _narrowed(plan, constraints):
        with contextlib.suppress(InfeasibleError, CannotSplit):
            if (rival := search(narrowed)).step_time < MODEL_ERROR * plan.step_time:
                found.setdefault(_work(rival), replace(rival, options=plan.options))
    return sorted(list(found.values())[1:], key=lambda rival: rival.step_time)[:MOST_RIVALS]


def _narrowed(plan: Plan, constraints: Constraints) -> Iterator[Constraints]:
    """Constraints that force each strategy that people write by hand, and each close candidate of another kind."""
    if constraints.options.strategy == "auto" and math.prod(plan.stage_mesh) > 1:
        for strategy in ("ddp", "fsdp", "tp", *(["ep"] if plan.experts else [])):
            yield replace(constraints, mesh=plan.mesh.shape).with_options(strategy=strategy)
    by_kind: dict[Hashable, CandidateEntry] = {}
    for entry in plan.candidates:  # the chosen one is the first
        if (entry.step_time or entry.estimate) < MODEL_ERROR * plan.step_time and not entry.is_smallest:
            by_kind.setdefault((entry.mesh, entry.stages, entry.microbatches > 1), entry)
    for entry in list(by_kind.values())[1 : 1 + MOST_RIVALS]:
        yield replace(constraints, mesh=entry.mesh).with_options(stages=entry.stages, microbatches=entry.microbatches)


def _work(plan: Plan) -> Hashable:
    """Equal for plans that differ only in the options that led to them."""
    return repr((plan.mesh.shape, plan.parameters, plan.regions, plan.pipeline, plan.offload, plan.overlap))
