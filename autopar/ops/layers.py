"""Steps of common layers as single operators, each defined by the plain code that it stands for.

One node is quicker to plan than ten, and a GPU can run it as one kernel. Elsewhere codegen inlines the definition.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu  # as they are now: a script's patch is for its own calls

from autopar.ops.defining import define
from autopar.ops.hashing import sample

aten = torch.ops.aten

DEFINITIONS: dict[Any, Callable[..., Any]] = {}
"""For each of these operators, the code that it stands for."""


def operator_from(definition: Callable[..., Any]) -> Any:
    """A new operator with this function's name and signature, which stands for it."""
    op = define(definition.__name__ + torch.library.infer_schema(definition, mutates_args=()), definition)
    DEFINITIONS[op] = definition
    return op


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@operator_from
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalized rows, and the reciprocal of each one's root mean square."""
    wide = widened(x)
    scale = ((wide * wide).sum(-1, keepdim=True) / x.size(-1) + eps).rsqrt()
    return weight * (wide * scale).to(x.dtype), scale


@operator_from
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normalized, weighted = x * scale, widened(grad) * weight
    along = (weighted * normalized).sum(-1, keepdim=True) / x.size(-1)
    dweight = (grad * normalized).sum(list(range(x.ndim - 1)))
    return ((weighted - normalized * along) * scale).to(x.dtype), dweight.to(weight.dtype)


def _halves(x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (2, -1))


def _signs(like: Tensor) -> Tensor:
    return (torch.arange(2, dtype=like.dtype, device=like.device) * 2 - 1)[:, None]


@operator_from
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + cat(-second half, first half) * sin. A flip, unlike a concatenation, fuses on a CPU."""
    x, cos, sin = map(_halves, (x, cos, sin))
    return (x * cos + x.flip(-2) * (sin * _signs(sin))).flatten(-2)


@operator_from
def rotary_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    grad, cos, sin = map(_halves, (grad, cos, sin))
    return (grad * cos + grad.flip(-2) * (sin * _signs(sin)).flip(-2)).flatten(-2)


def _activation(gate: Tensor, kind: str) -> Tensor:
    return silu(gate) if kind == "silu" else gelu(gate, approximate=kind)


@operator_from
def gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    """SwiGLU if `kind` is "silu". Otherwise GeGLU, with `kind` as GELU's approximation."""
    return _activation(gate, kind) * up


@operator_from
def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    inner = grad * up
    dgate = aten.silu_backward(inner, gate) if kind == "silu" else aten.gelu_backward(inner, gate, approximate=kind)
    return dgate, grad * _activation(gate, kind)


@operator_from
def top_logit(logits: Tensor) -> Tensor:
    return logits.amax(-1, keepdim=True)


@operator_from
def sum_exp(logits: Tensor, top: Tensor) -> Tensor:
    return (logits - top).exp().sum(-1, keepdim=True)


@operator_from
def logits_gradient(logits: Tensor, top: Tensor, scale: Tensor, target: Tensor, label: Tensor) -> Tensor:
    """Cross entropy's gradient: `scale` times each exponential, less `label` at a target that is in range."""
    is_target = torch.arange(logits.size(-1), device=logits.device) == target
    return (logits - top).exp() * scale - torch.where(is_target, label, 0)


@operator_from
def uniform_at(seed: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """These rows and columns of the matrix that `uniform` draws for the same seed."""
    return sample(seed, rows[..., None], columns)
