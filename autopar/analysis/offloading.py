"""What can wait off the device."""

from dataclasses import replace

from autopar.ir.decisions import Offload, Pipeline
from autopar.ir.graph import Graph, Role

PIECE = 2**20
"""Elements. Offloaded state is stepped, and otherwise changed, this many at a time."""
PIECES_IN_FLIGHT = 8
"""Of a parameter, its gradient and two moments: the one that is being stepped, and the next."""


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
