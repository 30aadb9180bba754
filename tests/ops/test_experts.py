"""The operator of routed experts against a plain loop, by each of its ways of multiplying."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from autopar import ops
from autopar.ops.experts import blocks, dispatch, layer
from autopar.ops.experts.activation import describe
from tests.cards import as_on_a_gpu

EXPERTS, FEATURES, INNER = 4, 16, 8


def swiglu(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def clamped(hidden):
    gate = hidden[..., ::2].clamp(max=0.5)
    return (hidden[..., 1::2].clamp(-1, 1) + 1) * gate * torch.sigmoid(1.7 * gate)


def squared(hidden):
    return F.relu(hidden.float()).square()


def by_a_loop(activation, x, choices, gates, up, up_bias, down, down_bias):
    each = [activation(x @ up[e].T + up_bias[e]) @ down[e].T + down_bias[e] for e in range(EXPERTS)]
    return sum(y * (gates * (choices == e)).sum(1, keepdim=True) for e, y in enumerate(each))


def check(activation, transposed, is_tuned=False):
    """Expert 1 is idle, some choices name none, and `kept` has room for only some pairs. Ranks differ in tokens."""
    rank, ranks = dist.get_rank() if is_tuned else 0, dist.get_world_size() if is_tuned else 1
    hidden, own = INNER * (1 if activation is squared else 2), slice(rank * 9, 9 if rank + 1 < ranks else None)
    choices = torch.tensor([0, 2, 3, 3, EXPERTS])[torch.randint(5, (23, 3))]
    shapes = [(23, FEATURES), (23, 3), (EXPERTS, hidden, FEATURES), (EXPERTS, hidden), (EXPERTS, FEATURES, INNER)]
    x, gates, *weights = leaves = [torch.randn(s, requires_grad=True) for s in (*shapes, (EXPERTS, FEATURES))]
    wanted, grad = by_a_loop(activation, x, choices, gates, *weights), torch.randn(23, FEATURES)
    dx, dgates, *dweights = torch.autograd.grad(wanted, leaves, grad)

    def held(y):
        return (y.mT.contiguous() if transposed and y.ndim == 3 else y).detach().chunk(ranks)[rank]

    given = (x[own].detach(), choices[own], gates[own].detach(), *map(held, weights))
    given += (describe(activation, hidden, torch.float32), transposed)
    place = (False, False, dist.group.WORLD.group_name if ranks > 1 else "", ranks, is_tuned)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(blocks, ONE_EXPERTS_PAIRS=13, GROUPED_ELEMENTS=0))
        stack.enter_context(mock.patch.object(dispatch, "SLACK", 0.6))
        if is_tuned:
            stack.enter_context(as_on_a_gpu())
            stack.enter_context(mock.patch.object(layer, "has_kernel", lambda *_: True))
        y, kept = ops.routed_experts(*given, [17, hidden], *place)
        torch.testing.assert_close(y, wanted[own], rtol=1e-4, atol=1e-3)
        for saved in (kept, None):
            found = ops.routed_experts_backward(grad[own], saved, *given, [True] * 4, torch.float32, *place)
            torch.testing.assert_close(found, (dx[own], dgates[own], *map(held, dweights)), rtol=1e-4, atol=1e-3)


CASES = [(swiglu, False), (clamped, True), (squared, False)]


@pytest.mark.parametrize(("activation", "transposed"), CASES)
def test_one_expert_at_a_time(activation, transposed):
    check(activation, transposed)


@pytest.mark.parametrize(("activation", "transposed"), CASES[:2])
def test_grouped_with_the_kernels_between_ranks(two_interpreters, activation, transposed):
    two_interpreters(check, activation, transposed, True)


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h.softmax(-1),
        lambda h: h[:, 1:5] * h[:, :4],
        lambda h: F.dropout(h),
        lambda h: h * h.max().item(),
        lambda h: h * torch.ones(8),
        lambda h: h + (h.clamp(-7, 7) - h).detach(),
    ],
)
def test_an_activation_that_is_not_elementwise_or_has_its_own_gradient_is_declined(function):
    assert describe(function, 8, torch.float32) is None
