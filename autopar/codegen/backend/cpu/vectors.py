"""On a CPU, a few rows times a weight, and a few queries against a short cache, as reductions that Inductor fuses.

One core reads memory faster from several places at once. With 4, a token's matmuls ran at 14.5 GB/s, against MKL's 8.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.ir.sizes import surely
from autopar.ops import attention
from autopar.ops.decoding import are_few
from autopar.ops.packing import FORMATS, biased, multiplied, packed_mm, signed_byte, table_values
from autopar.ops.sdpa import token_major

aten = torch.ops.aten

STREAMS = 4
MOST_ROWS = 8
PACKED_STREAMS = 8
LEAST = 2**16
"""Elements of a weight."""
MOST_PRODUCTS = 2**19
"""Of queries and keys. Up to here, reading all of a cache takes less time than a call of the attention kernel."""


def _in_streams(product: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    """Multiply by a weight in several parts at once.

    `product` gives a column for each of a part's rows. Only parts of one length are fused.
    """
    step = max(1, len(weight) // STREAMS)
    return torch.cat([product(part) for part in weight.split(step)], 1)


def _mm(a: Tensor, b: Tensor) -> Any:
    is_large = isinstance(b.numel(), int) and b.numel() >= LEAST and b.T.is_contiguous()
    is_thin = surely(a.size(0) <= MOST_ROWS) and surely(a.stride(1) == 1)
    if not (is_thin and is_large and a.dtype in (torch.float32, torch.bfloat16)):
        return NotImplemented
    return _in_streams(lambda part: (part.float()[:, None] * a.float()).sum(-1).T, b.T).to(a.dtype)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _mm(a, b) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def _packed_mm(bias: Tensor | None, a: Tensor, weight: Tensor, transposed: bool, format: str) -> Tensor:
    """The codes are loaded as floats. Inductor's code loads bytes slowly, and under AVX2 any integer."""
    if format != "int8" and not FORMATS[format].table:
        return multiplied(bias, a, weight, transposed, format)
    product = _along_blocks if transposed else _across_blocks
    return biased(product(a.float(), weight.view(torch.float32), format), bias).to(a.dtype)


def _planes(words: Tensor, format: str) -> list[Tensor]:
    """For each place in a word, the values of the codes there, without their scales."""
    codes = words[..., :-1].view(torch.int32)
    if format == "int8":
        return [signed_byte(codes, index).float() for index in range(4)]
    return [table_values(codes >> (4 * index), format) for index in range(8)]


def _along_blocks(a: Tensor, weight: Tensor, format: str) -> Tensor:
    rows = a.reshape(len(a), 1, weight.size(1), 8 // FORMATS[format].bits, -1, 4).movedim(-1, -3).flatten(-3, -2)
    factors = _stored(rows.contiguous()).unbind(-2)

    def product(words: Tensor) -> Tensor:
        terms = [plane * factor for plane, factor in zip(_planes(words, format), factors, strict=True)]
        return (sum(terms[1:], terms[0]) * words[..., -1:]).sum((-2, -1))

    return _in_streams(product, weight)


def _across_blocks(a: Tensor, weight: Tensor, format: str) -> Tensor:
    """The streams are summed first, as a sum down a whole column would miss the cache at each step."""
    streams = math.gcd(len(weight), PACKED_STREAMS)
    words = weight.unflatten(0, (streams, -1))
    factors = words[..., -1:] * a.reshape(len(a), *words.shape[:2], 1, 1)
    sums = _stored(torch.stack([(plane * factors).sum(1) for plane in _planes(words, format)], -2)).sum(1)
    return torch.unflatten(sums, -2, (4, -1)).movedim(-3, -1).flatten(1)


def _stored(x: Tensor) -> Tensor:
    """`x`, marked so that Inductor stores it, and does not compute it anew for each output."""
    return x.as_strided(x.shape, x.stride())


def _attention(q: Tensor, k: Tensor, v: Tensor, *visibility: Any) -> Any:
    query_marks, key_marks, *_, scale = visibility
    is_short = isinstance(count := q.numel() * k.size(2), int) and count <= MOST_PRODUCTS
    if not (is_short and q.itemsize <= 4 and are_few(q, k, *visibility)):
        return NotImplemented
    pairs = zip(query_marks[:, None, None, :, None].unbind(-1), key_marks[:, None, None, None].unbind(-1), strict=True)
    visible = functools.reduce(torch.logical_and, (query >= key for query, key in pairs))
    keys, values = (x.float()[:, :, None, None] for x in (k, v))
    products = q.float().reshape(len(q), k.size(1), -1, q.size(2), 1, q.size(3)) * keys
    scores = torch.where(visible, products.sum(-1) * scale, -torch.inf)
    top = torch.where((top := scores.amax(-1, keepdim=True)) > -torch.inf, top, 0)
    total = (weights := (scores - top).exp()).sum(-1, keepdim=True).clamp(min=1)
    out = (weights[..., None] * values).sum(-2) / total
    return token_major(out.to(q.dtype).view(q.shape)), (top + total.log()).view(q.shape[:3])


FEW_ROWS = {aten.mm.default: _mm, aten.addmm.default: _addmm, packed_mm: _packed_mm, attention: _attention}
