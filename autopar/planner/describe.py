"""Writing decisions down as the entries of a plan, which go by name. `bind` is the way back."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from autopar.analysis.cost import Costs, flops
from autopar.analysis.memory import Footprint
from autopar.analysis.regions import repeats
from autopar.analysis.rules import find_rule
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.host import outline_of
from autopar.analysis.strategies import tied_to
from autopar.frontend.data_dependent.guards import Guard
from autopar.ir.decisions import Decisions, Offload, Strategy
from autopar.ir.graph import Graph, Node, Role, TensorType
from autopar.ir.layout import replicated, show_layout
from autopar.ir.mesh import with_stages
from autopar.ir.plan import (
    AlternativeEntry,
    ChunkEntry,
    CollectiveEntry,
    ExpertsEntry,
    HeldEntry,
    MeshEntry,
    NodeEntry,
    OffloadEntry,
    ParameterEntry,
    PipelineEntry,
    PlainEntry,
    Prediction,
    RegionEntry,
    StageEntry,
    TensorEntry,
)
from autopar.ops import host
from autopar.planner.alternatives import alternatives
from autopar.planner.evaluator import Evaluation
from autopar.planner.plan import Plan
from autopar.schedule.instructions import Convert, Run, Schedule
from autopar.schedule.lower import lower
from autopar.schedule.timing import Timing

Pricing = Callable[[Sequence[Node]], Mapping[Node, Sequence[tuple[Strategy, float]]]]
"""Gives the alternatives of nodes."""


def describe(evaluation: Evaluation) -> Plan:
    """The plan that records an evaluation's decisions and predictions."""
    evaluator, decisions = evaluation.evaluator, evaluation.decisions
    timing, footprint = evaluation.timing, evaluation.footprint
    traced, constraints, problem = evaluator.traced, evaluator.constraints, evaluator.problem
    graph, costs, schedule = problem.graph, problem.costs, lower(problem.graph, decisions)
    return Plan(
        MeshEntry(with_stages(problem.mesh, problem.stages)),
        traced.model,
        traced.inputs,
        constraints.options,
        constraints.hardware,
        predict(timing, footprint, constraints.cap, evaluation.solution.gap, problem.stages),
        traced.decomposed,
        dict(Counter(n.call.name for n in graph.nodes if n.call and n.results and not find_rule(n.call))),
        parameter_entries(graph, decisions, traced.unpacked),
        tuple(region_entries(schedule, costs, partial(alternatives, problem, decisions))),
        decisions.overlap,
        boundary=boundary_entries(graph, decisions),
        plain=tuple(plain_entries(graph, decisions, costs, traced.capture.guards)),
        experts=tuple(experts_entries(schedule, costs)),
        stages=problem.stages,
        microbatches=problem.microbatches,
        pipeline=pipeline_entry(schedule, timing, footprint, evaluator.least_regions),
        compressed=tuple(sorted(decisions.compression.axes)) if decisions.compression else (),
        offload=offload_entry(decisions.offload, footprint),
    )


def tensor_entry(type: TensorType) -> TensorEntry:
    return TensorEntry(type.shape, str(type.dtype).removeprefix("torch."))


def parameter_entries(graph: Graph, decisions: Decisions, unpacked: Mapping[str, int]) -> dict[str, ParameterEntry]:
    entries = {}
    for node in graph.parameters.values():
        entry, layout = tensor_entry(node.results[0].type), decisions.strategies[node].results[0]
        entries[node.name] = ParameterEntry(entry.shape, entry.dtype, show_layout(layout), unpacked.get(node.name))
    return entries


def boundary_entries(graph: Graph, decisions: Decisions) -> dict[str, str]:
    ends = ((node, decisions.strategies[node]) for node in graph.nodes if node.role in (Role.INPUT, Role.OUTPUT))
    layouts = {node.name: (strategy.results or strategy.operands)[0] for node, strategy in ends}
    return {name: show_layout(layout) for name, layout in layouts.items() if layout != replicated(decisions.mesh)}


def plain_entries(graph: Graph, decisions: Decisions, costs: Costs, guards: Sequence[Guard]) -> Iterator[PlainEntry]:
    reasons = {guard.call.function.name: guard.call.reason for guard in guards if guard.call}
    found: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.call and node.call.op in host.FUNCTIONS:
            found.setdefault(outline_of(node.call).name, []).append(node)
    for name, nodes in found.items():
        seconds = sum(costs.compute(node, decisions.strategies[node]) for node in nodes)
        is_split = any(any(decisions.strategies[node].splits) for node in nodes)
        yield PlainEntry(name, str(reasons[name]), sum(map(graph.is_forward, nodes)), rounded(seconds), is_split)


