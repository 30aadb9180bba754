"""Writes through a mask, in forms whose shapes do not depend on how much the mask picks, in backward either.

Each returns NotImplemented for arguments it leaves to PyTorch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from autopar.ir.sizes import surely


def set_item(x: Tensor, index: Any, value: Any) -> Any:
    """`x[mask] = row`, for a row that is learned."""
    mask, *rest = index if isinstance(index, tuple) and index else (index,)
    if not (
        isinstance(mask, Tensor) and mask.dtype == torch.bool and isinstance(value, Tensor) and value.requires_grad
    ):
        return NotImplemented
    is_whole = all(item is ... or (isinstance(item, slice) and item == slice(None)) for item in rest)
    if not (is_whole and value.ndim <= x.ndim - mask.ndim and mask.shape == x.shape[: mask.ndim]):
        return NotImplemented
    x.copy_(torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), value, x))
    return None


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """As a lookup of rows, which are as wide as the last dims along which the mask is only broadcast."""
    if torch.broadcast_shapes(x.shape, mask.shape) != x.shape or mask.dtype != torch.bool or source.dtype != x.dtype:
        return NotImplemented
    mask = mask.expand(x.shape)
    dims = max((dim + 1 for dim, stride in enumerate(mask.stride()) if not surely(stride == 0)), default=0)
    first: Any = (..., *[0] * (x.ndim - dims))
    picks, width = mask[first], math.prod(x.shape[dims:])
    if not 0 < width <= source.numel() or source.numel() % width:
        return NotImplemented
    rows = source.reshape(-1, width)
    torch._assert_async(
        picks.sum() <= rows.size(0), "masked_scatter: the source has fewer elements than the mask picks"
    )
    places = (picks.reshape(-1).cumsum(0) - 1).clamp(0, rows.size(0) - 1).view(picks.shape)
    found = torch.nn.functional.embedding(places, rows).view(x.shape)
    return torch.where(picks[(..., *[None] * (x.ndim - dims))], found, x)


def masked_scatter_(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    result = masked_scatter(x, mask, source)
    return result if result is NotImplemented else x.copy_(result)
