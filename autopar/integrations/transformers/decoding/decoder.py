"""What is traced: one forward pass of the model, with a cache that is allocated once.

The cache's keys and values are frozen parameters. So the planner lays them out like weights, the prompt's graph and the
token's agree on that, and the memory model counts them.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from autopar.errors import CaptureError
from autopar.ops.decoding import appended


class Slots(NamedTuple):
    """The size of one layer's cache."""

    keys: tuple[int, int]
    values: tuple[int, int]
    """Heads, and features of each."""
    dtype: torch.dtype
    window: int
    """0 if it does not slide."""
    ring: int
    """If it is not 0, the layer holds only this many positions, each in the slot of its remainder."""


def self_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def with_layers(cache: Any, layers: Mapping[int, Any]) -> Any:
    """A cache that shares all else with this one."""
    twin, own = copy.copy(cache), copy.copy(self_attention(cache))
    own.layers = [layers.get(index, layer) for index, layer in enumerate(own.layers)]
    if cache is self_attention(cache):
        return own
    twin.self_attention_cache = own
    return twin


def slots_of(cache: Any, config: Any, capacity: int, dtype: torch.dtype | None) -> dict[int, Slots]:
    """The sizes of each layer with keys and values, in a cache that has seen a token. Other state stays as it is."""
    kinds, found = getattr(config.get_text_config(decoder=True), "layer_types", None), {}
    layers = self_attention(cache).layers
    windows = {layer.sliding_window for layer in layers if type(layer) is DynamicSlidingWindowLayer}
    has_rings = len(windows) == 1 and "chunked_attention" not in (kinds or ()) and hasattr(Cache, "get_query_offset")
    for index, layer in enumerate(layers):
        if isinstance(layer, CacheLayerMixin) and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise CaptureError(f"its cache has a {type(layer).__name__}")
        if isinstance(layer, CacheLayerMixin) and layer.keys is not None and layer.values is not None:
            if layer.keys.ndim != 4 or layer.values.shape[:3:2] != layer.keys.shape[:3:2]:
                raise CaptureError("its cache does not go by batch, head and position")
            window = getattr(layer, "sliding_window", 0)
            keys, values = ((x.size(1), x.size(3)) for x in (layer.keys, layer.values))
            ring = window if has_rings and window < capacity else 0
            found[index] = Slots(keys, values, dtype or layer.keys.dtype, window, ring)
    return found


class Layer(CacheLayerMixin):
    """As much of a cache's layer as the model and `generate` ask for, without its tensors."""

    def __init__(self, is_sliding: bool) -> None:
        super().__init__()
        self.is_sliding, self.is_initialized = is_sliding, True

    def _unexpected(self, *_: Any, **__: Any) -> Any:
        raise CaptureError("the model uses its cache in a way that autopar does not know")

    lazy_initialization = update = get_mask_sizes = get_seq_length = _unexpected

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length


class _Traced(Layer):
    """A prompt attends to its own keys. A token attends to the cache, under a mask that transformers makes.

    That mask counts positions, so a ring's slots get positions of their own behind the full length. Without `tensors`,
    the layer only gives the shapes of its keys and values.
    """

    def __init__(self, slots: Slots, tensors: Sequence[Tensor], capacity: int, position: Tensor | None) -> None:
        super().__init__(bool(slots.window))
        self._ring, self._tensors, self._capacity, self._position = slots.ring, tensors, capacity, position
        self._added = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._added = key_states.size(2)
        if not self._tensors:
            return tuple(x.expand(-1, -1, self._capacity, -1).contiguous() for x in (key_states, value_states))
        if self._position is not None:
            slots = self._position[None]
        else:
            count = key_states.size(2)
            slots = torch.arange(max(0, count - self._ring) if self._ring else 0, count, device=key_states.device)
        slots = slots % slots.new_full((), self._ring) if self._ring else slots
        pairs = zip(self._tensors, (key_states, value_states), strict=True)
        return tuple(appended(cache, new, slots, self._position is not None) for cache, new in pairs)

    def get_mask_sizes(self, query: Any) -> tuple[int, int]:
        if self._position is None:
            return query.size(0) if isinstance(query, Tensor) else query, 0
        return (self._ring, self._capacity) if self._ring else (self._capacity, 0)

    def get_seq_length(self) -> Any:
        if self._position is None:
            return self._added
        return self._position + self._added if self._added else self._position

    def query_offset(self) -> Any:
        is_ring = self._ring and self._position is not None
        return self._capacity + self.get_seq_length().clamp(max=self._ring - 1) if is_ring else self.get_seq_length()


