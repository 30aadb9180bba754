"""What people write by hand, for the report to set beside a plan: DDP, and FSDP alone or with TP or EP."""

import math
from collections.abc import Callable
from dataclasses import replace

from autopar.analysis.weights import expert_count
from autopar.ir.plan import BaselineEntry
from autopar.planner.candidates import Candidate
from autopar.planner.describe import rounded
from autopar.planner.evaluator import Evaluation
from autopar.planner.fit import Fitter
from autopar.planner.meshes import by_node
from autopar.solver.rounds import Goal, Solver

NAMES = {"ddp": "DDP", "fsdp": "FSDP", "tp": "FSDP+TP", "ep": "FSDP+EP"}


def baselines(best: Evaluation, fitter_for: Callable[[Candidate], Fitter]) -> tuple[BaselineEntry, ...]:
    """Their predictions, if there are several devices and the options leave the planner free."""
    traced, constraints, chosen = best.evaluator.traced, best.evaluator.constraints, best.evaluator.problem
    options, devices = constraints.options, constraints.devices
    is_split = (options.count_of("stages") or 1) > 1 or (options.count_of("microbatches") or 1) > 1
    is_free = options.strategy == options.recompute == options.schedule == "auto" and options.offload in (
        "auto",
        "none",
    )
    if devices == 1 or is_split or not is_free:
        return ()
    nodes, experts, entries = by_node(devices, constraints.hardware), expert_count(traced.graph), []
    two_axes = chosen.mesh if len(chosen.mesh) == 2 and chosen.stages == 1 else nodes
    for strategy, name in NAMES.items():
        mesh = two_axes if strategy in ("tp", "ep") else (devices,)
        if strategy == "tp" and mesh[-1] > nodes[-1]:  # nobody splits a matmul over several nodes
            mesh = nodes
        if strategy != "ep" or (experts and experts % mesh[-1] == 0):
            fitter = fitter_for(Candidate(mesh, strategy=strategy))
            if constraints.storage:  # what people write has no pins
                fitter = Fitter(fitter.evaluator.with_problem(replace(fitter.problem, storage={})))
            entries.append(_baseline(name, fitter))
    return tuple(entries)


def _baseline(name: str, fitter: Fitter) -> BaselineEntry:
    """With the least recomputation that fits. Memory is the integer program's count, with no simulation."""
    problem, cap = fitter.problem, fitter.cap
    parameters = problem.graph.parameters.values()
    state = sum(x.type.nbytes * (2 + problem.state_ratio(x) if x in problem.trained else 1) for x in parameters)
    peak = state if problem.options.strategy == "ddp" else state / math.prod(problem.mesh)
    for policy in ("none", "selective", "full") if peak <= cap else ():
        solver = Solver(problem.with_options(replace(problem.options, recompute=policy)), lambda _: {})
        sharded = fitter.solver.shard(Goal(overlap=True))
        solution = solver.recompute(sharded, Goal(cap, overlap=True), blocks_differ=False)
        if (peak := max(solution.peaks)) <= cap * 1.001:
            return BaselineEntry(name, problem.mesh, policy, rounded(fitter.evaluator(solution).seconds), int(peak))
    return BaselineEntry(name, problem.mesh, "full", None, int(peak))
