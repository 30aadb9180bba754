"""Giving convolutions their images with the channels last in memory.

oneDNN and, in 16 bits, cuDNN compute in that format, and would convert every operand and result. What reads a result
keeps its format, so an image is converted once, at the first convolution. On a CPU, a 1x1 convolution of such
an image is one matmul, where PyTorch would make a small one for each image.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _with_channels_last(op: Any, images: int) -> Callable[..., Any]:
    """The operator's first few arguments are `images`."""

    def run(*args: Any) -> Any:
        if args[0].ndim != 4 or args[0].dtype == torch.float64 or all(map(_is_channels_last, args[:images])):
            return NotImplemented
        return op(*(x.contiguous(memory_format=torch.channels_last) for x in args[:images]), *args[images:])

    return run


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


CHANNELS_LAST = {
    aten.convolution.default: _with_channels_last(aten.convolution.default, 1),
    aten.convolution_backward.default: _with_channels_last(aten.convolution_backward.default, 2),
}


def _is_matmul(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], *rest: Any) -> bool:
    _dilation, transposed, _output_padding, groups = rest[:4]
    is_pointwise = weight.shape[2:] == (1, 1) and set(stride) == {1} and set(padding) == {0}
    return is_pointwise and groups == 1 and not transposed and x.dtype == weight.dtype == torch.float32


def _pixels(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).contiguous().flatten(0, 2)


def _image(pixels: Tensor, like: Tensor) -> Tensor:
    return pixels.view(like.size(0), *like.shape[2:], pixels.size(1)).permute(0, 3, 1, 2)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if not _is_matmul(x, weight, *settings):
        return CHANNELS_LAST[aten.convolution.default](x, weight, bias, *settings)
    operands = _pixels(x), weight.flatten(1).T
    return _image(torch.mm(*operands) if bias is None else torch.addmm(bias, *operands), x)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    if not _is_matmul(x, weight, *settings):
        return CHANNELS_LAST[aten.convolution_backward.default](grad, x, weight, bias_sizes, *settings)
    wanted, rows = settings[-1], _pixels(grad)
    dweight = (rows.T @ _pixels(x)).view(weight.shape) if wanted[1] else None
    return _image(rows @ weight.flatten(1), x) if wanted[0] else None, dweight, rows.sum(0) if wanted[2] else None


ON_A_CPU: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
