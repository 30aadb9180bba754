"""What one device holds of an operator's tensors, for the rules that need sizes or global positions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.ir.hardware import Hardware
from autopar.ir.layout import Layout, Shape, Shard, Window, digits, local_shape
from autopar.ir.mesh import Mesh


@dataclass(frozen=True)
class Part:
    """The part of one tensor that the device at `coordinate` holds."""

    whole: Shape
    layout: Layout
    mesh: Mesh
    coordinate: Mesh
    window: Window | None = None

    @property
    def shape(self) -> Shape:
        shape = list(local_shape(self.whole, self.layout, self.mesh, self.coordinate))
        if self.window and isinstance(self.layout[-1], Shard):
            shape[self.layout[-1].dim] *= self.window.width
        return tuple(shape)

    def is_split(self, dim: int) -> bool:
        return bool(self._digits(dim))

    def scaled(self, dim: int, count: int) -> int:
        """This device's share of `count` indices along `dim`."""
        return count * self.shape[dim] // self.whole[dim] if self.is_split(dim) else count

    def positions(self, dim: int, device: torch.device | str = "cpu") -> Tensor:
        """The global index of each local one along `dim`."""
        return self.to_global(dim, torch.arange(self.shape[dim], device=device))  # type: ignore[return-value]

    def to_global(self, dim: int, index: Tensor | int) -> Tensor | int:
        for stride, size, own in reversed(self._digits(dim)):
            if stride * size < self.whole[dim]:
                index = index // (stride * own.width) * (stride * size) + _rest(index, stride * own.width)
            index = index + own.start * stride
        return index

    def locate(self, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
        """Global indices as local ones, and which of them this device holds. Those out of range stay so."""
        valid = (index >= 0) & (index < self.whole[dim])
        mine = valid
        for stride, size, own in self._digits(dim):
            digit = _rest(index // stride, size) - own.start
            mine = mine & (digit >= 0) & (digit < own.width)
            index = (index // (stride * size) * own.width + _rest(digit, own.width)) * stride + _rest(index, stride)
        return torch.where(valid, index, self.shape[dim]), mine

    def _digits(self, dim: int) -> list[tuple[int, int, Window]]:
        """The stride, the size and this device's values of each sharded digit, most significant first."""
        own = [Window(index, 1) for index in self.coordinate]
        own[-1] = self.window or own[-1]
        found = digits(self.layout, self.mesh, dim % len(self.whole))
        return [(self.whole[dim] // (outer * size), size, own[axis]) for outer, size, axis in found]


@dataclass(frozen=True)
class Piece:
    """One device's parts of all tensors of a call. A rule's `local` gets it."""

    operands: tuple[Part, ...]
    results: tuple[Part, ...]
    groups: tuple[str, ...] = ()
    """The name of the process group along each axis. With none, the device runs alone."""
    hardware: Hardware | None = None
    """The plan's, if there is one."""

    @property
    def shape(self) -> list[int]:
        """The local shape of the first result."""
        return list(self.results[0].shape)


def _rest(x: Any, divisor: int) -> Any:
    """`x % divisor`. A backend whose kernels are written in Python cannot take a number for that operator."""
    return x - x // divisor * divisor
