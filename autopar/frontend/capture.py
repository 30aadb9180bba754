"""From a model and a call to one FX graph. A trace that fails teaches the next how to treat what stopped it."""

import contextlib
import dis
import importlib
import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from autopar import _torch
from autopar._torch.compiled import without_dynamo
from autopar.errors import AutoparError, CaptureError, KeepsAlive, RaisesLate, Uncompilable
from autopar.frontend import surface
from autopar.frontend.callers import running_at
from autopar.frontend.captured import Capture, Mode
from autopar.frontend.collectives import refusing_collectives
from autopar.frontend.data_dependent.guards import Guards, Unreadable
from autopar.frontend.data_dependent.plain import Refused
from autopar.frontend.devices import HOST
from autopar.frontend.functionalize import is_mutation
from autopar.frontend.hints import Answer, CallHints, Escape, Importing, Reason, Retrace, TraceHints
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.origin import is_users
from autopar.frontend.python_state.effects import Effect, fills_a_cache, renews
from autopar.frontend.python_state.identities import Held, check_arrays, check_lookups
from autopar.frontend.python_state.signals import signals_held_back
from autopar.frontend.python_state.state import State, complete_state
from autopar.frontend.structure import Arguments, split
from autopar.frontend.tracer import Conversion, Tracer, symbols_in
from autopar.frontend.watch import APPENDED, MISSING, Change
from autopar.ir.options import Options
from autopar.ir.sizes import is_symbolic

log = logging.getLogger("autopar")

MAX_ATTEMPTS = 100


def current_mode(options: Options, device: torch.device | str, grad: bool, autocast_of: str | None = None) -> Mode:
    """The mode of a call on this device, under the caller's autocast for it, or for the kind `autocast_of`."""
    home, dtype = torch.device(device), None
    kind, is_gpu = autocast_of or home.type, home.type == "cuda"
    if options.precision or torch.is_autocast_enabled(kind):
        dtype = torch.bfloat16 if options.precision else torch.get_autocast_dtype(kind)
    autocast = Autocast(dtype, is_gpu or bool(options.precision), home.type)
    # Alone, a named policy is checkpointing as people write it, with the loss as it is.
    fuses_loss = options.recompute == "auto" or options.microbatches not in ("auto", 1)
    mode = Mode(grad and not options.inference, autocast, options.outputs == "all", fuses_loss, home.type)
    home = torch.device("cuda", home.index or 0) if is_gpu else HOST
    return replace(mode, float8=options.precision == "fp8", home=home)


def capture(
    model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode, call_hints: CallHints
) -> tuple[Capture, State]:
    """Trace `forward`, the model's own. Returns the state that the trace holds for, too. It adds to the hints."""

    def trace(state: State, learns: bool = True) -> Capture:
        """A tensor that is passed twice is two inputs, as in other calls, unless the model can tell."""
        if call_hints.learned.tells_repeats:
            return attempt(state, arguments, learns)
        apart, count = attempt(state, replace(arguments, repeats=()), learns), len(state.tensors)
        if not (arguments.repeats and apart.reads.compares_identities) or symbols_in(arguments.tensors):
            return apart
        shared, places = attempt(state, arguments, learns), [(a + count, b + count) for a, b in arguments.repeats]
        call_hints.learned.tells_repeats = _operations(apart, places) != _operations(shared)
        return shared if call_hints.learned.tells_repeats else apart

    def attempt(state: State, arguments: Arguments, learns: bool) -> Capture:
        tracer = Tracer(model, forward, state, arguments, mode, call_hints)
        try:
            with refusing_collectives(), without_dynamo(), torch.autograd.set_detect_anomaly(False):
                return tracer.run()
        except AutoparError:
            raise
        except Escape as escape:
            raise escape.error(f"{escape}{_where(escape)}") from None
        except Exception as error:
            if isinstance(error, AttributeError) and any(error.name in surface.extras(x) for x in arguments.tensors):
                raise Uncompilable(f"it uses `{error.name}` of a tensor that it is passed{_where(error)}") from None
            if _torch.WROTE_TO_LEAF.search(str(error)) and not all(x.is_leaf for x in state.tensors):
                raise Uncompilable(f"it writes to a tensor that has an earlier call's history{_where(error)}") from None
            if learns and not symbols_in(arguments.tensors) and _learn_from(error, tracer.guards):
                raise Retrace from error
            is_real = not (tracer.guards.has_guessed or symbols_in(arguments.tensors))
            if is_real and _is_raised_by_the_model(error):  # as it would in plain PyTorch, on these values
                if tracer.has_acted:
                    raise RaisesLate(f"it raises {type(error).__name__} after it has changed its state") from error
                if tracer.guards.found:
                    raise
            raise CaptureError(_explain(error)) from error

    first, converted, call_hints.learned.splits = None, list[nn.Module](), {}
    for _ in range(MAX_ATTEMPTS):
        try:
            with signals_held_back():
                captured, state = _settled(model, trace, call_hints)
            written = _written(captured, [*state.tensors, *arguments.tensors])
            check_arrays([*state.objects.values(), *arguments.copied], written)
            return captured, state
        except Retrace as again:
            if symbols_in(arguments.tensors):  # the attempt has left its guards on them
                raise CaptureError("the model does other work when its lengths are symbols") from again
            first = first or again.__cause__
            log.debug("tracing again%s", f": {_explain(again.__cause__)}" if again.__cause__ else "")
        except Importing as importing:
            log.debug("tracing again, after importing %s", importing.name)
            with contextlib.suppress(Exception):
                importlib.import_module(importing.name)
        except Refused as refusal:
            cause = refusal.__cause__ or refusal
            if not isinstance(cause, CaptureError):
                raise CaptureError(_explain(cause)) from cause
            why = f"It cannot run in plain PyTorch between graphs either: {cause}"
            raise Uncompilable(f"{_explain(first or cause)}\n{why}") from cause
        except Conversion as conversion:
            if conversion.module in converted:
                raise CaptureError("the forward pass changes a module's dtype back and forth. Use autocast.") from None
            converted.append(conversion.module)
            _torch.convert(conversion.module, lambda x, dtypes=conversion.dtypes: x.to(dtypes.get(x.dtype, x.dtype)))
    raise CaptureError(f"the model cannot be traced in {MAX_ATTEMPTS} attempts")


