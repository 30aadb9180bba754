"""Giving convolutions their images with the channels last in memory.

oneDNN and, in 16 bits, cuDNN compute in that format, and would convert every operand and result. What reads a result
keeps its format, so an image is converted once, at the first convolution.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _with_channels_last(op: Any, images: int) -> Callable[..., Any]:
    """The operator's first few arguments are `images`."""

    def run(*args: Any) -> Any:
        if args[0].ndim != 4 or args[0].dtype == torch.float64 or all(map(_is_channels_last, args[:images])):
            return NotImplemented
        moved = [x.contiguous(memory_format=torch.channels_last) for x in args[:images]]
        is_known = all(map(_is_channels_last, moved))  # torch 2.11 cannot tell if a size depends on values
        return op(*moved, *args[images:]) if is_known else NotImplemented

    return run


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


CHANNELS_LAST = {
    aten.convolution.default: _with_channels_last(aten.convolution.default, 1),
    aten.convolution_backward.default: _with_channels_last(aten.convolution_backward.default, 2),
}
