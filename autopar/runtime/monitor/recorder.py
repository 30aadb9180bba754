"""Recording a model's steps. Nothing here communicates, or waits for the device.

A *step* lasts from a call to the first call after the optimizer has stepped. Without an optimizer, each call is one.
Steps that compile, evaluate or measure memory are left out.
"""

import contextlib
import itertools
import math
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from autopar import stopwatch
from autopar.ir.plan import PlanData
from autopar.runtime.monitor.memory import PeakMeter, explain_shortage
from autopar.runtime.parameters.store import ParameterStore
from autopar.stopwatch import Doing, Label, Timeline

WINDOW = 20
"""So many steps are kept."""
MAX_CALLS = 4096
"""With more, the optimizer is taken to have stopped."""
GPU_SAMPLING = 8
"""On a GPU, one step in so many gets a timeline, as each mark costs an event."""


@dataclass(frozen=True)
class Work:
    """One call."""

    plan: PlanData
    shapes: Sequence[tuple[Sequence[int], torch.dtype]]
    """Of its tensors. Under `DistributedDataParallel` they are one rank's, as its plan is."""

    @property
    def scale(self) -> float:
        """Its size as a share of the one that was planned."""
        planned = sum(math.prod(entry.shape) for entry in self.plan.inputs.values())
        return sum(math.prod(shape) for shape, _ in self.shapes) / planned if planned else 1.0

    @property
    def tokens(self) -> int:
        """The size of the largest matrix of integers."""
        matrices = (shape for shape, dtype in self.shapes if len(shape) == 2 and dtype in (torch.int32, torch.int64))
        return max(map(math.prod, matrices), default=0)


@dataclass
class Step:
    """One step on this rank."""

    start: float
    trains: bool
    timeline: Timeline | None
    calls: list[Work] = field(default_factory=list)
    seconds: float = 0.0
    totals: dict[Label, float] = field(default_factory=dict)
    """The timeline's, once the device has come to its end."""
    is_typical: bool = True
    has_stepped: bool = False
    idle_from: int | None = None
    """The timeline's mark since which the model has had no pass to come, and the optimizer no work."""


class Recorder:
    """The latest steps of one model, and what has kept it from running at its plan's speed."""

    def __init__(self, store: ParameterStore) -> None:
        self.steps: deque[Step] = deque(maxlen=WINDOW)
        self.traces: Counter[str] = Counter()
        """Why the model was traced, after its first call."""
        self.uncompiled: Counter[str] = Counter()
        """Why calls have run uncompiled."""
        self.memory = PeakMeter(store)
        self._store, self._counter = weakref.ref(store), itertools.count()
        self._step: Step | None = None
        self._has_optimizer = self._has_compiled = False

    def begin_call(self, trains: bool) -> None:
        step, store = self._step, self._store()
        assert store is not None
        if step and step.timeline and step.idle_from is not None:
            step.timeline.was_between(step.idle_from)
            step.timeline.mark(Doing.REST)
            step.idle_from = None
        if step and step.trains and not trains:
            step.is_typical = False
            self.memory.stop()
        elif step is None or step.has_stepped or not (step.trains and self._has_optimizer):
            self._next_step(store, trains)

    def see_trace(self, cause: str) -> None:
        if self._has_compiled:
            self.traces[cause] += 1
        self._has_compiled = True
        self.memory.forget()
        if self._step:
            self._step.is_typical = False

    def forget_traces(self) -> None:
        """The next is the model's first."""
        self.traces.clear()
        self._has_compiled = False

    def see_call(self, plan: PlanData, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """After a program's forward pass on these `tensors`."""
        if step := self._step:
            step.is_typical &= len(step.calls) < MAX_CALLS
            if step.is_typical:
                step.calls.append(Work(plan, [(x.shape, x.dtype) for x in tensors]))
            self.memory.see([*tensors, *outputs])
            if not step.trains:
                self._end_work(is_last=True)

    def see_backward(self) -> None:
        self._end_work(is_last=not self._has_optimizer)

    def see_optimizer_step(self) -> None:
        if not self._has_optimizer:
            self._has_optimizer = True
            self.steps.clear()
        if self._step:
            self._step.has_stepped = True
            self._end_work(is_last=True)

    @contextlib.contextmanager
    def running(self, plan: PlanData) -> Iterator[None]:
        """Around a pass of one of the model's programs."""
        if timeline := self._step and self._step.timeline:
            timeline.runs_own_program = True
        try:
            yield
        except torch.OutOfMemoryError as error:
            if store := self._store():
                error.add_note(explain_shortage(plan, store))
            raise
        finally:
            stopwatch.leave()
            if timeline:
                timeline.runs_own_program = False

    def timed_steps(self) -> list[Step]:
        """Those whose timelines can be read by now."""
        for step in self.steps:
            if step.timeline and step.timeline.is_ready:
                step.totals, step.timeline = step.timeline.totals(), None
        return [step for step in self.steps if step.totals]

    def _end_work(self, is_last: bool) -> None:
        if is_last:
            self.memory.stop()
        if (step := self._step) and step.timeline:
            step.timeline.mark(Doing.REST)
            step.idle_from = len(step.timeline) - 1

    def _next_step(self, store: ParameterStore, trains: bool) -> None:
        now, world = time.perf_counter(), store.world
        self.memory.stop()
        if (step := self._step) and step.timeline:
            step.timeline.close()
        if step and step.is_typical and step.trains == trains:
            step.seconds = now - step.start
            self.steps.append(step)
        if world.control_group and (timed := self.timed_steps()):
            busy = sum(sum(x.totals.values()) - x.totals.get(Doing.WAITING, 0) for x in timed) / len(timed)
            world.control_group.standings.report(busy, self.memory.measured)
        is_sampled = world.device.type != "cuda" or next(self._counter) % GPU_SAMPLING == 2
        self._step = Step(now, trains, Timeline(world.device) if is_sampled else None)
        if self._has_compiled and self.memory.start_if_due():
            self._step.is_typical = False
