"""Rewriting a step for one microbatch. passes/separation.py says which nodes that concerns.

    y = mm(x, w)       ->    y = mm(window(x), lasting(w))
    dw = mm(x.T, dy)         dw = total(mm(window(x).T, dy))

The result is a graph like any other, so the solver lays out the weights and the totals too: that is its choice between
gathering and reducing once, and doing so for each microbatch.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from autopar import ops
from autopar.analysis.strategies import read_through
from autopar.analysis.weights import is_cast
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Call, Graph, Microbatches, Node, Role, Slot, TensorType, Use, Value, When
from autopar.ir.layout import Partial, Placement, Shard
from autopar.ops import microbatches as markers
from autopar.passes.editing import with_phases
from autopar.passes.narrowing import narrowed, narrowed_type
from autopar.passes.separation import Separation
from autopar.passes.views import reshape

aten = torch.ops.aten


def split_rows(
    graph: Graph, separation: Separation, sizes: tuple[int, ...], width: int, holds_weights: bool, fingerprint: str
) -> Graph:
    """The graph for a microbatch of `width` rows. The last four arguments are fields of its `Microbatches`."""
    phases = _Rewriter(graph, separation, width, holds_weights).phases()
    late = {value for nodes in phases for node in nodes if _needs_all_microbatches(node) for value in node.results}
    backward = (node for nodes in phases[len(graph.regions) :] for node in nodes if node.when is not When.AFTER)
    is_one_pass = separation.is_linear and late.isdisjoint(use.value for node in backward for use in node.uses)
    microbatches = Microbatches(sizes, width, fingerprint, is_one_pass, holds_weights)
    return replace(with_phases(graph, phases), microbatches=microbatches)


def _needs_all_microbatches(node: Node) -> bool:
    return node.when is When.AFTER or (node.call is not None and node.call.op in (markers.total, markers.joined))


@dataclass(frozen=True)
class _Read:
    """How a node of the body reads one of its operands."""

    placement: Placement
    """Where the rows lie in the value, or in the operand if the views cannot pass them on."""
    views: tuple[Call, ...] | None
    """For one microbatch. None if they cannot pass the rows on."""


class _Rewriter:
    def __init__(self, graph: Graph, separation: Separation, width: int, holds_weights: bool) -> None:
        self._graph, self._strategies, self._rows, self._width = graph, separation.strategies, separation.rows, width
        self._when = dict(separation.when)
        self._held = {node.results[0] for node in graph.parameters.values()} if holds_weights else set()
        """The parameters and their casts, if those last for all microbatches."""
        for node in filter(is_cast, graph.nodes if holds_weights else ()):
            if node.uses[0].value in self._held and graph.is_forward(node):
                self._held.update(node.results)
                self._when[node] = min(self._when[node], When.BEFORE)

        self._narrowed, self._marker = functools.cache(self._narrow), functools.cache(_marker)
        self._parts: dict[Value, tuple[Value, Placement]] = {}
        """For each value of the body: one microbatch's part of it, and where the rows lie in the whole."""
        self._added: dict[Hashable, Value] = {}
        self._ahead: dict[Node, list[Node]] = defaultdict(list)
        self._behind: dict[Node, list[Node]] = defaultdict(list)
        """With `_ahead`: the new nodes on either side of an old one."""
        self._closing: dict[int, list[Node]] = defaultdict(list)
        """By region, the new nodes at the end of its forward."""
        self._opening: list[Node] = []

    def phases(self) -> list[list[Node]]:
        graph = self._graph
        new = {x: self._in_body(x) if self._when[x] is When.EACH else self._outside_body(x) for x in graph.nodes}
        phases = [
            [x for node in nodes for x in (*self._ahead.get(node, ()), new[node], *self._behind.get(node, ()))]
            for nodes in graph.phases
        ]
        for region, nodes in self._closing.items():
            phases[region] += nodes
        phases[0][:0] = self._opening
        return phases

    def _outside_body(self, node: Node) -> Node:
        uses = (Use(self._whole(use.value, node), use.views) for use in node.uses)
        return replace(node, uses=tuple(uses), when=self._when[node])

    def _in_body(self, node: Node) -> Node:
        strategy = self._strategies[node]
        call, reads = self._narrowed(node.call, strategy, *[use.views for use in node.uses])
        uses = tuple([self._operand(node, use, read) for use, read in zip(node.uses, reads, strict=True)])
        results = tuple([Value(value.name, type) for value, type in zip(node.results, call.results, strict=True)])
        for value, part, (placement,) in zip(node.results, results, strategy.results, strict=True):
            self._parts[value] = part, placement
        if call.op is ops.uniform and isinstance(shard := strategy.results[0][0], Shard):
            uses = (uses[0], self._first_row())
            args = [Slot(0), Slot(1), list(node.type.shape), shard.dim, shard.outer, self._rows, self._width]
            call = Call(markers.uniform_rows, args, {}, tuple(use.type for use in uses), call.results, (0,))
        return replace(node, uses=uses, results=results, call=call)

    def _narrow(self, call: Call, strategy: Strategy, *chains: tuple[Call, ...]) -> tuple[Call, list[_Read]]:
        """A call for one microbatch, and how it reads each operand through its chain of views."""
        reads = []
        for views, wanted in zip(chains, strategy.operands, strict=True):
            placements = [at for (at,) in read_through(views, wanted, (self._rows,)).layouts]
            steps = zip(views, placements, placements[1:], strict=False)
            smaller: Any = tuple(narrowed(view, (a, b), self._rows, self._width) for view, a, b in steps)
            reads.append(_Read(placements[0], smaller) if placements[-1] == wanted[0] else _Read(wanted[0], None))
        found = narrowed(call, tuple(at for (at,) in (*strategy.operands, *strategy.results)), self._rows, self._width)
        assert found is not None
        return found, reads

    def _operand(self, node: Node, use: Use, read: _Read) -> Use:
        """What a node of the body reads in place of `use`."""
        part, placement = self._parts.get(use.value, (None, None))
        if part and read.views is not None and placement == read.placement:
            return Use(part, read.views)
        maker, whole = self._graph.producer[use.value], self._whole(use.value, node)
        if not isinstance(read.placement, Shard):
            return Use(self._lasting(node, whole) if whole in self._held else whole, read.views or ())
        when = When.AFTER if part else self._when[maker]
        if read.views is None:
            whole = self._add(maker, Use(whole, use.views), aten._to_copy.default, (), use.type, when)
        type = narrowed_type(whole.type, shard := read.placement, self._rows, self._width)
        return Use(self._add(maker, Use(whole), markers.window, (shard.dim, shard.outer), type, when), read.views or ())

    def _whole(self, value: Value, reader: Node) -> Value:
        """A value for the whole batch. The microbatches' parts of one of the body's are added up, or joined."""
        if value not in self._parts:
            return value
        (part, placement), maker, type = self._parts[value], self._graph.producer[value], value.type
        if not (isinstance(placement, Partial) or (self._rows == 1 and reader.role is Role.GRADIENT)):
            where = (placement.dim, placement.outer) if isinstance(placement, Shard) else (-1, 1)
            return self._add(maker, Use(part), markers.joined, where, type, When.EACH)
        op = placement.op if isinstance(placement, Partial) else "sum"
        if not (type.dtype.is_floating_point and type.dtype.itemsize < 4 and self._rows > 1):
            return self._add(maker, Use(part), markers.total, (op,), type, When.EACH)
        total = self._add(maker, Use(part), markers.total, (op,), replace(type, dtype=torch.float32), When.EACH)
        return self._add(maker, Use(total), aten._to_copy.default, (), type, When.AFTER)

    def _lasting(self, reader: Node, weight: Value) -> Value:
        """A region's own marker for a weight. It is made in forward, as late as can be."""
        graph = self._graph
        if (key := (region := graph.region_of(reader), weight)) not in self._added:
            suffix = "" if region == graph.region_of(graph.producer[weight]) else f".{region}"
            call = self._marker(markers.lasting, (), weight.type, weight.type)
            node = _node(f"{weight.name}.lasting{suffix}", call, Use(weight), When.BEFORE)
            (self._ahead[reader] if graph.is_forward(reader) else self._closing[region]).append(node)
            self._added[key] = node.results[0]
        return self._added[key]

    def _first_row(self) -> Use:
        """The index in the whole batch of the microbatch's first row."""
        if not self._opening:
            rows, own = (TensorType((count,), torch.int64) for count in (self._rows, self._width))
            call = Call(aten.arange.default, [self._rows], {"dtype": torch.int64, "device": "cpu"}, (), (rows,), (0,))
            numbers = Node(":rows", Role.COMPUTE, (), (Value(":rows", rows),), call, when=When.SHARED)
            window = _marker(markers.window, (0, 1), rows, own)
            self._opening = [numbers, _node(":rows.window", window, Use(numbers.results[0]), When.SHARED)]
        value, one = self._opening[1].results[0], TensorType((1,), torch.int64)
        first = Call(aten.slice.Tensor, [Slot(0), 0, 0, 1, 1], {}, (value.type,), (one,), (0,))
        return reshape(Use(value, (first,)), ())

    def _add(self, maker: Node, use: Use, op: Any, args: tuple[Any, ...], type: TensorType, when: When) -> Value:
        """The result of a new node behind `maker`, unless there is such a one already."""
        call = self._marker(op, args, use.type, type)
        if (key := (use, call)) not in self._added:
            name = f"{use.value.name}.{call.name.strip('_')}"
            count = sum(node.name.startswith(name) for node in self._behind[maker])
            self._behind[maker].append(node := _node(f"{name}.{count}" if count else name, call, use, when))
            self._added[key] = node.results[0]
        return self._added[key]


def _marker(op: Any, args: tuple[Any, ...], operand: TensorType, result: TensorType) -> Call:
    kwargs = {"dtype": result.dtype} if op is aten._to_copy.default else {}
    return Call(op, [Slot(0), *args], kwargs, (operand,), (result,), (0,))


def _node(name: str, call: Call, use: Use, when: When) -> Node:
    return Node(name, Role.COMPUTE, (use,), (Value(name, call.results[0]),), call, when=when)
