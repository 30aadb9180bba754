"""Attention through autopar's Triton kernel, which skips the tiles that the marks or a boolean mask rule out."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from autopar.ops import autotune, prepared, query_blocks
from autopar.ops.query_blocks import Gradients, Results, empty_results
from autopar.ops.scoring import Scoring
from autopar.ops.sdpa import empty_token_major

MAX_WIDTH = 256
TILE = 128
"""The kernel skips tiles of so many queries and keys."""


class Form(NamedTuple):
    """What the kernel is compiled for."""

    dtype: torch.dtype
    width: int
    marks: int = 0
    has_bias: bool = False
    drops: bool = False
    causal: bool = False
    has_mask: bool = False
    has_cap: bool = False
    replaces: str | None = None
    """None without a fill."""
    safe: bool = True


def form_of(q: Tensor, scoring: Scoring) -> Form:
    has_mask = scoring.mask is not None and scoring.mask.dtype == torch.bool
    has_bias = scoring.bias is not None or (scoring.mask is not None and not has_mask)
    marks, replaces = scoring.marks[1].size(2) if scoring.marks else 0, scoring.replaces if scoring.has_fill else None
    flags = has_bias, scoring.draws is not None, scoring.causal, has_mask, bool(scoring.cap)
    return Form(q.dtype, q.size(3), marks, *flags, replaces, scoring.safe)


def takes(q: Tensor, scoring: Scoring) -> bool:
    """Whether the kernel serves these arguments. Each form must first agree with plain operators on a sample."""
    if not autotune.on_gpu(q) or q.dtype == torch.float64 or q.size(3) > MAX_WIDTH or not q.numel():
        return False
    form = form_of(q, scoring)
    return autotune.preferred(("tiles", form), _BOTH_PASSES, lambda: _sample(q.device, form)) is _BOTH_PASSES["tiles"]


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Results:
    from autopar_kernels import attention  # which imports Triton

    attention.forward(results := empty_results(q), q, k, v, _for_kernel(scoring.with_one_bias(), q, k))
    return results


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, results: Results, scoring: Scoring, learns: bool
) -> Gradients:
    """The gradients of q, k and v, and of the bias if it `learns`."""
    from autopar_kernels import attention

    (dq, dk, dv), bias = map(empty_token_major, (q, k, v)), scoring.bias
    dbias = bias.new_zeros(bias.shape, dtype=torch.float32) if learns and bias is not None else None
    attention.backward((dq, dk, dv, dbias), grad, q, k, v, results, _for_kernel(scoring.with_one_bias(), q, k))
    return dq, dk, dv, None if dbias is None or bias is None else dbias.to(bias.dtype)


def _for_kernel(scoring: Scoring, q: Tensor, k: Tensor) -> Any:
    from autopar_kernels import attention

    marks, flags, spans = prepared.once(_read_marks, *scoring.marks) if scoring.marks else (None, None, None)
    if scoring.mask is not None:
        own = _read_mask(scoring.mask, q.size(2), k.size(2))
        spans = _spans(own if flags is None else (own[0] & flags[0], own[1] & flags[1]))
    fill = attention.Fill(scoring.fill, scoring.replaces, scoring.floor(q, k)) if scoring.has_fill else None
    sight = attention.Sight(scoring.causal, marks, scoring.mask, spans)
    return attention.Scoring(
        scoring.scale, sight, scoring.cap, scoring.bias, fill, scoring.safe, scoring.draws, scoring.dropout
    )


_Flags = tuple[Tensor, Tensor]
"""For each row, tile of queries and tile of keys: whether a query may see a key, and whether all see all."""


def _read_marks(query_marks: Tensor, key_marks: Tensor) -> tuple[tuple[Tensor, Tensor], _Flags, tuple[Tensor, Tensor]]:
    """The marks in 32 bits, their flags and their spans.

    A tile of queries may meet a tile of keys only if its greatest marks reach that one's least, and sees all of it if
    its least marks reach that one's greatest.
    """

    def extremes(marks: Tensor) -> tuple[Tensor, Tensor]:
        filled = torch.cat([marks, marks[:, -1:].expand(-1, -marks.size(1) % TILE, -1)], 1)
        return torch.unflatten(filled, 1, (-1, TILE)).aminmax(dim=2)  # type: ignore[no-any-return]

    order = key_marks.flatten().sort().values  # a mark's place in it compares as the mark does
    query, key = (
        torch.searchsorted(order, x.contiguous(), out_int32=True, right=True) for x in (query_marks, key_marks)
    )
    (least_query, greatest_query), (least_key, greatest_key) = extremes(query), extremes(key)
    meets = (greatest_query[:, :, None] >= least_key[:, None]).all(-1)
    sees_all = (least_query[:, :, None] >= greatest_key[:, None]).all(-1)
    return (query, key), (meets, sees_all), _spans((meets, sees_all))


def _read_mask(mask: Tensor, queries: int, keys: int) -> _Flags:
    rows, columns = (1 if size == 1 else TILE for size in mask.shape[2:])
    if mask.size(2) % rows or mask.size(3) % columns:
        mask = pad(mask, (0, -mask.size(3) % columns, 0, -mask.size(2) % rows))
    tiled = mask.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))
    shape = len(mask), math.ceil(queries / TILE), math.ceil(keys / TILE)
    return tiled.any((1, 3, 5)).expand(shape), tiled.all((1, 3, 5)).expand(shape)


def _spans(flags: _Flags) -> tuple[Tensor, Tensor]:
    """For each tile of queries, and of keys: the range of tokens that it meets, and one that it meets in full."""

    def along_last(meets: Tensor, sees_all: Tensor) -> Tensor:
        starts = torch.arange(meets.size(2), dtype=torch.int32, device=meets.device) * TILE

        def first(flags: Tensor) -> Tensor:
            return torch.where(flags, starts, meets.size(2) * TILE).amin(2)

        inner = first(sees_all)
        inner_end = first(~sees_all & (starts > inner[..., None]))
        return torch.stack([first(meets), torch.where(meets, starts + TILE, 0).amax(2), inner, inner_end], -1)

    return along_last(*flags), along_last(*(x.mT for x in flags))


def _both_passes(ahead: Any, back: Any, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Any:
    results = ahead(q, k, v, scoring)
    return results[0], *back(grad, q, k, v, results, scoring, True)


_BOTH_PASSES = {
    "plain attention": functools.partial(_both_passes, query_blocks.forward, query_blocks.backward),
    "tiles": functools.partial(_both_passes, forward, backward),
}


def _sample(device: torch.device, form: Form) -> tuple[Any, ...]:
    """Arguments of this form. Under marks, the first queries see no key."""
    generator, tokens = torch.Generator(device).manual_seed(0), 272

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=form.dtype)

    scoring = Scoring(cap=2.0 * form.has_cap, safe=form.safe, causal=form.causal, scale=form.width**-0.5)
    if form.marks:
        places = torch.arange(tokens, device=device)[None, :, None].expand(-1, -1, form.marks)
        scoring = scoring._replace(query_marks=(places - 3) // 100, key_marks=places // 100)
    if form.has_bias:
        scoring = scoring._replace(bias=normal(1, 1, tokens, tokens))
    if form.has_mask:
        scoring = scoring._replace(mask=normal(1, 1, tokens, tokens) > -1)
    if form.drops:
        draws = torch.rand(1, 2, tokens, generator=generator, device=device, dtype=torch.float32)
        scoring = scoring._replace(draws=draws, dropout=0.25)
    if form.replaces:
        scoring = scoring._replace(fill=torch.finfo(torch.float32).min, replaces=form.replaces)
    return *(normal(1, heads, tokens, form.width) for heads in (2, 2, 1, 1)), scoring
