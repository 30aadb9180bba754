"""Taking the collectives of parameters and gradients out of a stage, to run beside its neighbours.

A stage's gathers, and its gradient reductions, are each one *exchange*. An exchange goes in rounds, one for each mesh
axis that it crosses. Its phases lie a stage apart: each waits for one round and starts the next.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from autopar.analysis.conversions import convert
from autopar.analysis.loops import Loop, Looped
from autopar.analysis.schedule import Convert, Instruction, Local, Run
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ir.layout import Layout, P, R
from autopar.ir.mesh import Mesh


@dataclass(frozen=True, eq=False)
class Exchange:
    steps: tuple[Run | Convert, ...]
    """Casts, then conversions, then sinks."""
    rounds: int


@dataclass(frozen=True)
class Phase:
    exchange: Exchange
    index: int


Overlapped = Sequence[Instruction | Loop | Phase]


def is_cast(node: Node) -> bool:
    return node.call is not None and node.call.op == torch.ops.aten._to_copy.default


def weights(graph: Graph) -> dict[Value, Node]:
    """Parameters and their casts, each with its parameter."""
    found = {node.results[0]: node for node in graph.parameters.values()}
    for node in filter(is_cast, graph.nodes):
        if node.uses[0].value in found:
            found[node.results[0]] = found[node.uses[0].value]
    return found


def exchanged(graph: Graph) -> frozenset[Value]:
    """The values whose conversions an exchange can take."""
    return frozenset((*weights(graph), *(value for value in graph.consumers if is_gradient(graph, value))))


def is_gradient(graph: Graph, value: Value) -> bool:
    return {reader.role for reader in graph.consumers[value]} == {Role.GRADIENT}


def unreduced(made: Layout, wanted: Layout) -> Layout:
    """`wanted`, but still partial on each axis where that saves an all-reduce."""
    return tuple(P if (old, new) == (P, R) else new for old, new in zip(made, wanted, strict=True))


def without_all_reduces(graph: Graph, decisions: Decisions) -> Decisions:
    """For gradient accumulation, which reduces once at the end."""
    strategies = dict(decisions.strategies)
    for node in (node for node in graph.nodes if node.role is Role.GRADIENT and graph.parameter_of(node)):
        maker = graph.producer[value := node.uses[0].value]
        made, (wanted,) = strategies[maker].results[maker.results.index(value)], strategies[node].operands
        strategies[node] = replace(strategies[node], operands=(unreduced(made, wanted),))
    return replace(decisions, strategies=strategies)


def with_overlap(stages: Sequence[Looped], graph: Graph, mesh: Mesh) -> list[Overlapped]:
    middle, cast_weights = len(graph.regions), weights(graph)
    readers = Counter(local for stage in stages for step in stage for local in step.inputs)
    from_forward = {local for stage in stages[:middle] for step in stage for local in step.outputs}
    before: list[list[Phase]] = [[] for _ in stages]
    after: list[list[Phase]] = [[] for _ in stages]
    rest = []
    for index, stage in enumerate(stages):
        first, last = (0, middle - 1) if index < middle else (middle, len(stages) - 1)
        ready = from_forward if index >= middle else set()
        gathers = _exchange([*_gathers(stage, graph, cast_weights, ready, mesh)], mesh)
        reductions = _exchange([*_reductions(stage, readers, mesh)], mesh)
        for phase in range(gathers.rounds + 1 if gathers.steps else 0):
            before[max(first, index - gathers.rounds + phase)].append(Phase(gathers, phase))
        for phase in range(reductions.rounds + 1 if reductions.steps else 0):
            after[min(last, index + phase)].append(Phase(reductions, phase))
        moved = set(map(id, (*gathers.steps, *reductions.steps)))
        rest.append([step for step in stage if id(step) not in moved])
    return [[*early, *steps, *late] for early, steps, late in zip(before, rest, after, strict=True)]


def rounds_of(step: Run | Convert, mesh: Mesh) -> int:
    if not isinstance(step, Convert):
        return 0
    (source,), (target,) = step.inputs, step.outputs
    return sum(s.move.is_collective for s in convert(source.value.type.shape, source.layout, target.layout, mesh))


def _exchange(steps: Sequence[Run | Convert], mesh: Mesh) -> Exchange:
    ordered = sorted(dict.fromkeys(steps), key=lambda s: 1 if isinstance(s, Convert) else 0 if s.node.call else 2)
    return Exchange(tuple(ordered), max((rounds_of(step, mesh) for step in steps), default=0))


def _gathers(
    stage: Looped, graph: Graph, cast_weights: dict[Value, Node], ready: set[Local], mesh: Mesh
) -> Iterator[Run | Convert]:
    converted = {step.outputs[0] for step in stage if isinstance(step, Convert)}
    casts = {step.outputs[0]: step for step in stage if isinstance(step, Run) and is_cast(step.node)}

    def is_stored(local: Local) -> bool:
        return local in ready or (graph.producer[local.value].role is Role.PARAMETER and local not in converted)

    for step in stage:
        if isinstance(step, Convert) and (source := step.inputs[0]).value in cast_weights and rounds_of(step, mesh):
            if is_stored(source):
                yield step
            elif source in casts and is_stored(casts[source].inputs[0]):
                yield from (casts[source], step)


def _reductions(stage: Looped, readers: Counter[Local], mesh: Mesh) -> Iterator[Run | Convert]:
    conversions = {step.outputs[0]: step for step in stage if isinstance(step, Convert) and rounds_of(step, mesh)}
    for step in stage:
        if isinstance(step, Run) and step.node.role is Role.GRADIENT:
            (local,) = step.inputs
            if local in conversions and readers[local] == 1:
                yield from (conversions[local], step)
