"""Offload: fetch what a phase reads while the one before computes, and stash what it leaves during the next.

    fetch 1, wait 1, fetch 2, block 1, stash 1, wait 2, fetch 3, block 2, wait for stash 1, stash 2, ...

Off the device, a tensor is a *handle*. Fetching it defines the same `Local` again, so no instruction changes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch

from autopar.analysis.offloading import narrow_reads
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Node, Role, Value, When
from autopar.ops import host
from autopar.schedule.instructions import Computation, Local, Schedule, Segment, TaskId, Transfer, needed_before


def with_transfers(schedule: Schedule, known: Mapping[Local, Local]) -> Schedule:
    """The schedule with its fetches and stashes. Tensors that have a `known` handle keep it."""
    graph, offload = schedule.graph, schedule.decisions.offload
    state = (x for node, x in schedule.ends.items() if _is_offloaded(schedule, node))
    kept = (x for x in _kept(schedule) if graph.region_of(graph.producer[x.value]) in offload.activations)
    activations = (x for x in kept if x.value.type.ndim and not is_marker(graph.producer[x.value], host.plain))
    handles = {x: known.get(x) or _standing_for(x, "offloaded") for x in (*state, *activations)}
    remade = handles.keys() - schedule.ports(Role.GRADIENT).values()

    tasks = {}
    for task_id, task in schedule.tasks.items():
        staying = () if task_id.is_forward else remade
        segments = _with_transfers(task.segments, handles, offload.quiet, staying, narrow_reads(graph))
        returned = (handles.get(x, x) for x in task.returned)
        tasks[task_id] = replace(task, segments=tuple(segments), returned=tuple(returned))
    return replace(schedule, tasks=tasks, handles=handles)


def _is_offloaded(schedule: Schedule, node: Node) -> bool:
    parameter = node if node.role is Role.PARAMETER else schedule.graph.parameter_of(node)
    return parameter is not None and parameter.name in schedule.decisions.offload.parameters


def _kept(schedule: Schedule) -> Iterator[Local]:
    """The activations that only their own virtual stage's backward pass reads, for their own microbatch."""
    readers: dict[Local, set[TaskId]] = defaultdict(set)
    for task_id, task in schedule.tasks.items():
        is_weights = task_id.computation is Computation.WEIGHTS
        for local in task.inputs:
            readers[local].add(task_id._replace(computation=Computation.BACKWARD) if is_weights else task_id)
    for task_id, task in schedule.tasks.items():
        if task_id.is_forward and task_id.when is When.EACH:
            backward = {task_id._replace(computation=Computation.BACKWARD)}
            yield from (local for local in task.made if readers.get(local) == backward)


def _with_transfers(
    segments: Sequence[Segment],
    handles: Mapping[Local, Local],
    quiet: Collection[int],
    staying: Collection[Local],
    narrow: Mapping[Value, torch.dtype],
) -> Iterator[Segment]:
    """One task's segments. What they make is stashed after its last use, unless it is `staying`, as a replay's is."""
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
            if x not in staying:
                stashes[max(index, last.get(x, 0))].append(x)

    arriving = [_Copy.of([handles[x] for x in own], own, True, [narrow.get(x.value) for x in own]) for own in fetches]
    leaving = [_Copy.of(own, [handles[x] for x in own], fetches=False) for own in stashes]
    # Tensors travel during a neighbouring phase if that is not quiet, and otherwise between the two.
    is_open = [*(phase not in quiet for phase, _ in visits), False]
    for index, (phase, run) in enumerate(visits):
        before = [*([] if is_open[index - 1] else arriving[index].start), *arriving[index].wait]
        if is_open[index] and index + 1 < len(visits):
            before += arriving[index + 1].start
        after = [*(leaving[index - 1].wait if index and is_open[index] else []), *leaving[index].start]
        if not is_open[index + 1]:
            after += leaving[index].wait
        yield from (*(replace(x, phase=phase) for x in before), *run, *(replace(x, phase=phase) for x in after))


class _Copy(NamedTuple):
    """The segments that copy some tensors to the device or off it. Each list is empty if there are no tensors."""

    start: list[Segment]
    wait: list[Segment]

    @staticmethod
    def of(
        sources: Sequence[Local], targets: Sequence[Local], fetches: bool, narrow: Sequence[torch.dtype | None] = ()
    ) -> "_Copy":
        if not sources:
            return _Copy([], [])
        travelling = tuple(_standing_for(x, "travelling") for x in (targets if fetches else sources))
        return _Copy(
            [Segment(0, Transfer(fetches, True, tuple(narrow)), tuple(sources), travelling)],
            [Segment(0, Transfer(fetches, is_start=False), travelling, tuple(targets))],
        )


def _standing_for(local: Local, state: str) -> Local:
    return Local(Value(f"{local.value.name}.{state}", local.value.type), local.layout, local.when)
