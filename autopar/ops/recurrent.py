"""Layers of `nn.LSTM`, `nn.GRU` or `nn.RNN` as one operator, which runs PyTorch's own: cuDNN's on a GPU.

What those kernels keep for backward has no documented layout. So forward's last result, the *tape*, only stands for it:
the plan counts its bytes, and its storage carries autograd's graph. If the tape has been copied or cut on its way,
backward runs the layers again.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from autopar import _torch
from autopar.ops.defining import define

KEPT = {"lstm": 8, "gru": 13, "rnn_tanh": 4, "rnn_relu": 4}
"""By the name of torch's function: at most how many numbers a step keeps for each hidden unit, as a CPU shows."""


@dataclass(frozen=True)
class _Layers:
    kind: str
    has_biases: bool
    depth: int
    is_bidirectional: bool

    def run(self, x: Tensor, lengths: Tensor | None, states: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Any]:
        """The output and the last states. `x` is (positions, rows, features), and a row has `lengths` positions."""
        if x.device.type == "cpu" and x.element_size() == 2:  # a CPU's kernels would round the state at every step
            found = self.run(x.float(), lengths, [y.float() for y in states], [y.float() for y in weights])
            return [y.to(x.dtype) for y in found]
        if lengths is None:
            return self._call([x], states, weights, False)
        packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
        ordered = [state[:, packed.sorted_indices] for state in states]
        data, *last = self._call(packed[:2], [state.contiguous() for state in ordered], weights)
        output, _ = pad_packed_sequence(PackedSequence(data, *packed[1:]), total_length=len(x))
        return [output, *(state[:, packed.unsorted_indices] for state in last)]

    def _call(self, inputs: Any, states: Sequence[Tensor], weights: Sequence[Tensor], *batch_first: bool) -> list[Any]:
        """Without dropout, the flag for training only says whether cuDNN keeps what backward needs."""
        settings = (self.has_biases, self.depth, 0.0, torch.is_grad_enabled(), self.is_bidirectional, *batch_first)
        with warnings.catch_warnings(), _torch.without_autocast():
            warnings.filterwarnings("ignore", "RNN module weights are not part")  # cuDNN copies them into one buffer
            return list(getattr(torch, self.kind)(*inputs, states if states[1:] else states[0], weights, *settings))


@dataclass
class _Recording:
    """Autograd's graph of one run. It holds none of the operands, which the plan may free, move or gather again."""

    shape: torch.Size
    leaves: list[Tensor]
    roots: list[GradientEdge] = field(default_factory=list)
    operands: list[Tensor] = field(default_factory=list)
    """Filled for the backward pass."""

    @staticmethod
    def of(layers: _Layers, lengths: Tensor | None, operands: Sequence[Tensor]) -> tuple["_Recording", list[Tensor]]:
        """With the run's results. `operands` are the input, the states and the weights."""
        count, later = 3 if layers.kind == "lstm" else 2, list[Tensor]()
        leaves = [x.detach().contiguous() for x in operands]
        places = [(_torch.storage_id(x), x.storage_offset(), x.numel(), x.dtype) for x in leaves]

        def pack(saved: Tensor) -> Any:
            span = 1 + sum((size - 1) * step for size, step in zip(saved.shape, saved.stride(), strict=True))
            for index, (storage, start, size, dtype) in enumerate(places):
                offset = saved.storage_offset() - start
                if (storage, dtype) == (_torch.storage_id(saved), saved.dtype) and 0 <= offset <= size - span:
                    return index, saved.shape, saved.stride(), offset
            return saved.detach()

        def unpack(packed: Any) -> Any:
            if isinstance(packed, Tensor):
                return packed
            index, shape, strides, offset = packed
            return later[index].as_strided(shape, strides, later[index].storage_offset() + offset)

        with _torch.with_autograd(), saved_tensors_hooks(pack, unpack):
            leaves = [x.detach().requires_grad_() for x in leaves]
            results = layers.run(leaves[0], lengths, leaves[1:count], leaves[count:])
            roots = list(map(get_gradient_edge, results))
        for leaf in leaves:
            leaf.data = leaf.new_empty(0)
        return _Recording(operands[0].shape, leaves, roots, later), [x.detach() for x in results]

    def gradients(self, grads: Sequence[Tensor], operands: Sequence[Tensor], wanted: Sequence[int]) -> Any:
        self.operands += [x.detach().contiguous() for x in operands]
        with _torch.with_autograd():
            return torch.autograd.grad(self.roots, [self.leaves[index] for index in wanted], grads)


