"""Formulas for the bytes that an operator allocates and frees inside one call.

Each takes the device's type, the result, and the operator's arguments by name, all as fake tensors. The CPU's figures
were measured with torch 2.14. CUDA's are read off PyTorch's kernels; cuDNN's workspace is left to the reserve.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.sizes import hint
from autopar.ops.decoding import are_few
from autopar.ops.memory_formats import may_have_channels_last
from autopar.ops.query_blocks import BLOCK
from autopar.ops.tiles import MAX_WIDTH
from autopar_kernels import PROGRAMS

_GLOO_RING_BUFFERS = 2 * 2**20


def matmul(_device: str, _result: Tensor, /, **arguments: Any) -> int:
    """BLAS needs a copy of a matrix that is broadcast, or dense along neither dim."""
    matrices = [x for x in _tensors(arguments) if x.ndim > 1][-2:]
    return sum(_dense(x) for x in matrices if 0 in x.stride()[-2:] or 1 not in x.stride()[-2:])


def linears(device: str, _result: Any, /, x: Tensor, weights: list[Tensor], **_: Any) -> int:
    """With a matmul for each weight, one at a time is cast to the dtype of `x`, and so is its bias."""
    casts = ((w.numel() + w.size(1)) * x.itemsize if w.dtype != x.dtype else 0 for w in weights)
    return max(cast + matmul(device, x, x=x, weight=w) for cast, w in zip(casts, weights, strict=True))


def contiguous_copies(_device: str, _result: Any, /, **arguments: Any) -> int:
    return sum(_dense(x) for x in _tensors(arguments) if not x.is_contiguous())


def safe_softmax(device: str, result: Tensor, /, **arguments: Any) -> int:
    """It also marks the scores that are masked out."""
    return result.numel() + contiguous_copies(device, result, **arguments)


def promotions(device: str, result: Any, /, **arguments: Any) -> int:
    """The CPU's elementwise kernels cast each operand to the common dtype first."""
    if device != "cpu" or not isinstance(result, Tensor):
        return 0
    tensors = _tensors(arguments)
    common = functools.reduce(torch.promote_types, (x.dtype for x in (*tensors, result) if x.ndim), result.dtype)
    return sum(x.numel() * common.itemsize for x in tensors if x.dtype != common)


def convolution(device: str, result: Tensor, /, input: Tensor, weight: Tensor, **_: Any) -> int:
    """oneDNN copies tensors to and from blocked layouts, except an input of few channels. float64 unfolds the input."""
    reordered = _reordered(weight, input)
    if device != "cpu":
        return reordered
    if input.dtype == torch.float64:
        return _unfolded(weight, result)
    return max(_blocked(input) + _dense(weight), _dense(result), 2 * reordered)


def convolution_backward(
    device: str, _result: Any, /, grad_output: Tensor, input: Tensor, weight: Tensor, stride: Sequence[int], **_: Any
) -> int:
    reordered = _reordered(weight, input)
    if device != "cpu":
        return reordered
    if input.dtype == torch.float64:
        return _unfolded(weight, grad_output)
    images = _blocked(input) + max(_dense(grad_output), _blocked(input) if max(stride) > 1 else 0)
    return max(images + _dense(weight), 3 * reordered)


def _reordered(weight: Tensor, image: Tensor) -> int:
    """The copy of a weight with its channels last, for such an image. oneDNN makes one more, and in backward two."""
    return _dense(weight) if image.ndim > 3 and may_have_channels_last([*map(hint, image.stride())]) else 0


