"""Moving tokens' rows to their experts and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.strides import load_row, place, row_blocks, strided

BLOCK = 1024


@triton.jit
def permute_kernel(x, x_row, x_step, tokens, rows, width, BLOCK: tl.constexpr):
    row, columns = place(width, BLOCK)
    inside = columns < width
    values = tl.load(x + tl.load(tokens + row) * x_row + columns * x_step, mask=inside)
    tl.store(rows + row * width + columns, values, mask=inside)


@triton.jit(do_not_specialize=["first", "count"])
def combine_kernel(
    total, rows, rows_row, rows_step, slots, gates, first, count, width,
    CHOICES: tl.constexpr, WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = place(width, BLOCK)
    inside = columns < width
    result, touched = tl.zeros([BLOCK], tl.float32), columns < 0
    for choice in tl.static_range(CHOICES):
        slot = tl.load(slots + token * CHOICES + choice) - first
        wanted = inside & (slot >= 0) & (slot < count)
        row = load_row(rows, rows_row, rows_step, slot, columns, wanted)
        if WEIGHTED:
            row = tl.where(wanted, row * tl.load(gates + token * CHOICES + choice).to(tl.float32), 0.0)
        result, touched = result + row, touched | wanted
    at = total + token * width + columns
    tl.store(at, tl.load(at, mask=touched, other=0.0) + result, mask=touched)


def permute(x: Tensor, tokens: Tensor) -> Tensor:
    """`x[tokens]`, for a matrix."""
    rows = x.new_empty(len(tokens), x.size(1))
    if rows.numel():
        with torch.cuda.device_of(x):
            permute_kernel[row_blocks(rows, BLOCK)](*strided(x), tokens.contiguous(), rows, x.size(1), BLOCK)
    return rows


def combine_(total: Tensor, rows: Tensor, slots: Tensor, first: int, gates: Tensor | None = None) -> None:
    """`total[t] += gates[t, k] * rows[slots[t, k] - first]`, for each slot that `rows` has. With no gates, unpermute.

    `total` is contiguous and float32. One program owns each of its rows, so the sums repeat bit for bit.
    """
    if rows.numel() and total.numel():
        given = (*strided(rows), slots.contiguous(), slots if gates is None else gates.contiguous(), first, len(rows))
        with torch.cuda.device_of(total):
            combine_kernel[row_blocks(total, BLOCK)](
                total, *given, total.size(1), slots.size(1), gates is not None, BLOCK
            )
