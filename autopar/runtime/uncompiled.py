"""Calls that no graph can stand for. They run in plain PyTorch, which gathers each weight as it reads it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from autopar import _torch
from autopar._torch.compiled import without_dynamo
from autopar._torch.replaying import dispatch_modes, surrounding_code
from autopar.distributed.world import World
from autopar.errors import Uncompilable
from autopar.frontend import surface
from autopar.frontend.captured import Capture
from autopar.frontend.data_dependent.chance import Chance
from autopar.frontend.gradients import first_behind
from autopar.frontend.origin import is_script, is_scripts_class
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments, lost_in_a_copy, without_tensors
from autopar.ir.options import Options
from autopar.ir.plan import PlanData
from autopar.runtime.dispatch_modes import only_watches
from autopar.runtime.host import drawing_alike
from autopar.runtime.parameters.tensors import Sharded


def check_call(module: nn.Module, arguments: Sequence[Tensor], are_sharded: bool) -> None:
    """Raises for what the caller does around a call, and a program would not see."""
    if _torch.is_transformed():
        raise Uncompilable("the call is under `torch.func` or forward-mode differentiation")
    if any(map(_is_scripts, surrounding_code())):
        raise Uncompilable("the call is under the script's own torch function mode or hooks on saved tensors")
    modes: list[Any] = [type(mode) for mode in dispatch_modes() if is_scripts_class(type(mode))]
    if not all(only_watches(kind.__torch_dispatch__) for kind in modes):
        raise Uncompilable("the call is under a dispatch mode of the script's own, which may change results")
    if are_sharded and _torch.is_in_functional_call():
        raise Uncompilable("`functional_call` stands in for its parameters")
    if _torch.caches_parametrizations() and any(map(parametrize.is_parametrized, module.modules())):
        raise Uncompilable("the call is under `parametrize.cached()`")
    for x in filter(surface.has_own_operators, arguments):
        raise Uncompilable(f"it is passed a {type(x).__name__}, which has operators of its own")


def _is_scripts(item: Any) -> bool:
    """Of a function or a mode. Torch's and libraries' only move tensors or count them, which changes no result."""
    function = item.func if isinstance(item, functools.partial) else item
    return (
        is_script(code.co_filename) if (code := getattr(function, "__code__", None)) else is_scripts_class(type(item))
    )


def check_parameters(state: State, are_sharded: bool) -> None:
    """A tensor that was computed cannot be made a sharded parameter, as its gradient must flow on."""
    for name, x in zip(state.names[: state.parameters], state.tensors, strict=False):
        if are_sharded and not x.is_leaf:
            raise Uncompilable(f"a computed tensor stands in for the parameter {name}")


def check_inputs(capture: Capture, state: State, arguments: Sequence[Tensor]) -> None:
    """Raises if a tensor differs from its fake in a way that the trace has looked at."""
    for place in capture.contiguous:
        if not [*state.tensors, *arguments][place].is_contiguous():
            raise Uncompilable(f"it depends on how {capture.names[place]} lies in memory, which is not contiguous")
    for x in (*state.tensors[state.parameters :], *arguments) if capture.asks_for_grad else ():
        if not x.requires_grad and x.grad is not None:
            raise Uncompilable("it reads the `.grad` of a buffer or an argument, and one of those has some")
    if capture.differentiated:
        _check_derivatives(capture, [*state.tensors, *arguments])
    if capture.reads.compares_identities and any(id(x) in state.places for x in arguments):
        raise Uncompilable("it is passed a tensor that it holds, and may test for that with `is`")
    if torch.is_inference_mode_enabled() and {"is_inference_mode_enabled", "is_inference"} & capture.reads.script_names:
        raise Uncompilable("it asks whether inference mode is on")
    for x in (x for x in arguments if vars(x) or type(x) is not Tensor):
        if names := sorted(surface.extras(x) & capture.reads.names):
            raise Uncompilable(f"it uses `{names[0]}` of a tensor that it is passed")


def _check_derivatives(capture: Capture, inputs: Sequence[Tensor]) -> None:
    """A gradient that the forward pass takes ends at the inputs, where autograd's would go on into their history."""
    names = {id(inputs[place]): capture.names[place] for place in capture.differentiated}
    targets = [inputs[place] for place in capture.differentiated]
    for x in targets:
        has_hook = len(_torch.hooks_of(x) or ()) > isinstance(x, Sharded)  # the first of those is autopar's own
        if has_hook or x.retains_grad:
            raise Uncompilable(f"it takes the gradient of {names[id(x)]}, which has a hook or retains its gradient")
    places = {*capture.differentiated, *capture.behind_derivatives}
    if (source := first_behind(targets, [inputs[place] for place in places])) is not None:
        raise Uncompilable(f"it takes the gradient of {names[id(source)]}, from which another input is computed")


def check_copies(capture: Capture, state: State, arguments: Arguments) -> None:
    """Raises if a trace could tell the objects among the arguments from the copies that it had of them."""
    for item in arguments.copied:
        for name in sorted(lost_in_a_copy(item) & capture.reads.names):
            raise Uncompilable(f"it may use `{name}` of a {type(item).__name__}, which that does not pickle")
    if state.recognized and not state.recognized.isdisjoint(map(id, (*arguments.tensors, *arguments.copied))):
        raise Uncompilable("it is passed something that it has as a key, by its `id` or by a weak reference")
    if arguments.shares and (capture.updates_arguments or capture.reads.script_compares_identities):
        raise Uncompilable("it is passed one container twice, and may change it or test for that with `is`")
    may_change = capture.effects or capture.updates_arguments or capture.assignments
    if may_change and (passed := (*arguments.containers, *map(id, arguments.copied))):
        changed = {id(state.counterpart(capture.addresses, x.change.container)) for x in capture.effects}
        at_risk = passed if capture.updates_arguments else arguments.containers if capture.assignments else ()
        if any(map(state.holds_id, at_risk)) or changed.intersection(passed):
            raise Uncompilable("it may change a dict or a list that it is passed, and can reach in two ways")
    can_tell = capture.effects or capture.reads.script_compares_identities
    for item in without_tensors(
        [x for x in arguments.copied if state.holds(x) and (can_tell or is_scripts_class(type(x)))]
    ):
        raise Uncompilable(f"it is passed a {type(item).__name__} that it holds, and may test for that with `is`")


def obstacle(options: Options, world: World) -> str | None:
    """Why an uncompiled call would not give what these options promise."""
    if world.has_own_rows and world.size > 1:
        return "each rank has only its own rows"
    return "that would not keep to `memory`" if options.memory is not None else None


def has_room(model: nn.Module, plan: PlanData | None, ranks: int) -> bool:
    """Whether a device could surely hold an uncompiled call: all ranks' work, whole weights and their gradients."""
    weights = sum(x.numel() * x.itemsize for x in model.parameters())
    return plan is None or ranks * plan.peak_memory + 2 * weights <= plan.predicted.memory_cap / 2


@contextlib.contextmanager
def as_compiled(options: Options, world: World) -> Iterator[None]:
    """The precision and grad mode that a program would have, and the same draws on all ranks."""
    with contextlib.ExitStack() as stack:
        if world.size > 1:
            stack.enter_context(drawing_alike(world, Chance.now(world.device)))
        stack.enter_context(in_precision(options, world.device))
        yield


@contextlib.contextmanager
def in_precision(options: Options, device: torch.device) -> Iterator[None]:
    """The precision and grad mode that a program would have."""
    with without_dynamo(), contextlib.ExitStack() as stack:
        if options.inference:
            stack.enter_context(torch.no_grad())
        if options.precision:
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        yield
