"""One call of a function that runs in plain PyTorch, on tensors that a graph gives it and takes back.

The tracer tries it out with this code, and the runtime runs it with the same.
"""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend import surface
from autopar.frontend.callers import MODEL, Function
from autopar.frontend.collectives import refusing_collectives
from autopar.frontend.devices import Devices, Showing
from autopar.frontend.hints import Answer, Escape, Reason
from autopar.frontend.lowerings.autocast import Autocast, map_tensors
from autopar.frontend.mixing import call_mixed
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Template, split
from autopar.frontend.successors import latest
from autopar.frontend.watch import Watch, assign

_NUMBERS = (int, float, np.int64)
"""A symbol can stand for these. NumPy's other numbers round, wrap and become tensors unlike Python's."""
_NORMS = {F.batch_norm: 1, F.instance_norm: 1, torch.batch_norm: 3, torch.instance_norm: 3, torch.native_batch_norm: 3}
"""These write to their running statistics, which start at this position, without saying so."""
_METADATA = ("__get__", "size", "dim", "numel", "__len__", "is_floating_point", "element_size")


class Missing(BaseException):
    """The function has read one of the model's tensors that it was not given."""

    def __init__(self, place: int) -> None:
        self.place = place


@dataclass(frozen=True)
class Form:
    """All about a function's results that a trace depends on, but for their numbers and sizes."""

    result: Template
    """Of a pair: what it returns, and the new values of the attributes that it has `changed`. """
    changed: tuple[tuple[int, str], ...]
    aliases: tuple[int | None, ...]
    """For each tensor in the result, the operand that it is, if any. The others are the *results*."""
    types: tuple[tuple[torch.dtype, int], ...]
    """Of the results, and then of the operands that it has `written` to."""
    written: tuple[int, ...]
    differentiable: frozenset[int]
    sharing: tuple[tuple[int, ...], ...] = ()
    """Each set of tensors that share memory, by their places among the operands and then the results."""
    on_host: frozenset[int] = frozenset()
    """The results that lie on the host, if the model is on a GPU."""

    def covers(self, other: "Form | None") -> bool:
        return other is not None and self == replace(other, differentiable=other.differentiable | self.differentiable)

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr((self.changed, self.aliases, self.types, self.written)).encode())


@dataclass(frozen=True)
class Outcome:
    answer: Answer
    """The numbers in the result, and then the results' sizes."""
    results: list[Tensor]
    leaves: list[Tensor]
    """The operands, as the results' autograd graph has them."""
    has_hooks: bool = False
    """Whether the function has hooked a gradient."""


