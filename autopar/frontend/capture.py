"""Tracing a model's forward pass together with its backward, on fake CPU tensors."""

import contextlib
import copy
import random
import traceback
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from autopar import _torch, ops
from autopar.errors import AutoparError, CaptureError
from autopar.frontend.autocast import Autocast
from autopar.frontend.effects import Effect, effect_of, matters
from autopar.frontend.features import Feature, features_for
from autopar.frontend.functional import DECOMPOSITIONS
from autopar.frontend.functionalize import functionalize
from autopar.frontend.intercept import Interceptor
from autopar.frontend.origin import Recorder, is_users
from autopar.frontend.patterns import GradientsInspected
from autopar.frontend.reads import Reader, Reads
from autopar.frontend.state import LIBRARY, State
from autopar.frontend.structure import Arguments, Template, scalars_only, split
from autopar.frontend.values import Guard, guard_for
from autopar.frontend.watch import APPENDED, MISSING, Change
from autopar.ir.options import Options
from autopar.ir.sizes import Symbols, fake_mode, symbols_of


@dataclass(frozen=True)
class Mode:
    """How a call is made, apart from its arguments and the model's state."""

    grad: bool
    autocast: Autocast = field(default_factory=Autocast)
    all_outputs: bool = False
    fuses_loss: bool = True
    features: frozenset[Feature] = frozenset()


def current_mode(options: Options, device_type: str, grad: bool, features: frozenset[Feature] | None = None) -> Mode:
    """Under the caller's autocast. Without `features`, with those that suit the device."""
    features = features_for(device_type) if features is None else features
    autocast = Autocast()
    if options.precision == "bf16":
        autocast = Autocast(torch.bfloat16, cuda_policy=True)
    elif torch.is_autocast_enabled(device_type):
        autocast = Autocast(torch.get_autocast_dtype(device_type), cuda_policy=device_type == "cuda")
    return Mode(
        grad and not options.inference, autocast, options.outputs == "all", options.recompute == "auto", features
    )


@dataclass
class Capture:
    """`module` takes the state's tensors, then the arguments'. It returns the outputs, then each input's gradient."""

    names: list[str]
    parameters: int
    """How many of the inputs, from the first, are parameters."""
    symbols: Symbols | None
    module: fx.GraphModule = field(init=False)
    result: Template = field(init=False)
    blanked: list[str] = field(default_factory=list)
    """Fields of the model's result that are not computed."""
    updates_arguments: bool = False
    """If so, the result is a pair: the model's own, and for each argument the entries that the model set in it."""
    effects: list[Effect] = field(default_factory=list)
    """The last outputs are the tensors that these store, in order."""
    guards: list[Guard] = field(default_factory=list)
    reads: Reads = field(init=False)
    reach: list[frozenset[int]] = field(default_factory=list)
    """For each output, the inputs that get a gradient through it."""

    @property
    def stored(self) -> int:
        return sum(effect.tensors for effect in self.effects)

    def with_result(self, result: Template) -> "Capture":
        other = copy.copy(self)
        other.result = result
        return other


def capture(model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode) -> tuple[Capture, State]:
    """Trace `forward`, the model's own. Returns the state that the trace holds for, too."""
    near = State(model)
    captured = _trace(model, forward, near, arguments, mode)
    for effect in filter(_fills_a_cache, captured.effects):
        effect.apply()
    captured.effects = [effect for effect in captured.effects if not _fills_a_cache(effect)]
    if any(not effect.tensors for effect in captured.effects):
        captured, near = _past_set_up(
            captured, near, lambda state: _trace(model, forward, state, arguments, mode), model
        )
    state = State(model, captured.reads)
    if list(map(id, state.tensors)) != list(map(id, near.tensors)):  # it reads fewer of them, or some from afar
        captured = _trace(model, forward, state, arguments, mode)
    paths = {id(container): path for path, container in state.watch.containers.items()}
    captured.effects = [replace(effect, path=paths.get(id(effect.change.container))) for effect in captured.effects]
    return captured, state


def _fills_a_cache(effect: Effect) -> bool:
    """Libraries add to their registries and caches on first use. That is not worth a second trace."""
    change = effect.change
    return (
        change.path.startswith(LIBRARY)
        and not effect.tensors
        and (isinstance(change.container, set) or change.old is MISSING)
    )


def _past_set_up(
    first: Capture, before: State, trace: Callable[[State], Capture], model: nn.Module
) -> tuple[Capture, State]:
    """If the Python state that `first` changes is only set up lazily, keep it so, and return the trace from there."""
    changes = [effect.change for effect in first.effects if not effect.tensors]
    with contextlib.ExitStack() as undoing:
        undoing.callback(before.replace, before.tensors)  # a change remembers the fake that it replaced
        for change in changes:
            Effect(change).apply()
            undoing.callback(change.undo)
        second = trace(after := State(model))
        again = [effect.change for effect in second.effects if not effect.tensors]
        names = [change.name for change in again if change.key is not APPENDED]
        if restless := [change.name for change in changes if change.name in names]:
            raise CaptureError(
                f"the forward pass changes Python state ({', '.join(restless[:3])}) at every call, so each would need a"
                " trace of its own. Keep counters in buffers, or make the change outside the model."
            )
        if again or _operations(second) != _operations(first):
            return first, before
        undoing.pop_all()
    return second, after


