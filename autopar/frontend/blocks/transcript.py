"""A block's transcript: each torch function that its Python calls, with all that the trace of that call depends on.

Tensors go by *slot*: the order in which the block first mentions them. Two calls of blocks with equal transcripts make
equal nodes, whatever else their Python does. A transcript has only what is known to be safe to repeat.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar import _torch
from autopar.frontend import surface
from autopar.frontend.origin import is_script, users_frame
from autopar.frontend.patched import calls_a_patch

_FACTS = frozenset(
    """shape size dim ndim ndimension numel nelement __len__ dtype itemsize element_size requires_grad device layout
    is_floating_point is_complex is_cpu is_cuda is_meta is_nested is_sparse is_quantized result_type""".split()
)
"""What Python may ask of a tensor. The answers follow from the transcript so far."""
_VIEW_ATTRIBUTES = frozenset(("T", "mT", "H", "mH", "data", "real", "imag"))
_UNREPEATABLE = frozenset(("requires_grad_", "detach_", "grad", "backward"))
_ATOMS = frozenset(
    (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
)


class Unrepeatable(Exception):
    """The block does something that a transcript cannot hold, or something other than its transcript says."""


@dataclass(frozen=True, slots=True)
class _Slot:
    """In a result, a tensor that the block has met before."""

    index: int


@dataclass(frozen=True, slots=True)
class _New:
    """In a result, a new tensor."""

    meta: Tensor
    requires_grad: bool


@dataclass(frozen=True, slots=True)
class Step:
    call: list[Any]
    """The function, its arguments and their circumstances, flat."""
    result: Any = None
    is_run: bool = False
    """Whether it involves no tensor and must run every time, as setting the grad mode must."""


class Transcriber:
    """Follows one call of a block, and turns each call of a torch function into the form that steps compare by."""

    def __init__(self, describe_input: Callable[[Tensor], tuple[fx.Node, object]]) -> None:
        self._describe_input = describe_input
        self.tensors: list[Tensor] = []
        """By slot."""
        self._slots: dict[int, int] = {}
        self.inputs: list[tuple[Tensor, fx.Node]] = []
        """The tensors that the block has not made itself, each with its node."""

    def slot_of(self, x: Tensor) -> int | None:
        return self._slots.get(id(x))

    def _add(self, x: Tensor) -> None:
        self._slots[id(x)] = len(self.tensors)
        self.tensors.append(x)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        call = [function]
        self._flatten(args, call)
        if kwargs:
            self._flatten(tuple(kwargs.items()), call)
        if not _is_fact(function):
            if (state := _torch.ambient_state()) is None:
                raise Unrepeatable("it runs under a mode, a transform or hooks on saved tensors")
            if calls_a_patch(function):
                raise Unrepeatable(f"`{function.__name__}` calls a function that the script has replaced")
            frame = users_frame()
            call += state, frame and (frame.f_code.co_filename, frame.f_lineno)
        return call

    def _flatten(self, items: Sequence[Any], call: list[Any]) -> None:
        """With each item's type, as 1, 1.0 and True are equal."""
        call.append(len(items))
        for item in items:
            kind = type(item)
            if (slot := self._slots.get(id(item))) is not None:
                call += Tensor, slot
            elif kind in _ATOMS:
                call += kind, item
            elif kind is float:
                call += kind, item.hex()
            elif kind in (tuple, list, slice):
                call.append(kind)
                self._flatten((item.start, item.stop, item.step) if kind is slice else item, call)
            elif isinstance(item, Tensor):
                node, description = self._describe_input(item)
                self.inputs.append((item, node))
                self._add(item)
                call += fx.Node, description
            else:
                raise Unrepeatable(f"it passes a {kind.__name__} to an operator")


