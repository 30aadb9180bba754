"""On a CPU, one row times a weight as reductions that Inductor fuses with their neighbours.

One core reads memory faster from several places at once. With 4, a token's matmuls ran at 14.5 GB/s, against MKL's 8.
"""

from typing import Any

import torch
from torch import Tensor

from autopar.ir.sizes import surely
from autopar.ops.packing import multiplied, packed_mm

aten = torch.ops.aten

STREAMS = 4
LEAST = 2**16
"""Elements of a weight."""


def _mm(a: Tensor, b: Tensor) -> Any:
    is_large = isinstance(b.numel(), int) and b.numel() >= LEAST and b.size(1) % STREAMS == 0
    if not (surely(a.size(0) == 1) and is_large and b.T.is_contiguous() and a.dtype in (torch.float32, torch.bfloat16)):
        return NotImplemented
    return torch.cat([(part.float() * a.float()).sum(-1) for part in b.T.chunk(STREAMS)])[None].to(a.dtype)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _mm(a, b) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def _packed_mm(x: Tensor, weight: Tensor, format: str) -> Tensor:
    """Inductor's code loads words well, and bytes badly."""
    if format != "int8" or weight.size(0) % STREAMS:
        return multiplied(x, weight, format)
    rows = x.float().view(x.size(0), 1, weight.size(1), -1, 4).mT.contiguous()
    planes = rows.as_strided(rows.shape, rows.stride()).unbind(-2)  # or Inductor would gather them anew for each output

    def product(words: Tensor) -> Tensor:
        terms = [((words[..., :-1] << (24 - 8 * byte)) >> 24).float() * planes[byte] for byte in range(4)]
        return (sum(terms[1:], terms[0]) * words[..., -1:].view(torch.float32)).sum((-2, -1))

    return torch.cat(list(map(product, weight.view(torch.int32).chunk(STREAMS))), 1).to(x.dtype)


ONE_ROW = {aten.mm.default: _mm, aten.addmm.default: _addmm, packed_mm: _packed_mm}
