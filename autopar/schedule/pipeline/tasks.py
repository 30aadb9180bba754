"""Sorting the instructions of a graph with microbatches into tasks: by pass, by when they run, and by span."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.decisions import Decisions, Pipeline
from autopar.ir.graph import Graph, Role, When
from autopar.ops import microbatches as markers
from autopar.schedule.instructions import (
    Accumulate,
    Instruction,
    Job,
    Local,
    Loop,
    Order,
    Run,
    Schedule,
    Segment,
    Task,
    Work,
    is_sink,
    is_source,
)
from autopar.schedule.loops import Looped
from autopar.schedule.overlap import Overlapped, with_overlap
from autopar.schedule.segments import segments_of

Item = Instruction | Loop


def in_tasks(graph: Graph, decisions: Decisions, ordered: Order, looped: Sequence[Looped]) -> Schedule:
    assert (pipeline := decisions.pipeline) is not None
    readers = Counter(local for phase in looped for item in phase for local in item.inputs)
    windows = {x.outputs[0]: x for phase in looped for x in phase if isinstance(x, Run) and _is(x, markers.window)}
    segments: dict[Job, list[Segment]] = defaultdict(list)
    joins: dict[Job, list[Run]] = defaultdict(list)
    for when in When:
        own: list[Looped] = [[item for item in phase if _when(item) is when] for phase in looped]
        is_split = when is When.EACH and pipeline.schedule == "zero-bubble"
        parts: Sequence[list[Looped]] = _parted(own, graph, pipeline) if is_split else [own]
        for usual, phases in zip((None, Work.WEIGHTS), parts, strict=False):
            emitted = [[*_emitted(phase)] for phase in phases]
            overlaps = decisions.overlap and when is When.EACH
            moved: Sequence[Overlapped] = (
                with_overlap(emitted, graph, decisions.mesh, pipeline.spans) if overlaps else emitted
            )
            for index, items in enumerate(moved):
                work = usual or (Work.FORWARD if index < len(graph.regions) else Work.BACKWARD)
                job = Job(work, when, 0 if when is When.SHARED else pipeline.spans[graph.region_at(index)])
                segments[job] += segments_of(index, items, readers)
                joins[job] += [x for x in phases[index] if isinstance(x, Run) and _is(x, markers.joined)]

    def task(job: Job) -> Task:
        steps: list[Segment | Run] = [*segments[job], *joins[job]]
        cut = dict.fromkeys(windows[local] for step in steps for local in step.inputs if local in windows)
        return Task(tuple(segments[job]), tuple(cut), tuple(joins[job]))

    tasks = {job: task(job) for job in segments if segments[job] or joins[job]} | dict(
        _returns(graph, pipeline, looped)
    )
    return Schedule(graph, decisions, ordered, tasks=tasks, **passes_of(tasks))


def passes_of(tasks: Mapping[Job, Task]) -> dict[str, Any]:
    """The tasks' segments, as a schedule's `forward` and `backward`."""
    return {
        name: tuple(x for job, task in tasks.items() if (job.work is Work.FORWARD) == is_forward for x in task.segments)
        for name, is_forward in (("forward", True), ("backward", False))
    }


def _is(run: Run, op: object) -> bool:
    return is_marker(run.node, op)


def _when(item: Item) -> When:
    return item.node.when if isinstance(item, Run) else When.EACH if isinstance(item, Loop) else item.outputs[0].when


def _emitted(phase: Looped) -> Iterator[Item]:
    for item in phase:
        if not isinstance(item, Run) or not (is_source(item) or is_marker(item.node, markers.window, markers.joined)):
            yield Accumulate(item) if isinstance(item, Run) and _is(item, markers.total) else item


def _parted(phases: Sequence[Looped], graph: Graph, pipeline: Pipeline) -> tuple[list[Looped], list[Looped]]:
    """What another span's backward pass waits for, with all of forward; and the rest of backward."""
    middle = len(graph.regions)
    urgent: list[Looped] = list(phases)
    rest: list[Looped] = [[] for _ in phases]
    needed: set[Local] = set()
    for _, run in groupby(range(len(phases) - 1, middle - 1, -1), lambda i: pipeline.spans[graph.region_at(i)]):
        for index in (indices := list(run)):
            chosen = set()
            for item in reversed(phases[index]):
                if not needed.isdisjoint(item.outputs):
                    needed.update(item.inputs)
                    chosen.add(id(item))
            urgent[index] = [item for item in phases[index] if id(item) in chosen]
            rest[index] = [item for item in phases[index] if id(item) not in chosen]
        needed.update(local for index in indices for item in phases[index] for local in item.inputs)
    return urgent, rest


def _returns(graph: Graph, pipeline: Pipeline, phases: Sequence[Looped]) -> Iterator[tuple[Job, Task]]:
    """Every stage returns the outputs, the buffers and the inputs' gradients, but only its own parameters' part."""
    ends = {node.name: node for node in graph.nodes if not node.call and node.uses}
    sinks = [(ends[x.outputs[0].value.name], x.outputs[0]) for phase in phases for x in phase if is_sink(x)]
    for stage in range(pipeline.stages):
        own = [(n, x) for n, x in sinks if not (p := graph.parameter_of(n)) or pipeline.homes[p.name] == stage]
        for work in (Work.RETURN, Work.FINISH):
            returned = tuple(local for node, local in own if (node.role is Role.GRADIENT) == (work is Work.FINISH))
            yield Job(work, When.AFTER, stage), Task((), returned=returned)