@dataclass(frozen=True)
class Invocation:
    function: Function
    reason: Reason
    original: Callable[..., Any]
    arguments: Template
    """Of the positional ones, the named ones, and the values for `pending`."""
    pending: tuple[tuple[Any, Any], ...]
    """Python state that the forward pass has changed by now, which a program would change only at its end."""
    places: tuple[int, ...]
    """The last operands are these of the state's tensors."""
    requires_grad: tuple[bool, ...]
    read_only: tuple[bool, ...]
    """For each operand. The others are copied, in case the function writes to them."""
    modules: tuple[nn.Module, ...]
    """Those whose attributes it may set."""
    grad: bool
    autocast: Autocast
    home: torch.device
    """Where the model's code finds its parameters."""
    on_host: frozenset[int] = frozenset()
    """If that is a GPU, the operands that the function finds on the host."""
    writes: tuple[int, ...] = ()
    """Operands that it has written to in other calls. They count as written, so that one trace serves all."""
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    @property
    def tables(self) -> list[dict[str, Any]]:
        return [table for module in self.modules for table in (vars(module), *_torch.module_tables(module))]

    def run(
        self,
        operands: Sequence[Tensor],
        device: torch.device,
        state: State,
        resolve: Callable[[Any], Any],
        see: Callable[[torch.Generator], None] = lambda _: None,
    ) -> Outcome:
        """On operands that lie on `device`. It leaves the model as it was. `resolve` gives symbols their values."""
        devices = Devices(self.home, device)
        with torch.inference_mode(False), torch.set_grad_enabled(self.grad):
            leaves = [x.detach().requires_grad_(flag) for x, flag in zip(operands, self.requires_grad, strict=True)]
            with torch.enable_grad():
                given = [x if safe else x.clone() for x, safe in zip(leaves, self.read_only, strict=True)]
                given = [devices.fetched(x) if i in self.on_host else x for i, x in enumerate(given)]
            versions, count = list(map(_torch.version, given)), len(given) - len(self.places)
            own = dict(zip(self.places, given[count:], strict=True))
            for place, x in own.items():
                vars(x).update(surface.attributes(state.tensors[place]))
                if place < state.parameters:
                    _torch.pass_for_parameter(x)
            args, kwargs, values = everything = self.arguments.mapped(resolve).fill(given)
            before, watch, others = _contents(everything), Watch(), Watch()
            tables = self.tables
            with contextlib.ExitStack() as stack:
                stack.enter_context(state.swapped(own))
                stack.enter_context(refusing_collectives())
                if (outer := torch.get_default_dtype()) != self.default_dtype:  # a loop runs again in backward
                    torch.set_default_dtype(self.default_dtype)
                    stack.callback(torch.set_default_dtype, outer)
                for (container, key), value in zip(self.pending, values, strict=True):
                    stack.enter_context(_assigned(container, key, value))
                for container, key in self.pending:
                    if not any(container is table for table in tables):
                        others.anything(container, key)
                for index, table in enumerate(tables):
                    watch.table(str(index), table)
                try:
                    with self.autocast.entered(), _Redirector(self, devices, state, given, see) as redirector:
                        result = self.original(*args, **kwargs)
                finally:
                    changes = [] if watch.is_unchanged() else watch.changes()
                    for change in reversed(changes):
                        stack.callback(change.undo)
                if others.changes():
                    raise CaptureError(f"{self.function.name} changes what the forward pass has changed before it")
        if _contents(everything) != before:
            raise CaptureError(f"{self.function.name} changes one of its arguments")
        unseen = redirector.side_doors.written()
        written = tuple(
            i
            for i, x in enumerate(given)
            if _torch.version(x) != versions[i] or i in self.writes or _torch.storage_id(x) in unseen
        )
        if any(self.read_only[i] for i in written):
            raise CaptureError(f"{self.function.name} changes a parameter in place")
        changed = tuple((int(change.path), change.key) for change in changes)
        outcome = _outcome((result, [change.new for change in changes]), changed, given, written, leaves, devices)
        return replace(outcome, has_hooks=redirector.has_hooks)


def _outcome(
    pair: Any, changed: Any, given: list[Tensor], written: tuple[int, ...], leaves: list[Tensor], devices: Devices
) -> Outcome:
    template, tensors = split(pair, (*_NUMBERS, np.number, np.ndarray))
    for item in template.references:
        if isinstance(item, np.number | np.ndarray) and not isinstance(item, np.int64):
            raise CaptureError(f"NumPy's {type(item).__name__} cannot enter a graph")
    if any(x.layout != torch.strided for x in tensors):
        raise CaptureError("a sparse tensor cannot enter a graph")
    numbers = [x.item() if isinstance(x, np.generic) else x for x in template.references if isinstance(x, _NUMBERS)]
    template = template.mapped(lambda x: Number if isinstance(x, _NUMBERS) else x)
    positions = {id(x): index for index, x in enumerate(given)}
    results = [*(x for x in tensors if id(x) not in positions), *(given[i] for i in written)]
    form = Form(
        template,
        changed,
        tuple(positions.get(id(x)) for x in tensors),
        tuple((x.dtype, x.ndim) for x in results),
        written,
        frozenset(index for index, x in enumerate(results) if x.requires_grad),
        _sharing(given, results[: len(results) - len(written)]),
        frozenset(index for index, x in enumerate(results) if devices.is_on_host(x)),
    )
    return Outcome(Answer((*numbers, *(size for x in results for size in x.shape)), form), results, leaves)


