"""Parameters that share memory with another of the model's tensors, as `nn.Parameter(encoder.weight.t())` does.

They stay whole on every rank, in the memory that they have. So a write to one still shows in the other.

A tensor outside the model, such as an entry of a `state_dict` that was taken before `compile`, is a *follower*. It
becomes a view of the sharded parameter.
"""

import gc
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.subclasses import can_swap, has_storage, is_memory_shared
from autopar.frontend.python_state.state import State
from autopar.ir.mesh import Mesh
from autopar.ir.pins import Storage
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.sources import Source
from autopar.runtime.parameters.tensors import Spread, View


class _Span(NamedTuple):
    """Of bytes in a storage."""

    start: int
    end: int
    place: int
    """Among the state's tensors."""


class _Found(list[Tensor]):
    """The followers of one parameter."""


def aliases_in(state: State) -> dict[int, str]:
    """By place, for each such parameter: a sentence that names it and a tensor that overlaps it."""
    spans, names = defaultdict[int, list[_Span]](list), state.names
    placeholders = {name.removesuffix("_orig") for name in names[: state.parameters] if name.endswith("_orig")}
    for place, tensor in enumerate(state.tensors):
        # `spectral_norm` leaves a view of `weight_orig` as `weight`, and replaces it before anything reads it.
        if names[place] not in placeholders and (x := _memory_of(tensor)) is not None:
            spans[_torch.storage_id(x)].append(_Span(*_bytes_of(x), place))
    partners: dict[int, int] = {}
    for furthest, *others in map(sorted, spans.values()):
        for span in others:
            if span.start < furthest.end:
                partners[span.place] = furthest.place
                partners.setdefault(furthest.place, span.place)
            if span.end > furthest.end:
                furthest = span
    return {i: f"{names[i]} shares memory with {names[j]}" for i, j in sorted(partners.items()) if i < state.parameters}


def with_aliases_whole(pins: Storage, model: nn.Module, mesh: Mesh | int) -> Storage:
    """`pins`, and one for each such parameter."""
    if not any(x is not None and is_memory_shared(x) for x in map(_memory_of, model.parameters())):
        return pins
    state, axes = State(model), len(mesh) if isinstance(mesh, tuple) else max(map(len, pins.values()), default=1)
    return {state.names[place]: (None,) * axes for place in aliases_in(state)} | pins


def followers_of(parameters: Mapping[int, Tensor], state: State) -> dict[int, list[Tensor]]:
    """By the same keys. Python's objects are searched only if something else holds a parameter's memory."""
    shared, found = defaultdict[int, list[int]](list), defaultdict[int, list[Tensor]](_Found)
    for key, x in parameters.items():
        if _memory_of(x) is x and is_memory_shared(x):
            shared[_torch.storage_id(x)].append(key)
    for x in gc.get_objects() if shared else ():
        if type(x) is Tensor and id(x) not in state.places and _memory_of(x) is x and not x.requires_grad:
            start, end = _bytes_of(x)
            for key in shared.get(_torch.storage_id(x), ()):
                own_start, own_end = _bytes_of(parameters[key])
                if start < own_end and own_start < end:
                    found[key].append(x)
    return found


def follow(followers: Iterable[Tensor], old: Tensor, share: Share) -> None:
    """`share` takes the place of the parameter `old`. A follower that no view can stand for makes it a `Source`."""
    first, last = _bytes_of(old)
    for x in followers:
        start, end = _bytes_of(x)
        is_inside = first <= start and end <= last and x.dtype == old.dtype and old.is_contiguous()
        if is_inside and can_swap(x) and not _is_an_arrays(x):
            geometry = x.shape, x.stride(), x.storage_offset() - old.storage_offset()
            step = operator.methodcaller("as_strided", *geometry)
            torch.utils.swap_tensors(x, View(share, (step,), step(share.like())))
        else:
            share.held = share.local.clone()  # so that the parameter's own steps do not look like the script's writes
            share.source = Source(old)


def _is_an_arrays(x: Tensor) -> bool:
    """Whether it is the tensor by which a NumPy array holds its memory. Python's collector sees no other holder."""
    return not x.untyped_storage().resizable() and all(type(y) is _Found for y in gc.get_referrers(x))


def _bytes_of(x: Tensor) -> tuple[int, int]:
    """Where it starts and ends in its storage."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (start := int(x.storage_offset()) * x.itemsize), start + (last + 1) * x.itemsize


def _memory_of(x: Tensor) -> Tensor | None:
    if isinstance(x, Spread):
        return x.share.local if x.share.alias else None
    is_dense = type(x) in (Tensor, nn.Parameter) and has_storage(x) and not x.is_nested
    return x if is_dense and x.numel() else None
