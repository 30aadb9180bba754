"""Each stage of a schedule as a GraphModule. Equal stages share one."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.analysis.memory import Profile, profile
from autopar.analysis.schedule import Convert, Instruction, Local, Run, Schedule, Zeros, is_sink, is_source
from autopar.codegen.collectives import Place, converted
from autopar.codegen.local import read, run
from autopar.codegen.reshapes import merge_reshapes
from autopar.ir.graph import Graph
from autopar.ir.layout import Shape, local_shape

Strides = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Code:
    """A stage, traced on fake CPU tensors."""

    name: str
    module: fx.GraphModule

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [node.meta["val"] for node in self.module.graph.output_node().args[0]]  # type: ignore[union-attr]

    @cached_property
    def memory(self) -> Profile:
        return profile(self.module)


@dataclass(frozen=True)
class Stage:
    code: Code
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]


class Emitter:
    """Remembers what it has traced, as the solver asks for many schedules that differ little."""

    def __init__(self, graph: Graph, place: Place) -> None:
        self._graph = graph
        self._place = place
        self._traced: dict[Hashable, Code] = {}

    def emit(self, schedule: Schedule) -> list[Stage]:
        readers = Counter(local for stage in schedule for instruction in stage for local in instruction.inputs)
        strides: dict[Local, Strides] = {}
        stages = []
        for index, everything in enumerate(schedule):
            steps = [instruction for instruction in everything if not is_source(instruction)]
            made = {local: instruction for instruction in steps for local in instruction.outputs}
            here = Counter(local for instruction in steps for local in instruction.inputs)
            inputs = tuple(local for local in here if local not in made)
            outputs = tuple(local for local, maker in made.items() if is_sink(maker) or readers[local] > here[local])
            # What a sink returns is the caller's to change, so nothing else may share its memory.
            shared = {
                local for i in steps if is_sink(i) for local in i.inputs if readers[local] > 1 or local not in made
            }
            number = {local: i for i, local in enumerate((*inputs, *made))}
            key = (
                tuple((local.value.type, local.layout, strides.get(local)) for local in inputs),
                tuple((_action(i), *(number[local] for local in i.inputs)) for i in steps),
                tuple(number[local] for local in outputs),
                frozenset(number[local] for local in shared),
            )
            if key not in self._traced:
                fakes = self._fakes(inputs, strides)
                self._traced[key] = self._trace(
                    self._name(index), steps, dict(zip(inputs, fakes, strict=True)), outputs, shared
                )
            strides.update(zip(outputs, map(Tensor.stride, self._traced[key].outputs), strict=True))
            stages.append(Stage(self._traced[key], inputs, outputs))
        return stages

    def _name(self, stage: int) -> str:
        region = self._graph.regions[min(stage, self._graph.mirror(stage))]
        return f"{region.name} {'forward' if stage < len(self._graph.regions) else 'backward'}"

    def _shape(self, local: Local) -> Shape:
        return local_shape(local.value.type.shape, local.layout, self._place.mesh, self._place.coordinate)

    def _fakes(self, inputs: Sequence[Local], strides: dict[Local, Strides]) -> list[Tensor]:
        fakes = []
        with _torch.clean_slate(), _torch.FakeTensorMode(allow_non_fake_inputs=True):
            for local in inputs:
                shape = self._shape(local)
                stride = strides.get(local) or torch.empty(shape, device="cpu").stride()
                fakes.append(torch.empty_strided(shape, stride, dtype=local.value.type.dtype, device="cpu"))
        return fakes

    def _trace(
        self,
        name: str,
        steps: Sequence[Instruction],
        fakes: dict[Local, Tensor],
        outputs: Sequence[Local],
        shared: set[Local],
    ) -> Code:
        labels: dict[fx.Node, str] = {}

        def stage(*tensors: Tensor) -> list[Tensor]:
            found = dict(zip(fakes, tensors, strict=True))
            for step in steps:
                results = self._execute(
                    step, [found[local] for local in step.inputs], not shared.isdisjoint(step.inputs)
                )
                found.update(zip(step.outputs, results, strict=True))
            labels.update((_torch.node_of(tensor), local.value.name) for local, tensor in found.items())
            return [found[local] for local in outputs]

        with _torch.clean_slate():
            module = _torch.trace(stage, list(fakes.values()))
        for node, label in labels.items():
            node.meta["label"] = label
        merge_reshapes(module.graph)
        return Code(name, module)

    def _execute(self, step: Instruction, tensors: list[Tensor], is_shared: bool) -> list[Tensor]:
        if isinstance(step, Zeros):
            return [
                torch.zeros(self._shape(local), dtype=local.value.type.dtype, device="cpu") for local in step.outputs
            ]
        if isinstance(step, Convert):
            (source,), (target,) = step.inputs, step.outputs
            return [converted(tensors[0], source.value.type.shape, source.layout, target.layout, self._place)]
        layouts = step.strategy.operands
        operands = [read(*triple, self._place) for triple in zip(tensors, step.node.uses, layouts, strict=True)]
        if step.node.call:
            return run(step.node.call, operands, layouts, step.strategy.results, self._place)
        (x,) = operands
        return [x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()]


def _action(step: Instruction) -> Hashable:
    if isinstance(step, Run):
        return step.node.call, tuple(use.views for use in step.node.uses), step.strategy
    return tuple((local.value.type, local.layout) for local in step.outputs)
