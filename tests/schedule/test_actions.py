"""No order of actions deadlocks, and the verifier would notice one that did."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch

import autopar
from autopar.api import traced_plan
from autopar.ir.decisions import Passes, Pipeline
from autopar.ir.graph import When
from autopar.planner.bind import bind
from autopar.report.page import page
from autopar.schedule.instructions import Computation
from autopar.schedule.listing import listing
from autopar.schedule.lower import lower
from autopar.schedule.pipeline.actions import Deadlock, actions_of, in_flight, play
from autopar.schedule.pipeline.schedule import schedule_pipeline, verify_pipeline
from tests.models import Lambda, Stack


def played(stages, depth, count, schedule, passes=Passes.EARLY):
    """The step's length if F, B and W each take one unit, or without W, B two."""
    pipeline, last = Pipeline(stages, tuple(range(stages * depth)), {}, schedule, passes), stages * depth - 1
    actions = [[x for x in actions_of(pipeline, count, s) if x.task.when is When.EACH] for s in range(stages)]
    at = {
        (x.task.computation, x.task.virtual_stage, x.microbatch): (s, i)
        for s, own in enumerate(actions)
        for i, x in enumerate(own)
    }
    waits = {}
    for (work, virtual, microbatch), place in at.items():
        needs = {"F": [("F", virtual - 1)], "B": [("F", last), ("B", virtual + 1)], "W": [("B", virtual)]}[work]
        waits[place] = [(at[w, s, microbatch], 0) for w, s in needs if 0 <= s <= last]
    for stage, own in enumerate(actions if passes is Passes.EARLY else ()):
        held = max(
            itertools.accumulate(
                {Computation.FORWARD: 1, Computation.WEIGHTS: -1}.get(x.task.computation, 0) for x in own
            )
        )
        assert held <= in_flight(pipeline, count, stage) * depth + 1e-9
    costs = {"F": 1, "B": 1, "W": 1} if schedule == "zero-bubble" else {"F": 1, "B": 2, "W": 0}
    return max(
        own[-1][1]
        for own in play(list(map(len, actions)), waits, lambda p: costs[actions[p[0]][p[1]].task.computation])
    )


def test_every_order_ends():
    for stages, count, passes in itertools.product(range(1, 6), range(1, 14), Passes):
        for schedule, depth in (("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("interleaved", 3)):
            assert played(stages, depth, count, schedule, passes) >= 3 * count * depth


def test_the_bubbles_are_the_published_ones():
    assert played(4, 1, 8, "1f1b") == 3 * 8 + 3 * 3
    assert played(4, 1, 8, "zero-bubble") == 3 * 8 + 3
    assert played(4, 2, 8, "interleaved") == 2 * 3 * 8 + 3 * 3


def test_a_plan_shows_its_pipeline_and_a_wrong_order_is_found():
    model = Lambda(lambda m, x: m.stack(x).mean(), stack=Stack(depth=3))
    options = {"stages": 3, "microbatches": 4, "schedule": "zero-bubble"}
    plan, traced, *_ = traced_plan(model, 3, torch.randn(8, 8), None, "h100", None, None, options)
    assert autopar.Plan.from_json(plan.to_json()) == plan
    assert plan.pipeline.predicted[1].work.strip("O") == "FFBFBWFBWBWW"
    assert "4 microbatches of 2 rows go through 3 stages" in str(plan) and page(plan).count('class="weights"') == 13
    schedule = lower(graph := traced.graph_for(plan), bind(plan, graph))
    assert "weights, for each microbatch, virtual stage 2 on stage 2" in listing(schedule)
    pipeline = verify_pipeline(schedule_pipeline([schedule]))
    pipeline = replace(pipeline, actions=copy.deepcopy(pipeline.actions))
    own = pipeline.actions[0]
    late = next(action for action in own if action.posts)
    early = next(action for action in own if action.sends)
    early.posts.append(late.posts.pop(0))  # before the action that its message depends on, which may block
    with pytest.raises(Deadlock):
        verify_pipeline(pipeline)
