"""Making the output head's gradients in the forward pass, so that its logits are needed only once.

    forward:   loss = cross_entropy(mm(h, w))    ->    loss = ...;  dh, dw = gradients(loss, 1)
    backward:  dh, dw = gradients(loss, tangent)       dh * tangent, dw * tangent

Gradients are linear in the loss's tangent. So the nodes from that tangent to the head's matmuls can run early, with a
tangent of one, and backward need only scale what they leave. A chunk loop can then hold the head, the loss and both
gradients, and the logits never exist whole.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from autopar import ops
from autopar.analysis.cost import is_heavy
from autopar.analysis.linearity import is_linear
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Role, Slot, Use, Value
from autopar.ir.sizes import hint
from autopar.passes.editing import reading

aten = torch.ops.aten


def fuse_loss(origins: Mapping[Node, Origin]) -> Mapping[Node, Origin]:
    """The nodes with the head's backward in forward, or as they were if that is not exact or saves nothing."""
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
    """The gradient of the logits, and what follows from it up to the first matmul or sum on each path."""
    found, open_ends = {loss}, set(loss.results)
    for node in nodes:
        if node.call and any(use.value in open_ends for use in node.uses):
            found.add(node)
            if not is_heavy(node) and node.call.op is not aten.sum.dim_IntList:
                open_ends.update(node.results)
    return found


def _with_ancestors(nodes: set[Node], origins: Mapping[Node, Origin], producer: Mapping[Value, Node]) -> set[Node]:
    """These nodes, and those of the backward pass that they need."""
    found, stack = set(nodes), list(nodes)
    while stack:
        for node in (producer[use.value] for use in stack.pop().uses):
            if node.call and origins[node].backward and node not in found:
                found.add(node)
                stack.append(node)
    return found


def _moved(origins: Mapping[Node, Origin], early: set[Node], tangent: Value, left: set[Value]) -> dict[Node, Origin]:
    """With the `early` nodes at the end of forward. Backward scales the values that they have `left`."""
    forward = {node: origin for node, origin in origins.items() if node.call and not origin.backward}
    end = Origin(max(origin.position for origin in forward.values()))
    one = Value(":grad.one", tangent.type)
    call = Call(aten.full.default, [[], 1], {}, (), (one.type,), (0,))
    moved, late = {Node(one.name, Role.COMPUTE, (), (one,), call): end}, {}
    scaled = {value: Value(f"{value.name}.scaled", value.type) for value in left}
    for node, origin in origins.items():
        if node in early:
            moved[reading(node, {tangent: one})] = end
            for value in filter(scaled.__contains__, node.results):
                call = Call(aten.mul.Tensor, [Slot(0), Slot(1)], {}, (value.type, tangent.type), (value.type,), (0,))
                uses, result = (Use(value), Use(tangent)), scaled[value]
                late[replace(node, name=result.name, uses=uses, results=(result,), call=call)] = origin
        elif node not in forward:
            late[reading(node, scaled)] = origin
    return forward | moved | late
