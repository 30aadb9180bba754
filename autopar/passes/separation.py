"""Which nodes of a step can run on a few rows at a time, with the whole batch's results.

The rows are propagated as if each had a device of its own. A node *mixes* rows if it needs a sum over them finished, or
reads another row's elements. The *body* is the largest part of each pass that no path leaves through such a node and
comes back to. It runs for each microbatch. All else runs once, on the whole batch:

    count the labels  ->  for each microbatch: layers, head, sum of losses  ->  divide the total by the count

So a balance or contrastive loss stays exact, behind the body. Batch norm mixes rows in every layer, and leaves no body
worth having.
"""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from autopar.analysis.cost import flops, is_heavy
from autopar.analysis.linearity import is_linear_in_tangents, is_zeros
from autopar.analysis.propagation import Propagation, strategies_keeping
from autopar.analysis.rules import is_barrier
from autopar.analysis.weights import is_cast
from autopar.errors import CannotSplit
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Call, Graph, Node, Role, When
from autopar.ir.layout import P, Partial, Placement, R, Shard
from autopar.ir.sizes import hint, is_same
from autopar.ops import host
from autopar.passes.narrowing import narrowed

LEAST_BODY = 1 / 3
"""The smallest share of the step's FLOPs that is worth running in microbatches."""
SMALL = 8
"""Masks and labels up to this many times the largest input are made once, on every stage, and need no sending."""


@dataclass(frozen=True)
class Separation:
    """When each node of a step runs, if its `rows` are split into microbatches."""

    rows: int
    when: dict[Node, When]
    strategies: dict[Node, Strategy]
    """Of the body's nodes, on one axis with a device for each row."""
    is_linear: bool
    """Whether the gradients are linear in the tangents."""


def separate(graph: Graph, batched: Collection[int], rows: int) -> Separation:
    """Find a step's body, or raise CannotSplit. `batched` has the ports of the inputs with `rows` rows.

    With one row, the body is nearly all of the graph.
    """
    return _Separator(graph, batched, rows).separation()


def batch_of(graph: Graph, arguments: Collection[int]) -> tuple[frozenset[int], int]:
    """Among the ports of a call's `arguments`, those with rows, and how many: the number that most of them have."""
    inputs = [node for node in graph.nodes if node.role is Role.INPUT and node.port in arguments and node.type.ndim]
    if not inputs:
        return frozenset(), 1

    def alike(node: Node) -> list[Node]:
        return [other for other in inputs if is_same(other.type.shape[:1], node.type.shape[:1])]

    most = max(inputs, key=lambda node: (hint(node.type.shape[0]) > 1 and node.type.ndim > 1, len(alike(node))))
    return frozenset(node.port for node in alike(most)), most.type.shape[0]


