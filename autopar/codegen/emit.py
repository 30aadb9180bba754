"""From a schedule to traced code for one device: a function for each segment. Equal segments share theirs."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise

import torch
from torch import Tensor

from autopar.analysis.cost import is_heavy, local_bytes
from autopar.analysis.rules.microbatches import is_marker
from autopar.codegen.chunks import LoopCode, trace_loop
from autopar.codegen.collectives import converted, converted_together
from autopar.codegen.fakes import Spec
from autopar.codegen.local import read, run
from autopar.codegen.notes import note_node
from autopar.codegen.peephole.reshapes import is_rows
from autopar.codegen.peephole.waits import cut_at_waits
from autopar.codegen.tracing import Code, Tracer
from autopar.codegen.transfers import TransferCode
from autopar.codegen.transport import Place, combine_into
from autopar.ir.graph import Graph, Role, TensorType, Value, When
from autopar.ir.layout import P, Shape, local_shape
from autopar.ir.sizes import hint, settled
from autopar.ops.microbatches import total
from autopar.schedule.instructions import (
    Accumulate,
    Convert,
    Exchange,
    ExchangePart,
    Instruction,
    Local,
    Loop,
    Schedule,
    Segment,
    TaskId,
    Transfer,
    Zeros,
    is_sink,
    structure,
)


@dataclass(frozen=True)
class _Made:
    """How a segment's output lies in memory. On a GPU, (batch, tokens, features) is passed on as a matrix."""

    spec: Spec
    is_trusted: bool
    """Whether the real tensor is sure to have those strides."""


class _Traced:
    """A segment's code, in parts if it is an exchange, with what they give."""

    def __init__(self, parts: Sequence[Code | LoopCode]) -> None:
        self.parts, last = parts, parts[-1]
        self.in_flight = [[Value("in flight", TensorType.of(x)) for x in part.outputs] for part in parts[:-1]]
        trusted = last.trusted if isinstance(last, Code) else [False] * len(last.outputs)
        specs = ((tuple(map(settled, x.shape)), tuple(map(settled, x.stride())), x.dtype) for x in last.outputs)
        self.outputs = list(map(_Made, specs, trusted))


@dataclass(frozen=True)
class Routine:
    """A segment's code, with the tensors that this call of it takes and gives.

    They are the segment's, and between the parts of an exchange also the buffers that are in flight.
    """

    phase: int
    code: Code | LoopCode | TransferCode
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]
    purpose: str = ""
    """In words, unless it computes."""


@dataclass(frozen=True)
class _Signature:
    """All but its instructions that a segment's code depends on."""

    inputs: dict[Local, Spec]
    outputs: tuple[Local, ...]
    shared: frozenset[Local]
    """What a sink must copy, since the caller may change what it returns and something else still reads it."""
    donated: frozenset[Local]
    """Inputs that the code may write over."""
    trusted: frozenset[Local]
    """Inputs that are sure to have the strides of their specs."""
    fills: bool
    """Whether it computes while it waits for its own collectives."""


