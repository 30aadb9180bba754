"""Following one dim through a graph, by the operators' rules.

To learn where a dim goes, shard it over `size` devices and ask which layouts then need no communication. With the rows
of `x[batch, seq, d]` as `S0`:

    y = mm(x.view(batch * seq, d), w)    the view passes S0 on; the rule `m k, k n -> m n` splits m; y is S0
    z = sum(y, 0)                        z is P: each device holds a term of it
    p = softmax(y, 0)                    no split keeps S0, so the node mixes the rows

There are two kinds of step, and each goes both ways: along an edge, through its views, and across a node, by its rule.
A call's tensors go by *position*: its operands, and then its results. The steps are cached by call, so the repeats of a
block cost only look-ups. `Propagation` holds the state of a sweep over a graph.
"""

import functools
from collections.abc import Iterator

from autopar.analysis.rules import Rule, rule_of
from autopar.analysis.strategies import across, read_through, split_call
from autopar.ir.decisions import Split, Strategy
from autopar.ir.graph import Call, Node, Value
from autopar.ir.layout import Layout, Placement, R, Shard
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import divides, settled

Views = tuple[Call, ...]


# Along an edge


@functools.lru_cache(maxsize=2**16)
def after_views(views: Views, placement: Placement, size: int) -> Placement | None:
    """A value's placement as its reader sees it. None if the views cut across the shards."""
    for view in views:
        if (moved := across(view, placement, size, backwards=False)) is None:
            return None
        placement = moved
    return placement


def layout_after_views(views: Views, layout: Layout, mesh: Mesh) -> Layout | None:
    """`after_views`, on each axis."""
    found = tuple(filter(None, (after_views(views, *axis) for axis in zip(layout, mesh, strict=True))))
    return found if len(found) == len(mesh) else None


def before_views(views: Views, placement: Placement, size: int) -> Placement:
    """How a value must lie for its reader to see this placement. It must be whole if the views cannot pass that on."""
    return read_through(views, (placement,), (size,)).root[0] if views else placement


# Across a node


def splits_keeping(call: Call, position: int, placement: Placement | None, size: int) -> tuple[Split, ...]:
    """The splits under which one of a call's tensors has this placement, if that is a shard."""
    return _splits_keeping(rule_of(call), position, placement, size) if isinstance(placement, Shard) else ()


@functools.lru_cache(maxsize=2**16)
def _splits_keeping(rule: Rule, position: int, shard: Shard, size: int) -> tuple[Split, ...]:
    found = []
    for factor in (factor for factor in rule.factors if not factor.communicates):
        own = (*factor.operands, *factor.results)[position]
        if isinstance(own, Shard) and own.dim == shard.dim and divides(own.outer, shard.outer):
            outer = settled(shard.outer // own.outer)
            if divides(outer * size, factor.size):
                found.append(Split(factor.name, outer))
    return tuple(found)


def strategies_keeping(call: Call, position: int, placement: Placement | None, size: int) -> Iterator[Strategy]:
    """The strategies of `splits_keeping`, on a mesh of one axis."""
    splits = splits_keeping(call, position, placement, size)
    return filter(None, (split_call(call, (split,), (size,)) for split in splits))


def strategy_keeping(call: Call, position: int, layout: Layout, mesh: Mesh) -> Strategy | None:
    """The strategy in which each axis takes its first split that keeps a tensor's shard, or else none."""
    choices = (splits_keeping(call, position, *axis) for axis in zip(layout, mesh, strict=True))
    return split_call(call, tuple(splits[0] if splits else None for splits in choices), mesh)


# From a node to its neighbours


def value_placements(node: Node, strategy: Strategy, size: int) -> list[Placement]:
    """By position: how the values that a node reads and makes lie along the last axis of its strategy."""
    reads = zip(node.uses, strategy.operands, strict=True)
    return [*(before_views(use.views, layout[-1], size) for use, layout in reads), *(x[-1] for x in strategy.results)]


def splits_following(node: Node, position: int, placement: Placement, size: int) -> tuple[Split, ...]:
    """The splits under which a node reads or makes a value that has this placement, with no conversion."""
    views = node.uses[position].views if position < len(node.uses) else ()
    return splits_keeping(node.call, position, after_views(views, placement, size), size) if node.call else ()


class Propagation:
    """The state of a sweep along one axis of `size` devices. The caller visits the nodes and picks strategies."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.placements: dict[Value, Placement] = {}
        self.strategies: dict[Node, Strategy] = {}
        """Of the nodes that keep the dim's indices apart. The others read their operands whole."""

    def split(self, node: Node, strategy: Strategy) -> None:
        self.strategies[node] = strategy
        for value, (placement,) in zip(node.results, strategy.results, strict=True):
            self.placements[value] = placement

    def place(self, node: Node, placement: Placement = R) -> None:
        """For a source, or a node that is not split."""
        for value in node.results:
            self.placements[value] = placement

    def given(self, node: Node) -> list[Placement | None]:
        """How each operand of a node arrives, after its views."""
        return [
            after_views(use.views, self.placements[use.value], self.size) if use.views else self.placements[use.value]
            for use in node.uses
        ]

    def wanted(self, node: Node) -> list[Placement]:
        """How a node needs the value of each operand to lie, before its views."""
        if (strategy := self.strategies.get(node)) is None:
            return [R] * len(node.uses)
        return value_placements(node, strategy, self.size)[: len(node.uses)]
