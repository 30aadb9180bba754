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
    """A parameter stays on the device if the model changes it, or if another stage reads it."""
    staying = {graph.parameter_of(node) for node in graph.nodes if node.role is Role.UPDATE}
    for node in graph.parameters.values() if pipeline and offload.parameters else ():
        assert pipeline is not None
        stages = {pipeline.stage_of(graph.region_of(reader)) for reader in graph.consumers[node.results[0]]}
        staying.update([node] * bool(stages - {pipeline.homes[node.name]}))
    known = {node.name for node in graph.parameters.values()}
    leaving = known - {node.name for node in staying if node}
    return replace(offload, optimizer=offload.optimizer & known, parameters=offload.parameters & leaving)