def experts_entries(schedule: Schedule, costs: Costs) -> Iterator[ExpertsEntry]:
    sent: dict[Node, float] = {}
    count = len(split.sizes) if (split := schedule.graph.microbatches) else 1
    for run in (each for phase in schedule.order for each in phase if isinstance(each, Run) and is_experts(each.node)):
        layer = tied_to(schedule.graph, run.node) or run.node
        if layer is run.node and layer in sent and run.outputs[0] not in schedule.readers:
            continue  # backward recomputes it, and no token travels for that
        sent[layer] = sent.get(layer, 0) + count * sum(
            traffic.bytes for traffic, *_ in costs.traffic(run.node, run.strategy)
        )
    for node, size in sent.items():
        assert node.call is not None
        splits = schedule.decisions.strategies[node].factors
        yield ExpertsEntry(node.module or node.name, node.call.named["up"].shape[0], splits, int(size))


def region_entries(schedule: Schedule, costs: Costs, priced: Pricing) -> Iterator[RegionEntry]:
    """Only what the schedule really recomputes and holds is listed."""
    graph, decisions, instructions = schedule.graph, schedule.decisions, schedule.order
    like = {index: group[0] for group in repeats(graph, decisions.strategies) for index in group}
    others = priced([node for index in sorted(set(like.values())) for node in graph.regions[index].nodes if node.call])
    for index, region in enumerate(graph.regions):
        early, late = instructions[index], instructions[graph.mirror(index)]
        again = {instruction.node for instruction in late if isinstance(instruction, Run)}
        read_late = {local for instruction in late for local in instruction.inputs}
        held = [
            instruction.outputs[0]
            for instruction in early
            if isinstance(instruction, Convert) and instruction.outputs[0] in read_late
        ]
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
                    c.phase != index, c.size, c.width, {x.name: str(s) for x, s in c.splits.items()}, c.staggered
                )
                for c in decisions.chunkings
                if c.phase in (index, graph.mirror(index))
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
        rounded(costs.compute(node, strategy)),
        tuple(AlternativeEntry(str(other), rounded(seconds)) for other, seconds in others if len(others) > 1),
    )


def predict(timing: Timing, footprint: Footprint, cap: int, gap: float, stages: int) -> Prediction:
    first = int(stages > 1)  # of a stage's axes
    collectives = tuple(
        CollectiveEntry(
            kind, first + axis, len(calls), int(sum(sent for sent, _ in calls)), rounded(sum(s for _, s in calls))
        )
        for (kind, axis), calls in sorted(timing.collectives.items())
    )
    times = {kind: rounded(seconds) for kind, seconds in timing.kinds.items()}
    return Prediction(
        rounded(timing.total),
        footprint.peak,
        cap,
        times,
        footprint.kinds,
        collectives,
        round(gap, 4),
        footprint.phases,
    )


def pipeline_entry(schedule: Schedule, timing: Timing, footprint: Footprint, regions: int) -> PipelineEntry | None:
    pipeline, split = schedule.decisions.pipeline, schedule.graph.microbatches
    if pipeline is None or split is None:
        return None
    stages = []
    for peak, actions in zip(footprint.stages, timing.actions, strict=True):
        shown = [(x, start, end) for x, start, end in actions if end > start and x.task.computation in "FBW"]
        work = "".join("O" if action.microbatch < 0 else action.task.computation for action, _, _ in shown)
        starts, ends = (tuple(float(f"{each[side]:.5g}") for each in shown) for side in (1, 2))
        stages.append(StageEntry(peak, work, starts, ends))
    owners = dict(pipeline.owners)
    return PipelineEntry(
        pipeline.schedule,
        pipeline.passes.value,
        split.sizes,
        pipeline.virtual_stages,
        owners,
        split.holds_weights,
        regions,
        tuple(stages),
    )


def offload_entry(offload: Offload, footprint: Footprint) -> OffloadEntry | None:
    names = (tuple(sorted(each)) for each in (offload.optimizer, offload.parameters))
    numbers = (tuple(sorted(each)) for each in (offload.activations, offload.quiet))
    return OffloadEntry(*names, *numbers, footprint.host) if offload else None  # type: ignore[arg-type, call-arg]


def rounded(seconds: float) -> float:
    """Sums differ in their last bits between Python versions, and plans should not."""
    return float(f"{seconds:.9g}")
