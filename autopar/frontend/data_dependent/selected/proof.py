"""The proof that each operator on selected rows keeps them apart, from where they enter to where they leave."""

import operator
import statistics
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.data_dependent.independence import Follower, Mixes
from autopar.frontend.data_dependent.selected.nodes import (
    WRITES,
    call_of,
    fill_value,
    is_mask,
    is_view,
    masks_among,
    name_of,
    selection_of,
    value_of,
)
from autopar.frontend.data_dependent.selected.selections import ROWS, Unproved, is_rows, is_selected
from autopar.ir.graph import leaves, map_leaves
from autopar.ir.sizes import hint, is_symbolic

aten = torch.ops.aten

_READS = frozenset("index index_select gather".split())
_SUMS = frozenset("sum mm bmm".split())


class _RowFollower(Follower):
    """It knows some more operators, most of them from backward."""

    def _passes_on(self, op: Any, args: Any, kwargs: Any, places: list[tuple[Tensor, tuple[int, int, int]]]) -> bool:
        name, named = op.overloadpacket.__name__, _torch.named_arguments(op, args, kwargs)
        if name in ("gather", "scatter", "scatter_add", "_softmax_backward_data", "_log_softmax_backward_data"):
            dims, tensors = {place[0] for _, place in places}, [x for x in args if isinstance(x, Tensor)]
            return len(places) == len(tensors) and len(dims) == 1 and named["dim"] % args[0].ndim not in dims
        if name in ("slice_backward", "select_backward", "slice_scatter", "select_scatter"):
            return not is_rows((named.get("input_sizes") or args[0].shape)[named["dim"]])
        return name in ("copy", "fill", "zero") or super()._passes_on(op, args, kwargs, places)


