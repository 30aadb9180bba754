"""Which plan each graph of one model gets. The search itself is in planner/."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from autopar.analysis.rules import operator_of, rule_of
from autopar.cache import cached
from autopar.compiler.call import ModelCall
from autopar.compiler.settings import Settings
from autopar.errors import CannotSplit, CaptureError, PlanError
from autopar.frontend.python_state.state import State
from autopar.ir.graph import Graph
from autopar.ir.hardware import Hardware
from autopar.ir.layout import local_shape, stored
from autopar.ir.mesh import of_a_stage
from autopar.ir.options import Options
from autopar.passes.traced import Traced
from autopar.planner.bind import bind, check_graph, is_from_another_tracer
from autopar.planner.by_batch import split_by_batch
from autopar.planner.constraints import Commitments, Constraints
from autopar.planner.plan import Plan
from autopar.planner.reuse import reuse
from autopar.planner.rivals import rivals
from autopar.planner.rows import ranks_sharing_rows
from autopar.planner.search import search, search_or_smallest

log = logging.getLogger("autopar")


@dataclass(frozen=True)
class Room:
    """What other models, and a loss outside this one, leave of a device."""

    cap: int
    between: int = 0
    """The bytes of `cap` that they need between this model's forward and backward passes."""

    def applied_to(self, options: Options, has_backward: bool) -> Options:
        outside = replace(options.outside, between=self.between if has_backward else 0)
        return replace(options, memory=max(1, self.cap), outside=outside)


