"""Noticing writes that autograd does not count, as through `.data`, to the weights that a backward pass depends on."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from autopar import _torch
from autopar._torch.subclasses import has_storage
from autopar.errors import UsageError
from autopar.frontend.watch import MISSING, assign
from autopar.runtime.parameters.fingerprints import differs, fingerprint


class Rereads:
    """The parameters that one call's backward pass depends on. Each one's fingerprint is taken before it can change.

    For a sharded one, that is at the first write by any alias. For a plain one, it is when the script takes the
    `.data` or the array of any tensor in its memory.
    """

    _pending: ClassVar[set["weakref.ref[Rereads]"]] = set()

    def __init__(self, followed: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """The program reads the `followed` ones as plain PyTorch does, unless they get other memory."""
        self._followed, self._others = {_key(x): x for x in followed}, {_key(x): x for x in others}
        self._fingerprints: dict[int, tuple[Tensor, Tensor]] = {}
        if not self._pending:
            for name, door in _DOORS.items():
                setattr(Tensor, name, door)
        self._pending.add(reference := weakref.ref(self))
        weakref.finalize(self, Rereads._forget, reference).atexit = False

    @classmethod
    def see_data(cls, x: Tensor, is_assigned: bool = False) -> None:
        """Before `x` may be written, or before its `.data` is assigned."""
        key = _key(x)
        for weights in cls._all():
            weight = weights._others.get(key, weights._followed.get(key) if is_assigned else None)
            if weight is not None and key not in weights._fingerprints:
                weights._fingerprints[key] = weight, fingerprint(weight)

    @classmethod
    def see_alias(cls, x: Tensor) -> None:
        """Before the script gets a way to write to the memory of `x`, which may be a view of a weight."""
        for weights in cls._all() if _is_plain(x) else ():
            for weight in weights._by_storage.get(_torch.storage_id(x), ()):
                cls.see_data(weight)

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

    @functools.cached_property
    def _by_storage(self) -> dict[int, list[Tensor]]:
        found = defaultdict(list)
        for x in filter(_is_plain, self._others.values()):
            found[_torch.storage_id(x)].append(x)
        return dict(found)

    @classmethod
    def _all(cls) -> list["Rereads"]:
        """Any thread may ask."""
        return [each for reference in tuple(cls._pending) if (each := reference())]

    @classmethod
    def _forget(cls, reference: "weakref.ref[Rereads]") -> None:
        cls._pending.discard(reference)
        for name, original in () if cls._pending else _ORIGINALS.items():
            if isinstance(vars(Tensor).get(name), _Door):
                assign(Tensor, name, original)


class _Door:
    """Stands for an attribute of `Tensor` that gives an alias with no version, or with one of its own.

    The class itself still gives torch's, by which torch function modes know the call.
    """

    def __init__(self, name: str) -> None:
        self._original = getattr(Tensor, name)

    def __get__(self, x: Tensor | None, kind: type | None = None) -> Any:
        if x is not None:
            Rereads.see_alias(x)
        return self._original.__get__(x, kind)


class _DataDoor(_Door):
    def __set__(self, x: Tensor, data: Tensor) -> None:
        Rereads.see_data(x, is_assigned=True)
        _torch.set_data(x, data)


_DOORS = {"data": _DataDoor("data"), **{name: _Door(name) for name in ("numpy", "__dlpack__")}}
_ORIGINALS = {name: vars(Tensor).get(name, MISSING) for name in _DOORS}


def _key(x: Tensor) -> int:
    return id(getattr(x, "share", x))


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and has_storage(x)
