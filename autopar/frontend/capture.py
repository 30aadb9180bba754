"""Tracing a model's forward pass together with its backward, on fake CPU tensors."""

import copy
import random
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from autopar import _torch, ops
from autopar.errors import AutoparError, CaptureError
from autopar.frontend.autocast import Autocast
from autopar.frontend.features import Feature, features_for
from autopar.frontend.functional import DECOMPOSITIONS
from autopar.frontend.functionalize import functionalize
from autopar.frontend.intercept import Interceptor
from autopar.frontend.origin import Recorder, is_users
from autopar.frontend.patterns import GradientsInspected
from autopar.frontend.state import State
from autopar.frontend.structure import Arguments, Template, scalars_only, split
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
    stores: list[tuple[str, Any]] = field(default_factory=list)
    """The last outputs are tensors that the model stores: each under this key of this entry of `State.dicts`."""
    reach: list[frozenset[int]] = field(default_factory=list)
    """For each output, the inputs that get a gradient through it."""

    def with_result(self, result: Template) -> "Capture":
        other = copy.copy(self)
        other.result = result
        return other


def capture(model: nn.Module, forward: Callable[..., Any], arguments: Arguments, mode: Mode) -> tuple[Capture, State]:
    """Trace `forward`, the model's own. Returns the state that the trace holds for, too."""
    before = State(model)
    captured, changed = _trace(model, forward, before, arguments, mode)
    if not changed:
        return captured, before
    # Lazy set-up on a first call is harmless if a second call computes the same and changes nothing more.
    after = State(model)
    again, changed_again = _trace(model, forward, after, arguments, mode)
    if changed_again or _operations(again) != _operations(captured):
        raise CaptureError(
            f"the forward pass changes Python state ({', '.join((changed_again or changed)[:3])}), which a graph would"
            " freeze. Keep counters in buffers, return the tensors you want to collect, or make the change outside"
            " the model."
        )
    return again, after


def _trace(
    model: nn.Module,
    forward: Callable[..., Any],
    state: State,
    arguments: Arguments,
    mode: Mode,
    recognizes: bool = True,
) -> tuple[Capture, list[str]]:
    """Returns the capture and the paths of the Python state that the model changed."""
    captured = Capture([*state.names, *arguments.names], state.parameters, _symbols_in(arguments.tensors))
    changed: list[str] = []
    real = [*state.tensors, *arguments.tensors]

    def step(*inputs: Tensor) -> list[Tensor | None]:
        recorder = Recorder(model)
        fakes = {key: inputs[place] for key, place in state.places.items()}
        with state.substituted(inputs):
            before = State(model)
            with recorder.forward():
                with mode.autocast.entered(), Interceptor(fakes, mode.autocast, mode.features, recognizes):
                    result = _run_model(forward, arguments, inputs[len(state.tensors) :])
                if not mode.all_outputs:
                    result, captured.blanked = scalars_only(result)
                captured.result, outputs = split(result)
                outputs += _take_stores(before, captured.stores)
            gradients = _differentiate(outputs, inputs, captured.reach)
            changed.extend(before.changes(State(model)))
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
    return captured, changed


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


def _run_model(forward: Callable[..., Any], arguments: Arguments, tensors: Sequence[Tensor]) -> Any:
    args, kwargs = arguments.fill(tensors)
    before = Arguments.of((), args, kwargs)
    result = forward(*args, **kwargs)
    after = Arguments.of((), args, kwargs)
    for given, old, new in zip(arguments.parts, before.parts, after.parts, strict=True):
        if old != new or (old.template.data and set(map(id, after.tensors)) - set(map(id, before.tensors))):
            raise CaptureError(
                f"the forward pass changes its argument {given.name!r}, and the caller would not see that."
                " Return the new value instead, or work on a copy."
            )
    return result


def _take_stores(before: State, stores: list[tuple[str, Any]]) -> list[Tensor]:
    """Undo each `self.name = tensor` or `table[key] = tensor` since `before`; the runtime repeats them."""
    tensors = []
    for path, key, old in before.stored_tensors():
        table = before.dicts[path]
        tensors.append(table[key])
        stores.append((path, key))
        if old:
            table[key] = old[0]
        else:
            del table[key]
    return tensors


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
    stack, seen = [output.grad_fn], set()
    while stack:
        if (function := stack.pop()) is not None and function not in seen:
            seen.add(function)
            stack += [child for child, _ in function.next_functions]
            leaves += [function.variable] if hasattr(function, "variable") else []
    for leaf in leaves:
        if id(leaf) not in ports and not isinstance(leaf, _torch.FakeTensor):
            raise CaptureError(
                f"the model uses a tensor of shape {list(leaf.shape)} that requires grad but is neither its own nor"
                " an argument, so it would get no gradient. Register it as a parameter, or pass it in."
            )
    return [leaf for leaf in leaves if id(leaf) in ports]


def _operations(captured: Capture) -> list[str]:
    nodes = captured.module.graph.nodes
    return [f"{node.target}{node.args}{node.kwargs}" for node in nodes if node.op == "call_function"]


def _python_randomness() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _explain(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    where = "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:])
    if isinstance(error, _torch.DATA_DEPENDENT_ERRORS) or _torch.LOOKED_AT_VALUE.search(str(error)):
        return (
            f"the model's control flow or shapes depend on the values in a tensor, at{where}\n"
            "A graph must do the same for all values. Use torch.where or a mask there, or move that code out of the"
            " compiled module."
        )
    return (
        f"the model cannot be traced{', at' if where else ''}{where}\n{type(error).__name__}: {error}\n"
        "If the plain model runs on these inputs, wrap that code in a torch.library.custom_op, or move it out of the"
        " compiled module."
    )
