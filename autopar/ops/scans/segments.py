"""Running a recurrence one segment of positions at a time, in both passes.

Its operands are (rows, positions, heads, ...), or have one number for each head. The first is as large as the output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar import _torch

SEGMENT_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}
"""Of the first operand. On a CPU a segment's temporaries stay in the cache; on a GPU its kernels fill the card."""
MAX_CHUNK = 64


@dataclass(frozen=True)
class Way:
    """One implementation of a recurrence, for a segment."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    """`forward(*operands, state)` gives the output and the last state."""
    own_backward: Callable[..., Sequence[Tensor]] | None = None
    """`own_backward(grad, dlast, *operands, state)` gives the gradients of the operands and the state."""
    own_advance: Callable[..., Tensor] | None = None
    """`own_advance(*operands, state)` gives the last state alone."""
    is_segmented: bool = True
    """False if it keeps so little for each chunk that it takes all positions at once."""

    def backward(self, grad: Tensor, dlast: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        if self.own_backward:
            return self.own_backward(grad, dlast, *tensors)
        with _torch.with_autograd():
            leaves = [x.detach().requires_grad_() for x in tensors]
            output, last = self.forward(*leaves)
            return torch.autograd.grad((output, last), leaves, (grad.to(output.dtype), dlast.to(last.dtype)))

    def advance(self, *tensors: Tensor) -> Tensor:
        return self.own_advance(*tensors) if self.own_advance else self.forward(*tensors)[1]


def segment_length(shape: Sequence[int], device: str) -> int:
    """How many positions a segment has, given the first operand's shape. It is a whole number of chunks."""
    rows, _, heads, width = shape
    budget = SEGMENT_ELEMENTS["cpu" if device == "cpu" else "cuda"]
    return max(1, budget // max(1, rows * heads * width * MAX_CHUNK)) * MAX_CHUNK


def forward(way: Way, operands: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The output at all positions, and the last state."""
    spans, first, dtype = _spans(way, operands[0]), operands[0], state.dtype
    if len(spans) == 1:
        output, state = way.forward(*operands, state)
    else:
        output = first.new_empty(first.shape)
        for span in spans:
            output[:, span], state = way.forward(*_cut(operands, span), state)
    return output.to(first.dtype).contiguous(), state.to(dtype).contiguous()


def backward(way: Way, grad: Tensor, dlast: Tensor, operands: Sequence[Tensor], state: Tensor) -> list[Tensor]:
    """The gradients of the operands and of the first state. The state at each segment's start is computed again."""
    spans, starts = _spans(way, operands[0]), [state]
    if len(spans) == 1:
        found = way.backward(grad, dlast, *operands, state)
        return [x.to(like.dtype).contiguous() for x, like in zip(found, (*operands, state), strict=True)]
    for span in spans[:-1]:
        starts.append(way.advance(*_cut(operands, span), starts[-1]))
    gradients = [x.new_empty(x.shape) if x.ndim > 1 else x.new_zeros(x.shape) for x in operands]
    for span in reversed(spans):
        *parts, dlast = way.backward(grad[:, span], dlast, *_cut(operands, span), starts.pop())
        for target, part in zip(_cut(gradients, span), parts, strict=True):
            if target.ndim > 1:
                target.copy_(part)
            else:
                target.add_(part)
        del parts, part
    return [*gradients, dlast.to(state.dtype).contiguous()]


def in_chunks(x: Tensor, chunk: int, groups: int) -> Tensor:
    """(rows, positions, heads, width) as (chunks, rows, groups, heads of a group, chunk, width), padded with zeros."""
    if padding := -x.size(1) % chunk:
        x = torch.constant_pad_nd(x, [0, 0, 0, 0, 0, padding])
    return torch.unflatten(torch.unflatten(x, 2, (groups, -1)), 1, (-1, chunk)).permute(1, 0, 3, 4, 2, 5)


def from_chunks(x: Tensor, length: int) -> Tensor:
    """The inverse of `in_chunks`."""
    return x.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :length]


def exponent_range(dtype: torch.dtype) -> tuple[float, float]:
    """Below it a decay is far less than rounding, and its products would be subnormal. Above it, it overflows."""
    limits = torch.finfo(dtype)
    return math.log(limits.tiny) / 2, math.floor(math.log(limits.max))


def _spans(way: Way, x: Tensor) -> list[slice]:
    step = segment_length(x.shape, x.device.type) if way.is_segmented else x.size(1)
    return [slice(start, start + step) for start in range(0, x.size(1), step)]


def _cut(tensors: Sequence[Tensor], span: slice) -> list[Tensor]:
    return [x[:, span] if x.ndim > 1 else x for x in tensors]
