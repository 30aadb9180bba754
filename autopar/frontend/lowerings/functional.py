"""Device-neutral forms of the `torch.nn.functional` calls that PyTorch lowers in ways that cannot be split.

Each returns NotImplemented for arguments it leaves to PyTorch.
"""

from typing import Any

import torch
from torch import Tensor

from autopar import _torch, ops
from autopar.ir.sizes import hint

aten = torch.ops.aten


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and 0 < p < 1) or _torch.is_transformed():  # `vmap` decides which rows draw alike
        return NotImplemented
    result = input * (ops.uniform(None, list(input.shape)) >= p) * (1 / (1 - p))
    return input.copy_(result) if inplace else result


class _RowLosses(torch.autograd.Function):
    """Cross entropy of each row of logits, from sums and maxima over the classes, so that classes can be split.

    `label` weighs the target's term and `spread`, if there is label smoothing, that of every class.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, label: Tensor, spread: Tensor | None) -> Any:
        top = ops.top_logit(logits)
        total = ops.sum_exp(logits, top)
        losses = label * (top - logits.gather(-1, target) + total.log())
        if spread is not None:
            losses = losses + (spread * (top - logits)).sum(-1, keepdim=True) + spread.sum() * total.log()
        ctx.save_for_backward(logits, target, label, spread, top, total)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, target, label, spread, top, total = ctx.saved_tensors
        mass = label if spread is None else label + spread.sum()
        result = ops.logits_gradient(logits, top, grad * mass / total, target, grad * label)
        return result if spread is None else result - grad * spread, None, None, None


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    usual = (
        size_average is None
        and reduce is None
        and reduction in ("mean", "sum", "none")
        and 0 <= label_smoothing <= 1
        and input.ndim >= 2
        and target.dtype == torch.int64
        and target.shape == (input.size(0), *input.shape[2:])
        and (weight is None or (weight.shape == (input.size(1),) and not weight.requires_grad))
    )
    if not usual or _torch.has_saved_tensors_hooks():  # they may round what is saved, and torch saves other tensors
        return NotImplemented
    logits = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    counted = (target != ignore_index)[..., None]
    target = torch.where(counted, target[..., None], 0)
    share = counted.to(logits.dtype) if weight is None else weight[target] * counted
    spread = None
    if label_smoothing:
        spread = (logits.new_ones(logits.size(-1)) if weight is None else weight) * (label_smoothing / logits.size(-1))
    label = share * (1 - label_smoothing) if label_smoothing else share
    losses = torch.where(counted, _RowLosses.apply(logits, target, label, spread), 0).squeeze(-1)
    if reduction != "none":
        losses = losses.sum() / share.sum() if reduction == "mean" else losses.sum()
    return losses.to(input.dtype)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(x, weights, ends)
        return ops.grouped_mm(x, weights, ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weights, ends = ctx.saved_tensors
        is_transposed = weights.stride(1) == 1  # the gradient should lie as the parameter does
        outer = ops.grouped_outer(grad, x, ends).mT if is_transposed else ops.grouped_outer(x, grad, ends)
        return ops.grouped_mm(grad, weights.mT, ends), outer, None


def grouped_mm(
    x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Any:
    is_usual = (
        (x.ndim, weights.ndim, x.dtype) == (2, 3, weights.dtype) and bias is None and out_dtype in (None, x.dtype)
    )
    return _GroupedMatmul.apply(x, weights, offs) if is_usual and offs is not None else NotImplemented


class _Ctc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        losses, gradient = ops.ctc(*args)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0] * grad[:, None], *[None] * 6


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    if log_probs.ndim != 3 or reduction not in ("mean", "sum", "none"):
        return NotImplemented
    lengths, sizes = (torch.as_tensor(x, dtype=torch.int64, device="cpu") for x in (input_lengths, target_lengths))
    steps = sizes if targets.ndim == 1 else torch.full_like(sizes, targets.size(1))
    fits = sizes.sum() == targets.size(0) if targets.ndim == 1 else (sizes <= steps).all()
    aten._assert_async(fits, "ctc_loss: target_lengths do not fit the targets")
    losses = _Ctc.apply(log_probs, targets.flatten(), steps.cumsum(0) - steps, lengths, sizes, blank, zero_infinity)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else (losses / sizes.clamp(1)).mean()


def multi_margin_loss(x: Tensor, target: Tensor, *rest: Any) -> Any:
    """`aten.multi_margin_loss`. Without a batch, the kernel gives a scalar and the fake a row."""
    if x.ndim > 1 or target.ndim:
        return NotImplemented
    return aten.multi_margin_loss(x.reshape(1, -1), target[None], *rest).reshape(())


def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Any:
    """`aten.multilabel_margin_loss_forward`, whose fake differs likewise."""
    if x.ndim > 1:
        return NotImplemented
    loss, is_target = aten.multilabel_margin_loss_forward(x.reshape(1, -1), target.reshape(1, -1), reduction)
    return loss.reshape(()), is_target.reshape(target.shape)


def layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    """`aten.native_layer_norm`, whose statistics are 16-bit on a CPU and float32 on a GPU."""
    if x.dtype.itemsize > 2:
        return NotImplemented
    result, *statistics = aten.native_layer_norm(x.float(), shape, *map(_as_float32, (weight, bias)), eps)
    return result.to(x.dtype), *statistics


def layer_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> Any:
    if x.dtype.itemsize > 2:
        return NotImplemented
    found = aten.native_layer_norm_backward(*map(_as_float32, (grad, x, *rest)))
    return tuple(
        None if g is None or like is None else g.to(like.dtype) for g, like in zip(found, (x, *rest[3:5]), strict=True)
    )


def _as_float32(item: Any) -> Any:
    return item.float() if isinstance(item, Tensor) else item


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`aten.native_batch_norm`, whose schema hides that it updates the running statistics."""
    dims, channels = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    count = x.numel() // x.size(1)
    if training:
        mean = wide.sum(dims) / count
        centered = wide - mean.view(channels)
        var = (centered * centered).sum(dims) / count
        if running_mean is not None and running_var is not None:
            running_mean.copy_(running_mean.to(mean.dtype).lerp(mean, momentum))
            running_var.copy_(running_var.to(var.dtype).lerp(var * (count / (count - 1)), momentum))
    else:
        assert running_mean is not None and running_var is not None
        mean, var = running_mean.to(wide.dtype, copy=True), running_var.to(wide.dtype)
        centered = wide - mean.view(channels)
    rstd = (var + eps).rsqrt()
    out = centered * (rstd if weight is None else rstd * weight).view(channels)
    if bias is not None:
        out = out + bias.view(channels)
    return out.to(x.dtype).contiguous(memory_format=_memory_format(x)), mean, rstd


