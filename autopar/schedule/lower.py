"""From a graph and decisions to the schedule that is timed, simulated and emitted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Role
from autopar.schedule.abridge import abridge
from autopar.schedule.instructions import (
    Convert,
    Local,
    Order,
    Run,
    Schedule,
    Segment,
    needed_before,
)
from autopar.schedule.loops import Looped, with_loops
from autopar.schedule.order import order
from autopar.schedule.overlap import with_overlap
from autopar.schedule.pipeline.tasks import in_tasks
from autopar.schedule.segments import segments_of
from autopar.schedule.transfers import with_transfers


def lower(graph: Graph, decisions: Decisions, ordered: Order | None = None) -> Schedule:
    """Order the nodes, roll the chunk loops, move collectives to overlap compute, replay nested regions, and offload.

    A caller that has `order(graph, decisions)` already passes it as `ordered`. Loops and overlap do not change it.
    """
    ordered = order(graph, decisions) if ordered is None else ordered
    schedule = (in_tasks if decisions.pipeline else _in_passes)(
        graph, decisions, ordered, with_loops(ordered, decisions)
    )
    return with_transfers(schedule) if decisions.offload else schedule


def lower_abridged(graph: Graph, decisions: Decisions) -> Schedule:
    """A schedule with the time and memory of `lower`'s, in which a few blocks stand for all. It cannot be run."""
    short = abridge(graph, decisions)
    return replace(lower(short.graph, short.decisions), abridged=short.stands_for)


def _in_passes(graph: Graph, decisions: Decisions, ordered: Order, looped: Sequence[Looped]) -> Schedule:
    readers = Counter(local for phase in looped for instruction in phase for local in instruction.inputs)
    phases = with_overlap(looped, graph, decisions.mesh) if decisions.overlap else looped
    segments = [segment for index, phase in enumerate(phases) for segment in segments_of(index, phase, readers)]
    forward = [segment for segment in segments if segment.phase < len(graph.regions)]
    backward = segments[len(forward) :]
    for regions in decisions.replays:
        again = [segment for segment in forward if segment.phase in regions]
        backward = _with_replay(backward, again, graph.mirror(regions.stop))
    return Schedule(graph, decisions, ordered, tuple(forward), tuple(backward), tuple(_deferred(ordered, decisions)))


def _with_replay(backward: list[Segment], again: Sequence[Segment], phase: int) -> list[Segment]:
    """The backward pass, with those of the forward segments `again` that it needs run just before `phase`."""
    at = next((index for index, segment in enumerate(backward) if segment.phase >= phase), len(backward))
    needed, replay = needed_before(backward[at:]), []
    for segment in reversed(again):
        if not needed.isdisjoint(segment.outputs):
            needed.update(segment.inputs)
            replay.append(segment)
    return [*backward[:at], *reversed(replay), *backward[at:]]


def _deferred(ordered: Order, decisions: Decisions) -> Iterator[Convert]:
    for run in (each for phase in ordered for each in phase) if decisions.accumulates else ():
        if isinstance(run, Run) and run.node.role is Role.GRADIENT:
            (returned,), (stored,) = run.outputs, decisions.strategies[run.node].operands
            if returned.layout != stored:
                yield Convert((returned,), (Local(returned.value, stored),), decisions.compression)
