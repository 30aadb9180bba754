"""What the host's memory and a folder have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.analysis.offloading import PIECE
from autopar.ir.layout import Shape


class Slab(ABC):
    """One tensor, off the device."""

    def __init__(self, tier: "Tier", shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None) -> None:
        self.tier, self.shape, self.dtype = tier, shape, dtype
        self.strides = strides or tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        self.count = span_of(shape, self.strides)
        """Of the elements that it spans."""
        self.nbytes = self.count * dtype.itemsize

    @abstractmethod
    def flat(self, start: int, stop: int) -> Tensor:
        """These elements, on the CPU. Writes reach the slab. A file's are in memory only while the result lives."""

    def tensor(self) -> Tensor:
        return self.shaped(self.flat(0, self.count))

    def shaped(self, flat: Tensor) -> Tensor:
        with _torch.clean_slate():
            return flat.as_strided(self.shape, self.strides)

    def mul_(self, factor: Tensor) -> "Slab":
        for start, stop in pieces(self.count):
            self.flat(start, stop).mul_(factor.cpu())
        return self

    def __mul__(self, factor: Tensor) -> "Slab":
        return self.tier.stash(self.tensor())().mul_(factor)


class Tier(ABC):
    """A place where offloaded tensors wait."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.sends_16_bits = device, False
        self._reserved: dict[str, int] = {}

    def reserve(self, size: int, purpose: str = "the model") -> None:
        """Reserve so many bytes, beside those that other purposes have, or raise UsageError."""
        if size > self._reserved.get(purpose, 0):
            self._make_room(sum((self._reserved | {purpose: size}).values()))
            self._reserved[purpose] = size

    @abstractmethod
    def allocate(self, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> Slab: ...

    @abstractmethod
    def _make_room(self, size: int) -> None:
        """Make room for so many bytes in all."""

    @abstractmethod
    def fetch(self, slab: Slab, narrow: torch.dtype | None = None) -> Callable[[], Tensor]:
        """Starts the copy to the device. The result waits for it. Its values may be rounded to the dtype `narrow`."""

    @abstractmethod
    def stash(self, tensor: Tensor) -> Callable[[], Slab]:
        """Starts the copy off the device. The tensor must not change until the result has waited for it."""

    def fetch_each(self, slabs: Sequence[Slab], narrow: Sequence[torch.dtype | None]) -> list[Callable[[], Tensor]]:
        return list(map(self.fetch, slabs, narrow))

    def stash_each(self, tensors: Sequence[Tensor], _ports: Sequence[Sequence[int]]) -> list[Callable[[], Slab]]:
        return list(map(self.stash, tensors))


def pieces(count: int) -> Iterator[tuple[int, int]]:
    """The ranges in which so many elements are worked on. There is at least one."""
    return ((start, min(count, start + PIECE)) for start in range(0, max(1, count), PIECE))


def span_of(shape: Shape, strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def spanned(x: Tensor) -> Tensor:
    """The memory that a tensor lies in, flat. Copying that keeps its strides valid, whatever they are."""
    with _torch.clean_slate():
        return x.detach().resolve_conj().as_strided((span_of(tuple(x.shape), x.stride()),), (1,))
