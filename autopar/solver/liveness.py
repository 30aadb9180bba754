"""The integer program's memory constraints.

Each tensor has a lifetime (lifetimes.py), and bytes that depend on the variables. A phase's peak is the state, plus
what is alive when the phase begins, plus the highest that the running sum of its allocations and frees gets. The
optimizer's step is one more phase. Simulating the emitted code has the last word, and corrects a row by a margin.

With microbatches, each stage counts only its own tensors. Totals and lasting weights are part of its state, and so are
the activations of the other microbatches that it holds at most.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from autopar.analysis.memory import SLACK, optimizer_scratch
from autopar.ir.graph import Node, Value
from autopar.schedule.pipeline.actions import in_flight
from autopar.solver.ilp import IntegerProgram
from autopar.solver.lifetimes import Lifetimes
from autopar.solver.linear import ONE, ZERO, Linear, total
from autopar.solver.offloading import Offloading

Terms = Counter[Linear]
"""A sum that has yet to be added up. Equal regions put in the same expressions."""


class Liveness:
    def __init__(
        self, program: IntegerProgram, offloading: Offloading, shares: Mapping[tuple[Value, bool], float]
    ) -> None:
        """`shares` has the part of a value that is alive at once, in forward or backward, if a loop can make it."""
        self._program, self._offloading, self._problem = program, offloading, program.problem
        graph, lifetimes = self._problem.graph, Lifetimes(program, offloading, shares)
        self._end = len(graph.phases)
        """The phase of the optimizer's step."""
        self._leader = [*program.twins.phase, self._end]
        self._stage = [self._problem.stage_of(graph.region_at(phase)) for phase in range(self._end)]
        self._entering = [[Terms() for _ in range(self._end + 2)] for _ in range(self._problem.stages)]
        """By stage and phase: how the level at the phase's start differs from that at the last one's."""

        changes: dict[int, dict[int, list[Linear]]] = {leader: defaultdict(list) for leader in self._leader}
        for size, (first, start), (last, end) in lifetimes.all():
            self._add_lifetime(size, first, last)
            if first in changes:
                changes[first][2 * start].append(size)
            if last in changes:
                changes[last][2 * end + 1].append(size * -1)
        self._changes = {phase: list(_between_peaks(parts)) for phase, parts in changes.items()}
        for size, phase, region in lifetimes.travelling():
            if self._stage[phase] == self._problem.stage_of(region):
                self._add(self._stage[phase], size, phase, phase)
        for size, region in lifetimes.lasting():
            self._add(self._problem.stage_of(region), size, 0, self._end - 1)
        for stage in range(self._problem.stages):
            self._add_state(stage)

    def limit(self, cap: Linear, margins: Sequence[float], unit: float) -> None:
        """Hold every phase's peak, plus its margin, to `cap`, which counts in `unit` bytes."""
        model, rises, scale = self._program.model, {}, (1 + SLACK) / unit
        model.begin_coupling()
        for phase, changes in self._changes.items():
            headroom = rises[phase] = model.variable()
            for change in changes:
                headroom, before = model.variable(), headroom
                model.equal(headroom, before - change * scale)
        pairs = list(zip(self._leader, margins or [0] * len(self._leader), strict=True))
        for stage, entering in enumerate(self._entering):
            level, pending = ZERO, Terms()
            kinds = [pair if self._runs(stage, phase) else None for phase, pair in enumerate(pairs)]
            for phase, kind in enumerate(kinds):
                pending.update(entering[phase])
                # Along a run of equal phases the level is linear, so only the ends can be highest.
                if kind and (phase < 2 or kinds[phase - 2 : phase + 3] != [kind] * 5):
                    level, before = model.variable(), level
                    model.equal(level, before + total(size * (n * scale) for size, n in pending.items()))
                    model.at_most(level + rises[kind[0]] + ONE * (kind[1] / unit), cap)
                    pending = Terms()

    def peaks(self, solution: Sequence[float]) -> list[float]:
        """The bytes at each phase's peak, on the fullest stage that runs it."""
        known = {size: size.at(solution) for size in {x for own in self._entering for terms in own for x in terms}}
        rises = {
            phase: max(accumulate((change.at(solution) for change in changes), initial=0.0))
            for phase, changes in self._changes.items()
        }
        levels = [
            list(accumulate(sum(known[x] * n for x, n in terms.items()) for terms in own)) for own in self._entering
        ]
        return [
            (max(own[phase] for stage, own in enumerate(levels) if self._runs(stage, phase)) + rises[leader])
            * (1 + SLACK)
            for phase, leader in enumerate(self._leader)
        ]

    def _runs(self, stage: int, phase: int) -> bool:
        return phase == self._end or self._stage[phase] == stage

    def _add(self, stage: int, size: Linear, first: int, last: int, times: float = 1) -> None:
        """Count bytes through all of these phases."""
        self._entering[stage][first][size] += times  # type: ignore[assignment]
        self._entering[stage][last + 1][size] -= times  # type: ignore[assignment]

    def _add_lifetime(self, size: Linear, first: int, last: int) -> None:
        if first >= last:
            return
        problem, stage = self._problem, self._stage[first]
        self._add(stage, size, first + 1, last)
        if problem.pipeline and first < self._end // 2 <= last:
            self._add(stage, size, 0, self._end - 1, in_flight(problem.pipeline, problem.microbatches, stage) - 1)

    def _add_state(self, stage: int) -> None:
        """The inputs, the stage's parameters with their optimizer state, and what the optimizer's step needs."""
        problem, offloading, end = self._problem, self._offloading, self._end
        owners = problem.pipeline.owners if problem.pipeline else {}
        sources = [node for node in problem.sources if owners.get(node.name, stage) == stage]
        for node, count in self._by_leader((node, 1) for node in sources):
            resident = self._size(node) - offloading.parameter(node)
            self._add(stage, resident, 0, end, count)
            if node in problem.trained:
                self._add(stage, self._size(node) - offloading.state(node), 0, end, count * problem.state_ratio(node))
                if problem.options.accumulate > 1:
                    self._add(stage, resident, 0, end, count)
                if problem.pipeline:  # until then the gradient is a total, which `Lifetimes.lasting` has
                    self._add(stage, resident, end, end, count)

        # The scratch is linear in the sizes wherever the largest parameter stays the largest.
        trained = (node for node in sources if node in problem.trained)
        stepped = [node for node in trained if node.name not in problem.offload.optimizer]
        sizes, dtypes = [node.type.nbytes for node in stepped], [node.type.dtype for node in stepped]
        copies = optimizer_scratch(sizes, dtypes, problem.options, problem.hardware.device)
        for node, count in self._by_leader(zip(stepped, copies, strict=True)):
            self._add(stage, self._size(node) - offloading.state(node), end, end, count)

    def _by_leader(self, counts: Iterable[tuple[Node, int]]) -> Iterable[tuple[Node, int]]:
        totals = Counter[Node]()
        for node, count in counts:
            totals[self._program.twins.node[node]] += count
        return totals.items()

    def _size(self, source: Node) -> Linear:
        return self._program.size(source.results[0], self._program.made(source.results[0]))


def _between_peaks(changes: dict[int, list[Linear]]) -> Iterator[Linear]:
    """The net change from each peak of a phase to the next. Even keys allocate and odd ones free.

    The running sum can peak only just before a free.
    """
    pending: list[Linear] = []
    rising = False
    for key in sorted(changes):
        if key % 2 and rising:
            yield total(pending)
            pending = []
        pending += changes[key]
        rising = key % 2 == 0
    if rising:
        yield total(pending)
