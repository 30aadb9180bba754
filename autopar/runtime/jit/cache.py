"""The cache around the compiler: which program serves a call."""

import gc
import itertools
import logging
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import nn

from autopar.compiler.driver import Compiler
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.hints import TraceHints
from autopar.frontend.omitted import LOGITS
from autopar.frontend.python_state.reads import Reads
from autopar.frontend.python_state.state import State
from autopar.frontend.watch import name_in
from autopar.garbage import collecting_seldom, with_room_for_frames
from autopar.passes.traced import Traced
from autopar.runtime.agreement import Agreement
from autopar.runtime.jit.history import ShapeHistory
from autopar.runtime.jit.output_rows import check_output_rows
from autopar.runtime.jit.policy import ShapePolicy
from autopar.runtime.jit.request import Request
from autopar.runtime.jit.variants import Variant, initial_lengths
from autopar.runtime.replay import Replay, can_record, suits

log = logging.getLogger("autopar")

K = TypeVar("K")
T = TypeVar("T")

MAX_RETRACES = 5
MAX_KEPT = 64
"""Beyond this many variants, the one that has gone unused the longest is dropped."""


class VariantCache:
    """The variants of one model, by the model's state, the kind of call and its shapes.

    Each rank can `find` a variant alone. If any finds none, or another than the rest, all `add` one together.
    """

    def __init__(self, model: nn.Module, compiler: Compiler, agreement: Agreement) -> None:
        self.state = State(model, follows_weakly=False)
        """The model's state at the latest call."""
        self.hints = TraceHints()
        self._states: dict[Reads | None, State] = {}
        """The latest of each set of reads that a trace has had. The most recently used is the last."""
        self._retraces = 0
        self.cause = ""
        """Of the latest trace."""
        self.calm = 0
        """For how many calls in a row the state has been as it was."""
        self.is_trusted = False
        """Whether the caller vouches that nothing has touched the model since the last call."""
        self._model, self._compiler, self._agreement = model, compiler, agreement
        self._policy = ShapePolicy(compiler)
        self._known: dict[tuple[tuple[Hashable, ...], Hashable], list[Variant]] = {}
        """Those under one key differ in their guards. The most recently used is the first."""
        self._histories: dict[tuple[Hashable, ...], ShapeHistory] = {}
        self._history_serials = itertools.count(1)
        self._reported: set[str] = set()
        self._with_rows_checked: set[int] = set()
        self._replays = weakref.WeakSet[Replay]()

    @property
    def _world(self) -> World:
        return self._compiler.world

    def find(self, request: Request, stopped: Sequence[Variant]) -> Variant | None:
        """A variant for the call that no guard has `stopped` in it, and that none would for the same answers."""
        for reads, state in reversed(list(self._states.items())):
            if len(self._states) > 1 and not self._has_traced(reads, request.kind):
                continue  # looking the model over takes milliseconds
            if not (self.is_trusted and state is self.state) and not state.is_current():
                state = self._states[reads] = State(self._model, reads)
            key = (reads, state.key, request.kind)
            at, history = (key, (request.shapes, request.counts)), self._histories.get(key)
            if history:  # under this very key, as comparing it with an equal one takes milliseconds
                _remember(self._histories, key, history)
            for variant in itertools.chain(self._known.get(at, ()), self._dynamic(history, request)):
                if all(variant.traced is not x.traced for x in stopped) and variant.accepts(request.call_hints.answers):
                    self.calm = self.calm + 1 if state is self.state and not variant.traced.capture.effects else 0
                    self.state, self._retraces = _remember(self._states, reads, state), 0
                    return self._keep(at, variant)
        return None

    def refresh(self) -> None:
        """Look the model's state up again, after its parameters have been replaced."""
        self.state = self._states[self.state.reads] = State(self._model, self.state.reads)

    def release_graphs(self) -> None:
        for replay in self._replays:
            replay.release()

    @with_room_for_frames
    @collecting_seldom()
    def add(self, request: Request, stopped: Sequence[Variant]) -> Variant:
        """Trace the call, and compile it unless a program has that very graph."""
        self.calm = 0
        with self._agreement.or_fail():
            traced = request.trace()
            self._check_released(request.state)
        self._agreement.check_same_graph(traced.planned)
        self._warn_if_restless(request.state)
        self.cause = self._cause(request, stopped)
        self.state = _remember(self._states, request.state.reads, request.state)
        self._report(traced)
        self._check_rows(request, stopped)
        variant = None if request.ragged else self._with_same_graph(traced)
        if variant is None:
            variant = self._with_cuda_graph(self._policy.compile(request, self._history(request), stopped), request)
        self.hints = request.call_hints.learned
        self.hints.latest |= traced.capture.answers
        if self.state.weakly_read():  # what the tracer has left must not keep those alive
            gc.collect()
        return self._keep((self._key(request), (request.shapes, request.counts)), variant)

    def _check_released(self, state: State) -> None:
        """Raises if the model now holds only weakly what it held before. An earlier state keeps that alive."""
        for path, item in state.weakly_read().items():
            is_comparable = isinstance(item, nn.Module) or self.state.reads in (None, state.reads)
            if is_comparable and self.state.keeps(item) and not State(self._model, follows_weakly=False).holds(item):
                raise UsageError(
                    f"the model now holds {path.removesuffix('.()')} only weakly, and autopar keeps that object alive"
                    " from an earlier call. Clear the weak reference too, or let the model keep the object."
                )

    def _check_rows(self, request: Request, stopped: Sequence[Variant]) -> None:
        """That may take another trace, so it is left out if only the shapes are new."""
        if (batch := request.batch) is None:
            return
        kind = hash((self._key(request), request.trace().capture.result.data))
        if any(self._world.gather(bool(stopped) or kind not in self._with_rows_checked)):
            self._world.together(lambda: check_output_rows(request, batch))
            self._with_rows_checked.add(kind)

    def _has_traced(self, reads: Reads | None, kind: Hashable) -> bool:
        keys = itertools.chain((key for key, _ in self._known), self._histories)
        return any((key[-1], key[0]) == (kind, reads) for key in keys)

    def _dynamic(self, history: ShapeHistory | None, request: Request) -> Iterator[Variant]:
        for variant in history.variants if history else ():
            if variant.serves(request):
                yield variant.variant_for(request, self._world.rank)

    def _keep(self, at: tuple[tuple[Hashable, ...], Hashable], variant: Variant) -> Variant:
        others = (x for x in self._known.get(at, ()) if x.traced is not variant.traced and x.traced.capture.guards)
        _remember(self._known, at, [variant, *others][:MAX_KEPT])
        return variant

    def _key(self, request: Request) -> tuple[Hashable, ...]:
        return self.state.reads, self.state.key, request.kind

    def _all(self) -> Iterator[Variant]:
        return itertools.chain.from_iterable(self._known.values())

    def _cause(self, request: Request, stopped: Sequence[Variant]) -> str:
        """Why no variant serves a call that has just been traced."""
        keys = [key for key, _ in self._known if key[-1] == request.kind]
        if stopped:
            return "values in a tensor sent the model another way"
        if not keys:
            return "the call had another mode, or other arguments"
        if any(key[1] == request.state.key for key in keys):
            return "the inputs had new shapes"
        return f"{next(iter(request.state.differences(self.state)), 'the model')} had changed"

    def _warn_if_restless(self, state: State) -> None:
        changed = [path for path in state.differences(self.state) if name_in(path) != "training"]
        self._retraces = self._retraces + 1 if changed else 0
        if self._retraces == MAX_RETRACES and self._world.is_first:
            log.warning("autopar: each call is traced anew, as this keeps changing: %s. Make it a tensor.", changed[0])

    def _with_same_graph(self, traced: Traced) -> Variant | None:
        """Calls that differ may still have one graph, as when the model has a setting that it does not read."""
        alike = (v for v in self._all() if not v.planned and v.traced.model == traced.model)
        found = next(alike, None)
        serials = set(self._world.gather(found and found.serial))
        return replace(found, traced=traced, lengths=initial_lengths(traced)) if found and len(serials) == 1 else None

    def _with_cuda_graph(self, variant: Variant, request: Request) -> Variant:
        """On one GPU, the first program for one shape is replayed as a CUDA graph. On any number, each token's is.

        The cap has room for one graph, so the tokens take turns.
        """
        world, capture = self._world, variant.traced.capture
        if not can_record(world) or variant.planned or capture.guards or capture.rebound:
            return variant
        is_due = request.is_repeated or (world.size == 1 and not any(other.replay for other in self._all()))
        if not (is_due and suits(variant.program)):
            return variant
        return replace(variant, replay=Replay(variant.program, self._replays, world))

    def _history(self, request: Request) -> ShapeHistory:
        """The call's history. If the ranks' differ, say as one has changed the config, all start a new one."""
        key, serial = self._key(request), next(self._history_serials)
        alike = [x for (_, _, kind), x in self._histories.items() if kind == request.kind][-1:]
        history = self._histories.get(key) or ShapeHistory(self._world.size, serial, alike[0].seen if alike else ())
        if len(set(self._world.gather((history.serial, tuple(history.seen))))) > 1:
            history = ShapeHistory(self._world.size, serial)
            self._known = {at: v for at, v in self._known.items() if not (v[0].planned and at[0] == key)}
        if not request.is_repeated:
            history.note(request.shapes)
        return _remember(self._histories, key, history)

    def _report(self, traced: Traced) -> None:
        """Warn once that the logits are left out, and of each `forward` that runs in plain PyTorch."""
        if LOGITS in traced.capture.blanked and LOGITS not in self._reported and self._world.is_first:
            self._reported.add(LOGITS)
            log.warning("autopar: while training, these outputs are None: logits. Pass outputs='all' to get them.")
        for call in (guard.call for guard in traced.capture.guards if guard.call and guard.call.function.is_forward):
            if call.function.name not in self._reported and not call.reason.is_optional and self._world.is_first:
                self._reported.add(call.function.name)
                log.warning(
                    "autopar: %s runs whole on every rank, in plain PyTorch, as %s.", call.function.name, call.reason
                )


def _remember(cache: dict[K, T], key: K, item: T) -> T:
    """Put an item last in a cache, and drop the first if there are too many."""
    cache.pop(key, None)
    cache[key] = item
    if len(cache) > MAX_KEPT:
        del cache[next(iter(cache))]
    return item
