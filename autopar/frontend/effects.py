"""What a forward pass does to Python state, such as caching a mask or collecting activations in a list.

The tracer undoes it, and the runtime repeats it after each call, with that call's tensors.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from autopar import _torch
from autopar.errors import CaptureError
from autopar.frontend.state import State
from autopar.frontend.structure import Template, split
from autopar.frontend.watch import APPENDED, Change, Slot, assign
from autopar.ir.sizes import is_symbolic


@dataclass(frozen=True)
class Effect:
    change: Change
    template: Template | None = None
    """Of the new item, if that holds tensors of the graph."""
    tensors: int = 0
    aliases: tuple[int | None, ...] = ()
    """For each of those that is one of the state's own, its place there. It is stored itself, and not a copy."""
    path: str | None = None
    """Where a later state has the container. If None, it is the one that was traced."""

    def apply(self, state: State | None = None, tensors: Sequence[Tensor] = ()) -> None:
        container = state.watch.containers[self.path] if state and self.path is not None else self.change.container
        pairs = zip(tensors, self.aliases, strict=True)
        tensors = [x if place is None or state is None else state.tensors[place] for x, place in pairs]
        assign(container, self.change.key, self.template.fill(tensors) if self.template else self.change.new)


def effect_of(change: Change, places: Mapping[int, int]) -> tuple[Effect, list[Tensor]]:
    """With the tensors that the graph must return for it. `places` has the state's fakes, by id."""
    if isinstance(change.container, Slot) and change.container.write is None:
        raise CaptureError(f"the forward pass changes {change.name}, which a graph cannot repeat. Do that outside.")
    with contextlib.suppress(CaptureError):  # what cannot be copied, such as a hook's handle, is stored as it is
        template, tensors = split(change.new)
        if any(map(is_symbolic, template.references)):
            raise NotImplementedError(f"the forward pass stores a length in {change.name}")
        if any(isinstance(x, _torch.FakeTensor) for x in tensors):
            aliases = tuple(places.get(id(x)) for x in tensors)
            return Effect(replace(change, old=None, new=None), template, len(tensors), aliases), tensors
    return Effect(change), []


def matters(change: Change) -> bool:
    """Not if a list of the model's tensors, or of weak references, is only made anew, as `nn.RNN` does."""

    def is_alike(new: Any, old: Any) -> bool:
        if type(new) is type(old) is list and len(new) == len(old) > 0:
            return all(map(is_alike, new, old))
        return new is old or type(new) is type(old) is weakref.ref

    return change.key is APPENDED or not is_alike(change.new, change.old)
