"""`as_strided`, which addresses memory, in terms of indices, which survive a change of layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def without_strides(traced: Tensor, x: Tensor, *args: Any) -> Any:
    """`as_strided(x, *args)` or its scatter, had `x` the strides of `traced`. NotImplemented if that has gaps."""
    *source, size, stride, offset = args
    order = _memory_order(traced.stride())
    offset = 0 if offset is None else offset - traced.storage_offset()
    last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if not _is_dense(traced.shape, traced.stride()) or offset < 0 or last >= x.numel():
        return NotImplemented
    flat = x.permute(order).reshape(-1)
    wanted = _memory_order(stride)
    if not source and _is_dense(size, stride):
        return flat[offset : last + 1].view([size[dim] for dim in wanted]).permute(_inverse(wanted))
    index = torch.full((), offset, device=x.device)
    for length, step in zip(size, stride, strict=True):
        index = index[..., None] + torch.arange(length, device=x.device) * step
    if not source:
        return flat[index]
    return flat.index_put([index], source[0]).view([x.size(dim) for dim in order]).permute(_inverse(order))


def _is_dense(size: Sequence[int], stride: Sequence[int]) -> bool:
    order = [dim for dim in _memory_order(stride) if size[dim] > 1]
    return all(stride[dim] == math.prod(size[d] for d in order[place + 1 :]) for place, dim in enumerate(order))


def _memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
