"""Experts whose joined gate and up weight is split in plain runs exchange hidden values."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar import ops
from autopar.compiler.tracing import trace
from autopar.distributed.world import join
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments
from autopar.ops.experts import halves
from autopar.ops.experts.activation import describe
from tests.huggingface.test_experts import mixtral
from tests.models import VOCAB
from tests.random_graphs import random_plan


def by_halves(ranks):
    """With biases, and on three ranks with one that holds a part of each half."""
    torch.manual_seed(0)
    x, gates, choices = torch.randn(5, 4), torch.rand(5, 2), torch.randint(-1, 4, (5, 2))
    weights = torch.randn(3, 12, 4), torch.randn(3, 12), torch.randn(3, 4, 6), torch.randn(3, 4)
    activation = describe(lambda h: h[:, :6].sigmoid() * h[:, 6:], 12, torch.float32)
    rank, group = dist.get_rank(), dist.group.WORLD.group_name
    own = [*(w.chunk(ranks, dim)[rank] for w, dim in zip(weights, (1, 1, 2), strict=False)), weights[3] / ranks]
    with mock.patch.object(halves, "ELEMENTS", 48):
        found = halves.experts_by_halves(x, choices, gates, *own, activation, False, group, ranks, rank)
    dist.all_reduce(found)
    torch.testing.assert_close(found, ops.routed_experts(x, choices, gates, *weights, activation, False, [0])[0])


def test_the_ranks_parts_add_up_to_the_layer(three):
    three.run(by_halves, 3)


@torch.no_grad()
def beside(factor):
    plain, batch = mixtral(use_cache=False).eval(), {"input_ids": torch.randint(3, VOCAB, (2, 6))}
    for parameter in plain.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    model = copy.deepcopy(plain)

    def draw():
        traced, _ = trace(model, model.forward, Arguments.of((), (), batch), Mode(False))
        return random_plan(traced, (2, 2), 0, experts=(factor, "halves"))

    compiled = autopar.compile(model, (2, 2), plan=join((2, 2), "cpu").from_first(draw), backend="eager")
    torch.testing.assert_close(compiled(**batch).logits, plain(**batch).logits, atol=1e-4, rtol=1e-4)
    assert compiled.plan.experts[0].splits == (factor, "halves")


@pytest.mark.parametrize("factor", ["expert", "token"])
def test_another_axis_may_split_the_experts_or_the_tokens(four, factor):
    four.run(beside, factor)
