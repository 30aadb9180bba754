"""A step with microbatches from start to end: each stage's actions, with its messages and the tensors that it frees.

Tensors that have the same maker and the same readers are stored, sent and freed together, as a *bundle*. One that
another stage reads goes straight there, once, so skip connections and tied weights need nothing of their own.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from autopar.errors import PlanError
from autopar.ir.decisions import Passes, Pipeline
from autopar.ir.graph import Role, When
from autopar.schedule.instructions import Computation, Local, Schedule, TaskId
from autopar.schedule.pipeline.actions import ONCE, Action, Position, actions_of, play

SCRATCH = -2
"""In place of a microbatch's number: totals and joins that a second forward pass fills for nothing."""


class BundleKind(IntEnum):
    """Where a bundle's tensors come from."""

    GIVEN = 0  # every stage has it: an input, a seed or a tangent
    PARAMETER = 1
    MADE = 2
    TOTAL = 3
    JOIN = 4


class Bundle(NamedTuple):
    """Names the tensors that have one maker and the same readers."""

    kind: BundleKind
    maker: TaskId
    """For parameters, only its stage counts."""
    readers: tuple[TaskId, ...]

    @property
    def is_per_microbatch(self) -> bool:
        return self.kind is BundleKind.MADE and self.maker.when is When.EACH


class Key(NamedTuple):
    """A bundle as one microbatch has it, or as all share it."""

    bundle: Bundle
    microbatch: int


class Message(NamedTuple):
    """The sending of a bundle from one stage to another."""

    key: Key
    sender: int
    receiver: int


@dataclass(eq=False)
class ScheduledAction:
    """An action, with what goes before and after it in the order of these fields."""

    task: TaskId
    microbatch: int
    posts: list[Message] = field(default_factory=list)
    """Receives to start."""
    settles: list[Message] = field(default_factory=list)
    """Sends to wait for, which frees their tensors."""
    awaits: list[Message] = field(default_factory=list)
    reads: list[Key] = field(default_factory=list)
    fills: list[Key] = field(default_factory=list)
    """Totals and joins. The first action that fills one makes it."""
    makes: list[Key] = field(default_factory=list)
    sends: list[Message] = field(default_factory=list)
    frees: list[Key] = field(default_factory=list)


@dataclass(frozen=True)
class PipelineSchedule:
    """What every stage does in a step, in order."""

    schedules: Sequence[Schedule]
    """One for each width of microbatch, the widest first."""
    bundles: Sequence[Mapping[Bundle, tuple[Local, ...]]]
    """Of each schedule."""
    actions: Sequence[Sequence[ScheduledAction]]
    """Of each stage."""
    sources: Mapping[Message, Position]
    """The action after which each is sent."""

    def variant(self, microbatch: int) -> int:
        """Which of the schedules a microbatch goes by."""
        split = self.schedules[0].graph.microbatches
        assert split is not None
        is_narrow = microbatch >= 0 and split.sizes[microbatch % len(split.sizes)] != split.width
        return 1 if is_narrow and len(self.schedules) > 1 else 0

    def locals_of(self, key: Key) -> tuple[Local, ...]:
        return self.bundles[self.variant(key.microbatch)][key.bundle]


def schedule_pipeline(schedules: Sequence[Schedule]) -> PipelineSchedule:
    """Put the tasks in order, and add the messages. Given only the widest schedule, all microbatches are as wide."""
    first = schedules[0]
    pipeline, split = first.decisions.pipeline, first.graph.microbatches
    assert pipeline and split
    bundles, task_ids = _bundles(schedules, pipeline), frozenset(x for schedule in schedules for x in schedule.tasks)
    shape = pipeline.stages, pipeline.depth, pipeline.schedule, pipeline.passes
    return PipelineSchedule(schedules, bundles, *_arranged(*shape, len(split.sizes), task_ids, tuple(bundles[0])))


@functools.lru_cache(maxsize=4)
def _arranged(
    stages: int,
    depth: int,
    schedule: str,
    passes: Passes,
    count: int,
    task_ids: frozenset[TaskId],
    bundles: tuple[Bundle, ...],
) -> tuple[list[list[ScheduledAction]], dict[Message, Position]]:
    """Each stage's actions, and the messages' sources. Most of the decisions that the planner tries share them."""
    pipeline = Pipeline(stages, tuple(range(stages * depth)), {}, schedule, passes)
    orders = ([x for x in actions_of(pipeline, count, stage) if x.task in task_ids] for stage in range(stages))
    actions = [[ScheduledAction(*action) for action in _with_start(own)] for own in orders]
    _wire(actions, bundles, count if passes is Passes.AGAIN else None)
    sources = _route(actions, pipeline)
    for own in actions:
        _free(own)
    return actions, sources


