"""Measuring a function by watching its operators, on real tensors or on the meta device."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from autopar import _torch
from autopar.ir.graph import map_leaves


@dataclass(frozen=True)
class Cost:
    flops: int
    traffic: int
    peak: int
    kept: int
    """These three are bytes: moved, allocated at most, and still allocated."""
    kernels: int
    is_random: bool


class Meter(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._flops = self._traffic = self._peak = self._live = self._kernels = 0
        self._is_random = False
        self._known: dict[Hashable, tuple[Any, ...]] = {}

    @property
    def cost(self) -> Cost:
        return Cost(self._flops, self._traffic, self._peak, self._live, self._kernels, self._is_random)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        operands: list[Tensor] = []
        described = map_leaves((args, kwargs), lambda x: _described(x, operands))
        key = (op, repr(described)) if operands and operands[0].is_meta and not _torch.schema(op).is_mutable else None
        if key in self._known:  # torch works out meta results slowly, and a loop repeats a few operators
            shape, stride, dtype = self._known[key]
            result = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        elif isinstance(result := op(*args, **kwargs), Tensor) and key:
            self._known[key] = result.shape, result.stride(), result.dtype
        results = [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)]
        if op.overloadpacket in flop_registry:
            self._flops += flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
        self._kernels += 1
        self._is_random |= torch.Tag.nondeterministic_seeded in op.tags
        operands, results = ([x for x in tensors if x.layout == torch.strided] for tensors in (operands, results))
        self._traffic += sum(x.numel() * x.element_size() for x in (*operands, *results))
        given = set(map(_torch.storage_id, operands))
        for storage in (x.untyped_storage() for x in results if _torch.storage_id(x) not in given):
            self._live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self._peak = max(self._peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size


def _described(item: Any, tensors: list[Tensor]) -> object:
    if not isinstance(item, Tensor):
        return item
    tensors.append(item)
    return item.shape, item.stride() if item.layout == torch.strided else item.layout, item.dtype
