"""Simulating the memory of a whole step: the state, the emitted code in turn, and the optimizer."""

import functools
import math
from dataclasses import replace

from autopar.analysis.compression import RANK, is_low_rank
from autopar.analysis.cost import local_bytes
from autopar.analysis.memory import Footprint, optimizer_scratch
from autopar.analysis.offloading import PIECE, PIECES_IN_FLIGHT
from autopar.codegen.emit import Emitter
from autopar.codegen.memory.ledger import Ledger
from autopar.codegen.memory.stages import follow_stage
from autopar.codegen.memory.storages import profile
from autopar.codegen.transport import Place
from autopar.ir.graph import Graph, Node, Role
from autopar.ir.layout import local_shape
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.schedule.instructions import Convert, Local, Schedule, needed_before
from autopar.schedule.pipeline.actions import in_flight
from autopar.schedule.pipeline.schedule import Course, chart

_RETURNED = {Role.OUTPUT: "outputs", Role.GRADIENT: "gradients"}


class Simulator:
    """Gives the peak memory of each phase of a schedule, by emitting its code and following the storages.

    Gradients are taken to be freed before the step, as `zero_grad` does, and outputs to live to its end.
    """

    def __init__(self, mesh: Mesh, options: Options, device: str, resident: int) -> None:
        """`resident` is the bytes of optimizer state that no gradient of this graph accounts for."""
        self._mesh, self._options, self._device, self._resident = mesh, options, device, resident
        self._emitter = Emitter(Place.first(mesh, device), options.backend)
        self._profile = functools.cache(functools.partial(profile, device=device))

    def __call__(self, schedule: Schedule) -> Footprint:
        if schedule.tasks:
            return self._pipelined(chart([schedule]))
        code = self._emitter.emit(schedule)
        ends = {local: node for node, local in schedule.ends.items()}
        having = {role: [local for local, node in ends.items() if node.role is role] for role in Role}
        ledger = self._opened(schedule, ends)
        kinds = {local: _RETURNED[node.role] for local, node in ends.items() if node.role in _RETURNED}
        returned, updated = list(kinds), {ends[local].port for local in having[Role.UPDATE]}
        kept = needed_before(schedule.backward, returned)
        for local in having[Role.PARAMETER] + having[Role.INPUT]:
            if ends[local].port in updated and local in kept:
                ledger.add(local, "activations", self._size(local))  # backward reads a copy from before the update
        ledger.follow(code.forward, [*kept, *having[Role.UPDATE]], kinds, self._profile)
        ledger.free(having[Role.UPDATE])
        ledger.add("tangents", "outputs", sum(map(self._size, having[Role.TANGENT])))  # autograd holds them
        ledger.follow(code.backward, returned, kinds, self._profile)
        return self._closed(ledger, schedule, ends, 1)

    def _pipelined(self, course: Course) -> Footprint:
        (schedule,), stages = course.schedules, []
        assert (pipeline := schedule.decisions.pipeline) and (split := schedule.graph.microbatches)
        ends = {local: node for node, local in schedule.ends.items()}
        for stage in range(pipeline.stages):
            names = {x: (schedule.graph.parameter_of(node) or node).name for x, node in ends.items()}
            own = {x: node for x, node in ends.items() if pipeline.homes.get(names[x], stage) == stage}
            ledger = self._opened(schedule, own)
            follow_stage(course, stage, self._emitter.emit_stage(schedule, stage), ledger, self._profile)
            held = in_flight(pipeline, len(split.sizes), stage) / pipeline.stages
            stages.append(self._closed(ledger, schedule, own, held))
        phases = tuple(map(max, zip(*(each.phases for each in stages), strict=True)))
        kinds, host = max(stages, key=lambda each: each.peak).kinds, max(each.host for each in stages)
        return Footprint(phases, kinds, tuple(each.peak for each in stages), host)

    def _opened(self, schedule: Schedule, ends: dict[Local, Node]) -> Ledger:
        """With what is on the device before the step."""
        offload, ledger = schedule.decisions.offload, Ledger(len(schedule.graph.phases) + 1)
        here = {local: node for local, node in ends.items() if node.name not in offload.parameters}
        trained = _trained(schedule.graph, here)
        for role, kind in ((Role.PARAMETER, "parameters"), (Role.INPUT, "inputs and buffers")):
            ledger.add(kind, kind, sum(self._size(local) for local, node in here.items() if node.role is role))
        stepped = (local for local in trained if ends[local].name not in offload.optimizer)
        ledger.add("optimizer", "optimizer", self._resident + sum(map(self._optimizer_state, stepped)))
        if self._options.compress == "powersgd":
            ledger.add("feedback", "error feedback", sum(map(self._feedback, schedule.deferred)))
        if self._options.accumulate > 1:
            ledger.add("accumulated", "gradients", sum(map(self._size, trained)))
        return ledger

    def _closed(self, ledger: Ledger, schedule: Schedule, ends: dict[Local, Node], held: float) -> Footprint:
        """After the optimizer's step. `held` is how many times the schedule's activations a device has offloaded."""
        ledger.free(["tangents", "accumulated"])
        offload, trained = schedule.decisions.offload, _trained(schedule.graph, ends)
        away = [local for local in trained if ends[local].name in offload.optimizer]
        sizes = [self._size(local) for local in trained if ends[local].name not in offload.optimizer]
        copies = optimizer_scratch(sizes, self._options, self._device)
        pieces = (min(self._size(x), PIECE * x.value.type.dtype.itemsize) for x in away if self._device == "cpu")
        streaming = PIECES_IN_FLIGHT * max(pieces, default=0)
        ledger.reach(-1, max(streaming, sum(size * count for size, count in zip(sizes, copies, strict=True))))

        handles, every_end = set(schedule.handles.values()), set(schedule.ends.values())
        state = (
            self._size(x) * (1 + (ends[x].role is Role.GRADIENT and self._options.accumulate > 1))
            for x in handles & ends.keys()
        )
        host = sum(state) + sum(map(self._optimizer_state, away)) + held * sum(map(self._size, handles - every_end))
        return replace(ledger.footprint(), host=int(host))

    def _feedback(self, deferred: Convert) -> int:
        (local,) = deferred.inputs
        shape = local_shape(local.value.type.shape, local.layout, self._mesh)
        return (self._size(local) + 4 * RANK * math.prod(shape[1:])) * bool(deferred.compression and is_low_rank(shape))

    def _size(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self._mesh)

    def _optimizer_state(self, local: Local) -> int:
        itemsize = local.value.type.dtype.itemsize
        return int(self._size(local) // itemsize * self._options.optimizer_bytes(itemsize))


def _trained(graph: Graph, ends: dict[Local, Node]) -> list[Local]:
    """The parameters that get a gradient, in the order in which an optimizer takes them."""
    trained = {graph.parameter_of(node) for node in ends.values() if node.role is Role.GRADIENT}
    return sorted((local for local, node in ends.items() if node in trained), key=lambda local: ends[local].port)
