"""The memory of one stage of a step with microbatches, turn by turn. Each task's code is followed only once."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from autopar.analysis.cost import local_bytes
from autopar.codegen.emit import Routine
from autopar.codegen.memory.ledger import Ledger, Profiler, follow
from autopar.ir.decisions import Passes
from autopar.ir.graph import Role, When
from autopar.schedule.instructions import Job, Local, Work
from autopar.schedule.pipeline.schedule import Bundle, Course, Key, Kind, Message


def follow_stage(
    course: Course, stage: int, code: Mapping[Job, Sequence[Routine]], ledger: Ledger, profile: Profiler
) -> None:
    (schedule,), (bundles,) = course.schedules, course.bundles
    assert (pipeline := schedule.decisions.pipeline) is not None
    sizes: dict[Local, int] = {}
    """Of what a task has made: the memory that it holds on to."""

    def size(local: Local) -> int:
        return sizes[local] if local in sizes else local_bytes(local.value.type, local.layout, schedule.decisions.mesh)

    def total(tensors: Iterable[Local]) -> int:
        return sum(size(local) * schedule.counts[local] for local in tensors)

    @functools.cache
    def bytes_of(bundle: Bundle) -> int:
        return total(bundles[bundle])

    @functools.cache
    def rises(job: Job, read: tuple[Bundle, ...], dying: frozenset[Bundle], made: tuple[Bundle, ...]) -> dict[int, int]:
        """By phase, how far a task's peak lies above the level at which it starts."""
        task = schedule.tasks[job]
        windows = [run.outputs[0] for run in task.windows]
        alive = {local: ("", size(local)) for local in chain(windows, *map(bundles.__getitem__, dying))}
        results = [local for bundle in (*made, *set(read) - dying) for local in bundles[bundle]]
        results += [run.inputs[0] for run in task.joins]
        level, found = total(windows), {}
        for phase, effect in follow(schedule, code[job], alive, results, {}, profile):
            found[-1 if job.when is When.AFTER else phase] = level + effect.rise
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
    for action in course.actions[stage]:
        job, is_ours = action.turn.job, lambda key: key not in returned and key not in sending.values()
        for key in (*(message.key for message in action.posts), *action.fills):
            add(key)
        ledger.free([key for key in map(sending.pop, action.settles) if key in ended and is_ours(key)])
        returned.update(action.reads if job.work in (Work.RETURN, Work.FINISH) else ())
        dying = [key for key in action.reads if key in action.frees and is_ours(key) and ledger.size(key)]
        if code.get(job):
            read, made = (tuple(key.bundle for key in keys) for keys in (action.reads, action.makes))
            for phase, rise in rises(job, read, frozenset(key.bundle for key in dying), made).items():
                ledger.reach(phase, rise)
        for key in action.makes:
            add(key)
        sending.update((message, message.key) for message in action.sends)
        ended.update(action.frees)
        ledger.free(list(filter(is_ours, action.frees)))
        if job == Job(Work.RETURN, When.AFTER, stage) and pipeline.passes is not Passes.EARLY:
            ledger.add("tangents", "outputs", tangents)


def _kind(bundle: Bundle) -> str:
    if bundle.is_per_microbatch:
        return "activations"
    if bundle.maker.work in (Work.BACKWARD, Work.WEIGHTS):
        return "gradients"
    is_weight = bundle.kind is Kind.PARAMETER or bundle.maker.when is When.BEFORE
    return "weights' copies" if is_weight else "inputs and buffers" if bundle.maker.when is When.SHARED else "outputs"
