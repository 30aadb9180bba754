"""What `torch.save`, safetensors and TorchScript need of a sharded tensor, which has no one block of memory."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor

from autopar._torch.saving import around_script_saves
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors

NO_MEMORY = (
    "this tensor is sharded over the ranks, and has no one block of memory to read or share. Call `.full_tensor()`"
    " first."
)


class NoStorage:
    """Tells tensors that share memory from those that do not, as savers want to. It cannot be read or written."""

    def __init__(self, address: int, nbytes: int, device: torch.device) -> None:
        self._address, self._nbytes, self.device = address, nbytes, device

    def data_ptr(self) -> int:
        return self._address

    def nbytes(self) -> int:
        return self._nbytes

    size = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(NO_MEMORY)


@functools.cache
def teach_safetensors(kind: type[Any]) -> None:
    """Have safetensors gather tensors of this `kind` to the CPU, where it would take their address."""

    def gathering(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(x: Tensor, *args: Any) -> Any:
            return function(x.plain("cpu").detach() if isinstance(x, kind) else x, *args)

        return wrapper

    for name in {"_to_ndarray", "_tobytes"} & vars(safetensors.torch).keys():  # by its version
        setattr(safetensors.torch, name, gathering(getattr(safetensors.torch, name)))


@functools.cache
def teach_torchscript(kind: type[Any]) -> None:
    """Have `torch.jit.save` write whole copies of tensors of this `kind`, where it would read a null pointer."""

    def gathered(attributes: list[Any]) -> list[Any]:
        wholes: dict[int, Tensor] = {}

        def whole(x: Tensor) -> Tensor:
            if isinstance(x, kind) and id(x) not in wholes:
                wholes[id(x)] = x.plain()
            return wholes.get(id(x), x)

        found = [map_tensors(item, whole) for item in attributes]
        return found if wholes else attributes

    around_script_saves(gathered)
