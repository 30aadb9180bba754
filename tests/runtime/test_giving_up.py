"""What is no graph is not traced again and again: it runs uncompiled, with plain PyTorch's numbers."""

from unittest import mock

import pytest
import torch
from torch import nn

from autopar.frontend.tracer import Tracer
from autopar.runtime.jit import refusals
from tests.models import Lambda
from tests.parity import assert_same_step, pair

FILTERS = [
    lambda h: h[h[:, 0] > h[:, 0].min()],
    lambda h: h[h[:, 1] > h[:, 1].min()],
    lambda h: h[torch.where(h[:, 2] > h[:, 2].min())[0]],
    lambda h: h[(h[:, 3] > h[:, 3].min()).nonzero()[:, 0]],
    lambda h: h[h[:, 4] < h[:, 4].max()],
]


def detector(filters):
    def forward(m, images):
        h = m.f(torch.cat(images))
        for each in filters:
            h = each(h)
        return h.square().mean()

    return Lambda(forward, f=nn.Linear(8, 8).double())


def images(count):
    return [torch.randn(12 + index, 8, dtype=torch.float64) for index in range(count)]


def traces_of(step, calls):
    """For each call, whether the model was traced."""
    found = []
    for call in calls:
        with mock.patch.object(Tracer, "run", autospec=True, side_effect=Tracer.run) as run:
            step(call)
        found.append(run.called)
    return found


def gives_up_for_good():
    compiled, plain = pair(detector(FILTERS), strategy="fsdp")
    assert traces_of(lambda count: assert_same_step(compiled, plain, images(count)), range(1, 6)) == [1, 0, 0, 0, 0]
    assert compiled.plan is None


def test_a_detector_is_traced_in_its_first_call_only(two):
    two.run(gives_up_for_good)


@pytest.mark.parametrize(("filters", "options"), [(FILTERS[:2], {}), (FILTERS, {"memory": "1GiB"})])
def test_few_sizes_or_a_cap_keep_the_graph(filters, options):
    compiled, plain = pair(detector(filters), **options)
    assert_same_step(compiled, plain, images(1))
    assert compiled.plan is not None


def traces_under(names, **options):
    models = pair(Lambda(lambda m, x: m.f(x).sum() * len(m.name), f=nn.Linear(2, 2).double(), name=""), **options)

    def step(length):
        for model in models:
            model.name = "x" * length
        assert_same_step(*models, torch.randn(2, 2, dtype=torch.float64))

    with mock.patch.multiple(refusals, MAX_DEBT=2, CALLS_THAT_REPAY=4, FIRST_RETRY=4):
        return traces_of(step, names)


def test_programs_that_serve_no_calls_end_the_tracing_on_all_ranks(two):
    assert two.run(traces_under, range(1, 10)) == [[1, 1, 1, 0, 0, 0, 1, 1, 0]] * 2


def test_calls_that_programs_serve_pay_for_new_ones():
    assert traces_under([1, 2, 3, 4, 1, 2, 4]) == [1, 1, 1, 0, 0, 0, 1]


def test_under_a_cap_every_call_is_compiled():
    assert all(traces_under(range(1, 6), memory="1GiB"))
