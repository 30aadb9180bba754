"""Torch's recurrent layers as one operator, and packed sequences as indexing, which needs no values on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autopar import _torch
from autopar.frontend.hints import Escape
from autopar.frontend.lowerings import functional
from autopar.frontend.lowerings.autocast import Autocast, map_tensors
from autopar.frontend.structure import Template
from autopar.ir.sizes import is_same
from autopar.ops.recurrent import KEPT, recurrent, recurrent_backward

aten = torch.ops.aten

LAYERS = {getattr(torch, kind): kind for kind in KEPT}


def layers(kind: str, autocast: Autocast, *args: Any, **kwargs: Any) -> Any:
    """`torch.lstm` and its kin. A CPU's own autocast mixes the results' dtypes, so that is left to PyTorch."""
    narrow = autocast.current()
    if kwargs or len(args) != 9 or (narrow and not autocast.cuda_policy) or _torch.has_saved_tensors_hooks():
        return NotImplemented
    if narrow:
        args = map_tensors(args, lambda x: x.to(narrow) if x.is_floating_point() and x.element_size() < 8 else x)
    if is_packed := isinstance(args[3], list | tuple):
        x, batch_sizes, hx, weights, *settings = args
    else:
        x, hx, weights, *settings, batch_first = args
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    if not x.is_floating_point() or any(y.dtype != x.dtype for y in (*states, *weights)):
        return NotImplemented
    steps = batch_sizes.size(0) if is_packed else x.size(int(batch_first))
    if torch.is_grad_enabled() and is_same([steps], [1]) and states[0].shape != states[-1].shape:
        return NotImplemented  # a single step's cell state gives its projection no gradient, not one of zeros
    if is_packed:
        padded, lengths = _unpacked(x, batch_sizes, states[0].size(1), 0.0)
        output, *last = _stack(kind, padded, lengths, states, weights, *settings)
        return _repacked(output, batch_sizes, x.size(0)), *last
    x = x.transpose(0, 1) if batch_first else x
    if x.ndim != 3 or not x.numel() or not is_same([x.size(1)], states[0].shape[1:2]):
        return NotImplemented
    output, *last = _stack(kind, x, None, states, weights, *settings)
    return output.transpose(0, 1) if batch_first else output, *last


def _stack(kind: str, x: Tensor, lengths: Tensor | None, states: list[Tensor], weights: Any, *settings: Any) -> Any:
    """With dropout between them, each layer is a call of its own, so that the masks are autopar's."""
    has_biases, depth, dropout, training, is_bidirectional = settings
    calls = depth if dropout and training else 1
    constants = (kind, bool(has_biases), depth // calls, bool(is_bidirectional))
    count, lasts = len(weights) // calls, []
    for index, own in enumerate(zip(*(state.chunk(calls) for state in states), strict=True)):
        if index:
            x = x * 0 if dropout == 1 else functional.dropout(x, dropout)
        tensors = (x, *own, *weights[index * count : (index + 1) * count])
        keeps = torch.is_grad_enabled() and any(y.requires_grad for y in tensors)
        x, *last = _Recurrent.apply((constants, keeps, len(states)), lengths, *tensors)
        lasts.append(last)
    return x, *(torch.cat(parts) if calls > 1 else parts[0] for parts in zip(*lasts, strict=True))


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, lengths: Tensor | None, x: Tensor, *rest: Tensor) -> Any:
        ctx.constants, keeps, ctx.count = settings
        *results, tape = recurrent(x, lengths, rest[: ctx.count], rest[ctx.count :], *ctx.constants, keeps)
        ctx.save_for_backward(tape, x, lengths, *rest)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        tape, x, lengths, *rest = ctx.saved_tensors
        wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        found = recurrent_backward(
            tape, grads, x, lengths, rest[: ctx.count], rest[ctx.count :], *ctx.constants, wanted
        )
        return None, None, *map(dict(zip(wanted, found, strict=True)).get, range(1 + len(rest)))


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """`torch._pack_padded_sequence`: the real tokens, by position and then by row, and how many each position has."""
    x = x.transpose(0, 1) if batch_first else x
    is_valid = (lengths[:-1] >= lengths[1:]).all() & (lengths > 0).all() & (lengths <= x.size(0)).all()
    aten._assert_async(is_valid, "pack_padded_sequence: `lengths` must be sorted, positive and within the input")
    is_real = torch.arange(x.size(0))[:, None] < lengths
    counts = is_real.sum(1)
    return x[is_real], counts[counts > 0]


def pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int) -> tuple[Tensor, Tensor]:
    """`torch._pad_packed_sequence`."""
    if not is_same([length], batch_sizes.shape):
        batch_sizes = torch.constant_pad_nd(batch_sizes, [0, torch.sym_max(0, length - batch_sizes.size(0))])
    padded, lengths = _unpacked(data, batch_sizes, int(batch_sizes[0]), value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def check_result(result: Template, device: str) -> None:
    """A graph's tensors all lie on its device, and a `PackedSequence` wants its batch sizes on the host."""
    if device != "cpu" and any(item is PackedSequence for item in result.references):
        raise Escape("it returns a PackedSequence from a GPU")


def _unpacked(data: Tensor, batch_sizes: Tensor, rows: int, value: float) -> Sequence[Tensor]:
    """(positions, rows, ...), and each row's length."""
    row = torch.arange(rows)
    is_real = row < batch_sizes[:, None]
    places = torch.where(is_real, (batch_sizes.cumsum(0) - batch_sizes)[:, None] + row, 0)
    return data[places].masked_fill(~is_real[(..., *[None] * (data.ndim - 1))], value), is_real.sum(0)


def _repacked(padded: Tensor, batch_sizes: Tensor, tokens: int) -> Tensor:
    ends, token = batch_sizes.cumsum(0), torch.arange(tokens)
    position = torch.searchsorted(ends, token, right=True)
    return padded[position, token - (ends - batch_sizes)[position]]
