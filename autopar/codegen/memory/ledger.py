"""Following the tensors that are alive between the calls of emitted code."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from autopar.analysis.memory import SLACK, Footprint
from autopar.codegen.chunks import LoopCode
from autopar.codegen.emit import Routine
from autopar.codegen.memory.storages import Profile
from autopar.codegen.tracing import Code
from autopar.codegen.transfers import TransferCode
from autopar.schedule.instructions import Local

Profiler = Callable[[Code | LoopCode | TransferCode], Profile]


class Ledger:
    def __init__(self, phases: int) -> None:
        self.peaks = [0] * phases
        self.kinds: dict[str, int] = {}
        """At the highest peak."""
        self._live: dict[Hashable, tuple[str, int]] = {}
        self._totals: Counter[str] = Counter()

    def add(self, key: Hashable, kind: str, size: int) -> None:
        self._live[key] = kind, size
        self._totals[kind] += size

    @property
    def level(self) -> int:
        return self._totals.total()

    def reach(self, phase: int, allocated: int) -> None:
        """A moment at which so many bytes of temporaries are alive."""
        if (level := self.level + allocated) > sum(self.kinds.values()):
            self.kinds = {**self._totals, "temporaries": allocated}
        self.peaks[phase] = max(self.peaks[phase], level)

    def size(self, key: Hashable) -> int:
        return self._live[key][1] if key in self._live else 0

    def free(self, keys: Sequence[Hashable]) -> None:
        for kind, size in (self._live.pop(key) for key in keys if key in self._live):
            self._totals[kind] -= size

    def run(self, phase: int, memory: Profile, dying: Sequence[Hashable]) -> None:
        """`dying` has the key of each input that nothing reads afterwards, and None for the others."""
        for allocated, freed in ((0, ()), *memory.levels):
            self.reach(phase, allocated)
            self.free([dying[index] for index in freed])
        self.free(dying)

    def follow(
        self, routines: Sequence[Routine], results: Sequence[Local], kinds: Mapping[Local, str], profile: Profiler
    ) -> None:
        for routine, alive in zip(routines, _alive_after(routines, results), strict=True):
            memory = profile(routine.code)
            dying = [None if local in alive else local for local in routine.inputs]
            sizes = dict(enumerate(memory.outputs)) | {out: self.size(dying[given]) for out, given in memory.passed}
            self.run(routine.phase, memory, dying)
            for index, local in enumerate(routine.outputs):
                if local in alive:
                    self.add(local, kinds.get(local, "activations"), sizes[index])

    def footprint(self) -> Footprint:
        peaks = tuple(peak + int(peak * SLACK) for peak in self.peaks)
        return Footprint(peaks, self.kinds | {"slack": max(peaks) - max(self.peaks)})


def _alive_after(routines: Sequence[Routine], results: Sequence[Local]) -> list[set[Local]]:
    """For each routine, those of its inputs and outputs that something later needs."""
    alive, found = set(results), []
    for routine in reversed(routines):
        found.append(alive.intersection((*routine.inputs, *routine.outputs)))
        alive.difference_update(routine.outputs)
        alive.update(routine.inputs)
    return found[::-1]
