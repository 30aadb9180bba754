"""Operators that work element by element, with broadcasting."""

from typing import Any

import torch

from autopar import _torch
from autopar.analysis.rules import scratch
from autopar.analysis.rules.rule import Fusion, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import describe, register_rule
from autopar.ir.graph import Call

aten = torch.ops.aten

_UNTAGGED = (
    aten._to_copy.default,
    aten.elu_backward.default,
    aten.floor_divide.default,
    aten.hardsigmoid_backward.default,
    aten.hardswish.default,
    aten.hardswish_backward.default,
    aten.hardtanh_backward.default,
    aten.leaky_relu_backward.default,
    aten.masked_fill.Tensor,
    aten.mish_backward.default,
    aten.softplus_backward.default,
    aten.complex.default,
    aten.polar.default,
)


@register_rule(torch.Tag.pointwise, fusion=Fusion.POINTWISE, scratch=scratch.promotions)
@register_rule(*_UNTAGGED, fusion=Fusion.POINTWISE)
def pointwise(call: Call, *args: Any, **kwargs: Any) -> Rule:
    tensors = sum("Tensor" in str(parameter.type) for parameter in _torch.schema(call.op).arguments)
    text = f"{', '.join(['...'] * tensors)} -> {', '.join(['...'] * len(call.results))}"
    return signature(call, text, linear=_passes_partial_sums(call))


# These promote nothing.
describe(aten.where.self, aten.masked_fill.Scalar, fusion=Fusion.POINTWISE, scratch=None)
describe(aten.clone.default, rule=None, fusion=Fusion.POINTWISE, scratch=None)  # only emitted code has it


def _passes_partial_sums(call: Call) -> list[list[int]]:
    """The sets of operands whose reduction is worth putting off until after the call."""
    count = len(call.operands)
    if call.op in (aten.add.Tensor, aten.sub.Tensor) and count == 2:
        return [[0, 1]]
    if call.op is aten.where.self:
        return [[1, 2]]
    if call.op in (aten.mul.Tensor, aten.mul.Scalar):
        # Scaling by a number is the one product worth putting a reduction off for.
        return [[i] for i in range(count) if all(other.ndim == 0 for j, other in enumerate(call.operands) if j != i)]
    if call.op == aten._to_copy.default:
        # Large terms that cancel would not survive a narrowing cast.
        return [[0]] if call.results[0].dtype.itemsize >= call.operands[0].dtype.itemsize else []
    return [[0]] if call.op == aten.neg.default else []
