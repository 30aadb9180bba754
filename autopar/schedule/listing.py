"""A schedule as text: one line for each instruction, with each tensor as `name[layout]`."""

from collections.abc import Iterator

from autopar.analysis.conversions import convert
from autopar.ir.graph import When
from autopar.ir.layout import show_layout
from autopar.ir.mesh import Mesh
from autopar.schedule.instructions import (
    Accumulate,
    Convert,
    ExchangePart,
    Instruction,
    Local,
    Loop,
    Schedule,
    Segment,
    TaskId,
    Transfer,
    Zeros,
)


def listing(schedule: Schedule) -> str:
    graph, mesh, lines = schedule.graph, schedule.decisions.mesh, []
    for task_id, task in schedule.tasks.items():
        if task.segments:
            lines.append(f"{_title(task_id, schedule)}:")
        for segment in task.segments:
            again = ", again" if not task_id.is_forward and segment.phase < len(graph.regions) else ""
            name = graph.regions[graph.region_at(segment.phase)].name
            lines.append(f"  {name}{again}{_kind(segment)}:")
            lines += (f"    {line}" for line in _body(segment, mesh))
    if schedule.deferred:
        lines += ["after the last backward pass:", *(f"    {_line(each, mesh)}" for each in schedule.deferred)]
    return "\n".join(lines)


def _title(task_id: TaskId, schedule: Schedule) -> str:
    computation, when, virtual_stage = task_id
    if (pipeline := schedule.decisions.pipeline) is None:
        return computation.name.lower()
    where = f"virtual stage {virtual_stage} on stage {virtual_stage % pipeline.stages}"
    timing = ("first", "before", "for each microbatch", "after")[when]
    return f"{computation.name.lower()}, {timing}, {'every stage' if when is When.SHARED else where}"


def _kind(segment: Segment) -> str:
    if isinstance(segment.body, Transfer):
        return f", {'start to' if segment.body.is_start else 'wait to'} {'fetch' if segment.body.fetches else 'stash'}"
    if isinstance(segment.body, Loop):
        return (
            f", {segment.body.size} in {'staggered ' if segment.body.staggered else ''}chunks of {segment.body.width}"
        )
    if isinstance(segment.body, ExchangePart):
        return ", start" if not segment.body.index else ", wait" if segment.body.is_last else ", wait and go on"
    return ""


def _body(segment: Segment, mesh: Mesh) -> Iterator[str]:
    body = segment.body
    if isinstance(body, Transfer):
        yield ", ".join(_tensor(local).replace(".travelling", "") for local in segment.outputs)
    elif not isinstance(body, ExchangePart):
        yield from (_line(each, mesh) for each in (body.body if isinstance(body, Loop) else body))
    elif body.index:
        yield ", ".join(_tensor(each.outputs[0]) for each in body.exchange.instructions if isinstance(each, Convert))
    else:
        yield from (_line(each, mesh) for each in body.exchange.instructions)


def _line(instruction: Instruction, mesh: Mesh) -> str:
    results, operands = (", ".join(map(_tensor, side)) for side in (instruction.outputs, instruction.inputs))
    if isinstance(instruction, Accumulate):
        return f"{_tensor(instruction.inputs[0])} += {_tensor(instruction.inputs[1])}"
    if isinstance(instruction, Zeros):
        return f"{results} = zeros()"
    if isinstance(instruction, Convert):
        (source,), (target,) = instruction.inputs, instruction.outputs
        hops = convert(source.value.type.shape, source.layout, target.layout, mesh)
        return f"{results} = {' + '.join(hop.move for hop in hops)}({operands})"
    if instruction.node.call is None:
        return f"return {operands} as {results}"
    return f"{results or '()'} = {instruction.node.call.name}({operands})"


def _tensor(local: Local) -> str:
    return f"{local.value.name}[{show_layout(local.layout)}]"
