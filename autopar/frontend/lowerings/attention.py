"""Attention as autopar's operators, with their backward."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.frontend.lowerings.functional import dropout
from autopar.ir.sizes import hint
from autopar.ops.scoring import Scoring
from autopar.ops.sdpa import additive, scores
from autopar.ops.tiles import MAX_WIDTH

LONG_ON_A_CPU = 512
"""A CPU has no fused kernel for dropout, a cap or a learned bias. Up to so many keys, those are left to Inductor."""


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Any:
        out, lse = ops.attention(q, k, v, None, None, mask, causal, scale)
        ctx.save_for_backward(q, k, v, out, lse, mask)
        ctx.constants = causal, scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        *tensors, mask = ctx.saved_tensors
        return *ops.attention_backward(grad, *tensors, None, None, mask, *ctx.constants), None, None, None


class _GeneralAttention(torch.autograd.Function):
    """A sink is one more score, whose value is zero. It only enlarges the softmax's sum, so no kernel needs to know."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        bias, mask, sinks, scoring = rest
        draws = ops.uniform(None, list(q.shape[:3])) if scoring.dropout else None
        out, top, log_total = ops.general_attention(q, k, v, *scoring._replace(bias=bias, mask=mask, draws=draws))
        if sinks is not None:
            of_keys, log_total = log_total, torch.logaddexp(log_total, sinks - top)
            out = (out * (of_keys - log_total).exp()[..., None]).to(out.dtype)
        ctx.save_for_backward(q, k, v, out, top, log_total, bias, mask, draws, sinks)
        ctx.scoring = scoring
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, out, top, log_total, bias, mask, draws, sinks = ctx.saved_tensors
        scoring, learns = ctx.scoring._replace(bias=bias, mask=mask, draws=draws), ctx.needs_input_grad[3]
        *gradients, dbias = ops.general_attention_backward(
            grad, q, k, v, out, top, log_total, [True, True, True, learns], *scoring
        )
        dsinks = None
        if ctx.needs_input_grad[5]:
            delta = (grad.to(top.dtype) * out).sum(-1)
            dsinks = (-delta * (sinks - top - log_total).exp()).sum_to_size(sinks.shape).to(sinks.dtype)
        return *gradients, dbias if learns else None, None, dsinks, None


def general_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sinks: Tensor | None = None) -> Tensor:
    """The output. `sinks` broadcast to (batch, heads, queries)."""
    q, scale = _with_positive_scale(q, scoring.scale)
    constants = scoring._replace(bias=None, mask=None, scale=scale)
    return _GeneralAttention.apply(q, k, v, scoring.bias, scoring.mask, sinks, constants)  # type: ignore[no-any-return]


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Fused kernels may scale the scores after hiding some with -inf, which any other scale would turn into NaN."""
    return (q, scale) if scale > 0 else (-q, -scale) if scale else (q * 0, 1.0)


def is_worth_fusing(device: str, keys: int, needs_plain_operators: bool, masks: Iterable[Tensor]) -> bool:
    """A mask that differs by row may hide padding, which is left out only if attention is one operator."""
    is_padded = any(x.ndim == 4 and hint(x.size(0)) > 1 and hint(x.stride(0)) and not x.requires_grad for x in masks)
    return device != "cpu" or not needs_plain_operators or is_padded or hint(keys) > LONG_ON_A_CPU


def scaled_dot_product_attention(
    device: str, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The fused kernels want values as wide as the keys, and latent attention has narrower ones."""
    width = value.size(-1)
    if query.ndim != 4 or not width < key.size(-1) <= MAX_WIDTH:
        return _of_equal_widths(device, query, key, value, *args, **kwargs)
    result = _of_equal_widths(device, query, key, padded(value, key.size(-1)), *args, **kwargs)
    return result if result is NotImplemented else result[..., :width].contiguous()


def padded(x: Tensor, width: int) -> Tensor:
    return x if x.size(-1) == width else torch.constant_pad_nd(x, [0, width - x.size(-1)])


def _of_equal_widths(
    device: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    q, k, v, mask = query, key, value, attn_mask
    if not q.dtype == k.dtype == v.dtype:
        return NotImplemented
    scale = 1 / math.sqrt(q.size(-1)) if scale is None else float(scale)
    fits_kernel = (
        q.ndim == 4
        and k.shape == v.shape == (q.size(0), k.size(1) if enable_gqa else q.size(1), k.size(-2), q.size(3))
        and q.size(1) % k.size(1) == 0
        and q.numel() * k.numel() > 0
    )
    learns = mask is not None and mask.requires_grad
    is_usual = dropout_p == 0 and not learns
    masks = [] if mask is None else [mask]
    if not (fits_kernel and 0 <= dropout_p < 1 and is_worth_fusing(device, k.size(2), not is_usual, masks)):
        return unfused_attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
    if mask is not None:
        mask.expand(*q.shape[:3], k.size(2))  # raises if it does not broadcast
        mask = mask[(None,) * (4 - mask.ndim)]
    if is_usual:
        q, scale = _with_positive_scale(q, scale)
        out = _Attention.apply(q, k, v, mask, bool(is_causal), scale)
    else:
        scoring = Scoring(dropout=float(dropout_p), causal=bool(is_causal), scale=scale)
        out = general_attention(q, k, v, scoring._replace(bias=mask) if learns else scoring._replace(mask=mask))
    # PyTorch's result lies in memory as the query does, and models may count on that to take a view.
    return out.contiguous() if query.is_contiguous() else out


def unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    q, k, v, mask = query, key, value, attn_mask
    scale = 1 / math.sqrt(q.size(-1)) if scale is None else float(scale)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), dim=-3) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    logits = scores(q, k, additive(mask, q.dtype), is_causal, scale).to(wide)
    weights = torch.ops.aten._safe_softmax(logits, -1).to(q.dtype)
    dropped = dropout(weights, dropout_p)
    return (torch.nn.functional.dropout(weights, dropout_p) if dropped is NotImplemented else dropped) @ v
