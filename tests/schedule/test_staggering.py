"""Staggered loops hide tensor parallelism's collectives where that pays, and change no number."""

import copy
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.api import traced_plan
from autopar.ir.layout import Shard
from autopar.schedule.instructions import FORWARD, Convert, Loop
from autopar.schedule.verify import verify
from tests.models import Stack, llama, text
from tests.parity import SLOW_CHIPS, assert_same_step, pair
from tests.programs import schedule_of

SLOW_LINK = replace(SLOW_CHIPS, link_bandwidth=1e5, link_latency=1e-4)
c10d = torch.ops._c10d_functional


class LateCollectives(TorchDispatchMode):
    """As under NCCL, a result is there only after its wait, and what is sent must not change until then."""

    def __init__(self):
        super().__init__()
        self.events, self.pending = "", defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.delay(func, args, result)
        return result

    def delay(self, func, args, result):
        if func is c10d.wait_tensor.default:
            self.events += "w"
            for out, value, sent, before in self.pending.pop(result.untyped_storage().data_ptr(), ()):
                torch.testing.assert_close(sent, before, rtol=0, atol=0, equal_nan=True)
                out.copy_(value)
        elif func.namespace == "_c10d_functional":
            self.events += "s"
            value = c10d.wait_tensor(result).clone()
            result.fill_(torch.nan if result.is_floating_point() else 1)
            self.pending[result.untyped_storage().data_ptr()].append((result, value, args[0], args[0].clone()))
        elif "mm" in func.__name__:
            self.events += "m"


def staggered(plan):
    return [loop for region in plan.regions for loop in region.chunks if loop.staggered]


def mlp():
    return nn.Sequential(nn.Linear(16, 64, bias=False), nn.ReLU(), nn.Linear(64, 16, bias=False))


def planned(model=None, rows=256, hardware=SLOW_LINK, **options):
    options |= {"strategy": "tp", "backend": "eager"}
    plan, traced, *_ = traced_plan(model or mlp(), (2,), torch.randn(rows, 16), None, hardware, None, None, options)
    return plan, traced.graph


def forward_events():
    plain, x = mlp(), torch.randn(256, 16)
    plan = autopar.Plan.from_json(planned()[0].to_json())
    compiled = autopar.compile(copy.deepcopy(plain), plan=plan)
    assert_same_step(compiled, plain, x)
    with LateCollectives() as late:
        found = compiled(x)
    torch.testing.assert_close(found, plain(x))
    return staggered(plan)[0].count, late.events


def test_a_stored_plan_sends_each_chunk_while_it_computes_the_next(two):
    for count, events in two.run(forward_events):
        assert count > 1 and re.fullmatch(f"m?(m+s){{{count}}}w{{{count}}}", events)


def trains(rows, microbatches):
    compiled, plain = pair(llama(), strategy="tp", microbatches=microbatches, hardware=SLOW_LINK)
    batch = text(rows, 24)
    assert_same_step(compiled, plain, **batch)
    with LateCollectives() as late:
        assert_same_step(compiled, plain, **batch)
    assert not late.pending
    return len(staggered(compiled.plan))


@pytest.mark.parametrize(("rows", "microbatches"), [(1, 1), (5, 2)])
def test_a_transformer_reads_nothing_before_it_has_arrived(two, rows, microbatches):
    assert all(two.run(trains, rows, microbatches))


@pytest.mark.parametrize(
    "change",
    [
        {"hardware": replace(SLOW_LINK, overlap=0)},
        {"hardware": replace(SLOW_LINK, link_latency=1)},
        {"rows": 1},
        {"recompute": "none"},
    ],
    ids=["nothing can be hidden", "latency decides", "one row", "no chunking"],
)
def test_there_is_none_where_it_would_not_pay_or_is_ruled_out(change):
    assert not staggered(planned(**change)[0])


def test_only_the_loops_that_the_cap_has_room_for_are_taken():
    free, _ = planned(Stack(16, 16, depth=3))
    tight, _ = planned(Stack(16, 16, depth=3), memory=free.peak_memory - 1)
    assert 0 < len(staggered(tight)) < len(staggered(free))
    assert tight.peak_memory < free.peak_memory and tight.step_time > free.step_time


def test_a_conversion_that_would_mix_up_chunks_is_refused():
    plan, graph = planned()
    schedule = schedule_of(graph, plan)

    def recut(segment):
        if not isinstance(loop := segment.body, Loop):
            return segment
        (target,) = next(each for each in loop.body if isinstance(each, Convert)).outputs
        return replace(segment, body=replace(loop, placements={**loop.placements, target: Shard(1)}))

    forward = replace(schedule.tasks[FORWARD], segments=tuple(map(recut, schedule.tasks[FORWARD].segments)))
    with pytest.raises(AssertionError, match="cannot be converted in such chunks"):
        verify(replace(schedule, tasks={**schedule.tasks, FORWARD: forward}))
