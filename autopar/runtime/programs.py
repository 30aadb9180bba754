"""Planning a trace and emitting its program, on all ranks together."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from autopar.analysis.entries import bind
from autopar.analysis.lengths import generalized
from autopar.analysis.rows import with_own_rows
from autopar.codegen.flexible import Library
from autopar.codegen.program import Program
from autopar.errors import AutoparError, CaptureError, InfeasibleError, PlanError
from autopar.frontend.state import State
from autopar.ir.options import Options
from autopar.ir.plan import Plan
from autopar.ir.sizes import Lengths
from autopar.planning import Traced
from autopar.runtime.kernels import choose_kernels
from autopar.runtime.lengths import Family, Shapes
from autopar.runtime.planner import Planner
from autopar.runtime.world import World, join

K = TypeVar("K")
T = TypeVar("T")

MAX_KEPT = 64
"""Beyond this many variants or programs, the one that has gone unused the longest is dropped."""


class Programs:
    def __init__(self, world: World, options: Options, planner: Planner) -> None:
        self.world = self.earlier = world
        """The parameters are in the `earlier` world until the first plan gives the mesh its shape."""
        self.options, self._planner = options, planner
        self._by_fingerprint: dict[str, Program] = {}
        self._library = Library()
        self.serials = itertools.count(1)
        """For what the ranks make together, so that they can tell whether they hold the same."""

    def __contains__(self, traced: Traced) -> bool:
        return traced.model.fingerprint in self._by_fingerprint

    def concrete(self, traced: Traced, state: State, for_training: Callable[[], Traced]) -> Program:
        """`for_training` traces the same call with gradients."""
        program = self._by_fingerprint.pop(traced.model.fingerprint, None)
        if program is None:
            plan = self._plan(traced, state, for_training)
            world, backend = self.world, self.options.backend
            library = self._library if self._alike(traced) else None
            program = world.together(lambda: Program(traced.graph, plan, world.place, world.device, backend, library))
            choose_kernels(program, world, self._alike(traced))
        return remember(self._by_fingerprint, traced.model.fingerprint, program)

    def settle(self, traced: Traced, state: State, for_training: Callable[[], Traced]) -> None:
        """See to it that the mesh's shape and the parameters' layouts are decided."""
        if not self._planner.is_settled:
            self._plan(traced, state, for_training)

    def _plan(self, traced: Traced, state: State, for_training: Callable[[], Traced]) -> Plan:
        plan = self._planner.plan(traced, state, for_training)
        if plan.mesh.shape != self.world.mesh:
            self.earlier, self.world = self.world, join(plan.mesh.shape, self.world.device.type)
        return plan

    def extend(
        self, family: Family, seen: Sequence[Shapes], needed: Sequence[Shapes], state: State, batched: set[int] | None
    ) -> None:
        """Give a family a program for the `needed` shapes, or raise. With `batched` ports, it splits by rows alone."""
        failure: AutoparError = PlanError("no plan holds for all of these lengths")
        for lengths in family.candidates(seen, needed):
            try:
                family.adopt(self._symbolic(family, lengths, state, batched), lengths, next(self.serials))
            except AutoparError as error:
                failure = error
                if not isinstance(error, InfeasibleError):
                    break
            else:
                if all(self.world.gather(all(map(family.serves, needed)))):
                    return
        raise failure

    def _symbolic(self, family: Family, lengths: Lengths, state: State, batched: set[int] | None) -> Program:
        traced, graph, world = family.at(lengths), family.traced.graph, self.world
        if batched is None:
            plan = self._plan(traced, state, lambda: traced)
        else:
            plan = self._planner.plan_by_rows(traced, state, batched)
        decisions = bind(plan, traced.graph)

        def build() -> Program:
            general = generalized(decisions, traced.graph, graph, lengths)
            general = general if batched is None else with_own_rows(graph, general, batched)
            return Program(graph, plan, world.place, world.device, self.options.backend, self._library, general)

        with family.symbols.active():
            program = world.together(lambda: attempted(build))
            attempted(lambda: choose_kernels(program, world, self._alike(traced)))
        return program

    def _alike(self, traced: Traced) -> Program | None:
        return next((each for each in self._by_fingerprint.values() if each.plan.is_in_mode_of(traced.model)), None)


def attempted(work: Callable[[], T]) -> T:
    """Any code may balk at a symbolic size, and in any way. That only means that the lengths must stay numbers."""
    try:
        return work()
    except AutoparError:
        raise
    except Exception as error:
        raise CaptureError(f"the lengths cannot be symbols ({type(error).__name__}: {error})") from error


def remember(cache: dict[K, T], key: K, item: T) -> T:
    cache[key] = item
    if len(cache) > MAX_KEPT:
        del cache[next(iter(cache))]
    return item
