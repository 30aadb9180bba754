"""The cache around the compiler: which program serves a call."""

import itertools
import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import nn

from autopar.codegen.program import Program
from autopar.errors import AutoparError
from autopar.frontend.state import State
from autopar.ir.graph import Role
from autopar.ir.sizes import Lengths
from autopar.planning.tracing import Traced
from autopar.runtime.agreement import Agreement
from autopar.runtime.jit.driver import Driver
from autopar.runtime.jit.lengths import Family, History
from autopar.runtime.jit.request import Request
from autopar.runtime.local_batch import LocalBatch, Shapes
from autopar.runtime.replay import Replay, suits
from autopar.runtime.world import World

log = logging.getLogger("autopar")

K = TypeVar("K")
T = TypeVar("T")

MAX_KEPT = 64
"""Beyond this many variants, the one that has gone unused the longest is dropped."""


@dataclass(frozen=True)
class Variant:
    """A program, with the trace that says how to feed it for one kind of call."""

    traced: Traced
    program: Program
    serial: int
    """Equal on all ranks for programs that they compiled together."""
    lengths: Sequence[Lengths] = ()
    """One, if the program is symbolic."""
    replay: Replay | None = None


class Variants:
    """Each rank can `find` a variant alone. If any finds none, or another than the rest, all `add` one together."""

    def __init__(self, model: nn.Module, driver: Driver, agreement: Agreement) -> None:
        self.state = State(model)
        self._model, self._driver, self._agreement = model, driver, agreement
        self._known: dict[tuple[Hashable, tuple[Shapes, ...]], Variant] = {}
        self._histories: dict[Hashable, History] = {}
        self._serials = itertools.count(1)
        self._reported: set[str] = set()

    @property
    def _world(self) -> World:
        return self._driver.planner.world

    def find(self, request: Request) -> Variant | None:
        if not self.state.is_current():
            self.state = State(self._model)
        key = self._key(request)
        variant = self._known.get((key, request.shapes))
        if variant is None and key in self._histories and (family := self._histories[key].serving(request.shapes)):
            variant = self._member(family, request)
        return variant and _remember(self._known, (key, request.shapes), variant)

    def add(self, request: Request) -> Variant:
        with self._agreement.or_fail():
            traced = request.trace()
        self._agreement.check_same_graph(traced)
        self.state = request.state
        self._report(traced)
        if request.ragged:
            variant = self._ragged(request, request.ragged)
        else:
            variant = self._sharing(traced) or self._for_all_lengths(request) or self._for_one_shape(request)
        return _remember(self._known, (self._key(request), request.shapes), variant)

    def _key(self, request: Request) -> Hashable:
        return self.state.key, request.kind

    def _sharing(self, traced: Traced) -> Variant | None:
        """Calls that differ may still have one graph, as when the model has a setting that it does not read."""
        alike = (v for v in self._known.values() if not v.lengths and v.traced.model == traced.model)
        found = next(alike, None)
        serials = set(self._world.gather(found and found.serial))
        return replace(found, traced=traced) if found and len(serials) == 1 else None

    def _for_one_shape(self, request: Request) -> Variant:
        program, world = self._driver.compile(request), self._world
        is_first = not any(variant.replay for variant in self._known.values())  # the cap has room for one
        replays = world.place.device == "cuda" and world.size == 1 and is_first and suits(program)
        return Variant(request.trace(), program, next(self._serials), replay=Replay(program) if replays else None)

    def _for_all_lengths(self, request: Request) -> Variant | None:
        """A symbolic program, if the lengths have varied and the model allows one."""
        history = self._history(request)
        if not history.admitting(request.shapes) and not history.is_worth_a_trace(*request.shapes):
            return None
        try:
            return self._member(history.extend(request, self._driver, self._serials), request)
        except AutoparError as error:
            log.info("this length gets a program of its own: %s", error)
            return None

    def _ragged(self, request: Request, batch: LocalBatch) -> Variant:
        """Only a symbolic program can run at another length on each rank."""
        traced, planner, history = request.trace(), self._driver.planner, self._history(request)
        batch.check([node.type for node in traced.graph.nodes if node.role is Role.OUTPUT])
        if planner.options.strategy == "tp":
            raise batch.refusal("strategy='tp' splits them by feature too")
        if traced.capture.stores:
            raise batch.refusal("the model stores a tensor, which all ranks would have to share")
        planner.lay_out_parameters(request)
        try:
            return self._member(history.extend(request, self._driver, self._serials), request)
        except AutoparError as error:
            raise batch.refusal(error) from error

    def _history(self, request: Request) -> History:
        """With this call noted. If the ranks' histories differ, say as one changed the config, all start a new one."""
        key, fresh = self._key(request), History(self._world.size, next(self._serials))
        history = self._histories.get(key, fresh)
        if len(set(self._world.gather(history.serial))) > 1:
            history, self._known = fresh, {at: v for at, v in self._known.items() if not (v.lengths and at[0] == key)}
        history.note(request.shapes)
        return _remember(self._histories, key, history)

    def _member(self, family: Family, request: Request) -> Variant:
        lengths = family.lengths(request.shapes[self._world.rank if request.ragged else 0])
        assert lengths and family.program
        return Variant(family.viewed(lengths), family.program, family.serial, [lengths])

    def _report(self, traced: Traced) -> None:
        if (blanked := set(traced.capture.blanked) - self._reported) and self._world.is_first:
            self._reported |= blanked
            names = ", ".join(sorted(blanked))
            log.warning("autopar: while training, these outputs are None: %s. Pass outputs='all' to get them.", names)


def _remember(cache: dict[K, T], key: K, item: T) -> T:
    cache.pop(key, None)
    cache[key] = item
    if len(cache) > MAX_KEPT:
        del cache[next(iter(cache))]
    return item
