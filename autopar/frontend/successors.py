"""Tensors that `compile` has replaced, which an optimizer, a closure or the caller may still hold."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar import _torch
from autopar.frontend.lowerings.autocast import map_tensors

_SUCCESSORS = WeakIdKeyDictionary()
_FORMER_IDS = WeakIdKeyDictionary()


class Alias(nn.Parameter):
    """What a replaced parameter becomes. It has no values: whatever is done to it is done to its successor."""

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors((args, kwargs or {}), latest)
        return func(*args, **kwargs)


def retire(old: Tensor, new: Tensor) -> None:
    """A frozen parameter keeps its values, as a model that is not compiled may share it."""
    _SUCCESSORS[old], _FORMER_IDS[new] = new, (*_FORMER_IDS.get(old, ()), id(old))
    if type(old) is nn.Parameter and old.requires_grad:
        with _torch.clean_slate():
            old.grad, old.data = None, torch.empty(0, dtype=old.dtype, device=old.device)
        old.__class__ = Alias


def former_ids(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the tensors that these have replaced."""
    return {each for tensor in tensors for each in _FORMER_IDS.get(tensor, ())}


def latest(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Alias):
        tensor = _SUCCESSORS[tensor]
    return tensor


def current(tensor: Tensor, own: Container[int]) -> Tensor:
    """What `tensor` has become among the tensors with these ids, or else itself."""
    later = tensor
    while later is not None and id(later) not in own:
        later = _SUCCESSORS.get(later)
    return tensor if later is None else later
