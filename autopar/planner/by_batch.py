"""Splitting a graph by the rows of its batch alone, so that each rank can run it at a length of its own."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from autopar.analysis.rules import rule_of
from autopar.analysis.strategies import boundary, read_through, split_call, splits_giving, through, with_ties
from autopar.analysis.weights import weights
from autopar.ir.decisions import Decisions, Split, Strategy
from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ir.layout import Layout, P, Placement, R, Shard, by_rows
from autopar.ir.mesh import Mesh


def split_by_batch(graph: Graph, mesh: Mesh, batched: Collection[Node], layouts: Mapping[str, Layout]) -> Decisions:
    """`batched` has the inputs and outputs with rows, and `layouts` those of the parameters."""
    splits, strategies = _propagated(graph, math.prod(mesh), batched), {}
    stored = {value: parameter.name for value, parameter in weights(graph).items()}
    for node in graph.nodes:
        if node.call is None:
            leader = graph.leader_of(node)
            stored_as = layouts[leader.name] if leader.role is Role.PARAMETER else None
            strategies[node] = boundary(node, mesh, by_rows(mesh) if leader in batched else stored_as)
            continue
        split, nested = splits.get(node), []
        for axis, size in enumerate(mesh):
            outer = math.prod(mesh[:axis]) if split and rule_of(node.call).by_name[split.factor].size else 1
            nested.append(Split(split.factor, split.outer * outer) if split and size > 1 else None)
        strategy = split_call(node.call, tuple(nested), mesh)
        assert strategy is not None
        strategies[node] = _as_stored(node, strategy, mesh, [layouts.get(stored.get(x.value, "")) for x in node.uses])
    return Decisions(mesh, with_ties(graph, strategies, mesh))


def _as_stored(node: Node, strategy: Strategy, mesh: Mesh, stored: Sequence[Layout | None]) -> Strategy:
    """On the last axis, a variant of the split that reads the weights as they are stored, if there is one."""
    assert node.call is not None
    *outer, last = strategy.splits
    for factor in rule_of(node.call).factors:
        if last and factor.variant_of == last.factor:
            other = split_call(node.call, (*outer, Split(factor.name, last.outer)), mesh)
            matches = (
                [at[-1] == wanted[-1] for at, wanted in zip(stored, other.operands, strict=True) if at] if other else []
            )
            if other and matches and all(matches):
                return other
    return strategy


def _propagated(graph: Graph, ranks: int, batched: Collection[Node]) -> dict[Node, Split]:
    """On one axis: a node is split as its operands are, or failing that as its readers want it."""
    from_operands = _forwards(graph, ranks, batched, {})
    from_readers = _backwards(graph, ranks, batched, from_operands)
    gradients = {node: split for node, split in from_readers.items() if not graph.is_forward(node)}
    return _backwards(graph, ranks, batched, _forwards(graph, ranks, batched, gradients))


def _forwards(graph: Graph, ranks: int, batched: Collection[Node], known: Mapping[Node, Split]) -> dict[Node, Split]:
    found: dict[Node, Split] = {}
    made: dict[Value, Placement] = {}
    for node in graph.nodes:
        given = [through(use.views, made[use.value], ranks) for use in node.uses]
        split = known.get(node) or next(_following(node, given, ranks), None)
        if node.call and split and (strategy := split_call(node.call, (split,), (ranks,))):
            found[node] = split
            made.update(zip(node.results, (layout[0] for layout in strategy.results), strict=True))
        else:
            made.update(dict.fromkeys(node.results, Shard(0) if graph.leader_of(node) in batched else R))
    return found


def _backwards(graph: Graph, ranks: int, batched: Collection[Node], known: Mapping[Node, Split]) -> dict[Node, Split]:
    """A forward node is split if all its readers want that. For a gradient one is enough: a mean's is the same for all
    rows, and yet a bias's must be the sum of each rank's own."""
    found = dict(known)
    wanted: dict[Value, set[Placement]] = defaultdict(set)
    for node in reversed(list(graph.nodes)):
        layouts: tuple[Layout, ...] = ((Shard(0) if graph.leader_of(node) in batched else R,),) * len(node.uses)
        if node.call:
            shards = wanted[node.results[0]] if len(node.results) == 1 and node not in found else set()
            shards = shards if graph.is_forward(node) else shards - {R}
            if len(shards) == 1 and isinstance(shard := next(iter(shards)), Shard):
                found.update((node, split) for split in splits_giving(node.call, len(node.uses), shard, ranks))
            strategy = split_call(node.call, (found.get(node),), (ranks,))
            layouts = strategy.operands if strategy else layouts
        for use, layout in zip(node.uses, layouts, strict=True):
            wanted[use.value].add(read_through(use.views, layout, (ranks,)).root[0])
    return found


def _following(node: Node, given: list[Placement | None], ranks: int) -> Iterator[Split]:
    if node.call is None:
        return
    for position, placement in enumerate(given):
        if isinstance(placement, Shard):
            yield from splits_giving(node.call, position, placement, ranks)
    for factor in rule_of(node.call).factors if P in given else ():
        if not factor.size and all(wanted == P for wanted, has in zip(factor.operands, given, strict=True) if has == P):
            yield Split(factor.name)
