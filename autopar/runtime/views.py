"""Making a call's outputs share memory where the model's do. frontend/views.py finds which those are.

Most are simply taken from their base again. One whose gradient must reach the program, as it is hooked or other outputs
are computed from it, is an *alias*: it gets the view's memory, and keeps its own place in autograd.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.runtime.intermediates import edge_past_link

_ALIAS_CHANGED = (
    "the script has changed an output of the compiled model in place, and differentiates another that shares its"
    " memory. Change a clone instead."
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
        guard_backward(view, Writes(base).are_recorded, _ALIAS_CHANGED)
        guard_backward(base, Writes(view).are_recorded, _ALIAS_CHANGED)


class Writes:
    """The writes to a tensor from now on. It holds neither its memory, nor its node, which may hold this."""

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


def guard_backward(x: Tensor, is_wrong: Callable[[], bool], message: str) -> None:
    """Have a backward pass that gives `x` a gradient raise, if it `is_wrong` by then."""
    if x.grad_fn is None:
        return
    node, number = edge_past_link(x)

    def check(gradients: Sequence[Tensor | None]) -> None:
        if gradients[number] is not None and is_wrong():
            raise UsageError(message)

    node.register_prehook(check)
