"""A few rows times several weights in one launch. Each weight is read once, where it lies and in its own dtype."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.dots import dot, precision_for

COLUMNS = 32
TILE_BYTES = 2**14
"""Of the largest operand of one step. Shared memory holds the operands of several."""


@triton.jit
def _columns(
    x, x_strides, weight, strides, bias, out, rows, depth, width, block, BIASED: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One block of one product's columns."""
    own, columns = tl.arange(0, ROWS).to(tl.int64)[:, None], block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, depth, DEPTH):
        steps = start + tl.arange(0, DEPTH).to(tl.int64)
        at = own * x_strides[0] + steps[None, :] * x_strides[1]
        factors = tl.load(x + at, mask=(own < rows) & (steps[None, :] < depth), other=0.0)
        at = steps[:, None] * strides[0] + columns * strides[1]
        tile = tl.load(weight + at, mask=(steps[:, None] < depth) & (columns < width), other=0.0)
        total = dot(factors, tile.to(factors.dtype), total, PRECISION)
    if BIASED:
        total += tl.load(bias + columns, mask=columns < width, other=0.0).to(x.dtype.element_ty).to(tl.float32)
    tl.store(out + own * width + columns, total.to(out.dtype.element_ty), mask=(own < rows) & (columns < width))


@triton.jit
def linears_kernel(
    x, x_strides, weights, strides, biases, outs, rows, depth, widths, COUNT: tl.constexpr, BIASED: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The programs take the blocks of the first product's columns, then those of the second, and so on."""
    block = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(COUNT):
        blocks = tl.cdiv(widths[i], COLUMNS)
        if (block >= 0) & (block < blocks):
            _columns(
                x, x_strides, weights[i], strides[i], biases[i], outs[i], rows, depth, widths[i], block, BIASED,
                ROWS, DEPTH, COLUMNS, PRECISION,
            )  # fmt: skip
        block -= blocks


def times_each(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """`x @ weight + bias` for each weight, with both rounded to the dtype of `x` first. There may be no `biases`."""
    widths = tuple(weight.size(1) for weight in weights)
    outs = tuple(x.new_empty(len(x), width) for width in widths)
    rows = max(16, triton.next_power_of_2(len(x)))
    depth = TILE_BYTES // max(rows * x.itemsize, COLUMNS * max(weight.itemsize for weight in weights))
    with torch.cuda.device_of(x):
        linears_kernel[(sum(triton.cdiv(width, COLUMNS) for width in widths),)](
            x, x.stride(), tuple(weights), tuple(weight.stride() for weight in weights),
            tuple(bias.contiguous() for bias in biases) or outs, outs, *x.shape, widths, len(weights), bool(biases),
            rows, depth, COLUMNS, precision_for(x),
        )  # fmt: skip
    return list(outs)
