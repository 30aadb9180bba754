"""Following the tensors that are alive between the calls of emitted code."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from autopar.analysis.memory import SLACK, Footprint
from autopar.codegen.chunks import LoopCode
from autopar.codegen.emit import Routine
from autopar.codegen.memory.storages import Profile
from autopar.codegen.tracing import Code
from autopar.codegen.transfers import TransferCode
from autopar.schedule.instructions import Local, Schedule

Profiler = Callable[[Code | LoopCode | TransferCode], Profile]
Alive = dict[Local, tuple[str, int]]
"""The tensors that hold memory, each with the kind under which the report lists it, and its bytes."""


@dataclass
class Effect:
    """What one phase's code does to the memory, in bytes above the level at which it starts."""

    rise: int = 0
    """At its peak."""
    at_peak: dict[str, int] = field(default_factory=lambda: {"temporaries": 0})
    """The same, by kind."""
    change: Counter[str] = field(default_factory=Counter)
    """At its end, by kind."""


class Ledger:
    """The bytes on a device by kind as a step goes on, and the peak of each phase."""

    def __init__(self, phases: int, between: int = 0) -> None:
        """The last forward phase leaves room for the bytes that are needed `between` the passes."""
        self.peaks = [0] * phases
        self._between, self._last_forward = between, phases // 2 - 1
        self.kinds: dict[str, int] = {}
        """At the highest peak."""
        self._live: dict[Hashable, tuple[str, int]] = {}
        self._totals: Counter[str] = Counter()
        self._level = self._highest = 0

    def add(self, key: Hashable, kind: str, size: int) -> None:
        self._live[key] = kind, size
        self.change(kind, size)

    def free(self, keys: Iterable[Hashable]) -> None:
        for kind, size in (self._live.pop(key) for key in keys if key in self._live):
            self.change(kind, -size)

    def size(self, key: Hashable) -> int:
        return self._live[key][1] if key in self._live else 0

    def change(self, kind: str, size: int) -> None:
        self._totals[kind] += size
        self._level += size

    def reach(self, phase: int, temporaries: int) -> None:
        """Note a moment at which so many bytes of temporaries are alive."""
        self._peak(phase, temporaries, {"temporaries": temporaries})

    def apply(self, phase: int, effect: Effect) -> None:
        self._peak(phase, effect.rise, effect.at_peak)
        for kind, size in effect.change.items():
            self.change(kind, size)

    def footprint(self) -> Footprint:
        peaks = tuple(peak + int(peak * SLACK) for peak in self.peaks)
        return Footprint(peaks, self.kinds | {"slack": max(peaks) - max(self.peaks)})

    def _peak(self, phase: int, rise: int, by_kind: Mapping[str, int]) -> None:
        if self._between and phase == self._last_forward:
            rise, by_kind = rise + self._between, {**by_kind, "loss and other models": self._between}
        level = self._level + rise
        self.peaks[phase] = max(self.peaks[phase], level)
        if level > self._highest:
            self._highest = level
            self.kinds = {**self._totals, **{kind: self._totals[kind] + size for kind, size in by_kind.items()}}


def follow(
    schedule: Schedule,
    routines: Sequence[Routine],
    alive: Alive,
    results: Iterable[Local],
    kinds: Mapping[Local, str],
    profile: Profiler,
) -> Iterator[tuple[int, Effect]]:
    """The effect of each phase that the routines stand for, in the order in which those run.

    It updates `alive`, in which `results` stay. What the routines make counts as activations, unless it has a kind.
    """
    steps = zip(routines, _needed_after(routines, results), strict=True)
    visits = groupby(steps, lambda step: step[0].phase)
    effects = [(phase, _effect(own, alive, kinds, profile)) for phase, own in visits]
    # A run of nested regions' forward phases, replayed, interrupts the backward ones.
    for _, run in groupby(effects, lambda pair: pair[0] < len(schedule.graph.regions)):
        repeated = ((each, effect) for phase, effect in run for each in schedule.stands_for[phase])
        yield from sorted(repeated, key=lambda pair: pair[0])


def _effect(
    steps: Iterable[tuple[Routine, set[Local]]], alive: Alive, kinds: Mapping[Local, str], profile: Profiler
) -> Effect:
    effect, level = Effect(), 0

    def free(local: Local) -> int:
        kind, size = alive.pop(local)
        effect.change[kind] -= size
        return size

    for routine, needed in steps:
        memory = profile(routine.code)
        dying = {index: x for index, x in enumerate(routine.inputs) if x in alive and x not in needed}
        passed = {output: alive[dying[given]][1] if given in dying else 0 for output, given in memory.passed}
        for allocated, freed in ((0, ()), *memory.levels):
            if level + allocated > effect.rise:
                effect.rise, effect.at_peak = level + allocated, {**effect.change, "temporaries": allocated}
            for index in freed:
                if index in dying:
                    level -= free(dying.pop(index))
        level -= sum(map(free, dying.values()))
        for index, local in enumerate(routine.outputs):
            if local in needed:
                kind, size = alive[local] = kinds.get(local, "activations"), passed.get(index, memory.outputs[index])
                effect.change[kind] += size
                level += size
    return effect


def _needed_after(routines: Sequence[Routine], results: Iterable[Local]) -> list[set[Local]]:
    """For each routine, those of its inputs and outputs that something later needs."""
    needed, found = set(results), []
    for routine in reversed(routines):
        found.append(needed.intersection((*routine.inputs, *routine.outputs)))
        needed.difference_update(routine.outputs)
        needed.update(routine.inputs)
    return found[::-1]
