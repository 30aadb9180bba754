"""A schedule as a row of calls to traced code. Equal stages share theirs."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from autopar.analysis.loops import Loop, Looped
from autopar.analysis.schedule import Convert, Instruction, Local, Zeros, is_sink, is_source, structure
from autopar.codegen.chunks import LoopCode, trace_loop
from autopar.codegen.collectives import Place, converted
from autopar.codegen.local import read, run
from autopar.codegen.tracing import Code, Spec, fakes, trace
from autopar.ir.graph import Graph
from autopar.ir.layout import Shape, local_shape


@dataclass(frozen=True)
class Segment:
    """A loop, or what a stage does before, between or after its loops."""

    stage: int
    code: Code | LoopCode
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]


class Emitter:
    """Remembers what it has traced, as the solver asks for many schedules that differ little."""

    def __init__(self, graph: Graph, place: Place) -> None:
        self._graph = graph
        self._place = place
        self._traced: dict[Hashable, tuple[Code | LoopCode, list[tuple[int, ...]]]] = {}

    def emit(self, stages: Sequence[Looped]) -> list[Segment]:
        readers = Counter(local for stage in stages for step in stage for local in step.inputs)
        strides: dict[Local, tuple[int, ...]] = {}
        segments = []
        for index, steps in _divided(stages):
            made = {local: step for step in steps for local in step.outputs}
            here = Counter(local for step in steps for local in step.inputs)
            inputs = {x: (self._shape(x), strides.get(x), x.value.type.dtype) for x in here if x not in made}
            outputs = tuple(x for x, maker in made.items() if is_sink(maker) or readers[x] > here[x])
            # What a sink returns is the caller's to change, so nothing else may share its memory.
            shared = {x for step in steps if is_sink(step) for x in step.inputs if readers[x] > 1 or x not in made}
            key = (_structure(steps), *inputs.values(), *((x in outputs, x in shared) for x in (*inputs, *made)))
            if key not in self._traced:
                code = self._trace(self._name(index), steps, inputs, outputs, shared)
                self._traced[key] = code, [output.stride() for output in code.outputs]
            strides.update(zip(outputs, self._traced[key][1], strict=True))
            segments.append(Segment(index, self._traced[key][0], tuple(inputs), outputs))
        return segments

    def _name(self, stage: int) -> str:
        region = self._graph.regions[min(stage, self._graph.mirror(stage))]
        return f"{region.name} {'forward' if stage < len(self._graph.regions) else 'backward'}"

    def _shape(self, local: Local) -> Shape:
        return local_shape(local.value.type.shape, local.layout, self._place.mesh, self._place.coordinate)

    def _trace(
        self, name: str, steps: Sequence[Any], inputs: dict[Local, Spec], outputs: Sequence[Local], shared: set[Local]
    ) -> Code | LoopCode:
        if isinstance(steps[0], Loop):
            return trace_loop(f"{name}-loop", steps[0], inputs, outputs, self._place)

        def segment(*tensors: Tensor) -> dict[Local, Tensor]:
            found = dict(zip(inputs, tensors, strict=True))
            for step in steps:
                results = self._execute(step, [found[x] for x in step.inputs], not shared.isdisjoint(step.inputs))
                found.update(zip(step.outputs, results, strict=True))
            return found

        return trace(name, segment, fakes(list(inputs.values())), outputs)

    def _execute(self, step: Instruction, tensors: list[Tensor], is_shared: bool) -> list[Tensor]:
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


def _divided(stages: Sequence[Looped]) -> Iterator[tuple[int, Looped]]:
    for index, stage in enumerate(stages):
        steps = (step for step in stage if not is_source(step))
        for _, run_of_steps in groupby(steps, key=lambda step: step if isinstance(step, Loop) else None):
            yield index, list(run_of_steps)


def _structure(steps: Sequence[Any]) -> Hashable:
    if isinstance(loop := steps[0], Loop):
        return loop.size, loop.width, structure(loop.body), *loop.strategies.values()
    return structure(steps)
