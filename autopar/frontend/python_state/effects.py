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
from autopar.frontend.hints import Escape
from autopar.frontend.python_state.state import LIBRARY, State
from autopar.frontend.structure import Template, split
from autopar.frontend.watch import APPENDED, MISSING, Change, Slot, assign
from autopar.ir.sizes import Lengths, is_symbolic


@dataclass(frozen=True)
class Effect:
    change: Change
    template: Template | None = None
    """Of the new item, if that holds tensors or symbols of the graph."""
    tensors: int = 0
    aliases: tuple[int | None, ...] = ()
    """For each of those that is one of the state's own, its place there. It is stored itself, and not a copy."""
    path: str | None = None
    """Where a later state has the container. If None, it is the one that was traced."""
    is_number: bool = False
    """Whether the new item is a symbol."""

    def apply(self, state: State | None = None, tensors: Sequence[Tensor] = (), lengths: Lengths | None = None) -> None:
        container = state.watch.containers[self.path] if state and self.path is not None else self.change.container
        pairs = zip(tensors, self.aliases, strict=True)
        tensors = [x if place is None or state is None else state.tensors[place] for x, place in pairs]
        template = self.template.mapped(lengths) if self.template and lengths else self.template
        assign(container, self.change.key, template.fill(tensors) if template else self.change.new)


def effect_of(change: Change, places: Mapping[int, int]) -> tuple[Effect, list[Tensor]]:
    """With the tensors that the graph must return for it. `places` has the state's fakes, by id."""
    if isinstance(change.container, Slot) and change.container.write is None:
        raise CaptureError(f"the forward pass changes {change.name}, which a graph cannot repeat. Do that outside.")
    if isinstance(change.container, Slot) and change.container.is_opaque:
        raise Escape(f"it changes {change.name} from inside, as a draw does to a random generator")
    with contextlib.suppress(CaptureError):  # what cannot be copied, such as a hook's handle, is stored as it is
        template, tensors = split(change.new)
        if any(isinstance(x, _torch.FakeTensor) for x in tensors) or any(map(is_symbolic, template.references)):
            aliases = tuple(places.get(id(x)) for x in tensors)
            return Effect(
                replace(change, old=None, new=None), template, len(tensors), aliases, None, is_symbolic(change.new)
            ), tensors
    return Effect(change), []


def fills_a_cache(change: Change) -> bool:
    """Libraries add to their registries and caches on first use. That is not worth a second trace."""
    return change.path.startswith(LIBRARY) and (isinstance(change.container, set) or change.old is MISSING)


def matters(change: Change) -> bool:
    """Not if a list of the model's tensors, or of weak references, is only made anew, as `nn.RNN` does."""

    def is_alike(new: Any, old: Any) -> bool:
        if type(new) is type(old) is list and len(new) == len(old) > 0:
            return all(map(is_alike, new, old))
        return new is old or type(new) is type(old) is weakref.ref

    return change.key is APPENDED or not is_alike(change.new, change.old)
