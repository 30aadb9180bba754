"""The memory of one stage of a step with microbatches, action by action. Each task's code is followed only once."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from autopar.analysis.cost import local_bytes
from autopar.codegen.emit import Routine
from autopar.codegen.memory.ledger import Ledger, Profiler, follow
from autopar.ir.decisions import Passes
from autopar.ir.graph import Role, When
from autopar.schedule.instructions import Computation, Local, TaskId
from autopar.schedule.pipeline.schedule import Bundle, BundleKind, Key, Message, PipelineSchedule


def follow_actions(
    scheduled: PipelineSchedule, stage: int, code: Mapping[TaskId, Sequence[Routine]], ledger: Ledger, profile: Profiler
) -> None:
    """Add a stage's actions to the ledger, with the tensors that it receives, keeps for later ones, and sends."""
    (schedule,), (bundles,) = scheduled.schedules, scheduled.bundles
    pipeline = schedule.decisions.pipeline
    assert pipeline is not None
    sizes: dict[Local, int] = {}
    """The memory that each tensor holds on to, of those that a task has made."""

    def size(local: Local) -> int:
        return sizes[local] if local in sizes else local_bytes(local.value.type, local.layout, schedule.decisions.mesh)

    def total(tensors: Iterable[Local]) -> int:
        return sum(size(local) * schedule.counts[local] for local in tensors)

    @functools.cache
    def bytes_of(bundle: Bundle) -> int:
        return total(bundles[bundle])

    @functools.cache
    def rises(
        task_id: TaskId, read: tuple[Bundle, ...], dying: frozenset[Bundle], made: tuple[Bundle, ...]
    ) -> dict[int, int]:
        """By phase, how far a task's peak lies above the level at which it starts."""
        task = schedule.tasks[task_id]
        windows = [run.outputs[0] for run in task.windows]
        alive = {local: ("", size(local)) for local in chain(windows, *map(bundles.__getitem__, dying))}
        results = [local for bundle in (*made, *set(read) - dying) for local in bundles[bundle]]
        results += [run.inputs[0] for run in task.joins]
        level, found = total(windows), dict[int, int]()
        for phase, effect in follow(schedule, code[task_id], alive, results, {}, profile):
            counted = -1 if task_id.when is When.AFTER else phase
            found[counted] = max(level + effect.rise, found.get(counted, level))
            level += effect.change.total()
        sizes.update((x, alive[x][1] if x in alive else 0) for bundle in made for x in bundles[bundle])
        return found

    def add(key: Key) -> None:
        if not ledger.size(key):
            ledger.add(key, _kind(key.bundle), bytes_of(key.bundle))

    sending: dict[Message, Key] = {}
    ended: set[Key] = set()
    """Freed, unless a send or the caller still holds them."""
    returned: set[Key] = set()
    tangents = total(schedule.ports(Role.TANGENT).values())

    def is_ours(key: Key) -> bool:
        return key not in returned and key not in sending.values()

    for action in scheduled.actions[stage]:
        task_id = action.task
        for key in (*(message.key for message in action.posts), *action.fills):
            add(key)
        ledger.free([key for key in map(sending.pop, action.settles) if key in ended and is_ours(key)])
        if task_id.computation in (Computation.RETURN, Computation.FINISH):
            returned.update(action.reads)
        dying = [key for key in action.reads if key in action.frees and is_ours(key) and ledger.size(key)]
        if code.get(task_id):
            read, made = (tuple(key.bundle for key in keys) for keys in (action.reads, action.makes))
            for phase, rise in rises(task_id, read, frozenset(key.bundle for key in dying), made).items():
                ledger.reach(phase, rise)
        for key in action.makes:
            add(key)
        sending.update((message, message.key) for message in action.sends)
        ended.update(action.frees)
        ledger.free([key for key in action.frees if is_ours(key)])
        if task_id == TaskId(Computation.RETURN, When.AFTER, stage) and pipeline.passes is not Passes.EARLY:
            ledger.add("tangents", "outputs", tangents)


def _kind(bundle: Bundle) -> str:
    if bundle.is_per_microbatch:
        return "activations"
    if bundle.maker.computation in (Computation.BACKWARD, Computation.WEIGHTS):
        return "gradients"
    if bundle.kind is BundleKind.PARAMETER or bundle.maker.when is When.BEFORE:
        return "weights' copies"
    return "inputs and buffers" if bundle.maker.when is When.SHARED else "outputs"
