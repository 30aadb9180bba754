"""Noticing writes through `.data` to the weights from which a backward pass will recompute activations.

Autograd does not count such writes. It keeps the old activations, where a program would compute others. So from a call
until its backward pass, taking a weight's `.data` notes the weight's total, and the backward pass compares that.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import UsageError
from autopar.runtime.parameters.sources import total_of


class Rereads:
    """The parameters that one call's backward pass reads again."""

    _pending: "weakref.WeakSet[Rereads]" = weakref.WeakSet()

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = {id(x): x for x in tensors if isinstance(x, nn.Parameter)}
        self._totals: dict[int, Tensor] = {}
        if not self._pending:
            nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]
        self._pending.add(self)
        weakref.finalize(self, Rereads._unpatch).atexit = False

    @classmethod
    def see_data(cls, x: Tensor) -> None:
        """Before `x.data` is taken or assigned."""
        for rereads in cls._pending:
            if id(x) in rereads._tensors and id(x) not in rereads._totals:
                rereads._totals[id(x)] = _total(x)

    def check(self) -> None:
        """Raise if one of them has changed since the call."""
        for key, old in self._totals.items():
            if not torch.allclose(_total(self._tensors[key]).to(old), old, rtol=0, atol=0, equal_nan=True):
                raise UsageError(
                    "a weight has changed through `.data` between a call and its backward pass, which recomputes"
                    " activations from the weights. Change it after that pass, or compile with recompute='none'."
                )

    @classmethod
    def _unpatch(cls) -> None:
        if not list(cls._pending) and "data" in vars(nn.Parameter):
            del nn.Parameter.data


def _total(x: Tensor) -> Tensor:
    with _torch.clean_slate():
        return total_of(_torch.local_of(x))


def _get_data(x: Tensor) -> Tensor:
    Rereads.see_data(x)
    return _torch.data_of(x)


def _set_data(x: Tensor, data: Tensor) -> None:
    Rereads.see_data(x)
    _torch.set_data(x, data)
