"""Ranks that have prompts of their own. Each runs its own loop, and their forward passes are one, on all their rows.

Shorter prompts are padded on the left. No logits processor or streamer sees that, nor does the cache that is returned.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from autopar.distributed.world import World
from autopar.frontend.structure import split
from autopar.integrations.transformers.decoding.decoder import Layer
from autopar.runtime.boundary import Rows


class Prompt(NamedTuple):
    """What the ranks tell each other of their prompts."""

    rows: int
    length: int
    settings: dict[str, Any]
    """The inputs that are not tensors."""
    has_positions: bool

    @staticmethod
    def of(inputs: Mapping[str, Any], cache: Any) -> "Prompt | None":
        """The prompt of inputs that are text alone. None if they cannot be joined with another rank's."""
        ids, settings = inputs["input_ids"], {name: x for name, x in inputs.items() if not split(x)[1]}
        is_flat = all(x.ndim == 2 and x.size(1) == ids.size(1) for x in split(dict(inputs))[1])
        is_known = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        return Prompt(len(ids), ids.size(1), settings, "position_ids" in inputs) if is_flat and is_known else None


def can_join(prompts: Sequence[Prompt | None]) -> bool:
    """Whether the prompts can be one batch. Without `position_ids`, a model would count the padding."""
    kinds = [x and x._replace(rows=0, length=0 if x.has_positions else x.length) for x in prompts]
    return all(kind is not None and kind == kinds[0] for kind in kinds)


class Joined:
    """The batch of all ranks' rows, and this rank's place in it."""

    def __init__(self, prompts: Sequence[Any], own_cache: Any, world: World, has_beams: bool) -> None:
        self._world, self._rows, self._has_beams = world, Rows(tuple(x.rows for x in prompts)), has_beams
        self._padding = max(x.length for x in prompts) - prompts[world.rank].length
        self.shortest, self.is_padded = min(x.length for x in prompts), len({x.length for x in prompts}) > 1
        self._first, self._count = sum(self._rows.counts[: world.rank]), prompts[world.rank].rows
        self._mask: Tensor | None = None
        self.beams: Tensor | None = None
        """The order that this rank's rows are to have before the next pass."""
        self.own_cache, self.cache = own_cache, copy.deepcopy(own_cache)
        """The one that this rank's loop holds, and that of all rows."""

    @property
    def length(self) -> int:
        """The positions in this rank's cache."""
        return 0 if self._mask is None else self._mask.size(1) - self._padding

    def inputs(self, own: Mapping[str, Any], ends: Tensor | None) -> tuple[dict[str, Any], Tensor]:
        """The inputs of all rows, and which rows have just got their last token. They travel as one tensor."""
        ids = own["input_ids"]
        mask = own.get("attention_mask", torch.ones_like(ids))[:, -ids.size(1) :]
        tables = [ids, mask, own.get("position_ids", ids).expand_as(ids)]
        beams = torch.arange(len(ids), device=ids.device) if self.beams is None else self.beams
        padding = self._padding if self._mask is None else 0
        columns = [pad(x.long(), (padding, 0)) for x in tables]
        columns += [x.long()[:, None] for x in (self._first + beams, torch.zeros_like(beams) if ends is None else ends)]
        whole = self._rows.joined(torch.cat(columns, 1), self._world)
        ids, mask, positions = (x.contiguous() for x in whole[:, :-2].chunk(3, 1))
        if self._mask is not None and self._has_beams:
            self.cache.reorder_cache(whole[:, -2])
        self._mask, self.beams = mask if self._mask is None else torch.cat([self._mask, mask], 1), None
        found = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        return dict(own) | {name: x for name, x in found.items() if name in own or x is self._mask}, whole[:, -1].bool()

    def own(self, logits: Tensor) -> Tensor:
        if not any(isinstance(layer, _StandIn) for layer in self.own_cache.layers):
            self.own_cache.layers = [_StandIn(self, layer.is_sliding) for layer in self.cache.layers]
        return self._part(logits)[:, -self.length :]

    def hand_back(self) -> None:
        """Give the loop's cache this rank's part of the joined one, which is an ordinary cache by now."""
        self.own_cache.layers = self.cache.layers
        for layer in (layer for layer in self.cache.layers if layer.is_initialized):
            layer.keys, layer.values = (self._part(x)[:, :, -self.length :].clone() for x in (layer.keys, layer.values))
            if layer.is_sliding:
                layer.cumulative_length = self.length
        if self.beams is not None:
            self.own_cache.reorder_cache(self.beams)

    def _part(self, whole: Tensor) -> Tensor:
        return whole.narrow(0, self._first, self._count)


class _StandIn(Layer):
    def __init__(self, joined: Joined, is_sliding: bool) -> None:
        super().__init__(is_sliding)
        self._joined = joined

    def get_seq_length(self) -> int:
        return self._joined.length

    def reorder_cache(self, beams: Tensor) -> None:
        self._joined.beams = beams
