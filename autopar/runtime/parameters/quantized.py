"""A frozen weight that is stored packed. To the script it is the dense weight that its codes stand for."""

import weakref
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.tensors import Missing, Sharded, Spread, introduce


class Quantized(Spread):
    """Reading it expands the whole, and a change makes it a dense `Sharded`. `to_local` gives this rank's bytes."""

    __tensor_flatten__ = __tensor_unflatten__ = Missing()

    def __new__(cls, share: Share) -> Self:
        introduce(kind := _Distributed if share.form.world.device_mesh else Quantized)
        tensor: Self = _torch.wrapper(kind, share.like(), share.device)
        tensor.share, share.packed_tensors = share, share.packed_tensors or weakref.WeakValueDictionary()
        share.packed_tensors[id(tensor)] = tensor
        return tensor

    @property
    def codec(self) -> Any:
        return self.share.codec

    @property
    def packed(self) -> Sharded:
        """It shares this one's memory, until either moves."""
        share = replace(self.share, codec=None)
        share.identity = self.share.identity
        return Sharded(share)

    @property
    def _local_tensor(self) -> Tensor:
        return self.share.local

    def to_local(self, **_: Any) -> Tensor:
        return self.share.local

    @property
    def data(self) -> Tensor:
        return _torch.data_of(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        if getattr(new, "share", None) is self.share:
            return
        if new.shape != self.shape or new.device != self.device:
            raise UsageError("a quantized weight cannot get another shape or device. Do that before `compile`.")
        new = new.full_tensor() if isinstance(new, Spread) else new
        is_same = torch.equal(new, self.detach().to(new.dtype))  # as when the model gets another dtype
        self.share.codec = replace(self.codec, dtype=new.dtype)
        _torch.set_data(self, Quantized(self.share))
        if not self.share.form.world.broadcast(is_same):
            self.copy_(new)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        share = self.packed.clone().share  # type: ignore[attr-defined]
        share.codec = self.codec
        twin = Quantized(share)
        return nn.Parameter(twin, False) if isinstance(self, nn.Parameter) else twin

    def __create_write_items__(self, *_: Any) -> NoReturn:
        raise UsageError(
            "torch.distributed.checkpoint cannot take quantized weights. Use autopar.save and autopar.load."
        )

    __create_chunk_list__ = __create_write_items__


class _Distributed(Quantized, DTensor):  # type: ignore[override]
    __slotnames__: list[str] = []

    @property
    def _spec(self) -> _torch.DTensorSpec:  # type: ignore[override]
        return self.share.form.spec(self.share.held.dtype)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:  # type: ignore[override]
        return DTensor.from_local(self.full_tensor(), self.device_mesh).redistribute(*args, **kwargs)
