"""The steps of a layout conversion, as functional collectives on local tensors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar import _torch
from autopar.analysis.conversions import Move, Step, convert
from autopar.ir.layout import (
    Layout,
    Partial,
    Placement,
    R,
    Shape,
    Shard,
    Window,
    local_outer,
    local_shape,
    with_placement,
)
from autopar.ir.mesh import Mesh

c10d = _torch.collectives


@dataclass(frozen=True)
class Place:
    """Where a device is on the mesh."""

    mesh: Mesh
    coordinate: Mesh
    groups: tuple[str, ...]
    """The name of its process group along each axis."""
    window: Window | None = None

    @staticmethod
    def first(mesh: Mesh) -> "Place":
        return Place(mesh, (0,) * len(mesh), tuple(f"axis{axis}" for axis in range(len(mesh))))


def converted(x: Tensor, shape: Shape, source: Layout, target: Layout, place: Place) -> Tensor:
    """`x` is this device's part of a tensor of `shape`. Unless the layouts are equal, the result is a new tensor."""
    if place.window:
        return _converted_chunk(x, shape, source, target, place, place.window)
    for step in convert(shape, source, target, place.mesh):
        if x.is_complex():
            pairs = _Axis(step, (*shape, 2), place).move(torch.view_as_real(x))
            x = torch.view_as_complex(pairs.contiguous())
        elif x.dtype == torch.bool and step.move.is_collective:  # Inductor would promote it to int64
            x = _Axis(step, shape, place).move(x.to(torch.uint8)).to(torch.bool)
        else:
            x = _Axis(step, shape, place).move(x)
    return x