def _sharing(given: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    groups: dict[int, list[int]] = {}
    for place, x in enumerate((*given, *results)):
        if x.layout == torch.strided and x.numel():
            groups.setdefault(_torch.storage_id(x), []).append(place)
    return tuple(tuple(places) for places in groups.values() if len(places) > 1 and places[-1] >= len(given))


def keeping_nothing() -> contextlib.AbstractContextManager[None]:
    """For a run that will not be differentiated. Unlike under `no_grad`, the function sees no difference."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


class Number:
    """Stands for one in a `Form`."""


def _contents(item: Any) -> object:
    template, tensors = split(item)
    return template, list(map(id, tensors))


@contextlib.contextmanager
def _assigned(container: Any, key: Any, value: Any) -> Any:
    watch = Watch()
    watch.anything(container, key)
    assign(container, key, value)
    try:
        yield
    finally:
        for change in watch.changes():
            change.undo()


class _SideDoors:
    """Aliases of the operands through which a write does not count in their versions: `.data`, and NumPy arrays."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self._storages = {_torch.storage_id(x) for x in given}
        self._tensors: list[tuple[Tensor, int]] = []
        self._arrays: list[tuple[int, np.ndarray, bytes]] = []

    def see(self, name: str, x: Tensor, result: Any) -> None:
        """After a torch function whose first argument was `x`."""
        if name == "data" and isinstance(result, Tensor) and result.layout == torch.strided:
            if _torch.storage_id(result) in self._storages:
                self._tensors.append((result, _torch.version(result)))
        elif isinstance(result, np.ndarray) and (storage := _torch.storage_id(x)) in self._storages:
            self._arrays.append((storage, result, result.tobytes()))

    def written(self) -> set[int]:
        """The storages that have been written to through them."""
        found = {_torch.storage_id(x) for x, version in self._tensors if _torch.version(x) != version}
        return found | {storage for storage, array, before in self._arrays if array.tobytes() != before}


class _Redirector(Showing):
    """Gives the function its operands for the model's tensors, also where it reaches them by a side path."""

    def __init__(
        self,
        call: Invocation,
        devices: Devices,
        state: State,
        given: list[Tensor],
        see: Callable[[torch.Generator], None],
    ) -> None:
        super().__init__(devices, call.autocast)
        self._places, self._see = state.every_place, see
        self._own = dict(zip(call.places, given[len(given) - len(call.places) :], strict=True))
        self._given, self._is_whole = set(map(id, given)), call.function is MODEL
        self.has_hooks, self.side_doors = False, _SideDoors(given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            with self:
                return surface.deep_copy(*args)
        surface.check_call(func, args, self._is_given)
        self._check_autograd(func, args, kwargs or {})
        self.has_hooks |= func is Tensor.register_hook or surface.name_of(func) == "grad_fn"
        result = self._call(func, args, kwargs or {})
        surface.check_result(func, args, result)
        return result

    def _is_given(self, x: Tensor) -> bool:
        return id(x) in self._given or id(latest(x)) in self._places

    def _check_autograd(self, func: Any, args: Any, kwargs: Any) -> None:
        """The operands are copies, with no history."""
        if func is torch.autograd.grad and not self._is_whole and any(map(self._is_given, args[1])):
            raise Escape("it differentiates inside a function that cannot be traced")
        is_flag = func is Tensor.requires_grad_ or surface.is_assignment(func)
        if not (is_flag and self._is_given(args[0])):
            return
        if surface.name_of(func) == "data":
            raise Escape("it assigns to `.data` inside a function that cannot be traced")
        is_state = id(latest(args[0])) in self._places or any(args[0] is x for x in self._own.values())
        if is_state and args[0].requires_grad != (*args[1:], *kwargs.values(), True)[0]:
            raise Escape("it freezes or unfreezes a parameter inside a function that cannot be traced")

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")

        def operand(x: Tensor) -> Tensor:
            if (place := self._places.get(id(latest(x)))) is None or place in self._own:
                return x if place is None else self._own[place]
            if name in _METADATA and not isinstance(func(*args, **kwargs), Tensor):
                return x
            raise Missing(place)

        args, kwargs = map_tensors((args, kwargs), operand)
        if func in _NORMS:
            found = [*args[_NORMS[func] : _NORMS[func] + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
            torch.autograd.graph.increment_version([x for x in found if x is not None])
        if (generator := kwargs.get("generator")) is not None:
            self._see(generator)
        result = self.devices.call(self._computed, func, args, kwargs)
        if args and isinstance(args[0], Tensor):
            self.side_doors.see(surface.name_of(func), args[0], result)
        return result

    def _computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self.autocast.call(func, args, kwargs, call_mixed)
