"""Every rule, rewrite and view is checked by running it."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import autopar
from autopar import ops
from autopar.analysis.rules import Part, signature, table
from autopar.frontend.lowerings.functional import grouped_mm
from autopar.ir.layout import Shard
from autopar.ops import decoding, float8, host, microbatches, packing
from autopar.ops.scans.operators import Scan, delta_rule, ssd_scan
from autopar.testing import check_rules
from tests.models import Lambda, rotate
from tests.scans import OPERANDS

aten = torch.ops.aten


def r(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def i(high, *shape):
    return torch.randint(high, shape)


def scan_operands(kind):
    return [x.requires_grad_() for x in OPERANDS[kind](groups=2, heads=4, width=2, features=3)]


def labels(*shape):
    return i(12, *shape).masked_fill(torch.rand(shape) < 0.3, -100)


def written(x, y):
    x = x * 2
    x[1], x[:, 2:8], x[::2, 9] = y[0], y[:, :6], 3.0
    x[x > 1] = 0.5
    return x.t().mul_(2)


def batch_norm(x, w, b, training):
    return F.batch_norm(x, w.detach() * 0.1, b.detach().exp(), w, b, training)


def packed(x, w):
    small = packing.pack(w, "nf4", 16)
    products = (
        packing.packed_mm(x[:, 0], x, small, True, "nf4"),
        packing.packed_mm(x[0], x[:, :12], small, False, "nf4"),
    )
    return packing.unpack(small, "nf4", x.dtype), *products


def in_float8(x, w, dy):
    small = packing.pack(w, "mxfp8", 16)
    products = float8.float8_linear(dy[0], x, small, True, False), float8.float8_linear(x[0], dy, small, False, True)
    return *products, float8.float8_outer(dy.T, x, True)


def few_bits(*shape):
    """Float8 holds these exactly, and so float32 does their products' sums."""
    return (i(15, *shape) - 7).double()


def general(*tensors):
    q, k, v, bias, draws = (x.detach() for x in tensors)
    rest = (bias, draws.sigmoid().float(), 0.3, 2.0, -3.0, "product", False, None, None, None, True, 0.5)
    return ops.general_attention_backward(q, q, k, v, *ops.general_attention(q, k, v, *rest), [True] * 4, *rest)


attend = F.scaled_dot_product_attention
POOLS = (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d)
POOLS_3D = (F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d)
ACTIVATIONS = (F.gelu, F.silu, F.relu, F.elu, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, F.mish, F.softplus)
torch.manual_seed(0)

