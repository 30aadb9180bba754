"""The plan with the least memory: the last resort under a tight cap, and the source of `min_memory`.

It is solved at fixed hardware rates and never looks at the cap. So any process finds the same one, and the
`min_memory` of an error is a cap that works.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from autopar.analysis.offloading import feasible, offload_of
from autopar.analysis.rules import has_plain_functions, is_recomputable
from autopar.errors import AutoparError, InfeasibleError, UsageError
from autopar.ir.decisions import Decisions, Offload
from autopar.ir.graph import Role
from autopar.ir.hardware import with_fixed_rates
from autopar.ir.units import show_bytes
from autopar.planner.evaluator import Evaluation, best_of
from autopar.planner.fit import Fitter, margins_of
from autopar.solver.problem import Problem
from autopar.solver.rounds import Goal, Solution

WORTH_NESTING = 0.97
"""Nesting runs the forward pass once more, so it must leave at most this share of the peak."""


def from_the_smallest(fitter: Fitter, offloads: bool, to_beat: float) -> tuple[Evaluation, int | None]:
    """The fastest plan within the cap that can be had from the smallest. If that one does not fit, it is the result.

    It then comes with the bytes of host memory with which one would, if the host's memory is all that is short.
    """
    problem, host_needs = fitter.problem, list[int]()
    levels = _levels(problem, offloads)
    for offload in reversed(levels[1:] if offloads else levels):  # as much as the host can take
        anywhere = replace(problem, hardware=with_fixed_rates(problem.hardware), offload=offload)
        flat, least = (fitter.evaluator(x.solution) for x in _smallest(Fitter(fitter.evaluator.with_problem(anywhere))))
        host_needs += [each.footprint.host for each in (flat, least) if each.peak <= fitter.cap]
        if least.fits_the_host:
            break
    if not least.fits:
        return least, min(host_needs, default=None)
    found = best_of(least, *_eased(fitter, least, offloads))
    if 1.01 * flat.peak <= fitter.cap and flat.fits_the_host:
        found = best_of(found, fitter.refined(offloads, to_beat))
        goal = replace(fitter.goal(offloads), overlap=False)
        found = best_of(found, fitter.corrected(flat.solution, goal, min(to_beat, found.seconds) if found else to_beat))
    return found or least, None


def refusal(smallest: Evaluation, host_need: int | None) -> AutoparError:
    """The error for a search in which nothing fitted, and this plan came closest. With `host_need`, another would."""
    problem, footprint, cap = smallest.evaluator.problem, smallest.footprint, smallest.evaluator.constraints.cap
    if not smallest.fits_the_host:
        need, room = show_bytes(footprint.host), show_bytes(problem.hardware.host_memory)
        return UsageError(
            f"offload={problem.options.offload!r} needs {need} of host memory for each device, and there are {room}"
        )
    message = (
        f"no plan fits in {show_bytes(cap)} per device. The smallest needs {show_bytes(footprint.peak)}"
        f" (memory={footprint.peak}): {footprint}."
    )
    message += _more_devices(smallest, cap)
    if host_need is None:
        return InfeasibleError(message + _with_offload(smallest), footprint.peak)
    shortage = (
        f"the host's memory is short: a plan would fit with {show_bytes(host_need)} of it for each device"
        f" (host_memory={host_need}), and there are {show_bytes(problem.hardware.host_memory)}. With that, "
    )
    return InfeasibleError(shortage + message, footprint.peak)


def _levels(problem: Problem, offloads: bool) -> list[Offload]:
    """From what must be offloaded up to all that may be."""
    kinds = ("optimizer", "parameters", "all") if offloads else ()
    more = (feasible(offload_of(kind, problem.graph), problem.graph, problem.pipeline) for kind in kinds)
    return [problem.offload, *(problem.offload | each for each in more)]


def _smallest(fitter: Fitter) -> tuple[Evaluation, Evaluation]:
    """The smallest plan without nested regions, and the smallest of all."""
    problem, goal = fitter.problem, Goal(0, fitter.chunks**2)
    sharded = fitter.solver.shard(goal)
    first = _with_finest_loops(fitter, fitter.solver.recompute(sharded, goal))
    second = _with_finest_loops(fitter, fitter.solver.recompute(sharded, replace(goal, margins=margins_of(first))))
    flat = min(first, second, key=_size)
    if fitter.chunks > 1:  # the program's count can miss what the plainest choice saves
        everything = frozenset(
            node for region in problem.graph.regions for node in region.forward if is_recomputable(node)
        )
        bare = flat.but(replace(flat.decisions, recompute=everything, held=frozenset()))
        flat = min(flat, _with_finest_loops(fitter, bare.solution), key=_size)

    replays = _nests(len(problem.graph.regions))
    may_nest = fitter.chunks > 1 and not problem.pipeline and not has_plain_functions(problem.graph)
    if not (may_nest and replays) or (flat.fits_the_host and flat.footprint.phases[-1] > WORTH_NESTING * flat.peak):
        return flat, flat
    nested = _with_finest_loops(fitter, replace(flat.solution, decisions=replace(flat.decisions, replays=replays)))
    is_worth_it = _size(nested) <= (_size(flat)[0], WORTH_NESTING * flat.peak)
    return flat, nested if is_worth_it else flat


def _size(evaluation: Evaluation) -> tuple[int, int]:
    """What the smallest plan minimizes: first the bytes that the host lacks, and then the peak."""
    return max(0, evaluation.footprint.host - evaluation.evaluator.problem.hardware.host_memory), evaluation.peak


def _with_finest_loops(fitter: Fitter, solution: Solution) -> Evaluation:
    """With loops down to the peak that the finest chunks would leave."""
    if fitter.chunks == 1:
        return fitter.with_loops(solution, 0)
    decisions = replace(solution.decisions, chunkings=())
    peaks = fitter.evaluator(Solution(fitter.quieted(decisions, 0))).footprint.phases
    savings = fitter.chunker.savings(decisions, [phase for phase, peak in enumerate(peaks[:-1]) if peak > peaks[-1]])
    lowest = max(peak - savings.get(phase, 0) for phase, peak in enumerate(peaks))
    found = fitter.with_loops(solution, 1.005 * lowest)
    if found.peak < lowest:  # that was no bound, as the chunker counts less exactly than the simulation
        return min(found, fitter.with_loops(solution, 0.99 * found.peak), key=lambda each: each.peak)
    return found


def _eased(fitter: Fitter, least: Evaluation, offloads: bool) -> Iterator[Evaluation]:
    """For each level of offload, the smallest plan with only the nesting and the loops that the cap needs."""
    replays, accumulate = least.decisions.replays, fitter.problem.options.accumulate

    def varied(level: Offload, count: int) -> Decisions:
        offload = replace(level, quiet=least.decisions.offload.quiet)
        return replace(least.decisions, offload=offload, replays=replays[:count]).deferring(accumulate)

    for level in _levels(fitter.problem, offloads):
        if not least.but(varied(level, len(replays))).fits:
            continue
        count = bisect.bisect_left(range(len(replays)), True, key=lambda count: least.but(varied(level, count)).fits)
        yield (fewest := least.but(varied(level, count)))
        yield fitter.with_loops(fewest.solution, fitter.cap)
        if count < len(replays):  # more nesting may cost less than the loops
            yield fitter.with_loops(least.but(varied(level, count + 1)).solution, fitter.cap)


def _nests(regions: int) -> tuple[range, ...]:
    """Runs that shorten towards the end, as each earlier one leaves an input behind. The last run needs no replay."""
    runs, start, length = [], 1, math.isqrt(2 * regions)
    while length > 1 and start + length < regions - 1:
        runs.append(range(start, start + length - 1))
        start, length = start + length, length - 1
    return tuple(runs)


def _more_devices(smallest: Evaluation, cap: int) -> str:
    """All but the inputs can be divided among more devices."""
    whole = smallest.footprint.kinds.get("inputs and buffers", 0)
    if 2 * whole > cap:
        return ""
    factor = 2 ** math.ceil(math.log2((smallest.peak - whole) / (cap - whole)))
    return f" Or, by an estimate, at least {smallest.evaluator.constraints.devices * factor:,} devices."


def _with_offload(smallest: Evaluation) -> str:
    problem, footprint = smallest.evaluator.problem, smallest.footprint
    if smallest.decisions.offload:
        return f" That is with {show_bytes(footprint.host)} offloaded."
    state = sum(footprint.kinds.get(kind, 0) for kind in ("parameters", "gradients", "optimizer"))
    blocks = (sum(x.type.nbytes for x in each.forward if x.role is Role.PARAMETER) for each in problem.graph.regions)
    rest = footprint.peak - state + 2 * max(blocks)
    if rest > 0.8 * footprint.peak:
        return ""
    how = "offload_to=<a folder>" if problem.hardware.device == "cpu" else "offload, and enough host memory,"
    return f" With {how} about {show_bytes(rest)} would do, and {show_bytes(state)} would wait off the device."