def _trace(
    model: nn.Module,
    forward: Callable[..., Any],
    state: State,
    arguments: Arguments,
    mode: Mode,
    recognizes: bool = True,
) -> Capture:
    """It leaves Python state as it was."""
    captured = Capture([*state.names, *arguments.names], state.parameters, _symbols_in(arguments.tensors))
    real = [*state.tensors, *arguments.tensors]

    def guard(*call: Any) -> Guard | None:
        found = None if captured.symbols else guard_for(*call, real, state.parameters)  # type: ignore[call-arg]
        captured.guards += [found] if found else []
        return found

    def step(*inputs: Tensor) -> list[Tensor | None]:
        recorder, fakes = Recorder(model), {key: inputs[place] for key, place in state.places.items()}
        with state.substituted(inputs), _undoing(before := State(model)):
            reader = Reader(before.walk_globals)
            interceptor = Interceptor(fakes, mode.autocast, mode.features, recognizes, reader, guard)
            with recorder.forward():
                args, kwargs = arguments.fill(inputs[len(state.tensors) :])
                given = _Given(arguments, args, kwargs)
                with mode.autocast.entered(), interceptor, reader.reading():
                    result = _run_model(forward, args, kwargs)
                outputs = _keep_result(captured, result, given.updates(), mode)
            changes, places = before.watch.changes(), {id(x): i for i, x in enumerate(inputs[: len(state.tensors)])}
            for effect, tensors in (effect_of(change, places) for change in changes if matters(change)):
                captured.effects.append(effect)
                outputs += tensors
            with reader.reading() if not recognizes or _runs_users_code(outputs) else contextlib.nullcontext():
                gradients = _differentiate(outputs, inputs, captured.reach)
            _refuse_later_changes(changes, before.watch.changes())
        captured.reads = reader.reads([item for part in arguments.parts for item in part.template.references])
        return [*outputs, *gradients]

    randomness = _python_randomness()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(mode.grad),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            _torch.without_dispatch_modes(),
            _torch.checkpointing_ignored(),
            _torch.view_replay(),
            Autocast().entered(),
        ):
            fakes = _make_fakes(real, captured.names)
            module = _torch.trace(step, fakes, DECOMPOSITIONS)
            captured.module = functionalize(module)
    except GradientsInspected:
        return _trace(model, forward, state, arguments, mode, recognizes=False)
    except AutoparError:
        raise
    except Exception as error:
        raise CaptureError(_explain(error)) from error
    if _python_randomness() != randomness:
        raise CaptureError(
            "the forward pass draws from Python's or NumPy's random generator, and a graph would repeat that draw"
            " forever. Draw with torch (torch.rand, torch.where), or outside the model and pass the result in."
        )
    return captured


def _symbols_in(tensors: Sequence[Tensor]) -> Symbols | None:
    return symbols_of(*(size for tensor in tensors if isinstance(tensor, _torch.FakeTensor) for size in tensor.shape))


