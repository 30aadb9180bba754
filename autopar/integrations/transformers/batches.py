"""Making the ranks' batches what one device's collator would have made of all their rows."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopar.distributed.world import World

IGNORED = -100
_MASKS = ("attention_mask", "completion_mask", "prompt_mask", "loss_mask", "tool_mask")
_FILLERS = {"labels": IGNORED, "type_ids": 0, "position_ids": 0} | dict.fromkeys(_MASKS, 0)
"""By the end of an input's name. If any other differs in length, the ranks keep their own lengths."""


def to_one_length(inputs: Mapping[str, Any], world: World, pad_id: int, prefers_left: bool) -> Mapping[str, Any]:
    """The inputs, padded to the longest of any rank where a mask allows that. A collator pads only to its own.

    The padding goes on the side where the masks show some. If they show none, it goes as `prefers_left` says.
    """
    tensors = {name: x for name, x in sorted(inputs.items()) if isinstance(x, Tensor) and x.ndim > 1}
    masks = [x for name, x in tensors.items() if name.endswith("attention_mask") and x.ndim == 2]
    if not masks or world.control_group is None:
        return inputs
    world.sync(f"padding {', '.join(tensors)}")
    longest = dict(zip(tensors, world.largest(*(x.size(1) for x in tensors.values())), strict=True))
    are_short = world.largest(*(int(x.size(1) < longest[name]) for name, x in tensors.items()))
    fillers = {name: filler_for(name, tensors[name], pad_id) for name in itertools.compress(tensors, are_short)}
    if not fillers or None in fillers.values():
        return inputs
    ends = [int(any(not mask[:, end].all() for mask in masks)) for end in (0, -1)]
    left, right = world.largest(*ends)
    padded = dict(inputs)
    for name, filler in fillers.items():
        missing = longest[name] - tensors[name].size(1)
        is_left = not right and (left or prefers_left)
        padded[name] = torch.constant_pad_nd(tensors[name], (missing, 0) if is_left else (0, missing), filler or 0)
    return padded


def filler_for(name: str, x: Tensor, pad_id: int) -> int | None:
    """What to pad an input with. None if that is not known."""
    if name.endswith("labels") and x.is_floating_point():  # no value is ignored
        return None
    fillers = _FILLERS | {"input_ids": pad_id}
    return next((filler for end, filler in fillers.items() if name.endswith(end) and x.ndim == 2), None)


def pad_id_of(model: Any, tokenizer: Any) -> int:
    """The token to pad with. The model's goes first: a classifier pools the last token that is not that one."""
    config = getattr(model, "config", None)
    holders = (config, getattr(config, "text_config", None), tokenizer)
    ids = (getattr(holder, "pad_token_id", None) for holder in holders)
    return next((x for x in ids if isinstance(x, int) and x >= 0), 0)


def first_rows(inputs: Mapping[str, Any], rows: int, count: int) -> dict[str, Any]:
    """Of each input that has `rows` rows, the first `count`."""
    return {name: x[:count] if isinstance(x, Tensor) and x.shape[:1] == (rows,) else x for name, x in inputs.items()}


def padded_right(x: Tensor, count: int, filler: int) -> Tensor:
    """The tensor, with `count` more entries at the end of dim 1."""
    return torch.constant_pad_nd(x, (0, 0) * (x.ndim - 2) + (0, count), filler)
