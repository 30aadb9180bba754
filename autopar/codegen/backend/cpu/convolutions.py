"""A CPU's 1x1 convolutions.

One of an image with its channels last is one matmul, where PyTorch would make a small one for each image. With a stride
and few channels, oneDNN's gradient of the weight writes out of bounds in that format, so it gets the usual one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.codegen.peephole.formats import CHANNELS_LAST
from autopar.ops.memory_formats import may_have_channels_last

aten = torch.ops.aten

FEW_CHANNELS = 16
"""The widest vector. The fault was seen below 8, with torch 2.14."""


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


def _is_unsafe(weight: Tensor, stride: Sequence[int]) -> bool:
    return all(size == 1 for size in weight.shape[2:]) and max(stride) > 1 and min(weight.shape[:2]) < FEW_CHANNELS


def _safe_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    operands = grad, x, weight
    if not (_is_unsafe(weight, settings[0]) and any(may_have_channels_last(t.stride()) for t in operands)):
        return NotImplemented
    usual = (
        t.clone(memory_format=torch.contiguous_format) if may_have_channels_last(t.stride()) else t for t in operands
    )
    return aten.convolution_backward.default(*usual, bias_sizes, *settings)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    if _is_unsafe(weight, settings[0]):
        return _safe_backward(grad, x, weight, bias_sizes, *settings)
    if not _is_matmul(x, weight, *settings):
        return CHANNELS_LAST[aten.convolution_backward.default](grad, x, weight, bias_sizes, *settings)
    wanted, rows = settings[-1], _pixels(grad)
    dweight = (rows.T @ _pixels(x)).view(weight.shape) if wanted[1] else None
    return _image(rows @ weight.flatten(1), x) if wanted[0] else None, dweight, rows.sum(0) if wanted[2] else None


CONVOLUTIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
SAFE_CONVOLUTIONS: dict[Any, Callable[..., Any]] = {aten.convolution_backward.default: _safe_backward}
"""For code that is not compiled."""