class Rows:
    """Checks the nodes on selected rows, in the graph's order."""

    def __init__(self) -> None:
        self.nodes: dict[fx.Node, Any] = {}
        """Each with its value on the meta device, which the follower knows."""
        self.masks: dict[fx.Node, fx.Node] = {}
        """The mask that a node's rows come from. A constant fill may have none."""
        self.columns: dict[fx.Node, Any] = {}
        """For the positions and their views, a tensor with one row: the dim of the mask that each entry is along."""
        self.shares: dict[Hashable, float] = {}
        self._follower = _RowFollower(ROWS)

    def see(self, node: fx.Node) -> bool:
        """Returns whether rows leave at this node."""
        inner, name = [x for x in node.all_input_nodes if x in self.nodes], name_of(node)
        has_rows = any(map(is_selected, leaves(node.meta.get("val"))))
        if _computes_with_count(node, has_rows):
            raise Unproved(f"{name} takes the number of rows")
        if node.op != "call_function" or not (inner or has_rows):
            return False
        if fill_value(node) is not NotImplemented and not has_rows:
            value = node.meta["val"]  # it takes only a dtype from the rows
            node.target, node.args = aten.full.default, (node.args[1], fill_value(node))
            node.kwargs = {"dtype": value.dtype, "device": value.device}
            return False
        if node.target is aten._assert_tensor_metadata.default or (node.target is operator.getitem and not node.users):
            node.graph.erase_node(node)
            return False
        if node.target is aten.view.dtype or any(map(_is_unknown_size, leaves((node.args, node.kwargs)))):
            raise Unproved(f"{name} on selected rows takes a size that varies, or reads their bytes")
        masks = [self.masks[x] for x in inner if x in self.masks] + masks_among(node)
        if len(set(map(selection_of, masks))) > 1:
            raise Unproved("it combines the rows of masks that may differ")
        if masks:
            self.masks[node] = masks[0]
        if not has_rows:
            self._check_leaving(node)
            return True
        try:
            self.nodes[node] = self._passed_on(node)
        except Mixes:
            raise Unproved(f"{name} may mix selected rows") from None
        self._follow_columns(node)
        return False

    def indexing(self, node: fx.Node) -> list[tuple[int, Any]] | None:
        """If it reads or writes a whole tensor by rows: the dims of that, with what indexes each."""
        if name_of(node) not in _READS | WRITES or node.args[0] in self.nodes:
            return None
        if not isinstance(node.args[1], list | tuple):
            return [(node.args[1] % value_of(node.args[0]).ndim, node.args[2])]  # type: ignore[operator, list-item]
        found: list[Any] = []
        for index in node.args[1]:
            found += [(index, dim) for dim in range(value_of(index).ndim)] if is_mask(index) else [index]
        return list(enumerate(found))

    def _passed_on(self, node: fx.Node) -> Any:
        name = name_of(node)
        if node.target is operator.getitem:
            return self.nodes[node.args[0]][node.args[1]]  # type: ignore[index]
        if name == "nonzero_static" and "shares" in node.meta:
            self.shares[selection_of(self.masks[node])] = float(f"{statistics.fmean(node.meta['shares']):.1g}")
        elif name in _READS and self.indexing(node):
            self._check_aligned(node)
        elif name == "native_layer_norm_backward":
            self._check_aligned(node)  # its forward has kept the rows apart
        else:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: self.nodes.get(x, _meta(x.meta["val"])))
            with self._follower:
                return node.target(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))  # type: ignore[operator]
        return _meta(node.meta["val"])

    def _check_aligned(self, node: fx.Node) -> None:
        """Rows are matched by a dim that has only them. In a `gather`, that must be the one that it picks along."""
        values = [self.nodes[x] for x in node.all_input_nodes if x in self.nodes]
        if any(
            [size for size in x.shape if is_rows(size)] != [ROWS]
            for x in (*values, *filter(is_selected, leaves(node.meta["val"])))
        ):
            raise Unproved(f"{name_of(node)} takes selected rows that are merged with another dim")
        if name_of(node).startswith(("gather", "scatter")) and any(x.size(node.args[1]) != ROWS for x in values):
            raise Unproved(f"{name_of(node)} takes a row's place among the selected for a position")

    def _check_leaving(self, node: fx.Node) -> None:
        name = name_of(node)
        if node not in self.masks:
            raise Unproved("it has lost track of selected rows")
        if name in WRITES and (indexing := self.indexing(node)):
            self._check_aligned(node)
            is_known = any(index in self.nodes or isinstance(index, tuple) for _, index in indexing)
        elif name in _SUMS:
            places = [self._follower.place(self.nodes[x]) if x in self.nodes else None for x in node.all_input_nodes]
            is_known = len({place and place[1:] for place in places}) == 1
        else:
            is_known = (
                node.target is operator.getitem and name_of(node.all_input_nodes[0]) == "native_layer_norm_backward"
            )
        if not is_known:
            raise Unproved(f"{name} combines selected rows")

    def _follow_columns(self, node: fx.Node) -> None:
        if name_of(node) == "nonzero_static":
            self.columns[node] = torch.arange(value_of(node).size(1), device="cpu")[None]
        elif node.args and isinstance(source := node.args[0], fx.Node) and source in self.columns and is_view(node):
            op, args, kwargs = call_of(node)
            args = map_leaves(args[1:], lambda x: x // ROWS if is_rows(x) else x)
            self.columns[node] = op(self.columns[source], *args, **kwargs)


def _meta(value: Any) -> Any:
    def blank(x: Any) -> Any:
        return torch.empty([*map(hint, x.shape)], dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x

    return map_leaves(value, blank)


def _is_unknown_size(item: Any) -> bool:
    return is_symbolic(item.meta.get("val") if isinstance(item, fx.Node) else item)


def _computes_with_count(node: fx.Node, has_rows: bool) -> bool:
    """Whether it takes the number of rows as anything but a size. Torch's own functions can read that, for a mean."""
    if not name_of(node) or (has_rows and torch.Tag.pointwise not in node.target.tags):  # type: ignore[union-attr]
        return False
    return any(type(x) in (int, float) and x and x % ROWS == 0 for x in leaves((node.args, node.kwargs)))
