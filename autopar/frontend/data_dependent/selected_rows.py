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
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.data_dependent.independence import Follower, Mixes
from autopar.frontend.data_dependent.selections import ROWS, Unproved, is_rows, is_selected
from autopar.frontend.origin import origin
from autopar.ir.graph import leaves, map_leaves
from autopar.ir.sizes import divides, hint, is_same, is_symbolic
from autopar.ops import host
from autopar.ops.programs import step
from autopar.ops.selected import Selected, on_selected

aten = torch.ops.aten

_RESHAPES = frozenset("view _unsafe_view reshape squeeze unsqueeze".split())
_COPIES = frozenset("alias detach clone".split())
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
_READS = frozenset("index index_select gather".split())
_WRITES = frozenset("index_put index_add index_copy scatter scatter_add".split())
_SUMS = frozenset("sum mm bmm".split())
_MATMULS = frozenset("mm addmm bmm baddbmm".split())

Column = tuple[fx.Node, int]
"""The positions that a mask selects, along one of its dims."""


def collapse_selections(module: fx.GraphModule) -> None:
    """Replace all nodes on selected rows by calls of `on_selected`. Raises `Unproved`."""
    graph, rows = module.graph, _Rows()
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


class _Rows:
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
        inner, name = [x for x in node.all_input_nodes if x in self.nodes], _name(node)
        has_rows = any(map(is_selected, leaves(node.meta.get("val"))))
        if _computes_with_count(node, has_rows):
            raise Unproved(f"{name} takes the number of rows")
        if node.op != "call_function" or not (inner or has_rows):
            return False
        if _fill_value(node) is not NotImplemented and not has_rows:
            value = node.meta["val"]  # it takes only a dtype from the rows
            node.target, node.args = aten.full.default, (node.args[1], _fill_value(node))
            node.kwargs = {"dtype": value.dtype, "device": value.device}
            return False
        if node.target is aten._assert_tensor_metadata.default or (node.target is operator.getitem and not node.users):
            node.graph.erase_node(node)
            return False
        if node.target is aten.view.dtype or any(map(_is_unknown_size, leaves((node.args, node.kwargs)))):
            raise Unproved(f"{name} on selected rows takes a size that varies, or reads their bytes")
        masks = [self.masks[x] for x in inner if x in self.masks] + _masks_among(node)
        if len(set(map(_selection, masks))) > 1:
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
        if _name(node) not in _READS | _WRITES or node.args[0] in self.nodes:
            return None
        if not isinstance(node.args[1], list | tuple):
            return [(node.args[1] % _value(node.args[0]).ndim, node.args[2])]  # type: ignore[operator, list-item]
        found: list[Any] = []
        for index in node.args[1]:
            found += [(index, dim) for dim in range(_value(index).ndim)] if _is_mask(index) else [index]
        return list(enumerate(found))

    def _passed_on(self, node: fx.Node) -> Any:
        name = _name(node)
        if node.target is operator.getitem:
            return self.nodes[node.args[0]][node.args[1]]  # type: ignore[index]
        if name == "nonzero_static" and "shares" in node.meta:
            self.shares[_selection(self.masks[node])] = float(f"{statistics.fmean(node.meta['shares']):.1g}")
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
            raise Unproved(f"{_name(node)} takes selected rows that are merged with another dim")
        if _name(node).startswith(("gather", "scatter")) and any(x.size(node.args[1]) != ROWS for x in values):
            raise Unproved(f"{_name(node)} takes a row's place among the selected for a position")

    def _check_leaving(self, node: fx.Node) -> None:
        name = _name(node)
        if node not in self.masks:
            raise Unproved("it has lost track of selected rows")
        if name in _WRITES and (indexing := self.indexing(node)):
            self._check_aligned(node)
            is_known = any(index in self.nodes or isinstance(index, tuple) for _, index in indexing)
        elif name in _SUMS:
            places = [self._follower.place(self.nodes[x]) if x in self.nodes else None for x in node.all_input_nodes]
            is_known = len({place and place[1:] for place in places}) == 1
        else:
            is_known = (
                node.target is operator.getitem and _name(node.all_input_nodes[0]) == "native_layer_norm_backward"
            )
        if not is_known:
            raise Unproved(f"{name} combines selected rows")

    def _follow_columns(self, node: fx.Node) -> None:
        if _name(node) == "nonzero_static":
            self.columns[node] = torch.arange(_value(node).size(1), device="cpu")[None]
        elif node.args and isinstance(source := node.args[0], fx.Node) and source in self.columns and _is_view(node):
            op, args, kwargs = _call_of(node)
            args = map_leaves(args[1:], lambda x: x // ROWS if is_rows(x) else x)
            self.columns[node] = op(self.columns[source], *args, **kwargs)


@dataclass
class _Group:
    """Nodes at which the rows of one selection leave, and which become one operator."""

    rows: _Rows
    ends: list[fx.Node] = field(default_factory=list)
    behind: dict[fx.Node, None] = field(default_factory=dict)
    """The nodes that depend on those."""

    def takes(self, node: fx.Node) -> bool:
        kinds = {(_selection(self.rows.masks[x]), origin(x).backward) for x in (node, self.ends[0])}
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
        last, writer = self.ends[-1], _Writer(self.rows, self.ends)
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


class _Writer:
    """Writes the program that leads to some ends, and finds how it splits."""

    def __init__(self, rows: _Rows, ends: Sequence[fx.Node]) -> None:
        self._rows, self._ends, self._mask = rows, ends, rows.masks[ends[0]]
        found, stack = set(ends), list(ends)
        while stack:
            fresh = {x for x in _inputs(stack.pop()) if x in rows.nodes} - found
            found |= fresh
            stack += fresh
        self._nodes = sorted(found)
        masks = dict.fromkeys([self._mask, *(mask for node in self._nodes for mask in _masks_among(node))])
        self._masks = list(masks)
        keys = [(mask, tuple((dim, (mask, dim)) for dim in range(_value(mask).ndim))) for mask in masks]
        whole = (
            self._operand(node, x)
            for node in self._nodes
            for x in _inputs(node)
            if x not in rows.nodes and x not in _masks_among(node)
        )
        keys += sorted(whole, key=lambda key: _value(key[0]).element_size())  # the first float's dtype sets the price
        self.operands: list[tuple[fx.Node, tuple[tuple[int, Column], ...]]] = list(dict.fromkeys(keys))
        """Each with those of its dims that a column of positions indexes."""
        self._steps: list[Any] = []
        self._values: dict[Hashable, Any] = {}

    def work(self) -> Selected:
        for node in self._nodes:
            self._write(node)
        program = {"inputs": len(self.operands), "steps": self._steps, "results": [self._values[x] for x in self._ends]}
        results = [
            self.operands.index(self._operand(x, x.all_input_nodes[0]))
            if _name(x) in _WRITES
            else (list(_value(x).shape), str(_value(x).dtype).removeprefix("torch."))
            for x in self._ends
        ]
        splits = [dims for factor in self._factors() if (dims := self._split(factor, results))]
        if not splits or any(map(is_symbolic, leaves(results))):
            raise Unproved("its rows are not written where they were selected")
        share = self._rows.shares[_selection(self._mask)]
        return Selected(program, results, splits, share, *self._costs())

    # The program

    def _write(self, node: fx.Node) -> None:
        if _name(node) == "nonzero_static":
            self._values[node] = self._positions(node.all_input_nodes[0])
            return

        def refer(item: Any) -> Any:
            if isinstance(item, fx.Node):
                return self._values.get(item) or {"value": self.operands.index(self._operand(node, item))}
            return self._add(("rows", item), aten.mul.int, self._count(), item // ROWS) if is_rows(item) else item

        op, args, kwargs = _call_of(node)
        if _masks_among(node):  # its positions are known, so the host need not wait for them again
            indices = [self._column(*x) if isinstance(x, tuple) else x for _, x in self._rows.indexing(node) or ()]
            args = (args[0], indices, *args[2:])
        self._steps.append(step(op, args, kwargs, refer))
        self._values[node] = {"value": len(self.operands) + len(self._steps) - 1}

    def _add(self, key: Hashable, op: Any, *args: Any) -> Any:
        if key not in self._values:
            self._steps.append(step(op, args, {}, lambda item: item))
            self._values[key] = {"value": len(self.operands) + len(self._steps) - 1}
        return self._values[key]

    def _positions(self, mask: fx.Node) -> Any:
        key = ("positions", _structure(mask), str(_value(mask).shape))
        return self._add(key, aten.nonzero.default, {"value": self._masks.index(mask)})

    def _column(self, mask: fx.Node, dim: int) -> Any:
        return self._add((mask, dim), aten.select.int, self._positions(mask), 1, dim)

    def _count(self) -> Any:
        return self._add("count", aten.sym_size.int, self._positions(self._mask), 0)

    def _costs(self) -> tuple[int, int, int]:
        """For each row: the FLOPs, the bytes that are moved, and the most that are held."""
        flops, sizes, owners, last = 0, dict[fx.Node, int](), dict[fx.Node, fx.Node](), dict[fx.Node, int]()
        for place, node in enumerate(self._nodes):
            if _name(node) in _MATMULS:
                flops += 2 * _value(node).numel() * _value(node.args[-1]).size(-2) // ROWS
            owners[node] = owners.get(node.args[0], node) if _is_view(node) and _name(node) != "clone" else node  # type: ignore[arg-type]
            if owners[node] is node:
                sizes[node] = sum(x.nbytes for x in leaves(node.meta["val"]) if is_selected(x)) // ROWS
            last.update((owners[x], place) for x in (node, *_inputs(node)) if x in owners)
        change: dict[int, int] = defaultdict(int)
        for place, node in enumerate(self._nodes):
            change[place] += sizes.get(node, 0)
            change[last.get(node, place) + 1] -= sizes.get(node, 0)
        held = max(sum(change[place] for place in range(end + 1)) for end in range(len(self._nodes)))
        return flops, 2 * sum(sizes.values()), held

    # The splits

    def _operand(self, reader: fx.Node, node: fx.Node) -> tuple[fx.Node, tuple[tuple[int, Column], ...]]:
        indexing = self._rows.indexing(reader) if reader.args and reader.args[0] is node else None
        return node, tuple((dim, column) for dim, index in indexing or () if (column := self._column_of(index)))

    def _column_of(self, index: Any) -> Column | None:
        if isinstance(index, tuple):
            return index
        dims = self._rows.columns[index].unique().tolist() if index in self._rows.columns else []
        return (self._rows.masks[index], dims[0]) if len(dims) == 1 else None

    def _used_as_numbers(self) -> Iterator[Column]:
        """The columns that anything else is done to than indexing. A device's positions are not the whole mask's."""
        for node in (node for node in self._nodes if node not in self._rows.columns):
            indices = [index for _, index in self._rows.indexing(node) or () if self._column_of(index)]
            uses = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node) and x in _inputs(node)]
            for x in (x for x in uses if x in self._rows.columns and uses.count(x) > indices.count(x)):
                for labels in leaves(self._rows.columns[x]):
                    yield from ((self._rows.masks[x], dim) for dim in labels.unique().tolist())

    def _factors(self) -> Iterator[set[Column]]:
        """Dims of the masks, one of each, whose equal shares select the same rows."""
        shapes = [_value(mask).shape for mask in self._masks]
        if all(is_same(shape, shapes[0]) for shape in shapes):
            yield from ({(mask, dim) for mask in self._masks} for dim in range(len(shapes[0])))
            return
        leading = [next((dim for dim, size in enumerate(shape) if hint(size) > 1), 0) for shape in shapes]
        sizes = [shape[dim] for shape, dim in zip(shapes, leading, strict=True)]
        if all(divides(min(sizes, key=hint), size) for size in sizes):
            yield set(zip(self._masks, leading, strict=True))

    def _split(self, factor: set[Column], results: Sequence[Any]) -> list[int | None] | None:
        """The dim of each operand and result. None if the work cannot be split so."""
        dims: list[int | None] = []
        for node, indexed in self.operands:
            found = [(dim, mask, along) for dim, (mask, along) in indexed if (mask, along) in factor]
            if len(found) > 1 or not all(is_same([_value(node).size(d)], [_value(m).size(a)]) for d, m, a in found):
                return None
            dims.append(found[0][0] if found else None)
        written = [dims[kind] for kind in results if isinstance(kind, int)]
        if None in written or not factor.isdisjoint(self._used_as_numbers()):
            return None
        return dims + [dims[kind] if isinstance(kind, int) else None for kind in results]


