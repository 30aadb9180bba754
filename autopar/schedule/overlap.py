"""Overlapping communication with compute: gather weights a phase early, and reduce gradients during the next one.

    before:  gather 1, block 1, gather 2, block 2
    after:   start 1, start 2, wait 1, block 1, wait 2, block 2

A phase's gathers, and its gradient reductions, are each one `Exchange`. Its parts lie a phase apart.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from autopar.analysis.compression import as_sent
from autopar.analysis.conversions import convert
from autopar.analysis.weights import is_cast, weights
from autopar.ir.graph import Graph, Node, Role, Value, When
from autopar.ir.mesh import Mesh
from autopar.schedule.instructions import Accumulate, Convert, Exchange, ExchangePart, Instruction, Local, Loop, Run
from autopar.schedule.loops import Looped

Overlapped = Sequence[Instruction | Loop | ExchangePart]


def with_overlap(phases: Sequence[Looped], graph: Graph, mesh: Mesh, virtual_stages: Sequence[int]) -> list[Overlapped]:
    """The phases with their exchanges moved apart. Nothing leaves its pass, or its region's virtual stage."""
    middle, cast_weights = len(graph.regions), weights(graph)
    readers = Counter(local for phase in phases for instruction in phase for local in instruction.inputs)
    from_forward = {local for phase in phases[:middle] for instruction in phase for local in instruction.outputs}
    before: list[list[ExchangePart]] = [[] for _ in phases]
    after: list[list[ExchangePart | Accumulate]] = [[] for _ in phases]
    rest = []
    for _, run in groupby(range(len(phases)), lambda i: (i < middle, virtual_stages[graph.region_at(i)])):
        first, last = (indices := list(run))[0], indices[-1]
        for index in indices:
            phase, ready = phases[index], from_forward if index >= middle else set()
            gathers = _exchange([*_gathers(phase, graph, cast_weights, ready, mesh)], mesh)
            reduced = [*_reductions(phase, readers, mesh)]
            reductions = _exchange([each for each in reduced if not isinstance(each, Accumulate)], mesh)
            for part in range(gathers.rounds + 1 if gathers.instructions else 0):
                before[max(first, index - gathers.rounds + part)].append(ExchangePart(gathers, part))
            for part in range(reductions.rounds + 1 if reductions.instructions else 0):
                after[min(last, index + part)].append(ExchangePart(reductions, part))
            after[min(last, index + reductions.rounds)] += [each for each in reduced if isinstance(each, Accumulate)]
            moved = set(map(id, (*gathers.instructions, *reduced)))
            rest.append([instruction for instruction in phase if id(instruction) not in moved])
    return [[*early, *instructions, *late] for early, instructions, late in zip(before, rest, after, strict=True)]


def rounds_of(instruction: Run | Convert, mesh: Mesh) -> int:
    """How many collectives an instruction takes, one after another."""
    if not isinstance(instruction, Convert):
        return 0
    (source,), (target,) = instruction.inputs, instruction.outputs
    hops = convert((type := source.value.type).shape, source.layout, target.layout, mesh)
    return sum(sent.move.is_collective for hop in hops for _, sent in as_sent(type, hop, instruction.compression))


def _exchange(instructions: Sequence[Run | Convert], mesh: Mesh) -> Exchange:
    ordered = sorted(
        dict.fromkeys(instructions), key=lambda s: 1 if isinstance(s, Convert) else 0 if s.node.call else 2
    )
    return Exchange(tuple(ordered), max((rounds_of(instruction, mesh) for instruction in instructions), default=0))


def _gathers(
    phase: Looped, graph: Graph, cast_weights: dict[Value, Node], ready: set[Local], mesh: Mesh
) -> Iterator[Run | Convert]:
    converted = {instruction.outputs[0] for instruction in phase if isinstance(instruction, Convert)}
    casts = {
        instruction.outputs[0]: instruction
        for instruction in phase
        if isinstance(instruction, Run) and is_cast(instruction.node)
    }

    def is_stored(local: Local) -> bool:
        is_lasting = local in ready or local.when < When.EACH
        return is_lasting or (graph.producer[local.value].role is Role.PARAMETER and local not in converted)

    for instruction in phase:
        if (
            isinstance(instruction, Convert)
            and (source := instruction.inputs[0]).value in cast_weights
            and rounds_of(instruction, mesh)
        ):
            if is_stored(source):
                yield instruction
            elif source in casts and is_stored(casts[source].inputs[0]):
                yield from (casts[source], instruction)


def _reductions(phase: Looped, readers: Counter[Local], mesh: Mesh) -> Iterator[Run | Convert | Accumulate]:
    conversions = {
        instruction.outputs[0]: instruction
        for instruction in phase
        if isinstance(instruction, Convert) and rounds_of(instruction, mesh)
    }
    for instruction in phase:
        is_gradient = isinstance(instruction, Run) and instruction.node.role is Role.GRADIENT
        if isinstance(instruction, Run | Accumulate) and (is_gradient or isinstance(instruction, Accumulate)):
            local = instruction.inputs[-1]
            if local in conversions and readers[local] == 1:
                yield from (conversions[local], instruction)
