"""Cross entropy on a chunk of logits, which may be a shard of the vocabulary: one pass for each row's statistics, and
one for the gradient. Between the two, the shards can combine their statistics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.strides import load_row, strided, warps

BLOCK = 4096


@triton.jit
def _load_block(logits, row_stride, step, row, start, width, BLOCK: tl.constexpr):
    """Only the last block has a mask. With an odd width, that would make each load a single element."""
    columns = start + tl.arange(0, BLOCK).to(tl.int64)
    if start + BLOCK <= width:
        values = tl.load(logits + row * row_stride + columns * step).to(tl.float32)
    else:
        values = load_row(logits, row_stride, step, row, columns, columns < width, float("-inf"))
    return values


@triton.jit
def statistics_kernel(logits, row_stride, step, tops, totals, width, TURNS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    for turn in range(TURNS):
        values = _load_block(logits, row_stride, step, row, turn * BLOCK, width, BLOCK)
        higher = tl.maximum(top, tl.max(values, 0))
        finite = tl.maximum(higher, -3.4028234663852886e38)  # so that a run of -inf adds zero, and not NaN
        total = total * tl.exp(top - finite) + tl.sum(tl.exp(values - finite), 0)
        top = higher
    tl.store(tops + row, top)
    tl.store(totals + row, total)


@triton.jit
def gradient_kernel(logits, row_stride, step, tops, scales, targets, labels, grad, pitch, width, BLOCK: tl.constexpr):
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    row, start = program // blocks, program % blocks * BLOCK
    columns, values = start + tl.arange(0, BLOCK), _load_block(logits, row_stride, step, row, start, width, BLOCK)
    result = tl.exp(values - tl.load(tops + row)) * tl.load(scales + row)
    result -= tl.where(columns == tl.load(targets + row), tl.load(labels + row), 0.0)
    if start + BLOCK <= width:
        tl.store(grad + row * pitch + columns, result.to(grad.dtype.element_ty))
    else:
        tl.store(grad + row * pitch + columns, result.to(grad.dtype.element_ty), mask=columns < width)


def softmax_statistics(results: tuple[Tensor, Tensor], logits: Tensor) -> None:
    width = logits.size(-1)
    block = min(BLOCK, triton.next_power_of_2(width))
    constants = triton.cdiv(width, block), block
    statistics_kernel[(logits.numel() // width,)](*strided(logits), *results, width, *constants, num_warps=warps(block))


def logits_gradient(
    grad: Tensor, logits: Tensor, top: Tensor, scale: Tensor, target: Tensor, label: Tensor, _dtype: torch.dtype
) -> None:
    width = logits.size(-1)
    block = min(BLOCK, triton.next_power_of_2(width))
    per_row = (x.expand(*logits.shape[:-1], 1).contiguous() for x in (top, scale, target, label))
    grid = (logits.numel() // width * triton.cdiv(width, block),)
    gradient_kernel[grid](*strided(logits), *per_row, *strided(grad)[:2], width, block, num_warps=warps(block))
