"""Matmuls on groups of rows, each with an expert's weight. Unlike torch's, they take any dtype and size.

`ends` has the row at which each group ends. Rows past the last group give zeros.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("autopar::grouped_mm", mutates_args=())
def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """(rows, k) by (groups, k, n) gives (rows, n)."""
    if len(x) > 1 and has_kernel(x, *weights.shape[1:]):
        result = F.grouped_mm(x.contiguous(), _dense_along_one_dim(weights), offs=ends.int())
        return result.masked_fill_((torch.arange(len(x), device=x.device) >= ends[-1])[:, None], 0).contiguous()
    result = x.new_zeros(len(x), weights.size(2))
    for group, rows in _groups(ends):
        torch.mm(x[rows], weights[group], out=result[rows])
    return result


@torch.library.custom_op("autopar::grouped_outer", mutates_args=())
def _grouped_outer(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """(rows, k) and (rows, n) give (groups, k, n): the weights' gradient."""
    if len(x) > 1 and has_kernel(x, x.size(1), y.size(1)):
        return F.grouped_mm(x.contiguous().T, y.contiguous(), offs=ends.int()).contiguous()
    result = x.new_zeros(len(ends), x.size(1), y.size(1))
    for group, rows in _groups(ends):
        torch.mm(x[rows].T, y[rows], out=result[group])
    return result


def has_kernel(x: Tensor, *widths: int) -> bool:
    """Whether torch's grouped kernel serves. Without it, the host must wait to learn where the groups end."""
    is_aligned = all(width % 8 == 0 for width in widths)
    return x.is_cuda and x.dtype == torch.bfloat16 and is_aligned and torch.cuda.get_device_capability(x.device)[0] >= 9


def _dense_along_one_dim(weights: Tensor) -> Tensor:
    return weights if weights.mT.is_contiguous() else weights.contiguous()


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    return ((group, slice(a, b)) for group, (a, b) in enumerate(pairwise([0, *ends.tolist()])) if a < b)


_grouped_mm.register_fake(lambda x, weights, ends: x.new_empty(x.size(0), weights.size(2)))
_grouped_outer.register_fake(lambda x, y, ends: x.new_empty(ends.size(0), x.size(1), y.size(1)))

grouped_mm = torch.ops.autopar.grouped_mm.default
grouped_outer = torch.ops.autopar.grouped_outer.default
