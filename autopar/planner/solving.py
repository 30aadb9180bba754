"""The search's entry points, with its constraints as separate arguments."""

from collections.abc import Callable
from dataclasses import replace

from autopar.analysis.rules import operator_of, rule_of
from autopar.errors import InfeasibleError
from autopar.ir.decisions import Decisions, Offload
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.passes.traced import Traced
from autopar.planner.constraints import Commitments, Constraints
from autopar.planner.plan import Plan
from autopar.planner.search import search


def make_plan(
    traced: Traced,
    mesh: Mesh | int,
    hardware: Hardware,
    options: Options,
    storage: Storage | None = None,
    resident: int = 0,
    committed: Commitments | None = None,
    compares: bool = False,
) -> Plan:
    return search(traced, Constraints(mesh, hardware, options, storage or {}, resident, committed), compares=compares)


def smallest_if_need_be(make: Callable[[Options], Plan], options: Options) -> Plan:
    """For a cap that is only a wish."""
    try:
        return make(options)
    except InfeasibleError as error:
        return make(replace(options, memory=error.min_memory))


def problem_key(traced: Traced) -> object:
    """Equal for graphs that get the same plans. A script may register rules of its own."""
    calls = filter(None, dict.fromkeys(node.call for node in traced.graph.nodes))
    return traced.model, traced.inputs, [(rule_of(x).factors, operator_of(x.op).recomputable) for x in calls]


def complete_plan(
    traced: Traced, sharded: Decisions, hardware: Hardware, options: Options, resident: int, offload: Offload
) -> Plan:
    """A plan with given strategies, and the recomputation and loops that they need."""
    committed = Commitments(offloaded_state=tuple(offload.optimizer), offloaded_parameters=tuple(offload.parameters))
    return search(traced, Constraints(sharded.mesh, hardware, options, {}, resident, committed), sharded.strategies)
