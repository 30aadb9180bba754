"""Common layers become one operator, and near misses are left as they are. Both give plain PyTorch's numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.models import Lambda, rotate
from tests.parity import assert_same_state, assert_same_step, pair


def scale(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def scale_without_grad(m, x):
    with torch.no_grad():
        constant = scale(x)
    return m.w * (x * constant)


def changed_in_between(m, x):
    active = F.silu(x)
    return active.add_(1) * x.cos()


def hooked_afterwards(m, x):
    active = F.silu(x)
    result = active * x.cos()
    active.register_hook(torch.neg)
    return result


def differentiates_twice(m, x):
    (slope,) = torch.autograd.grad((F.silu(x) * x.cos()).sum(), x, create_graph=True)
    return slope


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.silu(x * 2)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@torch.library.custom_op("tests::silu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x * 2


namesake.register_fake(torch.empty_like)
namesake.register_autograd(lambda _, grad: grad * 2)

TABLE = torch.linspace(-1, 2, 24, dtype=torch.float64).view(3, 8)
CASES = {
    "rms norm": (lambda m, x: m.w * (x * scale(x)), "rms_norm"),
    "scaled by 1 + weight": (lambda m, x: x * scale(x) * (1 + m.w), "rms_norm"),
    "another power": (lambda m, x: m.w * (x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6)), None),
    "another dim": (lambda m, x: m.w * (x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)), None),
    "another tensor": (lambda m, x: m.w * (x * scale(x.cos())), None),
    "a detached scale": (lambda m, x: m.w * (x * scale(x).detach()), None),
    "a scale without grad": (scale_without_grad, None),
    "swiglu": (lambda m, x: F.silu(x) * x.cos(), "gated"),
    "geglu of halves": (lambda m, x: x[..., :4] * F.gelu(x[..., 4:], approximate="tanh"), "gated"),
    "another operator of that name": (lambda m, x: torch.ops.tests.silu(x) * x.cos(), None),
    "a broadcast gate": (lambda m, x: F.silu(x) * m.w, None),
    "changed in between": (changed_in_between, None),
    "a hook on the activation": (hooked_afterwards, None),
    "a custom backward": (lambda m, x: Reversed.apply(x) * x.cos(), None),
    "a gradient inside": (differentiates_twice, None),
    "rotary": (lambda m, x: rotate(x, TABLE, TABLE.square()), "rotary"),
    "learned angles": (lambda m, x: rotate(x, m.w.cos(), m.w.sin()), None),
    "uneven halves": (lambda m, x: x * TABLE + torch.cat((-x[..., 3:], x[..., :3]), dim=-1) * TABLE, None),
}


def operators(compiled):
    return {node.name.partition(":")[2].partition(".")[0] for r in compiled.plan.regions for node in r.nodes}


@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    function, wanted = CASES[name]
    model = Lambda(lambda m, x: function(m, m.first(x)), first=nn.Linear(8, 8), w=nn.Parameter(torch.rand(8)))
    compiled, plain = pair(model.double())
    assert_same_step(compiled, plain, torch.randn(2, 2, 3, 8, dtype=torch.float64))
    assert operators(compiled) & {"rms_norm", "gated", "rotary"} == {wanted} - {None}


def test_a_16_bit_layer_norm_keeps_its_statistics_in_float32():
    compiled, plain = pair(nn.LayerNorm(8).bfloat16())
    x = torch.randn(4, 8).bfloat16()
    for model in (compiled, plain):
        (model(x) * x).sum().backward()
    assert_same_state(compiled, plain, tolerance=0.02)
    (node,) = (node for node in compiled.plan.regions[0].nodes if node.name == ":native_layer_norm")
    assert node.results[1:] == ("float32[4, 1]",) * 2


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)


LOSSES = {
    "plain": (lambda z, y: F.cross_entropy(z, y), True),
    "soft-capped": (lambda z, y: F.cross_entropy(3 * torch.tanh(z / 3), y), True),
    "weights for each token": (lambda z, y: (F.cross_entropy(z, y, reduction="none") * y.cos()).sum(), True),
    "smoothed": (lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1), True),
    "a clipped gradient": (lambda z, y: F.cross_entropy(Clipped.apply(z), y), False),
    "with a z-loss": (lambda z, y: F.cross_entropy(z, y) + z.logsumexp(-1).square().mean(), True),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_heads_gradients_are_made_in_the_forward_pass(name):
    loss, is_fused = LOSSES[name]
    model = Lambda(lambda m, x, y: loss(m.head(m.first(x)), y), first=nn.Linear(4, 4), head=nn.Linear(4, 32))
    compiled, plain = pair(model.double())
    assert_same_step(compiled, plain, torch.randn(16, 4, dtype=torch.float64), torch.arange(16).fill_(3).cumsum(0) % 32)
    loops = [set(chunk.splits) for region in compiled.plan.regions for chunk in region.chunks if not chunk.backward]
    assert any({"head:addmm", "head:grad.mm", "head:grad.mm.1"} <= loop for loop in loops) == is_fused
    assert not any("head:addmm" in region.recompute for region in compiled.plan.regions)
