"""The schedule can be printed, and a wrong one is refused before any code is emitted."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from autopar.api import traced_plan
from autopar.codegen.transport import Place
from autopar.schedule.instructions import BACKWARD, FORWARD, ExchangePart
from autopar.schedule.listing import listing
from autopar.schedule.verify import verify
from tests.models import Stack
from tests.parity import SLOW_CHIPS
from tests.programs import program_of, schedule_of


def planned(model, x, **options):
    plan, traced, *_ = traced_plan(model, (2,), x, None, replace(SLOW_CHIPS, link_bandwidth=1e6), None, None, options)
    return traced.graph, plan


@pytest.fixture(scope="module")
def schedule():
    return schedule_of(*planned(Stack(depth=3), torch.randn(512, 8), strategy="fsdp"))


def without(segments, is_dropped):
    dropped = next(filter(is_dropped, segments))
    return tuple(segment for segment in segments if segment is not dropped)


def changed(schedule, task_id, change):
    task = schedule.tasks[task_id]
    return replace(schedule, tasks={**schedule.tasks, task_id: replace(task, segments=change(task.segments))})


FAULTS = {
    "is needed before it is made": lambda s: changed(s, FORWARD, lambda segments: segments[::-1]),
    "needed before it is made|never waited for": lambda s: changed(
        s, BACKWARD, lambda all: without(all[::-1], lambda x: isinstance(x.body, ExchangePart) and x.body.is_last)[::-1]
    ),
    "output0 is needed before it is made": lambda s: changed(s, FORWARD, lambda segments: segments[:-1]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_schedule_is_refused(schedule, message):
    with pytest.raises(AssertionError, match=message):
        verify(FAULTS[message](schedule))


def test_the_worked_example_in_the_docs_is_what_the_compiler_makes():
    model = nn.Sequential(nn.Linear(64, 256, bias=False), nn.ReLU(), nn.Linear(256, 64, bias=False))
    graph, plan = planned(model, torch.randn(8, 64), strategy="tp", backend="eager")
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert listing(schedule_of(graph, plan)) in page
    forward = program_of(graph, plan, Place.first((2,)), torch.device("cpu")).linker.graphs[0]
    calls = [
        line.split(";")[0].strip() for line in forward.code.splitlines() if "torch.ops" in line or "permute(" in line
    ]
    assert calls and all(call.replace("torch.ops.", "") in page for call in calls)