class Emitter:
    """Traces one device's code. It remembers what it has traced, as the planner asks for many similar schedules."""

    def __init__(self, place: Place, backend: str, is_watched: bool = False) -> None:
        """Code that `is_watched` notes the values that are not finite, by name. So equal segments cannot share it."""
        self.place, self.backend, self._is_watched = place, backend, is_watched
        self._traced: dict[Hashable, _Traced] = {}

    def emit(self, schedule: Schedule, stage: int = 0) -> dict[TaskId, tuple[Routine, ...]]:
        """The code of the tasks that a stage runs. What other stages send it is taken to be contiguous."""
        stages = pipeline.stages if (pipeline := schedule.decisions.pipeline) else 1
        tasks = {
            task_id: task.segments
            for task_id, task in schedule.tasks.items()
            if task_id.when is When.SHARED or task_id.virtual_stage % stages == stage
        }
        segments = list(dict.fromkeys(chain.from_iterable(tasks.values())))
        routines = dict(zip(segments, self._routines(schedule, segments), strict=True))
        return {task_id: tuple(map(routines.__getitem__, own)) for task_id, own in tasks.items()}

    def _routines(self, schedule: Schedule, segments: Sequence[Segment]) -> Iterator[Routine]:
        """One routine for each segment. An exchange is traced whole at its first part, and then cut where it waits."""
        made: dict[Local, _Made] = {}
        results = {s.body.exchange: s.outputs for s in segments if isinstance(s.body, ExchangePart)}
        unfinished: dict[Exchange, list[Routine]] = {}
        gradient_ports: dict[Local, list[int]] = {}
        for port, local in schedule.ports(Role.GRADIENT).items() if schedule.handles else ():
            gradient_ports.setdefault(local, []).append(port)
        for segment in segments:
            if isinstance(segment.body, Transfer):
                sizes = tuple(hint(local_bytes(x.value.type, x.layout, self.place.mesh)) for x in segment.outputs)
                ports = tuple(tuple(gradient_ports.get(schedule.handles.get(x, x), ())) for x in segment.inputs)
                code = TransferCode(segment.body, sizes, ports)
                yield Routine(segment.phase, code, segment.inputs, segment.outputs, code.name)
                continue
            if not isinstance(part := segment.body, ExchangePart):
                yield from self._parts(schedule, segment, made)
                continue
            if not part.index:
                whole = replace(segment, outputs=results[part.exchange])
                unfinished[part.exchange] = self._parts(schedule, whole, made)
            reduces = any(P in local.layout for local in unfinished[part.exchange][0].inputs)
            purpose = "reduce gradients" if reduces else "gather weights"
            yield replace(unfinished[part.exchange][part.index], phase=segment.phase, purpose=purpose)

    def _parts(self, schedule: Schedule, segment: Segment, made: dict[Local, _Made]) -> list[Routine]:
        """One routine, or one for each part of an exchange. Adds the outputs to `made`."""
        signature = self._signature(schedule, segment, made)
        key = object() if self._is_watched else _key(segment, signature)
        if (traced := self._traced.get(key)) is None:
            traced = self._traced[key] = _Traced(self._trace(schedule.graph, segment, signature))
        made.update(zip(segment.outputs, traced.outputs, strict=True))
        in_flight = [tuple(Local(value, ()) for value in values) for values in traced.in_flight]
        wires = pairwise([segment.inputs, *in_flight, segment.outputs])
        return [Routine(segment.phase, code, *wire) for code, wire in zip(traced.parts, wires, strict=True)]

    def _signature(self, schedule: Schedule, segment: Segment, made: dict[Local, _Made]) -> _Signature:
        graph, readers, instructions = schedule.graph, schedule.readers, segment.instructions
        inputs = {x: made[x].spec if x in made else self._dense(x) for x in segment.inputs}
        returned = (local for instruction in instructions if is_sink(instruction) for local in instruction.inputs)
        is_exchange = isinstance(segment.body, ExchangePart)
        totals = {x for x in inputs if x.when is When.AFTER and readers[x] == 2 and _is_total(graph, x)}
        return _Signature(
            inputs,
            segment.outputs,
            shared=frozenset(x for x in returned if x not in totals and (readers[x] > 1 or x in inputs)),
            donated=frozenset(x for x in inputs if is_exchange and readers[x] == 1 and _is_made_in_backward(graph, x)),
            trusted=frozenset(x for x in inputs if x in made and made[x].is_trusted),
            fills=schedule.decisions.overlap and any(isinstance(each, Convert) for each in instructions),
        )

    def _trace(self, graph: Graph, segment: Segment, signature: _Signature) -> Sequence[Code | LoopCode]:
        body, inputs, outputs = segment.body, signature.inputs, signature.outputs
        direction = "forward" if segment.phase < len(graph.regions) else "backward"
        name = f"{graph.regions[graph.region_at(segment.phase)].name} {direction}"
        tracer = Tracer(self.place.device, self.backend == "inductor", graph.symbols, self._is_watched)
        assert not isinstance(body, Transfer)
        if isinstance(body, Loop):
            whole = {x: spec if len(spec[0]) == x.value.type.ndim else self._dense(x) for x, spec in inputs.items()}
            return [trace_loop(f"{name}-loop", body, whole, outputs, self.place, tracer)]
        if isinstance(body, ExchangePart):
            return self._trace_exchange(name, body.exchange, signature, replace(tracer, fuses=False))

        def straight(*tensors: Tensor) -> dict[Local, Tensor]:
            found = self._execute(body, self._unflattened(inputs, tensors), signature.shared, self._is_watched)
            return found | {x: found[x].flatten(0, 1) for x in passed_on if tracer.is_tuned and is_rows(found[x])}

        returned = {local for each in body if is_sink(each) for local in each.outputs}
        passed_on = [x for x in outputs if x not in returned and not is_heavy(graph.producer[x.value])]
        fakes = tracer.fakes(list(inputs.values()))
        trusted = [index for index, local in enumerate(inputs) if local in signature.trusted]
        return [tracer.trace(name, straight, fakes, outputs, fills=signature.fills, trusted=trusted)]

    def _trace_exchange(self, name: str, exchange: Exchange, signature: _Signature, tracer: Tracer) -> list[Code]:
        def together(*tensors: Tensor) -> dict[Local, Tensor]:
            found = self._unflattened(signature.inputs, tensors)
            for are_conversions, group in groupby(exchange.instructions, lambda each: isinstance(each, Convert)):
                if not are_conversions:
                    self._execute(list(group), found, signature.shared)
                    continue
                triples = [(x.inputs[0], x.outputs[0], x.compression) for x in group if isinstance(x, Convert)]
                wanted = [(found[a], a.value.type.shape, a.layout, b.layout, how) for a, b, how in triples]
                found.update(zip((b for _, b, _ in triples), converted_together(wanted, self.place), strict=True))
            return found

        name += "-reduce" if any(P in local.layout for local in signature.inputs) else "-gather"
        donated = [index for index, local in enumerate(signature.inputs) if local in signature.donated]
        whole = tracer.trace(name, together, tracer.fakes(list(signature.inputs.values())), signature.outputs, donated)
        return [Code(f"{name}-{i}", part) for i, part in enumerate(cut_at_waits(whole.module, exchange.rounds))]

    def _unflattened(self, inputs: Iterable[Local], tensors: Sequence[Tensor]) -> dict[Local, Tensor]:
        pairs = zip(inputs, tensors, strict=True)
        return {local: x if x.ndim == local.value.type.ndim else x.view(self._shape(local)) for local, x in pairs}

    def _execute(
        self,
        instructions: Sequence[Instruction],
        found: dict[Local, Tensor],
        shared: frozenset[Local],
        notes: bool = False,
    ) -> dict[Local, Tensor]:
        for each in instructions:
            results = self._results(each, [found[x] for x in each.inputs], not shared.isdisjoint(each.inputs), notes)
            found.update(zip(each.outputs, results, strict=True))
        return found

    def _results(self, instruction: Instruction, tensors: list[Tensor], is_shared: bool, notes: bool) -> list[Tensor]:
        if isinstance(instruction, Zeros):
            return [torch.zeros(self._shape(x), dtype=x.value.type.dtype, device="cpu") for x in instruction.outputs]
        if isinstance(instruction, Accumulate):
            combine_into(tensors[0], tensors[1], instruction.op)
            return []
        if isinstance(instruction, Convert):
            (source,), (target,) = instruction.inputs, instruction.outputs
            shape, how = source.value.type.shape, instruction.compression
            return [converted(tensors[0], shape, source.layout, target.layout, self.place, how)]
        node, layouts = instruction.node, instruction.strategy.operands
        operands = [read(*triple, self.place) for triple in zip(tensors, node.uses, layouts, strict=True)]
        if node.call:
            results = run(node.call, operands, layouts, instruction.strategy.results, self.place)
            if notes:
                note_node(node, operands, results)
            return results
        (x,) = operands
        return [x.clone(memory_format=torch.contiguous_format) if is_shared else x.contiguous()]

    def _dense(self, local: Local) -> Spec:
        return self._shape(local), None, local.value.type.dtype

    def _shape(self, local: Local) -> Shape:
        return local_shape(local.value.type.shape, local.layout, self.place.mesh, self.place.coordinate)


def _key(segment: Segment, signature: _Signature) -> Hashable:
    """A key that is equal for segments that can share their code."""
    if isinstance(body := segment.body, Loop):
        work: Hashable = (
            body.size,
            body.width,
            body.turns,
            body.staggered,
            structure(body.body),
            *body.strategies.values(),
        )
    else:
        assert not isinstance(body, Transfer)
        work = structure(body.exchange.instructions if isinstance(body, ExchangePart) else body)
    tensors = (*segment.inputs, *(local for each in segment.instructions for local in each.outputs))
    roles = (
        (x in signature.outputs, x in signature.shared, x in signature.donated, x in signature.trusted) for x in tensors
    )
    return work, isinstance(body, ExchangePart), signature.fills, *signature.inputs.values(), *roles


def _is_made_in_backward(graph: Graph, local: Local) -> bool:
    """Whether it may be written over. What forward keeps may be read again by a second backward pass."""
    producer = graph.producer[local.value]
    return producer.call is not None and not graph.is_forward(producer)


def _is_total(graph: Graph, local: Local) -> bool:
    """Whether it sums the microbatches' gradients. A sink that is its only other reader need not copy it."""
    return is_marker(maker := graph.producer[local.value], total) and not graph.is_forward(maker)
