"""A tensor's memory as bytes, to send, compare or store."""

import torch
from torch import Tensor


def bytes_of(x: Tensor) -> Tensor:
    """In one dim, and a view if `x` is contiguous. One element is so at any stride, which `view(dtype)` refuses."""
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
