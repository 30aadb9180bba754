"""Running one stage's actions of a step with microbatches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from autopar.codegen.chunks import accumulator
from autopar.codegen.emit import Emitter
from autopar.codegen.link import Linker
from autopar.ir.graph import When
from autopar.ir.layout import Partial, R, Shape, local_shape
from autopar.ir.sizes import Lengths
from autopar.ops import mirrors
from autopar.schedule.instructions import Computation, Local, Run, Task, TaskId
from autopar.schedule.pipeline.schedule import SCRATCH, BundleKind, Key, Message, PipelineSchedule, ScheduledAction


class Channels(Protocol):
    """Messages to and from the same device of the other stages. Between two of them, messages arrive in order."""

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Prepare for messages between these senders and receivers. All ranks call it together."""

    def send(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        """Returns what waits until the tensors may be freed."""

    def receive(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        """Returns what waits until they are filled."""


@dataclass
class Progress:
    """How far one call has come on one stage, with its tensors."""

    given: dict[Local, Tensor]
    """The step's sources."""
    lengths: Sequence[Lengths]
    position: int = 0
    store: dict[Key, list[Tensor]] = field(default_factory=dict)
    returned: dict[Local, Tensor] = field(default_factory=dict)


class Stage:
    """One stage's linked tasks, and the loop that runs its actions, with their messages."""

    def __init__(
        self, pipeline: PipelineSchedule, stage: int, emitter: Emitter, linker: Linker, channels: Channels | None
    ) -> None:
        self._pipeline, self._actions, self._channels = pipeline, pipeline.actions[stage], channels
        self._place, self._device = emitter.place, linker.device
        split = pipeline.schedules[0].graph.microbatches
        assert split is not None
        self._sizes, self._starts = split.sizes, [0, *accumulate(split.sizes)]
        self._unconnected = {(message.sender, message.receiver) for message in pipeline.sources}
        self.modules: dict[tuple[int, TaskId], fx.GraphModule] = {}
        """By the index of a width's schedule, and the task."""
        code = [emitter.emit(schedule, stage) for schedule in pipeline.schedules]
        for action in self._actions:
            variant = pipeline.variant(action.microbatch)
            task, bundles = pipeline.schedules[variant].tasks.get(action.task), pipeline.bundles[variant]
            if task and not task.returned and (variant, action.task) not in self.modules:
                totals = (key for key in action.fills if key.bundle.kind is BundleKind.TOTAL)
                inputs = [local for key in (*action.reads, *totals) for local in bundles[key.bundle]]
                inputs += [run.outputs[0] for run in task.windows]
                outputs = [local for key in action.makes for local in bundles[key.bundle]]
                outputs += [run.inputs[0] for run in task.joins]
                computation, when, virtual_stage = action.task
                name = f"{computation.name.title()}{when.name.title()}{virtual_stage}"
                self.modules[variant, action.task] = linker.link(name, code[variant][action.task], inputs, outputs)

    def run(self, progress: Progress, until: Computation) -> None:
        """Take the actions up to the return of the outputs, or of the gradients."""
        if self._channels and self._unconnected:
            self._channels.connect(self._unconnected)
            self._unconnected = set()
        store, pending = progress.store, dict[Message, Callable[[], object]]()
        for action in self._actions[progress.position :]:
            progress.position += 1
            for message in action.posts:
                assert self._channels is not None
                store[message.key] = [self._blank(x, progress) for x in self._pipeline.locals_of(message.key)]
                pending[message] = self._channels.receive(store[message.key], message.sender)
            for message in (*action.settles, *action.awaits):
                pending.pop(message)()
            self._take(action, progress)
            for message in action.sends:
                assert self._channels is not None
                pending[message] = self._channels.send(self._tensors(message.key, progress), message.receiver)
            for key in action.frees:
                store.pop(key, None)
            if action.task.computation is until and action.task.when is When.AFTER:
                return

    def _take(self, action: ScheduledAction, progress: Progress) -> None:
        pipeline, task_id, microbatch = self._pipeline, action.task, action.microbatch
        variant = pipeline.variant(microbatch)
        if (task := pipeline.schedules[variant].tasks.get(task_id)) is None:
            progress.store.update({key: [] for key in action.makes})
            return
        if task.returned:
            for key in action.reads:
                progress.returned.update(zip(pipeline.locals_of(key), self._tensors(key, progress), strict=True))
            return
        box, targets = self._operands(action, task, progress)
        for key in set(action.frees).intersection(action.reads).difference(x.key for x in action.sends):
            progress.store.pop(key, None)
        results = iter(self.modules[variant, task_id](box))
        for key in action.makes:
            progress.store[key] = [next(results) for _ in pipeline.locals_of(key)]
        for run, rows in zip(task.joins, results, strict=True):
            if (target := targets.get(run.outputs[0])) is not None:
                window = self._window(target, run, microbatch, progress)
                window.copy_(rows.reshape(window.shape))

    def _operands(
        self, action: ScheduledAction, task: Task, progress: Progress
    ) -> tuple[list[Any], dict[Local, Tensor]]:
        """The list that a task's module takes, and the whole tensors that its joins fill."""
        bundles, store = self._pipeline.bundles[self._pipeline.variant(action.microbatch)], progress.store
        found, targets = dict[Local, Tensor](), dict[Local, Tensor]()
        for key in action.reads:
            found.update(zip(bundles[key.bundle], self._tensors(key, progress), strict=True))
        for key in (key for key in action.fills if key.bundle.kind is BundleKind.TOTAL or key.microbatch != SCRATCH):
            if key not in store:
                store[key] = [self._blank(x, progress, task.totals.get(x)) for x in bundles[key.bundle]]
            (found if key.bundle.kind is BundleKind.TOTAL else targets).update(
                zip(bundles[key.bundle], store[key], strict=True)
            )
        box: list[Any] = list(found.values())
        for run in task.windows:
            whole = found[run.inputs[0]].reshape(self._shape(run.inputs[0], progress))
            rows = mirrors.clone(self._window(whole, run, action.microbatch, progress), torch.contiguous_format)
            box.append(rows.view(self._shape(run.outputs[0], progress)))
        return [*box, *progress.lengths], targets

    def _tensors(self, key: Key, progress: Progress) -> list[Tensor]:
        if key in progress.store:
            return progress.store[key]
        return [progress.given[local] for local in self._pipeline.locals_of(key)]

    def _window(self, whole: Tensor, run: Run, microbatch: int, progress: Progress) -> Tensor:
        assert run.node.call is not None
        _, dim, outer = run.node.call.args
        if dim < 0:
            return whole
        microbatch, outer = microbatch % len(self._sizes), progress.lengths[0](outer) if progress.lengths else outer
        rows = torch.unflatten(whole, dim, (outer, sum(self._sizes), whole.size(dim) // (outer * sum(self._sizes))))
        return rows.narrow(dim + 1, self._starts[microbatch], self._sizes[microbatch])

    def _blank(self, local: Local, progress: Progress, op: str | None = None) -> Tensor:
        """A new tensor for `local`. With an `op`, it holds what a total starts from."""
        return accumulator(Partial(op) if op else R, self._shape(local, progress), local.value.type.dtype, self._device)

    def _shape(self, local: Local, progress: Progress) -> Shape:
        shape = local_shape(local.value.type.shape, local.layout, self._place.mesh, self._place.coordinate)
        return tuple(map(progress.lengths[0], shape)) if progress.lengths else shape
