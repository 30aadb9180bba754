"""Attention through the device's fused kernel, under a dense mask, the causal flag, or neither."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import (
    SDPAParams,
    can_use_cudnn_attention,
    can_use_efficient_attention,
    can_use_flash_attention,
)
from torch.nn.functional import pad

from autopar.ops import autotune, prepared

aten = torch.ops.aten

Gradients = tuple[Tensor, Tensor, Tensor]

CUDNN_MULTIPLE = 128
"""cuDNN builds a graph for each shape, which pays only if it comes again. Where lengths vary, multiples of this do."""


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp of each query's scores."""
    q, k, v = map(_dense_rows, (q, k, v))
    args = (q, k, v, additive(mask, q.dtype), causal, scale)
    kernels = {name: _FORWARD[name] for name in _kernels(q, k, v, mask, causal)}
    out, lse = autotune.fastest(("attention", q.shape, k.shape, q.dtype, causal), kernels, lambda: args)(*args)
    return token_major(out), lse.contiguous()


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> Gradients:
    q, k, v = map(_dense_rows, (q, k, v))
    args = (token_major(grad), q, k, v, token_major(out), lse.contiguous(), additive(mask, q.dtype), causal, scale)
    kernels = {name: _BACKWARD[name] for name in _kernels(q, k, v, mask, causal)}
    dq, dk, dv = autotune.fastest(("attention_backward", q.shape, k.shape, q.dtype, causal), kernels, lambda: args)(
        *args
    )
    return token_major(dq), token_major(per_kv_head(dk, k)), token_major(per_kv_head(dv, v))


def _kernels(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> list[str]:
    """The names of the kernels that can take these arguments, the most trusted first."""
    if not autotune.on_gpu(q):
        return ["cpu"]
    if mask is None and takes_flash(q, k, v, causal):
        comes_again = prepared.has_fixed_sizes() or q.size(2) % CUDNN_MULTIPLE == k.size(2) % CUDNN_MULTIPLE == 0
        has_cudnn = comes_again and can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, causal, True))
        return ["flash", "cudnn"] if has_cudnn else ["flash"]
    like_k = k[:, :1].expand(-1, q.size(1), -1, -1)
    return [
        "efficient" if can_use_efficient_attention(SDPAParams(q, like_k, like_k, None, 0.0, causal, False)) else "plain"
    ]


def takes_flash(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    return q.size(3) % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, causal, True))


def _cpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    bias, causal, scale = rest
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, token_major(lse), 0.0, causal, attn_mask=bias, scale=scale
    )


def _flash(q: Tensor, k: Tensor, v: Tensor, _bias: None, causal: bool, scale: float) -> Any:
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]


def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    _, causal, scale = rest
    state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only for dropout
    return aten._scaled_dot_product_flash_attention_backward(
        grad, q, k, v, out, lse, None, None, q.size(2), k.size(2), 0.0, causal, state, state[0], scale=scale
    )


def _cudnn(q: Tensor, k: Tensor, v: Tensor, _bias: None, causal: bool, scale: float) -> Any:
    out, lse = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]
    return out, lse.reshape(q.shape[:3])


def _cudnn_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    _, causal, scale = rest
    seed = torch.empty((), dtype=torch.int64, device=q.device)  # read only for dropout
    return aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, lse[..., None], seed, seed, None, None, None, q.size(2), k.size(2), 0.0, causal, scale=scale
    )


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Any:
    out, lse = aten._scaled_dot_product_efficient_attention(
        q, per_head(k, q), per_head(v, q), _aligned(bias, q, k), True, 0.0, causal, scale=scale
    )[:2]
    return out, lse[..., : q.size(2)]


def _efficient_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    bias, causal, scale = rest
    seed = torch.zeros((), dtype=torch.int64, device="cpu")  # read only for dropout
    return aten._scaled_dot_product_efficient_attention_backward(
        *(grad, q, per_head(k, q), per_head(v, q), _aligned(bias, q, k), out),
        *(pad(lse, (0, -q.size(2) % 32), value=math.inf), seed, seed, 0.0, [True, True, True, False], causal),
        scale=scale,
    )[:3]


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A mask as a term of the scores."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), -math.inf)


def scores(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    result = (q * scale) @ k.transpose(-2, -1)
    if bias is not None:
        result = result + bias
    if causal:
        rows, columns = (torch.arange(size, device=q.device) for size in result.shape[-2:])
        result = result.masked_fill(rows[:, None] < columns, -math.inf)
    return result


def plain_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention in unfused operators, for the dtypes and head sizes that no fused kernel takes."""
    wide = torch.promote_types(q.dtype, torch.float32)
    logits = scores(q.to(wide), per_head(k, q).to(wide), bias, causal, scale)
    lse = logits.logsumexp(-1)
    lse = lse.masked_fill(lse == -math.inf, 0)  # a query that sees no key gives zeros
    return ((logits - lse[..., None]).exp() @ per_head(v, q).to(wide)).to(q.dtype), lse


def plain_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Gradients:
    """The backward of `plain_forward`. The gradients of k and v are for each query head."""
    dtype = q.dtype
    grad, q, k, v, out = (x.to(lse.dtype) for x in (grad, q, per_head(k, q), per_head(v, q), out))
    weights = (scores(q, k, bias, causal, scale) - lse[..., None]).exp()
    dscores = scale * weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))
    return (dscores @ k).to(dtype), (dscores.mT @ q).to(dtype), (weights.mT @ grad).to(dtype)


_Kernels = dict[str, Callable[..., Any]]
_FORWARD: _Kernels = {"cpu": _cpu, "flash": _flash, "cudnn": _cudnn, "efficient": _efficient, "plain": plain_forward}
_BACKWARD: _Kernels = {
    "cpu": _cpu_backward,
    "flash": _flash_backward,
    "cudnn": _cudnn_backward,
    "efficient": _efficient_backward,
    "plain": plain_backward,
}


def _aligned(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The memory-efficient kernel wants a bias of the scores' shape whose rows start at multiples of 16."""
    if bias is None:
        return None
    keys = k.size(2)
    rows = pad(bias.to(q.dtype).expand(-1, -1, -1, keys), (0, -keys % 16)).contiguous()
    return rows[..., :keys].expand(*q.shape[:3], keys)


def per_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv if kv.size(1) == q.size(1) else kv.repeat_interleave(q.size(1) // kv.size(1), dim=1)


def per_kv_head(grad: Tensor, kv: Tensor) -> Tensor:
    return grad if grad.size(1) == kv.size(1) else grad.unflatten(1, (kv.size(1), -1)).sum(2)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def empty_token_major(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(like.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)


def token_major(x: Tensor) -> Tensor:
    """The same values, which lie in memory as (batch, tokens, heads, ...)."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)
