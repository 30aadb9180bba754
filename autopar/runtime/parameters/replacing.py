"""Putting other tensors in the place of a model's parameters."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from autopar import _torch
from autopar.distributed.world import World
from autopar.frontend import successors
from autopar.frontend.python_state.state import State
from autopar.frontend.quantization import Codec
from autopar.ir.layout import Layout
from autopar.runtime.offload.tier import Slab
from autopar.runtime.parameters.aliases import follow
from autopar.runtime.parameters.quantized import Quantized
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.tensors import Sharded, Spread, View, keep_class
from autopar.runtime.parameters.unread import Unread


def parameter_from(
    local: Tensor | Slab, old: Tensor, layout: Layout, world: World, wraps: bool = False, codec: Codec | None = None
) -> nn.Parameter:
    """A parameter to take the place of `old`, with its class, attributes and hooks."""
    tier = getattr(local, "tier", None)
    data: Tensor
    if codec:
        data = Quantized(Share(local, Form(codec.packed(tuple(old.shape))[0], layout, world), tier, codec))
    elif isinstance(local, Tensor) and not (wraps or world.device_mesh):
        data = local
    else:
        data = Sharded(Share(local, Form(tuple(old.shape), layout, world), tier))
    new = nn.Parameter(data, old.requires_grad)
    if not codec:
        _torch.move_attributes(old, new)
        keep_class(old, new)
    return new


def replace_tensors(state: State, tensors: Sequence[Tensor], followers: Mapping[int, list[Tensor]] = {}) -> None:
    """Put `tensors` in the model. Whatever still holds one of its old parameters reaches the new one through it.

    So do their `followers`, by place. A frozen parameter that another module has too is left to that one.
    """
    state.replace(tensors)
    replaced = {index: old for index, old in enumerate(state.tensors) if old is not tensors[index]}
    in_use = successors.still_in_use(replaced.values())
    for index, old in replaced.items():
        new, is_left = tensors[index], id(old) in in_use
        if isinstance(new, Spread) and index in followers and not is_left:
            follow(followers[index], old, new.share)
        is_ordinary = isinstance(old, nn.Parameter) and type(old) in (nn.Parameter, Unread, View)
        successors.retire(old, new, keeps_values=is_left or not is_ordinary)
