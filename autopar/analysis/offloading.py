"""What can wait off the device."""

from dataclasses import replace

import torch

from autopar.analysis.weights import is_cast
from autopar.ir.decisions import Offload, Pipeline
from autopar.ir.graph import Graph, Role, Value, once_per_graph
from autopar.ir.hardware import Hardware

PIECE = 2**20
"""Elements. Offloaded state is stepped, and otherwise changed, this many at a time."""
PIECES_IN_FLIGHT = 8
"""Of a parameter, its gradient and two moments: the one that is being stepped, and the next."""


@once_per_graph
def narrow_reads(graph: Graph) -> dict[Value, torch.dtype]:
    """The float32 parameters that are read only to be cast to one 16-bit dtype. They can be fetched in that."""
    found = {}
    for value in (node.results[0] for node in graph.parameters.values() if node.type.dtype == torch.float32):
        casts = {reader.type.dtype if is_cast(reader) else None for reader in graph.consumers[value]}
        if casts in ({torch.bfloat16}, {torch.float16}):
            found[value] = casts.pop()
    return found  # type: ignore[return-value]


def fetched_share(value: Value, graph: Graph, hardware: Hardware) -> float:
    """The share of an offloaded tensor's bytes that a fetch moves."""
    return 0.5 if value in narrow_reads(graph) and hardware.sends_16_bits else 1.0


def offload_of(kind: str, graph: Graph) -> Offload:
    """Everything of one of the kinds that the `offload` option names."""
    names = frozenset(node.name for node in graph.parameters.values())
    return Offload(
        names if kind in ("optimizer", "parameters", "all") else frozenset(),
        names if kind in ("parameters", "all") else frozenset(),
        frozenset(range(len(graph.regions) - 1) if kind in ("activations", "all") else ()),
    )


def feasible(offload: Offload, graph: Graph, pipeline: Pipeline | None) -> Offload:
    """As much of `offload` as can be.

    A parameter stays on the device if the model changes it, or if it or its gradient goes to another stage.
    """
    staying = {graph.parameter_of(node) for node in graph.nodes if node.role is Role.UPDATE}
    if pipeline and offload.parameters:
        users = [(node, reader) for node in graph.parameters.values() for reader in graph.consumers[node.results[0]]]
        users += [(node, sink) for sink in graph.nodes if (node := graph.parameter_of(sink))]
        staying |= {x for x, user in users if pipeline.stage_of(graph.region_of(user)) != pipeline.owners[x.name]}
    known = {node.name for node in graph.parameters.values()}
    leaving = known - {node.name for node in staying if node}
    return replace(offload, optimizer=offload.optimizer & known, parameters=offload.parameters & leaving)
