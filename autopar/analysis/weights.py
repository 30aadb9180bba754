"""Which values are weights, and which are gradients that the step returns."""

import math

import torch

from autopar import ops
from autopar.analysis.rules import experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Graph, Node, Role, Use, Value, once_per_graph
from autopar.ir.layout import Layout, P, R
from autopar.ops.float8 import float8_outer
from autopar.ops.microbatches import lasting, total
from autopar.ops.packing import pack, unpack

aten = torch.ops.aten


def is_cast(node: Node) -> bool:
    return node.call is not None and node.call.op in (aten._to_copy.default, pack)


def as_linear(node: Node) -> tuple[Use | None, Use, Use] | None:
    """A node's bias, rows and matrix, if it is a matmul by a value or its transpose, with a bias of one row."""
    if not (node.call and is_marker(node, aten.mm.default, aten.addmm.default)) or set(node.call.kwargs.values()) - {1}:
        return None
    bias, (rows, matrix) = node.uses[0] if len(node.uses) == 3 else None, node.uses[-2:]
    views = [(view.op, *view.args[1:]) for view in matrix.views]
    is_plain = views in ([], [(aten.permute.default, [1, 0])])
    return (bias, rows, matrix) if is_plain and (bias is None or bias.type.shape == node.type.shape[1:]) else None


@once_per_graph
def weights(graph: Graph) -> dict[Value, Node]:
    """Parameters, their casts and the copies that last for all microbatches, each with its parameter."""
    found = {node.results[0]: node for node in graph.parameters.values()}
    for node in (node for node in graph.nodes if is_cast(node) or is_marker(node, lasting)):
        if node.uses[0].value in found:
            found[node.results[0]] = found[node.uses[0].value]
    return found


@once_per_graph
def expert_count(graph: Graph) -> int:
    """The largest number that divides the experts of every layer. 0 if there is no such layer."""
    return math.gcd(*(node.call.named["up"].shape[0] for node in graph.nodes if node.call and experts.is_experts(node)))


def expert_weights(graph: Graph) -> set[Node]:
    """The parameters that routed experts read: as they are, cast, or with an adapter's weights added."""
    layers = ((node, node.call) for node in graph.nodes if node.call and experts.is_experts(node))
    named = (pair for node, call in layers for pair in zip(experts.tensor_names(call), node.uses, strict=False))
    stack, found = [use.value for name, use in named if name in experts.WEIGHTS], set()
    while stack:
        maker = graph.producer[value := stack.pop()]
        found.add(maker)
        stack += [
            use.value for use in maker.uses if use.value.type.shape == value.type.shape or is_marker(maker, unpack)
        ]
    return {node for node in found if node.role is Role.PARAMETER}


@once_per_graph
def exchanged(graph: Graph) -> frozenset[Value]:
    """The values whose collectives can overlap with compute: weights and gradients."""
    return frozenset((*weights(graph), *(value for value in graph.consumers if is_gradient(graph, value))))


def is_gradient(graph: Graph, value: Value) -> bool:
    """Whether a value is read only to be returned as a gradient, or added to one."""
    return {ends_a_gradient(graph, reader) for reader in graph.consumers[value]} == {True}


def is_weights_gradient(graph: Graph, node: Node) -> bool:
    """Whether it is a matmul whose result is returned as a gradient, cast or as it is."""
    if not is_marker(node, aten.mm.default, ops.live_outer, float8_outer):
        return False
    readers = graph.consumers[value := node.results[0]]
    return is_gradient(graph, readers[0].results[0] if len(readers) == 1 and is_cast(readers[0]) else value)


def ends_a_gradient(graph: Graph, node: Node) -> bool:
    """Whether a node returns a gradient, or adds a microbatch's to the others'."""
    return node.role is Role.GRADIENT or (is_marker(node, total) and not graph.is_forward(node))


def unreduced(made: Layout, wanted: Layout) -> Layout:
    """`wanted`, but still partial on each axis where that saves an all-reduce."""
    return tuple(P if (old, new) == (P, R) else new for old, new in zip(made, wanted, strict=True))
