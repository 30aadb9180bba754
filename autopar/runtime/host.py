"""What a running program asks of Python: to check a guard, or to run a function in plain PyTorch."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.distributed.world import World
from autopar.errors import AutoparError, CaptureError, Uncompilable, UsageError
from autopar.frontend.data_dependent.chance import Chance
from autopar.frontend.data_dependent.guards import Guard
from autopar.frontend.data_dependent.invocation import Invocation, Outcome, keeping_nothing
from autopar.frontend.data_dependent.redirector import Missing
from autopar.frontend.gradients import leaves_of
from autopar.frontend.hints import Answer, Escape, Key, Reason, TraceHints
from autopar.frontend.python_state.effects import fills_a_cache, matters
from autopar.frontend.python_state.messages import Messages
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import split
from autopar.frontend.watch import Watch
from autopar.ir.sizes import Lengths
from autopar.runtime.acts import Acts, may_act
from autopar.runtime.jit.variants import Variant
from autopar.runtime.plain_backward import gradients, take_accumulated

log = logging.getLogger("autopar")


class GuardFailure(BaseException):
    """The program's trace does not hold for this call. All ranks stop at one place, with nothing changed."""

    def __init__(self, guard: Guard, misses: Sequence[int] = (), missing: str | None = None) -> None:
        self.guard, self.misses, self.missing = guard, misses, missing


@dataclass
class Attempts:
    """What the programs that were tried for one call have found."""

    may_give_up: bool = False
    """Whether the call may run uncompiled if compiling is not worth it."""
    may_run_uncompiled: bool = False
    """Whether it can at all."""
    act: str = ""
    """What a plain function has done that cannot be undone."""
    answers: dict[Key, Answer] = field(default_factory=dict)
    stopped: list[Variant] = field(default_factory=list)
    failure: GuardFailure | None = None
    chance: Chance | None = None
    """From before the first plain function ran."""
    logs: list[tuple[list[Any], int]] = field(default_factory=list)
    """The lists that the model appends to, with their lengths then."""
    generators: dict[torch.Generator, Tensor] = field(default_factory=dict)
    """The model's own that have drawn, with their states before that."""

    def begin(self, chance: Chance, state: State) -> None:
        """Before a plain function runs."""
        self.chance = self.chance or chance
        self.logs = self.logs or [(log, len(log)) for log in state.logs]

    def check_logs(self) -> None:
        """A tensor that a plain function appends has neither the history nor the memory of the graph's."""
        for log, length in self.logs:
            if len(log) > length and split(log[length:])[1]:
                raise CaptureError("a function that cannot be traced appends a tensor to a list")

    def rewind(self) -> None:
        """Undo what plain functions have done, as the call starts again."""
        if self.chance:
            self.chance.restore()
        for log, length in self.logs:
            del log[length:]
        for generator, state in self.generators.items():
            generator.set_state(state)
        self.logs = []

    def stop(self, variant: Variant, failure: GuardFailure) -> None:
        """Collectives that were started ahead are finished, as torch keeps their buffers until then."""
        log.debug("a program stops in %s", next((each.name for each in failure.guard.callers), "the model"))
        self.stopped.append(variant)
        self.failure, trace = failure, failure.__traceback__
        while trace:
            for x in (x for x in trace.tb_frame.f_locals.values() if type(x) is Tensor):
                _torch.arrived(x)
            trace = trace.tb_next
        failure.__traceback__ = failure.__context__ = None
        self.rewind()
        if self.act:
            raise CaptureError(
                f"the call must start again, as a value has sent the model another way, and {self.act}, which"
                " would then happen twice. Do that outside `forward`."
            )

    def teach(self, hints: TraceHints) -> None:
        """Before a new trace."""
        if (failure := self.failure) is None:
            return
        guard, site = failure.guard, failure.guard.key[0]
        if failure.missing:
            hints.needs[guard.call.function] = hints.needs.get(guard.call.function, frozenset()) | {failure.missing}
        elif guard.call:
            hints.varying.update((site, position) for position in failure.misses)
        elif not guard.is_branch:
            hints.varying.add(site)
        hints.note_surprise(site, self.answers, guard.callers)


