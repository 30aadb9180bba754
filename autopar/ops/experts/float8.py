"""Experts' matmuls in float8, as torch's scaled grouped matmul takes them: E4M3, with a scale for each row.

A token's scale is its own, so its result does not depend on the tokens that it is grouped with. The weights' gradients
stay in 16 bits. They sum over the tokens, so both operands would have to be transposed and padded for each expert,
which moves about as many bytes as the matmul would save.
"""

import functools

import torch
from torch import Tensor

from autopar.ops.float8 import ALIGNMENT, Scaled
from autopar.ops.packing import E4M3, exponent_for

_scaled_grouped_mm = torch.ops.aten._scaled_grouped_mm


def by_row(x: Tensor) -> Scaled:
    """`x` in float8 with contiguous rows, and the power of two to multiply each row by."""
    exponent = exponent_for(x.abs().amax(-1), E4M3)
    return (x.float() * torch.exp2(-exponent)[..., None]).to(E4M3).contiguous(), torch.exp2(exponent).contiguous()


def grouped_product(rows: Scaled, weights: Scaled, ends: Tensor) -> Tensor:
    """Each group of rows times the transpose of its weight, in bfloat16."""
    return _scaled_grouped_mm(rows[0], weights[0].mT, rows[1], weights[1], ends, out_dtype=torch.bfloat16)  # type: ignore[no-any-return]


def has_scaled_kernel(device: torch.device, *widths: int) -> bool:
    """Whether `grouped_product` serves on a GPU."""
    return all(width % ALIGNMENT == 0 for width in widths) and _runs_on(device)


@functools.cache
def _runs_on(device: torch.device) -> bool:
    """The kernel is Hopper's. Later GPUs accept the call and then trap, and some builds of torch lack it."""
    if torch.cuda.get_device_capability(device)[0] != 9:
        return False
    ones = torch.ones(1, ALIGNMENT, ALIGNMENT, device=device)
    try:
        grouped_product(by_row(ones[0]), by_row(ones), ones.new_full((1,), ALIGNMENT, dtype=torch.int32))
    except RuntimeError:
        return False
    return True
