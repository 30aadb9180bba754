"""Checking that each rank can run a schedule at a length of its own."""

from autopar.errors import UsageError
from autopar.ir.graph import Node, Role, TensorType, map_leaves
from autopar.ir.layout import Layout, P, Partial, R, Shard
from autopar.ir.sizes import is_symbolic, surely
from autopar.schedule.instructions import Convert, Local, Run, Schedule, is_sink
from autopar.schedule.overlap import rounds_of

_ONE_LENGTH = "takes the whole batch to have one length, as a mean over all of it does"


def check_ragged(schedule: Schedule) -> None:
    """Raises UsageError if anything that depends on one rank's length would reach another rank."""
    graph, mesh = schedule.graph, schedule.decisions.mesh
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
                if _varies(source.value.type):
                    raise _refusal(maker, "is needed by the other ranks too")
                is_pooled = True
            if is_own and P in target.layout and not _is_zero(maker):
                raise _refusal(maker, _ONE_LENGTH)
        elif isinstance(instruction, Run):
            is_own |= _mentions_length(instruction.node)
            if _is_per_row(instruction):
                continue
            is_pooled |= any(isinstance(p, Partial) for layout in instruction.strategy.operands for p in layout)
            if is_own and (is_pooled or is_sink(instruction)):
                raise _refusal(instruction.node, _ONE_LENGTH)
        outputs = [local for local in instruction.outputs if _is_replicated(local.layout)]
        own.update(outputs if is_own else ())
        pooled.update(outputs if is_pooled else ())


def _is_per_row(instruction: Run) -> bool:
    """Whether it works on this rank's rows, or on their share of a sum that is as long as they are."""
    pairs = zip(instruction.node.uses, instruction.strategy.operands, strict=True)
    return any(P in layout and _varies(use.value.type) for use, layout in pairs) or any(
        isinstance(p, Shard) and (instruction.node.call is not None or instruction.node.role is Role.OUTPUT)
        for layout in (*instruction.strategy.operands, *instruction.strategy.results)
        for p in layout
    )


def _is_zero(node: Node) -> bool:
    return node.call is not None and node.call.name == "full" and surely(node.call.args[1] == 0)


def _is_replicated(layout: Layout) -> bool:
    return all(placement == R for placement in layout)


def _varies(type: TensorType) -> bool:
    return any(map(is_symbolic, type.shape))


def _mentions_length(node: Node) -> bool:
    calls = [call for call in (node.call, *(view for use in node.uses for view in use.views)) if call]
    leaves: list[object] = []
    map_leaves([(call.args, call.kwargs) for call in calls], leaves.append)
    return any(map(is_symbolic, leaves))


def _refusal(node: Node, reason: str) -> UsageError:
    return UsageError(f"{node.name}{f' ({node.line})' if node.line else ''} {reason}")
