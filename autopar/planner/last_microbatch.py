"""Where the rows do not divide, the last microbatches are narrower. They follow the plan of the others."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autopar.analysis.strategies import split_call, with_ties
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Copy, Decisions, Split, Splits, Strategy
from autopar.ir.graph import Graph, Node
from autopar.ir.layout import Shard
from autopar.schedule.instructions import Schedule
from autopar.schedule.loops import with_loops
from autopar.schedule.lower import lower
from autopar.schedule.order import order


def narrower(wide: Schedule, graph: Graph) -> Schedule:
    """The schedule of `graph`, which is the other's for fewer rows. A split that these do not allow is left out."""
    assert wide.graph.microbatches and graph.microbatches
    old, mesh, common = (
        wide.decisions,
        wide.decisions.mesh,
        math.gcd(wide.graph.microbatches.width, graph.microbatches.width),
    )
    before, after = wide.graph.microbatches.width // common, graph.microbatches.width // common
    twin = dict(zip(wide.graph.nodes, graph.nodes, strict=True))
    values = dict(zip(wide.graph.producer, graph.producer, strict=True))

    def scaled(number: int) -> int:
        return number // before * after if number % before == 0 else number

    def candidates(splits: Splits) -> Iterator[Splits]:
        for count in range(len(splits) + 1):  # the outer axes are the ones that take rows
            kept = (None,) * count + splits[count:]
            yield tuple(split and Split(split.factor, scaled(split.outer)) for split in kept)
            yield kept

    def strategy(node: Node, own: Strategy) -> Strategy:
        if (call := twin[node].call) is None or call == node.call:
            return own
        return next(filter(None, (split_call(call, splits, mesh) for splits in candidates(own.splits))))

    def copies(copy: Copy) -> Iterator[Copy]:
        for layout in (
            copy.layout,
            (Shard(p.dim, scaled(p.outer)) if isinstance(p, Shard) else p for p in copy.layout),
        ):
            yield Copy(copy.region, values[copy.value], tuple(layout))

    def loops(loop: Chunking) -> Iterator[Chunking]:
        same = {twin[node]: split for node, split in loop.splits.items()}
        inner = {node: Split(split.factor, scaled(split.outer)) for node, split in same.items()}
        for size, splits in ((scaled(loop.size), same), (loop.size, inner), (loop.size, same)):
            yield replace(loop, size=size, width=min(size, loop.width), splits=splits)

    decisions = replace(
        old,
        strategies=with_ties(graph, {twin[node]: strategy(node, own) for node, own in old.strategies.items()}, mesh),
        recompute=frozenset(map(twin.__getitem__, old.recompute)),
        held=frozenset(each for copy in old.held for each in copies(copy)),
        chunkings=(),
    )
    ordered = order(graph, decisions)

    def holds(tried: Decisions) -> bool:
        try:
            return bool(with_loops(ordered, tried))
        except PlanError:
            return False

    for loop in old.chunkings:
        tries = (replace(decisions, chunkings=(*decisions.chunkings, each)) for each in loops(loop))
        decisions = next(filter(holds, tries), decisions)
    return lower(graph, decisions, ordered)
