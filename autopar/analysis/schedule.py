"""The order in which one device does things, given the decisions. Codegen emits it and the report sums it up."""

import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from autopar.analysis.strategies import read_through
from autopar.ir.decisions import Copy, Decisions, Strategy
from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ir.layout import Layout


@dataclass(frozen=True, eq=False, slots=True)
class Local:
    """One device's part of a value, made once."""

    value: Value
    layout: Layout


@dataclass(frozen=True, slots=True)
class Run:
    """A source's result is an input of the step. A sink's is an output."""

    node: Node
    strategy: Strategy
    inputs: tuple[Local, ...]
    outputs: tuple[Local, ...]


@dataclass(frozen=True, slots=True)
class Convert:
    inputs: tuple[Local]
    outputs: tuple[Local]


@dataclass(frozen=True, slots=True)
class Zeros:
    """Stands in for an instruction that would only pass on gradients which never came."""

    inputs: tuple[()]
    outputs: tuple[Local, ...]
    is_sink: bool


Instruction = Run | Convert | Zeros
Schedule = list[list[Instruction]]
"""The instructions of each of the graph's stages."""

_LATEST: WeakKeyDictionary[Graph, tuple[tuple[object, ...], Schedule]] = WeakKeyDictionary()
"""The search tries many sets of loops on one schedule."""


def schedule(graph: Graph, decisions: Decisions) -> Schedule:
    """A value is converted once per stage and layout. Conversions and recomputation come as late as they can."""
    given = decisions.mesh, decisions.strategies, decisions.recompute, decisions.held
    if graph not in _LATEST or not all(map(operator.is_, _LATEST[graph][0], given)):
        _LATEST[graph] = given, _schedule(graph, decisions)
    return _LATEST[graph][1]


def _schedule(graph: Graph, decisions: Decisions) -> Schedule:
    made: dict[Value, Local] = {}
    held: dict[Copy, Local] = {}

    def run_stage(stage: int) -> Iterator[Instruction]:
        region, backward = graph.region_at(stage), stage >= len(graph.regions)
        redo = decisions.recompute.intersection(graph.regions[region].forward) if backward else frozenset()
        redone: dict[Value, Local] = {}
        copies: dict[Copy, Local] = {}

        def missing(node: Node) -> list[Node]:
            wanted = (copy.value for copy in reads(node) if copy not in held)
            return [graph.producer[v] for v in wanted if graph.producer[v] in redo and v not in redone]

        @functools.cache
        def reads(node: Node) -> list[Copy]:
            pairs = zip(node.uses, decisions.strategies[node].operands, strict=True)
            return [Copy(region, use.value, read_through(use.views, at, decisions.mesh).root) for use, at in pairs]

        def run(node: Node) -> Iterator[Instruction]:
            inputs = []
            for copy in reads(node):
                local = held.get(copy) or copies.get(copy) or redone.get(copy.value) or made[copy.value]
                if local.layout != copy.layout:
                    copies[copy] = Local(copy.value, copy.layout)
                    yield Convert((local,), (copies[copy],))
                    local = copies[copy]
                    if not backward and copy in decisions.held:
                        held[copy] = local
                inputs.append(local)
            strategy = decisions.strategies[node]
            outputs = [Local(value, layout) for value, layout in zip(node.results, strategy.results, strict=True)]
            (redone if node in redo else made).update(zip(node.results, outputs, strict=True))
            if node.role in (Role.OUTPUT, Role.UPDATE, Role.GRADIENT):
                outputs = [Local(Value(node.name, node.uses[0].type), strategy.operands[0])]
            yield Run(node, strategy, tuple(inputs), tuple(outputs))

        for node in graph.stages[stage]:
            stack = [node]
            while stack:
                if first := missing(stack[-1])[:1]:
                    stack += first
                else:
                    yield from run(stack.pop())

    return [list(run_stage(stage)) for stage in range(len(graph.stages))]


def without_tangents(steps: Schedule, absent: frozenset[int]) -> Schedule:
    """Autograd skips what an unused output's gradient alone would reach. Running it on zeros could give 0 * inf."""
    is_zero: dict[Local, bool] = {}

    def pruned(instruction: Instruction) -> Instruction:
        carried = [is_zero[local] for local in instruction.inputs if local in is_zero]
        if isinstance(instruction, Run) and instruction.node.role is Role.TANGENT:
            carried = [instruction.node.port in absent]
        if carried:
            is_zero.update(dict.fromkeys(instruction.outputs, all(carried)))
        return Zeros((), instruction.outputs, is_sink(instruction)) if carried and all(carried) else instruction

    return [[pruned(instruction) for instruction in stage] for stage in steps]


def kept(steps: Schedule) -> list[Local]:
    """What forward computes and backward reads."""
    forward, backward = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    read = {local for stage in backward for instruction in stage for local in instruction.inputs}
    computed = (instruction for stage in forward for instruction in stage if not is_source(instruction))
    return [local for instruction in computed for local in instruction.outputs if local in read]


def structure(steps: Sequence[Instruction]) -> Hashable:
    """Equal for runs of instructions that do the same to tensors of the same types."""
    number: dict[Local, int] = {}
    described: list[Any] = []
    for step in steps:
        wires = tuple(number.setdefault(local, len(number)) for local in (*step.inputs, *step.outputs))
        views = tuple(use.views for use in step.node.uses) if isinstance(step, Run) else ()
        described.append((wires, views, (step.node.call, step.strategy) if isinstance(step, Run) else type(step)))
    return *described, *((local.value.type, local.layout) for local in number)


def is_source(instruction: object) -> bool:
    return isinstance(instruction, Run) and instruction.node.call is None and not instruction.inputs


def is_sink(instruction: object) -> bool:
    if isinstance(instruction, Zeros):
        return instruction.is_sink
    return isinstance(instruction, Run) and instruction.node.call is None and bool(instruction.inputs)
