"""The compiler's back half, without ranks or a runtime."""

from autopar.codegen.emit import emit
from autopar.codegen.program import link
from autopar.planner.bind import bind
from autopar.schedule.lower import lower
from autopar.schedule.verify import verify


def schedule_of(graph, plan):
    return verify(lower(graph, bind(plan, graph)))


def program_of(graph, plan, place, device):
    return link(emit(schedule_of(graph, plan), place, plan.options.backend), plan, device)
