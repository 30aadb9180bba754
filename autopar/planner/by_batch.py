"""Splitting a graph by the rows of its batch alone, so that each rank can run it at a length of its own."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from autopar.analysis.propagation import Propagation, before_views, strategies_keeping
from autopar.analysis.rules import rule_of
from autopar.analysis.strategies import boundary, split_call, with_ties
from autopar.analysis.weights import weights
from autopar.errors import PlanError
from autopar.ir.decisions import Decisions, Split, Strategy
from autopar.ir.graph import Call, Graph, Node, Role, Value
from autopar.ir.layout import Layout, P, Placement, R, Shard, by_rows
from autopar.ir.mesh import Mesh

Strategies = Mapping[Node, Strategy]


def split_by_batch(graph: Graph, mesh: Mesh, batched: Collection[Node], layouts: Mapping[str, Layout]) -> Decisions:
    """Decisions that give each device its own rows, on all axes of the mesh.

    `batched` has the inputs and outputs with rows, and `layouts` those of the parameters.
    """
    flat, strategies = _propagated(graph, math.prod(mesh), batched), {}
    stored = {value: parameter.name for value, parameter in weights(graph).items()}
    for node in graph.nodes:
        if node.call is None:
            leader = graph.leader_of(node)
            stored_as = layouts[leader.name] if leader.role is Role.PARAMETER else None
            strategies[node] = boundary(node, mesh, by_rows(mesh) if leader in batched else stored_as)
            continue
        split, nested = flat[node].splits[0] if node in flat else None, []
        for axis, size in enumerate(mesh):
            outer = math.prod(mesh[:axis]) if split and rule_of(node.call).by_name[split.factor].size else 1
            nested.append(Split(split.factor, split.outer * outer) if split and size > 1 else None)
        strategy = split_call(node.call, tuple(nested), mesh)
        if strategy is None:
            raise PlanError(f"{node.name} cannot be split by rows along all axes of the mesh")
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


def _propagated(graph: Graph, ranks: int, batched: Collection[Node]) -> Strategies:
    """On one axis: a node is split as its operands are, or failing that as its readers want it."""
    from_readers = _backwards(graph, _forwards(graph, ranks, batched, {}), batched)
    gradients = {node: strategy for node, strategy in from_readers.items() if not graph.is_forward(node)}
    return _backwards(graph, _forwards(graph, ranks, batched, gradients), batched)


def _forwards(graph: Graph, ranks: int, batched: Collection[Node], known: Strategies) -> Propagation:
    rows = Propagation(ranks)
    for node in graph.nodes:
        if node.call and (strategy := known.get(node) or next(_following(node.call, rows.given(node), ranks), None)):
            rows.split(node, strategy)
        else:
            rows.place(node, Shard(0) if graph.leader_of(node) in batched else R)
    return rows


def _backwards(graph: Graph, rows: Propagation, batched: Collection[Node]) -> Strategies:
    """Split the nodes that are left as their readers want them.

    A forward node is split if all its readers want that. For a gradient one is enough: a mean's is the same for all
    rows, and yet a bias's must be the sum of each rank's own.
    """
    wanted: dict[Value, set[Placement]] = defaultdict(set)
    for node in reversed(list(graph.nodes)):
        if node.call and len(node.results) == 1 and node not in rows.strategies:
            wishes = wanted[node.results[0]] if graph.is_forward(node) else wanted[node.results[0]] - {R}
            shard = next(iter(wishes)) if len(wishes) == 1 else None
            if strategy := next(strategies_keeping(node.call, len(node.uses), shard, rows.size), None):
                rows.split(node, strategy)
        is_batched = graph.leader_of(node) in batched
        for use, placement in zip(node.uses, rows.wanted(node), strict=True):
            wanted[use.value].add(before_views(use.views, Shard(0), rows.size) if is_batched else placement)
    return rows.strategies


def _following(call: Call, given: Sequence[Placement | None], ranks: int) -> Iterator[Strategy]:
    """The strategies that keep an operand's rows apart, and then those that pass its partial sums on."""
    for position, placement in enumerate(given):
        yield from strategies_keeping(call, position, placement, ranks)
    partial = [position for position, placement in enumerate(given) if placement == P]
    for factor in rule_of(call).factors if partial else ():
        passes_on = not factor.size and all(factor.operands[position] == P for position in partial)
        if passes_on and (strategy := split_call(call, (Split(factor.name),), (ranks,))):
            yield strategy
