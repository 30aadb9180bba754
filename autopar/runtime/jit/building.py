"""From a plan to this rank's program: bind, lower, emit, link."""

from autopar.analysis.rules.decoding import caches
from autopar.codegen.backend.flexible import Library
from autopar.codegen.build import build_program
from autopar.codegen.program import Program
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
    schedules = [schedule]
    if plan.pipeline and len(set(plan.pipeline.rows)) > 1:
        if lengths:
            raise PlanError("microbatches of two sizes need fixed lengths")
        schedules.append(verify(last_microbatch(schedule, traced.graph_for(plan, is_last=True))))
    channels = Channels(world) if plan.stages > 1 else None
    return build_program(schedules, plan, world.place, world.device, backend, library, tier, channels)
