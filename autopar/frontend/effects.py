"""What a forward pass does to Python state, such as caching a mask or collecting activations in a list.

The tracer undoes it, and the runtime repeats it after each call, with that call's tensors.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.structure import Template, split
from autopar.frontend.watch import Change, Slot, Watch, assign
from autopar.ir.sizes import is_symbolic


@dataclass(frozen=True)
class Effect:
    change: Change
    template: Template | None = None
    """Of the new item, if that holds tensors of the graph."""
    tensors: int = 0
    path: str | None = None
    """Where a later state has the container. If None, it is the one that was traced."""

    def apply(self, watch: Watch | None = None, tensors: Sequence[Tensor] = ()) -> None:
        container = watch.containers[self.path] if watch and self.path is not None else self.change.container
        assign(container, self.change.key, self.template.fill(tensors) if self.template else self.change.new)


def effect_of(change: Change) -> tuple[Effect, list[Tensor]]:
    """With the tensors that the graph must return for it."""
    if isinstance(change.container, Slot) and change.container.write is None:
        raise CaptureError(f"the forward pass changes {change.name}, which a graph cannot repeat. Do that outside.")
    with contextlib.suppress(CaptureError):  # what cannot be copied, such as a hook's handle, is stored as it is
        template, tensors = split(change.new)
        if any(map(is_symbolic, template.references)):
            raise NotImplementedError(f"the forward pass stores a length in {change.name}")
        if any(isinstance(x, _torch.FakeTensor) for x in tensors):
            return Effect(
                Change(change.path, change.container, change.key, None, None), template, len(tensors)
            ), tensors
    return Effect(change), []
