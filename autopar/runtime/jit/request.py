"""A call of a compiled model, as the cache of programs sees it."""

import functools
import zlib
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from autopar.compiler.call import ModelCall
from autopar.frontend.structure import Arguments
from autopar.runtime.local_batch import LocalBatch, Shapes


@dataclass(frozen=True, eq=False)
class Request(ModelCall):
    """A call, with its shapes on each rank."""

    batch: LocalBatch | None = None
    """If each rank's script passes only its own rows."""
    is_example: bool = False
    """Whether it is only compiled ahead, and not made."""

    @property
    def counts(self) -> tuple[int, ...]:
        """How many rows each rank's script holds, if it holds only its own."""
        return self.batch.counts if self.batch else ()

    @property
    def ragged(self) -> LocalBatch | None:
        """The batch, if the ranks' lengths differ."""
        return self.batch if self.batch and self.batch.is_ragged else None

    @functools.cached_property
    def shapes(self) -> tuple[Shapes, ...]:
        """The shapes of the whole batch's tensors; one set for each rank if their lengths differ."""
        return self.batch.shapes if self.batch else (shapes_of(self.example),)

    @functools.cached_property
    def kind(self) -> Hashable:
        """A key that is equal for calls that differ only in their shapes."""
        types = tuple(
            (t.ndim, t.dtype, t.requires_grad, isinstance(t, torch.nn.Parameter)) for t in self.example.tensors
        )
        arguments = self.example.parts, self.example.repeats, types
        return self.forward, arguments, self.mode, torch.get_default_dtype(), self.ragged is None

    @property
    def checksum(self) -> int:
        """A number by which the ranks compare their shapes."""
        return zlib.crc32(repr(self.shapes).encode())


def shapes_of(arguments: Arguments) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in arguments.tensors)