def verify_pipeline(pipeline: PipelineSchedule) -> PipelineSchedule:
    """Checks that the step ends even if each send and each receive blocks until its peer has come to the other.

    NCCL's do not block, but anything that follows one may wait for the whole device, and so for the message: a kernel
    that is loaded or tuned, or an allocation that frees the cache.
    """
    actions = pipeline.actions
    steps = [[step for x in own for step in (*x.posts, x, *x.sends)] for own in actions]
    positions = {(stage, step): index for stage, own in enumerate(steps) for index, step in enumerate(own)}
    waits: dict[Position, list[tuple[Position, float]]] = defaultdict(list)
    for message in pipeline.sources:
        send, post = ((stage, positions[stage, message]) for stage in (message.sender, message.receiver))
        for own, (stage, index) in ((send, post), (post, send)):
            if index:
                waits[own].append(((stage, index - 1), 0.0))
    for stage, own_actions in enumerate(actions):
        for action in own_actions:
            started = ((stage, positions[stage, message]) for message in (*action.awaits, *action.settles))
            waits[stage, positions[stage, action]] += [(position, 0.0) for position in started]
    play(list(map(len, steps)), waits, lambda _: 0)
    sent, received = (
        sorted((x for own in actions for action in own for x in getattr(action, side)), key=lambda x: x[1:])
        for side in ("sends", "posts")
    )
    assert sent == received, "autopar made an invalid schedule: messages are not received in the order of their sends"
    return pipeline


_START = TaskId(Computation.RETURN, When.SHARED, 0)
"""An action of every stage that has no task. After it, a stage sends the parameters that others read."""


def _with_start(actions: Sequence[Action]) -> list[Action]:
    """The actions with `_START`. It follows the opening, in which a guard may stop the step and nothing is sent."""
    opening = [action for action in actions if action.task.when is When.SHARED and action.task.is_forward]
    return [*opening, Action(_START), *actions[len(opening) :]]


def _bundles(schedules: Sequence[Schedule], pipeline: Pipeline) -> list[dict[Bundle, tuple[Local, ...]]]:
    """Each schedule's tensors, by bundle.

    The schedules have the same bundles. Those that all microbatches share hold the same tensors, in one order.
    """
    makers = [_makers(schedule, pipeline) for schedule in schedules]

    def identity(local: Local) -> Hashable:
        return local if local.when is When.EACH else (local.value.name, local.layout)

    readers: dict[Hashable, set[TaskId]] = defaultdict(set)
    for task_id, task in (item for schedule in schedules for item in schedule.tasks.items()):
        for local in task.inputs:
            readers[identity(local)].add(task_id)
    found: list[dict[Bundle, list[Local]]] = [defaultdict(list) for _ in schedules]
    for own, bundles in zip(makers, found, strict=True):
        for local, (kind, maker) in own.items():
            if (task_ids := readers.get(identity(local), ())) or kind >= BundleKind.TOTAL:
                bundles[Bundle(kind, maker, tuple(sorted(task_ids)))].append(local)
    every = sorted({bundle for bundles in found for bundle in bundles})
    for bundle in (bundle for bundle in every if not bundle.is_per_microbatch):
        for bundles in found:
            bundles[bundle].sort(key=lambda local: local.value.name)
        if len({tuple(map(identity, bundles[bundle])) for bundles in found}) > 1:
            raise PlanError("the plan does not hold for microbatches of both sizes")
    return [{bundle: tuple(bundles[bundle]) for bundle in every} for bundles in found]


def _makers(schedule: Schedule, pipeline: Pipeline) -> dict[Local, tuple[BundleKind, TaskId]]:
    makers: dict[Local, tuple[BundleKind, TaskId]] = {}
    for node, local in schedule.ends.items():
        if node.role is Role.PARAMETER:
            makers[local] = BundleKind.PARAMETER, _START._replace(virtual_stage=pipeline.owners[node.name])
        elif node.results:
            makers[local] = (
                BundleKind.GIVEN,
                _START._replace(computation=Computation.BACKWARD if node.role is Role.TANGENT else Computation.FORWARD),
            )
    for task_id, task in schedule.tasks.items():
        makers.update((local, (BundleKind.MADE, task_id)) for local in task.made if local not in schedule.handles)
        makers.update(dict.fromkeys(task.totals, (BundleKind.TOTAL, task_id)))
        makers.update((run.outputs[0], (BundleKind.JOIN, task_id)) for run in task.joins)
    return makers


