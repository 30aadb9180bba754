"""A step summed up in a few numbers, from which candidates are listed and estimated without solving."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from autopar.analysis.cost import is_heavy
from autopar.analysis.memory import optimizer_scratch
from autopar.analysis.rules import is_recomputable
from autopar.analysis.weights import exchanged
from autopar.ir.decisions import Offload
from autopar.ir.graph import Node
from autopar.ir.layout import R
from autopar.planner.meshes import Matmuls, matmuls_of
from autopar.planner.stages import seconds_unsplit
from autopar.schedule.timing import stepping
from autopar.solver.problem import Problem


@dataclass(frozen=True)
class Saving:
    """A way to take bytes off a device, and the seconds that it adds to a step. Any part of it may be taken."""

    bytes: float
    seconds: float


@dataclass(frozen=True)
class Workload:
    """The whole batch on one device. Bytes leave out what the options or an earlier plan offload."""

    matmuls: Matmuls
    seconds: float
    """Of forward and backward."""
    forward_seconds: float
    optimizer_seconds: float
    host_optimizer_seconds: float
    """If all of the optimizer's state were offloaded."""
    kernels: int
    blocks: int
    """How many regions have matmuls."""
    block_input: float
    """The bytes that enter a typical region."""
    weights: int
    """Bytes of all parameters, offloaded or not."""
    parameters: float
    gradients: float
    optimizer_state: float
    optimizer_scratch: float
    activations: float
    """Bytes that forward keeps for backward, if nothing is recomputed."""
    recomputable: tuple[Saving, ...]
    """The activations that need not be kept. The others pass from one region to the next."""

    @property
    def state(self) -> float:
        return self.parameters + self.gradients + self.optimizer_state


def workload_of(problem: Problem) -> Workload:
    """`problem` is for one device and no microbatches."""
    graph, costs, options, offload = problem.graph, problem.costs, problem.options, problem.offload
    counts = problem.blocks.count
    seconds = {node: seconds_unsplit(node, costs) * count for node, count in counts.items()}
    resident = [node for node in graph.parameters.values() if node.name not in offload.parameters]
    stepped = [node for node in graph.parameters.values() if node in problem.trained]
    with_state = [node for node in stepped if node.name not in offload.optimizer]
    sizes = [node.type.nbytes for node in with_state]
    on_host = offload | Offload(frozenset(node.name for node in stepped))
    kept = [] if offload.activations else list(_kept(problem))
    return Workload(
        matmuls=matmuls_of(graph, counts),
        seconds=sum(seconds.values()),
        forward_seconds=sum(time for node, time in seconds.items() if graph.is_forward(node)),
        optimizer_seconds=sum(stepping(node, (R,), costs, options, offload) for node in stepped),
        host_optimizer_seconds=sum(stepping(node, (R,), costs, options, on_host) for node in stepped),
        kernels=sum(count for node, count in counts.items() if node.call and not costs.fused.issuperset(node.results)),
        blocks=sum(len(group) for i, group in problem.blocks.groups.items() if any(map(is_heavy, graph.phases[i]))),
        block_input=statistics.median(max((x.type.nbytes for x in r.inputs), default=0) for r in graph.regions),
        weights=sum(node.type.nbytes for node in graph.parameters.values()),
        parameters=sum(node.type.nbytes for node in resident),
        gradients=sum(node.type.nbytes for node in resident if node in problem.trained),
        optimizer_state=sum(node.type.nbytes * problem.state_ratio(node) for node in with_state),
        optimizer_scratch=sum(map(int.__mul__, sizes, optimizer_scratch(sizes, options, problem.hardware.device))),
        activations=sum(size * counts[node] for node, size, _ in kept),
        recomputable=tuple(Saving(size * counts[node], seconds[node]) for node, size, is_own in kept if is_own),
    )


def _kept(problem: Problem) -> Iterator[tuple[Node, int, bool]]:
    """The forward nodes whose results backward reads, each with those bytes and whether it could be recomputed."""
    graph, is_no_activation = problem.graph, problem.costs.fused | exchanged(problem.graph)
    for node in problem.blocks.count:
        if not node.call or not graph.is_forward(node):
            continue
        readers = {
            value: [reader for reader in graph.consumers[value] if not graph.is_forward(reader)]
            for value in node.results
            if value not in is_no_activation
        }
        if size := sum(value.type.nbytes for value, late in readers.items() if late):
            regions = {graph.region_of(reader) for late in readers.values() for reader in late}
            yield node, size, is_recomputable(node) and regions == {graph.region_of(node)}
