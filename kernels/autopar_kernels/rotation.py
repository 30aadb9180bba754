"""Rotary embedding. One program turns some of the heads of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _halves(x, strides, batch, heads, token, columns, half):
    first = x + batch * strides[0] + heads * strides[1] + token * strides[2] + columns * strides[3]
    return first, first + (columns * 0 + half) * strides[3]


@triton.jit
def _load_halves(x, strides, batch, heads, token, columns, half, inside):
    first, second = _halves(x, strides, batch, heads, token, columns, half)
    return tl.load(first, mask=inside, other=0.0).to(tl.float32), tl.load(second, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def kernel(
    x, x_strides, cos, cos_strides, sin, sin_strides, y, y_strides, head_count, tokens, half,
    TRANSPOSED: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    batch, token = tl.program_id(0).to(tl.int64) // tokens, tl.program_id(0).to(tl.int64) % tokens
    heads = (tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS))[:, None]
    columns = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = (heads < head_count) & (columns < half)
    x1, x2 = _load_halves(x, x_strides, batch, heads, token, columns, half, inside)
    cos1, cos2 = _load_halves(cos, cos_strides, batch, heads, token, columns, half, inside)
    sin1, sin2 = _load_halves(sin, sin_strides, batch, heads, token, columns, half, inside)
    if TRANSPOSED:
        y1, y2 = x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
    else:
        y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    first, second = _halves(y, y_strides, batch, heads, token, columns, half)
    tl.store(first, y1.to(y.dtype.element_ty), mask=inside)
    tl.store(second, y2.to(y.dtype.element_ty), mask=inside)


def rotary(y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, _dtype: torch.dtype) -> None:
    batch, heads, tokens, width = x.shape
    block = triton.next_power_of_2(width // 2)
    together = min(triton.next_power_of_2(heads), max(1, 1024 // block))
    tensors = (item for t in (x, cos.expand(x.shape), sin.expand(x.shape), y) for item in (t, t.stride()))
    kernel[batch * tokens, triton.cdiv(heads, together)](
        *tensors, heads, tokens, width // 2, transposed, together, block
    )
