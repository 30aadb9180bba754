"""Turning a plan, which goes by name, into decisions about the nodes of a graph."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from autopar.analysis.offloading import feasible
from autopar.analysis.rules import has_plain_functions, rule_of
from autopar.analysis.strategies import boundary, split_call, store, with_ties
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Compression, Copy, Decisions, Offload, Passes, Pipeline, Split, Strategy
from autopar.ir.graph import Call, Graph, Node, Role, TensorType
from autopar.ir.layout import Shard, is_even, parse_layout, stored_dims
from autopar.ir.plan import (
    NodeEntry,
    PlanData,
)
from autopar.ir.sizes import Lengths, divides, factors, is_symbolic, settled
from autopar.passes.specialize import specialize


def check_parameters(plan: PlanData, types: Mapping[str, TensorType]) -> None:
    for name in dict.fromkeys([*types, *plan.parameters]):
        ours, theirs = types.get(name), plan.parameters.get(name)
        if str(ours) != str(theirs):
            raise PlanError(
                f"the plan is for another model: the parameter {name} is {theirs or 'missing'} in the plan, and"
                f" {ours or 'missing'} in the model"
            )


def bind(plan: PlanData, graph: Graph, lengths: Lengths | None = None) -> Decisions:
    """The plan's decisions for `graph`. If that is symbolic, the plan is for it at these `lengths`.

    With microbatches, `graph` is `Traced.graph_for(plan)`.

    Every strategy is derived anew from its operator's rule, so no edit to a plan can change what the model computes.
    """
    if lengths is not None:
        concrete = specialize(graph, lengths)
        if split := concrete.microbatches:  # the caller has compared the whole graphs
            concrete = replace(concrete, microbatches=replace(split, fingerprint=plan.model.fingerprint))
        return _generalized(bind(plan, concrete), concrete, graph, lengths)
    if plan.model.fingerprint != graph.fingerprint:
        raise PlanError(
            f"the plan is for another model, or other versions of its libraries: {_difference(plan, graph)}"
        )
    entries = {node.name: node for region in plan.regions for node in region.nodes}
    strategies: dict[Node, Strategy] = {}
    for node in graph.nodes:
        found = _strategy(node, entries.get(node.name), plan) if node.call else _boundary(node, graph, plan)
        if found is None:
            raise PlanError(f"the plan is damaged: it has no valid strategy for {node.name}")
        strategies[node] = found
    for node, strategy in with_ties(graph, strategies, plan.stage_mesh).items():
        if strategy != strategies[node]:
            raise PlanError(f"the plan is damaged: {node.name} must be split as its forward pass is")
    again = {name for region in plan.regions for name in region.recompute}
    values = {value.name: value for value in graph.producer}
    held = [(index, entry) for index, region in enumerate(plan.regions) for entry in region.held]
    if unknown := [entry.value for _, entry in held if entry.value not in values]:
        raise PlanError(f"the plan is damaged: it holds {unknown[0]}, which the model does not compute")
    copies = frozenset(Copy(index, values[entry.value], parse_layout(entry.layout)) for index, entry in held)
    recompute = frozenset(node for node in graph.nodes if node.call and node.name in again)
    replays = tuple(range(i, i + region.replay) for i, region in enumerate(plan.regions) if region.replay)
    if replays and has_plain_functions(graph):
        raise PlanError("the plan is damaged: it replays regions, and a plain function may run only once")
    chunkings, pipeline = tuple(_chunkings(plan, graph)), _pipeline(plan, graph)
    offload = feasible(offload_in(plan), graph, pipeline)
    kind = plan.options.compress
    compression = Compression(kind, frozenset(plan.compressed)) if kind and plan.compressed else None
    own = Decisions(plan.stage_mesh, strategies, recompute, copies, chunkings, plan.overlap, replays)
    return replace(own, pipeline=pipeline, offload=offload, compression=compression).deferring(plan.options.accumulate)


def offload_in(plan: PlanData) -> Offload:
    if (entry := plan.offload) is None:
        return Offload()
    return Offload(
        frozenset(entry.optimizer), frozenset(entry.parameters), frozenset(entry.activations), frozenset(entry.quiet)
    )


def _pipeline(plan: PlanData, graph: Graph) -> Pipeline | None:
    if (entry := plan.pipeline) is None:
        return None
    if len(entry.spans) != len(graph.regions) or (entry.passes == Passes.EARLY and not can_run_early(graph)):
        raise PlanError("the plan is damaged: its pipeline does not fit the model")
    return Pipeline(plan.stages, entry.spans, entry.homes, entry.schedule, Passes(entry.passes))


def can_run_early(graph: Graph) -> bool:
    """Whether a graph with microbatches has one scalar to differentiate, and its backward needs no total."""
    losses = sum(node.role is Role.TANGENT and not node.type.ndim for node in graph.nodes)
    return graph.microbatches is not None and graph.microbatches.is_one_pass and losses == 1


def _boundary(node: Node, graph: Graph, plan: PlanData) -> Strategy | None:
    """The strategy of a source or sink. Only a parameter may be split unevenly."""
    leader, mesh = graph.leader_of(node), plan.stage_mesh
    if leader.role is Role.PARAMETER:
        text = plan.parameters[leader.name].layout
    elif (text := plan.boundary.get(leader.name, "")) == "":
        return boundary(node, mesh)
    layout, shape = parse_layout(text), leader.type.shape
    if layout != store(shape, stored_dims(layout), mesh):
        return None
    return boundary(node, mesh, layout) if leader.role is Role.PARAMETER or is_even(layout, shape, mesh) else None


def _chunkings(plan: PlanData, graph: Graph) -> Iterator[Chunking]:
    for index, (entry, region) in enumerate(zip(plan.regions, graph.regions, strict=False)):
        for chunk in entry.chunks:
            splits = {node: Split.parse(chunk.splits[node.name]) for node in region.nodes if node.name in chunk.splits}
            yield Chunking(graph.mirror(index) if chunk.backward else index, chunk.size, chunk.width, splits)


def _strategy(node: Node, entry: NodeEntry | None, plan: PlanData) -> Strategy | None:
    if entry is None or node.call is None or len(entry.splits) != len(plan.stage_mesh):
        return None
    strategy = split_call(
        node.call, tuple(None if text is None else Split.parse(text) for text in entry.splits), plan.stage_mesh
    )
    return strategy if str(strategy) == entry.strategy else None


def _difference(plan: PlanData, graph: Graph) -> str:
    theirs = {node.name: node.results for region in plan.regions for node in region.nodes}
    ours = {node.name: tuple(map(repr, node.call.results)) for node in graph.nodes if node.call}
    for name in dict.fromkeys([*ours, *theirs]):
        if ours.get(name) != theirs.get(name):
            here, there = (" ".join(side.get(name, ["missing"])) for side in (ours, theirs))
            return f"the node {name} is {there} in the plan, and {here} in the model"
    return "the same operators have other constants or are wired otherwise"


def _generalized(decisions: Decisions, concrete: Graph, graph: Graph, lengths: Lengths) -> Decisions:
    """Decisions for `graph`, given those for it at `lengths`. Strategies are derived anew, or PlanError is raised."""
    twin = dict(zip(concrete.nodes, graph.nodes, strict=True))
    values = dict(zip(concrete.producer, graph.producer, strict=True))

    @functools.cache
    def part_of(whole: int, number: int) -> int:
        """A divisor of `whole` that is `number` at these lengths, if there is one."""
        result = 1
        for factor in () if divides(number, whole) else factors(whole):
            if number % lengths(factor) == 0:
                number, result = number // lengths(factor), result * factor
        return settled(number * result)  # type: ignore[no-any-return]

    def size_of(call: Call | None, split: Split) -> int:
        if call is None or (factor := rule_of(call).by_name.get(split.factor)) is None:
            raise PlanError(f"the factor {split.factor} exists only at some lengths")
        return settled(factor.size)  # type: ignore[no-any-return]

    def general(call: Call | None, split: Split) -> Split:
        return Split(split.factor, part_of(size_of(call, split), split.outer))

    def ends(node: Node, own: Strategy) -> Strategy | None:
        (layout,) = own.operands or own.results
        cuts = [
            (size, node.type.shape[p.dim])
            for p, size in zip(layout, decisions.mesh, strict=True)
            if isinstance(p, Shard)
        ]
        return own if all(divides(parts, whole) for parts, whole in cuts if is_symbolic(whole)) else None

    def strategy(node: Node, own: Strategy) -> Strategy:
        splits = tuple(split and general(node.call, split) for split in own.splits)
        if (found := split_call(node.call, splits, decisions.mesh) if node.call else ends(node, own)) is None:
            raise PlanError(f"{node.name} can be split so only at some lengths")
        return found

    def held(copy: Copy) -> Copy:
        shape = values[copy.value].type.shape
        layout = (Shard(p.dim, part_of(shape[p.dim], p.outer)) if isinstance(p, Shard) else p for p in copy.layout)
        return Copy(copy.region, values[copy.value], tuple(layout))

    def chunking(own: Chunking) -> Chunking:
        first, split = next(iter(own.splits.items()))
        size = part_of(size_of(twin[first].call, split), own.size)
        splits = {twin[node]: general(twin[node].call, split) for node, split in own.splits.items()}
        return Chunking(own.phase, size, own.width, splits, -(-own.size // own.width))

    return replace(
        decisions,
        strategies={twin[node]: strategy(twin[node], own) for node, own in decisions.strategies.items()},
        recompute=frozenset(map(twin.__getitem__, decisions.recompute)),
        held=frozenset(map(held, decisions.held)),
        chunkings=tuple(map(chunking, decisions.chunkings)),
    )
