"""Sorting a step's instructions into tasks: by pass, by when they run, and by virtual stage.

A step without microbatches is one stage with one microbatch, and so has one forward task and one backward task.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, product

from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.decisions import Decisions, Pipeline
from autopar.ir.graph import Graph, Role, When
from autopar.ops import microbatches as markers
from autopar.schedule.instructions import (
    BACKWARD,
    FORWARD,
    Accumulate,
    Computation,
    Instruction,
    Local,
    Loop,
    Run,
    Segment,
    Task,
    TaskId,
    is_sink,
    is_source,
    needed_before,
)
from autopar.schedule.loops import Looped
from autopar.schedule.overlap import Overlapped, with_overlap
from autopar.schedule.segments import segments_of

Item = Instruction | Loop


def in_tasks(graph: Graph, decisions: Decisions, looped: Sequence[Looped]) -> dict[TaskId, Task]:
    """The step's tasks, with their instructions in segments. Collectives overlap with compute only inside a task."""
    pipeline, middle = decisions.pipeline, len(graph.regions)
    virtual_stages = pipeline.virtual_stages if pipeline else (0,) * middle
    readers = Counter(local for phase in looped for item in phase for local in item.inputs)
    segments: dict[TaskId, list[Segment]] = defaultdict(list)
    joins: dict[TaskId, list[Run]] = defaultdict(list)
    for when, backward, phases in _parts(graph, pipeline, looped):
        emitted: Sequence[Overlapped] = [[*_emitted(phase)] for phase in phases]
        if decisions.overlap and when is When.EACH:
            emitted = with_overlap(emitted, graph, decisions.mesh, virtual_stages)  # type: ignore[arg-type]
        for index, items in enumerate(emitted):
            virtual_stage = 0 if when is When.SHARED else virtual_stages[graph.region_at(index)]
            task_id = TaskId(Computation.FORWARD if index < middle else backward, when, virtual_stage)
            segments[task_id] += segments_of(index, items, readers)
            joins[task_id] += _runs_of(markers.joined, phases[index])
    for regions in decisions.replays:
        again = [segment for segment in segments[FORWARD] if segment.phase in regions]
        segments[BACKWARD] = _with_replay(segments[BACKWARD], again, graph.mirror(regions.stop))

    windows = {run.outputs[0]: run for phase in looped for run in _runs_of(markers.window, phase)}
    tasks = {}
    for task_id, own in segments.items():
        if steps := list[Segment | Run]((*own, *joins[task_id])):
            cut = dict.fromkeys(windows[local] for step in steps for local in step.inputs if local in windows)
            tasks[task_id] = Task(tuple(own), tuple(cut), tuple(joins[task_id]))
    return tasks | dict(_returns(graph, pipeline, looped))


def _parts(
    graph: Graph, pipeline: Pipeline | None, looped: Sequence[Looped]
) -> Iterator[tuple[When, Computation, Sequence[Looped]]]:
    """The instructions that run at the same point of the step, phase by phase, with what their backward ones are."""
    if pipeline is None:
        yield When.EACH, Computation.BACKWARD, looped
        return
    by_when: dict[When, list[list[Item]]] = {when: [[] for _ in looped] for when in When}
    for index, phase in enumerate(looped):
        for item in phase:
            by_when[_when(item)][index].append(item)
    for when, phases in by_when.items():
        if when is When.EACH and pipeline.schedule == "zero-bubble":
            urgent, rest = _parted(phases, graph, pipeline)
            yield from ((when, Computation.BACKWARD, urgent), (when, Computation.WEIGHTS, rest))
        else:
            yield when, Computation.BACKWARD, phases


def _with_replay(backward: list[Segment], again: Sequence[Segment], phase: int) -> list[Segment]:
    """The backward pass, with those of the forward segments `again` that it needs run just before `phase`."""
    at = next((index for index, segment in enumerate(backward) if segment.phase >= phase), len(backward))
    needed, replay = needed_before(backward[at:]), []
    for segment in reversed(again):
        if not needed.isdisjoint(segment.outputs):
            needed.update(segment.inputs)
            replay.append(segment)
    return [*backward[:at], *reversed(replay), *backward[at:]]


def _runs_of(marker: object, phase: Looped) -> list[Run]:
    return [item for item in phase if isinstance(item, Run) and is_marker(item.node, marker)]


def _when(item: Item) -> When:
    return item.node.when if isinstance(item, Run) else When.EACH if isinstance(item, Loop) else item.outputs[0].when


def _emitted(phase: Looped) -> Iterator[Item]:
    """The instructions that become code. The stage's runner cuts windows and fills joins."""
    for item in phase:
        if not isinstance(item, Run):
            yield item
        elif is_marker(item.node, markers.total):
            yield Accumulate(item)
        elif not is_source(item) and not is_marker(item.node, markers.window, markers.joined):
            yield item


def _parted(phases: Sequence[Looped], graph: Graph, pipeline: Pipeline) -> tuple[list[Looped], list[Looped]]:
    """What another virtual stage's backward pass waits for, with all of forward; and the rest of backward."""
    middle = len(graph.regions)
    urgent: list[Looped] = list(phases)
    rest: list[Looped] = [[] for _ in phases]
    needed: set[Local] = set()
    for _, run in groupby(
        range(len(phases) - 1, middle - 1, -1), lambda i: pipeline.virtual_stages[graph.region_at(i)]
    ):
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


def _returns(graph: Graph, pipeline: Pipeline | None, phases: Sequence[Looped]) -> Iterator[tuple[TaskId, Task]]:
    """The tasks that return the step's results.

    Every stage returns the outputs, the buffers and the inputs' gradients, but only its own parameters' part.
    """
    ends = {node.name: node for node in graph.nodes if not node.call and node.uses}
    stages = range(pipeline.stages if pipeline else 1)
    returned: dict[tuple[Computation, int], list[Local]] = defaultdict(list)
    for local in (item.outputs[0] for phase in phases for item in phase if is_sink(item)):
        node = ends[local.value.name]
        parameter = graph.parameter_of(node)
        for stage in [pipeline.owners[parameter.name]] if pipeline and parameter else stages:
            returned[Computation.FINISH if node.role is Role.GRADIENT else Computation.RETURN, stage].append(local)
    for stage, computation in product(stages, (Computation.RETURN, Computation.FINISH)):
        yield TaskId(computation, When.AFTER, stage), Task((), returned=tuple(returned[computation, stage]))
