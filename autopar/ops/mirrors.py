"""Small tensors on a GPU that the host reads too, such as the flags of the live tokens, for one wait in a step at most.

`mirrored(x, slot)` is a copy of `x` that gets a *mirror* in the host's memory. If the runtime has foreseen the value
for that slot, that is the mirror. Otherwise the first read fetches all that have been made so far, together.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from autopar.ops import autotune, prepared
from autopar.ops.defining import define
from autopar.ops.raw import bytes_of


def _mirrored(x: Tensor, slot: int) -> Tensor:
    copy = x.clone(memory_format=torch.contiguous_format)
    if (step := prepared.current()) and step.may_wait:
        if slot in step.foreseen:
            step.mirrors[_storage(copy)] = step.foreseen[slot]
        else:
            step.unfetched[_storage(copy)] = copy
    return copy


mirrored = define("mirrored(Tensor x, int slot) -> Tensor", _mirrored, lambda x, _: x.new_empty(x.shape))


def on_host(x: Tensor) -> Tensor | None:
    """The tensor's values in the host's memory. None if it lies on a GPU, and is no view of one with a mirror."""
    return _mirror_of(x) if autotune.on_gpu(x) else x


def clone(x: Tensor, memory_format: Any = None) -> Tensor:
    """`x.clone()`, with a mirror if `x` has one. That is how a shard, a chunk or a microbatch gets its own."""
    copy = x.clone(memory_format=memory_format)
    if (step := prepared.current()) and (mirror := _mirror_of(x)) is not None and copy.is_contiguous():
        step.mirrors[_storage(copy)] = mirror.clone(memory_format=torch.contiguous_format)
    return copy


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous copies in the host's memory, by one transfer."""
    data = torch.cat(list(map(bytes_of, tensors))).cpu()
    pairs = zip(data.split([x.nbytes for x in tensors]), tensors, strict=True)
    return [part.clone().view(x.dtype).view(x.shape) for part, x in pairs]


def uploaded(x: Tensor, device: torch.device) -> Tensor:
    """A tensor of the host's on the device. The host does not wait."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


def _mirror_of(x: Tensor) -> Tensor | None:
    if (step := prepared.current()) is None or not (step.mirrors or step.unfetched):
        return None
    if (storage := _storage(x)) in step.unfetched:
        step.mirrors.update(zip(step.unfetched, fetched(list(step.unfetched.values())), strict=True))
        step.unfetched.clear()
    if (mirror := step.mirrors.get(storage)) is None:
        return None
    return mirror.as_strided(x.shape, x.stride(), x.storage_offset())


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())