def _wire(actions: Sequence[Sequence[ScheduledAction]], bundles: Sequence[Bundle], again: int | None) -> None:
    """What each action reads, fills and makes. Microbatches from the number `again` on run forward a second time."""
    read_by: dict[TaskId, list[Bundle]] = defaultdict(list)
    made_by: dict[TaskId, list[Bundle]] = defaultdict(list)
    for bundle in bundles:
        if bundle.kind >= BundleKind.MADE:
            made_by[bundle.maker].append(bundle)
        for reader in bundle.readers:
            read_by[reader].append(bundle)
    for action in (action for own in actions for action in own):
        task_id, microbatch = action.task, action.microbatch
        is_repeat = again is not None and microbatch >= again and task_id.computation is Computation.FORWARD
        action.reads = [Key(bundle, microbatch if bundle.is_per_microbatch else ONCE) for bundle in read_by[task_id]]
        action.makes = [Key(bundle, microbatch) for bundle in made_by[task_id] if bundle.kind is BundleKind.MADE]
        action.fills = [
            Key(x, SCRATCH if is_repeat else ONCE) for x in made_by[task_id] if x.kind is not BundleKind.MADE
        ]


def _route(actions: Sequence[Sequence[ScheduledAction]], pipeline: Pipeline) -> dict[Message, Position]:
    """Add the messages to the actions, and return the action after which each is sent.

    All actions are put in one order: that in which they would end if all tasks took equally long.

    A receive is posted before its stage's first action that comes after the sender's in that order, which is the action
    that would be running when the message is sent. So every wait is for something earlier, and none can close a cycle.
    A send is settled once it would have been read. Nothing is in flight between the call and `backward()`.
    """
    opening = [_last(own, lambda task_id: task_id == _START) for own in actions]
    returns = [_last(own, lambda task_id: task_id.computation is Computation.RETURN) for own in actions]
    complete: dict[Key, Position] = {}
    for stage, own in enumerate(actions):
        complete.update((key, (stage, index)) for index, x in enumerate(own) for key in (*x.makes, *x.fills))
    sources: dict[Message, Position] = {}
    awaited: dict[Message, int] = {}
    for stage, index, key in _reads(actions):
        if key.bundle.kind is BundleKind.PARAMETER:
            sender, at = key.bundle.maker.virtual_stage, opening[key.bundle.maker.virtual_stage]
        elif key.bundle.maker.when is When.SHARED:
            continue
        else:
            sender, at = complete[key]
        if sender != stage and (message := Message(key, sender, stage)) not in sources:
            is_in_call = pipeline.passes is not Passes.EARLY and at <= returns[sender]
            sources[message], awaited[message] = (sender, at), min(index, returns[stage]) if is_in_call else index
    waits: dict[Position, list[tuple[Position, float]]] = defaultdict(list)
    for message, index in awaited.items():
        actions[message.receiver][index].awaits.append(message)
        waits[message.receiver, index].append((sources[message], 0.0))
    times = play(list(map(len, actions)), waits, lambda at: 1 if actions[at[0]][at[1]].microbatch >= 0 else 1e-3)
    starts = [[start for start, _ in own] for own in times]

    def position(stage: int, index: int) -> tuple[bool, bool, float, int]:
        is_after_call = pipeline.passes is not Passes.EARLY and index > returns[stage]
        return index >= opening[stage], is_after_call, times[stage][index][1], stage

    order = [[position(stage, index) for index in range(len(own))] for stage, own in enumerate(actions)]
    for message in sorted(sources, key=lambda message: position(*sources[message])):
        (sender, at), receiver = sources[message], message.receiver
        is_in_call = pipeline.passes is not Passes.EARLY and at <= returns[sender]
        settle = bisect.bisect_left(starts[sender], times[receiver][awaited[message]][1])
        actions[receiver][bisect.bisect(order[receiver], order[sender][at])].posts.append(message)
        actions[sender][at].sends.append(message)
        actions[sender][min(settle, returns[sender] if is_in_call else len(starts[sender]) - 1)].settles.append(message)
    return sources


def _reads(actions: Sequence[Sequence[ScheduledAction]]) -> Iterator[tuple[int, int, Key]]:
    return ((stage, i, key) for stage, own in enumerate(actions) for i, x in enumerate(own) for key in x.reads)


def _last(actions: Sequence[ScheduledAction], test: Callable[[TaskId], bool]) -> int:
    return max(index for index, action in enumerate(actions) if test(action.task))


def _free(actions: Sequence[ScheduledAction]) -> None:
    last: dict[Key, ScheduledAction] = {}
    for action in actions:
        messages = (message.key for message in (*action.awaits, *action.sends))
        last.update(dict.fromkeys((*action.reads, *action.fills, *action.makes, *messages), action))
    for key, action in last.items():
        action.frees.append(key)
