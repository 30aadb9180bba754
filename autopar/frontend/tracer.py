"""One attempt to trace a model's forward pass together with its backward, on fake CPU tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend import aliasing, intermediates, surface
from autopar.frontend.blocks.reuse import Blocks
from autopar.frontend.callers import MODEL, Function, replaced, running
from autopar.frontend.captured import Capture, Mode
from autopar.frontend.data_dependent import chance, text
from autopar.frontend.data_dependent.branches import count_other_branches
from autopar.frontend.data_dependent.guards import Guards
from autopar.frontend.data_dependent.plain import Plain, Surroundings
from autopar.frontend.data_dependent.selected.collapse import collapse_selections
from autopar.frontend.data_dependent.skips import Skips
from autopar.frontend.data_dependent.values import Values
from autopar.frontend.devices import HOST, Devices, Showing
from autopar.frontend.filling import Filler
from autopar.frontend.functionalize import functionalize
from autopar.frontend.gradients import differentiate, runs_users_code, storages_saved_behind
from autopar.frontend.hints import CallHints, Escape, Reason, Retrace
from autopar.frontend.input_aliasing import InputAliasing
from autopar.frontend.intercept import Interceptor
from autopar.frontend.learning import learn_from, learn_unread_lookups
from autopar.frontend.lowerings import recurrent
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.lowerings.functional import DECOMPOSITIONS
from autopar.frontend.origin import Recorder, is_users
from autopar.frontend.oversight import Oversight
from autopar.frontend.pretence import devices_of, pretending, real_device
from autopar.frontend.python_state import memoized
from autopar.frontend.python_state.effects import Effect, assignments_seen, effect_of, fills_a_cache, matters
from autopar.frontend.python_state.identities import (
    Passed,
    check_callables,
    check_no_fakes,
    check_no_ids,
    held_by,
    stored_by,
)
from autopar.frontend.python_state.messages import Messages
from autopar.frontend.python_state.reads import Reader
from autopar.frontend.python_state.state import State
from autopar.frontend.python_state.undoing import refusing_changes, reordered, undoing
from autopar.frontend.recomputed import same_if_run_again
from autopar.frontend.reentrant import Reentrant
from autopar.frontend.results import Given, Updates, check_copies, check_outputs, keep_result
from autopar.frontend.routes import find_routes
from autopar.frontend.stand_ins import StandIns
from autopar.frontend.structure import Arguments
from autopar.frontend.views import find_expanded, find_orders, find_views, shared_bases
from autopar.frontend.watch import MISSING, Change, Watch, assign
from autopar.integrations.torchao import is_torchaos
from autopar.integrations.transformers import experts as transformers_experts
from autopar.integrations.transformers.scans import Scans
from autopar.ir.sizes import Symbols, fake_mode, is_same, symbols_of

_CONSTANTS = (type(None), int, float, str, torch.Size, torch.dtype, FunctionType, BuiltinFunctionType)


class Conversion(BaseException):
    """The forward pass gives a module another dtype, which must happen to the real one."""

    def __init__(self, module: nn.Module, dtypes: dict[torch.dtype, torch.dtype]) -> None:
        self.module, self.dtypes = module, dtypes


class Tracer:
    """It leaves Python state, and the random generators, as they were."""

    _plain: Plain
    _watch: Watch
    _given: Given
    _blocks: Blocks
    _interceptor: Interceptor
    _arrays: list[np.ndarray]
    """Those that the model can reach."""
    _has_own_backward: bool
    """Whether the model's own code may run in backward."""
    _checked: set[int] | None
    """If so, the storages whose versions autograd checks then."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        state: State,
        arguments: Arguments,
        mode: Mode,
        call_hints: CallHints,
    ) -> None:
        self._model, self._forward, self._state, self._arguments, self._mode = model, forward, state, arguments, mode
        self._call_hints, self._hints = call_hints, call_hints.learned
        symbols = symbols_in(arguments.tensors) or (Symbols() if self._hints.has_symbols else None)
        self.guards = Guards(model, call_hints, symbols)
        self._messages = Messages()
        self._caches: Sequence[Any] = ()
        """The memoized functions that the model can reach."""
        self._assigned: dict[tuple[int, str], nn.Module] = {}
        self.has_acted = False
        """After an error: whether the forward pass had changed anything by then."""
        self._captured = Capture([*state.names, *arguments.names], state.parameters, symbols)

    def run(self) -> Capture:
        captured, real = self._captured, [*self._state.tensors, *self._arguments.tensors]
        with (
            self.guards.frame_keys,
            self.guards.selections.tentatively(),
            torch.inference_mode(False),
            torch.set_grad_enabled(self._mode.grad),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            _torch.without_dispatch_modes(),
            _torch.without_saved_tensors_hooks(),
            _torch.checkpointing_ignored(self._checkpointed, self._call_reentrant),
            _torch.conversions_seen(self._see_conversion),
            _torch.view_replay(),
            _torch.lists_seen(),
            pretending(self._mode.home),
            self._with_plain_functions(),
            self._with_routed_experts(),
            self._with_scans(),
            self._with_text(),
            Autocast().entered(),
            chance.undone(torch.device("cpu"), chance.UNLIKELY_SEED) as before,
        ):
            mode = fake_mode(captured.symbols)
            fakes = _make_fakes(real, captured.names, mode)
            module = _torch.trace(self._step, fakes, DECOMPOSITIONS | self.guards.decompositions(), mode)
            self._blocks.close(module)
            has_dynamic_inputs = bool(symbols_in(self._arguments.tensors))
            learn_from(module, captured, self.guards, self._interceptor.failure, before, has_dynamic_inputs)
            aliasing.check_rebinding(module.graph)
            aliasing.check_backward(module.graph)
            aliasing.check_sharing(module.graph, self._plain.sharing, fakes[: len(self._state.tensors)])
            aliasing.check_kept(module.graph, self._plain.kept, self._interceptor.through_data)
            inputs = InputAliasing(captured, module.graph, fakes, len(self._state.tensors), self._interceptor)
            inputs.check_rereads(self._has_own_backward)
            inputs.note(self._checked)
            aliasing.copy_arrays(module, self._arrays)
            if captured.symbols:
                captured.symbols.simplify()
            captured.module = functionalize(module)
            self._blocks.expand(captured.module)
            if self._interceptor.attentions:
                self._interceptor.attentions.check_unread(captured.module.graph)
            learn_unread_lookups(captured.module.graph, self.guards)
            captured.intermediates.take_gradients(captured.module)
            if self.guards.selections.loops:
                collapse_selections(captured.module)
        self._blocks.report()
        captured.guards, captured.answers = self.guards.found, self.guards.answers
        return captured

    def _step(self, *inputs: Tensor) -> list[Tensor | None]:
        captured, state, arguments, mode = self._captured, self._state, self._arguments, self._mode
        real = [*state.tensors, *(self._call_hints.arguments or arguments.tensors)]
        self.guards.values = Values(inputs, real, state.parameters, len(state.tensors))
        recorder, stand_ins = Recorder(self._model), StandIns(state, inputs)
        devices, device = devices_of(inputs, state, arguments, mode), real_device(state, arguments, mode)
        is_for_real = device == mode.home and not any(x.is_meta for x in state.tensors)
        filler = Filler(devices, device, mode.autocast, inputs, is_for_real)
        with self._substituted(inputs), undoing(before := State(self._model)), self._overseen(before, filler) as reader:
            before.walk_passed(arguments.references)
            self._watch, self._caches = before.watch, before.caches
            self._interceptor = interceptor = Interceptor(
                inputs, stand_ins, mode.autocast, mode.device, devices, reader, recorder, self.guards
            )
            around = Surroundings(state, inputs, before, mode.autocast, devices, device, interceptor.own, reader)
            self._plain = interceptor.plain = plain = Plain(self.guards, around)
            interceptor.messages = self._messages
            interceptor.skips = skips = Skips(self._model, state, self.guards)
            self._blocks = interceptor.blocks = blocks = Blocks(self._model, inputs, recorder, self.guards, reader)
            with skips.gating() if self._hints.skips else contextlib.nullcontext(), recorder.forward(blocks):
                self._read_counters(plain, before)
                args, kwargs = arguments.fill(arguments.shared(inputs[len(state.tensors) :]))
                self._given = passed = Given(arguments, args, kwargs)
                forward = self._forward
                if MODEL in self._hints.plain:
                    forward = functools.partial(_run_plain, plain, self._model, forward)
                seeing = self._seeing_changes(before.watch)
                with seeing, blocks.forward(), mode.autocast.entered(), interceptor, reader.reading():
                    result = _run_model(forward, args, kwargs)
                    plain.end_forward()
                updates = Updates(passed.edits(), self._rewritten(inputs))
                self._note_marks(inputs, before.watch)
                self._check_rest(before, reader)
                changes = before.watch.changes()
                outputs = keep_result(captured, result, updates, held_by(before, changes) | passed.references, mode)
                outputs += self._keep_effects(changes, before, inputs, passed.references)
                check_callables(captured.result.references, before)
                recurrent.check_result(captured.result, mode.device)
                stored = (x.template or x.change.new for x in captured.effects if not x.is_message)
                check_no_fakes([captured.result, *stored, *(x.change.key for x in captured.effects)], before)
                self._keep_reassignments(changes, before, reader)
                outputs, returned = list(map(interceptor.own, outputs)), len(outputs) - captured.stored
                bases = shared_bases(outputs, inputs, returned)
                outputs[returned:returned] = [base.tensor for base in bases if base.has_rows]
                outputs += (last := [base.tensor for base in bases if not base.has_rows])
                captured.bases = len(last)
            self.guards.is_open = self._messages.is_open = False
            if interceptor.has_bypassed(outputs):
                self._ban_patterns()
            self._note_derivatives(inputs, recorder, reader)
            check_outputs(outputs, {*map(id, inputs), *map(id, interceptor.libraries_leaves)})
            has_hooks = self._hints.bans_patterns or interceptor.has_saved_through_hooks
            self._has_own_backward = has_hooks or runs_users_code(outputs)
            captured.fetched = frozenset(port for port, x in enumerate(outputs) if devices.is_on_host(x))
            captured.intermediates = intermediates.find(outputs)
            captured.routes = find_routes(outputs, inputs) if self.guards.found else None
            captured.views = find_views(outputs, inputs, bases, captured.intermediates.ports, self._hints.bans_patterns)
            captured.orders = find_orders(outputs)
            captured.expanded = find_expanded(outputs)
            self._checked = storages_saved_behind(outputs) if self._has_own_backward else None
            made = dict(zip(captured.names, inputs, strict=True)) | {"its arguments or result": (args, kwargs, result)}
            with blocks.backward(outputs), self._in_backward(before, made), reader.collecting() as names:
                gradients = differentiate(outputs, inputs, captured.reach, captured.intermediates.ports)
            captured.backward_names = frozenset(names)
            self._arrays = [x for x in before.objects.values() if isinstance(x, np.ndarray)] + passed.arrays
        count_other_branches(self._model, reader, [guard.call for guard in self.guards.found if guard.call])
        reads = reader.reads(arguments.references)
        captured.reads = replace(reads, counters=frozenset(self._hints.counters))
        return [*outputs, *gradients]

    @contextlib.contextmanager
    def _in_backward(self, before: State, made: Mapping[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._has_own_backward:
                stack.enter_context(refusing_changes(before, made))
                stack.enter_context(self._interceptor.in_backward())
                stack.enter_context(self._interceptor.reader.reading())
            yield

    @contextlib.contextmanager
    def _with_text(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            is_trial, is_once = lambda: self._plain.is_trying, lambda: memoized.is_filling(self._caches)
            stack.enter_context(self._messages.held_back(is_trial, text.is_inside_output, is_once))
            if self._captured.symbols:
                stack.enter_context(text.symbols_as_numbers(self._messages.field))
            yield

    @contextlib.contextmanager
    def _seeing_changes(self, watch: Watch) -> Iterator[None]:
        """Around the forward pass: notes what it assigns, and if it raises, whether it has changed anything."""

        def see(module: nn.Module, name: str) -> None:
            if not self._plain.is_trying:
                self._assigned[id(vars(module)), name] = module

        try:
            with assignments_seen(see), self._plain.ages.seeing_modules():
                yield
        except Exception:
            changes = (change for change in watch.changes() if matters(change) and not fills_a_cache(change))
            self.has_acted = any(changes) or bool(self._messages.lines or self.guards.values.writes_to_state())
            raise

    def _check_rest(self, before: State, reader: Reader) -> None:
        """After the forward pass: what no effect repeats must be as it was."""
        if torch.is_grad_enabled() != self._mode.grad:
            raise Escape("it leaves the grad mode changed")
        for path, _, _ in reordered(before):
            raise Escape(f"it changes the order of {path}")
        if self._interceptor.reentrant.has_run and "is_grad_enabled" in reader.reads(()).script_names:
            raise Escape("it may ask for the grad mode under a reentrant `checkpoint`, which runs once in each")

    def _note_derivatives(self, inputs: Sequence[Tensor], recorder: Recorder, reader: Reader) -> None:
        """After the forward pass. A model that runs plain as a whole may have differentiated by any input."""
        seen, captured = self._interceptor, self._captured
        if recorder.derivatives > seen.derivatives:
            raise Escape("it takes a gradient out of the tracer's sight, as a TorchScript function does")
        is_unseen = MODEL in self._hints.plain and "grad" in reader.reads(()).names

        def places(tensors: Sequence[Tensor]) -> list[int]:
            ids = set(map(id, tensors))
            return [place for place, x in enumerate(inputs) if id(x) in ids or (is_unseen and x.requires_grad)]

        captured.asks_for_grad = seen.has_asked_for_grad
        captured.differentiated = places(seen.differentiated)
        captured.behind_derivatives = places(seen.behind_derivatives)

    def _keep_effects(
        self, changes: Sequence[Change], before: State, inputs: Sequence[Tensor], passed: Mapping[int, Passed]
    ) -> list[Tensor]:
        """Returns the tensors that the effects store."""
        places = {id(x): place for place, x in enumerate(inputs[: len(self._state.tensors)])}
        old, found = held_by(before, ()), []
        stand_ins = {*map(id, inputs), *passed} - old.keys()
        for change in filter(matters, changes):
            found.append(effect_of(change, places, old, passed))
            check_no_ids([change.key, change.new], stand_ins, before)
            if found[-1][0].template:
                check_copies(change.new, old)
            if found[-1][0].template or found[-1][0].fresh:
                old = stored_by([change]) | old
        self._messages.refuse_leaks([self._captured.result, *(change.new for change in changes)])
        if self._messages.lines:
            found.append(self._messages.effect())
        self._captured.effects += [effect for effect, _ in found]
        return [x for _, tensors in found for x in tensors]

    def _keep_reassignments(self, changes: Sequence[Change], before: State, reader: Reader) -> None:
        """A constant is assigned again after each call. Any other value must still be there, as if it was read."""
        changed = {(id(change.container), change.key) for change in changes}
        paths = {id(container): path for path, container in before.watch.containers.items()}
        for (key, name), module in self._assigned.items():
            table = vars(module)
            if (key, name) in changed or key not in paths or name not in table or reader.has_read(module, name):
                continue
            if isinstance(item := table[name], _CONSTANTS) and name != "training":
                self._captured.reassignments.append(Effect(Change(paths[key], table, name, item, item)))
            else:
                reader.count_as_read(module, name)

    @contextlib.contextmanager
    def _substituted(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        with self._state.substituted(inputs):
            for x, fake in zip(self._state.tensors, inputs, strict=False):
                vars(fake).update(surface.attributes(x))
            yield

    def _overseen(self, before: State, filler: Filler) -> contextlib.AbstractContextManager[Reader]:
        def leave() -> None:
            if not self._plain.is_trying:
                self._leave_graph(self.guards.callers(running()), Reason.OPAQUE)

        return Oversight(
            self._model, self._state.tensors, before, self.guards, self._mode.home, filler, leave
        ).reading()

    def _ban_patterns(self) -> NoReturn:
        self._hints.bans_patterns = True
        raise Retrace

    def _leave_graph(self, functions: Sequence[Function], reason: Reason) -> NoReturn:
        """The innermost of these that can runs in plain PyTorch from now on."""
        if self._hints.run_plain(functions, reason):
            raise Retrace
        raise Escape(str(reason))

    def _rewritten(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        return {place: x for place, x in enumerate(inputs[len(self._state.tensors) :]) if x.grad_fn is not None}

    def _note_marks(self, inputs: Sequence[Tensor], watch: Watch) -> None:
        """What the model has done to its inputs other than to their values. An attribute is set like any other."""
        count, names = len(self._state.tensors), self._captured.names
        traced = [*self._state.tensors, *self._arguments.tensors]
        for place, (fake, x) in enumerate(zip(inputs, traced, strict=True)):
            if not is_same(fake.shape, x.shape):
                raise Escape(f"it changes the shape of {names[place]} in place")
            if fake.requires_grad != x.requires_grad and (place < count or x.requires_grad):
                raise Escape(f"it freezes or unfreezes {names[place]}")
            if fake.requires_grad != x.requires_grad and fake.is_leaf:
                self._captured.unfrozen += (place - count,)
            deleted = dict.fromkeys(surface.attributes(x).keys() - vars(fake).keys(), MISSING) if place < count else {}
            for name, item in (surface.attributes(fake) | deleted).items():
                if place >= count:
                    raise Escape(f"it sets an attribute on {names[place]}")
                watch.entry(names[place], vars(x), name)
                assign(vars(x), name, item)

    def _checkpointed(self, contexts: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        if self._plain.is_trying or not (self.guards.is_open and torch.is_grad_enabled()):
            return contextlib.nullcontext()
        return same_if_run_again(self._watch, self._given, self.guards, self._messages, contexts)

    def _call_reentrant(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        reentrant = Reentrant() if self._plain.is_trying else self._interceptor.reentrant
        result = reentrant.call(function, args)
        if self._plain.is_trying and reentrant.has_run and torch.is_grad_enabled():
            raise Escape("it uses a reentrant `checkpoint` inside a function that cannot be traced")
        return result

    @contextlib.contextmanager
    def _with_plain_functions(self) -> Iterator[None]:
        def call(*given: Any) -> Any:
            self._blocks.interrupt("it calls a plain function")
            return self._plain.call(*given)

        def draw(function: Function, original: Any, args: Any, kwargs: Any) -> Any:
            is_models = is_users(sys._getframe(2).f_code.co_filename)
            if memoized.is_filling(self._caches):
                raise Escape("a memoized function draws on the host, and keeps the draw")
            return call(function, original, args, kwargs, Reason.CHANCE) if is_models else original(*args, **kwargs)

        def use_state(function: Function, original: Any, args: Any, kwargs: Any) -> Any:
            if is_users(sys._getframe(2).f_code.co_filename) and not self._plain.is_trying:
                self._leave_graph([MODEL], Reason.CHANCE)
            return original(*args, **kwargs)

        draws = replaced(chance.DRAWS if self._hints.uses_host_chance else (), draw)
        with replaced(self._hints.plain, call), draws, replaced(chance.STATES, use_state):
            yield

    def _with_routed_experts(self) -> contextlib.AbstractContextManager[None]:
        if self._hints.is_differentiated_twice:
            return contextlib.nullcontext()
        experts = transformers_experts.Router(
            self._mode.autocast.current, lambda x: self._interceptor.own(x), lambda: self._blocks.outside_trace()
        )
        return replaced([Function("experts", None, experts.bindings)], experts.look_up)

    def _with_scans(self) -> contextlib.AbstractContextManager[None]:
        if self._hints.is_differentiated_twice:
            return contextlib.nullcontext()
        scans = Scans(self._mode.autocast.current, lambda function: self._interceptor.reader.count_as_run(function))
        return replaced([Function("scans", None, scans.bindings(self._model))], scans.call)

    def _read_counters(self, plain: Plain, before: State) -> None:
        for (_, name), table in self._hints.counters.items():
            if type(table.get(name)) in (int, float):
                if not any(table is watched for watched in before.watch.containers.values()):
                    before.watch.table(f"({id(table)})", table)  # a later walk would find the symbol there
                before.watch.entry("", table, name)
                read = functools.partial(table.__getitem__, name)
                table[name] = plain.call(Function(f"the counter {name}"), read, (), {}, Reason.COUNTER)

    def _see_conversion(self, module: nn.Module, convert: Callable[..., Tensor]) -> bool:
        if not any(module is own for own in self._model.modules()):
            return False
        with _torch.outside_trace(), Showing(Devices(self._mode.home, HOST), Autocast()):
            dtypes = {x.dtype for x in chain(module.parameters(), module.buffers())}
            found = {dtype: convert(torch.empty(0, dtype=dtype, device="cpu")).dtype for dtype in dtypes}
        if any(old != new for old, new in found.items()):
            raise Conversion(module, found)
        return True


def symbols_in(tensors: Sequence[Tensor]) -> Symbols | None:
    return symbols_of(*(size for tensor in tensors if isinstance(tensor, _torch.FakeTensor) for size in tensor.shape))


def _make_fakes(tensors: Sequence[Tensor], names: Sequence[str], mode: _torch.FakeTensorMode) -> list[Tensor]:
    fakes, maker = [], _torch.FakeMaker(mode)
    for tensor, name in zip(tensors, names, strict=True):
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(f"{name} is lazy, and has no shape yet. Call the model once before `compile`.")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Escape(f"{name} is sparse, nested or quantized")
        is_packed = isinstance(tensor, nn.Parameter) and is_torchaos(tensor)  # it gets a codec, or is refused
        if surface.has_own_operators(tensor) and not is_packed:
            raise Escape(f"{name} is a {type(tensor).__name__}, which has operators of its own")
        fakes.append(maker.like(tensor))
    return fakes


def _run_model(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`Recorder` looks for the model's source lines above this frame."""
    return forward(*args, **kwargs)


def _run_plain(plain: Plain, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model is passed along, so that the function is given its tensors."""
    return plain.call(MODEL, lambda _, args, kwargs: forward(*args, **kwargs), (model, args, kwargs), {})
