"""Proving that a step's results do not depend on the order of the batch's rows, but for the rounding of sums.

The rows are propagated as if each had a device of its own. Every node that reads them must treat each alike, wherever
it lies, and read nothing else that differs from row to row. They may end only in sums and maxima:

    mm(x, w)  ->  sum(losses)         any order gives the same loss
    x + arange(rows)[:, None]         a row's place matters, as it does if rows are returned

Random samples count as one more input with rows. In any order they have the same distribution, and so have the results.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from autopar import ops
from autopar.analysis.propagation import Propagation, strategies_keeping
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.strategies import across
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Graph, Node, Role, Use, Value
from autopar.ir.layout import Partial, Placement, R, Shard
from autopar.passes.narrowing import narrowed

aten = torch.ops.aten


def ignores_row_order(graph: Graph, batched: Collection[int], rows: int) -> bool:
    """Whether the inputs at the `batched` ports, which have so many `rows`, may all be permuted alike."""
    return all(map(_Proof(graph, batched, rows).holds, graph.nodes))


def rows_kept_apart(
    graph: Graph, nodes: Iterable[Node], batched: Collection[int], rows: int
) -> Mapping[Value, Placement] | None:
    """Where the rows lie in some nodes' results, if each row's depend on no other row, nor on its place."""
    proof = _Proof(graph, batched, rows)
    is_apart = all(map(proof.holds, nodes)) and not any(isinstance(at, Partial) for at in proof.placements.values())
    return proof.placements if is_apart else None


class _Proof:
    def __init__(self, graph: Graph, batched: Collection[int], rows: int) -> None:
        self._graph, self._batched, self._rows = graph, batched, Propagation(rows)
        self.placements = self._rows.placements
        self._uniform: dict[tuple[Use, Placement], bool] = {}

    def holds(self, node: Node) -> bool:
        """Whether a node commutes with any permutation of the rows. Its operands have been seen."""
        rows = self._rows
        with_rows = [i for i, use in enumerate(node.uses) if isinstance(rows.placements[use.value], Shard)]
        if not with_rows:
            is_drawn = is_marker(node, ops.uniform) and any(n % rows.size == 0 for n in node.results[0].type.shape[:1])
            rows.place(node, Shard(0) if is_drawn or (node.role is Role.INPUT and node.port in self._batched) else R)
            return True
        given = rows.given(node)
        for strategy in self._alike_for_all(node, with_rows[0], given[with_rows[0]]):
            operands = enumerate(zip(node.uses, strategy.operands, strict=True))
            if all(given[i] == at if i in with_rows else self._is_uniform(use, at) for i, (use, (at,)) in operands):
                rows.split(node, strategy)
                return True
        return False

    def _alike_for_all(self, node: Node, position: int, placement: Placement | None) -> Iterator[Strategy]:
        """The strategies that keep a tensor's rows apart, and make the same call for each."""
        size = self._rows.size
        for strategy in strategies_keeping(node.call, position, placement, size) if node.call else ():
            if narrowed(node.call, tuple(at for (at,) in (*strategy.operands, *strategy.results)), size, 1):
                yield strategy

    def _is_uniform(self, use: Use, placement: Placement) -> bool:
        """Whether all rows read the same from an operand that does not come from the batch."""
        if not isinstance(placement, Shard):
            return True
        if (use, placement) not in self._uniform:
            self._uniform[use, placement] = self._is_broadcast(use, placement)
        return self._uniform[use, placement]

    def _is_broadcast(self, use: Use, shard: Shard) -> bool:
        if use.views:
            view = use.views[-1]
            shape, dim = view.operands[0].shape, shard.dim - view.results[0].ndim
            if view.op is aten.expand.default and (-dim > len(shape) or shape[dim] == 1):
                return True
            before = across(view, shard, self._rows.size, backwards=True)
            return isinstance(before, Shard) and self._is_uniform(Use(use.value, use.views[:-1]), before)
        maker = self._graph.producer[use.value]
        return not is_marker(maker, ops.uniform) and any(
            all(self._is_uniform(other, at) for other, (at,) in zip(maker.uses, strategy.operands, strict=True))
            for strategy in self._alike_for_all(maker, len(maker.uses) + maker.results.index(use.value), shard)
        )
