"""The predicted time of a whole step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field

import torch

from autopar.analysis.conversions import Step, convert
from autopar.analysis.cost import Costs, local_bytes
from autopar.analysis.loops import Loop, with_loops
from autopar.analysis.overlap import Exchange, Phase, with_overlap
from autopar.analysis.schedule import Convert, Instruction, Local, Run, kept, schedule
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Role, TensorType
from autopar.ir.layout import Partial, Shard
from autopar.ir.options import Options

TURN = 3e-5
"""Seconds of Python in each turn of a loop."""
KINDS = ("compute", "recomputation", "communication", "chunking", "optimizer")


@dataclass
class Timing:
    kinds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    """Communication counts only as far as compute does not hide it."""
    collectives: dict[tuple[str, int], list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """By kind and axis: the bytes sent and the seconds of each call."""

    @property
    def total(self) -> float:
        return sum(self.kinds.values())


def time_step(graph: Graph, decisions: Decisions, costs: Costs, options: Options) -> Timing:
    steps = schedule(graph, decisions)
    looped, clock = with_loops(steps, decisions), _Clock(graph, costs, options, set(kept(steps)))
    whole = {local for stage in looped for step in stage for local in step.inputs}
    stages = with_overlap(looped, graph, decisions.mesh) if decisions.overlap else looped
    replayed = [stage for span in decisions.replays for stage in span]
    for turn, index in enumerate([*range(len(stages)), *replayed]):
        stage = index if turn < len(stages) else -1
        for step in stages[index]:
            if isinstance(step, Phase):
                clock.exchange(step)
            elif isinstance(step, Loop):
                clock.run(step.body, stage)
                clock.work("chunking", loop_overhead(step, whole, costs))
            else:
                clock.run([step], stage)
    return clock.timing


class _Clock:
    """Exchanges that are under way progress while the device computes, the oldest first on each axis."""

    def __init__(self, graph: Graph, costs: Costs, options: Options, saved: Set[Local]) -> None:
        self.timing = Timing()
        self._graph, self._costs, self._options, self._saved = graph, costs, options, saved
        self._left: list[dict[Exchange, float]] = [{} for _ in costs.mesh]

    def work(self, kind: str, seconds: float) -> None:
        self.timing.kinds[kind] += seconds
        for queue in self._left:
            spare = seconds
            for exchange, left in queue.items():
                queue[exchange], spare = max(0.0, left - spare), max(0.0, spare - left)

    def run(self, steps: Sequence[Instruction], stage: int) -> None:
        for step in steps:
            if isinstance(step, Convert):
                for type, move in _moves(step, self._costs):
                    self.timing.kinds["communication" if move.move.is_collective else "compute"] += self._move(
                        type, move
                    )
            elif isinstance(step, Run):
                self._node(step, "compute" if self._graph.stage[step.node] == stage else "recomputation")

    def exchange(self, phase: Phase) -> None:
        exchange, share = phase.exchange, self._costs.hardware.overlap
        self.timing.kinds["communication"] += sum(queue.pop(exchange, 0.0) for queue in self._left)
        for step in exchange.steps:
            if not isinstance(step, Convert):
                self.run([] if phase.index else [step], self._graph.stage[step.node])
                continue
            moves = list(_moves(step, self._costs))
            for type, move in [pair for pair in moves if pair[1].move.is_collective][phase.index : phase.index + 1]:
                seconds, queue = self._move(type, move, exchanged=True), self._left[move.axis]
                self.timing.kinds["communication"] += seconds * (1 - share)
                queue[exchange] = queue.get(exchange, 0.0) + seconds * share
            for type, move in () if phase.index else moves:
                self.timing.kinds["compute"] += 0 if move.move.is_collective else self._move(type, move)

    def _node(self, step: Run, kind: str) -> None:
        costs = self._costs
        keeping = sum(costs.keeping(x.value, x.layout) for x in step.outputs if x in self._saved)
        self.work(kind, costs.compute(step.node, step.strategy) + keeping)
        if step.node.role is Role.GRADIENT and self._graph.parameter_of(step.node):
            type = step.node.uses[0].type
            state = self._options.optimizer_bytes(type.dtype.itemsize)
            self.timing.kinds["optimizer"] += costs.optimizer(type, step.strategy.operands[0], state)

    def _move(self, type: TensorType, step: Step, exchanged: bool = False) -> float:
        seconds = self._costs.step(type, step, exchanged)
        if step.move.is_collective:
            sent = step.elements_sent(type.shape, self._costs.mesh) * type.dtype.itemsize
            self.timing.collectives[step.move.value, step.axis].append((sent, seconds))
        return seconds


def _moves(conversion: Convert, costs: Costs) -> Iterator[tuple[TensorType, Step]]:
    (source,), (target,) = conversion.inputs, conversion.outputs
    type = source.value.type
    return ((type, step) for step in convert(type.shape, source.layout, target.layout, costs.mesh))


def loop_overhead(loop: Loop, whole: Set[Local], costs: Costs) -> float:
    """What a loop adds: each turn launches its kernels, reads what is not cut, and adds to the partial results."""

    def moving(local: Local) -> float:
        return local_bytes(local.value.type, local.layout, costs.mesh) / costs.hardware.memory_bandwidth

    once, turn = 0.0, TURN + sum(moving(local) for local, cut in loop.cuts if not isinstance(cut, Shard))
    for step in loop.body:
        call = step.node.call if isinstance(step, Run) else None
        for local in step.outputs:
            if isinstance(loop.placements[local], Partial):
                adds_itself = call and call.op is torch.ops.aten.mm.default and local.value.type.dtype.itemsize >= 4
                turn += (1 if adds_itself else 4) * moving(local)
            elif local in whole:
                once += 2 * moving(local)
        if isinstance(step, Convert):
            turn += sum(costs.latency(move) for _, move in _moves(step, costs))
        elif call:
            turn += 0 if costs.fused.issuperset(step.node.results) else costs.hardware.kernel_latency
    return once + (loop.count - 1) * turn
