"""How far a plan is data-parallel, which decides how a batch with another number of rows is split."""

from collections.abc import Iterator

from autopar.analysis.cost import flops
from autopar.ir.decisions import Decisions
from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ir.layout import R, Shard

MOST = 0.8
"""The share of the forward pass's FLOPs that an axis must split by rows to count as data-parallel."""


def ranks_sharing_rows(graph: Graph, decisions: Decisions, rows: int) -> int:
    """Among how many ranks these decisions share out the batch's `rows`, or would if their number allowed it."""
    work = [(flops(node.call), decisions.strategies[node].results[0]) for node in _forward_pass(graph) if node.call]
    total, ranks = sum(count for count, _ in work), 1
    for axis, size in enumerate(decisions.mesh):
        placements = [(count, layout[axis]) for count, layout in work]
        if rows % (ranks * size) == 0:
            shared = sum(count for count, p in placements if p == Shard(0, ranks))
        else:  # the next best is a split by tokens, or none
            shared = sum(count for count, p in placements if p == R or (isinstance(p, Shard) and p.dim == 0))
        if shared > MOST * total:
            ranks *= size
    return ranks


def _forward_pass(graph: Graph) -> Iterator[Node]:
    """The nodes that the outputs are computed from. A fused loss has some gradients in a forward phase too."""
    needed: set[Value] = set()
    for node in reversed(list(graph.nodes)):
        if node.role is Role.OUTPUT or not needed.isdisjoint(node.results):
            needed.update(use.value for use in node.uses)
            yield node
