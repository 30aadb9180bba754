"""Replacing a graph's symbolic sizes by numbers, which are all that the solver can work with."""

import functools
from dataclasses import replace

from autopar.ir.graph import Graph, Node, Use, Value
from autopar.ir.sizes import Lengths


def specialize(graph: Graph, lengths: Lengths) -> Graph:
    """The same nodes in the same order, at these lengths."""
    call_at, values = functools.cache(lambda call: call.at(lengths)), {}
    for value in graph.producer:
        values[value] = Value(value.name, value.type.at(lengths))

    def node_at(node: Node) -> Node:
        uses = tuple(Use(values[use.value], tuple(map(call_at, use.views))) for use in node.uses)
        results = tuple(values[value] for value in node.results)
        return replace(node, uses=uses, results=results, call=node.call and call_at(node.call))

    return Graph(
        tuple(
            replace(region, forward=tuple(map(node_at, region.forward)), backward=tuple(map(node_at, region.backward)))
            for region in graph.regions
        )
    )
