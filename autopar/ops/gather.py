"""An all-gather that receives straight into its result. Like a functional collective, it must be waited for."""

import torch
from torch import Tensor

from autopar import _torch

_library = torch.library.Library("autopar", "FRAGMENT")
_library.define("gather_by_broadcasts(Tensor x, int size, int own, str group) -> Tensor")
gather_by_broadcasts = torch.ops.autopar.gather_by_broadcasts.default


def _result(x: Tensor, size: int, *_: object) -> Tensor:
    return x.new_empty((size, *x.shape))


def _gather(x: Tensor, size: int, own: int, group: str) -> Tensor:
    result = _result(x, size)
    result[own] = x
    for source, share in enumerate(result if x.numel() else ()):
        _torch.collectives.broadcast_(share, source, group)
    return result


_library.impl(gather_by_broadcasts, _gather, "CompositeExplicitAutograd")
torch.library.register_fake(gather_by_broadcasts, _result, lib=_library)
