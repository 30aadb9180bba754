"""Putting the nodes in order, with the conversions and the recomputation that the decisions call for."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from autopar.analysis.compression import is_compressible
from autopar.analysis.rules import is_recomputable
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.strategies import read_through
from autopar.analysis.weights import unreduced
from autopar.ir.decisions import Copy, Decisions, Strategy
from autopar.ir.graph import Graph, Node, Role, Value, When
from autopar.ops.microbatches import joined, total, window
from autopar.schedule.instructions import Convert, Instruction, Local, Order, Run, Zeros, is_sink


def order(graph: Graph, decisions: Decisions) -> Order:
    """Each phase's instructions. Conversions and recomputation come just before their first reader.

    A value is converted once for each phase and layout. Backward converts it again, unless the copy is held.
    """
    strategies = _without_all_reduces(graph, decisions) if decisions.accumulates else decisions.strategies
    recompute = frozenset(filter(is_recomputable, decisions.recompute))
    made: dict[Value, Local] = {}
    held: dict[Copy, Local] = {}

    def run_phase(phase: int) -> Iterator[Instruction]:
        region, backward = graph.region_at(phase), phase >= len(graph.regions)
        redo = recompute.intersection(graph.regions[region].forward) if backward else frozenset()
        redone: dict[Value, Local] = {}
        copies: dict[tuple[Copy, When], Local] = {}

        def missing(node: Node) -> list[Node]:
            wanted = (copy.value for copy in reads(node) if copy not in held)
            return [graph.producer[v] for v in wanted if graph.producer[v] in redo and v not in redone]

        @functools.cache
        def reads(node: Node) -> list[Copy]:
            pairs = zip(node.uses, strategies[node].operands, strict=True)
            return [Copy(region, use.value, read_through(use.views, at, decisions.mesh).root) for use, at in pairs]

        def run(node: Node) -> Iterator[Instruction]:
            inputs, is_each = [], node.when is When.EACH
            for copy in reads(node):
                local = held.get(copy) if is_each else None
                local = local or copies.get((copy, node.when)) or redone.get(copy.value) or made[copy.value]
                if local.layout != copy.layout:
                    copies[copy, node.when] = converted = Local(copy.value, copy.layout, node.when)
                    is_narrowed = decisions.compression and is_compressible(graph, copy.value)
                    yield Convert((local,), (converted,), decisions.compression if is_narrowed else None)
                    local = converted
                    if not backward and is_each and copy in decisions.held:
                        held[copy] = local
                inputs.append(local)
            strategy, when = strategies[node], _complete(node)
            outputs = [Local(value, layout, when) for value, layout in zip(node.results, strategy.results, strict=True)]
            (redone if node in redo else made).update(zip(node.results, outputs, strict=True))
            if node.role in (Role.OUTPUT, Role.UPDATE, Role.GRADIENT):
                outputs = [Local(Value(node.name, node.uses[0].type), strategy.operands[0], when)]
            yield Run(node, strategy, tuple(inputs), tuple(outputs))

        for node in graph.phases[phase]:
            stack = [node]
            while stack:
                if first := missing(stack[-1])[:1]:
                    stack += first
                else:
                    yield from run(stack.pop())

    return [list(run_phase(phase)) for phase in range(len(graph.phases))]


def _complete(node: Node) -> When:
    return When.EACH if is_marker(node, window) else When.AFTER if is_marker(node, total, joined) else node.when


def without_tangents(phases: Order, absent: frozenset[int]) -> Order:
    """The order for a backward pass in which the outputs at the `absent` ports get no gradient.

    Autograd skips what only those gradients would reach. Running it on zeros instead could give 0 * inf.
    """
    is_zero: dict[Local, bool] = {}

    def pruned(instruction: Instruction) -> Instruction:
        carried = [is_zero[local] for local in instruction.inputs if local in is_zero]
        if isinstance(instruction, Run) and instruction.node.role is Role.TANGENT:
            carried = [instruction.node.port in absent]
        if carried:
            is_zero.update(dict.fromkeys(instruction.outputs, all(carried)))
        return Zeros((), instruction.outputs, is_sink(instruction)) if carried and all(carried) else instruction

    return [[pruned(instruction) for instruction in phase] for phase in phases]


def _without_all_reduces(graph: Graph, decisions: Decisions) -> Mapping[Node, Strategy]:
    """The strategies, with parameters' gradients returned as partial sums wherever that saves an all-reduce."""
    strategies = dict(decisions.strategies)
    for node in (node for node in graph.nodes if node.role is Role.GRADIENT and graph.parameter_of(node)):
        maker = graph.producer[value := node.uses[0].value]
        made, (wanted,) = strategies[maker].results[maker.results.index(value)], strategies[node].operands
        strategies[node] = replace(strategies[node], operands=(unreduced(made, wanted),))
    return strategies
