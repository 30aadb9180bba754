"""`tune=True`: timing the plans that the cost model cannot tell apart, on the first batch, and keeping the fastest.

That happens before the first step, and not between later ones, so a run has one plan and resumes bit for bit.
"""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from autopar import cache
from autopar.distributed.world import World
from autopar.frontend.structure import split
from autopar.ir.units import show_seconds
from autopar.planner.plan import Plan
from autopar.runtime import rehearsal

log = logging.getLogger("autopar")

WARM_UPS, TIMED_RUNS = 2, 5
LEAST_GAIN = 0.03
"""Less than this share of a step is taken for noise, and the planner's choice stands."""


def fastest(
    plan: Plan, rivals: Callable[[], Sequence[Plan]], seconds_of: Callable[[Plan], float], world: World
) -> Plan:
    """The winner among `plan` and its `rivals`, which the first rank lists, unless the cache on disk has it."""

    def listed() -> list[str]:
        winner = cache.load("winners", plan.digest, Plan.from_json)
        return [each.to_json() for each in ([winner] if winner else [plan, *rivals()])]

    plans = list(map(Plan.from_json, world.from_first(listed)))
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


def seconds_of_passes(
    model: nn.Module, call: Callable[[], Any], undone: Callable[[], AbstractContextManager[None]], world: World
) -> float:
    """The median time of a `call` with its backward pass, on the slowest rank. All ranks get the same number.

    Each is `undone` by itself, as a model's second call may change other things than its first.
    """
    synchronize, times = torch.get_device_module(world.device).synchronize, []
    for _ in range(WARM_UPS + TIMED_RUNS):
        with undone():
            world.sync("timing a plan")
            start = time.perf_counter_ns()
            _run_backward(model, call())
            synchronize()
            times.append(time.perf_counter_ns() - start)
    world.sync("timing a plan")
    return statistics.median(world.largest(*times[WARM_UPS:])) / 1e9


def _run_backward(model: nn.Module, result: Any) -> None:
    """From the scalars, if there are any: a script trains on its loss, and not on the logits beside it."""
    outputs = [x for x in split(result)[1] if x.requires_grad]
    roots = [x for x in outputs if not x.ndim] or outputs
    if leaves := [x for x in model.parameters() if x.requires_grad and roots]:
        rehearsal.gradients([x.sum().real for x in roots], leaves)