class Planner:
    """A model's first plan lays its parameters out, and the later ones keep to that. It does not communicate."""

    def __init__(self, settings: Settings, is_dry_run: bool) -> None:
        self._settings, self._is_dry_run = settings, is_dry_run
        self.latest = settings.given
        """The plan that says where the parameters lie. None until that is decided."""
        self.first = settings.given
        """The plan that laid the parameters out, or once there is one, the first that trains."""
        self.resumed: Plan | None = None
        """A checkpoint's, or one that was timed. Its call takes it, if nothing that it depends on has changed."""
        self._first_run: tuple[Plan, Graph] | None = None
        """As `first`, among the plans that a call has had."""
        self._has_given_run = False
        self._earlier = (settings.given,) if settings.given else tuple[Plan, ...]()
        """Those that were stored or searched for, the latest first. Only the first rank knows them all."""
        self._found: tuple[Plan, ...] = ()
        """What the latest `solve` adds to those, if its plan is kept."""

    def stored_for(self, traced: Traced, warns: bool) -> Plan | None:
        """The given plan, if it was made for this very graph. Otherwise `solve` transfers it, or keeps to its layouts.

        Raises PlanError if the plan is another model's: the first call has its inputs and modes, and not its graph.
        """
        if (plan := self._settings.given) is None or traced.own_rows:
            return None
        if plan.model.fingerprint == traced.model.fingerprint:
            self._has_given_run = True
            return plan
        theirs, ours = ((x.inputs, x.model.training, x.model.grad) for x in (plan, traced))
        if theirs == ours and is_from_another_tracer(plan, traced.model, traced.graph):
            log.info("the given plan is from another version of autopar: transferring it to this one's graph")
            return None
        if self._is_dry_run or (theirs == ours and not (self._has_given_run or traced.capture.guards)):
            check_graph(plan, traced.graph)
        if warns and plan.model.grad == traced.model.grad:
            inputs = ", ".join(f"{name} {entry}" for name, entry in traced.inputs.items())
            log.warning(
                "the given plan is for other inputs or modes than (%s): planning again, with its parameter layouts",
                inputs,
            )
        return None

    def solve(
        self, call: ModelCall, traced: Traced, hardware: Hardware, options: Options, room: Room | None = None
    ) -> Plan:
        """A plan for `traced`, the call's graph at given lengths: a resumed run's, an earlier one's, or a new one."""
        within = room.applied_to(options, traced.model.grad) if room else options
        resumed, self._found = self.resumed, ()
        if resumed and not _still_holds(resumed, self._constraints(traced, hardware, within), options):
            resumed = None
        plan = self._solve(call, traced, hardware, within, resumed)
        return replace(plan, options=replace(plan.options, memory=options.memory)) if room else plan

    def _solve(
        self, call: ModelCall, traced: Traced, hardware: Hardware, options: Options, resumed: Plan | None
    ) -> Plan:
        constraints, has_fixed_rows = self._constraints(traced, hardware, options), call.trace().splitter.is_fixed
        is_split = (options.count_of("microbatches") or 1) > 1 or (self.latest and self.latest.stages > 1)
        if is_split and (traced.own_rows or not has_fixed_rows):
            raise PlanError("microbatches and stages need a fixed number of rows, of one length")

        if resumed and resumed.model == traced.model and not traced.own_rows:
            self._found = (resumed,)
            return resumed

        if not traced.model.grad and not options.inference:
            constraints = self._as_for_training(call, constraints, resumed)
            constraints = replace(constraints, resident=_optimizer_bytes(call.state, constraints))
        if traced.own_rows:
            return self._by_batch(traced, constraints)
        if not has_fixed_rows:
            constraints = constraints.with_options(microbatches=1)
        if traced.compaction and self.first:  # at its rates, so that a resumed run finds the same plan
            return self._search(traced, replace(constraints, hardware=self.first.hardware), search)

        for earlier in filter(None, (*self._earlier, resumed)):
            is_token_and_prompt = self._settings.is_decoding and earlier.inputs.keys() != traced.inputs.keys()
            if not is_token_and_prompt and (plan := reuse(earlier, traced, constraints)):
                return plan
        if self._settings.spare and not self.latest:
            sparing = replace(constraints, options=constraints.options.sparing(self._settings.spare, hardware))
            plan = self._search(traced, sparing, search_or_smallest)
        else:
            plan = self._search_within_stages(traced, constraints)
        self._found = (plan,)
        return plan

    def rivals(self, plan: Plan, traced: Traced) -> list[Plan]:
        """Plans that may be faster than this one, within its cap, if the parameters were laid out anew."""
        options = replace(plan.options, memory=plan.predicted.memory_cap)
        constraints = Constraints(self._settings.mesh, plan.hardware, options, self._settings.pins)
        return rivals(plan, constraints, lambda narrowed: self._search(traced, narrowed, search))

    def keep_to(self, plan: Plan, traced: Traced) -> None:
        """Note on every rank that a call has got this plan. One for compact tokens only stands beside another."""
        if traced.compaction:
            return
        self.latest, self._earlier, self._found = plan, (*self._found, *self._earlier), ()
        if not traced.own_rows and _comes_first(plan, self.first):
            self.first = plan
        if not traced.own_rows and _comes_first(plan, self._first_run[0] if self._first_run else None):
            self._first_run = plan, traced.graph

    def ranks_sharing_rows(self, ranks: int) -> int:
        """Among how many of the `ranks` the first plan shares out the rows, or would if their number allowed it."""
        if self._first_run is None or ranks == 1:
            return ranks
        plan, graph = self._first_run
        if plan.pipeline:
            return 1
        if self._settings.options.strategy in ("ddp", "fsdp", "ep"):
            return ranks
        (rows,) = max((entry.shape[:1] for entry in plan.inputs.values()), default=()) or (1,)
        return ranks_sharing_rows(graph, bind(plan, graph), rows)

    def _constraints(self, traced: Traced, hardware: Hardware, options: Options) -> Constraints:
        """The user's, and the latest plan's. A parameter that the script has given another shape is laid out anew."""
        constraints = Constraints(self._settings.mesh, hardware, options, self._settings.pins)
        if self.latest is None:
            return constraints
        constraints, entries = constraints.after(self.latest), self.latest.parameters
        shapes = {node.name: node.type.shape for node in traced.graph.parameters.values()}
        storage = {name: dims for name, dims in constraints.storage.items() if shapes.get(name) == entries[name].shape}
        return replace(constraints, storage=storage)

    def _as_for_training(self, call: ModelCall, constraints: Constraints, resumed: Plan | None) -> Constraints:
        """If the first call only evaluates, the parameters get the layouts that training on it would choose."""
        if self.latest or constraints.devices == 1:
            return constraints
        if resumed:
            return constraints.after(resumed)
        # This call may be one that cannot be differentiated, or larger than any that will be trained on.
        with contextlib.suppress(CaptureError):
            training = call.but(mode=replace(call.mode, grad=True)).trace().planned
            return constraints.after(self._search(training, constraints, search_or_smallest))
        return constraints

    def _by_batch(self, traced: Traced, constraints: Constraints) -> Plan:
        """A plan that splits activations by batch alone, with the parameters laid out as for equal rows."""
        if len(constraints.storage) < len(traced.graph.parameters) or not constraints.committed:
            constraints = constraints.after(self._search_within_stages(replace(traced, own_rows=None), constraints))
        mesh = constraints.mesh
        assert isinstance(mesh, tuple)
        layouts = {name: stored(dims, mesh) for name, dims in constraints.storage.items()}
        sharded = split_by_batch(traced.graph, mesh, traced.batched(constraints.options), layouts)
        return search(traced, replace(constraints, storage={}), sharded.strategies)

    def _search_within_stages(self, traced: Traced, constraints: Constraints) -> Plan:
        """If the planner chose stages that this call cannot run in, it gives them up."""
        try:
            return self._search(traced, constraints, search)
        except CannotSplit as error:
            if constraints.options.count_of("stages") or not constraints.committed:
                raise
            log.warning("autopar: %s. The parameters leave their stages.", error)
            committed = replace(constraints.committed, stages=1, owners={})
            return self._search(traced, replace(constraints, storage={}, committed=committed), search)

    def _search(self, traced: Traced, constraints: Constraints, how: Callable[[Traced, Constraints], Plan]) -> Plan:
        """The result of a search, from the cache on disk if it is there. A dry run's also has baselines."""
        if self._is_dry_run and self._settings.is_decoding:
            return how(traced, constraints)
        if self._is_dry_run:
            return search(traced, constraints, compares=True)
        calls = filter(None, dict.fromkeys(node.call for node in traced.graph.nodes))
        rules = [(rule_of(x).factors, operator_of(x.op).recomputable) for x in calls]  # a script may register its own
        key = traced.model, traced.inputs, rules, constraints, how is search_or_smallest
        return cached("plans", key, lambda: how(traced, constraints).to_json(), Plan.from_json)


