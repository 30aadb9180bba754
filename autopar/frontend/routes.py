"""The ways that gradients take through a call which has plain functions.

Such a function may pass none to an operand, and only its run tells. What lies behind that operand alone then gets
None, not zeros, so that an optimizer leaves it as it is.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autopar.frontend.gradients import functions_behind

Edge = tuple[int, int]
"""A node, and one of its results."""
Cuts = Mapping[tuple[int, int], Container[int]]
"""By a plain function's handle and one of its results, the operands that get no gradient from that."""


@dataclass(frozen=True)
class Routes:
    """The autograd graph, as numbers. Its first nodes are the inputs, by place."""

    inputs: int
    outputs: Sequence[Edge | None]
    operands: Mapping[int, Sequence[Edge | None]]
    handles: Mapping[int, int]
    """Of the nodes that are plain functions."""

    def reached(self, ports: Iterable[int], cuts: Cuts) -> set[int]:
        """The places of the inputs that get a gradient from these outputs."""
        stack, seen = [self.outputs[port] for port in ports], set[Edge]()
        while stack:
            if (edge := stack.pop()) is not None and edge not in seen:
                seen.add(edge)
                cut = cuts.get((self.handles.get(edge[0], -1), edge[1]), ())
                stack += [each for place, each in enumerate(self.operands.get(edge[0], ())) if place not in cut]
        return {node for node, _ in seen if node < self.inputs}


def find_routes(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Routes | None:
    """None if no gradient passes a plain function."""
    numbers = {function: number for number, function in enumerate(functions_behind(outputs), len(inputs))}
    handles = {number: x.plain_handle for x, number in numbers.items() if hasattr(x, "plain_handle")}
    if not handles:
        return None
    places = {id(x): place for place, x in enumerate(inputs)}

    def edge(function: Any, result: int, leaf: Tensor | None = None) -> Edge | None:
        node = places.get(id(getattr(function, "variable", leaf)), numbers.get(function))
        return None if node is None else (node, result)

    operands = {number: [edge(*each) for each in x.next_functions] for x, number in numbers.items()}
    ends = [edge(x.grad_fn, x.output_nr, x if x.is_leaf else None) for x in outputs]
    return Routes(len(inputs), ends, operands, handles)
