"""The cache around the compiler: which program serves a call."""

import itertools
import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor, nn

from autopar.codegen.program import Program
from autopar.errors import AutoparError
from autopar.frontend.reads import Reads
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

MAX_RETRACES = 5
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
        """That of the latest call."""
        self._states: dict[Reads | None, State] = {}
        """The latest of each set of reads that a trace has had. The most recently used is the last."""
        self._retraces = 0
        self._model, self._driver, self._agreement = model, driver, agreement
        self._known: dict[tuple[Hashable, tuple[Shapes, ...]], list[Variant]] = {}
        """Those under one key differ in their guards on values."""
        self._histories: dict[Hashable, History] = {}
        self._serials = itertools.count(1)
        self._reported: set[str] = set()

    @property
    def _world(self) -> World:
        return self._driver.planner.world

    def find(self, request: Request, tensors: Sequence[Tensor]) -> Variant | None:
        """`tensors` are the call's own, for the guards on values."""
        for reads, state in reversed(list(self._states.items())):
            if not state.is_current():
                state = self._states[reads] = State(self._model, reads)
            key = (reads, state.key, request.kind)
            known = self._known.get((key, request.shapes), [])
            variant = next(
                (v for v in known if all(g.holds([*state.tensors, *tensors]) for g in v.traced.capture.guards)), None
            )
            if variant is None and key in self._histories and (family := self._histories[key].serving(request.shapes)):
                known = [variant := self._member(family, request)]
            if variant:
                self.state, self._retraces = _remember(self._states, reads, state), 0
                _remember(self._known, (key, request.shapes), known)
                return variant
        return None

    def refresh(self) -> None:
        """After the model's parameters have been replaced."""
        self.state = self._states[self.state.reads] = State(self._model, self.state.reads)

    def add(self, request: Request) -> Variant:
        with self._agreement.or_fail():
            traced = request.trace()
        self._agreement.check_same_graph(traced)
        self._warn_if_restless(request.state)
        self.state = _remember(self._states, request.state.reads, request.state)
        self._report(traced)
        if request.ragged:
            variant = self._ragged(request, request.ragged)
        else:
            variant = self._sharing(traced) or self._for_all_lengths(request) or self._for_one_shape(request)
        at = self._key(request), request.shapes
        others = self._known.get(at, [])[: MAX_KEPT - 1] if traced.capture.guards else []
        _remember(self._known, at, [variant, *others])
        return variant

    def _key(self, request: Request) -> Hashable:
        return self.state.reads, self.state.key, request.kind

    def _all(self) -> Iterator[Variant]:
        return itertools.chain.from_iterable(self._known.values())

    def _warn_if_restless(self, state: State) -> None:
        self._retraces += 1
        if self._retraces == MAX_RETRACES and self._world.is_first and (changed := state.differences(self.state)):
            log.warning("autopar: each call is traced anew, as this keeps changing: %s. Make it a tensor.", changed[0])

    def _sharing(self, traced: Traced) -> Variant | None:
        """Calls that differ may still have one graph, as when the model has a setting that it does not read."""
        alike = (v for v in self._all() if not v.lengths and v.traced.model == traced.model)
        found = next(alike, None)
        serials = set(self._world.gather(found and found.serial))
        return replace(found, traced=traced) if found and len(serials) == 1 else None

    def _for_one_shape(self, request: Request) -> Variant:
        program, world = self._driver.compile(request), self._world
        is_first = not any(variant.replay for variant in self._all())  # the cap has room for one
        replays = world.place.device == "cuda" and world.size == 1 and is_first and suits(program)
        return Variant(request.trace(), program, next(self._serials), replay=Replay(program) if replays else None)

    def _for_all_lengths(self, request: Request) -> Variant | None:
        """A symbolic program, if the lengths have varied and the model allows one."""
        history = self._history(request)
        if request.trace().capture.guards:
            return None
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
        if traced.capture.stored:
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
            history, self._known = (
                fresh,
                {at: v for at, v in self._known.items() if not (v[0].lengths and at[0] == key)},
            )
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