def _comes_first(plan: Plan, first: Plan | None) -> bool:
    """Whether a new plan takes the place of the first: if only it trains, or the first is from another tracer."""
    if first is None:
        return True
    return plan.model.grad if plan.model.grad != first.model.grad else plan.model.tracer != first.model.tracer


def _still_holds(plan: Plan, constraints: Constraints, asked: Options) -> bool:
    """Whether a checkpoint's plan is for the options that were `asked` for, and for these devices and layouts."""
    return (
        plan.options == asked
        and plan.peak_memory <= constraints.cap
        and plan.options.outside.between >= constraints.options.outside.between
        and constraints.mesh in (plan.mesh.shape, math.prod(plan.mesh.shape))
        and constraints.storage.items() <= constraints.after(plan).storage.items()
        and (plan.hardware.name, plan.hardware.memory) == (constraints.hardware.name, constraints.hardware.memory)
    )


def _optimizer_bytes(state: State, constraints: Constraints) -> int:
    """The optimizer's state on one device of the fullest stage."""
    committed, options, totals = constraints.committed or Commitments(), constraints.options, Counter[int]()
    offloaded = set(committed.offloaded_state)
    whole = constraints.mesh if isinstance(constraints.mesh, tuple) else (constraints.mesh,)
    mesh = of_a_stage(whole, committed.stages)
    for name, parameter in zip(state.names[: state.parameters], state.tensors, strict=False):
        if parameter.requires_grad and name not in offloaded:
            layout = stored(constraints.storage.get(name, ())[: len(mesh)], mesh)
            elements = math.prod(local_shape(tuple(parameter.shape), layout, mesh))
            totals[committed.owners.get(name, 0)] += int(elements * options.optimizer_bytes(parameter.dtype.itemsize))
    return max(totals.values(), default=0)
