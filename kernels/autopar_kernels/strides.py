"""Tensors as the kernels see them: rows, each with its place in memory."""

import triton
import triton.language as tl
from torch import Tensor


def strided(x: Tensor) -> tuple[Tensor, int, int]:
    """As a matrix, with its two strides. That is a view unless the leading dims cannot be merged."""
    matrix = x.reshape(-1, x.size(-1))
    return matrix, matrix.stride(0), matrix.stride(1)


def warps(block: int) -> int:
    return min(16, max(2, block // 512))


@triton.jit
def load_row(x, row_stride, stride, row, columns, inside, other=0.0):
    return tl.load(x + row * row_stride + columns * stride, mask=inside, other=other).to(tl.float32)


def row_blocks(x: Tensor, block: int) -> tuple[int]:
    """A grid with one program for each block of each row."""
    return (x.numel() // x.size(-1) * triton.cdiv(x.size(-1), block),)


@triton.jit
def place(width, BLOCK: tl.constexpr):
    """This program's row and columns, in a grid of `row_blocks`."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    return program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
