"""Predicting the time of a step, by following its schedule."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

import torch

from autopar import ops
from autopar.analysis.conversions import Hop, Move, convert
from autopar.analysis.cost import Costs, local_bytes
from autopar.ir.graph import Role, TensorType
from autopar.ir.layout import Partial, Shard
from autopar.ir.options import Options
from autopar.schedule.instructions import Convert, Exchange, ExchangePart, Instruction, Local, Loop, Run, Schedule

TURN = 3e-5
"""Seconds of Python in each turn of a loop."""
KINDS = ("compute", "recomputation", "communication", "chunking", "optimizer")


@dataclass
class Timing:
    kinds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    """Seconds. Communication counts only as far as compute does not hide it."""
    collectives: dict[tuple[str, int], list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """By kind and axis: the bytes sent and the seconds of each call."""

    @property
    def total(self) -> float:
        return sum(self.kinds.values())


def time_step(schedule: Schedule, costs: Costs, options: Options) -> Timing:
    """One forward and backward pass. With `accumulate=n`, what happens once in n passes counts for an n-th."""
    clock, middle = _Clock(schedule, costs, options), len(schedule.graph.regions)
    for position, segment in enumerate((*schedule.forward, *schedule.backward)):
        is_replay = position >= len(schedule.forward) and segment.phase < middle
        phase = None if is_replay else segment.phase
        if isinstance(segment.body, ExchangePart):
            clock.exchange(segment.body)
        elif isinstance(segment.body, Loop):
            clock.run(segment.body.body, phase)
            clock.work("chunking", loop_overhead(segment.body, schedule.readers.keys(), costs))
        else:
            clock.run(segment.body, phase)
    clock.finish_accumulating(schedule.deferred)
    return clock.timing


class _Clock:
    """Adds up the time. While the device computes, the exchanges under way progress, the oldest first on each axis."""

    def __init__(self, schedule: Schedule, costs: Costs, options: Options) -> None:
        self.timing = Timing()
        self._graph, self._costs, self._options, self._kept = schedule.graph, costs, options, set(schedule.kept)
        self._left: list[dict[Exchange, float]] = [{} for _ in costs.mesh]

    def work(self, kind: str, seconds: float) -> None:
        self.timing.kinds[kind] += seconds
        for queue in self._left:
            spare = seconds
            for exchange, left in queue.items():
                queue[exchange], spare = max(0.0, left - spare), max(0.0, spare - left)

    def run(self, instructions: Sequence[Instruction], phase: int | None) -> None:
        """A node that runs outside its own phase is being recomputed."""
        for instruction in instructions:
            if isinstance(instruction, Convert):
                for type, hop in _hops(instruction, self._costs):
                    self.timing.kinds["communication" if hop.move.is_collective else "compute"] += self._hop(type, hop)
            elif isinstance(instruction, Run):
                self._node(instruction, "compute" if self._graph.phase[instruction.node] == phase else "recomputation")

    def exchange(self, part: ExchangePart) -> None:
        """Wait for what is left of the last round, and start the next. Local work counts in the first part."""
        exchange, hidden = part.exchange, self._costs.hardware.overlap
        self.timing.kinds["communication"] += sum(queue.pop(exchange, 0.0) for queue in self._left)
        for instruction in exchange.instructions:
            if isinstance(instruction, Run):
                self.run([] if part.index else [instruction], self._graph.phase[instruction.node])
                continue
            hops = list(_hops(instruction, self._costs))
            collectives = [(type, hop) for type, hop in hops if hop.move.is_collective]
            for type, hop in collectives[part.index : part.index + 1]:
                seconds, queue = self._hop(type, hop, exchanged=True), self._left[hop.axis]
                self.timing.kinds["communication"] += seconds * (1 - hidden)
                queue[exchange] = queue.get(exchange, 0.0) + seconds * hidden
            for type, hop in () if part.index else hops:
                self.timing.kinds["compute"] += 0 if hop.move.is_collective else self._hop(type, hop)

    def finish_accumulating(self, deferred: Sequence[Convert]) -> None:
        share = 1 / self._options.accumulate
        for type, hop in (pair for conversion in deferred for pair in _hops(conversion, self._costs)):
            self.timing.kinds["communication"] += self._hop(type, hop, exchanged=True, share=share)

    def _node(self, run: Run, kind: str) -> None:
        costs = self._costs
        keeping = sum(costs.keeping(x.value, x.layout) for x in run.outputs if x in self._kept)
        seconds = costs.compute(run.node, run.strategy) + keeping
        for traffic, whole, exposed in costs.traffic(run.node, run.strategy):
            calls = self.timing.collectives[Move.ALL_TO_ALL.value, traffic.axis]
            calls += [(traffic.bytes / traffic.calls, whole / traffic.calls)] * traffic.calls
            self.timing.kinds["communication"] += exposed
            seconds -= exposed
        self.work(kind, seconds)
        if run.node.role is Role.GRADIENT and self._graph.parameter_of(run.node):
            type = run.node.uses[0].type
            seconds = costs.optimizer(type, run.outputs[0].layout, self._options.optimizer_bytes(type.dtype.itemsize))
            self.timing.kinds["optimizer"] += seconds / self._options.accumulate

    def _hop(self, type: TensorType, hop: Hop, exchanged: bool = False, share: float = 1) -> float:
        seconds = self._costs.hop(type, hop, exchanged) * share
        if hop.move.is_collective:
            sent = hop.elements_sent(type.shape, self._costs.mesh) * type.dtype.itemsize * share
            self.timing.collectives[hop.move.value, hop.axis].append((sent, seconds))
        return seconds


def _hops(conversion: Convert, costs: Costs) -> Iterator[tuple[TensorType, Hop]]:
    (source,), (target,) = conversion.inputs, conversion.outputs
    type = source.value.type
    return ((type, hop) for hop in convert(type.shape, source.layout, target.layout, costs.mesh))


def loop_overhead(loop: Loop, whole: Set[Local], costs: Costs) -> float:
    """What a loop adds: each turn launches its kernels, reads what is not cut, and adds to the partial results."""

    def moving(local: Local) -> float:
        return local_bytes(local.value.type, local.layout, costs.mesh) / costs.hardware.memory_bandwidth

    once, turn = 0.0, TURN + sum(moving(local) for local, cut in loop.cuts if not isinstance(cut, Shard))
    for instruction in loop.body:
        call = instruction.node.call if isinstance(instruction, Run) else None
        for local in instruction.outputs:
            if isinstance(loop.placements[local], Partial):
                is_wide = local.value.type.dtype.itemsize >= 4 or costs.hardware.device == "cuda"
                adds_itself = call and call.op in (torch.ops.aten.mm.default, ops.live_outer) and is_wide
                turn += (1 if adds_itself else 4) * moving(local)
            elif local in whole:
                once += 2 * moving(local)
        if isinstance(instruction, Convert):
            turn += sum(costs.latency(hop) for _, hop in _hops(instruction, costs))
        elif call:
            turn += 0 if costs.fused.issuperset(instruction.node.results) else costs.hardware.kernel_latency
    return once + (loop.count - 1) * turn
