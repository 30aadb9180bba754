"""LayerNorm and RMSNorm, with the residual add. A program holds a tile of whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.operators import PROGRAMS
from autopar_kernels.strides import load_row, strided, warps

TILE = 2048
"""Elements, unless one row has more."""
STAGES = 3


@triton.jit
def _tile(first, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = (first + tl.arange(0, ROWS).to(tl.int64))[:, None], tl.arange(0, BLOCK).to(tl.int64)[None, :]
    return row, columns, (row < rows) & (columns < width)


@triton.jit
def _mean(values, width):
    return tl.sum(values, 1, keep_dims=True) / width


@triton.jit
def forward_kernel(
    x, x_row, x_step, residual, residual_row, residual_step, weight, bias, y, total, means, scales, rows, width, eps,
    ADDS: tl.constexpr, SHIFTS: tl.constexpr, CENTERS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns, inside = _tile(tl.program_id(0).to(tl.int64) * ROWS, rows, width, ROWS, BLOCK)
    values = load_row(x, x_row, x_step, row, columns, inside)
    if ADDS:
        values += load_row(residual, residual_row, residual_step, row, columns, inside)
        rounded = values.to(total.dtype.element_ty)  # backward will normalize what is stored
        tl.store(total + row * width + columns, rounded, mask=inside)
        values = rounded.to(tl.float32)
    mean = tl.zeros([ROWS, 1], tl.float32)
    if CENTERS:
        mean = _mean(values, width)
        values = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(_mean(values * values, width) + eps)
    result = values * scale * load_row(weight, 0, 1, 0, columns, columns < width)
    if SHIFTS:
        result += load_row(bias, 0, 1, 0, columns, columns < width)
    tl.store(y + row * width + columns, result.to(y.dtype.element_ty), mask=inside)
    tl.store(means + row, mean, mask=row < rows)
    tl.store(scales + row, scale, mask=row < rows)


@triton.jit
def backward_kernel(
    grad, grad_row, grad_step, x, x_row, x_step, residual, residual_row, residual_step, weight, means, scales,
    dx, dweights, dbiases, rows, width,
    ADDS: tl.constexpr, CENTERS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weights = load_row(weight, 0, 1, 0, features, features < width)[None, :]
    dweight, dbias = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row, columns, inside = _tile(tl.cast(tile, tl.int64) * ROWS, rows, width, ROWS, BLOCK)
        given = load_row(grad, grad_row, grad_step, row, columns, inside)
        values = load_row(x, x_row, x_step, row, columns, inside)
        scale = tl.load(scales + row, mask=row < rows, other=0.0)
        if CENTERS:
            values = tl.where(inside, values - tl.load(means + row, mask=row < rows, other=0.0), 0.0)
        normalized, weighted = values * scale, given * weights
        result = weighted - normalized * _mean(weighted * normalized, width)
        if CENTERS:
            result -= _mean(weighted, width)
            dbias += given
        result *= scale
        if ADDS:
            result += load_row(residual, residual_row, residual_step, row, columns, inside)
        tl.store(dx + row * width + columns, result.to(dx.dtype.element_ty), mask=inside)
        dweight += given * normalized
    tl.store(dweights + program * width + features, tl.sum(dweight, 0), mask=features < width)
    if CENTERS:
        tl.store(dbiases + program * width + features, tl.sum(dbias, 0), mask=features < width)


def _tiling(x: Tensor) -> tuple[int, int, int]:
    """The rows of `x`, and the rows and columns of a tile."""
    block = triton.next_power_of_2(x.size(-1))
    return x.numel() // x.size(-1), max(1, TILE // block), block


def norm(
    results: tuple[Tensor, ...],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centers: bool,
    _dtype: torch.dtype,
) -> None:
    rows, height, block = _tiling(x)
    operands = (*strided(x), *strided(x if residual is None else residual))
    parameters = weight.contiguous(), (weight if bias is None else bias).contiguous()
    constants = residual is not None, bias is not None, centers, height, block
    forward_kernel[(triton.cdiv(rows, height),)](
        *operands, *parameters, *results, rows, x.size(-1), eps, *constants, num_warps=warps(height * block)
    )


def norm_backward(
    results: tuple[Tensor, ...],
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    _dtype: torch.dtype,
) -> None:
    """Loads run ahead through shared memory, unless a row is too long for that. So fewer programs fill the GPU."""
    (rows, height, block), width = _tiling(x), x.size(-1)
    programs, stages = min(PROGRAMS // 2, triton.cdiv(rows, height)), STAGES if block <= 2 * TILE else 1
    parts = x.new_empty(1 if mean is None else 2, programs, width, dtype=torch.float32)
    operands = (*strided(grad), *strided(x), *strided(x if residual is None else residual), weight.contiguous())
    statistics = (scale if mean is None else mean).float().contiguous(), scale.float().contiguous()
    constants = residual is not None, mean is not None, height, block, stages
    backward_kernel[(programs,)](
        *operands,
        *statistics,
        results[0],
        parts[0],
        parts[-1],
        rows,
        width,
        *constants,
        num_warps=warps(height * block),
    )
    for part, result in zip(parts, results[1:], strict=False):
        torch.sum(part, 0, out=result)
