"""On a CPU, one row times a weight, and a few queries against a short cache, as reductions that Inductor fuses.

One core reads memory faster from several places at once. With 4, a token's matmuls ran at 14.5 GB/s, against MKL's 8.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.ir.sizes import surely
from autopar.ops import attention
from autopar.ops.decoding import are_few
from autopar.ops.packing import multiplied, nf4_values, packed_mm
from autopar.ops.sdpa import token_major

aten = torch.ops.aten

STREAMS = 4
LEAST = 2**16
"""Elements of a weight."""
MOST_PRODUCTS = 2**19
"""Of queries and keys. Up to here, reading all of a cache takes less time than a call of the attention kernel."""


def _mm(a: Tensor, b: Tensor) -> Any:
    is_large = isinstance(b.numel(), int) and b.numel() >= LEAST and b.size(1) % STREAMS == 0
    if not (surely(a.size(0) == 1) and is_large and b.T.is_contiguous() and a.dtype in (torch.float32, torch.bfloat16)):
        return NotImplemented
    return torch.cat([(part.float() * a.float()).sum(-1) for part in b.T.chunk(STREAMS)])[None].to(a.dtype)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _mm(a, b) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


_FIELDS: dict[str, tuple[int, Callable[[Tensor, int], Tensor]]] = {
    "int8": (1, lambda words, index: ((words << (24 - 8 * index)) >> 24).float()),
    "nf4": (2, lambda words, index: nf4_values(words >> (4 * index))),
}
"""How many codes a byte has, and the value of a word's code of some index."""


def _packed_mm(x: Tensor, weight: Tensor, format: str) -> Tensor:
    """The codes are loaded as floats. Inductor's code loads bytes slowly, and under AVX2 any integer."""
    if format not in _FIELDS or weight.size(0) % STREAMS:
        return multiplied(x, weight, format)
    halves, field = _FIELDS[format]
    rows = x.float().view(x.size(0), 1, weight.size(1), halves, -1, 4).movedim(-1, -3).flatten(-3, -2).contiguous()
    planes = rows.as_strided(rows.shape, rows.stride()).unbind(-2)  # or Inductor would gather them anew for each output

    def product(words: Tensor) -> Tensor:
        codes, scales = words[..., :-1].view(torch.int32), words[..., -1:]
        terms = [field(codes, index) * plane for index, plane in enumerate(planes)]
        return (sum(terms[1:], terms[0]) * scales).sum((-2, -1))

    return torch.cat(list(map(product, weight.view(torch.float32).chunk(STREAMS))), 1).to(x.dtype)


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


ONE_ROW = {aten.mm.default: _mm, aten.addmm.default: _addmm, packed_mm: _packed_mm, attention: _attention}
