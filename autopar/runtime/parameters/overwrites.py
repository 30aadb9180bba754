"""Noticing writes that autograd does not count, as through `.data`, to weights that something depends on."""

import abc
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


class Watcher(abc.ABC):
    """Hears, for as long as it lives, of writes to sharded tensors, and of the ways to write unseen to plain ones."""

    _living: ClassVar[set["weakref.ref[Watcher]"]] = set()

    def __init__(self) -> None:
        if not self._living:
            for name, door in _DOORS.items():
                setattr(Tensor, name, door)
        self._living.add(reference := weakref.ref(self))
        weakref.finalize(self, Watcher._forget, reference).atexit = False

    @classmethod
    def see_data(cls, x: Tensor, is_assigned: bool = False) -> None:
        """Before `x` may be written, or before its `.data` is assigned."""
        for watcher in cls._all():
            watcher._see_data(x, is_assigned)

    @classmethod
    def see_alias(cls, x: Tensor) -> None:
        """Before the script gets a way to write to the memory of `x`, which may be a view of a weight."""
        for watcher in cls._all() if is_plain(x) else ():
            watcher._see_alias(x)

    @classmethod
    def see_writes(cls, written: Callable[[], Iterable[Tensor]]) -> None:
        """Before an operator writes to sharded tensors."""
        for x in written() if cls._living else ():
            cls.see_data(x)

    @abc.abstractmethod
    def _see_data(self, x: Tensor, is_assigned: bool) -> None: ...

    @abc.abstractmethod
    def _see_alias(self, x: Tensor) -> None: ...

    @classmethod
    def _all(cls) -> list["Watcher"]:
        """Any thread may ask. Unlike `tuple`, `copy` cannot start a collection that changes the set."""
        return [each for reference in cls._living.copy() if (each := reference())]

    @classmethod
    def _forget(cls, reference: "weakref.ref[Watcher]") -> None:
        cls._living.discard(reference)
        for name, original in () if cls._living else _ORIGINALS.items():
            if isinstance(vars(Tensor).get(name), _Door):
                assign(Tensor, name, original)


class Rereads(Watcher):
    """The parameters that one call's backward pass depends on. Each one's fingerprint is taken before it can change.

    For a sharded one, that is at the first write by any alias. For a plain one, it is when the script takes the
    `.data` or the array of any tensor in its memory.
    """

    def __init__(self, followed: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """The program reads the `followed` ones as plain PyTorch does, unless they get other memory."""
        self._followed, self._others = {key_of(x): x for x in followed}, {key_of(x): x for x in others}
        self._fingerprints: dict[int, tuple[Tensor, Tensor]] = {}
        super().__init__()

    def check(self) -> None:
        """Raise if one of them has changed since the call."""
        if any(differs(x, earlier) for x, earlier in self._fingerprints.values()):
            raise UsageError(
                "a weight has changed through `.data` or NumPy between a call and its backward pass, which would then"
                " differ from plain PyTorch's. Change it after that pass."
            )

    def _see_data(self, x: Tensor, is_assigned: bool) -> None:
        weight = self._others.get(key := key_of(x), self._followed.get(key) if is_assigned else None)
        if weight is not None and key not in self._fingerprints:
            self._fingerprints[key] = weight, fingerprint(weight)

    def _see_alias(self, x: Tensor) -> None:
        for weight in self._by_storage.get(_torch.storage_id(x), ()):
            self._see_data(weight, is_assigned=False)

    @functools.cached_property
    def _by_storage(self) -> dict[int, list[Tensor]]:
        found = defaultdict(list)
        for x in filter(is_plain, self._others.values()):
            found[_torch.storage_id(x)].append(x)
        return dict(found)


class _Door:
    """Stands for an attribute of `Tensor` that gives an alias with no version, or with one of its own.

    The class itself still gives torch's, by which torch function modes know the call.
    """

    def __init__(self, name: str) -> None:
        self._original = getattr(Tensor, name)

    def __get__(self, x: Tensor | None, kind: type | None = None) -> Any:
        if x is not None:
            Watcher.see_alias(x)
        return self._original.__get__(x, kind)


class _DataDoor(_Door):
    def __set__(self, x: Tensor, data: Tensor) -> None:
        Watcher.see_data(x, is_assigned=True)
        _torch.set_data(x, data)


_DOORS = {"data": _DataDoor("data"), **{name: _Door(name) for name in ("numpy", "__dlpack__")}}
_ORIGINALS = {name: vars(Tensor).get(name, MISSING) for name in _DOORS}


def key_of(x: Tensor) -> int:
    return id(getattr(x, "share", x))


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and has_storage(x)
