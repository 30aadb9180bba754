"""Cutting the regions into virtual stages: a dynamic program that evens out their time, within their memory."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from autopar.analysis.cost import Costs
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Graph, Node, Role, When
from autopar.ir.hardware import Hardware
from autopar.ir.layout import R
from autopar.ir.options import Options

STATE_SHARE = 0.75
"""The share of the cap that a stage's state may take. The rest is left to activations."""
EARLY = 0.02
"""Near-ties give less to early stages, which hold more microbatches."""
SHARPNESS = 6
"""The sum of this power of the virtual stages' times is near their maximum, and also evens out the others."""


def seconds_unsplit(node: Node, costs: Costs) -> float:
    """A node's time on one device, which is what `costs` is for."""
    return costs.compute(node, Strategy((None,), ((R,),) * len(node.uses), ((R,),) * len(node.results)))


def seconds_alone(graph: Graph, hardware: Hardware, options: Options) -> list[float]:
    """Of each region's forward and backward pass, on one device."""
    costs = Costs(graph, (1,), hardware, options.backend == "inductor")
    return [sum(seconds_unsplit(x, costs) * graph.share_of(x) for x in region.nodes) for region in graph.regions]


def first_readers(graph: Graph) -> dict[Node, int]:
    """The region that each parameter goes with."""
    readers = ((node, graph.consumers[node.results[0]]) for node in graph.parameters.values())
    return {node: min(map(graph.region_of, own), default=0) for node, own in readers}


def balanced_stages(graph: Graph, costs: Costs, options: Options, stages: int, depth: int, cap: int) -> tuple[int, ...]:
    """The virtual stage of each region."""
    count, devices = len(graph.regions), math.prod(costs.mesh)
    state = [0.0] * count
    trained = {graph.parameter_of(node) for node in graph.nodes if node.role is Role.GRADIENT}
    for node, region in first_readers(graph).items():
        itemsize = node.type.dtype.itemsize
        state[region] += node.type.nbytes * (2 + options.optimizer_bytes(itemsize) / itemsize if node in trained else 1)
    times, sizes = (list(accumulate(x, initial=0.0)) for x in (seconds_alone(graph, costs.hardware, options), state))
    sending = [costs.sending(size // devices, stages) * devices for size in _crossing(graph)]
    room, mean = STATE_SHARE * cap * devices / depth, times[-1] / (stages * depth) or 1.0

    def cost(start: int, end: int, virtual_stage: int) -> float:
        seconds, excess = times[end] - times[start] + sending[start], (sizes[end] - sizes[start]) / room - 1
        earliness = 1 + EARLY * (1 - virtual_stage % stages / stages)
        return float(((seconds / mean + 10 * max(0.0, excess)) * earliness) ** SHARPNESS)

    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for virtual_stage in range(stages * depth):
        best = {
            end: min(
                (total + cost(start, end, virtual_stage), (*ends, end))
                for start, (total, ends) in best.items()
                if start < end
            )
            for end in range(virtual_stage + 1, count + 1)
        }
    return tuple(sum(end <= region for end in best[count][1]) for region in range(count))


def stages_around(graph: Graph, owners: Mapping[str, int], stages: int) -> tuple[int, ...]:
    """For parameters that have their stages already: each region goes where its largest one is."""
    largest: dict[int, Node] = {}
    for node, region in sorted(first_readers(graph).items(), key=lambda item: item[0].type.nbytes):
        if graph.consumers[node.results[0]]:
            largest[region] = node
    wanted = (owners.get(largest[index].name) if index in largest else None for index in range(len(graph.regions)))
    virtual_stages = accumulate(
        wanted, lambda at, owner: at if owner is None else at + (owner - at) % stages, initial=0
    )
    return tuple(virtual_stages)[1:]


def _crossing(graph: Graph) -> Sequence[int]:
    """The bytes that a microbatch's forward pass would send across the start of each region."""
    change = [0] * (len(graph.regions) + 1)
    for value, maker in graph.producer.items():
        if maker.when is When.EACH and graph.is_forward(maker) and graph.consumers[value]:
            change[graph.region_of(maker) + 1] += value.type.nbytes
            change[max(map(graph.region_of, (maker, *graph.consumers[value]))) + 1] -= value.type.nbytes
    return list(accumulate(change))
