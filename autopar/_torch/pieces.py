"""Telling torch of tensors of which a rank holds several blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def strided_shard(dim: int, runs: int) -> Placement:
    """The placement under which each rank has its share of each of a dim's `runs` equal parts."""
    _mend_broadcast_loading()
    return _StridedShard(dim, split_factor=runs)  # type: ignore[return-value, unused-ignore]


def full_tensor(x: DTensor) -> torch.Tensor:
    """Of another library's `DTensor`. It may have taken its placements from ours, which torch 2.11 cannot gather."""
    mesh, placements = x.device_mesh, list[Any](x.placements)
    dims, digits = [getattr(placement, "dim", None) for placement in placements], {}
    for axis, (size, p) in enumerate(zip(mesh.shape, placements, strict=True)):
        if isinstance(p, _StridedShard) and dims.count(p.dim) == 1 and x.size(p.dim) % (size * p.split_factor) == 0:
            placements[axis], digits[p.dim] = Shard(p.dim), (size, p.split_factor, -1)
    if not digits:
        return x.full_tensor()
    whole = DTensor.from_local(x.to_local(), mesh, placements, shape=x.shape, stride=x.stride()).full_tensor()
    for dim, sizes in digits.items():
        whole = torch.unflatten(whole, dim, sizes).transpose(dim, dim + 1).flatten(dim, dim + 2)
    return whole


def write_items(name: str, like: torch.Tensor, boxes: Sequence[tuple[slice, ...]]) -> list[Any]:
    """What `torch.distributed.checkpoint` writes for these blocks of a tensor."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    def item(box: tuple[slice, ...]) -> WriteItem:
        chunk = ChunkStorageMetadata(torch.Size(x.start for x in box), torch.Size(x.stop - x.start for x in box))
        data = TensorWriteData(chunk, TensorProperties(like.dtype), like.shape)
        return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    return list(map(item, boxes))


@functools.cache
def _mend_broadcast_loading() -> None:
    """With `broadcast_from_rank0`, `set_model_state_dict` would copy one block of the whole to any `DTensor`'s part."""
    from torch.distributed import _state_dict_utils

    original = _state_dict_utils._distribute_tensors

    def distribute(state: dict[str, Any], keys: list[str], *args: Any, **kwargs: Any) -> None:
        for key in (key for key in keys if isinstance(state.get(key), tuple)):
            target, whole = state[key]
            if hasattr(target, "share") and any(isinstance(x, _StridedShard) for x in target.placements):
                target.share.fill(whole)
                state[key] = target
        original(state, keys, *args, **kwargs)

    _state_dict_utils._distribute_tensors = distribute  # type: ignore[assignment]
