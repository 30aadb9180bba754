"""What the integer program takes as given."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autopar.analysis.compression import compression_for
from autopar.analysis.cost import Costs
from autopar.analysis.offloading import feasible, offload_of
from autopar.analysis.regions import repeats
from autopar.ir.decisions import Decisions, Offload, Pipeline, Strategy
from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ir.hardware import Hardware
from autopar.ir.layout import Layout, by_rows, replicated
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage


@dataclass(frozen=True)
class Problem:
    """One graph on one mesh, with all that is decided before the integer program is solved."""

    graph: Graph
    mesh: Mesh
    hardware: Hardware
    options: Options
    storage: Storage
    batched: frozenset[Node] = frozenset()
    """The inputs and outputs of which the caller holds only its own rows."""
    pipeline: Pipeline | None = None
    """For a graph with microbatches. `mesh` is then one stage's."""
    offload: Offload = Offload()
    """What must be offloaded."""
    strategies: Mapping[Node, Strategy] | None = None
    """If they are fixed, so that only recomputation is left to choose."""

    def given_layout(self, node: Node) -> Layout:
        """The layout in which the caller passes an input or gets an output. Conversions from there are the plan's."""
        leader = self.graph.leader_of(node)
        is_split = leader in self.batched and leader.type.shape[0] and leader.type.shape[0] % math.prod(self.mesh) == 0
        return by_rows(self.mesh) if is_split else replicated(self.mesh)

    def with_options(self, options: Options) -> "Problem":
        """For options that only restrict the search. What has been worked out so far still holds."""
        other = replace(self, options=options)
        vars(other).update(costs=self.costs, blocks=self.blocks, trained=self.trained)
        return other

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.graph, self.mesh, self.hardware, self.options.backend == "inductor")

    @cached_property
    def blocks(self) -> "Twins":
        """Regions that do the same work are split in the same way."""
        given: dict[Node, Hashable] = {node: self.given_layout(node) for node in self.graph.nodes if not node.call}
        kinds = self.offload.optimizer, self.offload.parameters, self.offloadable.parameters
        for node in self.graph.parameters.values():
            given[node] = self.storage.get(node.name), *(node.name in names for names in kinds)
        return Twins(self.graph, repeats(self.graph, given))

    def state_ratio(self, parameter: Node) -> float:
        """The bytes of a parameter's optimizer state over its own."""
        itemsize = parameter.type.dtype.itemsize
        return self.options.optimizer_bytes(itemsize) / itemsize if parameter in self.trained else 0

    @cached_property
    def offloadable(self) -> Offload:
        """All that could be offloaded."""
        return feasible(offload_of("all", self.graph), self.graph, self.pipeline)

    @cached_property
    def all_bytes(self) -> float:
        """Of all values, spread over the mesh: a scale for the memory rows."""
        return sum(value.type.nbytes for value in self.graph.producer) / math.prod(self.mesh)

    @property
    def stages(self) -> int:
        return self.pipeline.stages if self.pipeline else 1

    @property
    def microbatches(self) -> int:
        return len(self.graph.microbatches.sizes) if self.graph.microbatches else 1

    @cached_property
    def blank(self) -> Decisions:
        """With what is decided before any node is."""
        compression = compression_for(self.options.compress, self.mesh, self.hardware)
        found = Decisions(self.mesh, {}, pipeline=self.pipeline, offload=self.offload, compression=compression)
        return found.deferring(self.options.accumulate)

    def stage_of(self, region: int) -> int:
        return self.pipeline.stage_of(region) if self.pipeline else 0

    @property
    def is_small(self) -> bool:
        """Whether it can be solved without shortcuts."""
        return len(self.blocks.count) <= 50

    @cached_property
    def sources(self) -> list[Node]:
        """The parameters and the inputs."""
        return [node for node in self.graph.nodes if node.role in (Role.PARAMETER, Role.INPUT)]

    @cached_property
    def trained(self) -> frozenset[Node]:
        gradients = (self.graph.parameter_of(node) for node in self.graph.nodes if node.role is Role.GRADIENT)
        return frozenset(parameter for parameter in gradients if parameter)


class Twins:
    """Groups of equal regions. The middle one leads its group, as it is the least likely to be special."""

    def __init__(self, graph: Graph, groups: Sequence[Sequence[int]]) -> None:
        self.groups = {group[len(group) // 2]: group for group in groups}
        self.region = {index: leader for leader, group in self.groups.items() for index in group}
        self.node: dict[Node, Node] = {}
        for index, leader in sorted(self.region.items()):
            self.node.update(zip(graph.regions[index].nodes, graph.regions[leader].nodes, strict=True))
        self.value: dict[Value, Value] = {}
        for node, twin in self.node.items():
            self.value.update(zip(node.results, twin.results, strict=True))
        self.count = {node: len(group) for leader, group in self.groups.items() for node in graph.regions[leader].nodes}
        """How many nodes each leading node stands for."""
        forward = [self.region[index] for index in range(len(graph.regions))]
        self.phase = [*forward, *map(graph.mirror, reversed(forward))]
        """The leading phase that stands for each."""
        self._graph = graph

    def phases_like(self, phase: int) -> Sequence[int]:
        """All that a leading phase stands for."""
        group = self.groups[region := self._graph.region_at(phase)]
        return group if phase == region else list(map(self._graph.mirror, group))

    def counterparts(self, leader: int, value: Value) -> list[tuple[int, Value]]:
        """Each region of a group, with what it has in place of a value that the leader makes or reads."""
        graph, group = self._graph, self.groups[leader]
        if value in (inputs := graph.regions[leader].inputs):
            return [(region, graph.regions[region].inputs[inputs.index(value)]) for region in group]
        producer = graph.producer[value]
        position, result = graph.regions[leader].nodes.index(producer), producer.results.index(value)
        return [(region, graph.regions[region].nodes[position].results[result]) for region in group]
