"""Running one stage's turns of a step with microbatches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from autopar.codegen.chunks import accumulator
from autopar.codegen.emit import Emitter
from autopar.codegen.link import Linker
from autopar.ir.graph import When
from autopar.ir.layout import Partial, R, Shape, local_shape
from autopar.ir.sizes import Lengths
from autopar.schedule.instructions import Job, Local, Run, Task, Work
from autopar.schedule.pipeline.schedule import SCRATCH, Action, Course, Key, Kind, Message


class Channels(Protocol):
    """To and from the same device of the other stages. Between two of them, messages arrive in order."""

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Prepare for messages between these senders and receivers. All ranks call it together."""

    def send(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        """Returns what waits until the tensors may be freed."""

    def receive(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        """Returns what waits until they are filled."""


@dataclass
class Progress:
    """Of one call, on one stage."""

    given: dict[Local, Tensor]
    """The step's sources."""
    lengths: Sequence[Lengths]
    position: int = 0
    store: dict[Key, list[Tensor]] = field(default_factory=dict)
    returned: dict[Local, Tensor] = field(default_factory=dict)


class Stage:
    def __init__(
        self,
        course: Course,
        stage: int,
        emitter: Emitter,
        linker: Linker,
        channels: Channels | None,
        device: torch.device,
    ) -> None:
        self._course, self._actions, self._channels, self._device = course, course.actions[stage], channels, device
        self._place, self.modules = emitter.place, dict[tuple[int, Job], fx.GraphModule]()
        assert (split := course.schedules[0].graph.microbatches) is not None
        self._sizes, self._unconnected = split.sizes, {(x.sender, x.receiver) for x in course.sources}
        self._starts = [sum(split.sizes[:number]) for number in range(len(split.sizes))]
        code = [emitter.emit_stage(schedule, stage) for schedule in course.schedules]
        for action in self._actions:
            variant, job = course.variant(action.turn.number), action.turn.job
            task = course.schedules[variant].tasks.get(job)
            if task and not task.returned and (variant, job) not in self.modules:
                read, totals, made = (
                    [
                        local
                        for key in keys
                        if key.bundle.kind is not excluded
                        for local in course.bundles[variant][key.bundle]
                    ]
                    for keys, excluded in ((action.reads, None), (action.fills, Kind.JOIN), (action.makes, None))
                )
                inputs = [*read, *totals, *(run.outputs[0] for run in task.windows)]
                outputs = [*made, *(run.inputs[0] for run in task.joins)]
                name = f"{job.work.name.title()}{job.when.name.title()}{job.span}"
                self.modules[variant, job] = linker.link(name, code[variant][job], inputs, outputs)

    def run(self, progress: Progress, until: Work) -> None:
        """Take the turns up to the return of the outputs, or of the gradients."""
        if self._channels and self._unconnected:
            self._channels.connect(self._unconnected)
            self._unconnected = set()
        store, pending = progress.store, dict[Message, Callable[[], object]]()
        for action in self._actions[progress.position :]:
            progress.position += 1
            for message in action.posts:
                assert self._channels is not None
                store[message.key] = [self._blank(x, progress) for x in self._course.locals_of(message.key)]
                pending[message] = self._channels.receive(store[message.key], message.sender)
            for message in (*action.settles, *action.awaits):
                pending.pop(message)()
            self._take_turn(action, progress)
            for message in action.sends:
                assert self._channels is not None
                pending[message] = self._channels.send(self._tensors(message.key, progress), message.receiver)
            for key in action.frees:
                store.pop(key, None)
            if action.turn.job.work is until and action.turn.job.when is When.AFTER:
                return

    def _take_turn(self, action: Action, progress: Progress) -> None:
        course, (job, number) = self._course, action.turn
        variant = course.variant(number)
        if (task := course.schedules[variant].tasks.get(job)) is None:
            progress.store.update({key: [] for key in action.makes})
            return
        if task.returned:
            for key in action.reads:
                progress.returned.update(zip(course.locals_of(key), self._tensors(key, progress), strict=True))
            return
        box, targets = self._operands(action, task, progress)
        for key in set(action.frees).intersection(action.reads).difference(x.key for x in action.sends):
            progress.store.pop(key, None)
        results = iter(self.modules[variant, job](box))
        for key in action.makes:
            progress.store[key] = [next(results) for _ in course.locals_of(key)]
        for run, rows in zip(task.joins, results, strict=True):
            if (target := targets.get(run.outputs[0])) is not None:
                window = self._window(target, run, number, progress)
                window.copy_(rows.reshape(window.shape))

    def _operands(self, action: Action, task: Task, progress: Progress) -> tuple[list[Any], dict[Local, Tensor]]:
        """The list that a task's module takes, and the whole tensors that its joins fill."""
        bundles, store = self._course.bundles[self._course.variant(action.turn.number)], progress.store
        found, targets = dict[Local, Tensor](), dict[Local, Tensor]()
        for key in action.reads:
            found.update(zip(bundles[key.bundle], self._tensors(key, progress), strict=True))
        for key in (key for key in action.fills if key.bundle.kind is Kind.TOTAL or key.number != SCRATCH):
            if key not in store:
                store[key] = [self._blank(x, progress, task.totals.get(x)) for x in bundles[key.bundle]]
            (found if key.bundle.kind is Kind.TOTAL else targets).update(
                zip(bundles[key.bundle], store[key], strict=True)
            )
        box: list[Any] = list(found.values())
        for run in task.windows:
            whole = found[run.inputs[0]].reshape(self._shape(run.inputs[0], progress))
            rows = self._window(whole, run, action.turn.number, progress).clone(memory_format=torch.contiguous_format)
            box.append(rows.view(self._shape(run.outputs[0], progress)))
        return [*box, *progress.lengths], targets

    def _tensors(self, key: Key, progress: Progress) -> list[Tensor]:
        if key in progress.store:
            return progress.store[key]
        return [progress.given[local] for local in self._course.locals_of(key)]

    def _window(self, whole: Tensor, run: Run, number: int, progress: Progress) -> Tensor:
        assert run.node.call is not None
        _, dim, outer = run.node.call.args
        if dim < 0:
            return whole
        number, outer = number % len(self._sizes), progress.lengths[0](outer) if progress.lengths else outer
        rows = torch.unflatten(whole, dim, (outer, sum(self._sizes), whole.size(dim) // (outer * sum(self._sizes))))
        return rows.narrow(dim + 1, self._starts[number], self._sizes[number])

    def _blank(self, local: Local, progress: Progress, op: str | None = None) -> Tensor:
        """With an `op`, it holds what a total starts from."""
        return accumulator(Partial(op) if op else R, self._shape(local, progress), local.value.type.dtype, self._device)

    def _shape(self, local: Local, progress: Progress) -> Shape:
        shape = local_shape(local.value.type.shape, local.layout, self._place.mesh, self._place.coordinate)
        return tuple(map(progress.lengths[0], shape)) if progress.lengths else shape
