"""A depthwise convolution over a few positions, as comes before a scan, with the channels last in memory.

It is a sum of shifted copies, which Inductor fuses with the activation after it. PyTorch's own would transpose the
tokens on the way in, and leave them so for the scan.
"""

import torch
from torch import Tensor

from autopar.ops.layers import operator_from, widened

MAX_TAPS = 4


def _taps(x: Tensor, count: int, padding: int) -> list[Tensor]:
    """What each of the weights multiplies. A negative padding cuts."""
    return [widened(torch.constant_pad_nd(x, [0, 0, padding - i, padding - (count - 1 - i)])) for i in range(count)]


def _convolved(x: Tensor, weights: list[Tensor], padding: int) -> Tensor:
    first, *others = (tap * weight for tap, weight in zip(_taps(x, len(weights), padding), weights, strict=True))
    return sum(others, first)


@operator_from
def short_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """`x` is (rows, positions, channels), and `weight` is (channels, taps)."""
    result = _convolved(x, [weight[:, i] for i in range(weight.size(1))], padding)
    return (result if bias is None else result + bias).to(x.dtype)


@operator_from
def short_convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, the weight and a bias."""
    count = weight.size(1)
    dx = _convolved(grad, [weight[:, i] for i in reversed(range(count))], count - 1 - padding)
    dweight = torch.stack([(grad * tap).sum([0, 1]) for tap in _taps(x, count, padding)], 1)
    return dx.to(x.dtype), dweight.to(weight.dtype), widened(grad).sum([0, 1]).to(weight.dtype)
