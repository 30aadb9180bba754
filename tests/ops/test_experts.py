"""The operator of routed experts against a plain loop, by each of its ways of multiplying."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from autopar import ops
from autopar.ops.experts import blocks, dispatch, float8, layer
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


def check(activation, transposed, is_tuned=False, together=1):
    """Expert 1 is idle, some choices name none, and `kept` has room for only some pairs. Ranks differ in tokens."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_tuned or together > 1 else (0, 1)
    hidden, own = (
        INNER * (1 if activation is squared else 2),
        slice(rank * (rank + 4), (rank + 1) * (rank + 5) if rank + 1 < ranks else None),
    )
    choices = torch.tensor([0, 2, 3, 3, EXPERTS])[torch.randint(5, (23, 3))]
    shapes = [(23, FEATURES), (23, 3), (EXPERTS, hidden, FEATURES), (EXPERTS, hidden), (EXPERTS, FEATURES, INNER)]
    x, gates, *weights = leaves = [torch.randn(s, requires_grad=True) for s in (*shapes, (EXPERTS, FEATURES))]
    wanted, grad = by_a_loop(activation, x, choices, gates, *weights), torch.randn(23, FEATURES)
    dx, dgates, *dweights = torch.autograd.grad(wanted, leaves, grad)

    def held(y):
        return (y.mT.contiguous() if transposed and y.ndim == 3 else y).detach().chunk(ranks)[rank]

    given = (x[own].detach(), choices[own], gates[own].detach(), *map(held, weights))
    given += (describe(activation, hidden, torch.float32), transposed)
    place = (False, False, dist.group.WORLD.group_name if ranks > 1 else "", ranks, is_tuned, together)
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


def relayed(overlaps):
    """With the kernels' order of rounds, but without the kernels."""
    start = dispatch.Dispatch.__init__
    with mock.patch.object(dispatch.Dispatch, "__init__", lambda *args: start(*args[:-2], overlaps, False)):
        check(clamped, True, together=2)


@pytest.mark.parametrize("overlaps", [False, True])
def test_relayed_between_nodes(four, overlaps):
    four.run(relayed, overlaps)


def test_passed_on_with_the_kernels(two_interpreters):
    two_interpreters(check, swiglu, False, True, 2)


def traffic(skews):
    """The rows that this rank sends to the other node, and the most that it receives at once."""
    torch.manual_seed(rank := dist.get_rank())
    choices, found = (torch.rand(400, 8) + skews * (torch.arange(8) < 2)).topk(4).indices, []
    for together in (1, 2):
        exchange = dispatch.Dispatch(choices, 8, 2, dist.group.WORLD.group_name, 4, together, True, False)
        rounds, far = exchange.agree(), slice(*[each // together for each in ((2, 4) if rank < 2 else (0, 2))])
        assert max(sum(each.hops[-1][1]) for each in rounds) <= 4 * dispatch.quota(400, 8, 4, 4, True)
        found.append(sum(sum(each.hops[0][0][far]) for each in rounds))
    is_far = (choices >= 4) == (rank < 2)
    assert found[1] == is_far.any(1).sum() and (skews or found[1] < 0.7 * found[0])


@pytest.mark.parametrize("skews", [False, True])
def test_a_relayed_token_crosses_the_network_once_and_rounds_stay_bounded(four, skews):
    four.run(traffic, skews)


def scaled_grouped_mm(a, b, a_scales, b_scales, ends, out_dtype):
    """Torch's kernel for Hopper: its own checks of dtypes and strides, and then its arithmetic."""
    result = torch.ops.aten._scaled_grouped_mm.default(
        *(
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            for x in (a, b, a_scales, b_scales, ends)
        ),
        None,
        None,
        out_dtype,
    )
    result = torch.full(result.shape, torch.nan, dtype=result.dtype)
    for group, rows in enumerate(map(slice, [0, *ends.numpy()], ends.numpy())):
        result[rows] = a[rows].float() @ b[group].float() * a_scales[rows, None] * b_scales[group]
    return result


def in_float8(activation, transposed):
    hidden, choices = (
        32 * (1 if activation is squared else 2),
        torch.tensor([0, 2, 3, EXPERTS])[torch.randint(4, (23, 3))],
    )
    shapes = [(23, 48), (23, 3), (EXPERTS, hidden, 48), (EXPERTS, hidden), (EXPERTS, 48, 32), (EXPERTS, 48)]
    x, gates, *weights = leaves = [(torch.randn(s) / 4).bfloat16().float().requires_grad_() for s in shapes]
    y, grad = (
        by_a_loop(activation, x, choices, gates, *weights),
        torch.randn(23, 48) * torch.logspace(-9, 0, 23)[:, None],
    )
    wanted = [y, *torch.autograd.grad(y, leaves, grad)]
    held = [
        w.detach().bfloat16().mT.contiguous() if transposed and w.ndim == 3 else w.detach().bfloat16() for w in weights
    ]
    given = (
        x.detach().bfloat16(),
        choices,
        gates.detach(),
        *held,
        describe(activation, hidden, torch.bfloat16),
        transposed,
    )

    def run(is_tuned):
        settings = (True, False, "", 1, is_tuned)
        y, kept = ops.routed_experts(*given, [17, hidden], *settings)
        found = ops.routed_experts_backward(grad.bfloat16(), kept, *given, [True] * 4, torch.float32, *settings)
        return [(z.mT if transposed and z.ndim == 3 else z).float() for z in (y, *found)]

    emulated = run(False)
    with (
        as_on_a_gpu(),
        mock.patch.multiple(layer, has_kernel=lambda *_: True, has_scaled_kernel=lambda *_: True),
        mock.patch.object(float8, "_scaled_grouped_mm", side_effect=scaled_grouped_mm) as kernel,
        mock.patch.multiple(torch.Tensor, tolist=None, __int__=None, cpu=None),  # the host never waits
    ):
        grouped = run(True)
    assert kernel.call_count == 5  # one more for the pairs that `kept` has no room for
    for ours, alike, exact in zip(grouped, emulated, wanted, strict=True):
        assert (ours - alike).norm() < 0.02 * exact.norm() and (ours - exact).norm() < 0.2 * exact.norm()
    assert (grouped[0] - wanted[0]).norm() > 0.015 * wanted[0].norm()
    ours, exact = (each[1] / torch.logspace(-9, 0, 23)[:, None] for each in (grouped, wanted))
    assert (ours - exact).norm() < 0.3 * exact.norm()  # a tiny gradient is as exact as a large one


@pytest.mark.parametrize(("activation", "transposed"), CASES)
def test_float8_is_grouped_and_never_waits_for_the_host(interpreter, activation, transposed):
    interpreter(in_float8, activation, transposed)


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
