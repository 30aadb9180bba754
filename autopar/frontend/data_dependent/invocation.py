"""One call of a function that runs in plain PyTorch, on tensors that a graph gives it and takes back.

The tracer tries it out with this code, and the runtime runs it with the same.
"""

import contextlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import CaptureError, UsageError
from autopar.frontend import surface
from autopar.frontend.callers import Function
from autopar.frontend.collectives import refusing_collectives
from autopar.frontend.data_dependent.crossing import Copier, are_alike, check_copies, containers_of
from autopar.frontend.data_dependent.redirector import Missing, Redirector
from autopar.frontend.devices import Devices
from autopar.frontend.gradients import leaves_of
from autopar.frontend.hints import Answer, Escape, Reason
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Identity, Parts, Splitter, Template
from autopar.frontend.successors import latest
from autopar.frontend.watch import Watch, assign

_NUMBERS = (int, float)
"""A symbol can stand for these. NumPy's numbers round, wrap, compare and become tensors unlike Python's."""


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
    storages: Sequence[int] = ()
    """Of the operands, as the function had them."""
    buffers: Sequence[tuple[int, Tensor, int]] = ()
    """The copies that it had of the model's tensors, each with its place and its version afterwards."""
    parameters: Mapping[int, Tensor] = field(default_factory=dict)
    """By place, the operands that it had for parameters."""


@dataclass(frozen=True)
class Invocation:
    function: Function
    reason: Reason
    original: Callable[..., Any]
    arguments: Template
    """Of the positional ones, the named ones, and the values for `pending`."""
    homes: tuple[int | None, ...]
    """For each tensor in those, its place if it is one of the state's. The others are the first operands."""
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
    runs_script: bool = False
    """Whether it is the script's own code, or is passed some, or a container that the model holds.

    A trial may not have taken all of that code's branches, and a `shuffle` may have changed nothing.
    """
    writes: tuple[int, ...] = ()
    """Operands that it has written to in other calls. They count as written, so that one trace serves all."""
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    is_inference: bool = field(default_factory=torch.is_inference_mode_enabled)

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
                    x.__class__ = nn.Parameter
            rest = iter(given)
            template = self.arguments.mapped(lambda x: Identity(resolve(x.item)) if type(x) is Identity else resolve(x))
            args, kwargs, values = everything = template.fill([next(rest) if x is None else own[x] for x in self.homes])
            held = {id(x.item if type(x) is Identity else x) for x in template.references}
            before, marks, watch, others = _contents(everything, held), list(map(marks_of, given)), Watch(), Watch()
            redirector = Redirector(
                self.function, devices, self.autocast, state.every_place, given, own, self.read_only, see
            )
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
                    inference = torch.inference_mode() if self.is_inference else contextlib.nullcontext()
                    with inference, torch.set_grad_enabled(self.grad), self.autocast.entered(), redirector:
                        result = self.original(*args, **kwargs)
                        if torch.is_grad_enabled() != self.grad:
                            raise CaptureError(f"{self.function.name} leaves the grad mode changed")
                finally:
                    changes = [] if watch.is_unchanged() else watch.changes()
                    for change in reversed(changes):
                        stack.callback(change.undo)
                    unseen = redirector.unseen_writes()
                if others.changes():
                    raise CaptureError(f"{self.function.name} changes what the forward pass has changed before it")
        if not (are_alike(before, _contents(everything, held)) and all(map(is_unmarked, given, marks))):
            raise CaptureError(f"{self.function.name} changes one of its arguments")
        written = tuple(
            i
            for i, x in enumerate(given)
            if _torch.version(x) != versions[i] or i in self.writes or redirector.storages[i] in unseen
        )
        if any(self.read_only[i] for i in written):  # the call cannot start again, as it would write twice
            raise UsageError(f"{self.function.name} changes a parameter in place, outside Python. Do that in Python.")
        parts = Splitter((*_NUMBERS, np.number, np.ndarray)).parts_of((result, [change.new for change in changes]))
        passed = set(map(id, before.copied)) | held
        for item in parts.copied:
            if not isinstance(item, tuple) and (id(item) in passed or state.holds(item)):
                raise CaptureError(f"{self.function.name} returns or stores a {type(item).__name__} that others hold")
        if redirector.hooks and containers_of(redirector.hooks).intersection(map(id, (*before.copied, *parts.copied))):
            raise Escape(f"a hook in {self.function.name}, which cannot be traced, may fill a copy of a container")
        changed = tuple((int(change.path), change.key) for change in changes)
        outcome = _outcome(parts, changed, given, written, leaves, devices, self.grad)
        buffers = [(place, x, _torch.version(x)) for place, x in own.items() if place >= state.parameters]
        parameters = {place: x for place, x in own.items() if place < state.parameters}
        outcome = replace(outcome, has_hooks=redirector.has_hooks, storages=redirector.storages)
        return replace(outcome, buffers=buffers, parameters=parameters)

    def check_leaves(self, outcome: Outcome, state: State) -> None:
        """TorchScript and a custom `Function` take tensors that no torch function mode sees."""
        given = set(map(id, outcome.leaves))
        # A view that is taken under `no_grad` has its base's flag, and passes for a leaf.
        results = [x for x in outcome.results if self.grad or x.grad_fn or _torch.base_of(x) is None]
        for leaf in (leaf for leaf in leaves_of(results) if id(leaf) not in given):
            if (place := state.every_place.get(id(latest(leaf)))) is not None and place not in self.places:
                raise Missing(place)
            raise CaptureError(f"{self.function.name} uses a tensor that requires grad and is not the model's")


