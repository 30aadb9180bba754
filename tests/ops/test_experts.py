"""The operator of routed experts against a plain loop, by each of its ways of multiplying."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from autopar import _torch, ops
from autopar.analysis.rules import operator_of
from autopar.ops.experts import blocks, dispatch, float8, guests, layer, operators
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
    each = [activation(x @ up[e].T + up_bias[e]) @ down[e].T + down_bias[e] for e in range(len(up))]
    return sum(y * (gates * (choices == e)).sum(1, keepdim=True) for e, y in enumerate(each))


def check(activation, transposed, is_tuned=False, together=1, price=0, has_kernel=True, pairs=13):
    """Expert 1 is idle, some choices name none, and `kept` has room for only some pairs. Ranks differ in tokens."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_tuned or together > 1 or price else (0, 1)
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
    place = (False, False, dist.group.WORLD.group_name if ranks > 1 else "", ranks, is_tuned, together, price)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(blocks, SMALL_PAIRS=pairs, LARGE_ELEMENTS=0))
        stack.enter_context(mock.patch.object(dispatch, "SLACK", 0.6))
        if is_tuned:
            stack.enter_context(as_on_a_gpu())
            stack.enter_context(mock.patch.object(layer, "has_kernel", lambda *_: has_kernel))
        host = stack.enter_context(mock.patch.object(layer.Layer, "host", autospec=True, side_effect=layer.Layer.host))
        y, kept = ops.routed_experts(*given, [17, hidden], *place)
        torch.testing.assert_close(y, wanted[own], rtol=1e-4, atol=1e-3)
        for saved in (kept, None):
            found = ops.routed_experts_backward(grad[own], saved, *given, [True] * 4, torch.float32, *place)
            torch.testing.assert_close(found, (dx[own], dgates[own], *map(held, dweights)), rtol=1e-4, atol=1e-3)
    assert host.call_count == (3 if price else 0)


CASES = [(swiglu, False), (clamped, True), (squared, False)]


@pytest.mark.parametrize("pairs", [13, 30, 100])
@pytest.mark.parametrize(("activation", "transposed"), CASES)
def test_a_matmul_for_each_expert_in_blocks_that_cut_or_join_them(activation, transposed, pairs):
    check(activation, transposed, pairs=pairs)


def test_a_gpu_without_a_grouped_matmul_has_the_other_kernels(two_interpreters):
    two_interpreters(check, swiglu, False, True, 1, 1, False, 30)


@pytest.mark.parametrize(("activation", "transposed", "price"), [(swiglu, False, 0), (clamped, True, 1)])
def test_grouped_with_the_kernels_between_ranks(two_interpreters, activation, transposed, price):
    two_interpreters(check, activation, transposed, True, 1, price)


def relayed(overlaps, price):
    """With the kernels' order of rounds, but without the kernels."""
    start = dispatch.Dispatch.__init__
    with mock.patch.object(dispatch.Dispatch, "__init__", lambda *args: start(*args[:-2], overlaps, False)):
        check(clamped, True, together=2, price=price)


@pytest.mark.parametrize("price", [0, 1])
@pytest.mark.parametrize("overlaps", [False, True])
def test_relayed_between_nodes(four, overlaps, price):
    four.run(relayed, overlaps, price)


def test_passed_on_with_the_kernels(two_interpreters):
    two_interpreters(check, swiglu, False, True, 2)


