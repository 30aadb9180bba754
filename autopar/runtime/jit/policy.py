"""What is compiled for a call that no program serves. The first of these that is not declined is taken:

1. An earlier dynamic-shape variant whose trace holds, planned again for longer inputs.
2. A new one in which each rank runs a number of rows of its own, if the plan is data-parallel and the rows have varied.
3. A new one with a symbol for each size that has varied.
4. A program for this shape alone, in which sizes that depend on values are symbols.
5. A program for this shape alone, in which those are numbers too.

If there is a variant for 1, then 2 and 3 would fare no better, and are skipped. Ranks whose lengths differ have only 1
and 2. A step is declined for a reason that autopar states, which the log has. A fault of the compiler is never one.
"""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from autopar.compiler.driver import Compiler
from autopar.errors import CaptureError, InfeasibleError, NeedsStaticShapes, UsageError
from autopar.ir.graph import Role
from autopar.runtime.jit.dynamic_shapes import DimGroup, DynamicVariant
from autopar.runtime.jit.history import ShapeHistory
from autopar.runtime.jit.request import Request
from autopar.runtime.jit.variants import Variant, initial_lengths
from autopar.runtime.local_batch import LocalBatch

log = logging.getLogger("autopar")

MAX_USELESS_TRACES = 4
"""After this many symbolic traces that served one shape or none, a kind of call gets no more."""


@dataclass(frozen=True)
class Declined:
    """Why a step of the policy gives no program. It is the same on all ranks."""

    reason: str


class ShapePolicy:
    """The steps above, for one model. All ranks follow them together."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._serials = compiler, itertools.count(1)

    def compile(self, request: Request, history: ShapeHistory, stopped: Sequence[Variant]) -> Variant:
        """A variant for the call, other than those that a guard has `stopped` in it."""
        if batch := request.ragged:
            self._prepare_ragged(request, batch)
        found = self._dynamic(request, history, stopped)
        if isinstance(found, Variant):
            return found
        if batch:
            raise batch.refusal(found.reason)
        if len(history.seen) > 1:
            log.info("this shape gets a program of its own: %s", found.reason)
        return self._static(request)

    def _dynamic(self, request: Request, history: ShapeHistory, stopped: Sequence[Variant]) -> Variant | Declined:
        """Steps 1 to 3."""
        compiler, world = self._compiler, self._compiler.world
        if request.is_repeated:
            return Declined("it will be called many times")
        if len(history.seen) == 1:
            return Declined("its shapes have not varied")
        for earlier in history.variants:
            is_usable = earlier.holds_for(request) and all(earlier.traced is not x.traced for x in stopped)
            if is_usable and earlier.variant_for(request, world.rank).accepts(request.call_hints.answers):
                return self._planned(earlier, request, history)
        if request.ragged:
            return self._new(request, history, history.groups(request, has_own_rows=True), world.size)
        sharing = compiler.planner.ranks_sharing_rows(world.size)
        if history.allows_own_rows and sharing == world.size and history.has_varying_rows(request):
            found = self._new(request, history, history.groups(request, has_own_rows=True), world.size)
            if isinstance(found, Variant):
                return found
            log.info("the ranks cannot each run a number of rows of their own: %s", found.reason)
            history.allows_own_rows = False
        return self._new(request, history, history.groups(request, has_own_rows=False, sharing=sharing), 1)

    def _static(self, request: Request) -> Variant:
        """Steps 4 and 5."""
        compiler, traced = self._compiler, request.trace()
        try:
            program = compiler.compile(request, traced.reserved)
        except NeedsStaticShapes as refusal:
            if compiler.settings.given:  # it is for the graph with symbols
                raise
            log.info("sizes that depend on values stay numbers: %s", refusal)
            request.call_hints.learned.bans_symbols = True
            request = request.but()
            traced = compiler.world.together(request.trace)
            program = compiler.compile(request, traced.reserved)
        return Variant(traced, program, next(self._serials), initial_lengths(traced), traced.reserved)

    def _new(self, request: Request, history: ShapeHistory, groups: list[DimGroup], ranks: int) -> Variant | Declined:
        """Trace with a symbol for each of the `groups`, and compile that. Several `ranks` each run their own rows."""
        world = self._compiler.world
        if not groups:
            return Declined("the sizes that have varied are too small to be symbols")
        if history.useless_traces >= MAX_USELESS_TRACES and not request.ragged:
            return Declined(f"{history.useless_traces} symbolic traces have each served one shape at most")
        history.useless_traces += 1
        found = world.together(lambda: _symbolic_trace(groups, request, ranks))
        if declined := next(filter(None, world.gather(found if isinstance(found, Declined) else None)), None):
            return declined
        assert isinstance(found, DynamicVariant)
        return self._planned(found, request, history)

    def _planned(self, variant: DynamicVariant, request: Request, history: ShapeHistory) -> Variant | Declined:
        """Give a symbolic trace a program that serves the call, planned for the longest inputs that fit the cap."""
        world, reason = self._compiler.world, "no plan holds for all of these lengths"
        for lengths in variant.lengths_to_plan(history.seen, request):
            try:
                program = self._compiler.compile(variant.request, lengths)
            except NeedsStaticShapes as refusal:
                return Declined(str(refusal))
            except InfeasibleError as error:
                reason = str(error)
                continue
            variant.adopt(program, lengths, next(self._serials))
            history.add(variant)
            if all(world.gather(variant.serves(request))):
                return variant.variant_for(request, world.rank)
        return Declined(reason)

    def _prepare_ragged(self, request: Request, batch: LocalBatch) -> None:
        """Refuse what ranks of different lengths can never run, and lay the parameters out as if they were equal."""
        compiler, traced = self._compiler, request.trace()
        batch.check([node.type for node in traced.planned.graph.nodes if node.role is Role.OUTPUT])
        if compiler.settings.options.strategy == "tp":
            raise batch.refusal("strategy='tp' splits them by feature too")
        if traced.capture.stored:
            raise batch.refusal("the model stores a tensor, which all ranks would have to share")
        if compiler.planner.latest is None:
            compiler.plan(request.at_its_bounds())


def _symbolic_trace(groups: list[DimGroup], request: Request, ranks: int) -> DynamicVariant | Declined:
    """Trace a call with symbols for its sizes.

    `x.view(-1, 4)` of n elements leaves sizes such as n // (n // 4). A second trace then has a symbol for n / 4.
    """

    def traced(variant: DynamicVariant) -> DynamicVariant | Declined:
        try:
            variant.trace(request)
        except (CaptureError, UsageError) as refusal:
            return Declined(str(refusal))
        return variant if variant.holds_for(request) else Declined("the model does other work at some of these lengths")

    found = traced(first := DynamicVariant(groups, request, ranks))
    return traced(DynamicVariant(coarser, request, ranks)) if (coarser := first.coarser()) else found
