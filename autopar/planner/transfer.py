"""A plan for a graph that is much like one that was solved: other sizes, another side of a branch, or more images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autopar.analysis.strategies import boundary, split_call, with_ties
from autopar.errors import PlanError
from autopar.ir.decisions import Copy, Decisions, Split, Strategy
from autopar.ir.graph import Graph, Node, Role
from autopar.ir.hardware import Hardware
from autopar.ir.layout import by_rows, is_even, parse_layout
from autopar.ir.options import Options
from autopar.ir.plan import NodeEntry
from autopar.passes.traced import Traced
from autopar.planner.bind import bind
from autopar.planner.evaluator import Predictor
from autopar.planner.fit import Solution
from autopar.planner.plan import Plan

MAX_GROWTH = 4
"""Inputs this many times larger than a plan was made for are worth a solve of their own."""
MAX_LOSS = 0.1
"""So is a graph on which a device would do this much more of the work, or wait for this much more of the step."""


def adapt_plan(plan: Plan, traced: Traced, hardware: Hardware, options: Options, resident: int) -> Plan | None:
    """With the old plan's choices and new loops, and no solving. None if that does not fit, or is clearly worse."""
    old, new = (sum(math.prod(entry.shape) for entry in inputs.values()) for inputs in (plan.inputs, traced.inputs))
    if not plan.is_in_mode_of(traced.model) or (new > MAX_GROWTH * old and math.prod(plan.mesh.shape) > 1):
        return None
    if plan.pipeline or plan.offload or plan.compressed:
        return _unchanged(plan, traced, Predictor(traced, plan.stage_mesh, hardware, options, None, resident))
    exact = _as_it_is(plan, traced)
    if (decisions := exact or _by_name(plan, traced, options)) is None:
        return None
    predictor = Predictor(traced, plan.mesh.shape, hardware, options, None, resident)
    if (fitted := predictor.with_loops(Solution(decisions, 0))) is None:
        return None
    found = predictor.describe(fitted.decisions, plan.predicted.solver_gap)
    is_as_good = _work(found) <= (1 + MAX_LOSS) * _work(plan) and _waiting(found) <= _waiting(plan) + MAX_LOSS
    return found if exact or is_as_good else None


def _unchanged(plan: Plan, traced: Traced, predictor: Predictor) -> Plan | None:
    """Only if the graph has the same nodes, and they can all be split as before."""
    regions = tuple(replace(region, chunks=()) for region in plan.regions)
    try:
        fitted = predictor.with_loops(predictor.adopt(replace(plan, model=traced.model, regions=regions)))
    except (PlanError, KeyError):
        return None
    return predictor.describe(fitted.decisions, fitted.gap) if fitted else None


def _as_it_is(plan: Plan, traced: Traced) -> Decisions | None:
    names = [[node.name for node in region.nodes if node.call] for region in traced.graph.regions]
    if names != [[node.name for node in region.nodes] for region in plan.regions]:
        return None
    try:
        return replace(bind(replace(plan, model=traced.model), traced.graph), chunkings=())
    except PlanError:
        return None


def _by_name(plan: Plan, traced: Traced, options: Options) -> Decisions | None:
    """Each node is split as the one of its name was, if it can be. The others are replicated."""
    graph, mesh, batched = traced.graph, plan.mesh.shape, traced.batched(options)
    if options.strategy != "auto" or options.recompute != "auto" or any(region.replay for region in plan.regions):
        return None  # those restrict each node, and only the solver knows how
    if {node.name for node in graph.parameters.values()} != plan.parameters.keys():
        return None
    entries, changes = {node.name: node for region in plan.regions for node in region.nodes}, _changes(plan, traced)
    strategies = {}
    for node in graph.nodes:
        if node.call:
            strategies[node] = next(filter(None, _strategies(node, entries.get(node.name), changes, mesh)))
        elif (leader := graph.leader_of(node)).role is Role.PARAMETER:
            strategies[node] = boundary(node, mesh, parse_layout(plan.parameters[leader.name].layout))
        else:
            has_rows = leader in batched and is_even(by_rows(mesh), leader.type.shape, mesh)
            strategies[node] = boundary(node, mesh, by_rows(mesh) if has_rows else None)
    again = {name for region in plan.regions for name in region.recompute}
    recompute = frozenset(node for node in graph.nodes if node.call and node.name in again)
    held, accumulates = frozenset(_held(plan, graph)), options.accumulate > 1
    return Decisions(
        mesh, with_ties(graph, strategies, mesh), recompute, held, overlap=plan.overlap, accumulates=accumulates
    )


def _changes(plan: Plan, traced: Traced) -> list[tuple[int, int]]:
    """Each size of an input that has changed, before and after, less what the two have in common."""
    shapes = ((plan.inputs[name].shape, new.shape) for name, new in traced.inputs.items() if name in plan.inputs)
    pairs = {(a, b) for old, new in shapes for a, b in zip(old, new, strict=False) if a != b and a > 1 and b}
    return sorted((a // math.gcd(a, b), b // math.gcd(a, b)) for a, b in pairs)


def _strategies(
    node: Node, entry: NodeEntry | None, changes: Sequence[tuple[int, int]], mesh: tuple[int, ...]
) -> Iterator[Strategy | None]:
    def resized(split: Split) -> Split:
        outer = split.outer
        for old, new in changes:
            outer = outer // old * new if outer > 1 and outer % old == 0 else outer
        return Split(split.factor, outer)

    assert node.call is not None
    splits = tuple(None if text is None else Split.parse(text) for text in entry.splits) if entry else ()
    for each in (tuple(split and resized(split) for split in splits), splits) if entry else ():
        yield split_call(node.call, each, mesh)
    yield split_call(node.call, (None,) * len(mesh), mesh)


def _held(plan: Plan, graph: Graph) -> Iterator[Copy]:
    values = {value.name: value for value in graph.producer}
    for entry in (entry for region in plan.regions for entry in region.held if entry.value in values):
        for reader in graph.consumers[value := values[entry.value]]:
            yield Copy(graph.region_of(reader), value, parse_layout(entry.layout))


def _work(plan: Plan) -> float:
    """The share of the FLOPs that one device does."""
    nodes = [node for region in plan.regions for node in region.nodes if node.flops]
    parts = (
        math.prod(size for size, split in zip(plan.mesh.shape, node.splits, strict=True) if split) for node in nodes
    )
    return sum(node.flops / count for node, count in zip(nodes, parts, strict=True)) / max(
        1, sum(n.flops for n in nodes)
    )


def _waiting(plan: Plan) -> float:
    return plan.predicted.time.get("communication", 0) / max(plan.step_time, 1e-12)
