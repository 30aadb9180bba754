"""Fake tensors that are made by hand. FakeTensor's constructor checks so much that it would take most of the time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

without_function_modes = torch._C.DisableTorchFunction

_CPU = torch.device("cpu")


class FakeMaker:
    """Makes the fake CPU tensors of one mode, without dispatching an operator to it."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        with without_function_modes(), torch.inference_mode(False):
            sample = FakeTensor(mode, self.meta((), (), torch.float32), _CPU)
        self._attributes, self._keys = vars(sample), torch._C._dispatch_keys(sample).raw_repr()

    @staticmethod
    def of(mode: Any) -> "FakeMaker":
        """The one that is kept with this mode."""
        if "autopar_maker" not in vars(mode):
            mode.autopar_maker = FakeMaker(mode)
        return mode.autopar_maker  # type: ignore[no-any-return]

    def could_make(self, x: Tensor) -> bool:
        """Whether a fake is dense, on the CPU, and has no special bit, as a conjugate or an inference tensor has."""
        return torch._C._dispatch_keys(x).raw_repr() == self._keys

    @staticmethod
    def meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        with no_dispatch(), without_function_modes():
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def like(self, x: Tensor) -> Tensor:
        """A contiguous leaf of this tensor's type, which passes for a parameter if that is one."""
        shape, dtype = x.shape, x.dtype
        if all(type(size) is int for size in shape):
            with no_dispatch(), without_function_modes():
                fake = self.over(torch.empty(shape, dtype=dtype, device="meta"))
        else:
            with self._mode:
                fake = torch.empty(shape, dtype=dtype, device="cpu")
        if isinstance(x, torch.nn.Parameter):
            fake._is_param = True  # type: ignore[attr-defined]
        return fake.requires_grad_(x.requires_grad)

    def over(self, meta: Tensor, requires_grad: bool = False) -> Tensor:
        """A new leaf that has this meta tensor's sizes and shares its storage."""
        x = Tensor._make_subclass(FakeTensor, meta, requires_grad, dispatch_device=True, device_for_backend_keys=_CPU)
        torch._C._set_throw_on_mutable_data_ptr(x)
        vars(x).update(self._attributes)
        return x
