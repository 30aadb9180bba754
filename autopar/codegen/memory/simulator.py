"""Simulating the memory of a whole step: the state, the emitted code in turn, and the optimizer."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from autopar.analysis.compression import RANK, is_low_rank
from autopar.analysis.cost import local_bytes
from autopar.analysis.memory import Footprint, optimizer_scratch
from autopar.analysis.offloading import PIECE, PIECES_IN_FLIGHT, narrow_reads
from autopar.codegen.emit import Emitter, Routine
from autopar.codegen.memory.ledger import Alive, Ledger, follow
from autopar.codegen.memory.pipeline import follow_actions
from autopar.codegen.memory.storages import profile
from autopar.codegen.transport import Place
from autopar.ir.graph import Graph, Node, Role
from autopar.ir.hardware import Hardware
from autopar.ir.layout import local_shape
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.schedule.instructions import BACKWARD, FORWARD, Convert, Local, Schedule, TaskId, needed_before
from autopar.schedule.pipeline.actions import in_flight
from autopar.schedule.pipeline.schedule import schedule_pipeline

_RETURNED = {Role.OUTPUT: "outputs", Role.GRADIENT: "gradients"}


class Simulator:
    """Gives the peak memory of each phase of a schedule, by emitting its code and following the storages.

    Gradients are taken to be freed before the step, as `zero_grad` does, and outputs to live to its end.
    """

    def __init__(
        self,
        mesh: Mesh,
        options: Options,
        device: str,
        resident: int,
        sends_16_bits: bool = False,
        hardware: Hardware | None = None,
    ) -> None:
        """`resident` is the bytes of optimizer state that no gradient of this graph accounts for."""
        self._mesh, self._options, self._device, self._resident = mesh, options, device, resident
        self._sends_16_bits = sends_16_bits
        self._emitter = Emitter(Place.first(mesh, device, hardware), options.backend)
        self._profile = functools.cache(functools.partial(profile, device=device))

    def __call__(self, schedule: Schedule) -> Footprint:
        """The peaks of the stage that needs the most, phase by phase."""
        pipeline = schedule_pipeline([schedule]) if schedule.decisions.pipeline else None
        stages = []
        for stage, ends in enumerate(_ends_by_stage(schedule)):
            ledger, code = self._opened(schedule, ends), self._emitter.emit(schedule, stage)
            if pipeline:
                follow_actions(pipeline, stage, code, ledger, self._profile)
            else:
                self._follow_passes(schedule, code, ledger)
            stages.append(self._closed(ledger, schedule, ends, stage))
        phases = tuple(map(max, zip(*(each.phases for each in stages), strict=True)))
        kinds, host = max(stages, key=lambda each: each.peak).kinds, max(each.host for each in stages)
        return Footprint(phases, kinds, tuple(each.peak for each in stages) if pipeline else (), host)

    def _follow_passes(self, schedule: Schedule, code: Mapping[TaskId, Sequence[Routine]], ledger: Ledger) -> None:
        """Add a step without microbatches to the ledger. Autograd, and not a `Stage`, holds what passes between."""
        kinds = {local: kind for role, kind in _RETURNED.items() for local in schedule.ports(role).values()}
        forward, backward = code.get(FORWARD, ()), code.get(BACKWARD, ())
        updates, kept = schedule.ports(Role.UPDATE), needed_before(backward, list(kinds))
        alive: Alive = {}
        for port, local in schedule.ports(Role.PARAMETER, Role.INPUT).items():
            if port in updates and local in kept:  # backward reads a copy from before the update
                alive[local] = "activations", self._size(local)
                ledger.change("activations", self._total(schedule, [local]))
        for phase, effect in follow(schedule, forward, alive, [*kept, *updates.values()], kinds, self._profile):
            ledger.apply(phase, effect)
        for local in updates.values():
            kind, size = alive.pop(local)
            ledger.change(kind, -size * schedule.counts[local])
        ledger.add("tangents", "outputs", self._total(schedule, schedule.ports(Role.TANGENT).values()))
        for phase, effect in follow(schedule, backward, alive, kinds, kinds, self._profile):
            ledger.apply(phase, effect)

    def _opened(self, schedule: Schedule, ends: dict[Local, Node]) -> Ledger:
        """A ledger of what is on the device before the step."""
        offload = schedule.decisions.offload
        ledger = Ledger(sum(map(len, schedule.stands_for)) + 1, self._options.outside.between)
        here = {local: node for local, node in ends.items() if node.name not in offload.parameters}
        trained = _trained(schedule.graph, here)
        for role, kind in ((Role.PARAMETER, "parameters"), (Role.INPUT, "inputs and buffers")):
            ledger.change(kind, self._total(schedule, (local for local, node in here.items() if node.role is role)))
        stepped = (local for local in trained if ends[local].name not in offload.optimizer)
        ledger.change("optimizer", self._resident + self._optimizer_state(schedule, stepped))
        if self._options.compress == "powersgd":
            feedback = (self._feedback(each) * schedule.counts[each.inputs[0]] for each in schedule.deferred)
            ledger.change("error feedback", sum(feedback))
        if self._options.accumulate > 1:
            ledger.add("accumulated", "gradients", self._total(schedule, trained))
        return ledger

    def _closed(self, ledger: Ledger, schedule: Schedule, ends: dict[Local, Node], stage: int) -> Footprint:
        """A stage's footprint, with the optimizer's step and what it has offloaded."""
        ledger.free(["tangents", "accumulated"])
        offload, trained = schedule.decisions.offload, _trained(schedule.graph, ends)
        offloaded = [local for local in trained if ends[local].name in offload.optimizer]
        resident = [local for local in trained if ends[local].name not in offload.optimizer]
        if self._device == "cuda":  # it steps all parameters at once, and a CPU one after another
            sizes, streaming = [self._total(schedule, [local]) for local in resident], 0
        else:
            sizes = list(map(self._size, resident))
            pieces = (min(self._size(x), PIECE * x.value.type.dtype.itemsize) for x in offloaded)
            streaming = PIECES_IN_FLIGHT * max(pieces, default=0)
        if (outside := self._options.outside).optimizer_copies is None:
            dtypes = [local.value.type.dtype for local in resident]
            scratch = sum(map(operator.mul, sizes, optimizer_scratch(sizes, dtypes, self._options, self._device)))
        else:
            scratch = int(outside.optimizer_copies * self._total(schedule, resident))
        ledger.reach(-1, max(streaming, scratch) + (outside.optimizer_workspace if trained else 0))

        handles = set(schedule.handles.values())
        state, activations = handles & ends.keys(), handles.difference(schedule.ends.values())
        host = self._total(schedule, state) + self._optimizer_state(schedule, offloaded)
        if self._sends_16_bits:
            host += self._total(schedule, (x for x in state if x.value in narrow_reads(schedule.graph))) // 2
        if self._options.accumulate > 1:
            host += self._total(schedule, (x for x in state if ends[x].role is Role.GRADIENT))
        pipeline, split = schedule.decisions.pipeline, schedule.graph.microbatches
        held = in_flight(pipeline, len(split.sizes), stage) / pipeline.stages if pipeline and split else 1
        return replace(ledger.footprint(), host=int(host + held * self._total(schedule, activations)))

    def _feedback(self, deferred: Convert) -> int:
        (local,) = deferred.inputs
        shape = local_shape(local.value.type.shape, local.layout, self._mesh)
        if not deferred.compression or not is_low_rank(shape):
            return 0
        return self._size(local) + 4 * RANK * math.prod(shape[1:])

    def _size(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self._mesh)

    def _total(self, schedule: Schedule, tensors: Iterable[Local]) -> int:
        """The bytes of all that these tensors stand for."""
        return sum(self._size(local) * schedule.counts[local] for local in tensors)

    def _optimizer_state(self, schedule: Schedule, parameters: Iterable[Local]) -> int:
        def state(local: Local) -> int:
            itemsize = local.value.type.dtype.itemsize
            return int(self._size(local) // itemsize * self._options.optimizer_bytes(itemsize))

        return sum(state(local) * schedule.counts[local] for local in parameters)


def _ends_by_stage(schedule: Schedule) -> list[dict[Local, Node]]:
    """The sources and sinks that each stage has: its own parameters with their gradients, and all others."""
    pipeline = schedule.decisions.pipeline
    stages: list[dict[Local, Node]] = [{} for _ in range(pipeline.stages if pipeline else 1)]
    for node, local in schedule.ends.items():
        owner = pipeline.owners.get((schedule.graph.parameter_of(node) or node).name) if pipeline else None
        for own in stages if owner is None else [stages[owner]]:
            own[local] = node
    return stages


def _trained(graph: Graph, ends: dict[Local, Node]) -> list[Local]:
    """The parameters that get a gradient, in the order in which an optimizer takes them."""
    trained = {graph.parameter_of(node) for node in ends.values() if node.role is Role.GRADIENT}
    return sorted((local for local, node in ends.items() if node in trained), key=lambda local: ends[local].port)