def traffic(skews):
    """The rows that this rank sends to the other node, and the most that it receives at once."""
    torch.manual_seed(rank := dist.get_rank())
    choices, found = (torch.rand(400, 8) + skews * (torch.arange(8) < 2)).topk(4).indices, []
    for together in (1, 2):
        exchange = dispatch.Dispatch(choices, 8, 2, 0, dist.group.WORLD.group_name, 4, together, True, False)
        rounds, far = exchange.agree()[0], slice(*[each // together for each in ((2, 4) if rank < 2 else (0, 2))])
        assert max(sum(each.hops[-1][1]) for each in rounds) <= 4 * dispatch.quota(400, 8, 4, 4, True)
        found.append(sum(sum(each.hops[0][0][far]) for each in rounds))
    is_far = (choices >= 4) == (rank < 2)
    assert found[1] == is_far.any(1).sum() and (skews or found[1] < 0.7 * found[0])


@pytest.mark.parametrize("skews", [False, True])
def test_a_relayed_token_crosses_the_network_once_and_rounds_stay_bounded(four, skews):
    four.run(traffic, skews)


def lopsided(hot, wanted):
    """Nearly all tokens choose the `hot` ones of 32 experts. Returns this rank's pairs without guests, and with."""
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), 2 * guests.SHARES
    torch.manual_seed(0)
    choices = (torch.rand(ranks * tokens, 32) + 0.9 * torch.isin(torch.arange(32), torch.tensor(hot))).topk(4).indices
    shapes = [
        (len(choices), FEATURES),
        choices.shape,
        (32, 2 * INNER, FEATURES),
        (32, 2 * INNER),
        (32, FEATURES, INNER),
    ]
    leaves = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (*shapes, (32, FEATURES))]
    y = by_a_loop(swiglu, leaves[0], choices, *leaves[1:])
    grad = torch.randn_like(y)
    whole = (choices, grad, y, *leaves, *torch.autograd.grad(y, leaves, grad))
    choices, grad, y, x, gates, *rest = (each.detach().chunk(ranks)[rank] for each in whole)
    gradients = [each if want else None for each, want in zip(rest[4:], [True, True, *wanted], strict=True)]
    given, pairs = (x, choices, gates, *rest[:4], describe(swiglu, 2 * INNER, x.dtype), False), []
    for price in (10**6, 8):
        place = (False, False, dist.group.WORLD.group_name, ranks, False, 1, price)
        found, kept = ops.routed_experts(*given, [4 * tokens, 2 * INNER], *place)
        torch.testing.assert_close(found, y, rtol=1e-5, atol=1e-4)  # gates travel in 32 bits
        back = [ops.routed_experts_backward(grad, k, *given, wanted, x.dtype, *place) for k in (kept, kept.clone())]
        torch.testing.assert_close(back[0], tuple(gradients), rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(back[1], back[0], rtol=0, atol=0)  # an offloaded `kept` forgets what was agreed
        pairs.append(sum(sum(each.pairs) for each in kept.untyped_storage().agreed.rounds))
    return pairs


@pytest.mark.parametrize(("hot", "wanted"), [([0, 3, 9], [True] * 4), ([30], [False, True, True, False])])
def test_guests_even_out_a_lopsided_load_and_change_no_result(two, four, hot, wanted):
    for ranks in (two, four):
        alone, helped = zip(*ranks.run(lopsided, hot, wanted), strict=True)
        even = sum(alone) / len(alone)
        assert sum(helped) == sum(alone) and max(helped) - even < 0.4 * (max(alone) - even)


@pytest.mark.parametrize(("ranks", "experts"), [(2, 16), (3, 5), (8, 1), (64, 4)])
def test_visits_keep_within_their_memory_and_pay_their_price(ranks, experts):
    assert not guests.plan_visits([100] * (ranks * experts), ranks, 1)
    assert not guests.plan_visits([0] * (ranks * experts), ranks, 1)
    visited = 0
    for price in (1, 30, 1000) * 20:
        loads = (100 * torch.randn(ranks * experts).exp()).long()
        visits = guests.plan_visits(loads.tolist(), ranks, price)
        work, copies = loads.view(ranks, -1).sum(1).double(), torch.zeros(ranks)
        slowest, shares = work.max(), [(x.expert, share) for x in visits for share in x.shares]
        for visit in visits:
            both = [visit.expert // experts, visit.host]
            work[both] += torch.tensor([-1, 1]) * loads[visit.expert] * len(visit.shares) / guests.SHARES
            copies[both] += 1
        assert len(set(shares)) == len(shares) and copies.max() <= guests.most_copies(experts)
        assert not visits or work.max() + price * copies.max() < slowest
        visited += bool(visits)
    assert visited >= 20


def sharing_tokens(is_tuned, disagrees=False):
    """All ranks have all tokens, which favour the last experts. Returns the pairs that this rank has multiplied."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    choices = torch.tensor([-1, 0, 5, 12, 13, 14, 15, 15, 15, 16])[torch.randint(10, (guests.SHARES, 2))]
    shapes = [(len(choices), FEATURES), choices.shape, (16, 2 * INNER, FEATURES), (16, 2 * INNER)]
    leaves = [torch.randn(s, requires_grad=True) for s in (*shapes, (16, FEATURES, INNER), (16, FEATURES))]
    y = by_a_loop(swiglu, leaves[0], choices, *leaves[1:])
    dx, dgates, *dweights = torch.autograd.grad(y, leaves, grad := torch.randn_like(y))
    x, gates, *weights = (each.detach() for each in leaves)
    if disagrees and rank:
        choices = choices.clamp(max=3)
    own = torch.where(choices < 0, 16, choices - rank * 16 // ranks)
    given = (x, own, gates, *(w.chunk(ranks)[rank] for w in weights), describe(swiglu, 2 * INNER, x.dtype), False)
    place = (False, True, dist.group.WORLD.group_name, 1, is_tuned, 1, 2, ranks)
    with (
        as_on_a_gpu() if is_tuned else contextlib.nullcontext(),
        mock.patch.object(layer, "has_kernel", lambda *_: True),
        mock.patch.object(layer.Layer, "_times", autospec=True, side_effect=layer.Layer._times) as times,
    ):
        found, kept = ops.routed_experts(*given, [choices.numel() // ranks, 2 * INNER], *place)
        pairs = sum(len(call.args[2]) for call in times.call_args_list) // 2
        back = ops.routed_experts_backward(grad, kept, *given, [True] * 4, x.dtype, *place)
    for partial in (found, *back[:2]):
        dist.all_reduce(partial)
    if not disagrees:
        wanted = (y, dx, dgates, *(each.chunk(ranks)[rank] for each in dweights))
        torch.testing.assert_close((found, *back), wanted, rtol=1e-4, atol=1e-3)
    return pairs, kept.untyped_storage().agreed.visits


def test_ranks_that_share_their_tokens_have_guests_too(two, four):
    for ranks, most in ((two, 0.55), (four, 0.65)):  # the last rank's experts have three quarters
        pairs = [each for each, _ in ranks.run(sharing_tokens, False)]
        assert max(pairs) < most * sum(pairs)


def test_guests_of_shared_tokens_are_grouped_with_the_kernels(two_interpreters):
    two_interpreters(sharing_tokens, True)


def test_ranks_that_route_shared_tokens_differently_still_agree_on_visits(two):
    first, second = (visits for _, visits in two.run(sharing_tokens, False, True))
    assert first and first == second


class Peak(TorchDispatchMode):
    """The most bytes that tensors made under it have held at once."""

    def __init__(self, given):
        super().__init__()
        self.held, self.most = weakref.WeakKeyDictionary({x.untyped_storage(): 0 for x in given}), 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor):
                self.held.setdefault(x.untyped_storage(), x.untyped_storage().nbytes())
        self.most = max(self.most, sum(self.held.values()))
        return result


def scratch_with_guests(ranks, sharing):
    """Few tokens all choose the first rank's large experts. Returns backward's bytes over the counted ones."""
    choices = torch.arange(40).view(20, 2) % 8 - (8 * dist.get_rank() if sharing > 1 else 0)
    x, gates, up, down = map(torch.ones, ((20, 256), (20, 2), (8, 512, 256), (8, 256, 256)))
    given = (x, None, x, choices, gates, up, None, down, None, describe(swiglu, 512, x.dtype), False)
    given += ([True, False, True, False], x.dtype, False, sharing > 1, dist.group.WORLD.group_name, ranks, False, 1, 1)
    with Peak((x, choices, gates, up, down)) as peak:
        results = operators._backward(*given, sharing)
    named = _torch.named_arguments(ops.routed_experts_backward, (*given, sharing), {})
    counted = operator_of(ops.routed_experts_backward).scratch("cpu", None, **named)
    return (peak.most - sum(y.nbytes for y in results if y is not None)) / counted


@pytest.mark.parametrize(("ranks", "sharing"), [(2, 1), (1, 2)])
def test_the_plan_counts_the_memory_of_guests(two, ranks, sharing):
    assert 0.5 < max(two.run(scratch_with_guests, ranks, sharing)) <= 1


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
