"""The script's memoized functions run outside the trace, so that their caches get real tensors, as in plain PyTorch.

    @functools.cache
    def table(size): return torch.arange(size) * settings.scale

To the graph, such a tensor is a constant.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch import modes
from autopar.frontend.data_dependent.chance import Chance
from autopar.frontend.devices import Devices, Showing
from autopar.frontend.hints import Escape
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.patched import past_patches
from autopar.frontend.python_state.memoized import tensors_in
from autopar.frontend.python_state.reads import Reader, Surrounding


class Filler:
    """For one trace, which has these `inputs` and `devices`. Real tensors lie on `device`.

    Unless it `is_for_real`, the model is only planned, and what it caches lies on the wrong device.
    """

    def __init__(
        self, devices: Devices, device: torch.device, autocast: Autocast, inputs: Sequence[Tensor], is_for_real: bool
    ) -> None:
        self._devices, self._device, self._autocast = devices, device, autocast
        self._inputs, self._is_for_real = inputs, is_for_real
        self._filled: list[Any] = []

    def of(self, functions: Sequence[Any], reader: Reader) -> Surrounding:
        """What surrounds each call of the code that these memoize."""
        return functools.partial(self._begin, functions, reader)

    def close(self) -> None:
        for function in () if self._is_for_real else self._filled:
            function.cache_clear()

    def _begin(self, functions: Sequence[Any], reader: Reader, frame: FrameType) -> Callable[[Any], None] | None:
        given = set(map(id, frame.f_locals.values()))
        if not given.isdisjoint(map(id, self._inputs)):  # to be rid of that key, the whole cache would be cleared
            raise Escape("a memoized function has one of the call's tensors as a key")
        if not modes.is_recording() or _has_fakes(list(frame.f_locals.values()), 2):
            return None
        stack, devices, default = (
            contextlib.ExitStack(),
            Devices(self._devices.home, self._device),
            modes.default_device(),
        )
        for x in self._inputs:
            devices.place(x, self._devices.of(x))
        before = Chance.now(self._device)
        stack.enter_context(_torch.outside_trace())
        stack.enter_context(default or contextlib.nullcontext())
        stack.enter_context(_WithoutFakes(devices, self._autocast, reader))

        def end(result: Any) -> None:
            stack.close()
            if _has_fakes(result) or Chance.now(self._device) != before:
                raise Escape("a memoized function keeps a draw, or a tensor that differs from call to call")
            for x in tensors_in(result):
                self._devices.place(x, devices.of(x))
                self._filled += functions

        return end


class _WithoutFakes(Showing):
    """A fake that only lends its dtype, device or shape, as in `self.weight.new_ones(n)`, leaves the result real."""

    def __init__(self, devices: Devices, autocast: Autocast, reader: Reader) -> None:
        super().__init__(devices, autocast)
        self._reader = reader

    @past_patches
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._reader.paused():
            return super().__torch_function__(func, types, self._real(func, args), kwargs)

    def _real(self, func: Any, args: Any) -> Any:
        name = getattr(func, "__name__", "")
        is_maker = name.startswith("new_") or name.endswith("_like")
        place = 0 if is_maker else 1 if name in ("to", "type_as") else len(args)
        if place < len(args) and isinstance(fake := args[place], _torch.FakeTensor):
            like = {"dtype": fake.dtype, "device": self.devices.of(fake)}
            real = super().__torch_function__(torch.empty, (), (fake.shape if name.endswith("_like") else (0,),), like)
            args = (*args[:place], real, *args[place + 1 :])
        return args


def _has_fakes(item: Any, depth: int = 6) -> bool:
    return any(isinstance(x, _torch.FakeTensor) for x in tensors_in(item, depth))