CASES = {
    "packed weights": (packed, few_bits(12, 192), few_bits(12, 192)),
    "float8": (in_float8, few_bits(12, 192), few_bits(12, 192), few_bits(12, 12)),
    "matmul": (lambda x, w: x @ w, r(4, 6, 12), r(12, 4)),
    "spaced": (lambda x: x * torch.linspace(-1, 2, 12) + torch.logspace(0, 1, 12), r(4, 12)),
    "linear": (F.linear, r(12, 6), r(4, 6), r(4)),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=0.5, alpha=2), r(4, 1), r(4, 6), r(6, 12)),
    "bmm": (torch.baddbmm, r(4, 1, 6), r(4, 6, 12), r(4, 12, 6)),
    "einsum": (lambda x, y: torch.einsum("bikc,bjkc->bijc", x, y), r(2, 4, 6, 2), r(2, 4, 6, 2)),
    "vectors": (lambda m, v: (m @ v, v @ v, v.outer(v)), r(4, 6), r(6)),
    "attention": (attend, r(2, 4, 6, 4), r(2, 4, 4, 4), r(2, 4, 4, 4)),
    "causal": (functools.partial(attend, is_causal=True), r(1, 2, 12, 4), r(1, 2, 12, 4), r(1, 2, 12, 4)),
    "masked": (attend, r(4, 6, 4, 2), r(4, 6, 4, 2), r(4, 6, 4, 2), i(3, 4, 1, 4, 4) > 0),
    "biased": (attend, r(2, 4, 4, 2), r(2, 4, 6, 2), r(2, 4, 6, 2), r(4, 1, 6).detach()),
    "dropout and a bias in the kernel": (
        general,
        r(2, 4, 4, 2),
        r(2, 2, 6, 2),
        r(2, 2, 6, 2),
        r(1, 4, 4, 6),
        r(2, 4, 4),
    ),
    "learned bias": (attend, r(2, 4, 4, 2), r(2, 4, 6, 2), r(2, 4, 6, 2), r(4, 4, 6)),
    "grouped": (functools.partial(attend, enable_gqa=True), r(2, 12, 4, 2), r(2, 2, 4, 2), r(2, 2, 4, 2)),
    "one kv head": (
        functools.partial(attend, enable_gqa=True, is_causal=True),
        r(1, 4, 4, 2),
        r(1, 1, 4, 2),
        r(1, 1, 4, 2),
    ),
    "convolution": (lambda *a: F.conv2d(*a, stride=2, padding=1), r(4, 6, 5, 5), r(12, 6, 3, 3), r(12)),
    "grouped convolution": (lambda *a: F.conv1d(*a, groups=6), r(4, 12, 5), r(18, 2, 3), r(18)),
    "transposed": (F.conv_transpose2d, r(2, 4, 3, 3), r(4, 6, 2, 2), r(6)),
    "grouped transposed": (lambda *a: F.conv_transpose1d(*a, groups=4), r(2, 8, 3), r(8, 3, 2), r(12)),
    "pooling": (lambda x: [pool(x, 2) for pool in POOLS], r(4, 6, 5, 5)),
    "pooling in 3d": (lambda x: [pool(x, 2) for pool in POOLS_3D], r(2, 2, 3, 3, 3)),
    "mirrored padding": (
        lambda *xs: [F.pad(x, [1, 2] * (x.ndim - 2), mode) for x in xs for mode in ("reflect", "replicate")],
        *(r(2, 2, *[3] * n) for n in (1, 2, 3)),
    ),
    "upsampling": (
        lambda *xs: [
            F.interpolate(x, scale_factor=2, mode=mode)
            for x, modes in zip(xs, (["linear"], ["bilinear", "bicubic"], ["trilinear"]), strict=True)
            for mode in ("nearest", *modes)
        ],
        *(r(2, 2, *[2] * n) for n in (1, 2, 3)),
    ),
    "embedding": (lambda w, ids: F.embedding(ids, w, padding_idx=7), r(12, 4), i(12, 4, 6)),
    "scaled embedding": (lambda w, ids: F.embedding(ids, w, scale_grad_by_freq=True), r(12, 4), i(12, 4, 6)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (2, 4), w, b), r(4, 6, 2, 4), r(2, 4), r(2, 4)),
    "bare layer norm": (lambda x: F.layer_norm(x.transpose(0, 1), (4,)), r(4, 6, 4)),
    "rms norm": (lambda x, w: F.rms_norm(x, (6,), w), r(4, 6), r(6)),
    "group norm": (lambda x, w, b: F.group_norm(x, 6, w, b), r(4, 12, 3), r(12), r(12)),
    "batch norm": (lambda *a: (batch_norm(*a, True), batch_norm(*a, False)), r(4, 6, 2, 2), r(6), r(6)),
    "instance norm": (F.instance_norm, r(4, 2, 6)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp(0)), r(4, 6, 4)),
    "cross entropy": (F.cross_entropy, r(12, 12), labels(12)),
    "smoothed and weighted": (
        lambda x, y, w: [F.cross_entropy(x, y, w, label_smoothing=0.2, reduction=k) for k in ("mean", "sum", "none")],
        *(r(4, 12, 2), labels(4, 2), r(12).detach().exp()),
    ),
    "soft targets": (lambda x, p: F.cross_entropy(x, p.softmax(1)), r(4, 6), r(4, 6)),
    "other losses": (
        lambda x, y, t: (F.nll_loss(x, t), F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid())),
        *(r(4, 12), r(4, 12), labels(4)),
    ),
    "sums": (lambda x: (x.sum(), x.sum(1), x.mean((0, 2), True), x.var(1), x.std(), x.norm(dim=0)), r(4, 6, 2)),
    "extremes": (lambda x: (x.amax(0), x.amin((0, 1)), x.max(), x.max(1), x.min(0, True), x.median(1)), r(4, 6)),
    "positions": (lambda x: (x.argmax(1), x.argmin(0), x.argmax(), (x > 0).any(1), (x > 0).all(0)), r(4, 6)),
    "sorting": (lambda x: (x.topk(2), x.sort(0), x.sort(stable=True, dim=1), x.flip(0), x.roll(2, 1)), r(4, 6)),
    "scans": (
        lambda x, y: (x.cumsum(0), x.logcumsumexp(1), x.cummax(0), x.cummin(1), y.cumprod(0), y.prod(1)),
        r(4, 6),
        r(4, 6).detach(),
    ),
    "broadcasting": (
        lambda x, y, s: (x + y, x - x * y, -x * s, torch.where(x > y, x, y), x.float()),
        r(4, 1, 6),
        r(12, 1),
        r(),
    ),
    "integers": (lambda x, s: (x.masked_fill(x > 0, s), x.long() // x.long().abs().add(1)), r(4, 6), r()),
    "activations": (lambda x: [f(x) for f in ACTIVATIONS], r(4, 6)),
    "complex": (
        lambda x, a: torch.view_as_real(torch.view_as_complex(x) * torch.polar(a.abs(), a) + torch.complex(a, a)),
        *(r(4, 6, 2), r(6)),
    ),
    "reshapes": (lambda x: (x.view(24, 4) * 2, x.view(6, 16) * 2, x.permute(2, 0, 1).flatten() * 2), r(4, 6, 4)),
    "fused projections": (lambda x: [t.sin() for t in (*x.chunk(3, 1), *x.split([12, 24], 1), *x.unbind())], r(2, 36)),
    "slices": (lambda x: (x[:, 1:-1] * 2, x[::3] * 2, x[2] * 2, x[:0] * 2, x[:, None].expand(4, 6, 12) * 2), r(4, 12)),
    "joins": (lambda x, y: (torch.cat([x, y, x], 1), torch.stack([x, x], 1), x.repeat(2, 1, 3)), r(4, 12), r(4, 24)),
    "mixed join": (lambda x, n: torch.cat([x, n, x.new_zeros(0)]), r(4, 6), i(5, 2, 6)),
    "padding": (lambda x: (F.pad(x, (12, 0)), F.pad(x, (1, -2, 4, 8), value=2.0)), r(4, 12)),
    "writes": (written, r(4, 12), r(4, 12)),
    "strides": (lambda x: ((x * 2).as_strided((3, 2), (2, 5), 1), (x * 2).t().as_strided((24,), (1,))), r(4, 6)),
    "windows": (lambda x: (x.unfold(1, 2, 2) * 2, x.diagonal() * 2, x.tril(), F.unfold(x[None, None], 2)), r(4, 6)),
    "gather": (lambda x, n: (x.gather(1, n), x.gather(1, n[:2])), r(4, 12), i(12, 4, 6)),
    "scatter": (
        lambda x, n, s: (
            x.scatter(1, n, s),
            x.scatter(1, n, 2.0),
            x.scatter_add(1, n, s),
            x.scatter_reduce(1, n, s, "amax"),
        ),
        *(r(4, 12), torch.rand(4, 12).argsort()[:, :6], r(4, 6)),
    ),
    "index": (lambda x, a, b: (x[a], x[:, a, b], x[a, :, b], x.index_select(1, b)), r(4, 6, 4), i(4, 6, 1), i(4, 4)),
    "index put": (
        lambda x, n, v: (x.index_put((n,), v), x.index_put((n // 2,), v[0], True), x.index_add(0, n // 2, v)),
        *(r(12, 4), torch.randperm(12)[:6], r(6, 4)),
    ),
    "constructors": (
        lambda x: (
            x + torch.arange(12),
            torch.arange(3, 15) * x,
            torch.arange(1, 7, 0.5),
            torch.zeros_like(x),
            x.new_ones(6),
        ),
        r(4, 12),
    ),
    "rms norm with a weight": (lambda x, w: F.rms_norm(x, [6], w, 1e-5), r(4, 2, 6), r(6)),
    "rotary": (rotate, r(2, 4, 6, 4), r(2, 1, 6, 4).detach(), r(6, 4).detach()),
    "gated": (lambda x, y: (F.silu(x) * y, y * F.gelu(x, approximate="tanh")), r(4, 6), r(4, 6)),
    "marks": (
        lambda q, k, v, ids: attend(
            q, k, v, (ids[:, None, :, None] == ids[:, None, None]) & torch.ones(8, 8).bool().tril()
        ),
        *(r(2, 2, 8, 4), r(2, 2, 8, 4), r(2, 2, 8, 4), i(2, 2, 8)),
    ),
    "histogram": (lambda x: x.detach().histc(5, -1, 2), r(6, 4)),
    "grouped matmul": (lambda x, w: grouped_mm(x, w, torch.tensor([5, 5, 7, 12]).int()), r(12, 6), r(4, 6, 12)),
    "ctc": (
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y + 1, torch.tensor([9, 7] * 3), torch.tensor([3, 1, 2] * 2)),
        *(r(9, 6, 5), i(4, 6, 3)),
    ),
    "triangular solve": (
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        r(6, 3, 3),
        r(6, 3, 4),
    ),
    "live tokens": (
        lambda a, b, c, live, marks: (
            ops.live_mm(c, a, b, live.flatten()),
            ops.live_outer(a.T, a, live.flatten()),
            ops.seen_tokens(live, marks, marks[:1], True),
            ops.blind_rows(live, marks[:1], marks, True),
            ops.mirrored(marks, 0),
            ops.live_first(live.view(2, 3, 2), 4),
            ops.uniform_at(marks[0, 0, 0], marks[..., 0], marks[0, 0]),
        ),
        *(r(12, 6).detach(), r(6, 6).detach(), r(6).detach(), i(2, 6, 2).bool(), i(3, 6, 2, 2)),
    ),
    "mamba-2": (functools.partial(Scan.apply, ssd_scan), *scan_operands("ssd")),
    "delta rule": (functools.partial(Scan.apply, delta_rule), *scan_operands("delta")),
    "short convolution": (
        lambda x, w, b: [F.conv1d(x.mT, w[..., :taps], b, 1, pad, groups=6) for taps, pad in ((4, 3), (3, 0), (2, 1))],
        *(r(2, 5, 6), r(6, 1, 4), r(6)),
    ),
    "lstm": (torch.nn.LSTM(3, 2).double(), r(3, 6, 3)),
    "dropout": (lambda x: F.dropout(x, 0.5), r(4, 6, 12)),
    "no rule": (lambda x: torch.linalg.matrix_exp(x), r(2, 3, 3)),
}


@functools.cache
def checked(name):
    return check_rules(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_pieces_recombine_to_the_whole(name):
    assert checked(name)


def test_every_rule_has_a_case():
    covered = {op for name in CASES for op, _ in checked(name)}
    ours = {
        op
        for op, known in table.OPERATORS.items()
        if known.rule and getattr(op, "namespace", None) in ("aten", "autopar")
        if torch.Tag.pointwise not in op.tags  # they share one rule
    }
    calling_the_model = {*host.FUNCTIONS, host.guard}  # see test_plain.py
    on_real_ranks = {ops.routed_experts, ops.routed_experts_backward, ops.on_selected, ops.own_uniform}
    without_kernels = {decoding.appended, microbatches.uniform_rows}  # see test_generate.py and test_microbatches.py
    without_kernels |= {microbatches.window, microbatches.joined, microbatches.total, microbatches.lasting}
    assert ours - covered == calling_the_model | on_real_ranks | without_kernels


@pytest.mark.parametrize(
    ("case", "factors"),
    [
        ("grouped", {"batch", "kv", "head", "query"}),
        ("mamba-2", {"batch", "group", "head"}),
        ("delta rule", {"batch", "group", "head"}),
        ("embedding", {"vocab"}),
        ("cross entropy", {"source", "class"}),
        ("fused projections", {"block1"}),
        ("grouped convolution", {"g"}),
    ],
)
def test_the_unusual_splits_exist(case, factors):
    assert factors <= {factor for _, factor in checked(case)}


WRONG_RULES = {
    "a bias on every device": (aten.addmm.default, "linear", lambda *_, **__: "n, m k, k n -> m n"),
    "softmax in pieces": (aten._softmax.default, "softmax", lambda *_: "... -> ..."),
    "a maximum that is summed": (aten.amax.default, "extremes", lambda *_: "a b -> b"),
    "local indices": (
        aten.embedding.default,
        "embedding",
        lambda c, *_: replace(signature(c, "v d, ... -> ... d"), local=lambda _, w, n, *a: w[n % len(w)]),
    ),
}


@pytest.mark.parametrize("fault", WRONG_RULES)
def test_a_wrong_rule_is_caught(fault, replace_rule):
    op, case, maker = WRONG_RULES[fault]
    replace_rule(op, maker)
    with pytest.raises(AssertionError, match="is wrong"):
        check_rules(*CASES[case])


@torch.library.custom_op("tests::row_scale", mutates_args=())
def row_scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x / x.norm(dim=-1, keepdim=True) * weight


row_scale.register_fake(lambda x, weight: torch.empty_like(x))


def test_a_users_operator_is_replicated_until_it_has_a_rule(replace_rule):
    model, x = Lambda(lambda _, x: row_scale(x, x[0])), torch.randn(4, 6, dtype=torch.float64)
    before = autopar.plan(model, 2, example_args=x)
    assert before.replicated == {"row_scale": 1}
    assert "row_scale x1" in str(before)
    replace_rule(row_scale, lambda *_: "... _, _ -> ... _")
    assert autopar.plan(model, 2, example_args=x).replicated == {}
    assert (torch.ops.tests.row_scale.default, "d-1") in check_rules(model, x)


def test_a_malformed_rule_is_explained(replace_rule):
    replace_rule(row_scale, lambda *_: "a b -> a b")
    with pytest.raises(autopar.UsageError, match="one term for each tensor"):
        check_rules(row_scale, torch.randn(4, 6), torch.randn(6))


def test_an_index_out_of_range_raises_on_every_shard():
    part = Part((12, 4), (Shard(0),), (2,), (1,))
    local, mine = part.locate(0, torch.tensor([-1, 0, 7, 12]))
    assert (local.tolist(), mine.tolist()) == ([6, 0, 1, 6], [False, False, True, False])
