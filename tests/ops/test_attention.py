"""Attention by blocks of queries against autograd, and the GPU's two ways to attend under marks against that."""

import importlib
from unittest import mock

import pytest
import torch

from autopar.ops import query_blocks, sdpa, tiles, varlen
from autopar.ops.prepared import Prepared
from autopar.ops.scoring import Scoring
from autopar.ops.tiles import Form
from tests.cards import as_on_a_gpu, winning
from tests.kernels.cases import attend

attention = importlib.import_module("autopar.ops.attention")


def written_out(q, k, v, bias, scoring):
    scores = q @ sdpa.per_head(k, q).mT * scoring.scale
    scores = scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores
    visible = (scoring.query_marks[:, None, :, None] >= scoring.key_marks[:, None, None]).all(-1).tril() & scoring.mask
    hidden = {"all": scoring.fill, "product": scoring.fill + bias, "nothing": scoring.fill + (scores + bias)}
    return torch.where(visible, scores + bias, hidden[scoring.replaces]).softmax(-1) @ sdpa.per_head(v, q)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float64).min, -1e4, -2.0, 0.0])
@pytest.mark.parametrize("replaces", ["all", "product", "nothing"])
@pytest.mark.parametrize(("cap", "learns", "gain"), [(0.0, False, 1), (3.0, True, 1), (0.0, False, 1e4)])
def test_blocks_of_queries_give_a_plain_softmaxs_numbers(fill, replaces, cap, learns, gain):
    """The first queries of one row see no key, and with a `gain` the scores rival a fill of -1e4."""
    shapes = (2, 4, 11, 3), (2, 4, 11, 3), (2, 2, 13, 3), (2, 2, 13, 3), (1, 4, 1, 13)
    grad, *tensors = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    padding = (torch.arange(13) < torch.tensor([[0], [3]])).long()[..., None]
    mask = (torch.rand(11, 13) < 0.8).fill_diagonal_(True)[None, None]
    marks = torch.zeros(1, 11, 1, dtype=torch.int64), padding
    scoring = Scoring(tensors[3], None, 0.0, cap, fill, replaces, False, *marks, mask, True, 0.5 * gain)
    out = written_out(*tensors, scoring)
    wanted = [out, *torch.autograd.grad(out, tensors, grad)]
    with torch.no_grad(), mock.patch.object(query_blocks, "BLOCK", 4):
        results = query_blocks.forward(*tensors[:3], scoring)
        found = [results[0], *query_blocks.backward(grad, *tensors[:3], results, scoring, learns)]
    rows = slice(1) if fill == -torch.inf else slice(None)  # NaN spreads through the other's gradients
    torch.testing.assert_close(found[0], out, equal_nan=True)
    for ours, theirs in zip(found[1 : 4 + (learns and fill > -torch.inf)], wanted[1:], strict=False):
        torch.testing.assert_close(ours[rows], theirs[rows], rtol=1e-7, atol=1e-7 * gain)


def tiles_match(form):
    args = tiles._sample(torch.device("cpu"), form)
    ours, plain = (tiles._BOTH_PASSES[name](*args) for name in ("tiles", "plain attention"))
    tolerance = 1e-4 if form.dtype == torch.float32 else 5e-2
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "form",
    [
        Form(torch.float32, 24, 2, causal=True),
        Form(torch.float32, 24, has_bias=True, drops=True, has_cap=True),
        Form(torch.bfloat16, 24, 1, has_bias=True, drops=True, causal=True),
        Form(torch.float32, 24, 1, causal=True, has_cap=True, replaces="nothing", safe=False),
        Form(torch.float32, 24, 1, has_bias=True, causal=True, has_mask=True, replaces="all", safe=False),
        Form(torch.float32, 24, has_bias=True, causal=True, has_mask=True, replaces="product", safe=False),
    ],
)
def test_the_triton_kernel(interpreter, form):
    interpreter(tiles_match, form)


@pytest.mark.parametrize("kind", ["padded", "window", "stripes", "a dense mask", "blind in the middle"])
def test_inner_tiles_go_unmasked_and_edges_do_not(interpreter, kind):
    interpreter(attend, torch.float32, 16, kind, 270, 400)


def pieces(edges, *tensors):
    return zip(*(x.transpose(0, 1)[None].split(edges.diff().tolist(), 2) for x in tensors), strict=True)


def joined(parts):
    return [torch.cat(side, 2)[0].transpose(0, 1) for side in zip(*parts, strict=True)]


def flash_forward(q, k, v, query_edges, key_edges, _longest, _most, _dropout, causal, _debug, scale):
    pairs = zip(pieces(query_edges, q), pieces(key_edges, k, v), strict=True)
    out, lse = joined([sdpa.plain_forward(*own, *other, None, causal, scale) for own, other in pairs])
    return out, lse.T


def flash_backward(grad, q, k, v, out, lse, query_edges, key_edges, _longest, _most, _dropout, causal, *_, scale):
    def one(grad, q, out, lse, k, v):
        dq, dk, dv = sdpa.plain_backward(grad, q, k, v, out, lse, None, causal, scale)
        return dq, sdpa.per_kv_head(dk, k), sdpa.per_kv_head(dv, v)

    pairs = zip(pieces(query_edges, grad, q, out, lse.T), pieces(key_edges, k, v), strict=True)
    return joined([one(*own, *other) for own, other in pairs])


def marks(kind):
    if kind == "padded":
        is_real = torch.arange(96) < torch.tensor([[96], [50]])
        return torch.zeros(2, 96, 1, dtype=torch.int64), (~is_real).long()[..., None]
    documents = torch.arange(96)[None] // torch.tensor([[40], [60]])
    return (torch.stack([documents, -documents], -1),) * 2


def through_the_variable_length_kernel(kind):
    q, grad, k, v = (torch.randn(2, heads, 96, 16) for heads in (2, 2, 1, 1))
    visibility = (*marks(kind), None, True, 0.3)

    def both_passes():
        out, lse = attention.attention(q, k, v, *visibility)
        return out, attention.attention_backward(grad, q, k, v, out, lse, *visibility)

    wanted, flash = both_passes(), mock.Mock(_flash_attention_forward=flash_forward)
    flash._flash_attention_backward = mock.Mock(side_effect=flash_backward)
    with (
        as_on_a_gpu(),
        winning("variable-length flash"),
        mock.patch.multiple(varlen, aten=flash, takes_flash=lambda *_: True),
        mock.patch.object(varlen, "_sequences", wraps=varlen._sequences) as reading,
        Prepared().shared(),
    ):
        for _layer in range(2):
            torch.testing.assert_close(both_passes(), wanted, rtol=1e-4, atol=1e-4)
    assert flash._flash_attention_backward.called and reading.call_count == 1


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_batches_reach_the_variable_length_kernel_and_marks_are_read_once(interpreter, kind):
    interpreter(through_the_variable_length_kernel, kind)
