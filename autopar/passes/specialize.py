"""Replacing a graph's symbolic sizes, as by numbers, which are all that the solver can work with."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autopar.ir.graph import Call, Graph, Node, Use, Value
from autopar.ir.sizes import is_symbolic
from autopar.passes.editing import with_phases


def specialize(graph: Graph, size: Callable[[Any], Any], call: Callable[[Call], Call] | None = None) -> Graph:
    """The same nodes in the same order, with `size` applied to each size, and `call`, if given, to each call."""
    call_at, type_at = functools.cache(call or (lambda each: each.at(size))), functools.cache(lambda x: x.at(size))
    values = {value: Value(value.name, type_at(value.type)) for value in graph.producer}

    def node_at(node: Node) -> Node:
        uses = tuple(Use(values[use.value], tuple(map(call_at, use.views))) for use in node.uses)
        results = tuple(values[value] for value in node.results)
        return replace(node, uses=uses, results=results, call=node.call and call_at(node.call))

    return replace(with_phases(graph, [list(map(node_at, nodes)) for nodes in graph.phases]), symbols=None)


def has_symbols(node: Node) -> bool:
    shapes = [use.type.shape for use in node.uses] + [value.type.shape for value in node.results]
    return any(map(is_symbolic, (*node.constants, *(size for shape in shapes for size in shape))))
