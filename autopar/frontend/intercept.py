"""The torch function mode under which a model is traced."""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import _torch
from autopar.frontend import functional, patterns
from autopar.frontend.autocast import Autocast, cast_arguments, map_tensors
from autopar.frontend.features import Feature
from autopar.frontend.reads import Reader
from autopar.frontend.successors import latest
from autopar.frontend.values import READERS, Guard


def _without_overrides(function: Any) -> Callable[..., Any]:
    """A copy of a `torch.nn.functional` function that does not hand itself to the mode, so that its calls do."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
        raise RuntimeError("assigning to `.data` changes the tensor's shape or dtype")
    tensor.detach().copy_(data.detach())


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: functional.cross_entropy,
    F.dropout: functional.dropout,
    # `.data` makes an alias that the tracer cannot see.
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}
_COMPOSITES: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: _without_overrides(F.multi_head_attention_forward)
}
_INSPECTIONS = (Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.grad, torch.autograd.backward)
_NORMS = (F.rms_norm, torch.rms_norm, torch.native_layer_norm, torch.linalg.vector_norm, torch.linalg.matrix_norm)
_CPU = torch.device("cpu")


class Interceptor(TorchFunctionMode):
    def __init__(
        self,
        fakes: Mapping[int, Tensor],
        autocast: Autocast,
        features: frozenset[Feature],
        recognizes: bool,
        reader: Reader,
        guard: Callable[..., Guard | None],
    ) -> None:
        """`fakes` has a stand-in for each real tensor, by id, for when the model reaches one by a side path.

        `guard(function, args, kwargs)` is asked when the model looks at a tensor's values.
        """
        super().__init__()
        self._reader, self._guard = reader, guard
        self._fakes = fakes
        self._autocast = autocast
        self._exempt = () if Feature.WIDE_NORMS in features else _NORMS
        attention = functools.partial(functional.attention, Feature.GENERAL_ATTENTION in features)
        self._replacements = _REPLACEMENTS | {F.scaled_dot_product_attention: attention}
        self._patterns = patterns.Patterns() if recognizes else None
        self._uniform_draws: list[Tensor] = []
        self._always_false: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._reader.paused():
            return self._call(func, args, kwargs)

    def _read_value(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if (guard := self._guard(func, args, kwargs)) is None:
                raise
        return guard.answer

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors((args, kwargs or {}), lambda tensor: self._fakes.get(id(latest(tensor)), tensor))
        if self._patterns and func in _INSPECTIONS:
            raise patterns.GradientsInspected
        if self._patterns and func is F.scaled_dot_product_attention and len(args) >= 3:
            k, v = map(self._patterns.ungrouped, args[1:3])
            if k.shape == v.shape != args[1].shape == args[2].shape and args[0].size(-3) == args[1].size(1):
                args, kwargs = (args[0], k, v, *args[3:]), kwargs | {"enable_gqa": True}
        if func in _COMPOSITES:
            with self:
                return _COMPOSITES[func](*args, **kwargs)
        if func is Tensor.__bool__ and any(args[0] is known for known in self._always_false):
            return False
        if func in READERS:
            return self._read_value(func, args, kwargs)
        if func is Tensor.cuda:
            return args[0]
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        if func is Tensor.to:
            args = [_CPU if isinstance(arg, str | torch.device) else arg for arg in args]

        ours = self._autocast.cuda_policy or func in self._replacements
        if ours and func not in self._exempt and (narrow := self._autocast.current()):
            args, kwargs = cast_arguments(func, args, kwargs, narrow)
        with _torch.without_autocast() if ours and not _touches_autocast(func) else contextlib.nullcontext():
            result = self._replacements[func](*args, **kwargs) if func in self._replacements else NotImplemented
            if result is NotImplemented and self._patterns and func is F.rms_norm:
                result = patterns.rms_norm(*args, **kwargs)
            if result is NotImplemented:
                result = func(*args, **kwargs)
            if self._patterns:
                result = self._patterns.see(func, args, kwargs, result)
        self._note_certainties(func, args, result)
        return result

    def _note_certainties(self, func: Any, args: Any, result: Any) -> None:
        """`if torch.rand([]) < rate` is no real branch when the rate is 0, as it is by default for LayerDrop."""
        if func is torch.rand and result.numel() == 1:
            self._uniform_draws.append(result)
        elif args and any(args[0] is draw for draw in self._uniform_draws):
            if func in (Tensor.lt, Tensor.__lt__) and isinstance(args[1], int | float) and args[1] <= 0:
                self._always_false.append(result)
            elif getattr(func, "__name__", "").endswith("_") and result is args[0]:
                self._uniform_draws = [draw for draw in self._uniform_draws if draw is not result]


def _touches_autocast(func: Any) -> bool:
    return "autocast" in getattr(func, "__name__", "")
