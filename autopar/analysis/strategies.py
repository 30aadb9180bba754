"""From rules to layouts: what a choice of splits means for a node, and for the views that it reads through."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from autopar.analysis.rules import Rule, rule_of
from autopar.ir.decisions import Splits, Strategy
from autopar.ir.graph import Call, Graph, Node, Role
from autopar.ir.layout import (
    Cut,
    Layout,
    Placement,
    R,
    Shape,
    Shard,
    is_uneven,
    is_valid,
    local_shape,
    replicated,
    stored,
    stored_dims,
)
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import divides, is_same


def split_call(call: Call, splits: Splits, mesh: Mesh) -> Strategy | None:
    """A call's strategy under these splits. None if the axes do not divide the factors, or clash."""
    return _split(call, rule_of(call), splits, mesh)


@functools.lru_cache(maxsize=2**16)
def _split(call: Call, rule: Rule, splits: Splits, mesh: Mesh) -> Strategy | None:
    factors, types = rule.by_name, (*call.operands, *call.results)
    columns: list[Sequence[Placement]] = []
    for split, size in zip(splits, mesh, strict=True):
        factor = factors.get(split.factor) if split else None
        if split is None:
            columns.append([R] * (len(call.operands) + len(call.results)))
        elif (
            factor is None
            or size == 1
            or not divides(split.outer * size, factor.size)
            or (split.outer > 1 and not factor.size)
        ):
            return None
        else:
            placements = enumerate((*factor.operands, *factor.results))
            columns.append([p if index in factor.anchored else _within(p, split.outer) for index, p in placements])
            if any(is_uneven(columns[-1][index], types[index].shape, size) for index in factor.anchored):
                return None
    if any(other.factor in factors[one.factor].excludes for one, other in permutations(filter(None, splits), 2)):
        return None
    layouts = tuple(zip(*columns, strict=True))
    if not all(is_valid(layout, type.shape, mesh) for layout, type in zip(layouts, types, strict=True)):
        return None
    return Strategy(splits, layouts[: len(call.operands)], layouts[len(call.operands) :])


def tied_to(graph: Graph, node: Node) -> Node | None:
    """The node whose splits this one must take too, as it reads something that only that node can lay out."""
    position = rule_of(node.call).tied if node.call else None
    return None if position is None else graph.producer[node.uses[position].value]


def split_alike(node: Node, other: Strategy, mesh: Mesh) -> Strategy:
    """The strategy of a node that is tied to one with the `other`."""
    strategy = split_call(node.call, other.splits, mesh) if node.call else None
    assert strategy is not None, f"{node.name} lacks the factors of the node that it is tied to"
    return strategy


def with_ties(graph: Graph, strategies: Mapping[Node, Strategy], mesh: Mesh) -> dict[Node, Strategy]:
    """The strategies, with each tied node's made to follow."""
    tied = ((node, other) for node in graph.nodes if (other := tied_to(graph, node)))
    return {**strategies, **{node: split_alike(node, strategies[other], mesh) for node, other in tied}}


def store(shape: Shape, dims: tuple[Cut, ...], mesh: Mesh) -> Layout | None:
    """A parameter's layout, as a DTensor sharded on `dims`. None if that would leave a device without a share."""
    layout = stored(dims, mesh)
    if any(dim is not None and size == 1 for dim, size in zip(dims, mesh, strict=True)):
        return None
    if not is_valid(layout, shape, mesh) or stored_dims(layout) != dims:
        return None
    last = local_shape(shape, layout, mesh, tuple(size - 1 for size in mesh))
    return layout if all(last[p.dim] for p in layout if isinstance(p, Shard)) else None


def boundary(node: Node, mesh: Mesh, layout: Layout | None = None) -> Strategy:
    """The strategy of a source or a sink. Without a `layout`, its tensor is replicated."""
    assert node.role is not Role.COMPUTE
    layout = layout or replicated(mesh)
    return Strategy((None,) * len(mesh), (layout,) * len(node.uses), (layout,) * len(node.results))


@dataclass(frozen=True)
class Reading:
    """How a value is read through its views. What the views cannot pass on is sliced off after them."""

    layouts: tuple[Layout, ...]
    """Of the value, and then of each view's result."""

    @property
    def root(self) -> Layout:
        return self.layouts[0]


@functools.lru_cache(maxsize=2**16)
def read_through(views: tuple[Call, ...], wanted: Layout, mesh: Mesh) -> Reading:
    """How to read a value through these views, so that the reader gets the `wanted` layout."""
    columns = []
    for placement, size in zip(wanted, mesh, strict=True):
        column = [placement]
        for view in reversed(views):
            if (before := across(view, column[-1], size, backwards=True)) is None:
                column = [R] * (len(views) + 1)
                break
            column.append(before)
        columns.append(column[::-1])
    return Reading(tuple(zip(*columns, strict=True)))


def across(view: Call, placement: Placement, size: int, *, backwards: bool) -> Placement | None:
    """A placement on one side of a view, as it is on the other. None if there is no such thing."""
    if not isinstance(placement, Shard):
        return placement
    here, there = (view.results[0], view.operands[0]) if backwards else (view.operands[0], view.results[0])
    for factor in rule_of(view).factors:
        near, far = (factor.results[0], factor.operands[0]) if backwards else (factor.operands[0], factor.results[0])
        if isinstance(near, Shard) and near.dim == placement.dim and divides(near.outer, placement.outer):
            outer = placement.outer // near.outer
            same_dim = isinstance(far, Shard) and is_same(
                (here.shape[near.dim], there.shape[far.dim]), [factor.size] * 2
            )
            if same_dim or divides(outer * size, factor.size):
                return _within(far, outer)
    return None


def _within(placement: Placement, outer: int) -> Placement:
    """A factor's placement, for a split of the digit that comes after `outer` of the factor's indices."""
    return Shard(placement.dim, placement.outer * outer) if isinstance(placement, Shard) else placement