class Writer(Transcriber):
    """Writes the transcript of a call that is being traced."""

    def __init__(self, describe_input: Callable[[Tensor], tuple[fx.Node, object]]) -> None:
        super().__init__(describe_input)
        self.steps: list[Step] = []

    def before(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the call, for `after`."""
        name = surface.name_of(function)
        is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__")
        is_read = not surface.is_assignment(function) and (name in _FACTS or name in _VIEW_ATTRIBUTES)
        if not surface.is_torchs(function) or name in _UNREPEATABLE or (is_attribute and not is_read):
            raise Unrepeatable(f"it uses `{name}`")
        if name in surface.LAYOUT and (frame := users_frame()) and is_script(frame.f_code.co_filename):
            raise Unrepeatable("it asks for strides")
        return self._call(function, args, kwargs)

    def after(self, call: list[Any], result: Any, made_nodes: bool) -> None:
        function, count = call[0], len(self.tensors)
        if _is_fact(function):
            step = Step(call, result)
        elif not made_nodes and not any(item is Tensor or item is fx.Node for item in call):
            step = Step(call, None if type(result) in _ATOMS else self._result(result), is_run=True)
        else:
            step = Step(call, self._result(result))
        if not made_nodes and (len(self.tensors) > count or not (step.is_run or _is_fact(function) or step.result)):
            raise Unrepeatable(f"`{surface.name_of(function)}` does something that the graph does not show")
        self.steps.append(step)

    def mark(self, event: str) -> None:
        self.steps.append(Step([event]))

    def _result(self, item: Any) -> Any:
        if item is None:
            return None
        if isinstance(item, tuple | list) and not isinstance(item, torch.Size):
            return type(item)([self._result(child) for child in item])
        if not isinstance(item, Tensor):
            raise Unrepeatable(f"it takes a {type(item).__name__} from a tensor")
        if (slot := self.slot_of(item)) is not None:
            return _Slot(slot)
        if not is_dense(item) or isinstance(item, nn.Parameter):
            raise Unrepeatable("it makes a tensor that is not a dense fake")
        self._add(item)
        return _New(_torch.FakeMaker.meta(item.shape, item.stride(), item.dtype), item.requires_grad)


class Follower(Transcriber):
    """Answers a call's torch functions from a transcript, with stand-ins for tensors, for as long as they match it."""

    def __init__(
        self,
        describe_input: Callable[[Tensor], tuple[fx.Node, object]],
        steps: Sequence[Step],
        maker: _torch.FakeMaker,
        output: int,
        output_meta: Tensor,
    ) -> None:
        """The stand-in in the slot `output` is made over `output_meta`. The others share the transcript's storages."""
        super().__init__(describe_input)
        self._steps, self._maker, self._output, self._output_meta = iter(steps), maker, output, output_meta
        self.stand_ins: list[Tensor] = []

    def answer(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        step = self._expect(self._call(function, args, kwargs))
        if step.is_run:
            return function(*args, **kwargs)
        return step.result if _is_fact(function) else self._result(step.result)

    def mark(self, event: str) -> None:
        self._expect([event])

    def _expect(self, call: list[Any]) -> Step:
        if (step := next(self._steps, None)) is None or step.call != call:
            raise Unrepeatable(f"it differs from an earlier block at {getattr(call[0], '__name__', call[0])}")
        return step

    def _result(self, item: Any) -> Any:
        if type(item) is _New:
            meta = self._output_meta if len(self.tensors) == self._output else item.meta
            self._add(x := self._maker.over(meta, item.requires_grad))
            self.stand_ins.append(x)
            return x
        if type(item) is _Slot:
            return self.tensors[item.index]
        return None if item is None else type(item)([self._result(child) for child in item])


def is_dense(x: Tensor) -> bool:
    is_special = x.is_conj() or x.is_neg() or x.is_quantized or x.is_nested
    return type(x) is _torch.FakeTensor and x.layout == torch.strided and not is_special


@functools.lru_cache(maxsize=2**12)
def _is_fact(function: Any) -> bool:
    name = surface.name_of(function)
    return name in _FACTS or name in surface.LAYOUT
