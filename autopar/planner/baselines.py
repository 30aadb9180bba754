"""What people write by hand, predicted by the same models: DDP, and FSDP alone or with tensor or expert parallelism."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autopar.analysis.weights import expert_count
from autopar.ir.plan import BaselineEntry
from autopar.planner.fit import Goal, Search, Simulate, Solution
from autopar.planner.meshes import by_node
from autopar.schedule.lower import lower
from autopar.schedule.timing import time_step
from autopar.solver.problem import Problem

NAMES = {"ddp": "DDP", "fsdp": "FSDP", "tp": "FSDP+TP", "ep": "FSDP+EP"}

Baseline = tuple[BaselineEntry, Solution | None]


def baselines(problem: Problem, cap: int, simulate: Simulate) -> Iterator[Baseline]:
    """Each with the least recomputation that fits. Memory is the integer program's count, with no simulation."""
    devices, experts = math.prod(problem.mesh), expert_count(problem.graph)
    nodes = by_node(devices, problem.hardware)
    two_axes = problem.mesh if len(problem.mesh) == 2 else nodes
    for strategy, name in NAMES.items():
        mesh = two_axes if strategy in ("tp", "ep") else (devices,)
        if strategy == "tp" and mesh[-1] > nodes[-1]:  # nobody splits a matmul over several nodes
            mesh = nodes
        if strategy == "ep" and (not experts or experts % mesh[-1]):
            continue
        options = replace(problem.options, strategy=strategy)
        yield _baseline(name, replace(problem, mesh=mesh, options=options, storage={}), cap, simulate)


def _baseline(name: str, problem: Problem, cap: int, simulate: Simulate) -> Baseline:
    mesh = problem.mesh
    if (peak := problem.least_state) > cap:
        return BaselineEntry(name, mesh, "full", None, int(peak)), None
    sharded = None
    for policy in ("none", "selective", "full"):
        restricted = problem.with_options(replace(problem.options, recompute=policy))
        search = Search(restricted, simulate)
        sharded = sharded or search.shard(Goal(overlap=True))
        solution = search.recompute(sharded, Goal(cap, overlap=True), blocks_differ=False)
        if (peak := max(solution.peaks)) <= cap * 1.001:
            seconds = time_step(lower(problem.graph, solution.decisions), problem.costs, problem.options).total
            return BaselineEntry(name, mesh, policy, float(f"{seconds:.9g}"), int(peak)), solution
    return BaselineEntry(name, mesh, "full", None, int(peak)), None
