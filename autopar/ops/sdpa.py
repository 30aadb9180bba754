"""Attention through the device's fused kernel, under a dense mask, the causal flag, or neither."""

import math

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.nn.functional import pad

aten = torch.ops.aten

Gradients = tuple[Tensor, Tensor, Tensor]


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp of each query's scores."""
    q, k, v = map(_dense_rows, (q, k, v))
    bias = additive(mask, q.dtype)
    match _kernel(q, k, v, mask, causal):
        case "cpu":
            out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
                q, k, v, 0.0, causal, attn_mask=bias, scale=scale
            )
        case "flash":
            out, lse = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
        case "efficient":
            out, lse = aten._scaled_dot_product_efficient_attention(
                q, _per_head(k, q), _per_head(v, q), _aligned(bias, q, k), True, 0.0, causal, scale=scale
            )[:2]
            lse = lse[..., : q.size(2)]
        case _:
            out, lse = plain_forward(q, k, v, bias, causal, scale)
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
    grad, out, lse = token_major(grad), token_major(out), lse.contiguous()
    bias = additive(mask, q.dtype)
    unused_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    match _kernel(q, k, v, mask, causal):
        case "cpu":
            lse = lse.transpose(1, 2).contiguous().transpose(1, 2)
            dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
            )
        case "flash":
            state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only for dropout
            dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
                grad, q, k, v, out, lse, None, None, q.size(2), k.size(2), 0.0, causal, state, state[0], scale=scale
            )
        case "efficient":
            lse = pad(lse, (0, -q.size(2) % 32), value=math.inf)
            dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
                *(grad, q, _per_head(k, q), _per_head(v, q), _aligned(bias, q, k), out, lse),
                *(unused_seed, unused_seed, 0.0, [True, True, True, False], causal),
                scale=scale,
            )
        case _:
            dq, dk, dv = plain_backward(grad, q, k, v, out, lse, bias, causal, scale)
    return token_major(dq), token_major(_per_kv_head(dk, k)), token_major(_per_kv_head(dv, v))


def _kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> str:
    if q.device.type == "cpu":
        return "cpu"
    if mask is None and q.size(3) % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, causal, True)):
        return "flash"
    like_k = k[:, :1].expand(-1, q.size(1), -1, -1)
    return (
        "efficient" if can_use_efficient_attention(SDPAParams(q, like_k, like_k, None, 0.0, causal, False)) else "plain"
    )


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
    """For the dtypes and head sizes that no fused kernel takes."""
    wide = torch.promote_types(q.dtype, torch.float32)
    logits = scores(q.to(wide), _per_head(k, q).to(wide), bias, causal, scale)
    lse = logits.logsumexp(-1)
    lse = lse.masked_fill(lse == -math.inf, 0)  # a query that sees no key gives zeros
    return ((logits - lse[..., None]).exp() @ _per_head(v, q).to(wide)).to(q.dtype), lse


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
    """Gradients of k and v are for each query head."""
    dtype = q.dtype
    grad, q, k, v, out = (x.to(lse.dtype) for x in (grad, q, _per_head(k, q), _per_head(v, q), out))
    weights = (scores(q, k, bias, causal, scale) - lse[..., None]).exp()
    dscores = scale * weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))
    return (dscores @ k).to(dtype), (dscores.mT @ q).to(dtype), (weights.mT @ grad).to(dtype)


def _aligned(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The memory-efficient kernel wants a bias of the scores' shape whose rows start at multiples of 16."""
    if bias is None:
        return None
    keys = k.size(2)
    rows = pad(bias.to(q.dtype).expand(-1, -1, -1, keys), (0, -keys % 16)).contiguous()
    return rows[..., :keys].expand(*q.shape[:3], keys)


def _per_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv if kv.size(1) == q.size(1) else kv.repeat_interleave(q.size(1) // kv.size(1), dim=1)


def _per_kv_head(grad: Tensor, kv: Tensor) -> Tensor:
    return grad if grad.size(1) == kv.size(1) else grad.unflatten(1, (kv.size(1), -1)).sum(2)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def token_major(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)
