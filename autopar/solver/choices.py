"""The strategies that each node may choose from."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from autopar.analysis.rules import Rule, rule_of
from autopar.analysis.strategies import boundary, read_through, split_alike, split_call, store, tied_to
from autopar.errors import PlanError
from autopar.ir.decisions import Split, Strategy
from autopar.ir.graph import Node, Role
from autopar.ir.layout import Cut, Shard, stored_dims
from autopar.solver.digits import find_splits
from autopar.solver.problem import Problem
from autopar.solver.restrictions import Restrictions

Choices = dict[Node, list[Strategy]]
"""The simplest strategy comes first. A gradient's or an update's line up with its parameter's, and a tied
node's with the other's."""

MAX_RUNS = 8
"""Of a dim, that a device may store. Each is a piece of its own in a checkpoint."""


class Chooser:
    def __init__(self, problem: Problem, restrictions: Restrictions) -> None:
        self._problem = problem
        self._restrictions = restrictions
        self._splits = functools.cache(lambda size: find_splits(problem.blocks, size))

    def along(self, axes: Sequence[int], current: Mapping[Node, Strategy]) -> Choices:
        """Every way to use `axes`, with the other axes as in `current`, or else unused."""
        graph, mesh, twins = self._problem.graph, self._problem.mesh, self._problem.blocks
        leaders: Choices = {}
        for node in sorted(twins.count, key=lambda node: node.role is Role.PARAMETER):
            if node.role is Role.PARAMETER:
                found = list(self._storages(node, axes, current.get(node), leaders))
            elif node.call:
                found = list(self._strategies(node, axes, current.get(node)))
            else:
                found = [boundary(node, mesh, self._problem.given_layout(node))]
            broken = [self._restrictions.broken_by(node, strategy) for strategy in found]
            leaders[node] = [strategy for strategy, count in zip(found, broken, strict=True) if count == min(broken)]
        for node in twins.count:
            if parameter := graph.parameter_of(node):
                leaders[node] = [boundary(node, mesh, stored.results[0]) for stored in leaders[twins.node[parameter]]]
            elif other := tied_to(graph, node):
                leaders[node] = [split_alike(node, strategy, mesh) for strategy in leaders[twins.node[other]]]
        return {node: leaders[twin] for node, twin in twins.node.items()}

    def _storages(
        self, node: Node, axes: Sequence[int], current: Strategy | None, known: Choices
    ) -> Iterator[Strategy]:
        mesh, shape = self._problem.mesh, node.results[0].type.shape
        if (given := self._problem.storage.get(node.name)) is not None:
            if (layout := store(shape, given, mesh)) is None:
                raise PlanError(f"{node.name}, of shape {list(shape)}, cannot be sharded on dims {list(given)}")
            yield boundary(node, mesh, layout)
            return
        fixed = stored_dims(current.results[0]) if current else (None,) * len(mesh)
        options: list[list[Cut]] = [
            [None, *range(len(shape)), *self._inner_digits(node, axis, known)] if axis in axes else [cut]
            for axis, cut in enumerate(fixed)
        ]
        for dims in product(*options):
            if layout := store(shape, dims, mesh):
                yield boundary(node, mesh, layout)

    def _inner_digits(self, parameter: Node, axis: int, known: Choices) -> list[Shard]:
        """Those by which a node may read a parameter, as it reads a fused QKV by head."""
        problem, (value,) = self._problem, parameter.results
        if problem.options.strategy not in ("auto", "tp"):  # the others read whole weights
            return []
        cuts = (
            stored_dims(read_through(use.views, strategy.operands[position], problem.mesh).root)[axis]
            for reader in problem.graph.consumers[value]
            for position, use in enumerate(reader.uses)
            if reader.call and use.value is value
            for strategy in known[problem.blocks.node[reader]]
        )
        return list(dict.fromkeys(x for x in cuts if isinstance(x, Shard) and x.outer <= MAX_RUNS))

    def _strategies(self, node: Node, axes: Sequence[int], current: Strategy | None) -> Iterator[Strategy]:
        assert node.call is not None
        mesh = self._problem.mesh
        fixed = current.splits if current else (None,) * len(mesh)
        candidates = [tuple(None if axis in axes else split for axis, split in enumerate(fixed))]
        for axis in axes:
            extended = []
            for splits in candidates:
                # Below a digit that another axis has taken lies another digit of the same factor.
                nested = [s and Split(s.factor, s.outer * size) for s, size in zip(splits, mesh, strict=True)]
                options = dict.fromkeys([None, *nested[:axis], *self._splits(mesh[axis])[node], fixed[axis], *nested])
                options |= dict.fromkeys(_variants(rule_of(node.call), list(filter(None, options))))
                extended += [(*splits[:axis], option, *splits[axis + 1 :]) for option in options]
            candidates = [splits for splits in extended if split_call(node.call, splits, mesh)]
        return filter(None, (split_call(node.call, splits, mesh) for splits in candidates))


def _variants(rule: Rule, splits: Sequence[Split]) -> Iterator[Split]:
    """The same digits, shared out in the loop's other ways."""
    for factor in (factor for factor in rule.factors if factor.variant_of):
        names = (factor.name, factor.variant_of)
        yield from (Split(name, split.outer) for split in splits if split.factor in names for name in names)
