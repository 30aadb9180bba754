"""Running a model's own initialization while only a few of its tensors are whole.

Every rank draws the same whole tensor and keeps its shard. A tensor's memory is given back once others have been
touched since, and it is gathered again if the initialization comes back to it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.codegen.collectives import converted
from autopar.distributed.world import World
from autopar.integrations.peft import adapter_initializers, adapters_in, configs_of
from autopar.ir.graph import map_leaves
from autopar.ir.layout import Layout, replicated
from autopar.runtime.offload.tier import Slab, Tier


def initializers(
    module: nn.Module, owner: Callable[[nn.Module], None] | None = None, adapters: Mapping[str, Any] | None = None
) -> Iterator[tuple[nn.Module, Any]]:
    """Children first. Each module gets its `reset_parameters`, then the nearest `_init_weights(module)` above it.

    `adapters` has the configs of the PEFT model that the module lies in.
    """
    own = getattr(module, "_init_weights", None)
    takes_module = callable(own) and bool(inspect.signature(own).parameters)
    owner = own if takes_module else owner
    adapters, apart = configs_of(module) or adapters, adapters_in(module)
    for child in (child for child in module.children() if child not in apart):
        yield from initializers(child, owner, adapters)
    yield from adapter_initializers(module, adapters or {})
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    for function in (reset, None if takes_module else own, owner and partial(owner, module)):
        if callable(function):
            yield module, function


@dataclass
class _Entry:
    tensor: Tensor
    layout: Layout
    shard: Tensor | Slab | None = None
    writes: int = 0


class OneAtATime(_torch.TorchDispatchMode):
    def __init__(self, like: Sequence[Tensor], layouts: Sequence[Layout], world: World, tier: Tier | None) -> None:
        super().__init__()
        self._tier = tier
        self._world, self._room = world, max((tensor.nbytes for tensor in like), default=0)
        self.tensors: list[Tensor] = []
        """To stand in the model. They have no memory until they are touched."""
        self._entries: dict[int, _Entry] = {}
        for old, layout in zip(like, layouts, strict=True):
            tensor = torch.empty(old.shape, dtype=old.dtype, device=world.device)
            self.tensors.append(nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor)
            self._entries[_torch.storage_id(tensor)] = _Entry(tensor, layout)
            tensor.untyped_storage().resize_(0)
        self._whole: dict[int, _Entry] = {}

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        touched: dict[int, None] = {}
        map_leaves((args, kwargs or {}), lambda x: isinstance(x, Tensor) and touched.setdefault(_torch.storage_id(x)))
        needed = {key: self._entries[key] for key in touched if key in self._entries}
        for key in [key for key in self._whole if needed and key not in needed]:
            if sum(entry.tensor.nbytes for entry in (self._whole | needed).values()) > self._room:
                self._put_away(self._whole.pop(key))
        for key, entry in needed.items():
            if key not in self._whole:
                self._whole[key] = self._bring_back(entry)
            entry.writes += _torch.schema(op).is_mutable
        return op(*args, **kwargs or {})

    def shard(self, tensor: Tensor, layout: Layout) -> Tensor | Slab | None:
        """Afterwards: this rank's part of a tensor of the model. None if some of it was never given a value."""
        entry = self._entries.get(key := _torch.storage_id(tensor)) or _Entry(tensor.detach(), layout, writes=1)
        if key in self._whole or key not in self._entries:
            self._put_away(self._whole.pop(key, entry), is_ours=key in self._entries)
        is_whole = entry.writes and entry.shard is not None and not _values(entry.shard).isnan().any()
        return entry.shard if is_whole else None if tensor.numel() else tensor.detach()

    def has_repeated(self, original: Tensor, tensor: Tensor, is_exact: bool = False) -> bool:
        """Afterwards: whether `tensor` has been written as often as the `original` was, on the meta device.

        If it `is_exact`, fewer writes there do not do either, unless there were none.
        """
        entry, writes = self._entries.get(_torch.storage_id(tensor)), _torch.version(original)
        return entry is None or (writes in (0, entry.writes) if is_exact else entry.writes >= writes)

    def _put_away(self, entry: _Entry, is_ours: bool = True) -> None:
        whole, world = entry.tensor.to(self._world.device), self._world
        shard = converted(whole, tuple(whole.shape), replicated(world.mesh), entry.layout, world.place)
        shard = shard.detach().clone() if shard is whole else shard  # a tensor that NumPy has seen cannot be resized
        entry.shard = self._tier.stash(shard.contiguous())() if self._tier else shard
        if is_ours:
            whole.untyped_storage().resize_(0)

    def _bring_back(self, entry: _Entry) -> _Entry:
        tensor, world = entry.tensor, self._world
        tensor.untyped_storage().resize_(tensor.nbytes)
        if entry.shard is None:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        else:
            shard = _values(entry.shard).to(world.device)
            tensor.copy_(converted(shard, tuple(tensor.shape), entry.layout, replicated(world.mesh), world.place))
            entry.shard = None
        return entry


def _values(shard: Tensor | Slab) -> Tensor:
    return shard.tensor() if isinstance(shard, Slab) else shard
