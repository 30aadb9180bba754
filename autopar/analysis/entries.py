"""Decisions, which are bound to a graph's nodes, to and from a plan's entries, which go by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from autopar.analysis.cost import Costs, flops
from autopar.analysis.memory import Footprint
from autopar.analysis.regions import repeats
from autopar.analysis.schedule import Convert, Run, schedule
from autopar.analysis.strategies import boundary, split_call, store
from autopar.analysis.timing import Timing
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Copy, Decisions, Split, Strategy
from autopar.ir.graph import Graph, Node, Role, TensorType
from autopar.ir.layout import parse_layout, show_layout, stored_dims
from autopar.ir.plan import (
    AlternativeEntry,
    ChunkEntry,
    CollectiveEntry,
    HeldEntry,
    NodeEntry,
    ParameterEntry,
    Plan,
    Prediction,
    RegionEntry,
    TensorEntry,
)

Pricing = Callable[[Sequence[Node]], Mapping[Node, Sequence[tuple[Strategy, float]]]]
"""Gives the alternatives of nodes."""


def tensor_entry(type: TensorType) -> TensorEntry:
    return TensorEntry(type.shape, str(type.dtype).removeprefix("torch."))


def parameter_entries(graph: Graph, decisions: Decisions) -> dict[str, ParameterEntry]:
    entries = {}
    for node in graph.parameters.values():
        entry, layout = tensor_entry(node.results[0].type), decisions.strategies[node].results[0]
        entries[node.name] = ParameterEntry(entry.shape, entry.dtype, show_layout(layout))
    return entries


def region_entries(graph: Graph, decisions: Decisions, costs: Costs, priced: Pricing) -> Iterator[RegionEntry]:
    """Only what the schedule really recomputes and holds is listed."""
    steps = schedule(graph, decisions)
    like = {index: group[0] for group in repeats(graph, decisions.strategies) for index in group}
    others = priced([node for index in sorted(set(like.values())) for node in graph.regions[index].nodes if node.call])
    for index, region in enumerate(graph.regions):
        early, late = steps[index], steps[graph.mirror(index)]
        again = {step.node for step in late if isinstance(step, Run)}
        read_late = {local for step in late for local in step.inputs}
        held = [step.outputs[0] for step in early if isinstance(step, Convert) and step.outputs[0] in read_late]
        yield RegionEntry(
            region.name,
            like[index],
            tuple(node.name for node in region.forward if node.role is Role.PARAMETER),
            tuple(
                _node_entry(node, decisions.strategies[node], costs, others.get(node, ()))
                for node in region.nodes
                if node.call
            ),
            tuple(node.name for node in region.forward if node in again),
            tuple(HeldEntry(local.value.name, show_layout(local.layout)) for local in held),
            tuple(
                ChunkEntry(
                    c.stage != index, c.size, c.width, {node.name: str(split) for node, split in c.splits.items()}
                )
                for c in decisions.chunkings
                if c.stage in (index, graph.mirror(index))
            ),
            max((len(span) for span in decisions.replays if span.start == index), default=0),
        )


def _node_entry(node: Node, strategy: Strategy, costs: Costs, others: Sequence[tuple[Strategy, float]]) -> NodeEntry:
    assert node.call is not None
    splits = tuple(str(split) if split else None for split in strategy.splits)
    moved = sum(type.nbytes for type in (*node.call.operands, *node.call.results))
    return NodeEntry(
        node.name,
        splits,
        str(strategy),
        tuple(map(repr, node.call.results)),
        flops(node.call),
        moved,
        node.line,
        _rounded(costs.compute(node, strategy)),
        tuple(AlternativeEntry(str(other), _rounded(seconds)) for other, seconds in others if len(others) > 1),
    )


def predict(timing: Timing, footprint: Footprint, cap: int, gap: float) -> Prediction:
    collectives = tuple(
        CollectiveEntry(kind, axis, len(calls), int(sum(sent for sent, _ in calls)), _rounded(sum(s for _, s in calls)))
        for (kind, axis), calls in sorted(timing.collectives.items())
    )
    times = {kind: _rounded(seconds) for kind, seconds in timing.kinds.items()}
    return Prediction(
        _rounded(timing.total),
        footprint.peak,
        cap,
        times,
        footprint.kinds,
        collectives,
        round(gap, 4),
        footprint.stages,
    )


def _rounded(seconds: float) -> float:
    """Sums differ in their last bits between Python versions, and plans should not."""
    return float(f"{seconds:.9g}")


def check_parameters(plan: Plan, types: Mapping[str, TensorType]) -> None:
    for name in dict.fromkeys([*types, *plan.parameters]):
        ours, theirs = types.get(name), plan.parameters.get(name)
        if str(ours) != str(theirs):
            raise PlanError(
                f"the plan is for another model: the parameter {name} is {theirs or 'missing'} in the plan, and"
                f" {ours or 'missing'} in the model"
            )


def bind(plan: Plan, graph: Graph) -> Decisions:
    """Every strategy is derived anew from its rule, so no edit to a plan can change what the model computes."""
    if plan.model.fingerprint != graph.fingerprint:
        raise PlanError(
            f"the plan is for another model, or other versions of its libraries: {_difference(plan, graph)}"
        )
    mesh = plan.mesh.shape
    entries = {node.name: node for region in plan.regions for node in region.nodes}
    strategies: dict[Node, Strategy] = {}
    for node in graph.nodes:
        parameter = node if node.role is Role.PARAMETER else graph.parameter_of(node)
        if node.call:
            found = _strategy(node, entries.get(node.name), plan)
        elif parameter:
            layout = parse_layout(plan.parameters[parameter.name].layout)
            is_storable = layout == store(parameter.results[0].type.shape, stored_dims(layout), mesh)
            found = boundary(node, mesh, layout) if is_storable else None
        else:
            found = boundary(node, mesh)
        if found is None:
            raise PlanError(f"the plan is damaged: it has no valid strategy for {node.name}")
        strategies[node] = found
    again = {name for region in plan.regions for name in region.recompute}
    values = {value.name: value for value in graph.producer}
    held = [(index, entry) for index, region in enumerate(plan.regions) for entry in region.held]
    if unknown := [entry.value for _, entry in held if entry.value not in values]:
        raise PlanError(f"the plan is damaged: it holds {unknown[0]}, which the model does not compute")
    copies = frozenset(Copy(index, values[entry.value], parse_layout(entry.layout)) for index, entry in held)
    recompute = frozenset(node for node in graph.nodes if node.call and node.name in again)
    replays = tuple(range(i, i + region.replay) for i, region in enumerate(plan.regions) if region.replay)
    return Decisions(mesh, strategies, recompute, copies, tuple(_chunkings(plan, graph)), plan.overlap, replays)


def _chunkings(plan: Plan, graph: Graph) -> Iterator[Chunking]:
    for index, (entry, region) in enumerate(zip(plan.regions, graph.regions, strict=False)):
        for chunk in entry.chunks:
            splits = {node: Split.parse(chunk.splits[node.name]) for node in region.nodes if node.name in chunk.splits}
            yield Chunking(graph.mirror(index) if chunk.backward else index, chunk.size, chunk.width, splits)


def _strategy(node: Node, entry: NodeEntry | None, plan: Plan) -> Strategy | None:
    if entry is None or node.call is None or len(entry.splits) != len(plan.mesh.shape):
        return None
    strategy = split_call(
        node.call, tuple(None if text is None else Split.parse(text) for text in entry.splits), plan.mesh.shape
    )
    return strategy if str(strategy) == entry.strategy else None


def _difference(plan: Plan, graph: Graph) -> str:
    theirs = {node.name: node.results for region in plan.regions for node in region.nodes}
    ours = {node.name: tuple(map(repr, node.call.results)) for node in graph.nodes if node.call}
    for name in dict.fromkeys([*ours, *theirs]):
        if ours.get(name) != theirs.get(name):
            here, there = (" ".join(side.get(name, ["missing"])) for side in (ours, theirs))
            return f"the node {name} is {there} in the plan, and {here} in the model"
    return "the same operators have other constants or are wired otherwise"
