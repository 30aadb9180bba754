"""Making the output head's gradients in the forward pass, so that its logits are needed only once.

Gradients are linear in the loss's tangent. So the nodes from that tangent to the head's matmuls can run early, with a
tangent of one, and backward need only scale what they leave. A chunk loop can then hold the head, the loss and both
gradients, and the logits never exist whole.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Role, Slot, Use, Value
from autopar.ir.sizes import hint

aten = torch.ops.aten

_FIRST = ({0},)
_EITHER = ({0}, {1})
# The sets of operands that each operator is linear in, while the others are constant.
_LINEAR = {
    aten._to_copy.default: _FIRST,
    aten.neg.default: _FIRST,
    aten.sum.dim_IntList: _FIRST,
    aten.div.Tensor: _FIRST,
    aten.div.Scalar: _FIRST,
    aten.mul.Scalar: _FIRST,
    aten.tanh_backward.default: _FIRST,
    aten.mul.Tensor: _EITHER,
    aten.mm.default: _EITHER,
    aten.bmm.default: _EITHER,
    aten.add.Tensor: ({0, 1},),
    aten.sub.Tensor: ({0, 1},),
    ops.logits_gradient: ({2, 4},),
}


def fuse_loss(origins: Mapping[Node, Origin]) -> Mapping[Node, Origin]:
    tangents = [node for node in origins if node.role is Role.TANGENT]
    losses = [node for node in origins if node.call and node.call.op is ops.logits_gradient]
    if len(tangents) != 1 or tangents[0].results[0].type.ndim or not losses:
        return origins
    tangent, logits = tangents[0].results[0], losses[0].results[0].type
    producer = {value: node for node in origins for value in node.results}
    head = _down_to_matmuls(origins, losses[0])
    early = _with_ancestors(head, origins, producer)
    carried = {tangent}
    for node in (node for node in origins if node in early and any(use.value in carried for use in node.uses)):
        if not is_linear(node, {i for i, use in enumerate(node.uses) if use.value in carried}, producer):
            return origins
        carried.update(node.results)
    left = {use.value for node in origins if node not in early for use in node.uses} & carried - {tangent}
    is_worthwhile = any(map(is_heavy, head)) and all(hint(value.type.nbytes) < hint(logits.nbytes) for value in left)
    # float16 gradients need the caller's loss scale from the start, or they underflow.
    if not is_worthwhile or any(value.type.dtype == torch.float16 for value in carried):
        return origins
    return _moved(origins, early, tangent, left)


def _down_to_matmuls(nodes: Iterable[Node], loss: Node) -> set[Node]:
    found, open_ends = {loss}, set(loss.results)
    for node in nodes:
        if node.call and any(use.value in open_ends for use in node.uses):
            found.add(node)
            is_reduced = is_heavy(node) or node.call.op is aten.sum.dim_IntList
            open_ends.update(() if is_reduced else node.results)
    return found


def _with_ancestors(nodes: set[Node], origins: Mapping[Node, Origin], producer: Mapping[Value, Node]) -> set[Node]:
    found, stack = set(nodes), list(nodes)
    while stack:
        for node in (producer[use.value] for use in stack.pop().uses):
            if node.call and origins[node].backward and node not in found:
                found.add(node)
                stack.append(node)
    return found


def is_linear(node: Node, positions: set[int], producer: Mapping[Value, Node]) -> bool:
    """In the operands at these positions together, while the others are constant."""
    assert node.call is not None
    if node.call.op is aten.constant_pad_nd.default:
        return not node.call.args[2]
    if node.call.op is aten.where.self:
        others = (producer[node.uses[i].value].call for i in {1, 2} - positions)
        return 0 not in positions and all(c and c.op is aten.full.default and c.args[1] == 0 for c in others)
    return positions in _LINEAR.get(node.call.op, ()) and not node.call.kwargs.get("rounding_mode")


def _moved(origins: Mapping[Node, Origin], early: set[Node], tangent: Value, left: set[Value]) -> dict[Node, Origin]:
    forward = {node: origin for node, origin in origins.items() if node.call and not origin.backward}
    end = Origin(max(origin.position for origin in forward.values()))
    one = Value(":grad.one", tangent.type)
    call = Call(aten.full.default, [[], 1], {}, (), (one.type,), (0,))
    moved, late = {Node(one.name, Role.COMPUTE, (), (one,), call): end}, {}
    scaled = {value: Value(f"{value.name}.scaled", value.type) for value in left}
    for node, origin in origins.items():
        if node in early:
            moved[_reading(node, {tangent: one})] = end
            for value in filter(scaled.__contains__, node.results):
                call = Call(aten.mul.Tensor, [Slot(0), Slot(1)], {}, (value.type, tangent.type), (value.type,), (0,))
                uses, result = (Use(value), Use(tangent)), scaled[value]
                late[replace(node, name=result.name, uses=uses, results=(result,), call=call)] = origin
        elif node not in forward:
            late[_reading(node, scaled)] = origin
    return forward | moved | late


def _reading(node: Node, values: Mapping[Value, Value]) -> Node:
    return replace(node, uses=tuple(Use(values.get(use.value, use.value), use.views) for use in node.uses))
