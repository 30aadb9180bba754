"""Running a few of a graph's nodes on the host, before its program does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch, ops
from autopar.ir.graph import Call, Graph, Node, Role, Use, Value, map_leaves
from autopar.ir.layout import Placement
from autopar.ir.sizes import hint
from autopar.passes.row_order import rows_kept_apart
from autopar.passes.specialize import specialize

Size = Callable[[Any], Any]
"""Gives a size's value in one call."""


class HostCode:
    """The nodes that make some values from the inputs.

    There are none if floats take part, which the host may round in another way, or sizes that the program finds.
    """

    def __init__(self, graph: Graph, wanted: Iterable[Value]) -> None:
        found, stack = set[Node](), list(wanted)
        while stack:
            if (node := graph.producer[stack.pop()]) not in found:
                found.add(node)
                stack += (use.value for use in node.uses)
        dtypes = {value.type.dtype for node in found for value in node.results}
        has_floats = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
        is_exact = not (has_floats or (graph.symbols and graph.symbols.late))
        self.nodes = [node for node in graph.nodes if node in found] if is_exact else []
        self.ports = [node.port for node in self.nodes if node.role is Role.INPUT]
        self._graph = graph
        self._placements: dict[tuple[frozenset[int], int], dict[str, Placement]] = {}

    def rows_in(self, value: Value, batched: frozenset[int], ranks: int) -> Placement | None:
        """Where the ranks' rows of the `batched` inputs lie in a value. None unless each rank can make its own."""
        if (batched, ranks) not in self._placements:
            graph, names = specialize(self._graph, hint), {node.name for node in self.nodes}
            found = rows_kept_apart(graph, (node for node in graph.nodes if node.name in names), batched, ranks)
            self._placements[batched, ranks] = {x.name: at for x, at in (found or {}).items()}
        return self._placements[batched, ranks].get(value.name)

    def run(self, inputs: Mapping[int, Tensor], size: Size) -> dict[Value, Tensor] | None:
        """None for inputs that the nodes cannot take. The program stops at a guard then, or raises the error itself."""
        if not (self.ports and inputs.keys() >= set(self.ports)):
            return None
        values: dict[Value, Tensor] = {}
        with _torch.clean_slate():
            for node in self.nodes:
                if node.call is None:
                    values[node.results[0]] = inputs[node.port]
                elif node.call.op is ops.mirrored:
                    copy = read(values, node.uses[0], size).clone(memory_format=torch.contiguous_format)
                    values[node.results[0]] = copy
                else:
                    try:
                        results = _run(node.call, [read(values, use, size) for use in node.uses], size)
                    except (IndexError, RuntimeError):
                        return None
                    values.update(zip(node.results, results, strict=True))
        return values


def read(values: Mapping[Value, Tensor], use: Use, size: Size) -> Tensor:
    x = values[use.value]
    for view in use.views:
        (x,) = _run(view, [x], size)
    return x


def _run(call: Call, operands: Sequence[Tensor], size: Size) -> list[Tensor]:
    args, kwargs = map_leaves(call.bind(operands), size)
    found = call.op(*args, **kwargs)
    results = [(found if isinstance(found, list | tuple) else [found])[position] for position in call.returned]
    return [x.to(type.dtype) for x, type in zip(results, call.results, strict=True)]
