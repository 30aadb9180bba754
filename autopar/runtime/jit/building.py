"""From a plan to this rank's program: bind, lower, emit, link."""

from dataclasses import replace

from autopar.analysis.rules.decoding import caches
from autopar.codegen.backend.flexible import Library
from autopar.codegen.emit import Emitter, emit
from autopar.codegen.pipelined import PipelinedProgram
from autopar.codegen.program import Program, link, linker_for
from autopar.distributed.channels import Channels
from autopar.distributed.world import World
from autopar.errors import PlanError
from autopar.ir.plan import PlanData
from autopar.ir.sizes import Lengths
from autopar.passes.traced import Traced
from autopar.planner.bind import bind
from autopar.planner.transfer import last_microbatch
from autopar.runtime.offload.tier import Tier
from autopar.schedule.instructions import Convert
from autopar.schedule.lower import lower
from autopar.schedule.ragged import check_ragged
from autopar.schedule.verify import verify


def build(
    plan: PlanData,
    traced: Traced,
    world: World,
    backend: str,
    lengths: Lengths | None = None,
    library: Library | None = None,
    tier: Tier | None = None,
) -> Program:
    """It does not communicate."""
    if plan.offload and tier:
        tier.reserve(plan.offload.host_memory)
    graph = traced.graph_for(plan)
    schedule = verify(lower(graph, bind(plan, graph, lengths)))
    written = caches(graph)
    if any(isinstance(x, Convert) and x.inputs[0].value in written for phase in schedule.order for x in phase):
        raise PlanError("the plan would append to a copy of a cache")
    if rows := traced.own_rows:
        check_ragged(schedule, rows.whole, rows.lengths | {rows.own})
    if plan.pipeline is None:
        return link(emit(schedule, world.place, backend), plan, world.device, library, tier)

    schedules, place, stage, channels = [schedule], world.place, 0, None
    if len(set(plan.pipeline.rows)) > 1:
        if lengths:
            raise PlanError("microbatches of two sizes need fixed lengths")
        schedules.append(verify(last_microbatch(schedule, traced.graph_for(plan, is_last=True))))
    if plan.stages > 1:
        stage, channels = place.coordinate[0], Channels(world)
        inner = {"coordinate": place.coordinate[1:] or (0,), "groups": place.groups[1:]}
        place = replace(place, mesh=plan.stage_mesh, **inner)  # type: ignore[arg-type]
    linker = linker_for(plan, schedule, emitter := Emitter(place, backend), world.device, library, tier)
    return PipelinedProgram(schedules, plan, emitter, linker, world.device, stage, channels)
