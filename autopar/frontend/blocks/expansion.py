"""Putting a template's nodes where a later call of its block has left markers.

y = repeated_forward(1, [x, w])                    y = relu(mm(x, w))
dx, dw = repeated_backward(1, dy)          ->      d = threshold_backward(dy, y, 0)
                                                   dx, dw = mm(d, w.T), mm(x.T, d)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx

from autopar import _torch
from autopar.frontend.blocks.transcript import Unrepeatable
from autopar.frontend.origin import ModuleCall, Origin, origin
from autopar.ops import host


def repeated_forward(index: int, inputs: Sequence[fx.Node]) -> NoReturn:
    """The marker for the forward nodes of the repeat with this index."""
    raise NotImplementedError


def repeated_backward(index: int, gradient: fx.Node) -> NoReturn:
    """The marker for its backward nodes. It has a result for each input that gets a gradient."""
    raise NotImplementedError


def boundary(inputs: Sequence[fx.Node], output: fx.Node, gradient: fx.Node, gradients: Sequence[fx.Node]) -> NoReturn:
    """The marker that holds on to a template's ends while the graph is functionalized."""
    raise NotImplementedError


_UNREPEATABLE = (*host.FUNCTIONS, *host.BARRIERS, torch.ops.aten._linalg_check_errors.default, repeated_backward)


@dataclass(frozen=True)
class Extent:
    """Where one call of a block lies in the model."""

    start: int
    """The position of its first node."""
    stacks: Sequence[tuple[ModuleCall, ...]]
    """The modules that were running after each was entered, from the block itself on."""


class _Row(NamedTuple):
    """One of a template's nodes."""

    node: fx.Node
    arguments: Any
    """As they were before any marker was replaced."""
    position: int
    """From the template's start."""
    stack: int
    line: str


class Body:
    """A template's nodes in the functionalized graph. They must read nothing from outside but the marker's ends."""

    def __init__(self, module: fx.GraphModule, marker: fx.Node, extent: Extent, nodes: Sequence[fx.Node]) -> None:
        self._module = module
        ends: Any = marker.args
        self._inputs, self._output, self._gradient, self._gradients = ends
        stacks = {stack: index for index, stack in enumerate(extent.stacks)}
        self._forward: list[_Row] = []
        self._backward: list[_Row] = []
        known = {*self._inputs, self._gradient}
        if len(set(self._inputs)) < len(self._inputs):
            raise Unrepeatable("two of its inputs are one node")
        for node in nodes:
            source = origin(node)
            if source.backward and self._gradient is None:
                break
            if node.target in _UNREPEATABLE or "site" in node.meta or not known.issuperset(node.all_input_nodes):
                raise Unrepeatable(f"its {node.name} depends on what lies outside it")
            known.add(node)
            row = _Row(
                node, (node.args, node.kwargs), source.position - extent.start, stacks[source.calls], source.line
            )
            (self._backward if source.backward else self._forward).append(row)
        if not known.issuperset((self._output, *self._gradients)):
            raise Unrepeatable("something outside it adds to the gradient of one of its inputs")

    def forward(self, marker: fx.Node, extent: Extent) -> dict[fx.Node, fx.Node]:
        """Replace a forward marker. Returns the copy of each node, for `backward`."""
        inputs: Any = marker.args[1]
        copies = dict(zip(self._inputs, inputs, strict=True))
        self._copy(self._forward, marker, extent, copies, False)
        marker.replace_all_uses_with(copies[self._output])
        marker.graph.erase_node(marker)
        return copies

    def backward(self, marker: fx.Node, extent: Extent, copies: dict[fx.Node, Any]) -> None:
        copies[self._gradient] = marker.args[1]
        self._copy(self._backward, marker, extent, copies, True)
        for item in list(marker.users):
            item.replace_all_uses_with(copies[self._gradients[item.args[1]]])
            marker.graph.erase_node(item)
        marker.graph.erase_node(marker)

    def _copy(
        self,
        rows: Sequence[_Row],
        marker: fx.Node,
        extent: Extent,
        copies: dict[fx.Node, Any],
        is_backward: bool,
    ) -> None:
        graph, suffix = marker.graph, f"_at{extent.start}"
        with graph.inserting_before(marker):
            for node, arguments, position, stack, line in rows:
                if node.op == "get_attr":  # each call has made a constant of its own
                    with _torch.outside_trace():
                        constant = getattr(self._module, str(node.target)).clone()
                    setattr(self._module, f"{node.target}{suffix}", constant)
                    copy = graph.create_node("get_attr", f"{node.target}{suffix}")
                else:
                    args, kwargs = fx.node.map_arg(arguments, copies.__getitem__)
                    copy = graph.create_node(node.op, node.target, args, kwargs, node.name + suffix)
                source = Origin(extent.start + position, is_backward, extent.stacks[stack], line)
                copy.meta = {"val": node.meta.get("val"), "origin": source}
                copies[node] = copy
