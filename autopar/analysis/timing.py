"""The predicted time of a whole step."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field

from autopar.analysis.conversions import convert
from autopar.analysis.cost import Costs, local_bytes
from autopar.analysis.loops import Loop, with_loops
from autopar.analysis.schedule import Convert, Local, Run, kept, schedule
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Role
from autopar.ir.layout import Partial, Shard
from autopar.ir.options import Options

TURN = 3e-5
"""Seconds of Python in each turn of a loop."""


@dataclass
class Timing:
    kinds: dict[str, float]
    collectives: dict[tuple[str, int], list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """By kind and axis: the bytes sent and the seconds of each call."""


def time_step(graph: Graph, decisions: Decisions, costs: Costs, options: Options) -> Timing:
    timing = Timing(dict.fromkeys(("compute", "recomputation", "communication", "chunking", "optimizer"), 0.0))
    steps = schedule(graph, decisions)
    saved = set(kept(steps))
    for stage, step in ((stage, step) for stage, instructions in enumerate(steps) for step in instructions):
        if isinstance(step, Convert):
            _add_conversion(timing, step, costs)
        elif isinstance(step, Run):
            kind = "compute" if graph.stage[step.node] == stage else "recomputation"
            timing.kinds[kind] += costs.compute(step.node, step.strategy)
            timing.kinds[kind] += sum(costs.keeping(x.value, x.layout) for x in step.outputs if x in saved)
            if step.node.role is Role.GRADIENT and graph.parameter_of(step.node):
                type = step.node.uses[0].type
                state = options.optimizer_bytes(type.dtype.itemsize)
                timing.kinds["optimizer"] += costs.optimizer(type, step.strategy.operands[0], state)
    looped = [step for stage in with_loops(steps, decisions) for step in stage]
    whole = {local for step in looped for local in step.inputs}
    timing.kinds["chunking"] = sum(loop_overhead(step, whole, costs) for step in looped if isinstance(step, Loop))
    return timing


def _add_conversion(timing: Timing, conversion: Convert, costs: Costs) -> None:
    (source,), (target,) = conversion.inputs, conversion.outputs
    type = source.value.type
    for step in convert(type.shape, source.layout, target.layout, costs.mesh):
        seconds = costs.step(type, step)
        timing.kinds["communication" if step.move.is_collective else "compute"] += seconds
        if step.move.is_collective:
            sent = step.elements_sent(type.shape, costs.mesh) * type.dtype.itemsize
            timing.collectives[step.move.value, step.axis].append((sent, seconds))


def loop_overhead(loop: Loop, whole: Set[Local], costs: Costs) -> float:
    """What a loop adds: each turn launches its kernels, reads what is not cut, and adds to the partial results."""

    def size(local: Local) -> int:
        return local_bytes(local.value.type, local.layout, costs.mesh)

    hardware, once = costs.hardware, 0.0
    turn = TURN + sum(size(local) for local, cut in loop.cuts if not isinstance(cut, Shard)) / hardware.memory_bandwidth
    for local, placement in loop.placements.items():
        if isinstance(placement, Partial):
            turn += 4 * size(local) / hardware.memory_bandwidth
        elif local in whole:
            once += 2 * size(local) / hardware.memory_bandwidth
    for step in loop.body:
        if isinstance(step, Convert):
            moves = convert(step.inputs[0].value.type.shape, step.inputs[0].layout, step.outputs[0].layout, costs.mesh)
            turn += sum(map(costs.latency, moves))
        elif step.node.call:
            turn += 0 if costs.fused.issuperset(step.node.results) else hardware.kernel_latency
            once += costs.masking(step.node.call, step.strategy, loop.strategies[step.node])
    return once + (loop.count - 1) * turn
