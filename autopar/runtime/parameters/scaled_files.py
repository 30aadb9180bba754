"""The quantized formats that checkpoints come in: float8 with scales, and MXFP4. Both are read as dense weights."""

from collections.abc import Container

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.ir.layout import Shape

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float, by the Open Compute Project's Microscaling Formats 1.0."""
BLOCK = 128
"""Of DeepSeek's block scales, which cover an edge block that is cut short too."""


def scale_key(key: str, stored: Container[str]) -> str | None:
    """Despite its name, DeepSeek's `weight_scale_inv` multiplies too."""
    return next((name for name in (f"{key}_scale_inv", f"{key}_scale") if name in stored), None)


def from_float8(codes: Tensor, scales: Tensor, part: tuple[slice, ...], whole: Shape) -> Tensor:
    """`codes` is a `part` of the whole. There is one scale for the tensor, for each row, or for each block."""
    scales = scales.float().reshape(*scales.shape, *[1] * (len(whole) - scales.ndim))
    for dim, (cut, size) in enumerate(zip(part, whole, strict=True)):
        count = scales.size(dim)
        run = BLOCK if count == -(-size // BLOCK) else size // count
        if run != BLOCK and size % count:
            raise UsageError(f"a float8 weight of shape {list(whole)} has scales of shape {list(scales.shape)}")
        scales = (
            scales.index_select(dim, torch.arange(cut.start, cut.stop, device="cpu") // run) if count > 1 else scales
        )
    return codes.float() * scales


def mxfp4_shape(blocks: Shape) -> Shape:
    """Of the weight, which gpt-oss multiplies by from the other side."""
    return *blocks[:-3], 2 * blocks[-2] * blocks[-1], blocks[-3]


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device="cpu")
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
    return torch.ldexp(values, exponents.int()[..., None] - 127).flatten(-2).mT
