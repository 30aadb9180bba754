"""Checking that each rank can run a schedule at sizes of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy

from autopar.analysis.rules import is_barrier
from autopar.errors import UsageError
from autopar.ir.graph import Node, Role, TensorType
from autopar.ir.layout import Layout, P, Partial, R, Shard
from autopar.ir.sizes import is_symbolic, surely
from autopar.schedule.instructions import Convert, Local, Run, Schedule, is_sink
from autopar.schedule.overlap import rounds_of

_ONE_LENGTH = "takes all rows of the batch to have one length"
_SUMS = ("sum", "prod", "mm", "bmm", "addmm", "linalg_vector_norm")


def check_ragged(schedule: Schedule, batch: sympy.Symbol, sizes: frozenset[sympy.Symbol]) -> None:
    """Raises UsageError if anything that depends on `sizes`, which are one rank's own, would reach another rank.

    A number that has the whole `batch` in it counts over all ranks.
    """
    graph, mesh = schedule.graph, schedule.decisions.mesh
    with_rows = (x for x in schedule.ports(Role.INPUT).values() if not _is_replicated(x.layout))
    rows = sizes & _symbols([x.value.type.shape[0] for x in with_rows])

    def is_ones_own(item: Any) -> bool:
        return is_symbolic(item) and batch not in (used := item.node.expr.free_symbols) and not sizes.isdisjoint(used)

    def varies(type: TensorType) -> bool:
        return any(map(is_ones_own, type.shape))

    own: set[Local] = set()
    """Laid out as replicated, but made for this rank's length, as `arange(length)` is."""
    pooled: set[Local] = set()
    """Made from all ranks' rows."""
    for instruction in (instruction for phase in schedule.order for instruction in phase):
        is_own, is_pooled = (not each.isdisjoint(instruction.inputs) for each in (own, pooled))
        if isinstance(instruction, Convert):
            (source,), (target,), maker = (
                instruction.inputs,
                instruction.outputs,
                graph.producer[instruction.inputs[0].value],
            )
            if rounds_of(instruction, mesh) and maker.role is not Role.PARAMETER:
                if varies(source.value.type):
                    raise _refusal(maker, "is needed by the other ranks too")
                is_pooled = True
            if is_own and P in target.layout and not _is_zero(maker):
                raise _refusal(maker, _ONE_LENGTH)
            if is_own and not varies(source.value.type) and any(isinstance(p, Shard) for p in target.layout):
                raise _refusal(maker, _ONE_LENGTH)  # the ranks would each take a part of different numbers
        elif isinstance(instruction, Run):
            is_own |= any(map(is_ones_own, instruction.node.constants))
            if _is_per_row(instruction, varies):
                continue
            if is_own and _adds_up_the_batch(instruction.node, rows):
                raise _refusal(instruction.node, _ONE_LENGTH)
            is_pooled |= any(isinstance(p, Partial) for layout in instruction.strategy.operands for p in layout)
            if is_own and (is_pooled or is_sink(instruction) or is_barrier(instruction.node)):
                raise _refusal(instruction.node, _ONE_LENGTH)
        outputs = [local for local in instruction.outputs if _is_replicated(local.layout)]
        own.update(outputs if is_own else ())
        pooled.update(outputs if is_pooled else ())


def _is_per_row(instruction: Run, varies: Callable[[TensorType], bool]) -> bool:
    """Whether it works on this rank's rows, or on their share of a sum that is as long as they are."""
    pairs = zip(instruction.node.uses, instruction.strategy.operands, strict=True)
    return any(P in layout and varies(use.value.type) for use, layout in pairs) or any(
        isinstance(p, Shard) and (instruction.node.call is not None or instruction.node.role is Role.OUTPUT)
        for layout in (*instruction.strategy.operands, *instruction.strategy.results)
        for p in layout
    )


def _adds_up_the_batch(node: Node, rows: frozenset[sympy.Symbol]) -> bool:
    """Whether a node that is not split sums over the rows. Each rank would count its own once for every rank."""
    if node.call is None or node.call.name not in _SUMS:
        return False
    read = _symbols([size for use in node.uses for size in use.type.shape])
    return not rows.isdisjoint(read - _symbols(node.results[0].type.shape))


def _symbols(shape: Sequence[Any]) -> set[sympy.Symbol]:
    return {symbol for size in shape if is_symbolic(size) for symbol in size.node.expr.free_symbols}


def _is_zero(node: Node) -> bool:
    return node.call is not None and node.call.name == "full" and surely(node.call.args[1] == 0)


def _is_replicated(layout: Layout) -> bool:
    return all(placement == R for placement in layout)


def _refusal(node: Node, reason: str) -> UsageError:
    return UsageError(f"{node.name}{f' ({node.line})' if node.line else ''} {reason}")
