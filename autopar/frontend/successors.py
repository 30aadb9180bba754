"""Tensors that `compile` has replaced, which an optimizer, a closure or the caller may still hold."""

import gc
import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar import _torch
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.patched import past_patches
from autopar.frontend.surface import is_ours

_SUCCESSORS = WeakIdKeyDictionary()
"""Of the tensors that keep their values."""
_FORMER_IDS = WeakIdKeyDictionary()


class Alias(nn.Parameter):
    """What a replaced parameter becomes. It has no values: whatever is done to it is done to its successor.

    As keys of a dict or a set, it and an `Heir` stand for each other.
    """

    _successor: Tensor

    @classmethod
    @past_patches
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        now, kwargs = map_tensors((args, kwargs or {}), latest)
        if func in (Tensor.__eq__, Tensor.eq) and now[0] is now[1] and args[0] is not args[1]:
            return True
        return func(*now, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        """The successor's class may have methods of its own, which a torch function would go past."""
        is_own = name == "_successor" or (name.startswith("__") and name not in ("__deepcopy__", "__reduce_ex__"))
        return super().__getattribute__(name) if is_own else getattr(self._successor, name)

    def __setattr__(self, name: str, item: Any) -> None:
        setattr(self._successor, name, latest(item))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._successor)


class Heir:
    """A kind of tensor that has the hash of the parameter which it replaces."""

    __slots__ = ()
    _hash = Tensor.__hash__
    """Or else that parameter's bound method. It keeps the parameter alive, so no other tensor gets its hash."""
    # `torch.compile` would trace a function.
    __hash__ = property(operator.attrgetter("_hash"))  # type: ignore[assignment]


def still_in_use(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the frozen parameters among these that some module still has. Two models may share a backbone."""
    if not (frozen := {id(x) for x in tensors if isinstance(x, nn.Parameter) and not x.requires_grad}):
        return set()
    tables = (vars(x).get("_parameters") for x in gc.get_objects() if issubclass(type(x), nn.Module))
    return frozen & {id(x) for table in tables if isinstance(table, dict) for x in table.values()}


def retire(old: Tensor, new: Tensor, keeps_values: bool) -> None:
    """From now on, `old` leads to `new`. A parameter becomes an `Alias`, unless it `keeps_values`."""
    _FORMER_IDS[new] = (*_FORMER_IDS.get(old, ()), id(old))
    if keeps_values:
        _SUCCESSORS[old] = new
        return
    for name in [name for name, item in vars(old).items() if is_ours(type(item))]:  # they hold its values
        del vars(old)[name]
    if type(old) is nn.Parameter:
        with _torch.clean_slate():
            old.grad, old.data = None, torch.empty(0, dtype=old.dtype, device=old.device)
    vars(old)["_successor"], old.__class__ = new, Alias
    if isinstance(new, Heir):
        vars(new)["_hash"] = old.__hash__


def successor(old: Tensor) -> Tensor | None:
    """Of a tensor that has been replaced, and keeps its values."""
    return _SUCCESSORS.get(old)  # type: ignore[no-any-return]


def former_ids(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the tensors that these have replaced."""
    return {each for tensor in tensors for each in _FORMER_IDS.get(tensor, ())}


def latest(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Alias):
        tensor = tensor._successor
    return tensor


def current(tensor: Tensor, own: Container[int]) -> Tensor:
    """What `tensor` has become among the tensors with these ids, or else itself."""
    later = tensor
    while later is not None and id(later) not in own:
        later = later._successor if isinstance(later, Alias) else _SUCCESSORS.get(later)
    return tensor if later is None else later
