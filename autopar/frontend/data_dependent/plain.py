"""Tracing around a function that runs in plain PyTorch. It becomes one operator, and its backward another.

The tracer tries the function out, to learn what it reads, what it returns and what it costs. A loop is tried on the
meta device. Any other function is tried on known or made-up values, and a guard checks what it returns at every call.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.replaying import surrounding_code
from autopar.errors import CaptureError, UsageError
from autopar.frontend import surface
from autopar.frontend.aliasing import Kept, Sharing
from autopar.frontend.callers import MODEL, Function, running
from autopar.frontend.data_dependent import chance, loops
from autopar.frontend.data_dependent.crossing import Ages, Withheld, are_alike, check_copies
from autopar.frontend.data_dependent.guards import Guard, Guards
from autopar.frontend.data_dependent.invocation import Form, Invocation, Number, Outcome
from autopar.frontend.data_dependent.meter import Cost, Meter
from autopar.frontend.data_dependent.plain_operator import PlainOperator, coarse, outline_of
from autopar.frontend.data_dependent.redirector import Missing
from autopar.frontend.data_dependent.values import Source, made_up, size_hints
from autopar.frontend.devices import HOST, Devices
from autopar.frontend.gradients import is_one_behind_another, runs_users_code, storages_saved_behind
from autopar.frontend.hints import Answer, Escape, Reason, Retrace
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.origin import is_script, is_scripts_class, origin
from autopar.frontend.python_state.effects import fills_a_cache, matters
from autopar.frontend.python_state.messages import silenced
from autopar.frontend.python_state.reads import Reader
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Identity, Parts
from autopar.frontend.watch import APPENDED, CONTENTS, Change, assign
from autopar.ir.sizes import Lengths, hint, is_symbolic, settled

MAX_TRIAL_BYTES = 2**32
MAX_UNROLLED = 2000
"""A loop that cannot be split as a whole stays in the graph, if it has at most this many operators."""


class Refused(BaseException):
    """A function can neither be traced nor run plain."""


@dataclass(frozen=True)
class Surroundings:
    """What a plain function needs of the trace around it."""

    state: State
    fakes: Sequence[Tensor]
    """Of the state's tensors, and then the arguments'."""
    before: State
    """All that the model held before the call."""
    autocast: Autocast
    devices: Devices
    device: torch.device
    """Where functions are tried out."""
    own: Callable[[Tensor], Tensor]
    """The trace's own tensor for one that the model holds."""
    reader: Reader