def _settled(model: nn.Module, trace: Callable[..., Capture], call_hints: CallHints) -> tuple[Capture, State]:
    """The trace of a model whose lazy set-up is over, for just the state that it reads."""
    captured = trace(near := State(model))
    for effect in filter(_fills_a_cache, captured.effects):
        effect.apply()
    captured.effects = [effect for effect in captured.effects if not _fills_a_cache(effect)]
    assignments = frozenset(_described(change) for change in _constant_changes(captured))
    if assignments:
        captured, near = _past_set_up(captured, near, trace, model, call_hints)
    check_lookups(state := complete_state(model, captured.reads))
    if list(map(id, state.tensors)) != list(map(id, near.tensors)):  # it reads fewer of them, or some from afar
        captured = trace(state)
    _check_weakly_held(captured, state)
    captured.effects += captured.reassignments
    captured.addresses = state.addresses()
    captured.assignments = assignments.union(map(repr, _messages(captured)))
    return captured, state


def _check_weakly_held(captured: Capture, state: State) -> None:
    """Raises if the state or the trace would keep an object alive, where the model may ask whether it still is."""
    calls = [guard.call for guard in captured.guards if guard.call]
    templates = [captured.result, captured.shared_result, *(x.template for x in captured.effects)]
    kept = [
        x for template in (*templates, *(call.arguments for call in calls)) if template for x in template.references
    ]
    kept += [*(x.change.new for x in captured.effects), *(x for call in calls for x in call.modules)]
    ids = {
        id(x.item if isinstance(x, Held) else getattr(x, "__self__", x)) for x in (*kept, *(c.original for c in calls))
    }
    for path, item in state.weakly_read().items():
        if path in state.pinned or id(item) in ids:
            raise KeepsAlive(f"it holds {path.removesuffix('.()')} weakly, and a trace would keep that alive")


