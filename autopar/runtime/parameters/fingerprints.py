"""Telling whether a tensor has changed, for one pass over its memory and without waiting for its device."""

import torch
from torch import Tensor

from autopar import _torch

WIDTH = 4093
"""A prime, so that the rows of no usual tensor line up with it."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(x: Tensor) -> Tensor:
    """The sums of the bits of every `WIDTH`th element of this rank's part.

    One sum of the values would miss a shuffle, new one-hot rows, and all that happens beside an infinity.
    """
    with _torch.clean_slate():
        flat = _torch.data_of(_torch.local_of(x)).resolve_conj().resolve_neg().contiguous()
        flat = flat.as_strided((flat.numel(),), (1,)).view(_INTEGERS[min(flat.itemsize, 8)])
        if (cut := len(flat) // WIDTH * WIDTH) == 0:
            return flat.clone()
        return torch.cat([flat[:cut].view(-1, WIDTH).sum(0, dtype=flat.dtype), flat[cut:]])


def differs(x: Tensor, earlier: Tensor) -> Tensor:
    """Whether `x` no longer has this fingerprint, on that one's device."""
    now = fingerprint(x).to(earlier.device)
    return (now != earlier).any() if now.shape == earlier.shape else earlier.new_ones((), dtype=torch.bool)