class Plain:
    def __init__(self, guards: Guards, around: Surroundings) -> None:
        self._guards, self._around, self._hints = guards, around, guards.hints
        self._studies: dict[Hashable, loops.Study] = {}
        self._read_in_backward: list[tuple[Function, Any, Parts]] = []
        self.is_trying = False
        self.sharing: list[Sharing] = []
        self.kept: list[Kept] = []
        self.ages, self._ambience = Ages(around.before, around.reader), _ambience()

    def call(self, function: Function, original: Any, args: Any, kwargs: Any, reason: Reason | None = None) -> Any:
        """In place of `original(*args, **kwargs)`."""
        if self.is_trying or not self._guards.is_open:
            return original(*args, **kwargs)
        frames, reason = running(), reason or self._hints.plain[function]
        key = self._guards.key(frames, function.name)
        try:
            invocation, operands = self._invocation(function, reason, original, args, kwargs)
            if self._guards.selections.are_in(operands):
                self._guards.selections.give_up(f"selected rows go to {function.name}, which cannot be traced")
            told = None if reason is Reason.LOOP else self._guards.told(key)
            if told and told.form:
                invocation = replace(invocation, writes=told.form.written)
            invocation, operands, trial = self._tried(invocation, operands)
        except Exception as error:
            is_broken = reason is Reason.OPAQUE and not isinstance(error, CaptureError)  # it would fail further out too
            outer = () if function is MODEL or is_broken else self._guards.callers(frames)
            if function in self._hints.plain:
                self._hints.decline(function)
            if reason.is_optional or self._hints.run_plain(outer, reason):
                raise Retrace from error
            raise Refused from error
        outcome = trial.outcome if isinstance(trial, loops.Study) else trial[0]
        if outcome.has_hooks or runs_users_code(outcome.results):
            self._read_in_backward.append((function, (args, kwargs), self.ages.taken_apart((args, kwargs))))
        guard = Guard(key, self._guards.callers(frames), (), call=invocation)
        if isinstance(trial, loops.Study):
            return self._loop(guard, operands, trial)
        if trial[2] is Source.GUESSES and not told:
            self._guards.see_guess(frames, key[0])
        return self._once(guard, operands, *trial)

    def end_forward(self) -> None:
        """A function's own backward code has copies of its arguments, which miss what the model has done since."""
        for function, arguments, then in self._read_in_backward:
            if not are_alike(then, self.ages.taken_apart(arguments)):
                raise Escape(f"it changes what it has passed to {function.name}, whose backward pass may read that")

    def _invocation(
        self, function: Function, reason: Reason, original: Any, args: Any, kwargs: Any
    ) -> tuple[Invocation, list[Tensor]]:
        around = self._around
        if _ambience() != self._ambience:
            raise CaptureError(f"{function.name} is called inside a context that the forward pass has entered")
        references = self.ages.taken_apart((args, kwargs)).template.references
        owners = [x for x in (*references, _owner(original)) if isinstance(x, nn.Module)]
        modules = tuple(dict.fromkeys(chain.from_iterable(owner.modules() for owner in owners)))
        pending = list(self._pending(modules)) if function.code or function is MODEL else []
        template, found, copied = self.ages.taken_apart((args, kwargs, [change.new for change in pending]))
        check_copies(copied)
        found = list(map(around.own, found))
        homes = tuple(around.state.every_place.get(id(x)) for x in found)
        homes = tuple(x if x is not None and x < len(around.state.tensors) else None for x in homes)
        tensors = [x for x, place in zip(found, homes, strict=True) if place is None]
        if any(map(surface.attributes, tensors)):
            raise CaptureError(f"{function.name} is passed a tensor that has attributes")
        autocast = replace(around.autocast, dtype=around.autocast.current())
        if reason is Reason.LOOP:
            if autocast.dtype and not autocast.cuda_policy:
                raise CaptureError("a loop is studied on the meta device, where the CPU's autocast does nothing")
            autocast = replace(autocast, cuda_policy=True)
        changed = tuple((change.container, change.key) for change in pending)
        mode = (torch.is_grad_enabled(), autocast, around.devices.home)
        invocation = Invocation(function, reason, original, template, homes, changed, (), (), (), modules, *mode)
        items = [x.item if type(x) is Identity else x for x in references]
        has_containers = any(hasattr(type(x), "__setitem__") for x in items)
        runs_script = function.is_scripts or has_containers or any(map(_is_scripts, (*items, *modules)))
        invocation = replace(invocation, runs_script=runs_script)
        running_modules = modules if function.is_forward else ()
        own = (x for module in running_modules for x in (*module.parameters(False), *module.buffers(False)))
        names = self._hints.needs.get(function, ())
        places = {around.state.every_place[id(x)] for x in own if id(x) in around.state.every_place}
        places |= {place for place, name in enumerate(around.state.names) if name in names}
        places |= {place for place in homes if place is not None}
        return self._with_places(invocation, tensors, sorted(places))

    def _pending(self, modules: Sequence[nn.Module]) -> Iterator[Change]:
        """It withholds what cannot be copied, as a hook's handle, and the tensors that other modules have stored."""
        own = {id(table) for module in modules for table in (vars(module), *_torch.module_tables(module))}
        for change in (x for x in self._around.before.watch.changes() if matters(x) and not fills_a_cache(x)):
            is_far = isinstance(change.container, dict) and "_modules" in change.container
            is_far = (is_far or change.path.endswith("_buffers")) and id(change.container) not in own
            try:
                is_given = not (self.ages.taken_apart(change.new).tensors and is_far)
            except CaptureError:
                is_given = False
            other = Identity(Withheld(change.name))
            is_list = change.key is APPENDED or change.key is CONTENTS
            yield change if is_given else replace(change, new=[other] if is_list else other)

    def _with_places(
        self, invocation: Invocation, tensors: list[Tensor], places: Sequence[int]
    ) -> tuple[Invocation, list[Tensor]]:
        operands = [*tensors, *(self._around.fakes[place] for place in places)]
        is_loop = invocation.reason is Reason.LOOP
        flags = tuple(x.requires_grad for x in operands)
        read_only = tuple(is_loop or isinstance(x, nn.Parameter) for x in operands)
        on_host = frozenset(i for i, x in enumerate(operands) if self._around.devices.is_on_host(x))
        invocation = replace(invocation, places=tuple(places), requires_grad=flags, read_only=read_only)
        return replace(invocation, on_host=on_host), operands

    def _tried(self, invocation: Invocation, operands: list[Tensor]) -> tuple[Invocation, list[Tensor], Any]:
        """With those of the model's tensors added that it turns out to read."""
        state, count = self._around.state, len(operands) - len(invocation.places)
        while True:
            if invocation.reason is Reason.BOOKKEEPING and any(isinstance(x, nn.Parameter) for x in operands):
                raise CaptureError("it reads a parameter")
            before = _marks(self._around.before.watch.changes())
            try:
                trial = (self._study if invocation.reason is Reason.LOOP else self._run)(invocation, operands)
            except Missing as missing:
                places = sorted({*invocation.places, *_alike(state, missing.place)})
                invocation, operands = self._with_places(invocation, operands[:count], places)
                continue
            except UsageError as error:  # a trial has only made-up parameters
                raise CaptureError(str(error)) from None
            if names := [name for name, _ in _marks(self._around.before.watch.changes()) - before]:
                raise CaptureError(f"{invocation.function.name} changes {names[0]}")
            return invocation, operands, trial

    @contextlib.contextmanager
    def _trying(self, device: torch.device) -> Iterator[chance.Chance]:
        self.is_trying = True
        try:
            with _torch.outside_trace(), self._around.reader.resumed(), chance.undone(device) as before:
                yield before
        finally:
            self.is_trying = False

    def _run(self, invocation: Invocation, operands: list[Tensor]) -> tuple[Outcome, Cost, Source]:
        values, device = self._guards.values, self._around.device
        if (
            sum(math.prod(size_hints(x.shape)) * x.dtype.itemsize for x in operands) > MAX_TRIAL_BYTES
            and device.type != "cuda"
        ):
            raise CaptureError(f"{invocation.function.name} must be tried out, and its operands are too large for that")
        source = max([Source.INPUTS, *map(values.source, operands)])
        known = [None if isinstance(x, nn.Parameter) else values.of(x) for x in operands]
        generators: dict[torch.Generator, Tensor] = {}

        def remember(generator: torch.Generator) -> None:
            generators.setdefault(generator, generator.get_state())

        with self._trying(device) as before:
            scales = [0.02 if isinstance(x, nn.Parameter) and x.is_floating_point() else 1 for x in operands]
            real = [made_up(x) * k if y is None else y for x, y, k in zip(operands, known, scales, strict=True)]
            real = [x.to(device, like.dtype) for x, like in zip(real, operands, strict=True)]
            with Meter() as meter:
                outcome = invocation.run(real, device, self._around.state, hint, remember)
            cost, is_random = meter.cost, chance.host_state() != before.host
            for generator, state in generators.items():
                generator.set_state(state)
            self._check_results(invocation, outcome)
        return outcome, cost, Source.GUESSES if is_random or cost.is_random or any(y is None for y in known) else source

    def _study(self, invocation: Invocation, operands: list[Tensor]) -> loops.Study:
        shapes, dtypes = [size_hints(x.shape) for x in operands], [x.dtype for x in operands]
        arguments = invocation.arguments.mapped(hint)
        circumstances = (invocation.requires_grad, invocation.on_host, invocation.autocast)
        key = (invocation.function, arguments, *circumstances, *shapes, *dtypes)
        if key not in self._studies:
            with self._trying(torch.device("cpu")) as before, silenced() as messages:
                study = loops.study(
                    _runner(invocation, self._around.state, hint), shapes, dtypes, self._hints.splits.get(key)
                )
                is_random = chance.host_state() != before.host
            self._check_results(invocation, study.outcome)
            self._studies[key], self._hints.splits[key] = study, study.splits
            form: Form = study.outcome.answer.form
            has_effects = is_random or study.forward.is_random or form.changed or messages.dropped
            if has_effects or Number in form.result.references:
                raise CaptureError("it is not a pure function of tensors")
            if not study.splits and study.forward.kernels <= MAX_UNROLLED:
                raise CaptureError("it cannot be split")
        return self._studies[key]

    def _check_results(self, invocation: Invocation, outcome: Outcome) -> None:
        if any(isinstance(x, _torch.FakeTensor) for x in outcome.results):
            raise CaptureError(f"{invocation.function.name} reads an activation that it is not passed")
        invocation.check_leaves(outcome, self._around.state)

    def _loop(self, guard: Guard, operands: list[Tensor], study: loops.Study) -> Any:
        invocation, form = guard.call, study.outcome.answer.form
        sizes = self._loop_sizes(invocation, operands, study)
        if symbols := self._guards.symbols:
            symbols.require(_LoopCheck(invocation, self._around.state, operands, sizes, study))
        lead, elements = len(operands), max(1, study.outcome.results[0].numel()) if study.outcome.results else 1
        forward = outline_of(invocation.function.name, form.types, lead, study.forward, elements, study.splits)
        backward = outline_of(invocation.function.name, (), lead, study.both, elements, study.splits)
        handle = self._guards.add(guard, Answer(()))
        is_entangled = is_one_behind_another(study.outcome.results)
        results = PlainOperator(handle, sizes, form, forward, backward, True, is_entangled)(*operands)
        return self._result(invocation, form, operands, results, [])

    def _loop_sizes(self, invocation: Invocation, operands: list[Tensor], study: loops.Study) -> list[int]:
        """Symbolic ones are told from constants by a second run, at other lengths."""
        sizes, symbols = list(study.outcome.answer.numbers), self._guards.symbols
        symbolic = [size for x in operands for size in x.shape if is_symbolic(settled(size))]
        if not (symbols and symbolic):
            return sizes
        other = symbols.hints.given({s: 2 * x + 1 + i for i, (s, x) in enumerate(symbols.hints.unknowns.items())})
        with self._trying(torch.device("cpu")):
            shapes, dtypes = [tuple(map(other, x.shape)) for x in operands], [x.dtype for x in operands]
            later = chain.from_iterable(loops.on_meta(_runner(invocation, self._around.state, other), shapes, dtypes))
        known = {(hint(size), other(size)): size for size in symbolic}
        return [a if a == b else known[a, b] for a, b in zip(sizes, later, strict=True)]

    def _once(self, guard: Guard, operands: list[Tensor], outcome: Outcome, cost: Cost, source: Source) -> Any:
        invocation, answer = guard.call, self._guards.told(guard.key) or outcome.answer
        form: Form = answer.form or outcome.answer.form
        answer = answer if answer.form else outcome.answer
        count = form.result.references.count(Number)
        pairs = [self._expect(guard, answer, i, i >= count, operands) for i in range(len(answer.numbers))]
        numbers, sizes = [x for _, x in pairs[:count]], [x for _, x in pairs[count:]]
        given = len(operands) - len(invocation.places)
        lead = max(range(given), key=lambda i: hint(operands[i].numel()), default=None)
        elements = 1 if lead is None else max(1, hint(operands[lead].numel()))
        name = invocation.function.name
        tape = math.ceil(coarse(cost.kept / elements)) * (1 if lead is None else operands[lead].numel())
        forward = outline_of(name, (*form.types, (torch.uint8, 1)), lead, cost, elements)
        total = replace(cost, flops=2 * cost.flops, traffic=2 * cost.traffic, kernels=2 * cost.kernels)
        backward = outline_of(name, (), 0, total, max(1, hint(tape)))
        passed = [x for x in invocation.arguments.references if is_symbolic(x)]
        handle = self._guards.add(replace(guard, expected=tuple(x for x, _ in pairs), form=form), answer)
        sizes += [tape if form.differentiable else 0, *passed]
        operator = PlainOperator(handle, sizes, form, forward, backward, False, is_one_behind_another(outcome.results))
        results = operator(*operands)
        for index, x in enumerate(results):
            self._guards.values.tell(x, outcome.results[index] if form == outcome.answer.form else None, source)
        result = self._result(invocation, form, operands, results, numbers)
        self._note_kept(outcome, operands)
        return result

    def _note_kept(self, outcome: Outcome, operands: list[Tensor]) -> None:
        """Its backward reads copies of the operands. One in a tuple may have reached a custom `Function` itself."""
        saved, position = storages_saved_behind(outcome.results), _next_position()
        pairs = zip(operands, outcome.storages, strict=True)
        self.kept += [Kept(position, _torch.storage_id(x), is_copy=True) for x, storage in pairs if storage in saved]
        with _torch.outside_trace():
            for x, fake in zip(self._around.state.tensors, self._around.fakes, strict=False):
                if type(x) in (Tensor, nn.Parameter) and _torch.storage_id(x) in saved:
                    self.kept.append(Kept(0, _torch.storage_id(fake), is_copy=False))

    def _expect(
        self, guard: Guard, answer: Answer, position: int, is_size: bool, operands: list[Tensor]
    ) -> tuple[Any, Any]:
        """What the guard expects of one number, and what the model gets. A size is taken for an input's, if equal."""
        value, site, hints = answer.numbers[position], (guard.key[0], position), self._hints
        tensors = (*operands, *self._around.fakes[len(self._around.state.tensors) :]) if is_size else ()
        for size in (size for x in tensors for size in x.shape if site not in hints.varying):
            if is_symbolic(settled(size)) and hint(size) == value:
                return settled(size), size
        before = hints.latest.get(guard.key)
        is_open = not is_size and (isinstance(value, float) or guard.call.function.code is None)
        has_changed = before and before.form == answer.form and before.numbers[position] != value
        if is_open or site in hints.varying or (has_changed and self._guards.symbols):
            return self._guards.unknown(value, is_size=is_size or not is_open)
        return value, value

    def _result(
        self, invocation: Invocation, form: Form, operands: list[Tensor], results: Sequence[Tensor], numbers: list[Any]
    ) -> Any:
        """What the function returns, with what else it does done to the trace."""
        devices = self._around.devices
        for index, x in enumerate(results):
            devices.place(x, HOST if index in form.on_host else devices.home)
        rest, remaining = iter(results), iter(numbers)
        tensors = [next(rest) if alias is None else operands[alias] for alias in form.aliases]
        storages = [_torch.storage_id(x) for x in (*operands, *results)]
        for index, new in zip(form.written, rest, strict=True):
            if storages.count(storages[index]) > 1:
                raise Escape(f"{invocation.function.name} cannot be traced, and writes to memory that it gets twice")
            operands[index].copy_(new)
        position = _next_position()
        self.sharing += [Sharing(position, frozenset(storages[i] for i in places)) for places in form.sharing]
        result, values = form.result.mapped(lambda x: next(remaining) if x is Number else x).fill(tensors)
        for (table, name), value in zip(form.changed, values, strict=True):
            assign(invocation.tables[table], name, value)
        return result


