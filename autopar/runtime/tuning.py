"""`tune=True`: timing the plans that the cost model cannot tell apart, on the first batch, and keeping the fastest.

That happens before the first step, and not between later ones, so a run has one plan and resumes bit for bit.
"""

import functools
import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autopar import cache
from autopar.distributed.world import World
from autopar.frontend.structure import split
from autopar.ir.units import show_seconds
from autopar.planner.plan import Plan
from autopar.runtime.rehearsal import Owner, Rehearsal, gradients

log = logging.getLogger("autopar")

WARM_UPS, TIMED_RUNS = 2, 5
LEAST_GAIN = 0.03
"""Less than this share of a step is taken for noise, and the planner's choice stands."""


def tune(runner: Owner, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Before the first call that trains: time its plan against the closest others, and go on with the fastest."""
    world, settings = runner.world, runner.compiler.settings
    is_joined = world.control_group and world.control_group.mirror
    if settings.given or runner.compiler.planner.resumed or settings.options.compress or is_joined:
        return
    if (rehearsal := Rehearsal.of(runner, module, args, kwargs)) is None:  # the call itself will say why
        return
    first = rehearsal.variant
    predicted = first.program.plan
    assert isinstance(predicted, Plan)
    if first.planned or first.counts or predicted.plain:
        return

    def seconds_of(plan: Plan) -> float:
        runner.start_afresh(plan)
        return seconds_of_passes(rehearsal)

    rivals = functools.partial(runner.compiler.planner.rivals, predicted, first.traced)
    runner.start_afresh(fastest(predicted, rivals, seconds_of, world))
    runner.recorder.forget_traces()


def fastest(
    plan: Plan, rivals: Callable[[], Sequence[Plan]], seconds_of: Callable[[Plan], float], world: World
) -> Plan:
    """The winner among `plan` and its `rivals`, which the first rank lists, unless the cache on disk has it."""

    if stored := world.from_first(lambda: _stored_winner(plan)):
        return Plan.from_json(stored)
    plans = list(map(Plan.from_json, world.from_first(lambda: [each.to_json() for each in (plan, *rivals())])))
    winner = plans[0]
    if len(plans) > 1:
        times = [seconds_of(each) + each.predicted.time["optimizer"] for each in plans]
        for each, seconds in zip(plans, times, strict=True):
            log.info("%r took %s", each, show_seconds(seconds))
        if min(times) < (1 - LEAST_GAIN) * times[0]:
            winner = plans[times.index(min(times))]
    if world.is_first:
        cache.store("winners", plan.digest, winner.to_json())
    return winner


def _stored_winner(plan: Plan) -> str | None:
    winner = cache.load("winners", plan.digest, Plan.from_json)
    return winner.to_json() if winner else None


def seconds_of_passes(rehearsal: Rehearsal) -> float:
    """The median time of a call with its backward pass, on the slowest rank. All ranks get the same number.

    Each is undone by itself, as a model's second call may change other things than its first.
    """
    model, world = rehearsal.runner.model, rehearsal.runner.world
    synchronize, times = torch.get_device_module(world.device).synchronize, []
    for _ in range(WARM_UPS + TIMED_RUNS):
        with rehearsal.undone():
            world.sync("timing a plan")
            start = time.perf_counter_ns()
            _run_backward(model, rehearsal.run_compiled()[1])
            synchronize()
            times.append(time.perf_counter_ns() - start)
    world.sync("timing a plan")
    return statistics.median(world.largest(*times[WARM_UPS:])) / 1e9


def _run_backward(model: nn.Module, result: Any) -> None:
    """From the scalars, if there are any: a script trains on its loss, and not on the logits beside it."""
    outputs = [x for x in split(result)[1] if x.requires_grad]
    roots = [x for x in outputs if not x.ndim] or outputs
    if leaves := [x for x in model.parameters() if x.requires_grad and roots]:
        gradients([x.sum().real for x in roots], leaves)