def batch_norm_update_stats(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Its schema hides the same."""
    wide, count = x.to(torch.promote_types(x.dtype, torch.float32)), x.numel() // x.size(1)
    var, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
    for running, new in ((running_mean, mean), (running_var, var * count / (count - 1))):
        if running is not None:
            running.copy_(running.to(new.dtype).lerp(new, momentum))
    return mean, var


def _memory_format(x: Tensor) -> torch.memory_format:
    """The one that PyTorch keeps. It decides whether a later `flatten` is a view."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if last and hint(x.stride(1)) == 1 and x.is_contiguous(memory_format=last) and not x.is_contiguous():
        return last
    return torch.contiguous_format


DECOMPOSITIONS = {
    aten.native_batch_norm.default: batch_norm,
    # What it has become by then, if sizes are symbolic.
    aten._native_batch_norm_legit.default: batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda x, w, b, *rest: batch_norm(x, w, b, None, None, *rest),
    aten._native_batch_norm_legit_no_training.default: lambda x, w, b, mean, var, *rest: batch_norm(
        x, w, b, mean, var, False, *rest
    ),
    aten.batch_norm_update_stats.default: batch_norm_update_stats,
    aten.multi_margin_loss.default: multi_margin_loss,
    aten.multilabel_margin_loss_forward.default: multilabel_margin_loss,
    aten.native_layer_norm.default: layer_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
}