def attention(
    device: str,
    _result: Any,
    /,
    q: Tensor,
    k: Tensor,
    query_marks: Tensor | None,
    key_marks: Tensor,
    mask: Tensor | None,
    grad: Tensor | None = None,
    **rest: Any,
) -> int:
    """Forward, or with `grad` backward."""
    if "draws" in rest:
        return _general_attention(q, k, mask, grad is not None, device, **rest)
    is_a_token = device != "cpu" and grad is None and q.size(2) == 1 and q.size(3) % 8 == 0 and q.element_size() <= 4
    if is_a_token and are_few(q, k, query_marks, key_marks, mask, rest["causal"], rest["scale"]):
        return _attention_of_a_token(q, k, key_marks)
    if query_marks is not None:
        return _attention_by_blocks(q, k, query_marks, key_marks, mask, grad is not None, device)
    bias = mask.numel() * q.element_size() if mask is not None and (mask.dtype == torch.bool or device != "cpu") else 0
    first = q if grad is None else grad
    reordering = 0 if first.stride(2) >= first.stride(1) else _dense(q)
    if device == "cpu" or grad is None:
        return int(bias + reordering)
    per_query_head = 2 * _dense(k) * (q.size(1) // k.size(1)) if q.size(1) > k.size(1) else 0
    return int(bias + reordering + q.numel() * 4 + per_query_head)  # dq accumulates in float32


def ctc(_device: str, _result: Any, /, log_probs: Tensor, targets: Tensor, **_: Any) -> int:
    """Two tables of each frame by each place in the longest target. One that is longer than the frames cannot match."""
    frames, rows, _classes = log_probs.shape
    return int(2 * rows * frames * (2 * min(frames, targets.size(0)) + 1) * log_probs.element_size())


def norm_kernel_backward(_device: str, _result: Any, /, x: Tensor, **_: Any) -> int:
    """Each Triton program's share of the weight's and the bias's gradients."""
    return 8 * x.size(-1) * min(PROGRAMS, x.numel() // x.size(-1))


def gloo_copy(device: str, result: Tensor, /, input: Tensor, **_: Any) -> int:
    return max(_dense(result), _dense(input)) if device == "cpu" else 0


def gloo_ring(device: str, result: Tensor, /, **_: Any) -> int:
    return min(_dense(result), _GLOO_RING_BUFFERS) if device == "cpu" else 0


def _general_attention(
    q: Tensor, k: Tensor, mask: Tensor | None, backward: bool, device: str, /, bias: Tensor | None, **rest: Any
) -> int:
    """By blocks, it is that of plain operators, which any block may need. Dropout's hashes take two more tables."""
    wide, is_summed = max(4, q.element_size()), bias is not None and mask is not None and mask.dtype != torch.bool
    held = 4 * math.prod(torch.broadcast_shapes(bias.shape, mask.shape)) if is_summed else 0  # type: ignore[union-attr]
    held += wide * bias.numel() if bias is not None and backward and rest["output_mask"][3] else 0
    if device != "cpu" and q.dtype != torch.float64 and q.size(3) <= MAX_WIDTH:
        return held + (mask.numel() if mask is not None and mask.dtype == torch.bool else 0)
    tables = 2 + 2 * (rest["draws"] is not None) + backward * (1 + bool(rest["cap"]))
    scores = q.size(0) * q.size(1) * min(BLOCK, q.size(2)) * k.size(2) * wide
    keys = k.numel() * wide * (2 * (q.element_size() < 4) + 4 * backward)
    return int(held + tables * scores + keys)


def _attention_by_blocks(
    q: Tensor, k: Tensor, query_marks: Tensor, key_marks: Tensor, mask: Tensor | None, backward: bool, device: str
) -> int:
    if device != "cpu" and mask is None:  # the variable-length kernel, on gathered tokens; tiles need less
        return (8 * _dense(q) + 4 * _dense(k)) if backward else 2 * (_dense(q) + _dense(k))
    rows = min(BLOCK, q.size(2))
    tiles = max(len(query_marks), len(key_marks)) if mask is None else q.size(0) * mask.size(1)
    visible = tiles * rows * k.size(2) * (2 + q.element_size())
    if not backward:
        return int(visible + _dense(q) * rows // q.size(2))
    wide_keys = k.numel() * 4 if k.element_size() < 4 else 0
    return int(visible + 2 * _dense(q) * rows // q.size(2) + 2 * (_dense(k) + wide_keys))


def _attention_of_a_token(q: Tensor, k: Tensor, key_marks: Tensor) -> int:
    """Either kernel reads the cache where it lies. They need masks, and one a sum for each span of keys."""
    masks = q.size(0) * k.size(2) * (key_marks.size(-1) + 1 + 2 * q.element_size())
    spans = max(1, PROGRAMS // hint(k.size(0) * k.size(1)))
    return int(masks + 8 * (spans + 1) * q.numel())


def _tensors(arguments: dict[str, Any]) -> list[Tensor]:
    return [argument for argument in arguments.values() if isinstance(argument, Tensor)]


def _dense(x: Tensor) -> int:
    return int(x.numel() * x.element_size())


def _blocked(x: Tensor) -> int:
    return _dense(x) if x.size(1) > 3 else 0


def _unfolded(weight: Tensor, y: Tensor) -> int:
    return _dense(y) // int(y.size(1)) * math.prod(weight.shape[1:])
