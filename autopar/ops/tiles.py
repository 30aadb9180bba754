"""Attention through autopar's Triton kernel, which skips the tiles that the marks rule out.

Its statistics have two numbers for each query: the top score, and the log of the sum below it. Their sum would lose the
second where a bias of the dtype's minimum hides a whole row.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.ops import autotune, prepared
from autopar.ops.hashing import mix
from autopar.ops.sdpa import additive, empty_token_major, per_head, per_kv_head, scores, token_major

MAX_WIDTH = 256
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Scoring(NamedTuple):
    """The arguments of `general_attention` after q, k and v."""

    draws: Tensor | None
    dropout: float
    query_marks: Tensor | None
    key_marks: Tensor | None
    mask: Tensor | None
    causal: bool
    scale: float


def takes(q: Tensor, scoring: Scoring) -> bool:
    """Whether the kernel serves these arguments. Each form must first agree with plain operators on a sample."""
    if not autotune.on_gpu(q) or q.dtype == torch.float64 or q.size(3) > MAX_WIDTH or not q.numel():
        return False
    marks = 0 if scoring.key_marks is None else scoring.key_marks.size(2)
    form = (q.dtype, q.size(3), marks, scoring.mask is not None, scoring.draws is not None, scoring.causal)
    return autotune.preferred(("tiles", form), _BOTH_PASSES, lambda: _sample(q.device, *form)) is _BOTH_PASSES["tiles"]


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    from autopar_kernels import attention  # which imports Triton

    out, statistics = empty_token_major(q), q.new_empty(*q.shape[:3], 2, dtype=torch.float32)
    attention.forward(out, statistics, q, k, v, _for_kernel(scoring, q.dtype))
    return out, statistics


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, scoring: Scoring, learns: bool
) -> Gradients:
    """The gradients of q, k and v, and of the mask if it `learns`."""
    from autopar_kernels import attention

    (dq, dk, dv), mask = map(empty_token_major, (q, k, v)), scoring.mask
    dmask = mask.new_zeros(mask.shape, dtype=torch.float32) if learns and mask is not None else None
    attention.backward((dq, dk, dv, dmask), grad, q, k, v, out, statistics, _for_kernel(scoring, q.dtype))
    return dq, dk, dv, None if dmask is None or mask is None else dmask.to(mask.dtype)


def plain_forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """What the kernel computes, in plain operators that build the scores."""
    logits = _logits(q, k, scoring)
    top = logits.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)  # a query that sees no key gives zeros
    total = (logits - top).exp().sum(-1, keepdim=True)
    log_total = total.masked_fill(total == 0, 1).log()
    weights = (logits - top - log_total).exp() * _kept(scoring, k.size(2), logits.dtype)
    return token_major((weights @ per_head(v, q).to(weights.dtype)).to(q.dtype)), torch.cat([top, log_total], -1)


def plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, scoring: Scoring, learns: bool
) -> Gradients:
    weights = (_logits(q, k, scoring) - statistics[..., :1] - statistics[..., 1:]).exp()
    kept, mask = _kept(scoring, k.size(2), weights.dtype), scoring.mask
    grad, queries, keys, values, out = (x.to(weights.dtype) for x in (grad, q, per_head(k, q), per_head(v, q), out))
    dscores = weights * (grad @ values.mT * kept - (grad * out).sum(-1, keepdim=True))
    dq, dk = scoring.scale * dscores @ keys, per_kv_head(scoring.scale * dscores.mT @ queries, k)
    dq, dk, dv = (token_major(x.to(q.dtype)) for x in (dq, dk, per_kv_head((weights * kept).mT @ grad, v)))
    return dq, dk, dv, dscores.sum_to_size(mask.shape).to(mask.dtype) if learns and mask is not None else None


def _logits(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    logits = scores(q.to(wide), per_head(k, q).to(wide), additive(scoring.mask, wide), scoring.causal, scoring.scale)
    if scoring.query_marks is None or scoring.key_marks is None:
        return logits
    return logits.masked_fill(
        (scoring.query_marks[:, None, :, None] < scoring.key_marks[:, None, None]).any(-1), -math.inf
    )


def _kept(scoring: Scoring, keys: int, dtype: torch.dtype) -> Tensor | int:
    """Dropout's factors. Each is a hash of its query's draw and its key's position, so any split repeats them."""
    if scoring.draws is None:
        return 1
    rows, columns = mix((scoring.draws * 2**24).long()), mix(torch.arange(keys, device=scoring.draws.device) + 2**24)
    samples = (mix(rows[..., None] ^ columns) >> 8).float() / 2**24
    return (samples >= scoring.dropout).to(dtype) / (1 - scoring.dropout)


