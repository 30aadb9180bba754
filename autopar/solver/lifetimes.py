"""When each tensor is alive, with its bytes in the integer program's variables.

Only the leading regions are gone through node by node. For a repeat, what stays inside it is its leader's, summed up.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.rules.ring import ring_load
from autopar.analysis.weights import is_gradient
from autopar.ir.graph import Node, Role, Value, When
from autopar.ops import microbatches as markers
from autopar.solver.ilp import IntegerProgram
from autopar.solver.linear import Linear, total
from autopar.solver.offloading import Offloading

Point = tuple[int, int]
"""A phase, and a position in it."""
Lifetime = tuple[Linear, Point, Point]


class Lifetimes:
    def __init__(
        self, program: IntegerProgram, offloading: Offloading, shares: Mapping[tuple[Value, bool], float]
    ) -> None:
        self._program, self._offloading, self._shares = program, offloading, shares
        self._graph, self._twins = program.problem.graph, program.twins
        # Caches around the methods would be cycles, which keep the whole program until the garbage is collected.
        self._orders: dict[int, dict[Node, int]] = {}
        self._known_reads: dict[Value, dict[int, list[Point]]] = {}
        self._sizes: dict[Value, Linear] = {}

    def all(self) -> Iterator[Lifetime]:
        """Within a phase that does not lead, positions mean nothing."""
        graph = self._graph
        for leader, group in self._twins.groups.items():
            nodes = graph.regions[leader].nodes
            shared = [index for index, node in enumerate(nodes) if self._is_read_elsewhere(node)]
            inner = list(self._inside(leader))
            yield from inner
            sums = self._across_phases(inner)
            for region in group:
                if region != leader:
                    phases = {leader: region, graph.mirror(leader): graph.mirror(region)}
                    for (first, last), size in sums.items():
                        yield size, (phases[first], 0), (phases.get(last, last), 0)
                own = graph.regions[region].nodes
                for index in shared:
                    yield from self._of_node(own[index])
                for value in graph.regions[region].inputs:
                    yield from self._of_copies(region, value)

    def travelling(self) -> Iterator[tuple[Linear, int, int]]:
        """With overlap: the bytes that a region's gathers and reductions hold in a neighbouring phase.

        Each comes with that phase and the region.
        """
        graph, program, last = self._graph, self._program, len(self._graph.phases) - 1
        for leader, group in self._twins.groups.items():
            values = [value for value in program.values_read(leader) if value in program.exchanged]
            weights = [x for x in values if not is_gradient(graph, x) and not self._is_read_once(x)]
            early, late = (total(program.route(leader, x).copies[side] for x in weights) for side in (0, 1))
            gradients = [x for x in values if is_gradient(graph, x)]
            reduced = total(map(self._size, gradients))
            for region in group:
                backward = graph.mirror(region)
                if region:
                    yield early, region - 1, region
                if backward > len(graph.regions):
                    yield late, backward - 1, region
                if backward < last:
                    yield reduced, backward + 1, region

    def lasting(self) -> Iterator[tuple[Linear, int]]:
        """With microbatches: for each region, the bytes of its tensors that outlive them."""
        graph = self._graph
        for leader, group in self._twins.groups.items() if graph.microbatches else ():
            sizes = []
            for node in graph.regions[leader].nodes:
                if is_marker(node, markers.lasting) and graph.producer[node.uses[0].value].role is Role.PARAMETER:
                    sizes.append(self._program.route(leader, node.uses[0].value).copies[0])
                elif is_marker(node, markers.lasting, markers.total, markers.joined):
                    sizes.append(self._size(node.results[0]))
            size = total(sizes)
            yield from ((size, region) for region in group)

    def _inside(self, region: int) -> Iterator[Lifetime]:
        """Those that are the same in all of the region's repeats."""
        nodes = self._graph.regions[region].nodes
        for node in nodes:
            if not self._is_read_elsewhere(node):
                yield from self._of_node(node)
            for value in node.results:
                yield from self._of_copies(region, value)

    def _across_phases(self, lifetimes: list[Lifetime]) -> dict[tuple[int, int], Linear]:
        """By first and last phase, the bytes of those that outlast a phase."""
        sizes = defaultdict(list)
        for size, (first, _), (last, _) in lifetimes:
            if first < last:
                sizes[first, last].append(size)
        return {phases: total(parts) for phases, parts in sizes.items()}

    def _of_copies(self, region: int, value: Value) -> Iterator[Lifetime]:
        """Of the copies in other layouts that a region makes of a value."""
        backward = self._graph.mirror(region)
        early, late = self._reads(value).get(region), self._reads(value).get(backward)
        if not (early or late):
            return
        route = self._program.route(region, value)
        for size, points in zip(route.copies, (early, late), strict=True):
            if size and points and not self._is_read_once(value):
                phase = points[0][0]
                if value not in self._program.exchanged:
                    yield size * self._share(value, phase), points[0], points[-1]
                elif is_gradient(self._graph, value):
                    yield size, points[0], self._end_of(phase)
                else:
                    yield size, (phase, 0), points[-1]
        if route.held and early and late:
            stashed = self._offloading.stashed_copies(route)
            yield self._program.size(value, route.held) - stashed, _after(early[-1]), late[-1]
            if stashed:
                yield stashed, _after(early[-1]), self._end_of(region)
                yield stashed, (backward, 0), late[-1]

    def _of_node(self, node: Node) -> Iterator[Lifetime]:
        phase = self._graph.phase[node]
        if node.role is Role.PARAMETER and (fetched := self._offloading.parameter(node)):
            for points in self._reads(node.results[0]).values():
                yield fetched, (points[0][0], 0), points[-1]
        if node.when is not When.EACH or is_marker(node, markers.total, markers.joined):
            return
        start = phase, self._order(self._twins.phase[phase])[self._twins.node[node]]
        if node.role in (Role.OUTPUT, Role.GRADIENT):
            offloaded = self._offloading.parameter(self._graph.parameter_of(node) or node)
            yield self._program.stored(node) - offloaded, _after(start), (len(self._graph.phases), 0)
            if offloaded:
                yield offloaded, _after(start), self._end_of(phase)
        yield from self._of_ring(node, start)
        if node.role in (Role.COMPUTE, Role.TANGENT):
            for value in node.results:
                yield from (lifetime for lifetime in self._of_value(value, start) if lifetime[0])

    def _of_ring(self, node: Node, start: Point) -> Iterator[Lifetime]:
        """A ring's buffers, which take the place of the converted copies that other strategies need."""
        program, twin, backward = self._program, self._twins.node[node], self._graph.mirror(start[0])
        loads = [ring_load(node.call, strategy, program.problem.mesh) for strategy in program.choices[twin]]
        if not any(loads):
            return
        runs = [(program.chosen[twin], start)]
        if twin in program.redone and (again := self._order(self._twins.phase[backward]).get(twin)) is not None:
            runs.append((program.redone[twin], (backward, again)))
        for options, at in runs:
            size = total(option * load.buffers for option, load in zip(options, loads, strict=True) if load)
            yield size * self._share(node.results[0], at[0]), at, at

    def _of_value(self, value: Value, start: Point) -> Iterator[Lifetime]:
        """As it is made, as it is kept or fetched for backward, and as it is recomputed."""
        program, graph, reads = self._program, self._graph, self._reads(value)
        middle, own = len(graph.regions), graph.mirror(start[0])
        is_fused = value in program.problem.costs.fused
        end = max([start, *(points[-1] for phase, points in reads.items() if (phase < middle) == (start[0] < middle))])
        if value in program.exchanged and is_gradient(graph, value):  # it waits for its reduction
            yield self._size(value), start, self._end_of(end[0])
        elif not is_fused:
            yield self._size(value) * self._share(value, start[0]), start, end
        if (kept := program.kept.get(self._twins.value[value])) is None:
            return
        stashed = self._offloading.stashed(value)
        yield stashed[0], _after(end), self._end_of(end[0])
        if others := [points[-1] for phase, points in reads.items() if phase >= middle and phase != own]:
            yield kept[0] - stashed[0], _after(end), (end := max(others))
            yield stashed[0], (end[0], 0), end
        if own in reads:
            yield kept[1] - stashed[1], _after(end), reads[own][-1]
            yield stashed[1], (own, 0), reads[own][-1]
            redone_at = self._order(self._twins.phase[own]).get(self._twins.node[graph.producer[value]])
            if redone_at is not None and not is_fused:
                size = program.size(value, program.made(value, again=True))
                yield size * self._share(value, own), (own, redone_at), reads[own][-1]

    def _size(self, value: Value) -> Linear:
        if (twin := self._twins.value[value]) not in self._sizes:
            self._sizes[twin] = self._program.size(twin, self._program.made(twin))
        return self._sizes[twin]

    def _share(self, value: Value, phase: int) -> float:
        return self._shares.get((self._program.problem.blocks.value[value], phase >= len(self._graph.regions)), 1.0)

    def _end_of(self, phase: int) -> Point:
        region = self._graph.regions[self._graph.region_at(phase)]
        return phase, 2 * (len(region.forward) + len(region.backward))

    def _is_read_elsewhere(self, node: Node) -> bool:
        graph, region = self._graph, self._graph.region_of(node)
        return any(graph.region_of(reader) != region for value in node.results for reader in graph.consumers[value])

    def _is_read_once(self, value: Value) -> bool:
        """Whether only nodes that run outside the microbatches read it."""
        graph = self._graph
        return graph.microbatches is not None and all(node.when is not When.EACH for node in graph.consumers[value])

    def _reads(self, value: Value) -> dict[int, list[Point]]:
        """By phase, where a value is read, counting the readers that may be recomputed."""
        if value in self._known_reads:
            return self._known_reads[value]
        graph, found = self._graph, defaultdict(list)
        for reader in graph.consumers[value]:
            for phase in {graph.phase[reader], graph.mirror(graph.region_of(reader))}:
                if (position := self._order(self._twins.phase[phase]).get(self._twins.node[reader])) is not None:
                    found[phase].append((phase, position))
        return self._known_reads.setdefault(value, {phase: sorted(found[phase]) for phase in sorted(found)})

    def _order(self, phase: int) -> dict[Node, int]:
        """A leading phase's nodes by position, with each node that may be recomputed where it would be if all were."""
        if phase in self._orders:
            return self._orders[phase]
        graph = self._graph
        mirrored = graph.phases[graph.mirror(phase)] if phase >= len(graph.regions) else ()
        again = {node for node in mirrored if node in self._program.redone}
        order: dict[Node, int] = {}
        for node in graph.phases[phase]:
            stack = [node]
            while stack:
                producers = (graph.producer[use.value] for use in stack[-1].uses)
                if first := next((p for p in producers if p in again and p not in order), None):
                    stack.append(first)
                else:
                    order[stack.pop()] = len(order)
        return self._orders.setdefault(phase, order)


def _after(point: Point) -> Point:
    return point[0], point[1] + 1
