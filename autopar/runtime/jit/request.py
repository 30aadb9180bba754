"""One call of the model, as far as its graph depends on it."""

import functools
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from autopar.compiler.tracing import trace
from autopar.frontend.hints import Knowledge
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments
from autopar.frontend.tracer import Mode
from autopar.passes.traced import Traced
from autopar.runtime.local_batch import LocalBatch, Shapes


@dataclass(frozen=True, eq=False)
class Request:
    model: nn.Module
    forward: Callable[..., Any]
    example: Arguments
    """What is traced: the whole batch, or stand-ins for it. Their shapes are the same on all ranks."""
    mode: Mode
    batch: LocalBatch | None = None
    knowledge: Knowledge = field(default_factory=Knowledge)
    """Tracing adds to its lessons."""
    is_repeated: bool = False
    """Whether calls with these very shapes will be so many and so short that they are worth a program of their own."""

    def trace(self) -> Traced:
        """Only the first call traces."""
        return self._traced[0]

    @property
    def state(self) -> State:
        """The model's state, as the trace left it."""
        return self._traced[1]

    @functools.cached_property
    def _traced(self) -> tuple[Traced, State]:
        return trace(self.model, self.forward, self.example, self.mode, self.knowledge)

    def but(self, **changes: Any) -> "Request":
        """Another request, whose trace teaches this one nothing."""
        knowledge = replace(self.knowledge, arguments=self.knowledge.arguments or self.example.tensors)
        return replace(self, **{"knowledge": replace(knowledge, lessons=knowledge.lessons.copy()), **changes})

    @property
    def counts(self) -> tuple[int, ...]:
        """Of the rows that each rank's script holds, if it holds only its own."""
        return self.batch.counts if self.batch else ()

    @property
    def ragged(self) -> LocalBatch | None:
        """The batch, if the ranks' lengths differ."""
        return self.batch if self.batch and self.batch.is_ragged else None

    @functools.cached_property
    def shapes(self) -> tuple[Shapes, ...]:
        """Of the whole batch; one set for each rank if their lengths differ."""
        return self.batch.shapes if self.batch else (shapes_of(self.example),)

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in their shapes."""
        types = tuple((t.ndim, t.dtype, t.requires_grad) for t in self.example.tensors)
        arguments = self.example.parts, self.example.repeats, types
        return self.forward, arguments, self.mode, torch.get_default_dtype(), self.ragged is None

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr(self.shapes).encode())


def shapes_of(arguments: Arguments) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in arguments.tensors)
