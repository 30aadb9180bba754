"""LayerNorm and RMSNorm, with the residual add. One program holds a whole row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.operators import PROGRAMS
from autopar_kernels.strides import load_row, strided, warps


@triton.jit
def forward_kernel(
    x, x_row, x_step, residual, residual_row, residual_step, weight, bias, y, total, means, scales, width, eps,
    ADDS: tl.constexpr, SHIFTS: tl.constexpr, CENTERS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    inside = columns < width
    values = load_row(x, x_row, x_step, row, columns, inside)
    if ADDS:
        values += load_row(residual, residual_row, residual_step, row, columns, inside)
        rounded = values.to(total.dtype.element_ty)  # backward will normalize what is stored
        tl.store(total + row * width + columns, rounded, mask=inside)
        values = rounded.to(tl.float32)
    mean = 0.0
    if CENTERS:
        mean = tl.sum(values, 0) / width
        values = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    result = values * scale * load_row(weight, 0, 1, 0, columns, inside)
    if SHIFTS:
        result += load_row(bias, 0, 1, 0, columns, inside)
    tl.store(y + row * width + columns, result.to(y.dtype.element_ty), mask=inside)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)


@triton.jit
def backward_kernel(
    grad, grad_row, grad_step, x, x_row, x_step, residual, residual_row, residual_step, weight, means, scales,
    dx, dweights, dbiases, rows, width,
    ADDS: tl.constexpr, CENTERS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    weights = load_row(weight, 0, 1, 0, columns, columns < width)
    dweight, dbias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for turn in range(RUN):
        row = program * RUN + turn
        inside = (columns < width) & (row < rows)
        given = load_row(grad, grad_row, grad_step, row, columns, inside)
        values = load_row(x, x_row, x_step, row, columns, inside)
        scale = tl.load(scales + row, mask=row < rows, other=0.0)
        if CENTERS:
            values = tl.where(inside, values - tl.load(means + row, mask=row < rows, other=0.0), 0.0)
        normalized, weighted = values * scale, given * weights
        result = weighted - normalized * (tl.sum(weighted * normalized, 0) / width)
        if CENTERS:
            result -= tl.sum(weighted, 0) / width
        result *= scale
        if ADDS:
            result += load_row(residual, residual_row, residual_step, row, columns, inside)
        tl.store(dx + row * width + columns, result.to(dx.dtype.element_ty), mask=inside)
        dweight += given * normalized
        dbias += given
    tl.store(dweights + program * width + columns, dweight, mask=columns < width)
    tl.store(dbiases + program * width + columns, dbias, mask=columns < width)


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
    width, block = x.size(-1), triton.next_power_of_2(x.size(-1))
    operands = (*strided(x), *strided(x if residual is None else residual))
    parameters = weight.contiguous(), (weight if bias is None else bias).contiguous()
    flags = residual is not None, bias is not None, centers
    forward_kernel[(x.numel() // width,)](
        *operands, *parameters, *results, width, eps, *flags, block, num_warps=warps(block)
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
    width, block = x.size(-1), triton.next_power_of_2(x.size(-1))
    rows = x.numel() // width
    run = triton.next_power_of_2(triton.cdiv(rows, PROGRAMS))
    parts = x.new_empty(2, triton.cdiv(rows, run), width, dtype=torch.float32)
    operands = (*strided(grad), *strided(x), *strided(x if residual is None else residual), weight.contiguous())
    statistics = (scale if mean is None else mean).float().contiguous(), scale.float().contiguous()
    constants = residual is not None, mean is not None, run, block
    backward_kernel[(parts.size(1),)](
        *operands, *statistics, results[0], *parts, rows, width, *constants, num_warps=warps(block)
    )
    for part, result in zip(parts, results[1:], strict=True):
        torch.sum(part, 0, out=result)
