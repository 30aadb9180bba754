"""One call of a model, as far as its graph depends on it."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import nn

from autopar.compiler.tracing import trace
from autopar.frontend.captured import Mode
from autopar.frontend.hints import CallHints
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments
from autopar.passes.traced import Traced


@dataclass(frozen=True, eq=False)
class ModelCall:
    """What the compiler compiles. It is traced once, when its graph is first needed."""

    model: nn.Module
    forward: Callable[..., Any]
    example: Arguments
    """What is traced: the whole batch, or stand-ins for it. Their shapes are the same on all ranks."""
    mode: Mode
    call_hints: CallHints = field(default_factory=CallHints, kw_only=True)
    """Tracing adds to what it has `learned`."""
    is_repeated: bool = field(default=False, kw_only=True)
    """Whether calls with these very shapes will be so many and so short that they are worth a program of their own."""

    def trace(self) -> Traced:
        """The call's graph, after the passes."""
        return self._traced[0]

    @property
    def state(self) -> State:
        """The model's state, as the trace left it."""
        return self._traced[1]

    @functools.cached_property
    def _traced(self) -> tuple[Traced, State]:
        return trace(self.model, self.forward, self.example, self.mode, self.call_hints)

    def but(self, **changes: Any) -> Self:
        """Another call, not yet traced. What its trace finds out does not reach this one."""
        call_hints = replace(self.call_hints, arguments=self.call_hints.arguments or self.example.tensors)
        return replace(self, **{"call_hints": replace(call_hints, learned=call_hints.learned.copy()), **changes})

    def at_its_bounds(self) -> Self:
        """The call for a plan alone: in its graph, sizes that depend on values are the largest that they can be."""
        return self.rewritten(self.trace().planned)

    def rewritten(self, traced: Traced, state: State | None = None) -> Self:
        """The same call, with a graph that was made from its own. Given the `state`, it need not have been traced."""
        other = copy.copy(self)
        vars(other)["_traced"] = traced, state or self.state
        return other