def _outcome(
    pair: Parts,
    changed: Any,
    given: list[Tensor],
    written: tuple[int, ...],
    leaves: list[Tensor],
    devices: Devices,
    grad: bool,
) -> Outcome:
    template, tensors, copied = pair
    check_copies(copied)
    for item in template.references:
        if isinstance(item, np.number | np.ndarray) and not isinstance(item, np.integer):  # that is a constant
            raise CaptureError(f"NumPy's {type(item).__name__} cannot enter a graph")
    if any(x.layout != torch.strided for x in tensors):
        raise CaptureError("a sparse tensor cannot enter a graph")
    numbers = [x for x in template.references if type(x) in _NUMBERS]
    template = template.mapped(lambda x: Number if type(x) in _NUMBERS else x)
    positions = {id(x): index for index, x in enumerate(given)}
    made = [x for x in tensors if id(x) not in positions]
    results = [*made, *(given[i] for i in written)]
    if any(map(surface.attributes, made)):
        raise CaptureError("a tensor that has attributes cannot enter a graph")
    form = Form(
        template,
        changed,
        tuple(positions.get(id(x)) for x in tensors),
        tuple((x.dtype, x.ndim) for x in results),
        written,
        frozenset(
            index for index, x in enumerate(results if grad else made) if x.grad_fn or (grad and x.requires_grad)
        ),
        _sharing(given, made),
        frozenset(index for index, x in enumerate(results) if devices.is_on_host(x)),
    )
    return Outcome(Answer((*numbers, *(size for x in results for size in x.shape)), form), results, leaves)


def _sharing(given: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    tensors = {place: x for place, x in enumerate((*given, *results)) if x.layout == torch.strided and x.numel()}
    groups: list[list[int]] = []
    reached = 0
    for (start, size), place in sorted((_memory(x), place) for place, x in tensors.items()):
        if start >= reached:
            groups.append([])
        groups[-1].append(place)
        reached = max(reached, start + size)
    return tuple(sorted(tuple(sorted(places)) for places in groups if len(places) > 1 and max(places) >= len(given)))


def _memory(x: Tensor) -> tuple[int, int]:
    """Its storage's address and size. A view that has gone through NumPy has another storage, inside its base's."""
    if x.is_meta or type(x) not in (Tensor, nn.Parameter):
        return _torch.storage_id(x), 1
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def keeping_nothing() -> contextlib.AbstractContextManager[None]:
    """For a run that will not be differentiated. Unlike under `no_grad`, the function sees no difference."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


class Number:
    """Stands for one in a `Form`."""


def _contents(item: Any, held: set[int]) -> Parts:
    return Copier(lambda x: id(x) in held).parts_of(item)


def marks_of(x: Tensor) -> tuple[Any, ...]:
    """What a function can change of a tensor other than its values."""
    return x.shape, x.stride(), x.requires_grad, dict(vars(x))


def is_unmarked(x: Tensor, marks: tuple[Any, ...]) -> bool:
    shape, strides, requires_grad, attributes = marks
    is_kept = (x.shape, x.stride()) == (shape, strides) and x.requires_grad >= requires_grad
    return is_kept and vars(x).keys() == attributes.keys() and all(vars(x)[k] is v for k, v in attributes.items())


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
