"""Operators that work along some dims, and leave the others independent."""

from collections.abc import Sequence
from typing import Any

import torch

from autopar.analysis.rules import scratch
from autopar.analysis.rules.rule import Fusion, Rule
from autopar.analysis.rules.signature import dims_except, signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, TensorType

aten = torch.ops.aten


def _reduced(x: TensorType, dims: int | Sequence[int] | None) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(x.ndim)


@register_rule(aten.sum.dim_IntList, fusion=Fusion.REDUCTION, scratch=scratch.promotions)
@register_rule(aten.amax.default, aten.amin.default, fusion=Fusion.REDUCTION)
def combinable(call: Call, x: TensorType, dims: Sequence[int] | None, keepdim: bool, **_: Any) -> Rule:
    result = dims_except(x.ndim, *_reduced(x, dims), fill="_" if keepdim else "")
    op = call.name.removeprefix("a")
    linear = [[0]] if op == "sum" else []
    return signature(call, f"{dims_except(x.ndim)} -> {result}", reduce=op, linear=linear)


@register_rule(aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default, recomputable=False)
@register_rule(aten.prod.dim_int, aten.any.dim, aten.all.dim, aten.median.dim)
def whole_dims(call: Call, x: TensorType, dims: int | None, keepdim: bool, **_: Any) -> Rule:
    result = dims_except(x.ndim, *_reduced(x, dims), fill="_" if keepdim else "")
    return signature(call, f"{dims_except(x.ndim, *_reduced(x, dims))} -> {result}, {result}")


@register_rule(
    aten._softmax.default, aten._log_softmax.default, fusion=Fusion.BY_ROW, scratch=scratch.contiguous_copies
)
@register_rule(aten._safe_softmax.default, fusion=Fusion.BY_ROW, scratch=scratch.safe_softmax)
def softmax(call: Call, x: TensorType, dim: int, *_: Any) -> Rule:
    term = dims_except(x.ndim, dim)
    return signature(call, f"{term} -> {term}")


@register_rule(
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    fusion=Fusion.BY_ROW,
    scratch=scratch.contiguous_copies,
)
def softmax_backward(call: Call, grad: TensorType, _out: TensorType, dim: int, *_: Any) -> Rule:
    term = dims_except(grad.ndim, dim)
    return signature(call, f"{term}, {term} -> {term}")


@register_rule(aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)
@register_rule(aten.cummax.default, aten.cummin.default)
@register_rule(aten.sort.default, recomputable=False)
@register_rule(aten.flip.default, fusion=Fusion.POINTWISE)
def along(call: Call, x: TensorType, dims: int | Sequence[int], *_: Any, **__: Any) -> str:
    term = dims_except(x.ndim, *_reduced(x, dims))
    return f"{term} -> {term}, {term}"


@register_rule(aten.sort.stable, recomputable=False)
def stable_sort(call: Call, x: TensorType, *, dim: int, **_: Any) -> str:
    return along(call, x, dim)


@register_rule(aten.topk.default, recomputable=False)
def topk(call: Call, x: TensorType, _k: int, dim: int, *_: Any) -> str:
    return along(call, x, dim)


@register_rule(aten.roll.default)
def roll(call: Call, x: TensorType, _shifts: Sequence[int], dims: Sequence[int]) -> str:
    return along(call, x, dims)


@register_rule(aten.histc.default)
def histogram(_call: Call, _x: TensorType, _bins: int, low: float, high: float) -> str | None:
    return "... -> _" if low != high else None  # equal bounds stand for the data's own
