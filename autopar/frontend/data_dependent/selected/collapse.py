"""Making operators of the work on selected rows, with a proof that each may split its tokens.

before:  i = nonzero(mask);  rows = x[i];  y = relu(rows @ w);  out2 = index_add(out, i, y)
after:   (out2,) = on_selected([mask, x, w, out], "...")

In a functional graph of both passes, rows *enter* where a selection's positions index a tensor. Each operator from
there on must keep them apart. They *leave* where the positions say where to write them, or in a sum over all of them,
as a weight's gradient is. So a device that has a part of the mask, and the same part of each tensor that its positions
index, computes its part of what is written, and a partial sum.

An operator has all the work that leads to its results. So backward computes the forward values again, and nothing of a
size that depends on the routing is kept.
"""

import operator
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from autopar.frontend.data_dependent.selected.nodes import (
    selection_of,
    value_of,
)
from autopar.frontend.data_dependent.selected.proof import Rows
from autopar.frontend.data_dependent.selected.selections import Unproved
from autopar.frontend.data_dependent.selected.writer import Writer
from autopar.frontend.origin import origin
from autopar.ops import host
from autopar.ops.selected import on_selected

aten = torch.ops.aten


def collapse_selections(module: fx.GraphModule) -> None:
    """Replace all nodes on selected rows by calls of `on_selected`. Raises `Unproved`."""
    graph, rows = module.graph, Rows()
    group: _Group | None = None
    for node in list(graph.nodes):
        if rows.see(node):
            if group and not group.takes(node):
                group.replace()
                group = None
            group = group or _Group(rows)
            group.add(node)
        elif group and (node.op == "output" or node.target in (*host.BARRIERS, aten.copy_.default)):
            group.replace()
            group = None
        elif group:
            group.follow(node)
    for node in reversed(rows.nodes):
        if node.users:
            raise Unproved("it returns or keeps selected rows")
        graph.erase_node(node)


@dataclass
class _Group:
    """Nodes at which the rows of one selection leave, and which become one operator."""

    rows: Rows
    ends: list[fx.Node] = field(default_factory=list)
    behind: dict[fx.Node, None] = field(default_factory=dict)
    """The nodes that depend on those."""

    def takes(self, node: fx.Node) -> bool:
        kinds = {(selection_of(self.rows.masks[x]), origin(x).backward) for x in (node, self.ends[0])}
        return len(kinds) == 1 and not self._is_behind(node)

    def add(self, node: fx.Node) -> None:
        self.ends.append(node)

    def follow(self, node: fx.Node) -> None:
        if self._is_behind(node):
            self.behind[node] = None

    def _is_behind(self, node: fx.Node) -> bool:
        return any(x in self.behind or x in self.ends for x in node.all_input_nodes)

    def replace(self) -> None:
        """Put the operator in the last end's place, and after it what has read an earlier one."""
        last, writer = self.ends[-1], Writer(self.rows, self.ends)
        graph, operands = last.graph, [node for node, _ in writer.operands]
        with graph.inserting_before(last):
            call = graph.call_function(on_selected, (operands, str(writer.work())))
            call.meta.update(val=list(map(_contiguous, self.ends)), origin=origin(last))
            for index, end in enumerate(self.ends):
                item = graph.call_function(operator.getitem, (call, index))
                item.meta.update(val=call.meta["val"][index], origin=origin(last))
                end.replace_all_uses_with(item)
        for node in [node for node in self.behind if node < last]:
            last.prepend(node)
        for end in self.ends:
            graph.erase_node(end)


def _contiguous(node: fx.Node) -> Tensor:
    return value_of(node).new_empty(value_of(node).shape)
