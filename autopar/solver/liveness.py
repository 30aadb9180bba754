"""The integer program's memory constraints.

Each tensor has a lifetime, and bytes that depend on the variables. A phase's peak is the state, plus what is alive
when the phase begins, plus the highest that the running sum of its allocations and frees gets. The optimizer's
step is one more phase. Simulating the emitted code has the last word, and corrects a constraint by a margin.

With microbatches, each stage counts only its own tensors. Totals and lasting weights are part of its state, and so are
the activations of the other microbatches that it holds at most.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from autopar.analysis.memory import SLACK, optimizer_scratch
from autopar.analysis.rules.microbatches import is_marker
from autopar.ir.graph import Graph, Node, Role, Value, When
from autopar.ops import microbatches as markers
from autopar.schedule.pipeline.actions import in_flight
from autopar.solver.ilp import IntegerProgram
from autopar.solver.linear import ONE, ZERO, Linear, total

Point = tuple[int, int]
"""A phase, and a position in it."""
Lifetime = tuple[Linear, Point, Point]


class Liveness:
    def __init__(self, program: IntegerProgram, shares: Mapping[tuple[Value, bool], float]) -> None:
        """`shares` has the part of a value that is alive at once, in forward or backward, if a loop can make it."""
        self._program, self._shares = program, shares
        self._graph = graph = program.problem.graph
        twins, count = program.twins, len(graph.phases)
        self._leader = [twins.region[phase] for phase in range(count // 2)]
        self._leader += [graph.mirror(leader) for leader in reversed(self._leader)]
        self._sizes = {value: program.size(value, program.made(value)) for value in set(twins.value.values())}

        problem = program.problem
        self._stage = [problem.stage_of(graph.region_at(phase)) for phase in range(count)]
        stages = range(problem.stages)
        others = [in_flight(p, problem.microbatches, s) - 1 if (p := problem.pipeline) else 0 for s in stages]
        entering: list[list[list[Linear]]] = [[[] for _ in range(count + 2)] for _ in stages]
        changes: dict[int, dict[int, list[Linear]]] = {leader: defaultdict(list) for leader in self._leader}
        for size, (first, start), (last, end) in self._lifetimes():
            own = entering[stage := self._stage[first]]
            if first < last:
                own[first + 1].append(size)
                own[last + 1].append(size * -1)
            if others[stage] and first < count // 2 <= last:
                own[0].append(size * others[stage])
                own[count].append(size * -others[stage])
            if first in changes:
                changes[first][2 * start].append(size)
            if last in changes:
                changes[last][2 * end + 1].append(size * -1)
        for stage, size, first, last in self._lasting():
            entering[stage][first].append(size)
            entering[stage][last + 1].append(size * -1)
        for stage, own in enumerate(entering):
            own[0].append(self._state(stage))
            own[count].append(self._scratch(stage))
        self._entering = [[total(parts) * (1 + SLACK) for parts in own[:-1]] for own in entering]
        self._changes = {
            phase: [rise * (1 + SLACK) for rise in _between_peaks(parts)] for phase, parts in changes.items()
        }
        self._leader.append(count)
        self._changes[count] = []

    def limit(self, cap: Linear, margins: Sequence[float], unit: float) -> None:
        """Hold every phase's peak, plus its margin, to `cap`, which counts in `unit` bytes."""
        model, rises = self._program.model, {}
        model.begin_coupling()
        for phase, changes in self._changes.items():
            headroom = rises[phase] = model.variable()
            for change in changes:
                headroom, before = model.variable(), headroom
                model.equal(headroom, before - change * (1 / unit))
        for stage, entering in enumerate(self._entering):
            level, pending = ZERO, []
            kinds = [x if self._runs(stage, i) else None for i, x in enumerate(zip(self._leader, margins, strict=True))]
            for phase, kind in enumerate(kinds):
                pending.append(entering[phase])
                # Along a run of equal phases the level is linear, so only the ends can be highest.
                if kind and (phase < 2 or kinds[phase - 2 : phase + 3] != [kind] * 5):
                    level, before = model.variable(), level
                    model.equal(level, before + total(pending) * (1 / unit))
                    model.at_most(level + rises[kind[0]] + ONE * (kind[1] / unit), cap)
                    pending = []

    def peaks(self, solution: Sequence[float]) -> list[float]:
        rises = {
            s: max(accumulate((c.at(solution) for c in changes), initial=0.0)) for s, changes in self._changes.items()
        }
        levels = [list(accumulate(entering.at(solution) for entering in own)) for own in self._entering]
        return [
            max(own[phase] for stage, own in enumerate(levels) if self._runs(stage, phase)) + rises[leader]
            for phase, leader in enumerate(self._leader)
        ]

    def _runs(self, stage: int, phase: int) -> bool:
        return phase == len(self._stage) or self._stage[phase] == stage

    def _leaves(self, node: Node) -> bool:
        """Whether it is a parameter that is offloaded, or the gradient of one."""
        return (self._graph.parameter_of(node) or node).name in self._program.problem.offload.parameters

    def _end_of(self, phase: int) -> Point:
        return phase, 2 * len(self._graph.regions[self._graph.region_at(phase)].nodes)

    def _is_on(self, stage: int, source: Node) -> bool:
        pipeline = self._program.problem.pipeline
        return pipeline is None or pipeline.homes.get(source.name, stage) == stage

    def _size(self, value: Value) -> Linear:
        return self._sizes[self._program.twins.value[value]]

    def _share(self, value: Value, phase: int) -> float:
        return self._shares.get((self._program.problem.blocks.value[value], phase >= len(self._graph.regions)), 1.0)

    def _state(self, stage: int) -> Linear:
        problem, parts = self._program.problem, []
        for node in self._graph.nodes:
            if node.role in (Role.PARAMETER, Role.INPUT) and self._is_on(stage, node):
                copies = problem.copies_of(node, gradients=problem.options.accumulate > 1)
                parts.append(self._size(node.results[0]) * copies)
        return total(parts)

    def _scratch(self, stage: int) -> Linear:
        """Linear in the sizes wherever the largest parameter stays the largest."""
        problem, away = self._program.problem, self._program.problem.offload.optimizer
        trained = (node for node in self._graph.parameters.values() if node in problem.trained)
        values = [node.results[0] for node in trained if self._is_on(stage, node) and node.name not in away]
        sizes = [value.type.nbytes for value in values]
        weights = optimizer_scratch(sizes, problem.options, problem.hardware.device)
        return total(self._size(value) * weight for value, weight in zip(values, weights, strict=True))

    def _lasting(self) -> Iterator[tuple[int, Linear, int, int]]:
        """With microbatches: each stage's tensors that outlive them, with their first and last phases."""
        graph, program, end = self._graph, self._program, len(self._stage)
        if (pipeline := program.problem.pipeline) is None:
            return
        routes = functools.cache(program.routes_of)
        for node, phase in graph.phase.items():
            stage, is_copy = self._stage[phase], is_marker(node, markers.lasting)
            if is_copy and graph.producer[node.uses[0].value].role is Role.PARAMETER:
                yield stage, routes(phase)[node.uses[0].value].copies[0], 0, end - 1
            elif is_copy or is_marker(node, markers.total, markers.joined):
                yield stage, self._size(node.results[0]), 0, end - 1
            elif node.role is Role.GRADIENT and (parameter := graph.parameter_of(node)) and not self._leaves(node):
                yield pipeline.homes[parameter.name], program.stored(node), end, end

    def _lifetimes(self) -> Iterator[Lifetime]:
        graph, program = self._graph, self._program
        orders = [self._order(phase) for phase in range(len(graph.phases))]
        reads: dict[Value, dict[int, list[Point]]] = defaultdict(lambda: defaultdict(list))
        for phase, order in enumerate(orders):
            for node, position in order.items():
                for use in node.uses:
                    reads[use.value][phase].append((phase, position))

        for region in range(len(graph.regions)):
            for value, route in program.routes_of(region).items():
                early, late = reads[value].get(region), reads[value].get(graph.mirror(region))
                for size, points in zip(route.copies, (early, late), strict=True):
                    if size and points and not _is_read_once(graph, value):
                        yield size * self._share(value, points[0][0]), points[0], points[-1]
                if route.held and early and late:
                    yield program.size(value, route.held), _after(early[-1]), late[-1]

        for node, phase in graph.phase.items():
            for points in reads[node.results[0]].values() if node.results and self._leaves(node) else ():
                yield self._size(node.results[0]), (points[0][0], 0), points[-1]
            if node.when is not When.EACH or is_marker(node, markers.total, markers.joined):
                continue
            start = phase, orders[phase][node]
            if node.role in (Role.OUTPUT, Role.GRADIENT):
                yield (
                    program.stored(node),
                    _after(start),
                    self._end_of(phase) if self._leaves(node) else (len(orders), 0),
                )
            for value in node.results if node.role in (Role.COMPUTE, Role.TANGENT) else ():
                yield from self._lifetimes_of(value, start, reads[value], orders[graph.mirror(phase)].get(node))

    def _lifetimes_of(
        self, value: Value, start: Point, reads: dict[int, list[Point]], redone_at: int | None
    ) -> Iterator[Lifetime]:
        program, middle, own = self._program, len(self._graph.regions), self._graph.mirror(start[0])
        is_fused = value in program.problem.costs.fused
        ends = [points[-1] for phase, points in reads.items() if (phase < middle) == (start[0] < middle)]
        end = max([start, *ends])
        if not is_fused:
            yield self._size(value) * self._share(value, start[0]), start, end
        if (kept := program.kept.get(program.twins.value[value])) is None:
            return
        others = [points[-1] for phase, points in reads.items() if phase >= middle and phase != own]
        is_stashed = start[0] in program.problem.offload.activations
        if is_stashed:
            yield kept[0], _after(end), self._end_of(end[0])
        if others:
            yield kept[0], (max(others)[0], 0) if is_stashed else _after(end), (end := max(others))
        if own in reads:
            yield kept[1], (own, 0) if is_stashed else _after(end), reads[own][-1]
            if redone_at is not None and not is_fused:
                size = program.size(value, program.made(value, again=True))
                yield size * self._share(value, own), (own, redone_at), reads[own][-1]

    def _order(self, phase: int) -> dict[Node, int]:
        """A phase's nodes by position, with each node that may be recomputed where it would be if all were."""
        graph, program = self._graph, self._program
        mirrored = graph.phases[graph.mirror(phase)] if phase >= len(graph.regions) else ()
        again = {node for node in mirrored if program.twins.node[node] in program.redone}
        order: dict[Node, int] = {}
        for node in graph.phases[phase]:
            stack = [node]
            while stack:
                producers = (graph.producer[use.value] for use in stack[-1].uses)
                if first := next((p for p in producers if p in again and p not in order), None):
                    stack.append(first)
                else:
                    order[stack.pop()] = len(order)
        return order


def _is_read_once(graph: Graph, value: Value) -> bool:
    """Whether only nodes that run outside the microbatches read it."""
    return graph.microbatches is not None and all(node.when is not When.EACH for node in graph.consumers[value])


def _after(point: Point) -> Point:
    return point[0], point[1] + 1


def _between_peaks(changes: dict[int, list[Linear]]) -> Iterator[Linear]:
    """Even keys allocate and odd ones free. The running sum can peak only just before a free."""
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
