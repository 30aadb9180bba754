"""The cache around the compiler: which program serves a call."""

import contextlib
import itertools
import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeVar

from torch import nn

from autopar.codegen.program import Program
from autopar.distributed.world import World
from autopar.errors import AutoparError, CaptureError, PlanError
from autopar.frontend.data_dependent.guards import Guard
from autopar.frontend.hints import Answer, Key, Lessons
from autopar.frontend.python_state.reads import Reads
from autopar.frontend.python_state.state import State
from autopar.garbage import collecting_seldom
from autopar.ir.graph import Role
from autopar.ir.sizes import Lengths
from autopar.passes.traced import Traced
from autopar.runtime.agreement import Agreement
from autopar.runtime.jit.driver import Driver
from autopar.runtime.jit.lengths import Family, History, as_capture_error, fits
from autopar.runtime.jit.request import Request
from autopar.runtime.local_batch import LocalBatch
from autopar.runtime.replay import Replay, suits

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
    lengths: Lengths | None = None
    """Those that the inputs' shapes give, if the trace has symbols."""
    planned: Lengths | None = None
    """If the program has them too."""
    counts: tuple[int, ...] = ()
    """Of each rank's rows, if it runs on its own."""
    replay: Replay | None = None

    def start(self) -> Lengths | None:
        """For one run, to which the guards add."""
        return self.lengths.given({}) if self.lengths and self.traced.capture.guards else self.lengths

    def passes(self, guard: Guard, answer: Answer, lengths: Lengths | None) -> bool:
        """Whether the trace and the plan hold for this answer, and for those that `lengths` has learnt before."""
        if not guard.takes(answer, lengths):
            return False
        is_last = guard is self.traced.capture.last_guard
        if lengths is None or not (is_last or guard.has_symbols):
            return True
        is_admitted = lengths.symbols.admits(lengths, is_last)
        return is_admitted and (self.planned is None or fits(self.program, self.planned, lengths))

    def accepts(self, answers: Mapping[Key, Answer]) -> bool:
        """Whether it would get as far as a program that stopped after these."""
        lengths, guards = self.start(), self.traced.capture.guards if answers else ()
        return all(
            self.passes(g, answers[g.key], lengths)
            for g in takewhile(lambda g: g.key in answers, filter(_asks, guards))
        )


