"""Simulating the memory of a whole step: the state, the emitted code in turn, and the optimizer."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence

from autopar.analysis.cost import local_bytes
from autopar.analysis.memory import SLACK, Footprint, optimizer_scratch
from autopar.codegen.emit import Emitter, Routine
from autopar.codegen.memory.storages import Profile, profile
from autopar.codegen.transport import Place
from autopar.ir.graph import Graph, Node, Role
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.schedule.instructions import Local, Schedule, needed_before

_RETURNED = {Role.OUTPUT: "outputs", Role.GRADIENT: "gradients"}


class Simulator:
    """Gives the peak memory of each phase of a schedule, by emitting its code and following the storages.

    Gradients are taken to be freed before the step, as `zero_grad` does, and outputs to live to its end.
    """

    def __init__(self, mesh: Mesh, options: Options, device: str, resident: int) -> None:
        """`resident` is the bytes of optimizer state that no gradient of this graph accounts for."""
        self._mesh, self._options, self._device, self._resident = mesh, options, device, resident
        self._emitter = Emitter(Place.first(mesh, device), options.backend)
        self._profile = functools.cache(functools.partial(profile, device=device))

    def __call__(self, schedule: Schedule) -> Footprint:
        graph, code = schedule.graph, self._emitter.emit(schedule)
        ends = {local: node for node, local in schedule.ends.items()}
        having = {role: [local for local, node in ends.items() if node.role is role] for role in Role}
        trained = _trained(graph, ends)
        ledger = _Ledger(len(graph.phases) + 1)
        ledger.add("parameters", "parameters", sum(map(self._size, having[Role.PARAMETER])))
        ledger.add("optimizer", "optimizer", self._resident + sum(map(self._optimizer_state, trained)))
        ledger.add("inputs", "inputs and buffers", sum(map(self._size, having[Role.INPUT])))

        kinds = {local: _RETURNED[node.role] for local, node in ends.items() if node.role in _RETURNED}
        returned, updated = list(kinds), {ends[local].port for local in having[Role.UPDATE]}
        kept = needed_before(schedule.backward, returned)
        for local in having[Role.PARAMETER] + having[Role.INPUT]:
            if ends[local].port in updated and local in kept:
                ledger.add(local, "activations", self._size(local))  # backward reads a copy from before the update
        if self._options.accumulate > 1:
            ledger.add("accumulated", "gradients", sum(map(self._size, trained)))
        self._follow(code.forward, [*kept, *having[Role.UPDATE]], kinds, ledger)
        ledger.free(having[Role.UPDATE])
        ledger.add("tangents", "outputs", sum(map(self._size, having[Role.TANGENT])))  # autograd holds them
        self._follow(code.backward, returned, kinds, ledger)

        ledger.free(["tangents", "accumulated"])
        sizes = list(map(self._size, trained))
        copies = optimizer_scratch(sizes, self._options, self._device)
        ledger.run(-1, Profile(((sum(size * n for size, n in zip(sizes, copies, strict=True)), ()),), ()), [])
        peaks = tuple(peak + int(peak * SLACK) for peak in ledger.peaks)
        return Footprint(peaks, ledger.kinds | {"slack": max(peaks) - max(ledger.peaks)})

    def _follow(
        self, routines: Sequence[Routine], results: Sequence[Local], kinds: dict[Local, str], ledger: "_Ledger"
    ) -> None:
        for routine, alive in zip(routines, _alive_after(routines, results), strict=True):
            memory = self._profile(routine.code)
            dying = [None if local in alive else local for local in routine.inputs]
            sizes = dict(enumerate(memory.outputs)) | {out: ledger.size(dying[given]) for out, given in memory.passed}
            ledger.run(routine.phase, memory, dying)
            for index, local in enumerate(routine.outputs):
                if local in alive:
                    ledger.add(local, kinds.get(local, "activations"), sizes[index])

    def _size(self, local: Local) -> int:
        return local_bytes(local.value.type, local.layout, self._mesh)

    def _optimizer_state(self, local: Local) -> int:
        itemsize = local.value.type.dtype.itemsize
        return int(self._size(local) // itemsize * self._options.optimizer_bytes(itemsize))


def _trained(graph: Graph, ends: dict[Local, Node]) -> list[Local]:
    """The parameters that get a gradient, in the order in which an optimizer takes them."""
    trained = {graph.parameter_of(node) for node in ends.values() if node.role is Role.GRADIENT}
    return sorted((local for local, node in ends.items() if node in trained), key=lambda local: ends[local].port)


def _alive_after(routines: Sequence[Routine], results: Sequence[Local]) -> list[set[Local]]:
    """For each routine, those of its inputs and outputs that something later needs."""
    alive, found = set(results), []
    for routine in reversed(routines):
        found.append(alive.intersection((*routine.inputs, *routine.outputs)))
        alive.difference_update(routine.outputs)
        alive.update(routine.inputs)
    return found[::-1]


class _Ledger:
    """The tensors that are alive between calls."""

    def __init__(self, phases: int) -> None:
        self.peaks = [0] * phases
        self.kinds: dict[str, int] = {}
        """At the highest peak."""
        self._live: dict[Hashable, tuple[str, int]] = {}
        self._totals: Counter[str] = Counter()

    def add(self, key: Hashable, kind: str, size: int) -> None:
        self._live[key] = kind, size
        self._totals[kind] += size

    def size(self, key: Hashable) -> int:
        return self._live[key][1] if key in self._live else 0

    def free(self, keys: Sequence[Hashable]) -> None:
        for kind, size in (self._live.pop(key) for key in keys if key in self._live):
            self._totals[kind] -= size

    def run(self, phase: int, memory: Profile, dying: Sequence[Hashable]) -> None:
        """`dying` has the key of each input that nothing reads afterwards, and None for the others."""
        for allocated, freed in ((0, ()), *memory.levels):
            level = self._totals.total() + allocated
            if level > sum(self.kinds.values()):
                self.kinds = {**self._totals, "temporaries": allocated}
            self.peaks[phase] = max(self.peaks[phase], level)
            self.free([dying[index] for index in freed])
        self.free(dying)
