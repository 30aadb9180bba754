"""Outputs that would share memory in plain PyTorch, and cannot.

Under `batch="local"` a returned tensor has one rank's rows, and a stored one has all. If the model both returns and
stores a tensor, or views of one, the two are *copies*. Once the script has written to one, the other cannot be read.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend import surface
from autopar.frontend.views import View
from autopar.ir.graph import leaves
from autopar.runtime.views import Writes, guard_backward

_STALE = (
    "the model both returns and stores a tensor, or views of one, and the script has changed one of them in place. With"
    " batch='local' the other cannot follow, as only the stored one has all ranks' rows. Change a clone instead."
)
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z].*_|__setitem__|__i(?!nt|ter|ndex|nvert)\w+__")


class _Memory:
    """That of one copy, which several tensors may view."""

    other: "_Memory"

    def __init__(self) -> None:
        self.writes: list[Writes] = []
        """One for each version counter: `.data` has its own."""
        self.is_marked = False
        """Whether an operator has written to it. Under inference mode, no counter shows that."""

    def is_stale(self) -> bool:
        return self.other.is_marked or any(writes.exist() for writes in self.other.writes)


class Copy(Tensor):
    """A plain tensor that raises when it is read, if the script has written to the other copy. So do its views."""

    _memory: _Memory

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = surface.name_of(func), kwargs or {}
        operands = [x for x in leaves((args, kwargs)) if isinstance(x, Copy)]
        if not surface.reads_no_values(name):
            refuse_stale(operands)
        target = kwargs.get("out", args[0] if args and (_IN_PLACE.fullmatch(name) or kwargs.get("inplace")) else None)
        if isinstance(target, Copy):
            target._memory.is_marked = True
        memories = {_torch.storage_id(x): x._memory for x in operands}
        with _as_plain(operands):
            result = func(*args, **kwargs)
        for x in result if isinstance(result, tuple) else (result,):
            if type(x) is Tensor and x.layout == torch.strided and (memory := memories.get(_torch.storage_id(x))):
                _adopt(x, memory, has_own_counter=name == "data")
        return result


def watch_copies(outputs: Sequence[Tensor], views: Mapping[int, View], with_own_rows: Container[int]) -> None:
    """Turn the copies among a call's outputs into `Copy` tensors. Those at the given ports have one rank's rows."""
    roots, groups = dict[int, int](), defaultdict[int, list[int]](list)
    for port, view in views.items():
        if not view.is_of_input:
            roots[port] = roots.get(view.base, view.base)
            groups[roots[port]].append(port)
    for ports in ([root, *others] for root, others in groups.items()):
        if len({port in with_own_rows for port in ports}) == 1:
            continue
        own, whole = _Memory(), _Memory()
        own.other, whole.other = whole, own
        for port in (port for port in ports if not isinstance(outputs[port], Copy)):
            memory = own if port in with_own_rows else whole
            guard_backward(outputs[port], memory.is_stale, _STALE)
            _adopt(outputs[port], memory, has_own_counter=True)


def refuse_stale(read: Iterable[Tensor]) -> None:
    """Raises if one of these has missed a write."""
    if any(isinstance(x, Copy) and x._memory.is_stale() for x in read):
        raise UsageError(_STALE)


def _adopt(x: Tensor, memory: _Memory, has_own_counter: bool) -> None:
    if has_own_counter:
        memory.writes.append(Writes(x))
    if type(x) is Tensor:
        x.__class__, vars(x)["_memory"] = Copy, memory


@contextlib.contextmanager
def _as_plain(tensors: Sequence[Copy]) -> Iterator[None]:
    """Meanwhile these are plain tensors, so they print, pickle and meet other subclasses as such."""
    copies = {id(x): (x, x._memory) for x in tensors}.values()
    for x, _ in copies:
        del x._memory
        x.__class__ = Tensor  # type: ignore[assignment]
    try:
        yield
    finally:
        for x, memory in copies:
            x.__class__, x._memory = Copy, memory
