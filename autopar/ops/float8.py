"""Scaled float8 matmuls.

Every scale is a power of two, which moves a number's exponent and leaves its mantissa. So the rounding of an element is
the same under any scale, unless it is 2**-14 of the largest or less. Each device, microbatch and chunk can therefore
scale by its own maximum, with no collective, and the results do not depend on the plan.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.ops.defining import define
from autopar.ops.packing import E4M3, E5M2, biased, exponent_for, values_and_scales

ALIGNMENT = 16
"""cuBLAS needs the inner and the last size to be multiples of it."""

Scaled = tuple[Tensor, Tensor]
"""A float8 matrix with contiguous rows, and what to multiply it by."""


def scaled(x: Tensor, is_gradient: bool) -> Scaled:
    """A matrix in float8, with its scale. A gradient gets the format with the wider range."""
    dtype = E5M2 if is_gradient else E4M3
    exponent = exponent_for(x.abs().amax(), dtype)
    return (x.float() * torch.exp2(-exponent)).to(dtype).contiguous(), torch.exp2(exponent)


def product(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`."""
    return scaled_mm(a[0], b[0], a[1], b[1], dtype)  # type: ignore[no-any-return]


def _linear(bias: Tensor | None, a: Tensor, weight: Tensor, transposed: bool, is_gradient: bool) -> Tensor:
    values, scales = values_and_scales(weight, "mxfp8")
    top = scales.amax()
    matrix = (values * (scales / top)).to(E4M3).flatten(-2)
    result = product(scaled(a, is_gradient), ((matrix if transposed else matrix.T).contiguous(), top), a.dtype)
    return biased(result, bias)


def _outer(a: Tensor, b: Tensor, first_is_gradient: bool) -> Tensor:
    return product(scaled(a, first_is_gradient), scaled(b.T, not first_is_gradient), a.dtype)


def _scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`, times both scales. A CPU emulates it."""
    if not a.is_cuda:
        return (a.float() @ b.float().T).mul_(a_scale).mul_(b_scale).to(dtype)
    count, inner = len(b), -a.size(1) % ALIGNMENT
    a, b = _padded(a, 0, inner), _padded(b, -count % ALIGNMENT, inner)
    return torch.ops.aten._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype)[:, :count].contiguous()  # type: ignore[no-any-return]


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(x.view(torch.uint8), (0, columns, 0, rows)).view(x.dtype) if rows or columns else x.contiguous()


scaled_mm = define(
    "scaled_mm(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, ScalarType dtype) -> Tensor",
    _scaled_mm,
    lambda a, b, _a_scale, _b_scale, dtype: a.new_empty(a.size(0), b.size(0), dtype=dtype),
)
# `a` times a weight that is packed as "mxfp8", or times its transpose.
float8_linear = define(
    "float8_linear(Tensor? bias, Tensor a, Tensor weight, bool transposed, bool is_gradient) -> Tensor", _linear
)
# A weight's gradient, `a @ b`.
float8_outer = define("float8_outer(Tensor a, Tensor b, bool first_is_gradient) -> Tensor", _outer)

DEFINITIONS = {float8_linear: _linear, float8_outer: _outer}
"""Emitted code has these in the operators' place, so that maxima and casts fuse with their neighbours."""
