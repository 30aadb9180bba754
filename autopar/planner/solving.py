"""From a graph to a plan."""

from collections.abc import Callable
from dataclasses import replace

from autopar.analysis.rules import operator_of, rule_of
from autopar.errors import InfeasibleError, UsageError
from autopar.garbage import collecting_seldom
from autopar.ir.decisions import Decisions, Offload
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.ir.units import show_bytes
from autopar.passes.traced import Traced
from autopar.planner.constraints import Settled
from autopar.planner.evaluator import Predictor
from autopar.planner.fit import Solution
from autopar.planner.plan import Plan
from autopar.planner.search import Contest, TooLarge

_SMALLEST: list[tuple[object, Plan]] = []
"""The plan behind the latest InfeasibleError, with its problem. People's next try is that error's `min_memory`."""


@collecting_seldom()
def make_plan(
    traced: Traced,
    mesh: Mesh | int,
    hardware: Hardware,
    options: Options,
    storage: Storage | None = None,
    resident: int = 0,
    settled: Settled | None = None,
    compares: bool = False,
) -> Plan:
    """The fastest plan that the search finds within the cap. Given a number of devices, it picks the mesh's shape.

    `storage` fixes parameters' layouts. `resident` is the bytes of optimizer state beside a call that trains nothing.
    After the stages are `settled`, a call that cannot have the microbatches asked for gets fewer.
    With `compares`, the plan lists hand-written set-ups as baselines.
    """
    if options.precision == "fp8" and hardware.device == "cuda" and not hardware.float8_flops:
        raise UsageError(
            f"precision='fp8' needs a GPU with float8 matmuls, such as an H100, and {hardware.name} has none"
        )
    contest = Contest(traced, mesh, hardware, options, storage or {}, resident, settled)
    problem = (
        problem_key(traced),
        mesh,
        hardware.device,
        replace(options, memory=None),
        bool(options.offload_to),
        storage,
        resident,
        settled,
    )
    if known := next((plan for key, plan in _SMALLEST if key == problem and plan.peak_memory == contest.cap), None):
        predictor = Predictor(traced, known.stage_mesh, hardware, options, storage, resident)
        contest.enter(predictor, predictor.adopt(known))
    elif contest.may_be_plain:
        contest.try_meshes()
    by_hand = contest.try_baselines(compares) if contest.best else None
    try:
        contest.try_pipelines(is_due=known is None)
        contest.try_hard()
    except TooLarge as failure:
        _SMALLEST[:] = [(problem, failure.predictor.describe(failure.smallest.decisions, failure.smallest.gap))]
        raise failure.error from None
    by_hand = contest.try_baselines(compares) if by_hand is None else by_hand
    assert contest.best is not None
    predictor, solution = contest.best
    return replace(predictor.describe(solution.decisions, solution.gap), baselines=by_hand, unsplit=contest.unsplit)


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


@collecting_seldom()
def complete_plan(
    traced: Traced, sharded: Decisions, hardware: Hardware, options: Options, resident: int, offload: Offload
) -> Plan:
    """A plan with given strategies, and the recomputation and loops that they need."""
    predictor = Predictor(traced, sharded.mesh, hardware, options, None, resident).offloading(offload)
    search, goal = predictor.search, predictor.search.goal(predictor.cap)
    for each in (goal, replace(goal, overlap=False)):
        if found := search.fit(Solution(sharded, 0), each)[0]:
            return predictor.describe(found.solution.decisions, found.solution.gap)
    least = search.chunk(search.recompute(Solution(sharded, 0), replace(goal, overlap=False)), goal.chunks, 0).footprint
    raise InfeasibleError(f"the activations then take the peak to {show_bytes(least.peak)}, past the cap", least.peak)
