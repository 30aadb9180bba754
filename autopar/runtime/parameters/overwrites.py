"""Noticing writes through `.data` to the weights that a backward pass depends on. Autograd does not count those."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from autopar import _torch
from autopar.errors import UsageError
from autopar.runtime.parameters.sources import total_of


class Rereads:
    """The parameters that one call's backward pass depends on. Taking one's `.data` notes its total."""

    _pending: "weakref.WeakSet[Rereads]" = weakref.WeakSet()

    def __init__(self, followed: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """The program reads the `followed` ones as plain PyTorch does, unless they get other memory."""
        self._followed, self._others = {id(x): x for x in followed}, {id(x): x for x in others}
        self._totals: dict[int, tuple[Tensor, Tensor]] = {}
        if not self._pending:
            nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]
        self._pending.add(self)
        weakref.finalize(self, Rereads._unpatch).atexit = False

    @classmethod
    def see_data(cls, x: Tensor, is_assigned: bool = False) -> None:
        """Before `x.data` is taken or assigned."""
        for weights in cls._pending:
            matters = id(x) in weights._others or (is_assigned and id(x) in weights._followed)
            if matters and id(x) not in weights._totals:
                weights._totals[id(x)] = x, local_total(x)

    def check(self) -> None:
        """Raise if one of them has changed since the call."""
        if any(differs(x, total) for x, total in self._totals.values()):
            raise UsageError(
                "a weight has changed through `.data` between a call and its backward pass, which would then differ"
                " from plain PyTorch's. Change it after that pass."
            )

    @classmethod
    def _unpatch(cls) -> None:
        if not list(cls._pending) and "data" in vars(nn.Parameter):
            del nn.Parameter.data


def local_total(x: Tensor) -> Tensor:
    with _torch.clean_slate():
        return total_of(_torch.local_of(x))


def differs(x: Tensor, total: Tensor) -> Tensor:
    """Whether `x` no longer has this total, on its device."""
    now = local_total(x).to(total)
    return (now != total) & ~(now.isnan() & total.isnan())


def _get_data(x: Tensor) -> Tensor:
    Rereads.see_data(x)
    return _torch.data_of(x)


def _set_data(x: Tensor, data: Tensor) -> None:
    Rereads.see_data(x, is_assigned=True)
    _torch.set_data(x, data)
