"""Fused groups for the second and later shapes of a call. Sizes are arguments, so that new ones compile nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar import _torch
from autopar.codegen.compiled import unshared

SMALL = 4
"""Integers up to this size are dims and strides more often than lengths, and stay in the code."""


class Library:
    """Dynamo compiles a group for its first sizes, and once more with those that then change as symbols."""

    def __init__(self) -> None:
        self._functions: dict[str, Callable[..., Sequence[Tensor]]] = {}

    def module(self, group: fx.GraphModule) -> nn.Module:
        graph, numbers = fx.Graph(), []
        graph.output(graph.graph_copy(group.graph, {}))
        first = next(node for node in graph.nodes if node.op != "placeholder")

        def lifted(item: Any) -> Any:
            if type(item) is not int or abs(item) <= SMALL or abs(item) >= 2**24:
                return item
            numbers.append(item)
            with graph.inserting_before(first):
                return graph.placeholder(f"n{len(numbers)}")

        for node in [node for node in graph.nodes if node.op == "call_function" and not _is_indexing(node)]:
            node.args = fx.node.map_aggregate(node.args, lifted)  # type: ignore[assignment]
        general = fx.GraphModule({}, graph)
        if general.code not in self._functions:
            self._functions[general.code] = torch.compile(general.forward, fullgraph=True)
        return _Flexible(self._functions[general.code], numbers)


def _is_indexing(node: fx.Node) -> bool:
    return not isinstance(node.target, _torch.OpOverload) or node.target is torch.ops.aten.permute.default


class _Flexible(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]], numbers: Sequence[int]) -> None:
        super().__init__()
        self._function, self._numbers = function, numbers

    def forward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        with _torch.recompilations(2**20), _torch.without_dispatch_modes():
            outputs = self._function(*(x.detach() for x in inputs), *self._numbers)
        outputs = unshared(outputs, inputs)
        inputs.clear()
        return outputs
