"""Frozen parameters that a module outside the model has too. `compile` leaves that module a tensor of its own.

Plain PyTorch has one tensor. So once the two differ, a call raises, and so does a read of the one that was left.
"""

import re
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.subclasses import is_memory_shared
from autopar.errors import UsageError
from autopar.frontend import successors, surface
from autopar.frontend.patched import past_patches
from autopar.ir.graph import leaves
from autopar.runtime.arriving import Arriving
from autopar.runtime.parameters.fingerprints import differs, fingerprint
from autopar.runtime.parameters.overwrites import Watcher, is_plain, key_of
from autopar.runtime.parameters.tensors import Spread

_WRITES = re.compile(r"[a-z].*_|__setitem__|data|to")
"""The functions by which a script may be about to make the same change to the other tensor."""


class Ties(Watcher):
    """Those of one model. It keeps none of their tensors alive."""

    def __init__(self) -> None:
        self._ties: list[_Tie] = []
        self._by_key: dict[int, _Tie] = {}
        self._by_storage: dict[int, _Tie] = {}
        super().__init__()

    def add(self, name: str, own: Tensor, other: Tensor) -> None:
        self._ties.append(tie := _Tie(name, own, other))
        self._index(tie)

    def check(self) -> None:
        """At each call."""
        self._by_key, self._by_storage = {}, {}
        for tie in self._ties:
            self._index(tie)
        for tie in self._ties:
            tie.check()

    def _index(self, tie: "_Tie") -> None:
        for x in tie.pair:
            self._by_key[key_of(x)] = tie
            if is_plain(x) or type(x) is _Left:
                self._by_storage[_torch.storage_id(x)] = tie

    def _see_data(self, x: Tensor, is_assigned: bool) -> None:
        if tie := self._by_key.get(key_of(x)):
            tie.see_write(is_to_own=isinstance(x, Spread))

    def _see_alias(self, x: Tensor) -> None:
        if tie := self._by_storage.get(_torch.storage_id(x)):
            tie.see_write(is_to_own=False)


class _Tie:
    """Between one of the model's parameters and the other tensor."""

    def __init__(self, name: str, own: Tensor, other: Tensor) -> None:
        self._name, self._tensors = name, (weakref.ref(own), weakref.ref(other))
        self._marks: list[Hashable] = []
        self._fingerprint: Tensor | None = None
        """Of the other tensor, from when the script could first write to it unseen by its version."""
        self._verdict: Arriving | None = None
        """Whether it had changed by the last call, on its way from a GPU."""

    @property
    def pair(self) -> list[Tensor]:
        return [successors.latest(x) for reference in self._tensors if (x := reference()) is not None]

    def see_write(self, is_to_own: bool) -> None:
        other = self._tensors[1]()
        if type(other) is nn.Parameter and is_to_own:
            other.__class__ = _Left
            _Left.ties[id(other)] = self
        elif type(other) is nn.Parameter and self._fingerprint is None:
            self._fingerprint = fingerprint(other)

    def check(self) -> None:
        """Their values are compared at first, and after a write to either."""
        if len(pair := self.pair) < 2:
            return
        if is_left := type(pair[1]) is _Left:
            pair[1].__class__ = nn.Parameter  # type: ignore[assignment]
        if self._has_changed_unseen(pair[1]) or is_left:
            self._marks = []
        if (marks := list(map(_mark, pair))) == self._marks:
            return
        if pair[0].requires_grad != pair[1].requires_grad or not _are_equal(*pair):
            self.see_write(is_to_own=is_left)
            raise UsageError(
                f"{self._name} was frozen and another model had it too, so `compile` gave each a tensor of its own. The"
                " script has since changed or unfrozen only one. Do that before `compile`, or to both, or compile the"
                " two as one model."
            )
        self._marks = marks

    def _has_changed_unseen(self, other: Tensor) -> bool:
        """A GPU's answer counts one call late, so that the host need not wait for it."""
        earlier, due, self._verdict = self._fingerprint, self._verdict, None
        if earlier is not None and type(other) is nn.Parameter:
            self._fingerprint = fingerprint(other) if is_memory_shared(other) else None
            if (flag := differs(other, earlier)).is_cpu:
                return bool(flag)
            self._verdict = Arriving(flag)
        return due is not None and bool(due.wait())


class _Left(nn.Parameter):
    """What the other tensor is from a write to the model's parameter, until it is first read and found equal."""

    ties: "weakref.WeakValueDictionary[int, _Tie]" = weakref.WeakValueDictionary()

    @classmethod
    @past_patches
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = surface.name_of(func), kwargs or {}
        left = {id(x): x for x in leaves((args, kwargs)) if type(x) is _Left}
        is_read = name == "detach" or not (_WRITES.fullmatch(name) or surface.reads_no_values(name))
        for key, x in left.items() if is_read else ():
            if tie := cls.ties.get(key):
                tie.check()
            x.__class__ = nn.Parameter  # type: ignore[assignment]
        with _torch.without_function_modes():
            return func(*args, **kwargs)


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
