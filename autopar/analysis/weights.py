"""Which values are weights, and which are gradients that the step returns."""

import torch

from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ir.layout import Layout, P, R


def is_cast(node: Node) -> bool:
    return node.call is not None and node.call.op == torch.ops.aten._to_copy.default


def weights(graph: Graph) -> dict[Value, Node]:
    """Parameters and their casts, each with its parameter."""
    found = {node.results[0]: node for node in graph.parameters.values()}
    for node in filter(is_cast, graph.nodes):
        if node.uses[0].value in found:
            found[node.results[0]] = found[node.uses[0].value]
    return found


def exchanged(graph: Graph) -> frozenset[Value]:
    """The values whose collectives can overlap with compute: weights and gradients."""
    return frozenset((*weights(graph), *(value for value in graph.consumers if is_gradient(graph, value))))


def is_gradient(graph: Graph, value: Value) -> bool:
    return {reader.role for reader in graph.consumers[value]} == {Role.GRADIENT}


def unreduced(made: Layout, wanted: Layout) -> Layout:
    """`wanted`, but still partial on each axis where that saves an all-reduce."""
    return tuple(P if (old, new) == (P, R) else new for old, new in zip(made, wanted, strict=True))