class _LoopCheck:
    """Whether the study of a loop holds at other lengths and numbers. At each new one, it runs on the meta device."""

    def __init__(
        self, invocation: Invocation, state: State, operands: list[Tensor], sizes: list[int], study: loops.Study
    ) -> None:
        self._invocation, self._state, self._sites = invocation, state, study.sites
        self._form, self._has_hooks = study.outcome.answer.form, study.outcome.has_hooks
        self._shapes, self._dtypes = [tuple(map(settled, x.shape)) for x in operands], [x.dtype for x in operands]
        self._sizes = list(map(settled, sizes))
        self._varying = list(filter(is_symbolic, chain(map(settled, invocation.arguments.references), *self._shapes)))
        self._known = {size_hints(self._varying): True}

    def __call__(self, lengths: Lengths) -> bool:
        if (key := tuple(map(lengths, self._varying))) not in self._known:
            run = _runner(self._invocation, self._state, lengths)
            shapes, sizes = [tuple(map(lengths, shape)) for shape in self._shapes], list(map(lengths, self._sizes))
            with _torch.outside_trace(), self._state.watch.rewound(), chance.undone(torch.device("cpu")) as before:
                with silenced() as messages:
                    answer = Answer(tuple(sizes), self._form)
                    holds = loops.stays_within(self._sites, self._has_hooks, run, shapes, self._dtypes, answer)
                changes = [x for x in self._state.watch.changes() if x.can_be_undone and not fills_a_cache(x)]
                for change in filter(matters, changes):
                    change.undo()
                    holds = False
                self._known[key] = holds and not messages.dropped and chance.host_state() == before.host
        return self._known[key]


