"""Changing a tensor's layout, one mesh axis at a time."""

import functools
import math
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise, product

import networkx as nx

from autopar.ir.layout import (
    Layout,
    Partial,
    Placement,
    R,
    Shape,
    Shard,
    is_uneven,
    is_valid,
    local_shape,
    with_placement,
)
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import divides, hint

MAX_BLOCKS = 1024
"""Between overlapping digits of one dim, a device sends each of its blocks by itself. It may have this many."""


class Move(StrEnum):
    """What changes a tensor's placement along one axis."""

    SLICE = "slice"
    ZERO = "zero"  # all devices but one drop their copy, which makes it a partial sum
    ALL_GATHER = "all-gather"
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"

    @property
    def is_collective(self) -> bool:
        return self not in (Move.SLICE, Move.ZERO)


@dataclass(frozen=True)
class Hop:
    """One step of a conversion: a move along one axis."""

    move: Move
    axis: int
    before: Layout
    after: Layout

    def elements_sent(self, shape: Shape, mesh: Mesh) -> float:
        """How many elements each device sends, on a ring."""
        size = mesh[self.axis]
        group = math.prod(local_shape(shape, with_placement(self.before, self.axis, R), mesh))
        if not self.move.is_collective:
            return 0.0
        passes = {Move.ALL_REDUCE: 2, Move.ALL_TO_ALL: 1 / size}.get(self.move, 1)
        return passes * group * (size - 1) / size


@functools.lru_cache(maxsize=2**16)
def convert(shape: Shape, source: Layout, target: Layout, mesh: Mesh) -> tuple[Hop, ...]:
    """The hops that send the least. They do not depend on the hardware, so a plan need not list them."""
    differing = [axis for axis in range(len(mesh)) if source[axis] != target[axis]]
    if not differing:
        return ()
    if len(differing) == 1 and (hop := _hop(shape, source, target, differing[0], mesh)):
        return (hop,)
    options = [list(dict.fromkeys((old, new, R))) for old, new in zip(source, target, strict=True)]
    layouts = [layout for layout in product(*options) if is_valid(layout, shape, mesh)]
    routes = nx.DiGraph()
    routes.add_nodes_from(layouts)
    for before, axis in product(layouts, range(len(mesh))):
        for after in (with_placement(before, axis, placement) for placement in options[axis]):
            if after != before and after in routes and (hop := _hop(shape, before, after, axis, mesh)):
                outer_axes_are_slower = 4 ** (len(mesh) - 1 - axis)
                routes.add_edge(
                    before,
                    after,
                    hop=hop,
                    weight=1 + hop.elements_sent(tuple(map(hint, shape)), mesh) * outer_axes_are_slower,
                )
    return tuple(routes.edges[edge]["hop"] for edge in pairwise(nx.dijkstra_path(routes, source, target)))


def _hop(shape: Shape, before: Layout, after: Layout, axis: int, mesh: Mesh) -> Hop | None:
    old, new = before[axis], after[axis]
    if old == R:
        move = Move.SLICE if isinstance(new, Shard) else Move.ZERO
    elif new == R:
        move = Move.ALL_GATHER if isinstance(old, Shard) else Move.ALL_REDUCE
    elif isinstance(new, Partial):
        return None
    elif isinstance(old, Partial):
        move = Move.REDUCE_SCATTER
    elif any(is_uneven(x, shape, mesh[axis]) for x in (old, new)) or _are_entangled(old, new, mesh[axis]):
        return None
    else:
        move = Move.ALL_TO_ALL
    return Hop(move, axis, before, after)


def are_apart(first: int, second: int, size: int) -> bool:
    """Whether the digits of this size that come after `first` and after `second` indices do not overlap."""
    return divides(first * size, second) or divides(second * size, first)


def _are_entangled(old: Placement, new: Placement, size: int) -> bool:
    """Whether they are digits of one dim that overlap, with too many blocks for an all-to-all between them."""
    if not (isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim):
        return False
    return math.lcm(hint(old.outer), hint(new.outer)) > MAX_BLOCKS and not are_apart(old.outer, new.outer, size)
