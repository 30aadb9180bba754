"""Splitting a graph by the rows of its batch alone, so that each rank can run it at a length of its own."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from autopar.analysis.overlap import rounds_of
from autopar.analysis.rules import rule_of
from autopar.analysis.schedule import Convert, Local, Run, is_sink, schedule
from autopar.analysis.strategies import boundary, read_through, split_call, splits_giving, through
from autopar.errors import UsageError
from autopar.ir.decisions import Decisions, Split
from autopar.ir.graph import Graph, Node, Role, TensorType, Value, map_leaves
from autopar.ir.layout import Layout, P, Partial, Placement, R, Shard, stored
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import is_symbolic, surely

_ONE_LENGTH = "takes the whole batch to have one length, as a mean over all of it does"


def by_rows(mesh: Mesh) -> Layout:
    return stored(tuple(0 if size > 1 else None for size in mesh), mesh)


def split_by_rows(graph: Graph, mesh: Mesh, batched: Collection[int], layouts: Mapping[str, Layout]) -> Decisions:
    """`batched` has the ports of the inputs with rows, and `layouts` those of the parameters."""
    splits, strategies = _propagated(graph, math.prod(mesh), batched), {}
    for node in graph.nodes:
        parameter = node if node.role is Role.PARAMETER else graph.parameter_of(node)
        if node.call is None:
            strategies[node] = boundary(node, mesh, layouts[parameter.name] if parameter else None)
            continue
        split, nested = splits.get(node), []
        for axis, size in enumerate(mesh):
            outer = math.prod(mesh[:axis]) if split and rule_of(node.call).by_name[split.factor].size else 1
            nested.append(Split(split.factor, split.outer * outer) if split and size > 1 else None)
        strategy = split_call(node.call, tuple(nested), mesh)
        assert strategy is not None
        strategies[node] = strategy
    return Decisions(mesh, strategies)


def _propagated(graph: Graph, ranks: int, batched: Collection[int]) -> dict[Node, Split]:
    """On one axis: a node is split as its operands are, or failing that as all its readers want it."""
    found: dict[Node, Split] = {}
    made: dict[Value, Placement] = {}
    for node in graph.nodes:
        given = [through(use.views, made[use.value], ranks) for use in node.uses]
        split = next(_following(node, given, ranks), None)
        if node.call and split and (strategy := split_call(node.call, (split,), (ranks,))):
            found[node] = split
            made.update(zip(node.results, (layout[0] for layout in strategy.results), strict=True))
        else:
            made.update(dict.fromkeys(node.results, Shard(0) if _has_rows(node, batched) else R))

    wanted: dict[Value, set[Placement]] = defaultdict(set)
    for node in reversed(list(graph.nodes)):
        layouts: tuple[Layout, ...] = ((Shard(0) if _has_rows(node, batched) else R,),) * len(node.uses)
        if node.call:
            shards = wanted[node.results[0]] if len(node.results) == 1 and node not in found else ()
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


def _has_rows(node: Node, batched: Collection[int]) -> bool:
    if node.role in (Role.OUTPUT, Role.TANGENT):
        return bool((node.uses or node.results)[0].type.ndim)
    return node.role in (Role.INPUT, Role.GRADIENT, Role.UPDATE) and node.port in batched


def with_own_rows(graph: Graph, decisions: Decisions, batched: Collection[int]) -> Decisions:
    """Each rank passes and gets back only its rows. Raises if the ranks would have to agree on a symbolic size."""
    mesh = decisions.mesh
    ends = {node: boundary(node, mesh, by_rows(mesh)) for node in graph.nodes if _has_rows(node, batched)}
    decisions = replace(decisions, strategies={**decisions.strategies, **ends})
    own: set[Local] = set()
    """Laid out as replicated, but made for this rank's length, as `arange(length)` is."""
    pooled: set[Local] = set()
    """Made from all ranks' rows."""
    for step in (step for stage in schedule(graph, decisions) for step in stage):
        is_own, is_pooled = (not each.isdisjoint(step.inputs) for each in (own, pooled))
        if isinstance(step, Convert):
            (source,), (target,), maker = step.inputs, step.outputs, graph.producer[step.inputs[0].value]
            if rounds_of(step, mesh) and maker.role is not Role.PARAMETER:
                if _varies(source.value.type):
                    raise _refusal(maker, "is needed by the other ranks too")
                is_pooled = True
            if is_own and P in target.layout and not _is_zero(maker):
                raise _refusal(maker, _ONE_LENGTH)
        elif isinstance(step, Run):
            is_own |= _mentions_length(step.node)
            if _is_per_row(step):
                continue
            is_pooled |= any(isinstance(p, Partial) for layout in step.strategy.operands for p in layout)
            if is_own and (is_pooled or is_sink(step)):
                raise _refusal(step.node, _ONE_LENGTH)
        outputs = [local for local in step.outputs if _is_replicated(local.layout)]
        own.update(outputs if is_own else ())
        pooled.update(outputs if is_pooled else ())
    return decisions


def _is_per_row(step: Run) -> bool:
    """Whether it works on this rank's rows, or on their share of a sum that is as long as they are."""
    pairs = zip(step.node.uses, step.strategy.operands, strict=True)
    return any(P in layout and _varies(use.value.type) for use, layout in pairs) or any(
        isinstance(p, Shard) and step.node.role is not Role.PARAMETER and step.node.call is not None
        for layout in (*step.strategy.operands, *step.strategy.results)
        for p in layout
    )


def _is_zero(node: Node) -> bool:
    return node.call is not None and node.call.name == "full" and surely(node.call.args[1] == 0)


def _is_replicated(layout: Layout) -> bool:
    return all(placement == R for placement in layout)


def _varies(type: TensorType) -> bool:
    return any(map(is_symbolic, type.shape))


def _mentions_length(node: Node) -> bool:
    calls = [call for call in (node.call, *(view for use in node.uses for view in use.views)) if call]
    leaves: list[object] = []
    map_leaves([(call.args, call.kwargs) for call in calls], leaves.append)
    return any(map(is_symbolic, leaves))


def _refusal(node: Node, reason: str) -> UsageError:
    return UsageError(f"{node.name}{f' ({node.line})' if node.line else ''} {reason}")
