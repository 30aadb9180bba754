"""Whether wrong tokens stay finite through a node. A mask cannot make an infinity zero."""

from collections.abc import Mapping

import torch

from autopar import ops
from autopar.analysis.linearity import stays_finite
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Node, Value
from autopar.passes.dead_tokens.proof import Tokens
from autopar.passes.dead_tokens.step import Step
from autopar.passes.editing import arguments_of

aten = torch.ops.aten


def keeps_finite(step: Step, node: Node, operands: Mapping[int, Tokens]) -> bool:
    """By the operator's record, or as the operand at which it has a pole is positive."""
    assert node.call is not None
    if stays_finite(node.call, {i for i, x in operands.items() if x.wrong}):
        return True
    if node.call.name in ("log", "div"):
        return _is_positive(step, node.uses[-1].value)
    return node.call.name == "rsqrt" and _is_square(step, node.uses[0].value, is_raised=True)  # an unrecognized norm


def _is_positive(step: Step, value: Value) -> bool:
    """Whether it is a softmax's denominator, or a sum of a router's greatest probabilities."""
    node = step.producer[value]
    if not is_marker(node, aten.sum.dim_IntList) or node.uses[0].views:
        return is_marker(node, ops.sum_exp)
    top = step.producer[node.uses[0].value]
    if not is_marker(top, aten.topk.default) or node.uses[0].value is not top.results[0] or top.uses[0].views:
        return False
    softmax, last = step.producer[top.uses[0].value], (-1, top.uses[0].type.ndim - 1)
    if not (is_marker(softmax, aten._softmax.default) and arguments_of(top)["largest"]):
        return False
    dims = arguments_of(softmax)["dim"], arguments_of(top)["dim"], *(arguments_of(node)["dim"] or last)
    return all(dim in last for dim in dims)


def _is_square(step: Step, value: Value, is_raised: bool = False) -> bool:
    """Whether it is a mean or sum of squares; if it `is_raised`, with a number added.

    A dead token may be all zeros. That number must then keep the derivative of `rsqrt` within the dtype's range.
    """
    if (call := (node := step.producer[value]).call) is None or not node.uses:
        return False
    is_by_number = len(node.uses) == 1 and call.name in ("add", "div") and (call.args[1] > 0) is True
    if is_raised:
        if not (is_by_number and call.name == "add"):
            return False
        is_enough = call.args[1] * call.kwargs.get("alpha", 1) > torch.finfo(value.type.dtype).max ** (-2 / 3)
        return is_enough is True and _is_square(step, node.uses[0].value)
    if call.name == "sum" or (is_by_number and call.name == "div"):
        return _is_square(step, node.uses[0].value)
    return (call.op is aten.pow.Tensor_Scalar and call.args[1] == 2) or (
        call.name == "mul" and node.uses[1:] == node.uses[:1]
    )
