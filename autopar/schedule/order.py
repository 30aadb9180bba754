"""Putting the nodes in order, with the conversions and the recomputation that the decisions call for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autopar.analysis.compression import is_compressible
from autopar.analysis.rules import is_recomputable
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.strategies import read_through
from autopar.analysis.weights import unreduced
from autopar.ir.decisions import Copy, Decisions, Strategy
from autopar.ir.graph import Graph, Node, Role, Value, When
from autopar.ir.layout import Layout
from autopar.ops.microbatches import joined, total, window
from autopar.schedule.instructions import Convert, Instruction, Local, Order, Run, Zeros, is_sink


def order(graph: Graph, decisions: Decisions) -> Order:
    """Each phase's instructions. Conversions and recomputation come just before their first reader.

    A value is converted once for each phase and layout. Backward converts it again, unless the copy is held.
    """
    orderer = _Orderer(graph, decisions)
    return [orderer.phase(index) for index in range(len(graph.phases))]


class _Orderer:
    """Goes through the phases in turn, and knows the tensor of each value so far."""

    def __init__(self, graph: Graph, decisions: Decisions) -> None:
        self._graph, self._decisions = graph, decisions
        self._strategies = _without_all_reduces(graph, decisions) if decisions.accumulates else decisions.strategies
        self._made: dict[Value, Local] = {}
        self._held: dict[Copy, Local] = {}

    def phase(self, phase: int) -> list[Instruction]:
        graph, mesh, made, held = self._graph, self._decisions.mesh, self._made, self._held
        region, is_forward = graph.region_at(phase), phase < len(graph.regions)
        again = () if is_forward else self._decisions.recompute.intersection(graph.regions[region].forward)
        due = {value: node for node in again if is_recomputable(node) for value in node.results}
        """The values that are recomputed once something reads them."""
        copies: dict[tuple[Value, Layout, When], Local] = {}
        instructions: list[Instruction] = []

        def reads(node: Node) -> list[tuple[Value, Layout]]:
            pairs = zip(node.uses, self._strategies[node].operands, strict=True)
            return [(use.value, read_through(use.views, at, mesh).root if use.views else at) for use, at in pairs]

        def converted(value: Value, layout: Layout, when: When) -> Local:
            copy = Copy(region, value, layout)
            if local := (when is When.EACH and held.get(copy)) or copies.get((value, layout, when)):
                return local
            copies[value, layout, when] = local = Local(value, layout, when)
            is_narrowed = self._decisions.compression and is_compressible(graph, value)
            instructions.append(Convert((made[value],), (local,), self._decisions.compression if is_narrowed else None))
            if is_forward and when is When.EACH and copy in self._decisions.held:
                held[copy] = local
            return local

        def run(node: Node, wanted: Sequence[tuple[Value, Layout]]) -> None:
            strategy, when = self._strategies[node], _complete(node)
            inputs = [x if (x := made[value]).layout == at else converted(value, at, node.when) for value, at in wanted]
            if node.role in (Role.OUTPUT, Role.UPDATE, Role.GRADIENT):
                outputs = [Local(Value(node.name, node.uses[0].type), strategy.operands[0], when)]
            else:
                outputs = [Local(*pair, when) for pair in zip(node.results, strategy.results, strict=True)]
            for local in outputs:
                made[local.value] = local
                due.pop(local.value, None)
            instructions.append(Run(node, strategy, tuple(inputs), tuple(outputs)))

        forward = {value: made[value] for value in due}
        for node in graph.phases[phase]:
            stack = [(node, reads(node))]
            while stack:
                missing = (due[x] for x, at in stack[-1][1] if x in due and Copy(region, x, at) not in held)
                if due and (first := next(missing, None)):
                    stack.append((first, reads(first)))
                else:
                    run(*stack.pop())
        made.update(forward)  # earlier regions read what forward made, and not its recomputation
        return instructions


def _complete(node: Node) -> When:
    return When.EACH if is_marker(node, window) else When.AFTER if is_marker(node, total, joined) else node.when


def with_zeros(phases: Order, absent: frozenset[int]) -> Order:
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
        sink = instruction.node if isinstance(instruction, Run) and is_sink(instruction) else None
        return Zeros((), instruction.outputs, sink) if carried and all(carried) else instruction

    return [[pruned(instruction) for instruction in phase] for phase in phases]


def _without_all_reduces(graph: Graph, decisions: Decisions) -> Mapping[Node, Strategy]:
    """The strategies, with parameters' gradients returned as partial sums wherever that saves an all-reduce."""
    strategies = dict(decisions.strategies)
    for node in (node for node in graph.nodes if node.role is Role.GRADIENT and graph.parameter_of(node)):
        maker = graph.producer[value := node.uses[0].value]
        made, (wanted,) = strategies[maker].results[maker.results.index(value)], strategies[node].operands
        strategies[node] = replace(strategies[node], operands=(unreduced(made, wanted),))
    return strategies
