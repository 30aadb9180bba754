"""Replacing nodes in a graph that has its regions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from autopar.ir.graph import Call, Graph, Node, Role, Slot, TensorType, Use, Value


def edited(graph: Graph, edit: Callable[[Node], Iterable[Node]]) -> Graph:
    """With `edit(node)` in each node's place, in order, and without the nodes that nothing reads any more."""
    phases = [[new for node in nodes for new in edit(node)] for nodes in graph.phases]
    read: set[Value] = set()
    for nodes in reversed(phases):
        kept = []
        for node in reversed(nodes):
            was_read = any(graph.consumers.get(value, True) for value in node.results)
            if node.call is None or not was_read or not read.isdisjoint(node.results):
                read.update(use.value for use in node.uses)
                kept.append(node)
        nodes[:] = reversed(kept)
    regions = (
        replace(x, forward=tuple(phases[i]), backward=tuple(phases[-1 - i])) for i, x in enumerate(graph.regions)
    )
    return replace(graph, regions=tuple(regions))


def calling(node: Node, op: Any, args: Sequence[Any]) -> Node:
    """The node, with its results made by another operator. `args` has a `Use` for each tensor."""
    uses, slots = tuple(x for x in args if isinstance(x, Use)), map(Slot, range(len(args)))
    given, results = [next(slots) if isinstance(x, Use) else x for x in args], tuple(x.type for x in node.results)
    returned = node.call.returned if node.call and node.call.op is op else tuple(range(len(results)))
    return replace(node, uses=uses, call=Call(op, given, {}, tuple(use.type for use in uses), results, returned))


def new_node(name: str, op: Any, args: Sequence[Any], type: TensorType, like: Node) -> Node:
    return calling(Node(name, Role.COMPUTE, (), (Value(name, type),), module=like.module, line=like.line), op, args)