def kept_bytes(x: Any, states: Sequence[Any], kind: str) -> Any:
    """For one row. oneDNN's LSTM also keeps eight times a layer's input, which may be two directions' output."""
    hidden, inputs = states[-1].shape[2], x.shape[2]
    step = KEPT[kind] * hidden + (8 * max(2 * hidden, inputs) if kind == "lstm" else 0)
    return max(4, x.element_size()) * x.shape[0] * (inputs + states[0].shape[0] * step)


def _forward(x: Tensor, lengths: Tensor | None, states: list[Tensor], weights: list[Tensor], *rest: Any) -> Any:
    *settings, keeps = rest
    layers, tape = _Layers(*settings), x.new_zeros((), dtype=torch.uint8)
    if keeps:
        recording, results = _Recording.of(layers, lengths, [x, *states, *weights])
        tape.untyped_storage().recordings = [recording]  # type: ignore[attr-defined]
    else:
        with torch.no_grad():
            results = layers.run(x, lengths, [state.contiguous() for state in states], weights)
    results = [y.clone(memory_format=torch.contiguous_format) if keeps else y.contiguous() for y in results]
    return [*results, tape.expand(x.size(1), kept_bytes(x, states, layers.kind) if keeps else 1)]


def _backward(tape: Tensor, grads: list[Tensor], x: Tensor, lengths: Tensor | None, *rest: Any) -> Any:
    states, weights, *settings, wanted = rest
    operands, carried = [x, *states, *weights], getattr(tape.untyped_storage(), "recordings", [])
    is_whole = carried and carried[0].shape == x.shape
    recording = carried.pop() if is_whole else _Recording.of(_Layers(*settings), lengths, operands)[0]
    seen = set(map(_torch.storage_id, grads))
    return [_own(gradient, seen) for gradient in recording.gradients(grads, operands, wanted)]


def _own(x: Tensor, seen: set[int]) -> Tensor:
    """Dense, in a storage of its own. Both biases may get one tensor, and cuDNN's gradients lie in one buffer."""
    if _torch.storage_id(x) in seen or not x.is_contiguous() or x.nbytes != x.untyped_storage().nbytes():
        return x.clone(memory_format=torch.contiguous_format)
    seen.add(_torch.storage_id(x))
    return x


def _fake_forward(x: Tensor, _lengths: Tensor | None, states: list[Tensor], _weights: Any, *rest: Any) -> Any:
    kind, _, _, is_bidirectional, keeps = rest
    output = x.new_empty(x.size(0), x.size(1), states[0].size(2) * (2 if is_bidirectional else 1))
    tape = x.new_empty(x.size(1), kept_bytes(x, states, kind) if keeps else 1, dtype=torch.uint8)
    return [output, *(state.new_empty(state.shape) for state in states), tape]


def _fake_backward(_tape: Tensor, _grads: Any, x: Tensor, _lengths: Any, states: Any, weights: Any, *rest: Any) -> Any:
    operands = [x, *states, *weights]
    return [operands[index].new_empty(operands[index].shape) for index in rest[-1]]


_ARGUMENTS = (
    "Tensor x, Tensor? lengths, Tensor[] states, Tensor[] weights, str kind, bool has_biases, int depth,"
    " bool is_bidirectional"
)
recurrent = define(f"recurrent({_ARGUMENTS}, bool keeps) -> Tensor[]", _forward, _fake_forward)
"""The output, the last states and the tape."""
recurrent_backward = define(
    f"recurrent_backward(Tensor tape, Tensor[] grads, {_ARGUMENTS}, int[] wanted) -> Tensor[]",
    _backward,
    _fake_backward,
)
"""The `wanted` gradients, by their places among the input, the states and the weights."""
