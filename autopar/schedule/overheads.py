"""The seconds that a phase takes beyond its nodes' own: waits for its collectives, and the cost of loops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

import torch

from autopar import ops
from autopar.analysis.compression import as_sent
from autopar.analysis.conversions import Hop, convert
from autopar.analysis.cost import Costs
from autopar.analysis.rules.ring import ring_load
from autopar.analysis.weights import is_weights_gradient
from autopar.ir.graph import Graph, TensorType
from autopar.ir.layout import Partial, Shard, local_outer
from autopar.schedule.instructions import Convert, Instruction, Local, Loop, Run

TURN = 3e-5
"""Seconds of Python in each turn of a loop, or in each part of a staggered one's."""


def waiting(body: Sequence[Instruction] | Loop, graph: Graph, costs: Costs, fills: bool) -> float:
    """The seconds of a segment's collectives that no compute hides.

    Code that `fills` its waits puts a weight's gradient off until the next collective has started.
    """
    if isinstance(body, Loop) and body.staggered:
        return _waiting_in_turns(body, costs)
    exposed = spare = 0.0
    for each in body.body if isinstance(body, Loop) else body:
        if fills and isinstance(each, Run) and is_weights_gradient(graph, each.node):
            spare = costs.compute(each.node, each.strategy)
        for _, seconds in _collectives(each, costs):
            exposed, spare = exposed + seconds - min(spare, seconds * costs.hardware.overlap), 0.0
    return exposed


def _waiting_in_turns(loop: Loop, costs: Costs) -> float:
    """Play a staggered loop. An axis sends one chunk at a time, and a turn goes on once its own has arrived."""
    hidden, now, computed, part = costs.hardware.overlap, 0.0, 0.0, 0.0
    arrives, is_free = [0.0] * loop.count, defaultdict[int, float](float)
    for each in loop.body:
        part += costs.compute(each.node, each.strategy) if isinstance(each, Run) else 0
        for axis, seconds in _collectives(each, costs):
            for turn in range(loop.count):
                now = max(now, arrives[turn]) + (part + seconds * (1 - hidden)) / loop.count
                arrives[turn] = is_free[axis] = max(now, is_free[axis]) + seconds * hidden / loop.count
            computed, part = computed + part, 0.0
    for arrival in arrives:
        now = max(now, arrival) + part / loop.count
    return max(0.0, now - computed - part)


def is_worth_halving(conversion: Convert, costs: Costs) -> bool:
    """Whether hiding one half of a conversion's collectives would save more than starting them twice costs."""
    hops = [(type, hop) for type, hop in hops_of(conversion, costs) if hop.move.is_collective]
    return any(costs.hop(type, hop) * costs.hardware.overlap / 2 > costs.latency(hop) + TURN for type, hop in hops)


def _collectives(instruction: Instruction, costs: Costs) -> list[tuple[int, float]]:
    """The axis and the seconds of each that it takes."""
    hops = hops_of(instruction, costs) if isinstance(instruction, Convert) else ()
    return [(hop.axis, costs.hop(type, hop)) for type, hop in hops if hop.move.is_collective]


def hops_of(conversion: Convert, costs: Costs) -> Iterator[tuple[TensorType, Hop]]:
    (source,), (target,) = conversion.inputs, conversion.outputs
    type = source.value.type
    hops = convert(type.shape, source.layout, target.layout, costs.mesh)
    return (sent for hop in hops for sent in as_sent(type, hop, conversion.compression))


def loop_overhead(loop: Loop, whole: Set[Local], costs: Costs) -> float:
    """What a loop adds: each turn launches its kernels, reads what is not cut, and adds to the partial results."""

    def moving(local: Local) -> float:
        return costs.moving(local.value.type, local.layout)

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
            turn += sum(costs.latency(hop) for _, hop in hops_of(instruction, costs))
        elif call and not costs.fused.issuperset(instruction.node.results):
            ring = ring_load(call, instruction.strategy, costs.mesh) if isinstance(instruction, Run) else None
            turn += costs.hardware.kernel_latency * (ring.kernels if ring else 1)
            turn += ring.messages * costs.hardware.all_to_all(costs.mesh, ring.axis)[1] if ring else 0
    return once + (loop.count - 1) * turn + (_staggering(loop, costs) if loop.staggered else 0)


def _staggering(loop: Loop, costs: Costs) -> float:
    """A loop that only saves time must also pay for what is small beside the cost of saving memory another way.

    Those are the calls of its parts, the copies of chunks whose rows lie apart, and its sums' float32 buffers.
    """
    seconds = TURN * loop.count * sum(len(_collectives(each, costs)) for each in loop.body)
    for local, cut in loop.cuts:
        if isinstance(cut, Shard) and local_outer(cut, local.layout, costs.mesh) > 1:
            seconds += 2 * costs.moving(local.value.type, local.layout)
    for local, placement in loop.placements.items():
        if isinstance(placement, Partial):
            passes = 2 if local.value.type.dtype.itemsize >= 4 else 6 + 3 * loop.count
            seconds += passes * costs.moving(local.value.type, local.layout)
    return seconds
