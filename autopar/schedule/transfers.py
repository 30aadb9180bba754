"""Offload: fetch what a phase reads while the one before computes, and stash what it leaves during the next.

    fetch 1, wait 1, fetch 2, block 1, stash 1, wait 2, fetch 3, block 2, wait for stash 1, stash 2, ...

Off the device, a tensor is a *handle*. Fetching it defines the same `Local` again, so no instruction changes.
"""

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Node, Role, Value, When
from autopar.ops import host
from autopar.schedule.instructions import Local, Schedule, Segment, Task, Transfer, Work, needed_before
from autopar.schedule.pipeline.tasks import passes_of

_HANDLES: weakref.WeakKeyDictionary[Local, Local] = weakref.WeakKeyDictionary()
"""Schedules that share an order, as those with fewer tangents do, share their handles too."""


def with_transfers(schedule: Schedule) -> Schedule:
    graph, offload = schedule.graph, schedule.decisions.offload
    state = (x for node, x in schedule.ends.items() if _is_offloaded(schedule, node))
    kept = (x for x in _kept(schedule) if graph.region_of(graph.producer[x.value]) in offload.activations)
    activations = (x for x in kept if x.value.type.ndim and not is_marker(graph.producer[x.value], host.plain))
    handles = {x: _HANDLES.setdefault(x, _standing_for(x, "away")) for x in (*state, *activations)}

    def moved(segments: Sequence[Segment], staying: Collection[Local] = ()) -> tuple[Segment, ...]:
        return tuple(_with_transfers(segments, handles, offload.quiet, staying))

    if not schedule.tasks:
        forward = moved(schedule.forward)
        returned = {x for node, x in schedule.ends.items() if node.role is Role.GRADIENT}
        return replace(
            schedule, forward=forward, backward=moved(schedule.backward, handles.keys() - returned), handles=handles
        )

    def task(own: Task) -> Task:
        return replace(own, segments=moved(own.segments), returned=tuple(handles.get(x, x) for x in own.returned))

    tasks = {job: task(own) for job, own in schedule.tasks.items()}
    return replace(schedule, tasks=tasks, handles=handles, **passes_of(tasks))


def _is_offloaded(schedule: Schedule, node: Node) -> bool:
    parameter = node if node.role is Role.PARAMETER else schedule.graph.parameter_of(node)
    return parameter is not None and parameter.name in schedule.decisions.offload.parameters


def _kept(schedule: Schedule) -> Iterator[Local]:
    """With microbatches, those that only the segments of their own span's backward pass read."""
    if not schedule.tasks:
        yield from schedule.kept
        return
    readers: dict[Local, set[tuple[bool, int]]] = {}
    for job, task in schedule.tasks.items():
        for local in task.inputs:
            readers.setdefault(local, set()).add((job.work is not Work.FORWARD and job.when is When.EACH, job.span))
    for job, task in schedule.tasks.items():
        if (job.work, job.when) == (Work.FORWARD, When.EACH):
            yield from (local for local in task.made if readers.get(local) == {(True, job.span)})


def _with_transfers(
    segments: Sequence[Segment], handles: Mapping[Local, Local], quiet: Collection[int], staying: Collection[Local]
) -> Iterator[Segment]:
    """What the segments make is stashed after its last use, unless it is `staying`, as what a replay makes is."""
    visits = [(phase, list(run)) for phase, run in groupby(segments, lambda segment: segment.phase)]
    reads = [
        [x for x in dict.fromkeys(x for segment in run for x in segment.inputs) if x in handles] for _, run in visits
    ]
    last = {x: index for index, own in enumerate(reads) for x in own}
    made: set[Local] = set()
    fetches, stashes = [], [list[Local]() for _ in visits]
    for index, (_, run) in enumerate(visits):
        wanted, recent = needed_before(run), reads[index - 1] if index else ()
        fetches.append([x for x in reads[index] if x in wanted and x not in made and x not in recent])
        for x in (x for segment in run for x in segment.outputs if x in handles):
            made.add(x)
            stashes[max(index, last.get(x, 0))] += [x] * (x not in staying)

    arriving = [_transfer([handles[x] for x in own], own, fetches=True) for own in fetches]
    leaving = [_transfer(own, [handles[x] for x in own], fetches=False) for own in stashes]
    is_open = [phase not in quiet for phase, _ in visits]
    for index, (phase, run) in enumerate(visits):
        has_next, was_open = index + 1 < len(visits), index > 0 and is_open[index - 1]
        before = arriving[index][was_open:] + (arriving[index + 1][:1] if has_next and is_open[index] else [])
        after = leaving[index - 1][1:] if index and is_open[index] else []
        after += leaving[index][: 1 if has_next and is_open[index + 1] else 2]
        yield from (*(replace(x, phase=phase) for x in before), *run, *(replace(x, phase=phase) for x in after))


def _transfer(sources: Sequence[Local], targets: Sequence[Local], fetches: bool) -> list[Segment]:
    """Its start and its wait, unless there is nothing to copy."""
    travelling = tuple(_standing_for(x, "travelling") for x in (targets if fetches else sources))
    start = Segment(0, Transfer(fetches, is_start=True), tuple(sources), travelling)
    return [start, Segment(0, Transfer(fetches, is_start=False), travelling, tuple(targets))] * bool(sources)


def _standing_for(local: Local, state: str) -> Local:
    return Local(Value(f"{local.value.name}.{state}", local.value.type), local.layout, local.when)
