"""The compiler's back half, without ranks or a runtime."""

from autopar.codegen.build import build_program
from autopar.planner.bind import bind
from autopar.schedule.lower import lower
from autopar.schedule.verify import verify


def schedule_of(graph, plan):
    return verify(lower(graph, bind(plan, graph)))


def program_of(graph, plan, place, device):
    return build_program([schedule_of(graph, plan)], plan, place, device, plan.options.backend)
