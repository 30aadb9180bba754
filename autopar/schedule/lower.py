"""From a graph and decisions to the schedule that is timed, simulated and emitted."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Role
from autopar.schedule.abridge import abridge
from autopar.schedule.instructions import Convert, Local, Order, Run, Schedule
from autopar.schedule.loops import with_loops
from autopar.schedule.order import order, with_zeros
from autopar.schedule.tasks import in_tasks
from autopar.schedule.transfers import with_transfers


def lower(graph: Graph, decisions: Decisions) -> Schedule:
    """Order the nodes, roll the chunk loops, sort them into tasks with overlapped collectives, and add transfers."""
    return _lower(graph, decisions, order(graph, decisions), {})


def lower_abridged(graph: Graph, decisions: Decisions) -> Schedule:
    """A schedule with the time and memory of `lower`'s, in which a few blocks stand for all. It cannot be run."""
    short = abridge(graph, decisions)
    return replace(lower(short.graph, short.decisions), abridged=short.stands_for)


def without_tangents(schedule: Schedule, absent: frozenset[int]) -> Schedule:
    """The schedule for when the outputs at the `absent` ports get no gradient. It shares the other's tensors."""
    if not absent:
        return schedule
    return _lower(schedule.graph, schedule.decisions, with_zeros(schedule.order, absent), schedule.handles)


def _lower(graph: Graph, decisions: Decisions, ordered: Order, handles: Mapping[Local, Local]) -> Schedule:
    tasks = in_tasks(graph, decisions, with_loops(ordered, decisions))
    deferred = tuple(_deferred(ordered, decisions)) if decisions.accumulates else ()
    schedule = Schedule(graph, decisions, ordered, tasks, deferred)
    return with_transfers(schedule, handles) if decisions.offload else schedule


def _deferred(ordered: Order, decisions: Decisions) -> Iterator[Convert]:
    for run in (each for phase in ordered for each in phase):
        if isinstance(run, Run) and run.node.role is Role.GRADIENT:
            (returned,), (stored,) = run.outputs, decisions.strategies[run.node].operands
            if returned.layout != stored:
                yield Convert((returned,), (Local(returned.value, stored),), decisions.compression)
