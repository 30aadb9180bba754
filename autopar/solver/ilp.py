"""The integer program. Equal regions share its variables, and count as often as they occur.

    Each node takes one strategy                                        _choose
    A forward node may run again in backward, with that same strategy   _choose_recomputation
    Each use of a value is a flow from the layout in which it is
      made to the layout in which it is read                            _flow
    A conversion is paid for once per phase, however many read it       _route
    Backward may read a copy that forward converted and held            _route
    What backward reads from forward is kept, unless it is recomputed   _keep
    Gathers and gradient reductions hide behind a neighbouring phase   exposed
    State and activations may wait off the device                       offloading.py
    At every point of the step, live bytes are within the cap           liveness.py

The objective is the step's time, in seconds. With microbatches it is the time for one of them, on all stages together.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autopar.analysis.compression import is_compressible
from autopar.analysis.cost import local_bytes
from autopar.analysis.rules import is_recomputable
from autopar.analysis.strategies import read_through, tied_to
from autopar.analysis.weights import exchanged, is_gradient, is_weights_gradient, unreduced
from autopar.ir.decisions import Copy, Decisions
from autopar.ir.graph import Node, Use, Value
from autopar.ir.layout import Layout, P
from autopar.schedule.timing import stepping
from autopar.solver.choices import Choices
from autopar.solver.linear import ZERO, Linear, Model, total, weighted
from autopar.solver.problem import Problem, Twins
from autopar.solver.restrictions import Restrictions

Shares = dict[Layout, Linear]
"""For each layout, 1 if a value has it."""
Flow = list[tuple[Layout, Layout, Linear]]
"""For each layout in which a value is made and each in which it is read, 1 if both hold."""
ByPhase = Mapping[int, list[Linear]]

SIMPLER = 2e-4
"""Near-ties go to the earlier strategy and to keeping less. This share of a node's time is a near-tie."""


@dataclass(eq=False)
class Route:
    """How one region reads one value, given which node made it."""

    count: int
    """Of the repeats that read it so."""
    copies: tuple[Linear, Linear] = (ZERO, ZERO)
    """Bytes of the converted copies that forward makes, and that backward makes."""
    held: Shares = field(default_factory=dict)
    needs: list[Shares] = field(default_factory=list)
    """For each read in backward, the layout in which it needs the value itself."""


