"""Frozen parameters that a module outside the model has too. `compile` leaves that module a tensor of its own.

Plain PyTorch has one tensor, so a call raises once the two differ.
"""

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend import successors
from autopar.runtime.parameters.tensors import Spread


class Tie:
    """Between one of the model's parameters and the other tensor."""

    def __init__(self, name: str, own: Tensor, other: Tensor) -> None:
        self._name, self._tensors = name, (weakref.ref(own), weakref.ref(other))
        self._marks: list[Hashable] = []

    def check(self) -> None:
        """Their values are compared at first, and after a write to either."""
        pair = [successors.latest(x) for reference in self._tensors if (x := reference()) is not None]
        if len(pair) < 2 or (marks := list(map(_mark, pair))) == self._marks:
            return
        if pair[0].requires_grad != pair[1].requires_grad or not _are_equal(*pair):
            raise UsageError(
                f"{self._name} was frozen and another model had it too, so `compile` gave each a tensor of its own. The"
                " script has since changed or unfrozen only one. Do that before `compile`, or to both, or compile the"
                " two as one model."
            )
        self._marks = marks


def _mark(x: Tensor) -> Hashable:
    return x.requires_grad, x.share.identity.history if isinstance(x, Spread) else _torch.version(x)


def _are_equal(*pair: Tensor) -> bool:
    """Up to rounding, as one may have been cast, or had an adapter merged and taken out again."""
    with _torch.clean_slate():
        first, second = (x.full_tensor() if isinstance(x, Spread) else x for x in pair)
        if first.shape != second.shape:
            return False
        eps = max(torch.finfo(x.dtype).eps if x.is_floating_point() else 0 for x in pair)
        first, second = first.float().nan_to_num(), second.to(first.device).float().nan_to_num()
        return bool((first - second).norm() <= 16 * eps * first.norm())