class Decoder(nn.Module):
    """The module that is compiled for `generate`: the model, with its cache as frozen parameters."""

    def __init__(self, model: nn.Module, forward: Any, argument: str) -> None:
        """`argument` is the name under which `forward` takes a cache."""
        super().__init__()
        self.model, self.tensors = model, nn.ParameterDict()
        self.model_forward, self._argument = forward, argument
        self.slots: Mapping[int, Slots] = {}
        self.capacity = 0
        self.cache: Any = None
        """What the one that `generate` has made holds besides keys and values."""

    def adapt(self, cache: Any, slots: Mapping[int, Slots], capacity: int) -> None:
        """Take a call's cache and sizes, unless they are as before: any change has the model looked over again."""
        has_more = cache is not self_attention(cache) or len(cache.layers) > len(slots)
        if has_more or self.cache is None or (slots, capacity) != (self.slots, self.capacity):
            self.cache, self.slots, self.capacity = with_layers(cache, dict.fromkeys(slots)), slots, capacity

    def drop_state(self) -> None:
        """After a call: let go of what its cache held besides keys and values."""
        if self.cache is not self_attention(self.cache) or any(getattr(self.cache, "layers", ())):
            self.cache = None

    def shapes(self, batch: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            f"{kind}{index}": ((batch, heads, slots.ring or self.capacity, width), slots.dtype)
            for index, slots in self.slots.items()
            for kind, (heads, width) in (("keys", slots.keys), ("values", slots.values))
        }

    def of_layer(self, index: int) -> list[Tensor]:
        return [self.tensors[f"{kind}{index}"] for kind in ("keys", "values")]

    def forward(self, position: Tensor | None, **inputs: Any) -> Tensor:
        """The logits. Without a `position`, the inputs are a prompt."""
        traced = {i: _Traced(slots, self.of_layer(i), self.capacity, position) for i, slots in self.slots.items()}
        own = self_attention(cache := with_layers(self.cache, traced))
        if any(slots.ring for slots in self.slots.values()):
            own.get_query_offset = lambda layer_idx=0: traced.get(layer_idx, traced[min(traced)]).query_offset()
        return self.model_forward(**inputs, **{self._argument: cache}).logits  # type: ignore[no-any-return]

    def outline(self, position: Tensor, slots: Tensor, **inputs: Any) -> Tensor:
        """A token's pass for proof.py, with no rings. The cache has as many slots as `slots` has columns."""
        traced = {i: _Traced(own._replace(ring=0), (), slots.size(1), position) for i, own in self.slots.items()}
        return self.model_forward(**inputs, **{self._argument: with_layers(self.cache, traced)}).logits  # type: ignore[no-any-return]

    def token_mask(self, mask: Tensor, length: int) -> Tensor:
        """A mask of the first `length` positions, as a token's graph takes it."""
        padded = nn.functional.pad(mask, (0, self.capacity - length))
        if ring := max((slots.ring for slots in self.slots.values()), default=0):
            latest = length - 1 - (length - 1 - torch.arange(ring, device=mask.device)) % mask.new_full((), ring)
            return torch.cat([padded, mask[:, latest.clamp(min=0)] * (latest >= 0)], 1)
        return padded
