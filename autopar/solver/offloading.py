"""The integer program's variables for offload: which bytes wait off the device, and what moving them costs.

    Each parameter may have its optimizer state offloaded, and then itself with its gradient     _choose_state
    Each region may offload the activations that it keeps                                        _choose_activations
    Transfers hide behind a neighbouring phase, in each direction                                time
    What is offloaded fits the host's memory                                                     limit_host

What the problem says must be offloaded has constants in place of variables.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from autopar.analysis.cost import local_bytes
from autopar.analysis.offloading import fetched_share
from autopar.ir.decisions import Offload
from autopar.ir.graph import Node, Role, Value
from autopar.schedule.pipeline.actions import in_flight
from autopar.schedule.timing import narrowing, stepping
from autopar.solver.ilp import IntegerProgram, Route
from autopar.solver.linear import ONE, ZERO, Linear, total

HOST_SHARE = 0.98
"""Of the host's memory. The rest allows for what only the simulation counts."""


class Offloading:
    def __init__(self, program: IntegerProgram, is_free: bool) -> None:
        """If it `is_free`, the program may offload more than the problem says."""
        self._program, self._problem, self._graph = program, program.problem, program.problem.graph
        self._required = self._problem.offload
        self._allowed = self._problem.offloadable if is_free else self._required
        self._state: dict[Node, list[Linear]] = {}
        self._parameters: dict[Node, list[Linear]] = {}
        """By leading parameter, a switch for each of its layouts."""
        self._regions: dict[int, Linear] = {}
        self._stashed: dict[Value, tuple[Linear, Linear]] = {}
        self._stashed_copies: dict[Route, Linear] = {}
        self._activations: dict[int, list[Linear]] = defaultdict(list)
        """By leading region, the bytes that all of its repeats offload."""
        self._fetching: dict[int, list[Linear]] = defaultdict(list)
        self._stashing: dict[int, list[Linear]] = defaultdict(list)
        self._stepping: list[Linear] = []
        for node in program.twins.count:
            if node.role is Role.PARAMETER and node.name in self._allowed.optimizer:
                self._choose_state(node)
        for value, kept in program.kept.items():
            self._choose_activations(value, kept)
        for (region, value, _), route in program.routes.items():
            if route.held:
                self._choose_copies(region, value, route)
        self.time = total([*self._stepping, program.exposed(self._fetching, {}), program.exposed({}, self._stashing)])

    def state(self, parameter: Node) -> Linear:
        """The bytes of a parameter's own shard if its optimizer state is offloaded, and else zero."""
        return self._bytes(parameter, self._state)

    def parameter(self, parameter: Node) -> Linear:
        """Those bytes if it is offloaded itself."""
        return self._bytes(parameter, self._parameters)

    def stashed(self, value: Value) -> tuple[Linear, Linear]:
        """The offloaded parts of a value's two entries in `IntegerProgram.kept`."""
        return self._stashed.get(self._program.twins.value[value], (ZERO, ZERO))

    def stashed_copies(self, route: Route) -> Linear:
        """The offloaded part of the copies that a route holds."""
        return self._stashed_copies.get(route, ZERO)

    def decisions(self, solution: Sequence[float]) -> Offload:
        twins = self._program.twins

        def names(switches: dict[Node, list[Linear]]) -> frozenset[str]:
            chosen = {node for node, each in switches.items() if total(each).at(solution) > 0.5}
            return frozenset(node.name for node in self._graph.parameters.values() if twins.node[node] in chosen)

        stashing = {region for region, sizes in self._activations.items() if total(sizes).at(solution) > 0.5}
        regions = frozenset(region for region in self._allowed.activations if twins.region[region] in stashing)
        return self._required | Offload(names(self._state), names(self._parameters), regions)

    def limit_host(self, excess: Linear, margin: float) -> list[Linear]:
        """Hold each stage to the host's memory less `margin`, or to as many thousandths more as `excess`.

        Returns each stage's bytes.
        """
        problem, graph, twins = self._problem, self._graph, self._program.twins
        states: dict[int, list[Linear]] = defaultdict(list)
        for node in self._state:
            gradients = (2 if problem.options.accumulate > 1 else 1) if node in problem.trained else 0
            narrow_copy = fetched_share(node.results[0], graph, problem.hardware) % 1
            size = self.state(node) * problem.state_ratio(node) + self.parameter(node) * (1 + gradients + narrow_copy)
            for stage, count in Counter(map(problem.stage_of, twins.groups[graph.region_of(node)])).items():
                states[stage].append(size * count)
        activations = total(map(total, self._activations.values()))
        sizes, scale = [], 1e3 / problem.hardware.host_memory
        for stage in range(problem.stages):
            held = in_flight(problem.pipeline, problem.microbatches, stage) if problem.pipeline else 1
            sizes.append(total(states[stage]) + activations * (held / problem.stages))
            self._program.model.at_most(sizes[-1] * scale, ONE * (1e3 * HOST_SHARE - margin * scale) + excess)
        return sizes

    def _bytes(self, parameter: Node, switches: dict[Node, list[Linear]]) -> Linear:
        leader, mesh = self._program.twins.node[parameter], self._problem.mesh
        pairs = zip(self._program.choices[leader], switches.get(leader, ()), strict=False)
        return total(switch * local_bytes(leader.type, strategy.results[0], mesh) for strategy, switch in pairs)

    def _choose_state(self, node: Node) -> None:
        program, problem, graph, required = self._program, self._problem, self._graph, self._required
        region, count, is_trained = graph.region_of(node), program.twins.count[node], node in problem.trained

        def within(limits: list[Linear]) -> list[Linear]:
            switches = [program.switch(region) for _ in limits]
            for switch, limit in zip(switches, limits, strict=True):
                program.model.at_most(switch, limit)
            return switches

        state = program.chosen[node]
        if is_trained and node.name not in required.optimizer:
            state = within(state)
        if node.name in required.parameters:
            self._parameters[node] = state
        elif node.name in self._allowed.parameters:
            self._parameters[node] = within(state)
        self._state[node] = state if is_trained else self._parameters.get(node, [])

        name = frozenset([node.name])
        levels = required, required | Offload(name), Offload(name, name)
        for index, strategy in enumerate(program.choices[node] if is_trained else ()):
            before, with_state, with_itself = (
                stepping(node, strategy.results[0], problem.costs, problem.options, level)
                * count
                * graph.share_of(node)
                for level in levels
            )
            self._stepping.append(state[index] * (with_state - before))
            if node in self._parameters:
                seconds = narrowing(node, strategy.results[0], graph, problem.costs, problem.options)
                with_itself += seconds * count * graph.share_of(node)
                self._stepping.append(self._parameters[node][index] * (with_itself - with_state))

        one_way = self.parameter(node) * (count / problem.hardware.host_bandwidth)
        reads = max(map(graph.share_of, graph.consumers[node.results[0]]), default=0)
        reads *= fetched_share(node.results[0], graph, problem.hardware)
        self._fetching[region].append(one_way * reads)
        if graph.regions[region].backward:
            self._fetching[graph.mirror(region)].append(one_way * reads)
        if is_trained:
            self._stashing[graph.mirror(region)].append(one_way * graph.share_of(node))

    def _choose_activations(self, value: Value, kept: tuple[Linear, Linear]) -> None:
        program, region = self._program, self._graph.region_of(self._graph.producer[value])
        unit = min(local_bytes(value.type, layout, self._problem.mesh) for layout in program.made(value))
        for_any = self._part_of(kept[0], unit, region)
        for_own = for_any if kept[1].terms == kept[0].terms else self._part_of(kept[1], unit, region)
        if for_any:
            program.model.at_most(for_own * (1 / unit), for_any * (1 / unit))
            self._stashed[value] = for_any, for_own
            self._send(for_any, region, len(program.twins.groups[region]))

    def _choose_copies(self, region: int, value: Value, route: Route) -> None:
        unit = max(local_bytes(value.type, layout, self._problem.mesh) for layout in route.held)
        if stashed := self._part_of(self._program.size(value, route.held), unit, region):
            self._stashed_copies[route] = stashed
            self._send(stashed, region, route.count)

    def _send(self, activations: Linear, region: int, count: int) -> None:
        self._activations[region].append(activations * count)
        one_way = activations * (count / self._problem.hardware.host_bandwidth)
        self._stashing[region].append(one_way)
        self._fetching[self._graph.mirror(region)].append(one_way)

    def _part_of(self, kept: Linear, unit: int, region: int) -> Linear:
        """All of `kept` if the region offloads, and else none. Until the strategies are fixed, any part of it."""
        first = self._program.twins.groups[region][0]
        if first in self._required.activations:
            return kept
        if first not in self._allowed.activations or not kept:
            return ZERO
        model = self._program.model
        part, whole = model.variable(), kept * (1 / unit)
        model.at_most(part, whole)
        if self._program.is_exact:
            if region not in self._regions:
                self._regions[region] = self._program.switch(region)
            model.at_most(part, self._regions[region])
            model.at_most(whole - part, ONE - self._regions[region])
        return part * unit