class _Separator:
    def __init__(self, graph: Graph, batched: Collection[int], rows: int) -> None:
        self._graph, self._batched, self._rows = graph, batched, Propagation(rows)
        self._split = self._rows.strategies
        self._forward = {node for region in graph.regions for node in region.forward}
        self._candidates = functools.cache(self._narrowable)
        self._shared: set[Node] = set()
        """Inputs, seeds, and the forward nodes without FLOPs that depend on those alone. Any stage can compute them."""
        self._weights: set[Node] = set()
        """Parameters, and what depends on those alone."""
        self._makers: dict[Node, list[Node]] = {}
        """Of each node's operands, within its pass."""
        self._mixed: dict[Node, list[Node]] = {}
        """Those of its makers whose rows a node mixes."""
        self._depth: dict[Node, int] = {}
        """The most times that rows are mixed on a way to each node within its pass, not counting shared nodes."""
        for node in graph.nodes:
            self._visit(node)

    def separation(self) -> Separation:
        graph = self._graph
        self._check_barriers()
        computed = [node for node in graph.nodes if node.call]
        forward_body, after_forward = self._body([node for node in computed if node in self._forward])
        backward_body, _ = self._body([node for node in computed if node not in self._forward])
        body = forward_body | backward_body
        self._extend(body, reversed(computed), after_forward)
        self._check_worth(computed, body)
        before_backward = self._ancestors(body - self._forward)

        def when(node: Node) -> When:
            if node in body:
                return When.EACH
            if node in self._shared or node.role is Role.TANGENT:
                return When.SHARED
            if node.call is None:
                return When.BEFORE if node.results else When.AFTER
            if node in self._forward:
                return When.AFTER if node in after_forward else When.BEFORE
            return When.BEFORE if node in before_backward else When.AFTER

        times, strategies = {node: when(node) for node in graph.nodes}, {node: self._split[node] for node in body}
        return Separation(self._rows.size, times, strategies, is_linear_in_tangents(graph))

    # Following the rows

    def _visit(self, node: Node) -> None:
        rows, is_forward = self._rows, node in self._forward
        makers = [self._graph.producer[use.value] for use in node.uses]
        is_light = node.call and is_forward and self._shared.issuperset(makers) and not is_heavy(node)
        if is_light or node.role in (Role.INPUT, Role.SEED):
            self._shared.add(node)
        if node.role is Role.PARAMETER or (makers and self._weights.issuperset(makers)):
            self._weights.add(node)

        strategy = self._strategy(node, makers) if node.call else None
        if strategy and not (is_light and any(isinstance(at, Partial) for (at,) in strategy.results)):
            rows.split(node, strategy)
        else:
            rows.place(node, self._in_source(node))

        own, mixed, depth = self._makers.setdefault(node, []), self._mixed.setdefault(node, []), 0
        for use, maker, wanted in zip(node.uses, makers, rows.wanted(node), strict=True):
            if (maker in self._forward) == is_forward:
                own.append(maker)
                if is_mixed := rows.placements[use.value] not in (wanted, R):
                    mixed.append(maker)
                depth = max(depth, self._depth[maker] + (1 if is_mixed and maker not in self._shared else 0))
        self._depth[node] = depth

    def _in_source(self, node: Node) -> Placement:
        """Where the rows lie in a source. A tangent has them where its output does."""
        if node.role is Role.TANGENT:
            (found,) = self._rows.given(self._graph.leader_of(node))
            return found if isinstance(found, Shard) else R
        return Shard(0) if node.role is Role.INPUT and node.port in self._batched and self._rows.size > 1 else R

    def _strategy(self, node: Node, makers: Sequence[Node]) -> Strategy | None:
        """One that keeps the rows of an operand apart; an activation's before a mask's."""
        if self._rows.size == 1:
            return None if is_barrier(node) else _unsplit(node)
        given = self._rows.given(node)
        if given == [P] and is_cast(node) and _is_exact(node.uses[0].type.dtype, node.type.dtype):
            return Strategy((None,), ((P,),), ((P,),))
        for position in sorted(range(len(given)), key=lambda i: makers[i] in self._shared):
            if isinstance(shard := given[position], Shard) and (found := self._keeping(node, position, shard)):
                return found
        return None

    def _keeping(self, node: Node, position: int, shard: Shard) -> Strategy | None:
        """An operand that the rule wants as a partial sum, such as the target of a scatter, must be zeros."""
        for strategy, summed in self._candidates(node.call, position, shard):
            if all(is_zeros(self._graph.producer[node.uses[i].value]) for i in summed):
                return strategy
        return None

    def _narrowable(self, call: Call, position: int, shard: Shard) -> list[tuple[Strategy, list[int]]]:
        """The strategies whose piece is the same call for every microbatch, each with its partial operands."""
        return [
            (strategy, [i for i, (at,) in enumerate(strategy.operands) if isinstance(at, Partial)])
            for strategy in strategies_keeping(call, position, shard, self._rows.size)
            if narrowed(call, tuple(at for (at,) in (*strategy.operands, *strategy.results)), self._rows.size, 1)
        ]

    # Choosing the body

    def _body(self, nodes: Sequence[Node]) -> tuple[set[Node], set[Node]]:
        """Of one pass: the body, and the other nodes that depend on it. It lies at the depth with the most work."""
        work: Counter[int] = Counter()
        for node in nodes:
            if node.call and node in self._split and node not in self._shared:
                work[self._depth[node]] += 1 + flops(node.call)
        depth = max(work, key=work.__getitem__, default=0)
        needed = self._ancestors(x for x in nodes if x in self._split and self._depth[x] == depth) | self._shared

        before = self._small(nodes)
        for node in filter(needed.__contains__, reversed(nodes)):
            if node not in self._split:
                before.add(node)
            before.update(self._makers[node] if node in before else self._mixed[node])

        body, after = set[Node](), set[Node]()
        for node in (node for node in nodes if node not in before):
            follows_after = not after.isdisjoint(self._makers[node])
            if node in self._split and not follows_after and body.isdisjoint(self._mixed[node]):
                body.add(node)
            elif follows_after or not body.isdisjoint(self._makers[node]):
                after.add(node)
        return body, after

    def _small(self, nodes: Sequence[Node]) -> set[Node]:
        """The shared nodes that make only small tensors of integers, and only from such."""
        inputs = (node for node in self._shared if node.role is Role.INPUT and node.port in self._batched)
        limit, found = SMALL * max((hint(math.prod(node.type.shape)) for node in inputs), default=0), set[Node]()
        for node in filter(self._shared.__contains__, nodes):
            types = [value.type for value in node.results]
            is_small = all(not x.dtype.is_floating_point and hint(math.prod(x.shape)) <= limit for x in types)
            if is_small and all(maker in found or maker.call is None for maker in self._makers[node]):
                found.add(node)
        return found

    def _extend(self, body: set[Node], nodes: Iterable[Node], after: set[Node]) -> None:
        """Add to the body what only it reads: rows made from nothing, as dropout's are, and work on weights."""
        graph, rows = self._graph, self._rows
        for node in nodes:
            if node in self._split or node in after or len(node.results) != 1:
                continue
            readers = graph.consumers[value := node.results[0]]
            if not readers or not body.issuperset(readers) or any(rows.placements[x.value] != R for x in node.uses):
                continue
            reads = (pair for reader in readers for pair in zip(reader.uses, rows.wanted(reader), strict=True))
            wanted, *others = {placement for use, placement in reads if use.value is value}
            strategy = None
            if isinstance(wanted, Shard):
                strategy = self._keeping(node, len(node.uses), wanted)
            elif wanted == R and node in self._weights and {*map(graph.region_of, readers)} == {graph.region_of(node)}:
                strategy = _unsplit(node)
            if strategy and not others:
                rows.split(node, strategy)
                body.add(node)

    def _ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """Within their pass, and with themselves."""
        found, stack = set[Node](), list(nodes)
        while stack:
            if (node := stack.pop()) not in found:
                found.add(node)
                stack += self._makers[node]
        return found

    # Refusing

    def _check_barriers(self) -> None:
        for node in filter(is_barrier, self._graph.nodes):
            if node.call and node.call.op is host.plain:
                raise CannotSplit(f"{_where(node)} runs in plain PyTorch")
            if node not in self._shared:
                raise CannotSplit(f"{_where(node)} branches on an activation")

    def _check_worth(self, nodes: Sequence[Node], body: set[Node]) -> None:
        inside, total = (sum(flops(node.call) for node in each if node.call) for each in (body, nodes))
        if body and inside >= LEAST_BODY * total:
            return
        if first := next((node for node in nodes if not self._shared.issuperset(self._mixed[node])), None):
            raise CannotSplit(f"{_where(first)} needs all rows at once, as batch norm does in training")
        raise CannotSplit("the model's work does not go by the first dim of its inputs")


def _is_exact(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast widens without truncating, so that the terms of a sum may each be cast."""
    return target.itemsize > source.itemsize and torch.can_cast(source, target)


def _unsplit(node: Node) -> Strategy:
    return Strategy((None,), ((R,),) * len(node.uses), ((R,),) * len(node.results))


def _where(node: Node) -> str:
    return f"{node.name} ({node.line})" if node.line else node.name