def _written(captured: Capture, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that the call writes to."""
    pairs = zip(captured.module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return [x for node, x in pairs if any(is_mutation(user) and user.args[0] is node for user in node.users)]


def _described(change: Change) -> str:
    """Of an object that cannot be copied, only that it is assigned."""
    with contextlib.suppress(CaptureError):
        return f"{change.name} = {split(change.new)[0].data!r}"
    return change.name


def _messages(captured: Capture) -> list[bytes]:
    return [effect.template.data for effect in captured.effects if effect.template and effect.is_message]


def _stores(captured: Capture) -> list[object]:
    """Equal for traces that put their tensors in the same places, with the same around them."""

    def shown(item: Any) -> object:
        return str(item) if is_symbolic(item) else (id(item.item), item.keys) if isinstance(item, Held) else item

    effects = (effect for effect in captured.effects if not effect.is_message)
    return [(x.change.name, x.template.mapped(shown), x.aliases) for x in effects if x.template]


def _fills_a_cache(effect: Effect) -> bool:
    return effect.template is None and fills_a_cache(effect.change)


def _constant_changes(captured: Capture) -> list[Change]:
    return [effect.change for effect in captured.effects if effect.template is None]


def _past_set_up(
    first: Capture, before: State, trace: Callable[..., Capture], model: nn.Module, call_hints: CallHints
) -> tuple[Capture, State]:
    """If the Python state that `first` changes is only set up lazily, keep it so, and return the trace from there."""
    changes, hints = _constant_changes(first), call_hints.learned
    if any((id(change.container), change.key) in hints.counters for change in changes):
        return first, before  # a second trace would go by this call's count again, and seem to change nothing
    with contextlib.ExitStack() as undoing:
        undoing.callback(before.replace, before.tensors)  # a change remembers the fake that it replaced
        for change in changes:
            Effect(change).apply()
            undoing.callback(change.undo)
        try:
            second = trace(after := State(model), learns=False)
        except Exception:  # no call finds this state, which lacks the tensors that `first` stores
            return first, before
        again, names = _constant_changes(second), {change.name for change in changes}
        restless = [change for change in again if change.name in names and change.key is not APPENDED]
        restless = [change for change in restless if not renews(change)]
        if counters := {(id(c.container), c.key): c.container for c in restless if _is_counter(c, hints)}:
            hints.counters |= counters
            raise Retrace
        if restless:
            raise Uncompilable(
                f"it changes Python state ({', '.join(c.name for c in restless[:3])}) at every call, so each would"
                " need a trace of its own. Keep that in a number or a buffer, or change it outside"
            )
        if (
            again
            or not call_hints.may_set_up  # the first real call may do it in another way than an example
            or any(guard.is_branch for guard in first.guards)  # the call may take another side
            or any(guard.call for guard in first.guards)  # a plain function would find the state set up already
            or _jumps_a_key(first, before)
            or _operations(second) != _operations(first)
            or _messages(second) != _messages(first)
            or _stores(second) != _stores(first)
        ):
            return first, before
        undoing.pop_all()
    return second, after


def _jumps_a_key(captured: Capture, state: State) -> bool:
    """Once its constants are set: whether one has come before a tensor that goes into the same dict earlier."""
    waiting = set[int]()
    for effect in captured.effects:
        table, key = effect.change.container, effect.change.key
        if state.objects.get(effect.change.path) is table and isinstance(table, dict):
            if effect.template and key not in table:
                waiting.add(id(table))
            elif effect.change.old is MISSING and id(table) in waiting:
                return True
    return False


def _is_counter(change: Change, hints: TraceHints) -> bool:
    is_new = isinstance(change.container, dict) and (id(change.container), change.key) not in hints.counters
    return is_new and {type(change.old), type(change.new)} <= {int, float}


def _operations(captured: Capture, repeats: Sequence[tuple[int, int]] = ()) -> list[object]:
    """Equal for traces that compute the same, if the first input of each of the `repeats` is its second."""
    module, nodes = captured.module, captured.module.graph.nodes
    inputs = module.graph.find_nodes(op="placeholder")
    firsts = {inputs[place]: inputs[first] for place, first in repeats}
    calls = (node for node in nodes if node.op in ("call_function", "output"))
    constants = (getattr(module, str(node.target)) for node in nodes if node.op == "get_attr")
    return [
        *(f"{node.target}{fx.node.map_arg((node.args, node.kwargs), lambda x: firsts.get(x, x))}" for node in calls),
        *(_contents(x) for x in constants),
        captured.result.mapped(lambda item: str(item) if is_symbolic(item) else item),
    ]


def _contents(constant: Any) -> object:
    if type(constant) is not torch.Tensor or constant.is_meta or constant.layout != torch.strided:
        return id(constant)
    with _torch.clean_slate():
        flat = constant.new_empty(constant.numel(), device="cpu").copy_(constant.reshape(-1))
        return constant.shape, constant.dtype, flat.view(torch.uint8).numpy().tobytes()


def _learn_from(error: Exception, guards: Guards) -> bool:
    """Whether another attempt may do better."""
    hints = guards.hints
    if guards.guessed and guards.guessed not in hints.reversed:  # that side may be the one that raises
        hints.reversed.add(guards.guessed)
        hints.latest[guards.guessed] = Answer((not guards.answers[guards.guessed].numbers[0],))
        return True
    is_about_values = _is_about_values(error)
    if _is_raised_by_the_model(error) and not guards.has_guessed:
        return False
    if guards.symbols and guards.symbols.late and not (is_about_values or _is_raised_by_the_model(error)):
        floats = [guard for guard in guards.found if guard.floats]
        if not (floats and hints.run_plain(floats[-1].callers, Reason.VALUES)):
            hints.bans_symbols = True
        return True
    reason = Reason.VALUES if is_about_values or guards.has_guessed else Reason.OPAQUE
    return hints.run_plain(guards.callers(running_at(error)), reason)


def _is_about_values(error: BaseException) -> bool:
    is_typed = isinstance(error, (Unreadable, *_torch.DATA_DEPENDENT_ERRORS))
    return is_typed or _torch.LOOKED_AT_VALUE.search(str(error)) is not None


def _is_raised_by_the_model(error: BaseException) -> bool:
    """By a `raise` or an `assert` of its own, or by one of torch's assertions."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    code = last.tb_frame.f_code
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and (is_users(code.co_filename) or code.co_name in ("_check_with", "_assert"))


def _where(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    frames = [frame for frame in frames if frame.name != "<lambda>" or frame.line]  # `make_fx` generates one
    return "".join(f", at\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:])


def _explain(error: BaseException) -> str:
    where = _where(error)
    if _is_about_values(error):
        return f"the model's control flow or shapes depend on the values in a tensor{where}"
    return f"the model cannot be traced{where}\n{type(error).__name__}: {error}"
