"""A schedule as a row of calls to traced code. Equal stages share theirs."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from autopar.analysis.loops import Loop, with_loops
from autopar.analysis.overlap import Exchange, Overlapped, Phase, with_overlap
from autopar.analysis.schedule import Convert, Instruction, Local, Schedule, Zeros, is_sink, is_source, structure
from autopar.codegen.chunks import LoopCode, trace_loop
from autopar.codegen.collectives import converted, converted_together
from autopar.codegen.local import read, run
from autopar.codegen.phases import cut_at_waits
from autopar.codegen.tracing import Code, Spec, fakes, trace
from autopar.codegen.transport import Place
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, TensorType, Value
from autopar.ir.layout import Shape, local_shape
from autopar.ir.sizes import settled


@dataclass(frozen=True)
class Segment:
    """A loop, a phase of an exchange, or what a stage does between such things."""

    stage: int
    code: Code | LoopCode
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]


class Emitter:
    """Remembers what it has traced, as the solver asks for many schedules that differ little."""

    def __init__(self, graph: Graph, place: Place, backend: str) -> None:
        self._graph, self._place, self._fuses = graph, place, backend == "inductor"
        self._traced: dict[Hashable, tuple[list[Code | LoopCode], list[tuple[int, ...]]]] = {}

    def emit(self, steps: Schedule, decisions: Decisions) -> tuple[list[Segment], list[Segment]]:
        """The forward and the backward pass."""
        looped, middle = with_loops(steps, decisions), len(self._graph.regions)
        readers = Counter(local for stage in looped for step in stage for local in step.inputs)
        stages = with_overlap(looped, self._graph, decisions.mesh) if decisions.overlap else looped
        segments = list(self._segments(stages, readers, decisions.overlap))
        early, late = [s for s in segments if s.stage < middle], [s for s in segments if s.stage >= middle]
        for span in decisions.replays:
            late = _replayed(late, [s for s in early if s.stage in span], self._graph.mirror(span.stop))
        return early, late

    def _segments(self, stages: Sequence[Overlapped], readers: Counter[Local], overlap: bool) -> Iterator[Segment]:
        strides: dict[Local, tuple[int, ...]] = {}
        unfinished: dict[Exchange, list[tuple[Any, ...]]] = {}
        for index, steps in _divided(stages):
            if not isinstance(phase := steps[0], Phase):
                yield Segment(index, *self._parts(index, steps, readers, strides, overlap)[0])
                continue
            if not phase.index:
                unfinished[phase.exchange] = self._parts(
                    index, phase.exchange.steps, readers, strides, overlap, phase.exchange
                )
            yield Segment(index, *unfinished[phase.exchange][phase.index])

    def _parts(
        self,
        stage: int,
        steps: Sequence[Any],
        readers: Counter[Local],
        strides: dict[Local, tuple[int, ...]],
        overlap: bool,
        exchange: Exchange | None = None,
    ) -> list[tuple[Any, ...]]:
        """The code, inputs and outputs of each phase of an exchange, or else of the whole."""
        made = {local: step for step in steps for local in step.outputs}
        here = Counter(local for step in steps for local in step.inputs)
        inputs = {x: (self._shape(x), strides.get(x), x.value.type.dtype) for x in here if x not in made}
        outputs = tuple(x for x, maker in made.items() if is_sink(maker) or readers[x] > here[x])
        # What a sink returns is the caller's to change, so nothing else may share its memory.
        shared = {x for step in steps if is_sink(step) for x in step.inputs if readers[x] > 1 or x not in made}
        donated = {x for x in inputs if exchange and readers[x] == 1 and self._is_gradient(x)}
        roles = ((x in outputs, x in shared, x in donated) for x in (*inputs, *made))
        fills = overlap and any(isinstance(step, Convert) for step in steps)
        key = (_structure(steps), exchange is None, fills, *inputs.values(), *roles)
        if key not in self._traced:
            name = self._name(stage)
            if isinstance(steps[0], Loop):
                codes: list[Any] = [trace_loop(f"{name}-loop", steps[0], inputs, outputs, self._place, self._fuses)]
            elif exchange:
                code = self._trace_exchange(name, exchange, inputs, outputs, shared, donated)
                parts = cut_at_waits(code.module.graph, exchange.rounds)
                codes = [Code(f"{code.name}-{phase}", part) for phase, part in enumerate(parts)]
            else:
                codes = [self._trace(name, steps, inputs, outputs, shared, fills)]
            self._traced[key] = codes, [tuple(map(settled, output.stride())) for output in codes[-1].outputs]
        codes, output_strides = self._traced[key]
        strides.update(zip(outputs, output_strides, strict=True))
        passed = (tuple(Local(Value("in flight", TensorType.of(x)), ()) for x in code.outputs) for code in codes[:-1])
        wires = [tuple(inputs), *passed, outputs]
        return list(zip(codes, wires, wires[1:], strict=False))

    def _is_gradient(self, local: Local) -> bool:
        """What forward keeps may be read again by a second backward pass."""
        producer = self._graph.producer[local.value]
        return producer.call is not None and not self._graph.is_forward(producer)

    def _name(self, stage: int) -> str:
        region = self._graph.regions[self._graph.region_at(stage)]
        return f"{region.name} {'forward' if stage < len(self._graph.regions) else 'backward'}"

    def _shape(self, local: Local) -> Shape:
        return local_shape(local.value.type.shape, local.layout, self._place.mesh, self._place.coordinate)

    def _trace(
        self,
        name: str,
        steps: Sequence[Any],
        inputs: dict[Local, Spec],
        outputs: Sequence[Local],
        shared: set[Local],
        fills: bool,
    ) -> Code:
        def segment(*tensors: Tensor) -> dict[Local, Tensor]:
            return self._execute(steps, dict(zip(inputs, tensors, strict=True)), shared)

        return trace(name, segment, fakes(list(inputs.values())), outputs, self._place.device, self._fuses, fills=fills)

    def _trace_exchange(
        self,
        name: str,
        exchange: Exchange,
        inputs: dict[Local, Spec],
        outputs: Sequence[Local],
        shared: set[Local],
        donated: set[Local],
    ) -> Code:
        def segment(*tensors: Tensor) -> dict[Local, Tensor]:
            found = dict(zip(inputs, tensors, strict=True))
            for is_conversion, run_of_steps in groupby(exchange.steps, lambda step: isinstance(step, Convert)):
                steps = list(run_of_steps)
                if not is_conversion:
                    self._execute(steps, found, shared)
                    continue
                pairs = [(*step.inputs, *step.outputs) for step in steps]
                wanted = [(found[a], a.value.type.shape, a.layout, b.layout) for a, b in pairs]
                found.update(zip((b for _, b in pairs), converted_together(wanted, self._place), strict=True))
            return found

        kind = "reduce" if is_sink(exchange.steps[-1]) else "gather"
        given = [index for index, local in enumerate(inputs) if local in donated]
        return trace(f"{name}-{kind}", segment, fakes(list(inputs.values())), outputs, self._place.device, False, given)

    def _execute(
        self, steps: Sequence[Instruction], found: dict[Local, Tensor], shared: set[Local]
    ) -> dict[Local, Tensor]:
        for step in steps:
            results = self._results(step, [found[x] for x in step.inputs], not shared.isdisjoint(step.inputs))
            found.update(zip(step.outputs, results, strict=True))
        return found

    def _results(self, step: Instruction, tensors: list[Tensor], is_shared: bool) -> list[Tensor]:
        if isinstance(step, Zeros):
            return [torch.zeros(self._shape(x), dtype=x.value.type.dtype, device="cpu") for x in step.outputs]
        if isinstance(step, Convert):
            (source,), (target,) = step.inputs, step.outputs
            return [converted(tensors[0], source.value.type.shape, source.layout, target.layout, self._place)]
        layouts = step.strategy.operands
        operands = [read(*triple, self._place) for triple in zip(tensors, step.node.uses, layouts, strict=True)]
        if step.node.call:
            return run(step.node.call, operands, layouts, step.strategy.results, self._place)
        (x,) = operands
        return [x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()]


def needed_before(segments: Sequence[Segment], results: Sequence[Local] = ()) -> set[Local]:
    """What must be alive before the first segment."""
    alive = set(results)
    for segment in reversed(segments):
        alive.difference_update(segment.outputs)
        alive.update(segment.inputs)
    return alive


def alive_after(segments: Sequence[Segment], results: Sequence[Local]) -> list[set[Local]]:
    """For each segment, those of its inputs and outputs that something later needs."""
    alive, found = set(results), []
    for segment in reversed(segments):
        found.append(alive.intersection((*segment.inputs, *segment.outputs)))
        alive.difference_update(segment.outputs)
        alive.update(segment.inputs)
    return found[::-1]


def _replayed(late: list[Segment], again: Sequence[Segment], stage: int) -> list[Segment]:
    """The backward pass with those of `again` that it has a use for, just before `stage`."""
    at = next((index for index, segment in enumerate(late) if segment.stage >= stage), len(late))
    needed, replay = needed_before(late[at:]), []
    for segment in reversed(again):
        if not needed.isdisjoint(segment.outputs):
            needed.update(segment.inputs)
            replay.append(segment)
    return [*late[:at], *reversed(replay), *late[at:]]


def _divided(stages: Sequence[Overlapped]) -> Iterator[tuple[int, Overlapped]]:
    for index, stage in enumerate(stages):
        steps = (step for step in stage if not is_source(step))
        for _, run_of_steps in groupby(steps, key=lambda step: step if isinstance(step, Loop | Phase) else None):
            yield index, list(run_of_steps)


def _structure(steps: Sequence[Any]) -> Hashable:
    if isinstance(loop := steps[0], Loop):
        return loop.size, loop.width, loop.turns, structure(loop.body), *loop.strategies.values()
    return structure(steps)
