"""The torch function mode under which a model is traced."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.modes import is_recording, without_overrides
from autopar.frontend import aliasing, surface
from autopar.frontend.blocks.reuse import Blocks
from autopar.frontend.callers import Function, running
from autopar.frontend.data_dependent import text
from autopar.frontend.data_dependent.guards import Guards, Unreadable, site_of
from autopar.frontend.data_dependent.loops import LoopFinder
from autopar.frontend.data_dependent.pieces import Pieces
from autopar.frontend.data_dependent.plain import Plain
from autopar.frontend.data_dependent.skips import Skips
from autopar.frontend.devices import Devices, Showing
from autopar.frontend.gradients import has_opaque_backward, leaves_of
from autopar.frontend.hints import Escape, Reason, Retrace
from autopar.frontend.intermediates import is_entangled
from autopar.frontend.lowerings import (
    attention,
    convolution,
    functional,
    gpu_only,
    masked,
    patterns,
    ranges,
    recurrent,
    sparse,
)
from autopar.frontend.lowerings.autocast import Autocast, cast_arguments, map_tensors
from autopar.frontend.lowerings.written_attention import WrittenAttention
from autopar.frontend.origin import Recorder, is_script
from autopar.frontend.patched import past_patches
from autopar.frontend.python_state.messages import Messages
from autopar.frontend.python_state.reads import Reader
from autopar.frontend.reentrant import Reentrant
from autopar.frontend.stand_ins import StandIns

_THROUGH_DATA: dict[Any, Callable[..., Any]] = {
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.data.__set__: aliasing.rebind,  # type: ignore[attr-defined]
}
"""`.data` makes an alias that the tracer cannot see."""
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **_THROUGH_DATA,
    F.dropout: functional.dropout,
    Tensor.__setitem__: masked.set_item,
    torch.masked_scatter: masked.masked_scatter,
    Tensor.masked_scatter: masked.masked_scatter,
    Tensor.masked_scatter_: masked.masked_scatter_,
}
_OWN_BACKWARD: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: functional.cross_entropy,
    F.conv1d: convolution.conv1d,
    F.ctc_loss: functional.ctc_loss,
    F.embedding: functools.partial(sparse.look_up, F.embedding),
    F.embedding_bag: functools.partial(sparse.look_up, F.embedding_bag),
    torch._grouped_mm: functional.grouped_mm,
}
_TRUTHS = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
_UNSPLIT_DRAWS = (
    *(torch.poisson, torch.binomial, torch._standard_gamma, torch._sample_dirichlet),
    *(Tensor.cauchy_, Tensor.geometric_, Tensor.log_normal_, Tensor.random_),
)
_COMPOSITES: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: lambda *args, **kwargs: without_overrides(F.multi_head_attention_forward)(
        *args, **kwargs
    ),
    torch._pack_padded_sequence: recurrent.pack,
    torch._pad_packed_sequence: recurrent.pad,
}
_INSPECTIONS = (Tensor.register_hook, torch.autograd.grad)
_GET_GRAD = inspect.getattr_static(Tensor, "grad").__get__
_MAY_COPY = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"))
"""Whether these give a view depends on the strides."""


class Interceptor(Showing):
    plain: Plain
    skips: Skips
    blocks: Blocks
    messages: Messages

    def __init__(
        self,
        inputs: Sequence[Tensor],
        stand_ins: StandIns,
        autocast: Autocast,
        device: str,
        devices: Devices,
        reader: Reader,
        recorder: Recorder,
        guards: Guards,
    ) -> None:
        super().__init__(devices, autocast)
        self._stand_ins, self.reader, self._recorder = stand_ins, reader, recorder
        self._guards, self._hints = guards, guards.hints
        self._given = set(map(id, inputs))
        self._replacements = _replacements(device, self._hints.is_differentiated_twice)
        self._patterns = None if self._hints.bans_patterns else patterns.Patterns()
        self.attentions = self._patterns and WrittenAttention(
            device, self._hints, self._patterns.bypassed, lambda: site_of(running())
        )
        self.reentrant = Reentrant()
        self._pieces = Pieces(self._hints, self._call)
        self._loops = None if self._hints.is_differentiated_twice else LoopFinder(guards.frame_keys)
        self._uniform_draws: list[Tensor] = []
        self._always_false: list[tuple[Tensor, int]] = []
        """Each with its version then."""
        self.asked_for_layout: set[int] = set()
        self.perhaps_copied: set[int] = set()
        """These two are storages."""
        self.script_asked_for_layout: set[int] = set()
        """Those of the first that the script's own code has asked about. A library asks only to avoid a copy."""
        self.scripts_views: list[aliasing.PerhapsCopy] = []
        self.has_asked_for_grad = False
        self.has_marked_dirty = False
        """Whether a custom `Function` has given a tensor another history, which no node shows."""
        self.has_saved_through_hooks = False
        """Whether backward may run a hook that unpacks a saved tensor."""
        self.differentiated: list[Tensor] = []
        """Those whose gradients the forward pass takes."""
        self.behind_derivatives: list[Tensor] = []
        """The leaves behind what it differentiates."""
        self.derivatives = 0
        """Its calls of `autograd.grad`."""
        self.through_data: set[int] = set()
        """The storages of the tensors whose `.data` it has taken or set."""
        self.libraries_leaves: list[Tensor] = []
        """Activations that a library makes require grad, as transformers does for checkpointing's sake."""
        self.failure: tuple[RuntimeError, tuple[Function, ...]] | None = None
        """The first error that a fake has raised, with the functions that were running. The model may catch it."""

    def own(self, tensor: Tensor) -> Tensor:
        """The trace's own tensor for one that the model holds."""
        self.blocks.check_use(tensor)
        return self.reentrant.recorded(self._pieces.real(self._stand_ins.of(tensor)))

    def _operand(self, tensor: Tensor) -> Tensor:
        """A real tensor on the GPU, as from a memoized function, could not meet the trace's fakes."""
        x = self.own(tensor)
        if type(x) is Tensor and x.is_cuda and not x.requires_grad and x.layout == torch.strided and is_recording():
            self.devices.place(x := _torch.constant_on_cpu(x), self.devices.home)
        return x

    def has_bypassed(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a pattern may have cut these tensors, or a backward of the model's own, out of the graph."""
        if self._patterns is None:
            return False
        return self.has_marked_dirty or not self._patterns.bypassed.isdisjoint(map(id, tensors))

    @past_patches
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            with self:
                return surface.deep_copy(*args)
        with self.reader.paused():
            return self.devices.call(functools.partial(self.blocks.call, self._seen), func, args, kwargs or {})

    def _seen(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (result := self._guards.selections.see(func, args, kwargs)) is not NotImplemented:
            return result
        if (result := self._pieces.see(func, args, kwargs)) is NotImplemented:
            result = self._checked(func, args, kwargs)
            frames = self._loops and self._loops.see(func, args, result, len(self._recorder.entered))
            if frames and self._hints.run_plain(self._guards.callers(frames)[:1], Reason.LOOP):
                raise Retrace
        return result

    def _checked(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func == _GET_GRAD and not (args[0].requires_grad or isinstance(args[0], nn.Parameter)):
            self.has_asked_for_grad = True
            return None
        surface.check_call(func, args, lambda x: id(self.own(x)) in self._given)
        if func is Tensor.register_hook and is_entangled(args[0].grad_fn):
            raise Escape("it hooks a tensor that a function which cannot be traced both returns and uses")
        if func in (Tensor.__repr__, Tensor.__format__) and text.is_for_output():
            return self.messages.field(self.own(args[0]), args[1] if func is Tensor.__format__ else None)
        if func in (Tensor.__repr__, Tensor.__format__) and not text.is_in_a_message():
            raise Unreadable
        position = self._recorder.position
        try:
            result = self._call(func, args, kwargs)
        except RuntimeError as error:
            self.failure = self.failure or (error, self._guards.callers(running()))
            raise
        surface.check_result(func, args, result)
        name = surface.name_of(func)
        if name == "requires_grad_" or (name == "requires_grad" and surface.is_assignment(func)):
            if not any(is_script(frame.f_code.co_filename) for frame in running()[:1]):
                self.libraries_leaves.append(args[0])
        elif (name in surface.LAYOUT or name in _MAY_COPY) and args and isinstance(args[0], _torch.FakeTensor):
            self._note_layout(name, args[0], kwargs, result, position)
        return result

    def _note_layout(self, name: str, x: Tensor, kwargs: Any, result: Any, position: int) -> None:
        """After a call whose result depends on the strides of `x`."""
        storage = _torch.storage_id(x)
        (self.asked_for_layout if name in surface.LAYOUT else self.perhaps_copied).add(storage)
        is_conversion = name == "contiguous" or "memory_format" in kwargs
        if (result is x and not is_conversion) or not any(is_script(f.f_code.co_filename) for f in running()[:1]):
            return
        if name in surface.LAYOUT:
            self.script_asked_for_layout.add(storage)
        elif _torch.storage_id(result) == storage:
            self.scripts_views.append(aliasing.PerhapsCopy(position, storage, result is x))

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors((args, kwargs), self._operand)
        self.has_marked_dirty |= surface.marks_dirty(func, args)
        self.has_saved_through_hooks |= _torch.has_saved_tensors_hooks()
        if self._patterns and func in _INSPECTIONS:
            self._hints.bans_patterns = True
            raise Retrace
        if func is torch.autograd.grad:
            self.differentiated += args[1]
            self.behind_derivatives += leaves_of([x for x in args[0] if isinstance(x, Tensor)])
            self.derivatives += 1
        if surface.name_of(func) == "data" and isinstance(args[0], _torch.FakeTensor):
            self.through_data.add(_torch.storage_id(args[0]))
        if func is torch.autograd.grad and kwargs.get("create_graph"):
            self._allow_second_derivative(args[0], args[1])
        if func in _COMPOSITES:
            with self, self.reader.resumed():
                return _COMPOSITES[func](*args, **kwargs)
        if func in _TRUTHS and args[0].numel() == 1:
            return self._truth(args[0])
        if func is Tensor.tolist:
            self._pieces.note(args[0], listed := self._guards.to_list(args[0]))
            return listed
        if func is torch.autograd.grad:
            with self.in_backward(), self.reader.resumed():
                return func(*args, **kwargs)
        return self._operator(func, args, kwargs)

    def in_backward(self) -> Showing:
        """The mode for `autograd.grad`, if that may run the model's own code."""
        return _InBackward(self.devices, self._autocast, self._stand_ins)

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_drawn = func is torch.rand and site_of(running()) in self._hints.draws
        if is_drawn or func in _UNSPLIT_DRAWS or kwargs.get("generator") is not None:
            result = self._call_plain(func, args, kwargs, Reason.CHANCE)
            _torch.node_of(result).meta["is_drawn"] = is_drawn
            return result
        if func in ranges.CHECKS and not self._guards.selections.are_in((args, kwargs)):
            ranges.CHECKS[func](*args, **kwargs)
        try:
            with self.reader.resumed() if surface.may_call_back(func, args, kwargs) else contextlib.nullcontext():
                result = self._traced(func, args, kwargs)
        except _torch.DATA_DEPENDENT_ERRORS:
            return self._call_plain(func, args, kwargs, Reason.VALUES)
        self._note_certainties(func, args, result)
        return result

    def _call_plain(self, func: Any, args: Any, kwargs: Any, reason: Reason) -> Any:
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": self.devices.target}
        return self.plain.call(Function(f"torch.{getattr(func, '__name__', func)}"), func, args, kwargs, reason)

    def _allow_second_derivative(self, outputs: Sequence[Tensor], inputs: Sequence[Any]) -> None:
        if not has_opaque_backward(outputs, inputs):
            return
        if self._hints.is_differentiated_twice:
            raise Escape("it takes a second derivative through a function that cannot be traced")
        self._hints.is_differentiated_twice = True
        for function in [function for function, reason in self._hints.plain.items() if reason is Reason.LOOP]:
            self._hints.decline(function)
        raise Retrace

    def _truth(self, x: Tensor) -> bool:
        if any(x is known and _torch.version(x) == version for known, version in self._always_false):
            return False
        x = x if x.dtype == torch.bool else x != 0
        return bool(self._guards.numbers(x)[0] if (side := self.skips.branch(x)) is None else side)

    def _traced(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not self.attentions or self._guards.selections.are_in((args, kwargs)):
            return self._lowered(func, args, kwargs)
        return self.attentions.see(self.attentions.position(), args, kwargs, self._lowered(func, args, kwargs))

    def _lowered(self, func: Any, args: Any, kwargs: Any) -> Any:
        finder = None if self._guards.selections.are_in((args, kwargs)) else self._patterns
        if finder and func is F.scaled_dot_product_attention and len(args) >= 3:
            k, v = map(finder.ungrouped, args[1:3])
            if k.shape == v.shape != args[1].shape == args[2].shape and args[0].size(-3) == args[1].size(1):
                args, kwargs = (args[0], k, v, *args[3:]), kwargs | {"enable_gqa": True}
        if func in recurrent.LAYERS and not self._hints.is_differentiated_twice:
            result = recurrent.layers(recurrent.LAYERS[func], self.autocast, *args, **kwargs)
            if result is not NotImplemented:
                return result
        ours = self.autocast.cuda_policy or func in self._replacements
        if ours and (narrow := self.autocast.current()):
            args, kwargs = cast_arguments(func, args, kwargs, narrow)
        with _torch.without_autocast() if ours and not _touches_autocast(func) else contextlib.nullcontext():
            result = self._replacements[func](*args, **kwargs) if func in self._replacements else NotImplemented
            if result is NotImplemented and finder and func is F.rms_norm:
                result = patterns.rms_norm(*args, **kwargs)
            if result is NotImplemented:
                result = func(*args, **kwargs)
            return finder.see(func, args, kwargs, result) if finder else result

    def _note_certainties(self, func: Any, args: Any, result: Any) -> None:
        """`if torch.rand([]) < rate` is no real branch when the rate is 0, as it is by default for LayerDrop."""
        if func is torch.rand and result.numel() == 1:
            self._uniform_draws.append(result)
            _torch.node_of(result).meta["site"] = site_of(running())
        elif args and any(args[0] is draw for draw in self._uniform_draws):
            if func in (Tensor.lt, Tensor.__lt__) and isinstance(args[1], int | float) and args[1] <= 0:
                self._always_false.append((result, _torch.version(result)))
            elif getattr(func, "__name__", "").endswith("_") and result is args[0]:
                self._uniform_draws = [draw for draw in self._uniform_draws if draw is not result]


class _InBackward(Showing):
    """A custom `backward` or a hook may do no more to a stand-in than `forward` may."""

    def __init__(self, devices: Devices, autocast: Autocast, stand_ins: StandIns) -> None:
        super().__init__(devices, autocast)
        self._stand_ins = stand_ins

    @past_patches
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        surface.check_call(func, args, lambda _: False)
        if is_recording():
            args, kwargs = map_tensors((args, kwargs), self._stand_ins.of)
        return super().__torch_function__(_THROUGH_DATA.get(func, func), types, args, kwargs)


def _replacements(device: str, is_differentiated_twice: bool) -> dict[Any, Callable[..., Any]]:
    """For a second derivative, only those that are made of torch's own operators."""
    usual = _REPLACEMENTS | (gpu_only.REPLACEMENTS if device == "cuda" else {})
    if is_differentiated_twice:
        return usual | {F.scaled_dot_product_attention: attention.unfused_attention}
    fused = functools.partial(attention.scaled_dot_product_attention, device)
    return usual | _OWN_BACKWARD | {F.scaled_dot_product_attention: fused}


def _touches_autocast(func: Any) -> bool:
    return "autocast" in getattr(func, "__name__", "")
