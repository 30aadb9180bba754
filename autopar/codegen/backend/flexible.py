"""Fused groups for the second and later shapes of a call. Sizes are arguments, so that new ones compile nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar import _torch
from autopar.codegen.backend.compiled import unshared
from autopar.codegen.unhooked import Unhooked
from autopar.ir.sizes import Lengths, is_symbolic, settled

SMALL = 4
"""Integers up to this size are dims and strides more often than lengths, and stay in the code."""


class Library:
    """Fused groups that are compiled for any sizes.

    Dynamo compiles a group once for symbolic sizes. Other sizes become symbols when they first change.
    """

    def __init__(self) -> None:
        self._functions: dict[tuple[str, bool], _torch.AnySizes] = {}

    def module(self, group: fx.GraphModule, has_symbols: bool) -> nn.Module:
        """A module that runs the group.

        Symbolic sizes become arguments. In a program without symbols, every large integer does.
        """
        graph, numbers = fx.Graph(), []
        graph.output(graph.graph_copy(group.graph, {}))
        first = next(node for node in graph.nodes if node.op != "placeholder")
        shapes = [getattr(node.meta.get("val"), "shape", ()) for node in graph.find_nodes(op="placeholder")]
        varying = [[dim for dim, size in enumerate(shape) if is_symbolic(settled(size))] for shape in shapes]

        def lifted(item: Any) -> Any:
            item = settled(item)
            if not is_symbolic(item) and (has_symbols or type(item) is not int or not SMALL < abs(item) < 2**24):
                return item
            numbers.append(item)
            with graph.inserting_before(first):
                return graph.placeholder(f"n{len(numbers)}")

        for node in [node for node in graph.nodes if node.op == "call_function" and not _is_indexing(node)]:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), lifted)  # type: ignore[assignment, misc]
        general = fx.GraphModule({}, graph)
        is_exact = group.meta.get("is_exact", False)
        if (key := (general.code, is_exact)) not in self._functions:
            self._functions[key] = _torch.AnySizes(general.forward, is_exact)
        return _Flexible(self._functions[key], numbers, varying)


def _is_indexing(node: fx.Node) -> bool:
    return not isinstance(node.target, _torch.OpOverload) or node.target is torch.ops.aten.permute.default


class _Flexible(Unhooked):
    def __init__(self, function: _torch.AnySizes, numbers: Sequence[int], varying: Sequence[list[int]]) -> None:
        """`varying` has the symbolic dims of each input."""
        super().__init__()
        self._function, self._numbers, self._varying = function, numbers, varying

    def forward(self, inputs: list[Any]) -> Sequence[Tensor]:
        has_lengths = bool(inputs) and isinstance(inputs[-1], Lengths)
        numbers = list(map(inputs.pop(), self._numbers)) if has_lengths else self._numbers
        outputs = unshared(self._function(inputs, self._varying, numbers, has_lengths), inputs)
        inputs.clear()
        return outputs
