"""Checking a schedule against its graph, before any code is emitted for it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.strategies import read_through, tied_to
from autopar.ir.graph import Role
from autopar.ir.layout import Shard, is_valid
from autopar.ir.mesh import Mesh
from autopar.ops.microbatches import window
from autopar.schedule.instructions import (
    Accumulate,
    Convert,
    Exchange,
    ExchangePart,
    Instruction,
    Local,
    Loop,
    Run,
    Schedule,
    Segment,
    Transfer,
    flattened,
    is_sink,
)


def verify(schedule: Schedule) -> Schedule:
    """Check the schedule and return it. A fault is autopar's own, whatever the plan, and so an AssertionError."""
    if fault := next(_faults(schedule), None):
        raise AssertionError(f"autopar made an invalid schedule: {fault}")
    return schedule


def _faults(schedule: Schedule) -> Iterator[str]:
    yield from _tasks(schedule)
    yield from _nodes(schedule)
    for loop in (segment.body for segment in schedule.segments if isinstance(segment.body, Loop)):
        yield from _chunks(loop, schedule.decisions.mesh)


def _tasks(schedule: Schedule) -> Iterator[str]:
    """Each task reads only the step's inputs and other tasks' results, and forward reads nothing of backward's."""
    makers: Counter[Local] = Counter()
    for is_forward in (True, False):
        tasks = [task for task_id, task in schedule.tasks.items() if task_id.is_forward == is_forward]
        makers.update(
            x for node, x in schedule.ends.items() if node.results and (node.role is Role.TANGENT) != is_forward
        )
        for task in tasks:
            makers.update((*task.made, *task.totals, *(run.outputs[0] for run in task.joins)))
        for task in tasks:
            missing = (x for x in task.inputs if makers[x] == (1 if x in task.made else 0))
            yield from sorted(f"{x.value.name} is needed before it is made" for x in missing)
            yield from _dataflow(task.segments)


def _nodes(schedule: Schedule) -> Iterator[str]:
    emitted = (each for segment in schedule.segments for each in flattened(segment.instructions))
    instructions = [each.run if isinstance(each, Accumulate) else each for each in emitted]
    instructions += [run for task in schedule.tasks.values() for run in (*task.windows, *task.joins)]
    for instruction in instructions:
        yield from _layouts(instruction, schedule.decisions.mesh)
    made = {local.value.name if is_sink(each) else local.value for each in instructions for local in each.outputs}
    ran = {each.node for each in instructions if isinstance(each, Run)}
    strategies = schedule.decisions.strategies
    for node in schedule.graph.nodes:
        if (
            node.uses
            and node not in ran
            and not is_marker(node, window)
            and made.isdisjoint(node.results or [node.name])
        ):
            yield f"{node.name} never runs"
        if (other := tied_to(schedule.graph, node)) and strategies[node].splits != strategies[other].splits:
            yield f"{node.name} is not split as {other.name} is"


def _dataflow(segments: Sequence[Segment]) -> Iterator[str]:
    """No segment reads a tensor that it neither takes nor has made, and each exchange is finished in order."""
    started: dict[Exchange, tuple[int, set[Local]]] = {}
    for segment in segments:
        inside = {*segment.inputs, *(segment.outputs if isinstance(segment.body, Transfer) else ())}
        if isinstance(part := segment.body, ExchangePart):
            due, inside = started.pop(part.exchange, (0, inside))
            if part.index != due:
                yield f"part {part.index} of an exchange comes when part {due} is due"
            if not part.is_last:
                started[part.exchange] = part.index + 1, inside
        for instruction in flattened(segment.instructions):
            yield from (f"{x.value.name} is read before it is made" for x in instruction.inputs if x not in inside)
            inside.update(instruction.outputs)
        yield from (f"{x.value.name} is returned but not made" for x in segment.outputs if x not in inside)
    if started:
        yield "an exchange is never waited for"


def _chunks(loop: Loop, mesh: Mesh) -> Iterator[str]:
    """A conversion in a loop takes a chunk, and gives the same chunk in a layout that leaves the loop's digit alone."""
    given = {*loop.cuts, *loop.placements.items()}
    for conversion in (each for each in loop.body if isinstance(each, Convert)):
        (source,), (target,) = conversion.inputs, conversion.outputs
        cut, shape = loop.placements[target], source.value.type.shape
        are_valid = all(is_valid((*x.layout, cut), shape, (*mesh, loop.size)) for x in (source, target))
        if not (isinstance(cut, Shard) and (source, cut) in given and are_valid):
            yield f"{source.value.name} cannot be converted in such chunks"


def _layouts(instruction: Instruction, mesh: Mesh) -> Iterator[str]:
    """Each node reads its own operands, in the layouts that its strategy needs."""
    for local in instruction.outputs:
        if len(local.layout) != len(mesh) or not is_valid(local.layout, local.value.type.shape, mesh):
            yield f"{local.value.name} has a layout that its shape does not allow"
    if isinstance(instruction, Convert) and instruction.inputs[0].value is not instruction.outputs[0].value:
        yield f"the conversion of {instruction.inputs[0].value.name} gives another value"
    if isinstance(instruction, Run):
        node, strategy = instruction.node, instruction.strategy
        for local, use, layout in zip(instruction.inputs, node.uses, strategy.operands, strict=True):
            if local.value is not use.value or local.layout != read_through(use.views, layout, mesh).root:
                yield f"{node.name} reads {local.value.name} in the wrong place or layout"
        if node.results and tuple(local.layout for local in instruction.outputs) != strategy.results:
            yield f"{node.name} gives other layouts than its strategy"
