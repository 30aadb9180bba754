"""Offloading only what the cap needs: solve with a whole kind off the device, then bring blocks back while they fit."""

import bisect
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

from autopar.analysis.offloading import offload_of
from autopar.ir.decisions import Offload
from autopar.planner.evaluator import Predictor
from autopar.planner.fit import Solution, solve, squeeze
from autopar.planner.stages import first_readers

log = logging.getLogger("autopar")


def offloaded_solutions(resident: Predictor) -> Iterator[tuple[Predictor, Solution]]:
    """Those that fit the cap. Recomputation is weighed against each kind by solving with it."""
    for kind in ("optimizer", "parameters", "all"):
        predictor = offloading(resident, kind)
        log.info("trying to offload: %s", kind)
        if solution := solve(predictor.search, predictor.cap):
            yield predictor, brought_back(predictor, solution, resident.problem.offload)
            if kind == "parameters" and not predictor.timing(solution.decisions).kinds["recomputation"]:
                return


def squeezed(resident: Predictor) -> tuple[Predictor, Solution]:
    """Raises DoesNotFit."""
    predictor = offloading(resident, "all")
    return predictor, brought_back(predictor, squeeze(predictor.search, predictor.cap), resident.problem.offload)


def offloading(resident: Predictor, kind: str) -> Predictor:
    return resident.offloading(resident.problem.offload | offload_of(kind, resident.problem.graph))


def brought_back(predictor: Predictor, solution: Solution, floor: Offload) -> Solution:
    """First the last regions' activations, then their parameters, then their optimizer state. Never the `floor`'s."""
    graph, decisions = predictor.problem.graph, solution.decisions
    region_of = {node.name: region for node, region in first_readers(graph).items()}

    def before(names: frozenset[str], end: int) -> frozenset[str]:
        return frozenset(name for name in names if region_of[name] < end)

    ways: list[Callable[[Offload, int], Offload]] = [
        lambda x, end: replace(x, activations=frozenset(region for region in x.activations if region < end)),
        lambda x, end: replace(x, parameters=before(x.parameters, end) | floor.parameters & x.parameters),
        lambda x, end: replace(x, optimizer=before(x.optimizer, end) | floor.optimizer | x.parameters),
    ]
    for way in ways:
        options = list(dict.fromkeys(way(decisions.offload, end) for end in range(len(graph.regions) + 1)))

        def fits(offload: Offload) -> bool:
            return predictor.footprint(replace(solution.decisions, offload=offload)).peak <= predictor.cap

        decisions = replace(
            decisions, offload=options[bisect.bisect_left(options, True, hi=len(options) - 1, key=fits)]
        )
    return replace(solution, decisions=decisions)
