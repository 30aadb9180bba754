"""Between a graph with symbolic sizes and the same graph at given lengths, which is all that the solver sees."""

import functools
from dataclasses import replace

from autopar.analysis.rules import rule_of
from autopar.analysis.strategies import split_call
from autopar.errors import PlanError
from autopar.ir.decisions import Chunking, Copy, Decisions, Split, Strategy
from autopar.ir.graph import Call, Graph, Node, Use, Value
from autopar.ir.layout import Shard
from autopar.ir.sizes import Lengths, divides, factors, settled


def graph_at(graph: Graph, lengths: Lengths) -> Graph:
    call_at, values = functools.cache(lambda call: call.at(lengths)), {}
    for value in graph.producer:
        values[value] = Value(value.name, value.type.at(lengths))

    def node_at(node: Node) -> Node:
        uses = tuple(Use(values[use.value], tuple(map(call_at, use.views))) for use in node.uses)
        results = tuple(values[value] for value in node.results)
        return replace(node, uses=uses, results=results, call=node.call and call_at(node.call))

    return Graph(
        tuple(
            replace(region, forward=tuple(map(node_at, region.forward)), backward=tuple(map(node_at, region.backward)))
            for region in graph.regions
        )
    )


def generalized(decisions: Decisions, concrete: Graph, graph: Graph, lengths: Lengths) -> Decisions:
    """Decisions for `graph`, given those for it at `lengths`. Strategies are derived anew, or PlanError is raised."""
    twin = dict(zip(concrete.nodes, graph.nodes, strict=True))
    values = dict(zip(concrete.producer, graph.producer, strict=True))

    @functools.cache
    def part_of(whole: int, number: int) -> int:
        """A divisor of `whole` that is `number` at these lengths, if there is one."""
        result = 1
        for factor in () if divides(number, whole) else factors(whole):
            if number % lengths(factor) == 0:
                number, result = number // lengths(factor), result * factor
        return settled(number * result)  # type: ignore[no-any-return]

    def size_of(call: Call | None, split: Split) -> int:
        if call is None or (factor := rule_of(call).by_name.get(split.factor)) is None:
            raise PlanError(f"the factor {split.factor} exists only at some lengths")
        return settled(factor.size)  # type: ignore[no-any-return]

    def general(call: Call | None, split: Split) -> Split:
        return Split(split.factor, part_of(size_of(call, split), split.outer))

    def strategy(node: Node, own: Strategy) -> Strategy:
        splits = tuple(split and general(node.call, split) for split in own.splits)
        if (found := split_call(node.call, splits, decisions.mesh) if node.call else own) is None:
            raise PlanError(f"{node.name} can be split so only at some lengths")
        return found

    def held(copy: Copy) -> Copy:
        shape = values[copy.value].type.shape
        layout = (Shard(p.dim, part_of(shape[p.dim], p.outer)) if isinstance(p, Shard) else p for p in copy.layout)
        return Copy(copy.region, values[copy.value], tuple(layout))

    def chunking(own: Chunking) -> Chunking:
        first, split = next(iter(own.splits.items()))
        size = part_of(size_of(twin[first].call, split), own.size)
        splits = {twin[node]: general(twin[node].call, split) for node, split in own.splits.items()}
        return Chunking(own.stage, size, own.width, splits, -(-own.size // own.width))

    return replace(
        decisions,
        strategies={twin[node]: strategy(twin[node], own) for node, own in decisions.strategies.items()},
        recompute=frozenset(map(twin.__getitem__, decisions.recompute)),
        held=frozenset(map(held, decisions.held)),
        chunkings=tuple(map(chunking, decisions.chunkings)),
    )


def growth(graph: Graph, before: Lengths, after: Lengths) -> float:
    """The most that any tensor grows by."""
    types = {use.type for node in graph.nodes for use in node.uses} | {value.type for value in graph.producer}
    return max(type.at(after).nbytes / max(1, type.at(before).nbytes) for type in types)
