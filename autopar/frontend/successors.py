"""Tensors that `compile` has replaced, which a tuple, a closure or the caller may still hold."""

from collections.abc import Container
from typing import NoReturn

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar.errors import UsageError

_SUCCESSORS = WeakIdKeyDictionary()


class Retired(nn.Parameter):
    """It gets no gradient, which an optimizer or a clip would take as nothing to do."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise UsageError(
            "`compile` has replaced this parameter, so it gets no gradient. Call `model.parameters()` after `compile`,"
            " and compile modules that share a parameter as one model."
        )


def retire(old: Tensor, new: Tensor) -> None:
    _SUCCESSORS[old] = new
    if type(old) is nn.Parameter and old.requires_grad:
        old.__class__ = Retired


def current(tensor: Tensor, own: Container[int]) -> Tensor:
    """What `tensor` has become among the tensors with these ids, or else itself."""
    later = tensor
    while later is not None and id(later) not in own:
        later = _SUCCESSORS.get(later)
    return tensor if later is None else later
