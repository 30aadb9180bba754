"""A plan without solving: an earlier plan's decisions, transferred to a new graph, if they are still good there."""

import math
from dataclasses import replace

from autopar.errors import PlanError
from autopar.ir.decisions import Decisions, Splits
from autopar.ir.graph import Graph
from autopar.ir.layout import by_rows, show_layout
from autopar.ir.options import Options
from autopar.passes.traced import Traced
from autopar.planner.bind import unbound
from autopar.planner.constraints import Constraints
from autopar.planner.describe import describe
from autopar.planner.evaluator import Evaluator
from autopar.planner.fit import Fitter
from autopar.planner.plan import Plan
from autopar.planner.staggering import with_staggered_loops
from autopar.planner.transfer import transfer
from autopar.solver.rounds import Solution

MAX_GROWTH = 4
"""Inputs this many times larger than a plan was made for are worth a solve of their own."""
MAX_LOSS = 0.1
"""So is a graph on which a device would do this much more of the work, or wait for this much more of the step."""


def reuse(plan: Plan, traced: Traced, constraints: Constraints) -> Plan | None:
    """A plan for `traced` with the decisions of `plan` and new loops. None if it would not fit, or be clearly worse."""
    options = constraints.options
    if not (_is_related(plan, traced) and _keeps_to(plan, constraints)):
        return None
    try:
        graph, earlier = traced.graph_for(plan), _without_sizes(plan, traced, options)
        decisions = transfer(earlier, graph)
    except PlanError:  # its microbatches or stages do not fit this call
        return None
    is_unchanged = _splits(decisions, graph) == _splits(earlier, graph) and _has_same_nodes(plan, graph)
    if not is_unchanged:
        if not _may_change(plan, graph, options):
            return None
        decisions = transfer(earlier, graph, _resized(plan, traced))

    constraints = Constraints(plan.mesh.shape, constraints.hardware, options, resident=constraints.resident)
    fitter = Fitter(Evaluator.like(traced, constraints, plan, decisions))
    looped = fitter.with_loops(Solution(decisions, plan.predicted.solver_gap), fitter.cap)
    if not looped.fits:
        return None
    found = describe(with_staggered_loops(looped))
    is_as_good = _work(found) <= (1 + MAX_LOSS) * _work(plan) and _waiting(found) <= _waiting(plan) + MAX_LOSS
    return found if is_unchanged or is_as_good else None


def _is_related(plan: Plan, traced: Traced) -> bool:
    """Whether the call has the plan's modes and parameters, and inputs that are not far larger."""
    old, new = (sum(math.prod(entry.shape) for entry in inputs.values()) for inputs in (plan.inputs, traced.inputs))
    shapes = {node.name: node.type.shape for node in traced.graph.parameters.values()}
    return (
        plan.is_in_mode_of(traced.model)
        and shapes == {name: entry.shape for name, entry in plan.parameters.items()}
        and (new <= MAX_GROWTH * old or math.prod(plan.mesh.shape) == 1)
    )


def _keeps_to(plan: Plan, constraints: Constraints) -> bool:
    """Whether the plan has the state where it is committed to be, and no microbatches if those are ruled out."""
    its_own = constraints.after(plan)
    return (
        constraints.committed in (None, its_own.committed)
        and constraints.storage.items() <= its_own.storage.items()
        and (constraints.options.microbatches != 1 or plan.microbatches == 1)
    )


def _without_sizes(plan: Plan, traced: Traced, options: Options) -> Decisions:
    """The plan's decisions, less those that follow from a call's sizes: loops, and which ends are split by rows."""
    batched = () if plan.pipeline else traced.batched(options)
    ends = {node.name: show_layout(by_rows(plan.stage_mesh)) for node in batched}
    return replace(unbound(replace(plan, boundary=ends)), chunkings=())


def _splits(decisions: Decisions, graph: Graph) -> dict[str, Splits]:
    """By name, for the graph's operators."""
    names = {node.name for node in graph.nodes if node.call}
    return {node.name: strategy.splits for node, strategy in decisions.strategies.items() if node.name in names}


def _has_same_nodes(plan: Plan, graph: Graph) -> bool:
    ours = [[node.name for node in region.nodes if node.call] for region in graph.regions]
    return ours == [[node.name for node in region.nodes] for region in plan.regions]


def _may_change(plan: Plan, graph: Graph, options: Options) -> bool:
    """Whether the plan may lose splits or gain nodes. Only the solver knows what a named strategy asks of those."""
    if options.strategy != "auto" or options.recompute != "auto":
        return False
    goes_by_region = plan.pipeline or plan.offload or any(region.replay for region in plan.regions)
    return not goes_by_region or [x.name for x in plan.regions] == [x.name for x in graph.regions]


def _resized(plan: Plan, traced: Traced) -> set[tuple[int, int]]:
    """Each size of an input that has changed, before and after."""
    shapes = ((plan.inputs[name].shape, new.shape) for name, new in traced.inputs.items() if name in plan.inputs)
    return {(a, b) for old, new in shapes for a, b in zip(old, new, strict=False) if a != b and a > 1 and b}


def _work(plan: Plan) -> float:
    """The share of the FLOPs that one device of a stage does."""
    own = total = 0.0
    for node in (node for region in plan.regions for node in region.nodes):
        own += node.flops / math.prod(size for size, split in zip(plan.stage_mesh, node.splits, strict=True) if split)
        total += node.flops
    return own / max(1, total)


def _waiting(plan: Plan) -> float:
    """The share of the step that goes to collectives."""
    return plan.predicted.time.get("communication", 0) / max(plan.step_time, 1e-12)
