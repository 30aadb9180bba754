"""What one device holds of an operator's tensors, for the rules that need sizes or global positions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from autopar.ir.layout import Layout, Shape, digits, local_shape
from autopar.ir.mesh import Mesh


@dataclass(frozen=True)
class Part:
    """The part of one tensor that the device at `coordinate` holds."""

    whole: Shape
    layout: Layout
    mesh: Mesh
    coordinate: Mesh

    @property
    def shape(self) -> Shape:
        return local_shape(self.whole, self.layout, self.mesh, self.coordinate)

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
                index = index // stride * (stride * size) + index % stride
            index = index + own * stride
        return index

    def locate(self, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
        """Global indices as local ones, and which of them this device holds. Those out of range stay so."""
        valid = (index >= 0) & (index < self.whole[dim])
        mine = valid
        for stride, size, own in self._digits(dim):
            mine = mine & (index // stride % size == own)
            index = index // (stride * size) * stride + index % stride
        return torch.where(valid, index, self.shape[dim]), mine

    def _digits(self, dim: int) -> list[tuple[int, int, int]]:
        """The stride, the size and this device's value of each sharded digit, most significant first."""
        found = digits(self.layout, self.mesh, dim % len(self.whole))
        return [(self.whole[dim] // (outer * size), size, self.coordinate[axis]) for outer, size, axis in found]


@dataclass(frozen=True)
class Piece:
    operands: tuple[Part, ...]
    results: tuple[Part, ...]

    @property
    def shape(self) -> list[int]:
        """The local shape of the first result."""
        return list(self.results[0].shape)
