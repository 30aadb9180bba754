"""From the recorded steps to `Metrics`."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from autopar.distributed.world import World
from autopar.ir.plan import PlanData
from autopar.report.measured import Metrics, RegionTime
from autopar.report.text import model_flops, peak_flops
from autopar.runtime.monitor.recorder import Recorder, Step, Work
from autopar.stopwatch import Doing, Label


def summarize(recorder: Recorder, plan: PlanData | None, world: World, by_region: bool) -> Metrics:
    """The figures of one rank, but for the peak and the slowest rank. `plan` is that of its latest call."""
    steps, timed = list(recorder.steps), recorder.timed_steps()
    standings = world.control_group.standings if world.control_group else None
    found = Metrics(
        len(steps),
        peak_memory=max(recorder.memory.measured, standings.peak if standings else 0) or None,
        predicted_peak_memory=plan.peak_memory if plan else None,
        predicted_step_time=plan.step_time if plan else None,
        traces=dict(recorder.traces),
        uncompiled=dict(recorder.uncompiled),
        plan=plan,
    )
    if not steps:
        return found
    found = replace(found, step_time=statistics.fmean(step.seconds for step in steps))
    if timed:
        slowest, lag = (standings.slowest, standings.lag) if standings else (0, 0.0)
        waiting, between = _mean(timed, Doing.WAITING), _mean(timed, Doing.BETWEEN)
        found = replace(found, waiting_time=waiting, time_between_steps=between)
        found = replace(found, slowest_rank=slowest, slowest_rank_lag=lag)
    if plan and any(step.calls for step in steps):
        found = _with_rates(found, steps, plan, world.size)
    return replace(found, regions=_regions(timed, plan)) if by_region and plan else found


def _with_rates(found: Metrics, steps: Sequence[Step], plan: PlanData, ranks: int) -> Metrics:
    """Under `DistributedDataParallel` a plan is one rank's, and the others are taken to do as much."""

    def per_step(amount: Callable[[Work], float]) -> float:
        return sum(amount(call) for step in steps for call in step.calls) / len(steps)

    def exposed(plan: PlanData) -> float:
        is_one_ranks = math.prod(plan.mesh.shape) < ranks  # it then offloads to the other ranks
        kinds = ("offload",) if is_one_ranks else ("communication", "bubbles")
        return sum(plan.predicted.time.get(kind, 0) for kind in kinds)

    plans = {id(call.plan): call.plan for step in steps for call in step.calls}
    at_peak = {key: model_flops(each) / peak_flops(each) for key, each in plans.items()}
    ideal = per_step(lambda call: at_peak[id(call.plan)] * call.scale)
    tokens = per_step(lambda call: call.tokens) * ranks / math.prod(plan.mesh.shape)
    measured, predicted = found.step_time, max(1e-12, per_step(lambda call: call.plan.step_time * call.scale))
    assert measured is not None
    return replace(
        found,
        predicted_step_time=predicted,
        tokens_per_second=tokens / measured or None,
        predicted_tokens_per_second=tokens / predicted or None,
        mfu=ideal / measured,
        predicted_mfu=ideal / predicted,
        predicted_waiting_time=per_step(lambda call: exposed(call.plan) * call.scale),
    )


def _regions(timed: Sequence[Step], plan: PlanData) -> tuple[RegionTime, ...]:
    """Those that this rank runs. Programs differ in their regions, so only steps of the latest one count."""
    steps = [x for x in timed if x.calls and all(call.plan.regions is plan.regions for call in x.calls)]
    runs = plan.microbatches * sum(call.scale for step in steps for call in step.calls) / max(1, len(steps))
    found = []
    for index, region in enumerate(plan.regions):
        if any(index in step.totals for step in steps):
            predicted = sum(node.seconds * (2 if node.name in region.recompute else 1) for node in region.nodes)
            found.append(RegionTime(region.name, _mean(steps, index), predicted * runs))
    return tuple(found)


def _mean(steps: Sequence[Step], label: Label) -> float:
    return statistics.fmean(step.totals.get(label, 0.0) for step in steps)