class IntegerProgram:
    """The variables and rows for strategies, conversions and recomputation, and their `time`."""

    def __init__(
        self,
        problem: Problem,
        restrictions: Restrictions,
        twins: Twins,
        choices: Choices,
        recomputes: bool,
        exact: bool,
        overlap: bool,
    ) -> None:
        """Unless `exact`, a region may recompute and hold in part, as if some of its repeats did."""
        self.problem, self.twins, self.choices = problem, twins, choices
        self._restrictions, self._graph, self._costs = restrictions, problem.graph, problem.costs
        self._recomputes, self.is_exact = recomputes, exact
        self.model = Model()
        self._local_bytes = functools.cache(functools.partial(local_bytes, mesh=problem.mesh))
        self._times: list[Linear] = []
        self._overlap, self.exchanged = overlap, exchanged(self._graph) if overlap else frozenset()
        """The values whose collectives run beside a neighbouring phase."""
        self._computing: dict[int, list[Linear]] = defaultdict(list)
        self._gathering: dict[int, list[Linear]] = defaultdict(list)
        self._reducing: dict[int, list[Linear]] = defaultdict(list)
        """Seconds by leading phase: of compute, of gathering weights, and of reducing their gradients."""
        self._summing: dict[int, list[Linear]] = defaultdict(list)
        self._weight_gradients: dict[int, list[Linear]] = defaultdict(list)
        """Of backward's collectives on partial sums, and of the matmuls that are put off to run beside them."""
        self._penalties: list[Linear] = []
        self._ranks: list[Linear] = []
        self._bytes: list[Linear] = []
        self.least_time = 1e-9
        """A lower bound, for scale."""

        self.chosen: dict[Node, list[Linear]] = {}
        self.redone: dict[Node, list[Linear]] = {}
        self.routes: dict[tuple[int, Value, Value], Route] = {}
        """By leading region, the value as it reads it, and the twin of the value that one of its repeats reads."""
        self.kept: dict[Value, tuple[Linear, Linear]] = {}
        """Bytes kept of a leading value for any region's backward, and for its own region's."""
        for node in sorted(twins.count, key=lambda node: self._leader(node) is not None):
            self._choose(node)
        for region in twins.groups:
            self._choose_recomputation(region)
        for region in twins.groups:
            self._route_region(region)
        self._keep()

        waiting = self.exposed(self._gathering, self._reducing) - self._hidden(self._summing, self._weight_gradients)
        self.time = total([*self._times, *map(total, (*self._computing.values(), *self._summing.values())), waiting])
        self.penalty = total(self._penalties)
        per_node, per_byte = self.least_time / len(twins.node), 1 / problem.hardware.memory_bandwidth
        self.preference = (total(self._ranks) * per_node + total(self._bytes) * per_byte) * SIMPLER

    def decisions(self, solution: Sequence[float]) -> Decisions:
        def picked(options: Sequence[Linear]) -> int:
            return max(range(len(options)), key=lambda i: options[i].at(solution))

        picks = {node: picked(options) for node, options in self.chosen.items()}
        strategies = {node: self.choices[node][picks[twin]] for node, twin in self.twins.node.items()}
        again = {node for node, options in self.redone.items() if total(options).at(solution) > 0.5}
        recompute = frozenset(node for node, twin in self.twins.node.items() if twin in again)
        held = frozenset(self._held(solution))
        return replace(self.problem.blank, strategies=strategies, recompute=recompute, held=held, overlap=self._overlap)

    def route(self, region: int, value: Value) -> Route:
        """How a region, leading or not, reads a value."""
        leader, inputs = self.twins.region[region], self._graph.regions[region].inputs
        twin = self.twins.value[value]
        slot = self._graph.regions[leader].inputs[inputs.index(value)] if value in inputs else twin
        return self.routes[leader, slot, twin]

    def values_read(self, region: int) -> list[Value]:
        return list(dict.fromkeys(use.value for node in self._graph.regions[region].nodes for use in node.uses))

    def made(self, value: Value, again: bool = False) -> Shares:
        node = self.twins.node[self._graph.producer[value]]
        index = self._graph.producer[value].results.index(value)
        options = self.redone.get(node, []) if again else self.chosen[node]
        return _shares((s.results[index], option) for s, option in zip(self.choices[node], options, strict=False))

    def size(self, value: Value | Use, shares: Shares) -> Linear:
        return weighted((share, self._local_bytes(value.type, layout)) for layout, share in shares.items())

    def stored(self, sink: Node) -> Linear:
        """The bytes of what a sink returns."""
        options = zip(self.choices[sink], self.chosen[self.twins.node[sink]], strict=True)
        return self.size(sink.uses[0], _shares((strategy.operands[0], option) for strategy, option in options))

    def exposed(self, early: ByPhase, late: ByPhase) -> Linear:
        """The seconds of one link's transfers that no compute hides.

        A phase's `early` transfers run beside the phase before it, and its `late` ones beside the next.
        """
        twins, middle, beside = self.twins, len(self._graph.regions), defaultdict(list)
        for step, transfers in ((-1, early), (1, late)):
            for phase, parts in transfers.items():
                own = twins.phases_like(phase)
                passes = range(middle) if phase < middle else range(middle, 2 * middle)
                for leader, count in Counter(twins.phase[x + step] for x in own if x + step in passes).items():
                    beside[leader].append(total(parts) * (count / len(own)))
        everything = total(map(total, (*early.values(), *late.values())))
        return everything - self._hidden(beside, self._computing)

    def switch(self, region: int) -> Linear:
        """A new yes-or-no variable of a leading region. In the first round, it is a share of the repeats."""
        is_alone = len(self.twins.groups[region]) == 1 and self.problem.is_small
        return self.model.variable(binary=self.is_exact or is_alone)

    def _hidden(self, transfers: ByPhase, work: ByPhase) -> Linear:
        """The seconds of the transfers that each phase's work hides."""
        hidden, unit = [], self.least_time / 100
        for phase, parts in transfers.items():
            if hideable := total(parts) * self.problem.hardware.overlap:
                hidden.append(self.model.variable())
                self.model.at_most(hidden[-1], hideable * (1 / unit))
                self.model.at_most(hidden[-1], total(work.get(phase, ())) * (1 / unit))
        return total(hidden) * unit

    def _leader(self, node: Node) -> Node | None:
        """The node whose choice decides this one's."""
        return self._graph.parameter_of(node) or tied_to(self._graph, node)

    def _choose(self, node: Node) -> None:
        strategies, count = self.choices[node], self.twins.count[node] * self._graph.share_of(node)
        if leader := self._leader(node):
            self.chosen[node] = self.chosen[self.twins.node[leader]]
        else:
            self.chosen[node] = self.model.one_of(len(strategies))
            self._ranks += [option * (rank * count) for rank, option in enumerate(self.chosen[node])]
        times = [self._costs.compute(node, strategy) for strategy in strategies]
        if node in self.problem.trained:
            times = [
                stepping(node, x.results[0], self._costs, self.problem.options, self.problem.offload)
                for x in strategies
            ]
        parts = self._times if node in self.problem.trained else self._computing[self._graph.phase[node]]
        parts.append(weighted((option, time * count) for option, time in zip(self.chosen[node], times, strict=True)))
        if is_weights_gradient(self._graph, node):
            self._weight_gradients[self._graph.phase[node]].append(parts[-1])
        self.least_time += min(times) * count

    def _choose_recomputation(self, index: int) -> None:
        region, forced = self._graph.regions[index], self._restrictions.recomputed(index)
        wanted = {use.value for node in region.backward for use in node.uses}
        for node in reversed(region.forward):
            allowed = self._recomputes if forced is None else node in forced
            if not (allowed and is_recomputable(node) and wanted.intersection(node.results)):
                continue
            wanted.update(use.value for use in node.uses)
            self.redone[node] = self.chosen[node] if forced else [self.switch(index) for _ in self.chosen[node]]
            for strategy, first, again in zip(self.choices[node], self.chosen[node], self.redone[node], strict=True):
                self.model.at_most(again, first)
                seconds = None if node.results[0] in wanted else self._costs.refilling(node, strategy)
                seconds = self._costs.compute(node, strategy) if seconds is None else seconds
                self._computing[self._graph.mirror(index)].append(again * (seconds * self.twins.count[node]))

    def _route_region(self, index: int) -> None:
        region = self._graph.regions[index]
        reads: dict[Value, tuple[list[Shares], list[Shares]]] = defaultdict(lambda: ([], []))
        runs = [(0, node, self.chosen[node]) for node in region.forward]
        runs += [(1, node, self.chosen[node]) for node in region.backward]
        runs += [(1, node, self.redone[node]) for node in region.forward if node in self.redone]
        for direction, node, options in runs:
            for position, use in enumerate(node.uses):
                roots = [
                    read_through(use.views, s.operands[position], self.problem.mesh).root for s in self.choices[node]
                ]
                reads[use.value][direction].append(_shares(zip(roots, options, strict=True)))
        for slot in self.values_read(index):
            if slot in region.inputs:
                sources = Counter(self.twins.value[value] for _, value in self.twins.counterparts(index, slot))
            else:
                sources = Counter({slot: len(self.twins.groups[index])})
            for source, count in sources.items():
                self.routes[index, slot, source] = self._route(index, slot, source, count, *reads[slot])

    def _route(
        self, region: int, slot: Value, source: Value, count: int, early: list[Shares], late: list[Shares]
    ) -> Route:
        made, route = self.made(source), Route(count)
        forward = [self._flow(made, wanted, {}) for wanted in early]
        converted = _shares((b, share) for flow in forward for a, b, share in flow if a != b)
        forced = self._restrictions.recomputed(region) or ()
        for layout, share in converted.items() if self._graph.producer[slot] not in forced else ():
            if any(layout in wanted for wanted in late):
                route.held[layout] = self.switch(region)
                self.model.at_most(route.held[layout], share)
        backward = [self._flow(made, wanted, route.held) for wanted in late]
        route.needs = [_shares((a, share) for a, _, share in flow) for flow in backward]
        self._bytes.append(self.size(slot, route.held) * count)
        late_phase = self._graph.mirror(region)
        route.copies = self._convert(slot, forward, region, count), self._convert(slot, backward, late_phase, count)
        return route

    def _convert(self, value: Value, flows: list[Flow], phase: int, count: int) -> Linear:
        """Pay for a phase's conversions of a value, in `count` repeats. Returns the bytes of the copies."""
        pairs: dict[tuple[Layout, Layout], list[Linear]] = defaultdict(list)
        for flow in flows:
            for source, target, part in flow:
                if source != target:
                    pairs[source, target].append(part)
        if not pairs:
            return ZERO
        graph, region, is_exchanged = self._graph, self._graph.region_at(phase), value in self.exchanged
        readers = (node for node in graph.consumers[value] if graph.region_of(node) == region)
        share = max(map(graph.share_of, readers)) if self.problem.pipeline else 1
        travelling = self._reducing if is_gradient(graph, value) else self._gathering
        copies: dict[Layout, list[Linear]] = defaultdict(list)
        for (source, target), parts in pairs.items():
            done = parts[0] if len(parts) == 1 else self.model.largest(parts)
            seconds = done * (self._converting(value, source, target, is_exchanged) * count * share)
            if is_exchanged and share == 1:
                travelling[phase].append(seconds)
            elif self._overlap and phase != region and share == 1 and P in source:
                self._summing[phase].append(seconds)
            else:
                self._times.append(seconds)
            if self._restrictions.forbids(value, source, target):
                self._penalties.append(done)
            copies[target].append(done)
        return self.size(value, {layout: total(parts) for layout, parts in copies.items()})

    def _converting(self, value: Value, source: Layout, target: Layout, is_exchanged: bool) -> float:
        """For each backward pass."""
        blank, costs, graph = self.problem.blank, self._costs, self._graph
        if not (blank.compression or blank.accumulates):
            return costs.conversion(value.type, source, target, is_exchanged)
        compression = blank.compression if blank.compression and is_compressible(graph, value) else None
        if not (blank.accumulates and is_gradient(graph, value)):
            return costs.conversion(value.type, source, target, is_exchanged, compression)
        partial = unreduced(source, target)
        each_pass = costs.conversion(value.type, source, partial, is_exchanged, compression)
        return each_pass + costs.deferred(value.type, partial, target, compression) / self.problem.options.accumulate

    def _flow(self, made: Shares, wanted: Shares, held: Shares) -> Flow:
        wanted = dict(wanted)
        for layout in [layout for layout in wanted if layout in held]:
            from_copy = self.model.variable()
            self.model.at_most(from_copy, held[layout])
            self.model.at_most(from_copy, wanted[layout])
            wanted[layout] -= from_copy
        if len(made) == 1:
            return [(a, b, share) for a in made for b, share in wanted.items()]
        is_always_read = self.model.is_one(total(wanted.values()))
        if len(wanted) == 1 and is_always_read:
            return [(a, b, share) for a, share in made.items() for b in wanted]
        table = [[self.model.variable() for _ in wanted] for _ in made]
        limit = self.model.equal if is_always_read else self.model.at_most
        for row, share in zip(table, made.values(), strict=True):
            limit(total(row), share)
        for index, share in enumerate(wanted.values()):
            self.model.equal(total(row[index] for row in table), share)
        return [(a, b, part) for a, row in zip(made, table, strict=True) for b, part in zip(wanted, row, strict=True)]

    def _keep(self) -> None:
        needs: dict[Value, tuple[list[Shares], list[Shares]]] = defaultdict(lambda: ([], []))
        for (region, slot, source), route in self.routes.items():
            producer = self._graph.producer[source]
            if producer.call and self._graph.is_forward(producer):
                needs[source][self._graph.region_of(self._graph.producer[slot]) == region].extend(route.needs)
        for value, (others, own) in needs.items():
            again, layouts = self.made(value, again=True), self.made(value)
            for_own = {a: self.model.largest(n.get(a, ZERO) - again.get(a, ZERO) for n in own) for a in layouts}
            for_any = {a: self.model.largest([for_own[a], *(n.get(a, ZERO) for n in others)]) for a in layouts}
            self.kept[value] = self.size(value, for_any), self.size(value, for_own)
            count = self.twins.count[self._graph.producer[value]]
            self._times += [share * (self._costs.keeping(value, a) * count) for a, share in for_own.items()]
            self._bytes.append(total(self.kept[value]) * count)

    def _held(self, solution: Sequence[float]) -> Iterator[Copy]:
        for (leader, slot, source), route in self.routes.items():
            if layouts := [layout for layout, share in route.held.items() if share.at(solution) > 0.5]:
                for region, value in self.twins.counterparts(leader, slot):
                    if self.twins.value[value] is source:
                        yield from (Copy(region, value, layout) for layout in layouts)


def _shares(pairs: Iterable[tuple[Layout, Linear]]) -> Shares:
    parts: dict[Layout, list[Linear]] = defaultdict(list)
    for layout, share in pairs:
        parts[layout].append(share)
    return {layout: total(shares) for layout, shares in parts.items()}
