"""What an expert does between its two matmuls, as a text that an operator can take as an argument."""

import functools
import json
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops.layers import widened
from autopar.ops.programs import function_of, step


class Pairing(StrEnum):
    """How the first matmul's columns make up the activation's arguments."""

    SINGLE = "single"
    HALVES = "halves"
    INTERLEAVED = "interleaved"

    def parts(self, hidden: Tensor) -> Sequence[Tensor]:
        if self is Pairing.SINGLE:
            return (hidden,)
        return hidden.chunk(2, -1) if self is Pairing.HALVES else (hidden[:, ::2], hidden[:, 1::2])

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        if self is Pairing.SINGLE:
            return parts[0]
        return torch.stack(list(parts), 1 if self is Pairing.HALVES else 2).flatten(1)


class Activation:
    """An elementwise function of one or two columns, with its derivative."""

    def __init__(self, text: str) -> None:
        pairing, forward, backward = json.loads(text)
        self.pairing, self.steps = Pairing(pairing), len(backward["steps"])
        self._forward, self._backward = function_of(forward), function_of(backward)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._forward(*self.pairing.parts(hidden))[0]

    def backward(self, grad: Tensor, hidden: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of `gates * forward(hidden)`: its value, the gradient of `hidden`, and that of `gates`."""
        active, *parts = self._backward((grad * gates).to(grad.dtype), *self.pairing.parts(hidden))
        return (active * gates).to(active.dtype), self.pairing.joined(parts), (widened(grad) * active).sum(-1)


@functools.cache
def activation_of(text: str, is_compiled: bool = False) -> Activation:
    """The activation that a text describes. If it `is_compiled`, each direction is one of Inductor's kernels."""
    activation = Activation(text)
    if is_compiled:
        vars(activation).update(forward=compiled(activation.forward), backward=compiled(activation.backward))
    return activation


def describe(function: Callable[[Tensor], Tensor], width: int, dtype: torch.dtype) -> str | None:
    """The text for a function of rows of this width. None unless it is elementwise on columns that pair up."""
    hidden = torch.empty(2, width, dtype=dtype, device="meta")
    for pairing in Pairing if width % 2 == 0 else (Pairing.SINGLE,):
        parts = pairing.parts(hidden)
        try:
            with _Recorder(parts, is_strict=True) as recorder:
                result = function(hidden).to(dtype)
            if result.shape == parts[0].shape:
                text = _with_derivative(pairing, json.dumps(recorder.program([result])), dtype)
                return text if _has_same_gradient(function, activation_of(text), width, dtype) else None
        except Exception:  # the model's own code fails in its own ways on tensors without values
            continue
    return None


def _has_same_gradient(function: Callable[[Tensor], Tensor], ours: Activation, width: int, dtype: torch.dtype) -> bool:
    """Whether the recorded derivative is the function's. A recording misses a `detach`, and a custom backward."""
    steps = torch.arange(-32, 32, device="cpu")[:, None] + torch.arange(width, device="cpu").sin()
    hidden = (steps / 6).sinh().to(dtype).requires_grad_()
    with torch.enable_grad():
        result = function(hidden).to(dtype)
    (wanted,) = torch.autograd.grad(result, hidden, ones := torch.ones_like(result))
    found = ours.backward(ones, hidden.detach(), ones[:, :1])[1]
    return torch.allclose(found, wanted, rtol=4 * torch.finfo(dtype).eps, atol=1e-6, equal_nan=True)


@functools.cache
def _with_derivative(pairing: Pairing, text: str, dtype: torch.dtype) -> str:
    forward = json.loads(text)
    grad, *parts = (torch.empty(2, 2, dtype=dtype, device="meta") for _ in range(1 + forward["inputs"]))
    with torch.enable_grad(), _Recorder([grad, *(part.requires_grad_() for part in parts)], False) as recorder:
        (result,) = function_of(forward)(*parts)
        gradients = torch.autograd.grad(result, parts, grad)
    return json.dumps([pairing, forward, recorder.program([result, *gradients])])


class _Recorder(_torch.TorchDispatchMode):
    """Writes down the operators that run. A view counts as the known tensor that it is equal to, if there is one."""

    def __init__(self, inputs: Sequence[Tensor], is_strict: bool) -> None:
        super().__init__()
        self._inputs, self._is_strict = len(inputs), is_strict
        self._known = list(inputs)
        self._steps: list[Any] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view:
            is_elementwise = torch.Tag.pointwise in op.tags or op is torch.ops.aten._to_copy.default
            is_pure = not _torch.schema(op).is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
            if op.namespace != "aten" or (self._is_strict and not (is_elementwise and is_pure)):
                raise NotImplementedError(op)
            self._steps.append(step(op, args, kwargs or {}, self._encoded))
            self._known.append(result)
        return result

    def program(self, results: Sequence[Tensor]) -> dict[str, Any]:
        return {"inputs": self._inputs, "steps": self._steps, "results": list(map(self._encoded, results))}

    def _encoded(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return {"value": max(index for index, x in enumerate(self._known) if _location(x) == _location(item))}
        return item


def _location(x: Tensor) -> tuple[Any, ...]:
    return _torch.storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of tensors as Inductor's kernels, for any number of rows."""

    def listed(*tensors: Tensor) -> Sequence[Tensor]:
        return [results] if isinstance(results := function(*tensors), Tensor) else results

    kernels = _torch.AnySizes(listed)

    def call(*tensors: Tensor) -> Any:
        results = kernels(tensors, [[0]] * len(tensors))
        return results[0] if len(results) == 1 else results

    return call
