"""Each operator: its reference in plain PyTorch, which gives its schema and meaning, and the tensors that it fills."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PROGRAMS = 512
"""A kernel that divides its work aims at this many programs, which run at once."""
MAX_ROW = 2**14
"""The longest row that the norms take, as they hold one in registers."""

ALIGNMENT = 8
"""Tensor cores want rows of 16-bit numbers to start at multiples of this many."""
PITCH = 64
"""Padded rows start at multiples of this many, which is a line of the cache. Triton then sees them to be aligned."""

REFERENCES: dict[Any, Callable[..., Any]] = {}

_library = torch.library.Library("autopar_kernels", "DEF")


def _operator(module: str, allocate: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`module` has a function of the reference's name, which takes what `allocate` returns and then the arguments."""

    def define(reference: Callable[..., Any]) -> Any:
        name = reference.__name__

        def run(*args: Any) -> Any:
            results = allocate(*args)
            if args[0].numel():
                with torch.cuda.device_of(args[0]):
                    getattr(importlib.import_module(f"{__package__}.{module}"), name)(results, *args)
            return results

        _library.define(name + torch.library.infer_schema(reference, mutates_args=()))
        op = getattr(torch.ops.autopar_kernels, name).default
        _library.impl(op, run, "CompositeExplicitAutograd")
        torch.library.register_fake(op, allocate, lib=_library)
        REFERENCES[op] = reference
        return op

    return define


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _dense(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def is_odd(size: int) -> bool:
    """Whether a size would keep a matmul off the tensor cores, and is large enough for that to matter."""
    return type(size) is int and size > 1024 and size % ALIGNMENT != 0


def empty_aligned(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With padding between the rows, if they are 16-bit and of an odd length."""
    if dtype.itemsize != 2 or not is_odd(width := shape[-1]):
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty((*shape[:-1], width + -width % PITCH), dtype=dtype)[..., :width]


def aligned(x: Tensor) -> Tensor:
    """A copy that lies in memory as a result of `empty_aligned` does, or `x` itself if that has no padding."""
    if x.dtype.itemsize != 2 or not is_odd(width := x.size(-1)):
        return x
    return torch.constant_pad_nd(x, [0, -width % PITCH])[..., :width]


def _per_row(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


def _norm_results(x: Tensor, residual: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    total = x.new_empty(0) if residual is None else _dense(x, torch.promote_types(x.dtype, residual.dtype))
    return _dense(x, args[-1]), total, _per_row(x), _per_row(x)


@_operator("norms", _norm_results)
def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centers: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """LayerNorm of `x + residual` if it `centers`, else RMSNorm. Also that sum, if any, and the rows' statistics."""
    total = x if residual is None else x + residual
    mean = _wide(total).mean(-1, keepdim=True) if centers else torch.zeros_like(_wide(total[..., :1]))
    centered = total - mean
    scale = ((centered * centered).mean(-1, keepdim=True) + eps).rsqrt()
    result = centered * scale * weight if bias is None else centered * scale * weight + bias
    return result.to(dtype), x.new_empty(0) if residual is None else total, mean, scale


def _norm_gradients(_grad: Tensor, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *_, mean, _scale, dtype = args
    new = x.new_zeros if type(count := x.numel()) is int and count == 0 else x.new_empty
    return _dense(x, dtype), *(
        new(size, dtype=torch.float32) for size in (x.size(-1), 0 if mean is None else x.size(-1))
    )


@_operator("norms", _norm_gradients)
def norm_backward(
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the normalized `x` plus `residual`, of the weight, and of the bias.

    RMSNorm has no `mean`, and its last result is empty.
    """
    normalized, weighted = (x if mean is None else x - mean) * scale, _wide(grad) * weight
    dx = weighted - normalized * (weighted * normalized).mean(-1, keepdim=True)
    dx = (dx if mean is None else dx - weighted.mean(-1, keepdim=True)) * scale
    dweight, dbias = (part.reshape(-1, x.size(-1)).sum(0) for part in (grad * normalized, _wide(grad)))
    return (
        (dx if residual is None else dx + residual).to(dtype),
        dweight,
        dweight.new_empty(0) if mean is None else dbias,
    )


@_operator("rotation", lambda x, *args: torch.empty_like(x, dtype=args[-1]))
def rotary(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    """Rotary embedding of four dims, by halves of the last. `transposed` gives its gradient."""
    first, second = (_wide(x) * sin if transposed else _wide(x)).chunk(2, -1)
    turned = torch.cat([second, -first], -1) if transposed else torch.cat([-second, first], -1) * sin
    return (_wide(x) * cos + turned).to(dtype)


def _activation(gate: Tensor, kind: str) -> Tensor:
    return F.silu(_wide(gate)) if kind == "silu" else F.gelu(_wide(gate), approximate=kind)


@_operator("gating", lambda gate, *_: _dense(gate))
def gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    """SwiGLU if `kind` is "silu". Otherwise GeGLU, with `kind` as GELU's approximation: "none" or "tanh"."""
    return (_activation(gate, kind) * up).to(gate.dtype)


@_operator("gating", lambda _grad, gate, up, _kind: (_dense(gate), _dense(up)))
def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    aten, args = torch.ops.aten, (_wide(grad) * up, _wide(gate))
    dgate = aten.silu_backward(*args) if kind == "silu" else aten.gelu_backward(*args, approximate=kind)
    return dgate.to(gate.dtype), (grad * _activation(gate, kind)).to(up.dtype)


@_operator("loss", lambda logits: (_per_row(logits), _per_row(logits)))
def softmax_statistics(logits: Tensor) -> tuple[Tensor, Tensor]:
    """In one pass: each row's maximum, and the sum of its exponentials once that is taken off."""
    top = _wide(logits).amax(-1, keepdim=True)
    return top, (logits - top.clamp_min(torch.finfo(top.dtype).min)).exp().sum(-1, keepdim=True)


@_operator("loss", lambda logits, *args: empty_aligned(logits, logits.shape, args[-1]))
def logits_gradient(
    logits: Tensor, top: Tensor, scale: Tensor, target: Tensor, label: Tensor, dtype: torch.dtype
) -> Tensor:
    """Of cross entropy: `scale` times each exponential, less `label` at the target, if that is in range."""
    is_target = torch.arange(logits.size(-1), device=logits.device) == target
    return ((logits - top).exp() * scale - torch.where(is_target, label, 0)).to(dtype)