def draw_seed(variant: Variant | None) -> int:
    """For a program's random numbers. If it has none, torch's generator is left alone.

    So it is if the program has guards, until they have held. Whichever programs are tried for a call then start from
    one state, and their plain functions draw the same.
    """
    if variant is None or not variant.program.seed_count:
        return 0
    with _torch.without_dispatch_modes():
        return _drawn(torch.default_generator.clone_state() if variant.traced.capture.guards else None)


def use_up_seed(variant: Variant) -> None:
    """After the program has run to its end."""
    if variant.program.seed_count and variant.traced.capture.guards:
        with _torch.without_dispatch_modes():
            _drawn(None)


def _drawn(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


@contextlib.contextmanager
def drawing_alike(world: World, own: Chance) -> Iterator[None]:
    """All ranks draw what the first one does. One whose generators were elsewhere gets its `own` state back."""
    (sums,) = world.sync("running a plain function", own.checksum if world.is_first else 0)
    is_apart = own.checksum != sums[0]
    if world.sync("running a plain function", int(is_apart))[0].differs:
        world.broadcast(own).restore(world.device)
    try:
        yield
    finally:
        if is_apart:
            own.restore()


class Host:
    """For one run of a program."""

    def __init__(self, variant: Variant, state: State, world: World, attempts: Attempts) -> None:
        self._variant, self._state, self._world, self._attempts = variant, state, world, attempts
        self._guards = variant.traced.capture.guards
        self.lengths: Lengths | None = variant.start()
        self._read_in_backward: Watch | None = None
        self._tapes: dict[int, Any] = {}
        self._messages = Messages(is_run=True, is_lasting=state.holds)
        self._cuts: dict[tuple[int, int], frozenset[int]] = {}
        self._has_run = False
        """Whether the forward pass is over. That may itself run inside a backward pass, as under `checkpoint`."""
        self._is_partial = False
        """Whether the running backward pass leaves out some outputs."""
        self._layers: dict[bool, set[int]] = {False: set(), True: set()}
        """The parameters of the layers that may be skipped, by whether they ran."""

    def now(self, item: Any) -> Any:
        """This call's counterpart of an object or a symbol that the trace has."""
        item = self._state.counterpart(self._variant.traced.capture.addresses, item)
        return self.lengths(item) if self.lengths else item

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a pass. What its plain functions print comes out at the end, unless the call starts again."""
        try:
            yield
        except (GuardFailure, Uncompilable):
            self._messages.lines.clear()
            raise
        finally:
            self._has_run = True
            self._messages.emit()

    def end_forward(self, passed: Sequence[Any]) -> None:
        """After the call's effects on Python state, and on the containers that it was `passed`."""
        if names := self._variant.traced.capture.backward_names:
            self._read_in_backward = self._state.watch.narrowed(names)
            for table in (x for x in passed if isinstance(x, dict)):
                for name in names.intersection(dict.keys(table)):
                    if isinstance(dict.get(table, name), int | float | str):  # `ctx` often has a batch's other names
                        self._read_in_backward.entry("an argument", table, name)

    def begin_backward(self, is_partial: bool) -> None:
        self._is_partial = is_partial
        for change in self._read_in_backward.changes() if self._read_in_backward else ():
            raise UsageError(
                f"{change.name} has changed between forward and backward, and the model's own backward code may read"
                " it. Change it before the call, or have `forward` keep it in `ctx`."
            )

    def reached(self, outputs: Sequence[int]) -> frozenset[int]:
        """After a backward pass from these: the ports of the inputs that get a gradient. An idle expert's do not."""
        traced, routes = self._variant.traced, self._variant.traced.capture.routes
        ports = frozenset[int]().union(*(traced.reach[port] for port in outputs))
        if routes and self._variant.program.plan.stages > 1:  # each stage has run only its own functions
            for cuts in self._world.gather(dict(self._cuts)):
                self._note_cuts(cuts)
        if routes and any(self._cuts.values()):
            places = routes.reached(outputs, self._cuts)
            ports = frozenset(port for port in ports if traced.used[port] in places)
        return ports - (self._layers[False] - self._layers[True])

    def _note_cuts(self, cuts: Mapping[tuple[int, int], frozenset[int]]) -> None:
        """A function may run once for each microbatch."""
        self._cuts |= {result: operands & self._cuts.get(result, operands) for result, operands in cuts.items()}

    def guard(self, handle: int, x: Tensor) -> None:
        if self._has_run:  # a nested region runs again
            return
        guard, answers = self._guards[handle], self._attempts.answers
        is_decided = guard.is_branch and guard.key in answers  # rounding must not send a second program back
        self._check(guard, answers[guard.key] if is_decided else Answer(self._agreed(tuple(x.flatten().tolist()))))
        if guard.skip:
            self._layers[answers[guard.key].numbers[0] == guard.skip[0]] |= guard.skip[1]

    def loop(self, handle: int, operands: list[Tensor], shapes: list[list[int]]) -> list[Tensor]:
        call = self._guards[handle].call
        with keeping_nothing():
            results = (self._run_again if self._has_run else self._run)(call, operands).results
        if [list(x.shape) for x in results] != shapes:
            raise RuntimeError(f"{call.function.name} has given other shapes than when it was traced")
        return self._fresh(results)

    def plain(self, handle: int, operands: list[Tensor]) -> list[Tensor]:
        outcome = self._run_together(guard := self._guards[handle], operands)
        self._check(guard, Answer(self._agreed(outcome.answer.numbers), outcome.answer.form))
        tape: Any = torch.empty(0, dtype=torch.uint8, device=self._world.device)
        tape.outcome = outcome  # the plan takes the tensor to be as large as what this keeps
        if self._variant.traced.capture.intermediates.sources:
            self._tapes[handle] = tape
        return [*self._fresh(outcome.results), tape]

    def take_tapes(self) -> dict[int, Any]:
        """By handle, those of the plain functions that have run, if the gradient of an intermediate may need them."""
        tapes, self._tapes = self._tapes, {}
        return tapes

    def backward(self, handle: int, operands: list[Tensor], given: Sequence[int]) -> list[Tensor]:
        guard, kept, tangents = self._guards[handle], operands[: -len(given)], operands[-len(given) :]
        outcome: Outcome = self._run_again(guard.call, kept) if guard.is_loop else kept[0].outcome  # type: ignore[attr-defined]
        pairs = [(outcome.results[i], x) for i, x in zip(given, tangents, strict=True)]
        may_be_none = self._is_partial and len(given) > 1  # a tangent may be zeros that stand for none
        if may_be_none:
            pairs = [(root, x) for root, x in pairs if x.any()]
        pairs = [(root, x) for root, x in pairs if root.requires_grad]
        found = gradients(guard.call.function.name, outcome, self._state, pairs, not guard.is_loop)
        for i, more in (accumulated := take_accumulated(outcome)).items():
            found[i] = more if (direct := found[i]) is None else direct + more
        missed = {i for i, x in found.items() if x is None}
        for result in given:
            if may_be_none:
                behind = set(map(id, leaves_of([outcome.results[result]])))
                missed = {i for i in found if id(outcome.leaves[i]) not in behind and i not in accumulated}
            self._note_cuts({(handle, result): frozenset(missed)})
        return self._fresh([torch.zeros_like(outcome.leaves[i]) if x is None else x for i, x in found.items()])

    def _check(self, guard: Guard, answer: Answer) -> None:
        self._attempts.answers[guard.key] = answer
        misses = guard.misses(answer, self.lengths)
        if not self._variant.passes(guard, answer, self.lengths):
            raise GuardFailure(guard, misses)

    def _agreed(self, numbers: tuple[Any, ...]) -> tuple[Any, ...]:
        """The first rank's, as the others' may have rounded another way."""
        (sums,) = self._world.sync("checking a guard", zlib.crc32(repr(numbers).encode()))
        return self._world.broadcast(numbers) if sums.differs else numbers

    def _run_together(self, guard: Guard, operands: Sequence[Tensor]) -> Outcome:
        """Run a plain function on all ranks. One alone may find that the call cannot go on, as where rank 0 logs."""
        call, world, acts = guard.call, self._world, Acts(self._attempts.may_run_uncompiled)
        is_watched = call.runs_script and may_act(self._variant.traced.capture.reads.script_names)
        outcome: Outcome | None = None
        cause = ""
        try:
            watching = acts.watched() if is_watched else contextlib.nullcontext()
            with self._in_step(call), self._leaving_state(call), self._messages.held_back(on_file=acts.see), watching:
                outcome = self._run(call, operands)
        except Missing as missing:
            raise GuardFailure(guard, missing=self._state.names[missing.place]) from None
        except Uncompilable as error:
            cause = str(error)
        except Exception as error:  # the model may catch it, or have changed its state by now
            if isinstance(error, AutoparError | torch.OutOfMemoryError) or not self._attempts.may_run_uncompiled:
                raise
            cause = f"{call.function.name} raises {type(error).__name__}"
        checksum = outcome.answer.form.checksum if outcome else 0
        forms, stops, has_acted = world.sync(
            "running a plain function", checksum, int(bool(cause)), int(bool(acts.first))
        )
        if outcome is None or True in stops.distinct:
            raise Uncompilable(next(filter(None, world.gather(cause))))
        if True in has_acted.distinct and not self._attempts.act:
            self._attempts.act = f"in {call.function.name} {next(filter(None, world.gather(acts.first)))}"
        if forms.differs:
            raise UsageError(f"{call.function.name} gives other results on different ranks")
        return outcome

    def _run(self, call: Invocation, operands: Sequence[Tensor]) -> Outcome:
        pending = tuple((self.now(container), self.now(key)) for container, key in call.pending)
        call = replace(
            call, original=self.now(call.original), modules=tuple(map(self.now, call.modules)), pending=pending
        )
        try:
            outcome = call.run(operands, self._world.device, self._state, self.now, self._see_generator)
            if call.runs_script and call.reason is not Reason.LOOP:  # it may have taken another branch
                call.check_leaves(outcome, self._state)
                self._attempts.check_logs()
            return outcome
        except (CaptureError, Escape) as error:
            raise Uncompilable(f"{error}, which it did not do when it was traced") from None

    def _run_again(self, call: Invocation, operands: Sequence[Tensor]) -> Outcome:
        """In backward, with Python's state as the forward pass had it. The script may have called `eval()` since."""
        with self._state.watch.rewound():
            return self._run(call, operands)

    def _see_generator(self, generator: torch.Generator) -> None:
        self._attempts.generators.setdefault(generator, state := generator.get_state())
        if self._world.sync("drawing", zlib.crc32(state.numpy().tobytes()))[0].differs:
            raise UsageError("the model draws from a torch.Generator of its own, and the ranks must seed that alike")

    @contextlib.contextmanager
    def _in_step(self, call: Invocation) -> Iterator[None]:
        if call.reason is Reason.COUNTER:
            yield
            return
        own = Chance.now(self._world.device)
        self._attempts.begin(own, self._state)
        with drawing_alike(self._world, own):
            yield

    @contextlib.contextmanager
    def _leaving_state(self, call: Invocation) -> Iterator[None]:
        """The script's function may take a branch that its trial did not, and change what the graph depends on."""
        watch, is_scripts = self._state.watch, call.runs_script
        is_watched = is_scripts and self._state.named_by_script.is_unchanged()  # another thread's change must stay
        try:
            yield
        finally:
            found = watch.changes() if is_watched and not watch.is_unchanged() else []
            if changes := [x for x in found if x.can_be_undone and matters(x) and not fills_a_cache(x)]:
                for change in changes:
                    change.undo()
                raise Uncompilable(
                    f"{call.function.name} changes {changes[0].name}, which it did not when it was traced"
                )

    def _fresh(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The program may write over them."""
        return [x.detach().to(self._world.device, copy=True, memory_format=torch.contiguous_format) for x in tensors]