def _ambience() -> list[Any]:
    """What a `with` in the model may have changed for the functions that it calls, other than the modes of a call."""
    code = [x for x in surrounding_code() if not surface.is_ours(type(x))]
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    kernels = [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()]
    kernels += [cuda.math_sdp_enabled(), cudnn.enabled, cudnn.deterministic]
    errors = [np.geterr(), *(each for each in warnings.filters if each[0] == "error")]
    return [*code, *kernels, *errors, _torch.caches_parametrizations()]


def _is_scripts(item: Any) -> bool:
    code = item.__code__ if isinstance(item, FunctionType) else item
    return is_script(code.co_filename) if isinstance(code, CodeType) else is_scripts_class(type(item))


def _next_position() -> int:
    return origin(_torch.GraphBuilder().last_node()).position + 1


def _alike(state: State, place: int) -> list[int]:
    """The tensors that differ from this one only in a number in their names, as those of a list of experts do."""
    patterns = [re.sub(r"\.\d+(?!.*\.\d)", ".", name) for name in state.names]
    return [other for other, pattern in enumerate(patterns) if pattern == patterns[place]]


def _owner(function: Any) -> Any:
    """The module whose method this is."""
    return getattr(function, "__self__", None)


def _runner(invocation: Invocation, state: State, value: Callable[[Any], Any]) -> loops.Run:
    def run(operands: Sequence[Tensor]) -> Outcome:
        with operands[0].device as device:
            return invocation.run(operands, device, state, value)

    return run


def _marks(changes: Sequence[Change]) -> set[tuple[str, Any]]:
    relevant = (change for change in changes if not fills_a_cache(change))
    return {(c.name, tuple(map(id, c.new)) if isinstance(c.new, list) else id(c.new)) for c in relevant}