def _for_kernel(scoring: Scoring, dtype: torch.dtype) -> Any:
    from autopar_kernels import attention

    query_marks, key_marks = scoring.query_marks, scoring.key_marks
    marks = None if query_marks is None or key_marks is None else prepared.once(with_spans, query_marks, key_marks)
    bias = additive(scoring.mask, dtype)
    return attention.Scoring(scoring.scale, scoring.causal, marks, bias, scoring.draws, scoring.dropout)


def with_spans(query_marks: Tensor, key_marks: Tensor) -> Any:
    """The marks as the kernel takes them: in 32 bits, and with the ranges of tokens that each tile meets.

    A tile of queries may meet a tile of keys only if its greatest marks reach that one's least, and sees all of it if
    its least marks reach that one's greatest.
    """
    from autopar_kernels.attention import TILE, Marks

    def extremes(marks: Tensor) -> tuple[Tensor, Tensor]:
        filled = torch.cat([marks, marks[:, -1:].expand(-1, -marks.size(1) % TILE, -1)], 1)
        return torch.unflatten(filled, 1, (-1, TILE)).aminmax(dim=2)  # type: ignore[no-any-return]

    def spans(meets: Tensor, sees_all: Tensor) -> Tensor:
        starts = torch.arange(meets.size(2), dtype=torch.int32, device=meets.device) * TILE

        def first(flags: Tensor) -> Tensor:
            return torch.where(flags, starts, meets.size(2) * TILE).amin(2)

        inner = first(sees_all)
        inner_end = first(~sees_all & (starts > inner[..., None]))
        return torch.stack([first(meets), torch.where(meets, starts + TILE, 0).amax(2), inner, inner_end], -1)

    order = key_marks.flatten().sort().values  # a mark's place in it compares as the mark does
    query, key = (
        torch.searchsorted(order, x.contiguous(), out_int32=True, right=True) for x in (query_marks, key_marks)
    )
    (least_query, greatest_query), (least_key, greatest_key) = extremes(query), extremes(key)
    meets = (greatest_query[:, :, None] >= least_key[:, None]).all(-1)
    sees_all = (least_query[:, :, None] >= greatest_key[:, None]).all(-1)
    return Marks(query, key, spans(meets, sees_all), spans(meets.mT, sees_all.mT))


def _both_passes(ahead: Any, back: Any, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Any:
    out, statistics = ahead(q, k, v, scoring)
    return out, *back(grad, q, k, v, out, statistics, scoring, True)


_BOTH_PASSES = {
    "plain attention": functools.partial(_both_passes, plain_forward, plain_backward),
    "tiles": functools.partial(_both_passes, forward, backward),
}


def _sample(
    device: torch.device, dtype: torch.dtype, width: int, marks: int, masked: bool, drops: bool, causal: bool
) -> tuple[Any, ...]:
    generator, tokens = torch.Generator(device).manual_seed(0), 272

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    marked = (torch.arange(tokens, device=device) // 100)[None, :, None].expand(-1, -1, marks) if marks else None
    draws = torch.rand(1, 2, tokens, generator=generator, device=device, dtype=torch.float32) if drops else None
    mask = normal(1, 1, tokens, tokens) if masked else None
    scoring = Scoring(draws, 0.25 if drops else 0.0, marked, marked, mask, causal, width**-0.5)
    return *(normal(1, heads, tokens, width) for heads in (2, 2, 1, 1)), scoring
