"""Turning a plan, which goes by name, into decisions about the nodes of a graph."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from autopar.analysis.rules import rule_of
from autopar.analysis.strategies import split_call
from autopar.errors import PlanError
from autopar.ir.decisions import (
    Chunking,
    Compression,
    Copy,
    Decisions,
    Offload,
    Passes,
    Pipeline,
    Split,
    Splits,
    Strategy,
)
from autopar.ir.graph import Call, Graph, Node, Role, TensorType, Value
from autopar.ir.layout import Layout, Shard, parse_layout
from autopar.ir.plan import ModelEntry, NodeEntry, PlanData
from autopar.ir.sizes import Lengths, divides, factors, is_symbolic, settled
from autopar.passes.specialize import specialize
from autopar.planner.transfer import transfer

_UNKNOWN_TYPE = TensorType((), torch.uint8)


def check_parameters(plan: PlanData, types: Mapping[str, TensorType]) -> None:
    """Raises PlanError unless the plan's parameters have these names and types."""
    for name in dict.fromkeys([*types, *plan.parameters]):
        ours, theirs = types.get(name), plan.parameters.get(name)
        if str(ours) != str(theirs):
            raise PlanError(
                f"the plan is for another model: the parameter {name} is {theirs or 'missing'} in the plan, and"
                f" {ours or 'missing'} in the model"
            )


def check_graph(plan: PlanData, graph: Graph) -> None:
    """Raises PlanError unless the plan was made for this very graph."""
    if plan.model.fingerprint != graph.fingerprint:
        raise PlanError(
            f"the plan is for another model, or other versions of its libraries: {_difference(plan, graph)}"
        )


def is_from_another_tracer(plan: PlanData, model: ModelEntry, graph: Graph) -> bool:
    """Whether the tracer's version can explain that the plan's graph is not this one.

    It can give a model other operators, but not another class, nor a submodule that had no work before.
    """
    theirs = {node.name.rpartition(":")[0] for region in plan.regions for node in region.nodes}
    ours = {node.name.rpartition(":")[0] for node in graph.nodes if node.call}
    return plan.model.tracer != model.tracer and plan.model.name == model.name and ours - {""} <= theirs


def bind(plan: PlanData, graph: Graph, lengths: Lengths | None = None) -> Decisions:
    """The plan's decisions for `graph`, which must be the very graph that it was made for, or PlanError is raised.

    With microbatches, that is `Traced.graph_for(plan)`. If it is symbolic, the plan is for it at these `lengths`.
    Every strategy is derived anew from its operator's rule, so no edit to a plan can change what the model computes.
    """
    if lengths is not None:
        concrete = specialize(graph, lengths)
        if split := concrete.microbatches:  # the caller has compared the whole graphs
            concrete = replace(concrete, microbatches=replace(split, fingerprint=plan.model.fingerprint))
        return _generalized(bind(plan, concrete), concrete, graph, lengths)
    check_graph(plan, graph)
    decisions = transfer(unbound(plan), graph)
    _check_nothing_lost(plan, decisions, graph)
    return decisions


def unbound(plan: PlanData) -> Decisions:
    """A plan's decisions, ready for `transfer`. They are about stand-ins, which have only the nodes' names."""
    nodes, strategies, held, loops, replays = {}, {}, set(), [], []
    for name, layout in _layouts(plan).items():
        strategies[Node(name, Role.INPUT)] = Strategy((), (), (layout,))
    for index, region in enumerate(plan.regions):
        for entry in region.nodes:
            node = nodes[entry.name] = Node(entry.name, Role.COMPUTE)
            strategies[node] = Strategy(_splits(entry), (), ())
        held |= {Copy(index, Value(x.value, _UNKNOWN_TYPE), parse_layout(x.layout)) for x in region.held}
        for chunk in region.chunks:
            phase = 2 * len(plan.regions) - 1 - index if chunk.backward else index
            splits = {nodes[x.name]: Split.parse(chunk.splits[x.name]) for x in region.nodes if x.name in chunk.splits}
            loops.append(Chunking(phase, chunk.size, chunk.width, splits, staggered=chunk.staggered))
        if region.replay:
            replays.append(range(index, index + region.replay))
    recompute = frozenset(nodes[name] for region in plan.regions for name in region.recompute)
    kind = plan.options.compress
    return Decisions(
        plan.stage_mesh,
        strategies,
        recompute,
        frozenset(held),
        tuple(loops),
        plan.overlap,
        tuple(replays),
        pipeline=_pipeline(plan),
        offload=_offload(plan),
        compression=Compression(kind, frozenset(plan.compressed)) if kind and plan.compressed else None,
    ).deferring(plan.options.accumulate)


def _layouts(plan: PlanData) -> dict[str, Layout]:
    """Of the parameters, and of the inputs and outputs that are not replicated."""
    texts = plan.boundary | {name: entry.layout for name, entry in plan.parameters.items()}
    return {name: parse_layout(text) for name, text in texts.items()}


def _splits(entry: NodeEntry) -> Splits:
    return tuple(None if text is None else Split.parse(text) for text in entry.splits)


def _offload(plan: PlanData) -> Offload:
    if (entry := plan.offload) is None:
        return Offload()
    return Offload(
        frozenset(entry.optimizer), frozenset(entry.parameters), frozenset(entry.activations), frozenset(entry.quiet)
    )


def _pipeline(plan: PlanData) -> Pipeline | None:
    if (entry := plan.pipeline) is None:
        return None
    return Pipeline(plan.stages, entry.spans, entry.homes, entry.schedule, Passes(entry.passes))


def _check_nothing_lost(plan: PlanData, decisions: Decisions, graph: Graph) -> None:
    """`transfer` leaves out what does not hold. On the plan's own graph, that means that the file was damaged."""
    entries, layouts = {node.name: node for region in plan.regions for node in region.nodes}, _layouts(plan)
    for node, strategy in decisions.strategies.items():
        if node.call:
            entry = entries.get(node.name)
            is_kept = entry and (strategy.splits, str(strategy)) == (_splits(entry), entry.strategy)
        else:
            (layout,) = strategy.results or strategy.operands
            is_kept = layout == layouts.get(graph.leader_of(node).name, layout)
        if not is_kept:
            raise PlanError(f"the plan is damaged: it has no valid strategy for {node.name}")
    held = {entry.value for region in plan.regions for entry in region.held}
    if unknown := held - {value.name for value in graph.producer}:
        raise PlanError(f"the plan is damaged: it holds {min(unknown)}, which the model does not compute")


def _difference(plan: PlanData, graph: Graph) -> str:
    """The first node in which the plan's graph differs from this one."""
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
        return replace(own, size=size, splits=splits, turns=-(-own.size // own.width))

    return replace(
        decisions,
        strategies={twin[node]: strategy(twin[node], own) for node, own in decisions.strategies.items()},
        recompute=frozenset(map(twin.__getitem__, decisions.recompute)),
        held=frozenset(map(held, decisions.held)),
        chunkings=tuple(map(chunking, decisions.chunkings)),
    )
