"""Making a call's outputs share memory where the model's do. frontend/views.py finds which those are.

Most are simply taken from their base again. One whose gradient must reach the program, as it is hooked or other outputs
are computed from it, is an *alias*: it gets the view's memory, and keeps its own place in autograd.

Under `batch="local"` a returned tensor has one rank's rows and a stored one has all, so the two are *copies*.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend.views import View
from autopar.runtime.intermediates import edge_past_link

_ALIAS_CHANGED = (
    "the script has changed an output of the compiled model in place, and differentiates another that shares its"
    " memory. Change a clone instead."
)
_COPY_CHANGED = (
    "the model both returns and stores a tensor, or views of one, and the script has changed one of them in place. With"
    " batch='local' the other cannot follow, as only the stored one has all ranks' rows. Change a clone instead."
)


def alias(output: Tensor, memory: Tensor) -> Tensor:
    """A tensor that lies in `memory`, and whose gradient goes to `output`. The two have equal values."""
    return _Alias.apply(output, memory.detach())  # type: ignore[no-any-return]


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _output: Tensor, memory: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return memory.detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor | None) -> Any:
        return grad, None


def guard_alias(view: Tensor, base: Tensor) -> None:
    """Autograd does not know that these share memory. Once it records a write to one, the other's backward raises."""
    if view.grad_fn is not None and base.grad_fn is not None:
        _guard_backward(view, _Writes(base).are_recorded, _ALIAS_CHANGED)
        _guard_backward(base, _Writes(view).are_recorded, _ALIAS_CHANGED)


class Copies:
    """Outputs that miss the writes to others, with which they should share memory. Using one after that raises."""

    def __init__(self) -> None:
        self._watched: list[tuple[weakref.ref[Tensor], _Writes]] = []

    def add(self, outputs: Sequence[Tensor], views: Mapping[int, View], returned: int) -> None:
        """Watch a call's outputs, of which the caller gets the first `returned`."""
        roots, groups = dict[int, int](), defaultdict[int, list[int]](list)
        for port, view in views.items():
            if not view.is_of_input:
                roots[port] = roots.get(view.base, view.base)
                groups[roots[port]].append(port)
        self._watched = [(reference, writes) for reference, writes in self._watched if reference() is not None]
        for port, other in (pair for root, ports in groups.items() for pair in permutations([root, *ports], 2)):
            if (port < returned) != (other < returned):
                self._watched.append((weakref.ref(outputs[port]), writes := _Writes(outputs[other])))
                _guard_backward(outputs[port], writes.exist, _COPY_CHANGED)

    def check(self, read: Iterable[Tensor]) -> None:
        """Raises if a call would read one that has missed a write."""
        stale = {id(reference()) for reference, writes in self._watched if writes.exist()}
        if stale and not stale.isdisjoint(map(id, read)):
            raise UsageError(_COPY_CHANGED)


class _Writes:
    """Those to a tensor from now on. It holds neither the tensor's memory, nor its node, which may hold this."""

    def __init__(self, x: Tensor) -> None:
        self._tensor, self._counter, self._version, self._mark = weakref.ref(x), x.detach(), _torch.version(x), object()
        _torch.set_data(self._counter, self._counter.new_empty(0))
        if x.grad_fn is not None:
            x.grad_fn.metadata[self._mark] = True  # type: ignore[index]

    def exist(self) -> bool:
        return _torch.version(self._counter) != self._version

    def are_recorded(self) -> bool:
        """Whether autograd may have recorded one, which gives the tensor another node."""
        x = self._tensor()
        return self.exist() and (x is None or self._mark not in getattr(x.grad_fn, "metadata", ()))


def _guard_backward(x: Tensor, is_wrong: Callable[[], bool], message: str) -> None:
    if x.grad_fn is None:
        return
    node, number = edge_past_link(x)

    def check(gradients: Sequence[Tensor | None]) -> None:
        if gradients[number] is not None and is_wrong():
            raise UsageError(message)

    node.register_prehook(check)
