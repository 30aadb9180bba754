"""Where a step's time goes. Programs say which region they enter, and ranks when they wait for each other.

Those are facts about the process, so every open `Timeline` hears of them. `torch.profiler` gets them as named ranges.
"""

import contextlib
import functools
import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, ParamSpec, TypeVar

import torch

from autopar._torch.profiling import is_profiling

P = ParamSpec("P")
T = TypeVar("T")

MAX_MARKS = 100_000
"""A timeline that gets more is given up, as when training has ended and the process goes on."""


class Doing(Enum):
    """What a device does outside a program's regions."""

    WAITING = "waiting for other ranks"
    BETWEEN = "the script's work before a call"
    OTHER_MODEL = "another model's program"
    REST = "a loss, the optimizer, or autopar's own work"


Label = Doing | int
"""A number is a region's index."""

_open = set[weakref.ref["Timeline"]]()
_range = contextlib.ExitStack()
"""The profiler's range for the running region."""


class Timeline:
    """What one device does, from now until it is closed. On a GPU the times are events', which nobody waits for."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._labels: list[Label] = []
        self._times: list[Any] = []
        self.runs_own_program = False
        self.mark(Doing.REST)
        _open.add(weakref.ref(self, _open.discard))

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def label(self) -> Label:
        return self._labels[-1]

    def mark(self, label: Label) -> None:
        """From now on, the time counts for `label`. Other streams, such as a CUDA graph's recording, are left out."""
        if self._stream is None:
            self._times.append(time.perf_counter())
        elif torch.cuda.current_stream(self._stream.device) == self._stream:
            self._times.append(event := torch.cuda.Event(enable_timing=True))
            event.record(self._stream)
        else:
            return
        self._labels.append(label)
        if len(self._labels) > MAX_MARKS:
            _open.discard(weakref.ref(self))

    def was_between(self, start: int) -> None:
        """What was `REST`, from the mark with this index on, turns out to have been `BETWEEN`."""
        self._labels[start:] = [Doing.BETWEEN if label is Doing.REST else label for label in self._labels[start:]]

    def close(self) -> None:
        self.mark(Doing.REST)
        _open.discard(weakref.ref(self))

    @property
    def is_ready(self) -> bool:
        """Of a closed one: whether the device has come to its end."""
        return self._stream is None or self._times[-1].query()

    def totals(self) -> dict[Label, float]:
        """Of one that is ready: the seconds for each label. Empty if it was given up."""
        totals: dict[Label, float] = defaultdict(float)
        for label, (start, end) in zip(self._labels, itertools.pairwise(self._times), strict=False):
            totals[label] += end - start if self._stream is None else start.elapsed_time(end) / 1000
        return dict(totals) if len(self) <= MAX_MARKS else {}


def _timelines() -> list[Timeline]:
    """The open ones. Any thread may ask. Unlike `tuple`, `copy` cannot start a collection that changes the set."""
    return [timeline for reference in _open.copy() if (timeline := reference()) is not None]


def enter(region: int, name: str) -> None:
    """Called by a program before the code of a region. `name` is for the profiler."""
    for timeline in _timelines():
        timeline.mark(region if timeline.runs_own_program else Doing.OTHER_MODEL)
    if is_profiling():
        _range.close()
        _range.enter_context(torch.profiler.record_function(name))


def leave() -> None:
    """After a program's last region, or after it has raised."""
    for timeline in _timelines():
        timeline.mark(Doing.REST)
    _range.close()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for other ranks."""
    before = [(timeline, timeline.label) for timeline in _timelines()]
    for timeline, _ in before:
        timeline.mark(Doing.WAITING)
    try:
        yield
    finally:
        for timeline, label in before:
            timeline.mark(label)


def waits(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that does nothing but wait for other ranks."""

    @functools.wraps(function)
    def timed(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _open:
            return function(*args, **kwargs)
        with waiting():
            return function(*args, **kwargs)

    return timed
