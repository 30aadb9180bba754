"""A 1x1 convolution of an image with its channels last as one matmul. PyTorch would make a small one for each image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.codegen.peephole.formats import CHANNELS_LAST

aten = torch.ops.aten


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


CONVOLUTIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
