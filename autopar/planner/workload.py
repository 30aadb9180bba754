"""A step summed up in a few numbers, from which candidates are listed and estimated without solving."""

import functools
import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from autopar.analysis.cost import is_heavy
from autopar.analysis.memory import optimizer_scratch
from autopar.analysis.weights import expert_weights
from autopar.ir.decisions import Offload
from autopar.ir.layout import R
from autopar.ir.mesh import Mesh
from autopar.planner.meshes import Matmuls, matmuls_of
from autopar.planner.stages import seconds_unsplit
from autopar.schedule.timing import stepping
from autopar.solver.problem import Problem
from autopar.solver.tradeoff import Tradeoff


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
    expert_weights: int
    """Those of them that routed experts read."""
    devices_per_node: int
    parameters: float
    gradients: float
    optimizer_state: float
    optimizer_scratch: float
    activations: float
    """Bytes that forward keeps for backward, where memory is no object."""
    recomputable: Callable[[], list[Saving]]
    """The activations that need not be kept. Only a tight cap asks for them, so they are worked out then."""

    @property
    def state(self) -> float:
        return self.parameters + self.gradients + self.optimizer_state

    def read(self, mesh: Mesh) -> float:
        """The bytes of weights that a device computes with.

        Only the last of several axes is taken to split them. Experts are split at least among the devices of a node.
        """
        ways = mesh[-1] if len(mesh) > 1 else 1
        expert_ways = max(ways, min(math.prod(mesh), self.devices_per_node))
        return (self.weights - self.expert_weights) / ways + self.expert_weights / expert_ways

    def gathered(self, mesh: Mesh) -> float:
        """Those of them that it must gather. Inside one node, the tokens go to the experts instead."""
        devices = math.prod(mesh)
        return self.read(mesh) - (self.expert_weights / devices if devices <= self.devices_per_node else 0)


def workload_of(problem: Problem) -> Workload:
    """`problem` is for one device and no microbatches."""
    graph, costs, options, offload = problem.graph, problem.costs, problem.options, problem.offload
    counts = problem.blocks.count
    seconds = {node: seconds_unsplit(node, costs) * count for node, count in counts.items()}
    resident = [node for node in graph.parameters.values() if node.name not in offload.parameters]
    stepped = [node for node in graph.parameters.values() if node in problem.trained]
    with_state = [node for node in stepped if node.name not in offload.optimizer]
    sizes = [node.type.nbytes for node in with_state]
    copies = optimizer_scratch(sizes, [node.type.dtype for node in with_state], options, problem.hardware.device)
    on_host = offload | Offload(frozenset(node.name for node in stepped))
    tradeoff = None if offload.activations else Tradeoff(problem)

    def recomputable() -> list[Saving]:
        corners = tradeoff.corners() if tradeoff else []
        return [Saving(a.kept - b.kept, b.seconds - a.seconds) for a, b in pairwise(corners) if b.kept < a.kept]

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
        expert_weights=sum(node.type.nbytes for node in expert_weights(graph)),
        devices_per_node=problem.hardware.devices_per_node or sys.maxsize,
        parameters=sum(node.type.nbytes for node in resident),
        gradients=sum(node.type.nbytes for node in resident if node in problem.trained),
        optimizer_state=sum(node.type.nbytes * problem.state_ratio(node) for node in with_state),
        optimizer_scratch=sum(map(int.__mul__, sizes, copies)),
        activations=tradeoff.fastest.kept if tradeoff else 0,
        recomputable=functools.cache(recomputable),
    )
