"""Collectives on several GPU tensors at once. NCCL sends a bucket in one launch, with no copy into a flat buffer.

They take and give what torch's functional collectives do, and each result must be waited for in the same way.
"""

import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar.ops.defining import define

c10d = _torch.collectives


def _is_gloo(group: str, x: Tensor) -> bool:
    """Whether the group is gloo's, as when two ranks share a GPU.

    gloo has no buckets for CUDA tensors, and its functional all-gather crashes.
    """
    return _torch.backend_name(_torch.group_named(group), x.device.type) == "gloo"


def _gathered(shards: list[Tensor], size: int, _group: str) -> list[Tensor]:
    return [x.new_empty(size * x.size(0), *x.shape[1:]) for x in shards]


def _scattered(tensors: list[Tensor], _op: str, size: int, _group: str) -> list[Tensor]:
    return [x.new_empty(x.size(0) // size, *x.shape[1:]) for x in tensors]


def _all_gather(shards: list[Tensor], size: int, group: str) -> list[Tensor]:
    if not _is_gloo(group, shards[0]):
        return c10d.all_gather_into_tensor_coalesced(shards, size, group)  # type: ignore[no-any-return]
    results = _gathered(shards, size, group)
    for result, shard in zip(results, shards, strict=True):
        dist.all_gather(list(result.chunk(size)), shard, _torch.group_named(group))
    return results


def _reduce_scatter(tensors: list[Tensor], op: str, size: int, group: str) -> list[Tensor]:
    if not _is_gloo(group, tensors[0]):
        return c10d.reduce_scatter_tensor_coalesced(tensors, op, size, group)  # type: ignore[no-any-return]
    own = _torch.group_named(group).rank()
    return [c10d.wait_tensor(c10d.all_reduce(x, op, group)).chunk(size)[own].clone() for x in tensors]


def _all_reduce(tensors: list[Tensor], op: str, group: str) -> None:
    if not _is_gloo(group, tensors[0]):
        c10d.all_reduce_coalesced_(tensors, op, group)
        return
    for x in tensors:
        c10d.all_reduce_(x, op, group)


all_gather = define("all_gather(Tensor[] shards, int size, str group) -> Tensor[]", _all_gather, _gathered)
reduce_scatter = define(
    "reduce_scatter(Tensor[] tensors, str op, int size, str group) -> Tensor[]", _reduce_scatter, _scattered
)
all_reduce_ = define("all_reduce_(Tensor(a!)[] tensors, str op, str group) -> ()", _all_reduce, lambda *_: None)
