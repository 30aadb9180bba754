"""The cache's tensors between forward passes: allocating them, and moving entries in, out and between beams."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from autopar import _torch
from autopar.distributed.world import World
from autopar.integrations.transformers.decoding.decoder import Decoder, Layer, Slots, self_attention
from autopar.ir.layout import Shard, local_shape, replicated
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.tensors import Sharded, gathered


class CacheStorage:
    """Owns the memory of a decoder's cache, and knows how many positions it holds."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.length = decoder, 0
        self.nbytes = 0
        """Those that it holds on this device."""

    @_torch.clean_slate()  # the tensors outlast a call, which may be in inference mode
    def declare(self, batch: int, world: World) -> None:
        """Give the decoder tensors of the right shapes, with no memory until there is a plan."""
        tensors, wanted = self._decoder.tensors, self._decoder.shapes(batch)
        if {name: (x.shape, x.dtype) for name, x in tensors.items()} == wanted:
            return
        tensors.clear()
        self.nbytes = 0
        for name, (shape, dtype) in wanted.items():
            nothing = torch.zeros((), dtype=dtype, device=world.device).expand(shape)
            share = Share(nothing, Form(shape, replicated(world.mesh), world))
            tensors[name] = nn.Parameter(Sharded(share) if world.device_mesh else nothing, False)

    @_torch.clean_slate()
    def release(self) -> None:
        """Free the memory between calls."""
        for x in self._decoder.tensors.values():
            _hold(x, _local(x).new_zeros(()).expand(_local(x).shape))
        self.nbytes = 0

    @_torch.clean_slate()
    def allocate(self, layouts: Sequence[Any], world: World) -> None:
        """Give the cache zeros, which a mask can hide. `layouts` has one for each of the decoder's parameters.

        Memory that it has kept stays where it is, which is where a CUDA graph reads it.
        """
        tensors = list(self._decoder.tensors.values())
        for x, layout in zip(tensors, layouts[len(layouts) - len(tensors) :], strict=True):
            shape = local_shape(tuple(x.shape), layout, world.mesh, world.place.coordinate)
            is_kept = self.nbytes and (_local(x).shape, _local(x).device) == (shape, world.device)
            _hold(x, _local(x).zero_() if is_kept else torch.zeros(shape, dtype=x.dtype, device=world.device))
            if isinstance(x, Sharded):
                x.share.form = Form(tuple(x.shape), layout, world)
        self.nbytes = sum(_local(x).nbytes for x in tensors)

    def take_over(self, cache: Any) -> None:
        """Move the entries of a cache of transformers here, and leave stand-ins in its layers."""
        layers, self.length = self_attention(cache).layers, int(cache.get_seq_length()) if self._decoder.slots else 0
        for index, slots in self._decoder.slots.items():
            for x, entries in zip(
                self._decoder.of_layer(index), (layers[index].keys, layers[index].values), strict=True
            ):
                if self.length:
                    _local(x)[:, :, self._places(slots, entries.size(2))] = _own_part(x, entries.to(x.dtype))
            layers[index] = _StandIn(slots, self, index)

    def exported(self, index: int) -> DynamicLayer:
        """A layer as transformers would hold it, whole."""
        slots, layer = self._decoder.slots[index], DynamicLayer()
        places = self._places(slots, min(self.length, slots.ring or self.length))
        if not self.length:
            return DynamicSlidingWindowLayer(slots.window) if slots.window else layer
        entries = [gathered(x.detach())[:, :, places] for x in self._decoder.of_layer(index)]
        if slots.window:
            layer = DynamicSlidingWindowLayer(slots.window)
        layer.update(*entries)
        if slots.window:
            layer.cumulative_length = self.length  # type: ignore[attr-defined]
        return layer

    def reorder(self, index: int, beams: Tensor) -> None:
        for x in self._decoder.of_layer(index):
            used = _local(x)[:, :, : self.length]
            is_by_batch = isinstance(x, Sharded) and any(
                isinstance(p, Shard) and p.dim == 0 for p in x.share.form.layout
            )
            used.copy_(_own_part(x, gathered(x.detach())[beams, :, : self.length]) if is_by_batch else used[beams])

    def _places(self, slots: Slots, count: int) -> Tensor:
        """The slots of the last `count` positions."""
        positions = torch.arange(self.length - count, self.length, device="cpu")
        return positions % slots.ring if slots.ring else positions


class _StandIn(Layer):
    """A layer of the script's cache, whose entries are in the decoder's tensors."""

    def __init__(self, slots: Slots, storage: CacheStorage, index: int) -> None:
        super().__init__(bool(slots.window))
        self._storage, self._index = storage, index
        del self.keys, self.values

    def __getattr__(self, name: str) -> Any:
        """A model's own `generate` may read the entries once the loop has ended, as Whisper's does."""
        if name not in ("keys", "values"):
            raise AttributeError(name)
        return getattr(self._storage.exported(self._index), name)

    def get_seq_length(self) -> int:
        return self._storage.length

    def reorder_cache(self, beams: Tensor) -> None:
        self._storage.reorder(self._index, beams)


def _hold(x: Tensor, local: Tensor) -> None:
    if isinstance(x, Sharded):
        x.share.held = local
    else:
        x.data = local


def _local(x: Tensor) -> Tensor:
    return x.share.local if isinstance(x, Sharded) else x.detach()


def _own_part(x: Tensor, entries: Tensor) -> Tensor:
    """This rank's part of some of a cache's entries. Positions are never split."""
    if not isinstance(x, Sharded):
        return entries
    return Form(tuple(entries.shape), x.share.form.layout, x.share.form.world).cut(entries)
