"""Calls that no graph can stand for. They run in plain PyTorch, which gathers each weight as it reads it."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch.compiled import without_dynamo
from autopar.distributed.world import World
from autopar.errors import RaisesLate, Uncompilable
from autopar.frontend import surface
from autopar.frontend.data_dependent.chance import Chance
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments, without_tensors
from autopar.frontend.tracer import Capture
from autopar.ir.options import Options
from autopar.runtime.host import drawing_alike
from autopar.runtime.parameters.tensors import Sharded


class Refusals:
    """The kinds of call that could not be traced. The cause may pass, so calls 2, 4, 8 and so on try again."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._causes: dict[Hashable, str] = {}

    @contextlib.contextmanager
    def remembering(self, kind: Hashable) -> Iterator[None]:
        """Around an attempt to compile, on all ranks together."""
        self._calls[kind] += 1
        if self._calls[kind].bit_count() > 1:
            raise Uncompilable(self._causes[kind])
        calls = self._calls.pop(kind)
        try:
            yield
        except RaisesLate:  # that says nothing of other values
            raise
        except Uncompilable as error:
            self._calls[kind], self._causes[kind] = calls, str(error)
            raise


def check_call(arguments: Sequence[Tensor], are_sharded: bool) -> None:
    """Raises for what the caller does around a call, and a program would not see."""
    if _torch.is_transformed():
        raise Uncompilable("the call is under `torch.func` or forward-mode differentiation")
    if are_sharded and _torch.is_in_functional_call():
        raise Uncompilable("`functional_call` stands in for its parameters")
    for x in filter(surface.has_own_operators, arguments):
        raise Uncompilable(f"it is passed a {type(x).__name__}, which has operators of its own")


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
    for place in capture.differentiated:
        x = [*state.tensors, *arguments][place]
        if len(_torch.hooks_of(x) or ()) > isinstance(x, Sharded):  # the first of those is autopar's own
            raise Uncompilable(f"it takes the gradient of {capture.names[place]}, which has a hook")
    if capture.reads.compares_identities and any(id(x) in state.places for x in arguments):
        raise Uncompilable("it is passed a tensor that it holds, and may test for that with `is`")
    if torch.is_inference_mode_enabled() and {"is_inference_mode_enabled", "is_inference"} & capture.reads.script_names:
        raise Uncompilable("it asks whether inference mode is on")
    for x in (x for x in arguments if vars(x) or type(x) is not Tensor):
        if names := sorted({*surface.attributes(x), *surface.of_subclass(x)} & capture.reads.names):
            raise Uncompilable(f"it uses `{names[0]}` of a tensor that it is passed")


def check_copies(state: State, arguments: Arguments) -> None:
    """Raises if a trace had copies of objects that it turns out to reach otherwise, too. The next call knows that."""
    for item in without_tensors(list(filter(state.holds, arguments.copied))):
        raise Uncompilable(f"it is passed a {type(item).__name__} that it holds, and may test for that with `is`")


def obstacle(options: Options, world: World) -> str | None:
    """Why an uncompiled call would not give what these options promise."""
    if world.has_own_rows and world.size > 1:
        return "each rank has only its own rows"
    return "that would not keep to `memory`" if options.memory is not None else None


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
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled() and not options.inference))
        if options.precision:
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        yield