def _name(node: fx.Node) -> str:
    return str(node.target.overloadpacket.__name__) if getattr(node.target, "namespace", "") == "aten" else ""  # type: ignore[union-attr]


def _value(node: Any) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]


def _meta(value: Any) -> Any:
    def blank(x: Any) -> Any:
        return torch.empty([*map(hint, x.shape)], dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x

    return map_leaves(value, blank)


def _contiguous(node: fx.Node) -> Tensor:
    return _value(node).new_empty(_value(node).shape)


def _is_view(node: fx.Node) -> bool:
    return (
        node.target is operator.getitem or _name(node) in _RESHAPES | _COPIES or getattr(node.target, "is_view", False)
    )


def _is_mask(item: Any) -> bool:
    return isinstance(item, fx.Node) and _value(item).dtype in (torch.bool, torch.uint8)


def _is_unknown_size(item: Any) -> bool:
    return is_symbolic(item.meta.get("val") if isinstance(item, fx.Node) else item)


def _computes_with_count(node: fx.Node, has_rows: bool) -> bool:
    """Whether it takes the number of rows as anything but a size. Torch's own functions can read that, for a mean."""
    if not _name(node) or (has_rows and torch.Tag.pointwise not in node.target.tags):  # type: ignore[union-attr]
        return False
    return any(type(x) in (int, float) and x and x % ROWS == 0 for x in leaves((node.args, node.kwargs)))


def _masks_among(node: fx.Node) -> list[fx.Node]:
    """The masks that a node selects by."""
    if _name(node) == "nonzero_static":
        return node.all_input_nodes
    return list(filter(_is_mask, node.args[1])) if _name(node) in ("index", "index_put") else []  # type: ignore[arg-type]


def _fill_value(node: fx.Node) -> Any:
    """Of `zeros_like`, `new_ones` and their kin. NotImplemented for other nodes."""
    if (name := _name(node).removeprefix("new_").removesuffix("_like")) not in _FILLS:
        return NotImplemented
    return node.args[-1] if _FILLS[name] is None else _FILLS[name]


def _call_of(node: fx.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A node's call in a form that holds for any strides, and for any number of rows, also 0 or 1."""
    if _name(node) in _RESHAPES:
        return aten.reshape.default, (node.args[0], list(_value(node).shape)), {}
    if (fill := _fill_value(node)) is not NotImplemented:
        value = _value(node)
        return aten.full.default, (list(value.shape), fill), {"dtype": value.dtype, "device": value.device}
    return node.target, node.args, dict(node.kwargs)


def _inputs(node: fx.Node) -> list[fx.Node]:
    """Those whose values it reads."""
    return node.all_input_nodes if _fill_value(node) is NotImplemented else []


def _selection(mask: fx.Node) -> Hashable:
    """Equal for masks that select the same rows. `(top == i).any(-1)` does as `top == i`, as a top-k never repeats."""
    mask = _without_reshapes(mask)
    if mask.target is aten.any.dim and (equal := mask.all_input_nodes[0]).target is aten.eq.Scalar:
        shape, chosen = _value(equal).shape, _without_reshapes(equal.all_input_nodes[0])
        if (
            mask.args[1] in (-1, len(shape) - 1)
            and _is_top_k(chosen)
            and is_same(shape[-1:], _value(chosen).shape[-1:])
        ):
            return _structure(equal)
    return _structure(mask)


def _is_top_k(node: fx.Node) -> bool:
    """Whether it is the indices of a top-k along the last dim."""
    if node.target is not operator.getitem or node.args[1] != 1 or _name(top := node.all_input_nodes[0]) != "topk":
        return False
    return _torch.named_arguments(aten.topk.default, top.args, top.kwargs)["dim"] in (-1, _value(node).ndim - 1)


def _without_reshapes(node: fx.Node) -> fx.Node:
    while _name(node) in _RESHAPES | _COPIES:
        node = node.all_input_nodes[0]
    return node


def _structure(node: fx.Node, depth: int = 4) -> Hashable:
    """Equal for nodes that are one, or the same pointwise work or views on such."""
    is_pure = _name(node) == "any" or (_name(node) and (_is_view(node) or torch.Tag.pointwise in node.target.tags))  # type: ignore[union-attr]
    if not (depth and is_pure) or torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
        return node
    parts = [_structure(x, depth - 1) if isinstance(x, fx.Node) else repr(x) for x in leaves(node.args)]
    return node.target, *parts, repr(node.kwargs)
