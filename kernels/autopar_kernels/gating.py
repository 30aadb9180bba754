"""SwiGLU and GeGLU."""

import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.strides import load_row, place, row_blocks, strided

BLOCK = 1024


@triton.jit
def _gate(x, KIND: tl.constexpr):
    """Each activation is x times a factor. This gives the factor and its slope."""
    if KIND == "silu":
        factor = tl.sigmoid(x)
        slope = factor * (1 - factor)
    elif KIND == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        factor = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        slope = factor * (1 - factor) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        factor = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return factor, slope


@triton.jit
def forward_kernel(gate, gate_row, gate_step, up, up_row, up_step, y, width, KIND: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = place(width, BLOCK)
    inside = columns < width
    x = load_row(gate, gate_row, gate_step, row, columns, inside)
    factor, _ = _gate(x, KIND)
    result = x * factor * load_row(up, up_row, up_step, row, columns, inside)
    tl.store(y + row * width + columns, result.to(y.dtype.element_ty), mask=inside)


@triton.jit
def backward_kernel(
    grad, grad_row, grad_step, gate, gate_row, gate_step, up, up_row, up_step, dgate, dup, width,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = place(width, BLOCK)
    inside = columns < width
    given = load_row(grad, grad_row, grad_step, row, columns, inside)
    x = load_row(gate, gate_row, gate_step, row, columns, inside)
    factor, slope = _gate(x, KIND)
    result = given * load_row(up, up_row, up_step, row, columns, inside) * (factor + x * slope)
    tl.store(dgate + row * width + columns, result.to(dgate.dtype.element_ty), mask=inside)
    tl.store(dup + row * width + columns, (given * x * factor).to(dup.dtype.element_ty), mask=inside)


def gated(y: Tensor, gate: Tensor, up: Tensor, kind: str) -> None:
    forward_kernel[row_blocks(gate, BLOCK)](*strided(gate), *strided(up), y, gate.size(-1), kind, BLOCK)


def gated_backward(results: tuple[Tensor, Tensor], grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> None:
    backward_kernel[row_blocks(gate, BLOCK)](
        *strided(grad), *strided(gate), *strided(up), *results, gate.size(-1), kind, BLOCK
    )
