"""Attention under marks, through FlexAttention. Whole tiles that the marks rule out are skipped."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from autopar import _torch

TILE = 128


def takes(q: Tensor) -> bool:
    return q.is_cuda and q.dtype != torch.float64 and 16 <= q.size(3) <= 256


def forward(q: Tensor, k: Tensor, v: Tensor, query_marks: Tensor, key_marks: Tensor, scale: float) -> Any:
    """The log-sum-exp is left at zero, as `backward` does not read it."""
    out = _attend(q, k, v, query_marks, key_marks, scale)
    return out, q.new_zeros(q.shape[:3], dtype=torch.float32)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, query_marks: Tensor, key_marks: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """FlexAttention's backward can be reached only through autograd, so its forward runs again."""
    with _torch.autograd_restored():
        q, k, v = leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(_attend(q, k, v, query_marks, key_marks, scale), leaves, grad)


def block_mask(query_marks: Tensor, key_marks: Tensor, batch: int) -> Any:
    """Built from each tile's least and greatest marks."""
    from torch.nn.attention.flex_attention import BlockMask  # which imports all of Dynamo

    lengths = query_marks.size(1), key_marks.size(1)
    # What fills the last tile sees nothing and is not seen.
    queries, keys = (
        pad(marks.expand(batch, -1, -1), (0, 0, 0, -marks.size(1) % TILE), value=filler)
        for marks, filler in ((query_marks, -(2**62)), (key_marks, 2**62))
    )
    (query_low, query_high), (key_low, key_high) = (x.unflatten(1, (-1, TILE)).aminmax(dim=2) for x in (queries, keys))
    some = (query_high[:, None, :, None] >= key_low[:, None, None]).all(-1)
    every = (query_low[:, None, :, None] >= key_high[:, None, None]).all(-1)
    count = queries.size(2)

    def is_visible(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return functools.reduce(torch.logical_and, (queries[row, query, i] >= keys[row, key, i] for i in range(count)))

    return BlockMask.from_kv_blocks(*_listed(some & ~every), *_listed(every), TILE, is_visible, lengths)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    tiles = tiles.int()
    return tiles.sum(-1, dtype=torch.int32), tiles.argsort(dim=-1, descending=True, stable=True).int()


def _attend(q: Tensor, k: Tensor, v: Tensor, query_marks: Tensor, key_marks: Tensor, scale: float) -> Tensor:
    tiles = block_mask(query_marks, key_marks, len(q))
    with _torch.recompilations(2**20):  # at its limit, Dynamo would quietly run the form that builds all scores
        return _compiled()(q, k, v, block_mask=tiles, scale=scale, enable_gqa=q.size(1) != k.size(1))


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)  # type: ignore[return-value]
