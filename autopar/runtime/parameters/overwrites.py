"""Noticing writes that autograd does not count, as through `.data`, to the weights that a backward pass depends on."""

import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from autopar import _torch
from autopar.errors import UsageError
from autopar.runtime.parameters.fingerprints import differs, fingerprint


class Rereads:
    """The parameters that one call's backward pass depends on. Each one's fingerprint is taken before it can change.

    For a sharded one, that is at the first write by any alias. For a plain one, it is when the script takes an alias.
    """

    _pending: "weakref.WeakSet[Rereads]" = weakref.WeakSet()

    def __init__(self, followed: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """The program reads the `followed` ones as plain PyTorch does, unless they get other memory."""
        self._followed, self._others = {_key(x): x for x in followed}, {_key(x): x for x in others}
        self._fingerprints: dict[int, tuple[Tensor, Tensor]] = {}
        if not self._pending:
            for name, patch in _PATCHES.items():
                setattr(nn.Parameter, name, patch)
        self._pending.add(self)
        weakref.finalize(self, Rereads._unpatch).atexit = False

    @classmethod
    def see_data(cls, x: Tensor, is_assigned: bool = False) -> None:
        """Before `x` may be written, or before its `.data` is assigned."""
        key = _key(x)
        for weights in cls._pending:
            weight = weights._others.get(key, weights._followed.get(key) if is_assigned else None)
            if weight is not None and key not in weights._fingerprints:
                weights._fingerprints[key] = weight, fingerprint(weight)

    @classmethod
    def see_writes(cls, written: Callable[[], Iterable[Tensor]]) -> None:
        """Before an operator writes to sharded tensors."""
        for x in written() if cls._pending else ():
            cls.see_data(x)

    def check(self) -> None:
        """Raise if one of them has changed since the call."""
        if any(differs(x, earlier) for x, earlier in self._fingerprints.values()):
            raise UsageError(
                "a weight has changed through `.data` or NumPy between a call and its backward pass, which would then"
                " differ from plain PyTorch's. Change it after that pass."
            )

    @classmethod
    def _unpatch(cls) -> None:
        for name in () if list(cls._pending) else _PATCHES.keys() & vars(nn.Parameter).keys():
            delattr(nn.Parameter, name)


def _key(x: Tensor) -> int:
    return id(getattr(x, "share", x))


def _get_data(x: Tensor) -> Tensor:
    Rereads.see_data(x)
    return _torch.data_of(x)


def _set_data(x: Tensor, data: Tensor) -> None:
    Rereads.see_data(x, is_assigned=True)
    _torch.set_data(x, data)


def _detach(x: Tensor) -> Tensor:
    """Autograd counts writes to the result, but not those to its NumPy array."""
    if x.is_cpu:
        Rereads.see_data(x)
    return Tensor.detach(x)


_PATCHES = {"data": property(_get_data, _set_data), "detach": _detach}