def _converted_chunk(x: Tensor, shape: Shape, source: Layout, target: Layout, place: Place, window: Window) -> Tensor:
    """A chunk converts as a smaller tensor would. Along the loop, the only change is from whole to cut."""
    size, cut = place.mesh[-1], target[-1]
    devices = Place(place.mesh[:-1], place.coordinate[:-1], place.groups)
    if not isinstance(cut, Shard):
        return converted(x, shape, source[:-1], target[:-1], devices)
    if source[-1] != cut:
        x = converted(x, shape, source[:-1], target[:-1], devices)
        outer = local_outer(cut, target[:-1], devices.mesh)
        x = torch.unflatten(x, cut.dim, (outer, size, x.size(cut.dim) // (outer * size)))
        rows = torch.arange(window.width, device=x.device) + window.start
        return x.index_select(cut.dim + 1, rows).flatten(cut.dim, cut.dim + 2)

    def shrunk(layout: Layout) -> Layout:
        is_below = [isinstance(p, Shard) and p.dim == cut.dim and p.outer > cut.outer for p in layout[:-1]]
        return tuple(
            Shard(p.dim, p.outer // size * window.width) if below and isinstance(p, Shard) else p
            for p, below in zip(layout, is_below, strict=False)
        )

    smaller = (*shape[: cut.dim], shape[cut.dim] // size * window.width, *shape[cut.dim + 1 :])
    return converted(x, smaller, shrunk(source), shrunk(target), devices)


class _Axis:
    def __init__(self, step: Step, shape: Shape, place: Place) -> None:
        self.step, self.mesh = step, place.mesh
        self.size, self.own, self.group = place.mesh[step.axis], place.coordinate[step.axis], place.groups[step.axis]
        self.others = with_placement(step.before, step.axis, R)
        self.whole = local_shape(shape, self.others, place.mesh, place.coordinate)
        """What the devices along the axis hold between them."""
        self.result = local_shape(shape, step.after, place.mesh, place.coordinate)

    def move(self, x: Tensor) -> Tensor:
        old, new = self.step.before[self.step.axis], self.step.after[self.step.axis]
        op = old.op if isinstance(old, Partial) else ""
        match self.step.move:
            case Move.ZERO:
                return x.clone() if self.own == 0 else torch.zeros_like(x)
            case Move.SLICE:
                return self.trimmed(self.dealt(x, new)[self.own], new).clone(memory_format=torch.contiguous_format)
            case Move.ALL_REDUCE:
                return _wait(c10d.all_reduce(x.contiguous(), op, self.group))
            case Move.REDUCE_SCATTER:
                shares = self.dealt(x, new).contiguous()
                return self.trimmed(_wait(c10d.reduce_scatter_tensor(shares, op, self.size, self.group)), new)
            case Move.ALL_GATHER:
                dim, _ = self.digit(old)
                x = _padded(x, dim, -(-self.whole[dim] // self.size)).contiguous()
                return self.joined(_wait(c10d.all_gather_into_tensor(x[None], self.size, self.group)), old)
            case Move.ALL_TO_ALL if self.digit(old)[0] == self.digit(new)[0]:
                return self.exchanged(x, *self.digit(old), self.digit(new)[1])
            case Move.ALL_TO_ALL:
                ones = [1] * self.size
                shares = _wait(c10d.all_to_all_single(self.dealt(x, new).contiguous(), ones, ones, self.group))
                dim, _ = self.digit(new)
                return self.joined(shares.flatten(dim + 1, dim + 2), old)

    def digit(self, shard: Placement) -> tuple[int, int]:
        assert isinstance(shard, Shard)
        return shard.dim, local_outer(shard, self.others, self.mesh)

    def dealt(self, x: Tensor, shard: Placement) -> Tensor:
        """Each device's share along a new first dim. The sharded dim becomes two: before and after the digit."""
        dim, outer = self.digit(shard)
        x = _padded(x, dim, -(-x.size(dim) // self.size) * self.size)
        return torch.unflatten(x, dim, (outer, self.size, x.size(dim) // (outer * self.size))).movedim(dim + 1, 0)

    def trimmed(self, share: Tensor, shard: Placement) -> Tensor:
        dim, _ = self.digit(shard)
        share = share.reshape(*self.result[:dim], -(-self.whole[dim] // self.size), *self.result[dim + 1 :])
        return _cut(share, dim, self.result[dim])

    def joined(self, shares: Tensor, shard: Placement) -> Tensor:
        dim, outer = self.digit(shard)
        x = shares.unflatten(dim + 1, (outer, shares.size(dim + 1) // outer)).movedim(0, dim + 1).flatten(dim, dim + 2)
        return _cut(x, dim, self.result[dim])

    def exchanged(self, x: Tensor, dim: int, old: int, new: int) -> Tensor:
        """From one digit of a dim to another, by sending each block of the dim to its next owner."""
        count = math.lcm(old, new) * self.size

        def owner(block: int, outer: int) -> int:
            return block // (count // (outer * self.size)) % self.size

        def ordered(here: int, there: int) -> tuple[list[int], list[int]]:
            """This device's blocks under one digit, sorted by their owners under the other, and each owner's count."""
            peers = [owner(block, there) for block in range(count) if owner(block, here) == self.own]
            return sorted(range(len(peers)), key=peers.__getitem__), [peers.count(peer) for peer in range(self.size)]

        (outgoing, sent), (incoming, received) = ordered(old, new), ordered(new, old)
        blocks = x.unflatten(dim, (count // self.size, self.whole[dim] // count)).movedim(dim, 0)
        blocks = _wait(c10d.all_to_all_single(_reordered(blocks, outgoing).contiguous(), received, sent, self.group))
        return (
            _reordered(blocks, sorted(range(len(incoming)), key=incoming.__getitem__))
            .movedim(0, dim)
            .flatten(dim, dim + 1)
        )


def _wait(x: Tensor) -> Tensor:
    return c10d.wait_tensor(x)  # type: ignore[no-any-return]


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    widths = [0, 0] * (x.ndim - dim - 1) + [0, length - x.size(dim)]
    return torch.constant_pad_nd(x, widths) if any(widths) else x


def _cut(x: Tensor, dim: int, length: int) -> Tensor:
    return x if x.size(dim) == length else x.narrow(dim, 0, length).contiguous()


def _reordered(blocks: Tensor, order: list[int]) -> Tensor:
    return blocks if order == sorted(order) else torch.stack([blocks[index] for index in order])
