"""The program of one operator on selected rows, with its costs and the ways in which it splits."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from autopar.frontend.data_dependent.selected.nodes import (
    WRITES,
    call_of,
    inputs_of,
    is_view,
    masks_among,
    name_of,
    selection_of,
    structure_of,
    value_of,
)
from autopar.frontend.data_dependent.selected.proof import Rows
from autopar.frontend.data_dependent.selected.selections import ROWS, Unproved, is_rows, is_selected
from autopar.ir.graph import leaves
from autopar.ir.sizes import divides, hint, is_same, is_symbolic
from autopar.ops.programs import step
from autopar.ops.selected import Selected

aten = torch.ops.aten

_MATMULS = frozenset("mm addmm bmm baddbmm".split())


Column = tuple[fx.Node, int]
"""The positions that a mask selects, along one of its dims."""


class Writer:
    """Writes the program that leads to some ends, and finds how it splits."""

    def __init__(self, rows: Rows, ends: Sequence[fx.Node]) -> None:
        self._rows, self._ends, self._mask = rows, ends, rows.masks[ends[0]]
        found, stack = set(ends), list(ends)
        while stack:
            fresh = {x for x in inputs_of(stack.pop()) if x in rows.nodes} - found
            found |= fresh
            stack += fresh
        self._nodes = sorted(found)
        masks = dict.fromkeys([self._mask, *(mask for node in self._nodes for mask in masks_among(node))])
        self._masks = list(masks)
        keys = [(mask, tuple((dim, (mask, dim)) for dim in range(value_of(mask).ndim))) for mask in masks]
        whole = (
            self._operand(node, x)
            for node in self._nodes
            for x in inputs_of(node)
            if x not in rows.nodes and x not in masks_among(node)
        )
        keys += sorted(whole, key=lambda key: value_of(key[0]).element_size())  # the first float's dtype sets the price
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
            if name_of(x) in WRITES
            else (list(value_of(x).shape), str(value_of(x).dtype).removeprefix("torch."))
            for x in self._ends
        ]
        splits = [dims for factor in self._factors() if (dims := self._split(factor, results))]
        if not splits or any(map(is_symbolic, leaves(results))):
            raise Unproved("its rows are not written where they were selected")
        share = self._rows.shares[selection_of(self._mask)]
        return Selected(program, results, splits, share, *self._costs())

    # The program

    def _write(self, node: fx.Node) -> None:
        if name_of(node) == "nonzero_static":
            self._values[node] = self._positions(node.all_input_nodes[0])
            return

        def refer(item: Any) -> Any:
            if isinstance(item, fx.Node):
                return self._values.get(item) or {"value": self.operands.index(self._operand(node, item))}
            return self._add(("rows", item), aten.mul.int, self._count(), item // ROWS) if is_rows(item) else item

        op, args, kwargs = call_of(node)
        if masks_among(node):  # its positions are known, so the host need not wait for them again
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
        key = ("positions", structure_of(mask), str(value_of(mask).shape))
        return self._add(key, aten.nonzero.default, {"value": self._masks.index(mask)})

    def _column(self, mask: fx.Node, dim: int) -> Any:
        return self._add((mask, dim), aten.select.int, self._positions(mask), 1, dim)

    def _count(self) -> Any:
        return self._add("count", aten.sym_size.int, self._positions(self._mask), 0)

    def _costs(self) -> tuple[int, int, int]:
        """For each row: the FLOPs, the bytes that are moved, and the most that are held."""
        flops, sizes, owners, last = 0, dict[fx.Node, int](), dict[fx.Node, fx.Node](), dict[fx.Node, int]()
        for place, node in enumerate(self._nodes):
            if name_of(node) in _MATMULS:
                flops += 2 * value_of(node).numel() * value_of(node.args[-1]).size(-2) // ROWS
            owners[node] = owners.get(node.args[0], node) if is_view(node) and name_of(node) != "clone" else node  # type: ignore[arg-type]
            if owners[node] is node:
                sizes[node] = sum(x.nbytes for x in leaves(node.meta["val"]) if is_selected(x)) // ROWS
            last.update((owners[x], place) for x in (node, *inputs_of(node)) if x in owners)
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
            uses = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, fx.Node) and x in inputs_of(node)]
            for x in (x for x in uses if x in self._rows.columns and uses.count(x) > indices.count(x)):
                for labels in leaves(self._rows.columns[x]):
                    yield from ((self._rows.masks[x], dim) for dim in labels.unique().tolist())

    def _factors(self) -> Iterator[set[Column]]:
        """Dims of the masks, one of each, whose equal shares select the same rows."""
        shapes = [value_of(mask).shape for mask in self._masks]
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
            if len(found) > 1 or not all(is_same([value_of(node).size(d)], [value_of(m).size(a)]) for d, m, a in found):
                return None
            dims.append(found[0][0] if found else None)
        written = [dims[kind] for kind in results if isinstance(kind, int)]
        if None in written or not factor.isdisjoint(self._used_as_numbers()):
            return None
        return dims + [dims[kind] if isinstance(kind, int) else None for kind in results]