class Variants:
    """Each rank can `find` a variant alone. If any finds none, or another than the rest, all `add` one together."""

    def __init__(self, model: nn.Module, driver: Driver, agreement: Agreement) -> None:
        self.state = State(model)
        """That of the latest call."""
        self.lessons = Lessons()
        self._states: dict[Reads | None, State] = {}
        """The latest of each set of reads that a trace has had. The most recently used is the last."""
        self._retraces = 0
        self.calm = 0
        """For how many calls in a row the state has been as it was."""
        self.is_trusted = False
        """Whether the caller vouches that nothing has touched the model since the last call."""
        self._model, self._driver, self._agreement = model, driver, agreement
        self._known: dict[tuple[Hashable, Hashable], list[Variant]] = {}
        """Those under one key differ in their guards. The most recently used is the first."""
        self._histories: dict[tuple[Hashable, ...], History] = {}
        self._serials = itertools.count(1)
        self._reported: set[str] = set()

    @property
    def _world(self) -> World:
        return self._driver.planner.world

    def find(self, request: Request, stopped: Sequence[Variant]) -> Variant | None:
        """One that has not `stopped` in this call, and would not for the same answers."""
        for reads, state in reversed(list(self._states.items())):
            if not (self.is_trusted and state is self.state) and not state.is_current():
                state = self._states[reads] = State(self._model, reads)
            key = (reads, state.key, request.kind)
            at, history = (key, (request.shapes, request.counts)), self._histories.get(key)
            members = (self._member(f, request) for f in (history.families if history else ()) if f.serves(request))
            for variant in itertools.chain(self._known.get(at, ()), members):
                if all(variant.traced is not x.traced for x in stopped) and variant.accepts(request.knowledge.answers):
                    self.calm = self.calm + 1 if state is self.state and not variant.traced.capture.effects else 0
                    self.state, self._retraces = _remember(self._states, reads, state), 0
                    return self._keep(at, variant)
        return None

    def refresh(self) -> None:
        """After the model's parameters have been replaced."""
        self.state = self._states[self.state.reads] = State(self._model, self.state.reads)

    @collecting_seldom()
    def add(self, request: Request, stopped: Sequence[Variant]) -> Variant:
        self.calm = 0
        with self._agreement.or_fail():
            traced = request.trace()
        self._agreement.check_same_graph(traced.planned)
        self._warn_if_restless(request.state)
        self.state = _remember(self._states, request.state.reads, request.state)
        self._report(traced)
        if request.ragged:
            variant = self._ragged(request, request.ragged, stopped)
        else:
            variant = self._sharing(traced) or self._for_all_shapes(request, stopped) or self._for_one_shape(request)
        self.lessons = request.knowledge.lessons
        self.lessons.latest |= traced.capture.answers
        return self._keep((self._key(request), (request.shapes, request.counts)), variant)

    def _keep(self, at: tuple[Hashable, Hashable], variant: Variant) -> Variant:
        others = (x for x in self._known.get(at, ()) if x.traced is not variant.traced and x.traced.capture.guards)
        _remember(self._known, at, [variant, *others][:MAX_KEPT])
        return variant

    def _key(self, request: Request) -> tuple[Hashable, ...]:
        return self.state.reads, self.state.key, request.kind

    def _all(self) -> Iterator[Variant]:
        return itertools.chain.from_iterable(self._known.values())

    def _warn_if_restless(self, state: State) -> None:
        self._retraces += 1
        if self._retraces == MAX_RETRACES and self._world.is_first and (changed := state.differences(self.state)):
            log.warning("autopar: each call is traced anew, as this keeps changing: %s. Make it a tensor.", changed[0])

    def _sharing(self, traced: Traced) -> Variant | None:
        """Calls that differ may still have one graph, as when the model has a setting that it does not read."""
        alike = (v for v in self._all() if not v.planned and v.traced.model == traced.model)
        found = next(alike, None)
        serials = set(self._world.gather(found and found.serial))
        return replace(found, traced=traced, lengths=_nothing_read(traced)) if found and len(serials) == 1 else None

    def _for_one_shape(self, request: Request) -> Variant:
        traced, world, lessons = request.trace(), self._world, request.knowledge.lessons
        try:
            with as_capture_error() if traced.reserved else contextlib.nullcontext():
                program = self._driver.compile(request, traced, traced.reserved)
        except (CaptureError, PlanError) as error:
            if traced.reserved is None or self._driver.planner.given:
                raise
            log.info("sizes that depend on values stay numbers: %s", error)
            lessons.bans_symbols = True
            with world.all_or_none():
                (request := request.but()).trace()
            return self._for_one_shape(request)
        is_first = not any(variant.replay for variant in self._all())  # the cap has room for one
        replays = world.place.device == "cuda" and world.size == 1 and is_first and suits(program)
        replay = Replay(program) if replays and not (traced.capture.guards or traced.capture.rebound) else None
        return Variant(traced, program, next(self._serials), _nothing_read(traced), traced.reserved, replay=replay)

    def _for_all_shapes(self, request: Request, stopped: Sequence[Variant]) -> Variant | None:
        """A symbolic program, if the shapes have varied and the model allows one."""
        if request.is_repeated:
            return None
        try:
            return self._extend(self._history(request), request, stopped)
        except AutoparError as error:
            log.debug("this shape gets a program of its own: %s", error)
            return None

    def _ragged(self, request: Request, batch: LocalBatch, stopped: Sequence[Variant]) -> Variant:
        """Only a symbolic program can run at another length on each rank."""
        traced, planner, history = request.trace(), self._driver.planner, self._history(request)
        batch.check([node.type for node in traced.planned.graph.nodes if node.role is Role.OUTPUT])
        if planner.options.strategy == "tp":
            raise batch.refusal("strategy='tp' splits them by feature too")
        if traced.capture.stored:
            raise batch.refusal("the model stores a tensor, which all ranks would have to share")
        planner.lay_out_parameters(request)
        try:
            return self._extend(history, request, stopped)
        except AutoparError as error:
            raise batch.refusal(error) from error

    def _extend(self, history: History, request: Request, stopped: Sequence[Variant]) -> Variant:
        def suits(family: Family) -> bool:
            is_fresh = all(family.traced is not variant.traced for variant in stopped)
            return is_fresh and self._member(family, request).accepts(request.knowledge.answers)

        return self._member(history.extend(request, self._driver, self._serials, suits), request)

    def _history(self, request: Request) -> History:
        """With this call noted. If the ranks' histories differ, say as one changed the config, all start a new one."""
        key, serial = self._key(request), next(self._serials)
        alike = [x for (_, _, kind), x in self._histories.items() if kind == request.kind][-1:]
        history = self._histories.get(key) or History(self._world.size, serial, alike[0].seen if alike else ())
        if len(set(self._world.gather((history.serial, tuple(history.seen))))) > 1:
            history = History(self._world.size, serial)
            self._known = {at: v for at, v in self._known.items() if not (v[0].planned and at[0] == key)}
        history.note(request.shapes)
        return _remember(self._histories, key, history)

    def _member(self, family: Family, request: Request) -> Variant:
        member = family.member(request)
        assert member and family.program
        lengths = member.lengths[self._world.rank if member.counts else 0]
        return Variant(family.traced, family.program, family.serial, lengths, family.planned, member.counts)

    def _report(self, traced: Traced) -> None:
        if (blanked := set(traced.capture.blanked) - self._reported) and self._world.is_first:
            self._reported |= blanked
            names = ", ".join(sorted(blanked))
            log.warning("autopar: while training, these outputs are None: %s. Pass outputs='all' to get them.", names)
        for call in (guard.call for guard in traced.capture.guards if guard.call and guard.call.function.is_forward):
            if call.function.name not in self._reported and not call.reason.is_optional and self._world.is_first:
                self._reported.add(call.function.name)
                log.warning(
                    "autopar: %s runs whole on every rank, in plain PyTorch, as %s.", call.function.name, call.reason
                )


def _asks(guard: Guard) -> bool:
    return not guard.is_loop


def _nothing_read(traced: Traced) -> Lengths | None:
    return Lengths(traced.capture.symbols, {}) if traced.capture.symbols else None


def _remember(cache: dict[K, T], key: K, item: T) -> T:
    cache.pop(key, None)
    cache[key] = item
    if len(cache) > MAX_KEPT:
        del cache[next(iter(cache))]
    return item