def _make_fakes(tensors: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    fakes = []
    mode = fake_mode(_symbols_in(tensors))
    for tensor, name in zip(tensors, names, strict=True):
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(f"{name} belongs to a lazy module and has no shape yet. Call the model once first.")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise CaptureError(f"{name} is sparse, nested or quantized. Only dense tensors are supported.")
        with mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        fakes.append(nn.Parameter(fake, False) if isinstance(tensor, nn.Parameter) else fake)
        fakes[-1].requires_grad_(tensor.requires_grad)
    return fakes


def _run_model(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`Recorder` looks for the model's source lines above this frame."""
    return forward(*args, **kwargs)


class _Given:
    """The model's arguments, as they were before it ran."""

    def __init__(self, arguments: Arguments, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._items = dict(zip((part.name for part in arguments.parts), (*args, *kwargs.values()), strict=True))
        self._entries = {name: dict(x) for name, x in self._items.items() if isinstance(x, MutableMapping)}
        self._contents = self._read()

    def updates(self) -> list[dict[Any, Any]]:
        """For each argument, the entries that the model has set in it. Any other change is refused."""
        for name, (old, new) in zip(self._items, zip(self._contents, self._read(), strict=True), strict=True):
            if old != new or (name in self._entries and self._entries[name].keys() - self._items[name].keys()):
                raise CaptureError(
                    f"the forward pass changes its argument {name!r}, and the caller would not see that."
                    " Return the new value instead, or work on a copy."
                )
        return [
            {k: x for k, x in item.items() if x is not self._entries[name].get(k, self)}
            if name in self._entries
            else {}
            for name, item in self._items.items()
        ]

    def _read(self) -> list[tuple[Template, list[int]]]:
        parts = (split(self._entries.get(name, item)) for name, item in self._items.items())
        return [(template, list(map(id, tensors))) for template, tensors in parts]


def _keep_result(captured: Capture, result: Any, updates: list[dict[Any, Any]], mode: Mode) -> list[Tensor]:
    """Returns the tensors in it."""
    if not mode.all_outputs:
        result, captured.blanked = scalars_only(result)
    captured.updates_arguments = any(updates)
    captured.result, outputs = split((result, updates) if any(updates) else result)
    return outputs


@contextlib.contextmanager
def _undoing(state: State) -> Iterator[None]:
    try:
        yield
    finally:
        for change in state.watch.changes():
            with contextlib.suppress(AssertionError):  # one that cannot be undone has been refused
                change.undo()


def _refuse_later_changes(forward: Sequence[Change], both: Sequence[Change]) -> None:
    def marks(changes: Sequence[Change]) -> dict[str, object]:
        return {c.name: list(map(id, c.new)) if isinstance(c.new, list) else id(c.new) for c in changes}

    if names := [name for name, mark in marks(both).items() if marks(forward).get(name) != mark]:
        raise CaptureError(
            f"the backward pass changes Python state ({', '.join(names[:3])}), as a hook that collects gradients does,"
            " and a graph cannot repeat that. Hook the parameters or the model's outputs instead."
        )


def _runs_users_code(outputs: Sequence[Tensor]) -> bool:
    """Whether the backward pass does, through a `torch.autograd.Function` or a module's hook."""
    classes = filter(None, map(_torch.function_class, _functions(outputs)))
    return any(not kind.__module__.startswith("autopar.") for kind in classes)


def _functions(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """The nodes of the autograd graph behind these tensors."""
    stack, seen = [output.grad_fn for output in outputs], set()
    while stack:
        if (function := stack.pop()) is not None and function not in seen:
            seen.add(function)
            stack += [child for child, _ in function.next_functions]
            yield function


def _differentiate(outputs: list[Tensor], inputs: Sequence[Tensor], reach: list[frozenset[int]]) -> list[Tensor | None]:
    ports = {id(tensor): port for port, tensor in enumerate(inputs)}
    reach += [frozenset(ports[id(leaf)] for leaf in _leaves(output, ports)) for output in outputs]
    wanted = sorted(frozenset[int]().union(*reach))
    gradients: list[Tensor | None] = [None] * len(inputs)
    if wanted:
        roots = [(port, output) for port, output in enumerate(outputs) if reach[port]]
        tangents = [ops.tangent(port, list(output.shape), output.dtype) for port, output in roots]
        found = torch.autograd.grad([out for _, out in roots], [inputs[p] for p in wanted], tangents, allow_unused=True)
        for port, gradient in zip(wanted, found, strict=True):
            if gradient is not None and gradient.layout != torch.strided:
                raise CaptureError("a parameter gets a sparse gradient. Build the module with sparse=False.")
            gradients[port] = gradient
    return gradients


def _leaves(output: Tensor, ports: dict[int, int]) -> list[Tensor]:
    """The inputs that autograd reaches from `output`."""
    if not output.requires_grad:
        return []
    leaves = [output] if output.is_leaf else []
    leaves += [function.variable for function in _functions([output]) if hasattr(function, "variable")]
    for leaf in leaves:
        if id(leaf) not in ports and not isinstance(leaf, _torch.FakeTensor):
            raise CaptureError(
                f"the model uses a tensor of shape {list(leaf.shape)} that requires grad but is neither its own nor"
                " an argument, so it would get no gradient. Register it as a parameter, or pass it in."
            )
    return [leaf for leaf in leaves if id(leaf) in ports]


def _operations(captured: Capture) -> list[str]:
    nodes = captured.module.graph.nodes
    return [f"{node.target}{node.args}{node.kwargs}" for node in nodes if node.op in ("call_function", "output")]


def _python_randomness() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _explain(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    where = "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:])
    if isinstance(error, _torch.DATA_DEPENDENT_ERRORS) or _torch.LOOKED_AT_VALUE.search(str(error)):
        return (
            f"the model's control flow or shapes depend on the values in a tensor, at{where}\n"
            "Only a test of inputs, buffers and constants that every rank has whole can become a guard. Use"
            " torch.where or a mask there, or move that code out of the compiled module."
        )
    return (
        f"the model cannot be traced{', at' if where else ''}{where}\n{type(error).__name__}: {error}\n"
        "If the plain model runs on these inputs, wrap that code in a torch.library.custom_op, or move it out of the"
        " compiled module."
    )
