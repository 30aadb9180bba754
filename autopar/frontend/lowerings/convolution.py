"""A short depthwise `conv1d` of transposed tokens as autopar's operator, which needs no transposition."""

from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.sizes import hint
from autopar.ops.short_convolution import MAX_TAPS, short_convolution, short_convolution_backward


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not (input.ndim == weight.ndim == 3 and input.is_floating_point()) or _torch.has_saved_tensors_hooks():
        return NotImplemented
    channels, taps = input.size(1), weight.size(2)
    is_depthwise = groups > 1 and groups == channels and weight.shape[:2] == (channels, 1) and taps <= MAX_TAPS
    is_usual = _single(stride) == _single(dilation) == 1 and _single(padding) in range(taps)
    fits = weight.dtype == input.dtype and (bias is None or (bias.shape, bias.dtype) == ((channels,), input.dtype))
    if not (is_depthwise and is_usual and fits and hint(input.stride(1)) == 1 and input.size(2) >= taps):
        return NotImplemented
    # The model may count on the strides of PyTorch's result. The graph has no copy for that.
    return _ShortConvolution.apply(input.mT, weight.squeeze(1), bias, _single(padding)).mT.contiguous()


def _single(setting: Any) -> Any:
    return setting[0] if isinstance(setting, list | tuple) and len(setting) == 1 else setting


class _ShortConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return short_convolution(x, weight, bias, padding)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        found = short_convolution_backward(grad, *ctx.saved_tensors, ctx.padding)
        return *(x if is_needed else None for x, is_needed in zip(found, ctx.needs_input_grad, strict=False)), None
