"""The hops of a layout conversion, as functional collectives on local tensors."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autopar.analysis.conversions import MAX_BLOCKS, Hop, Move, are_apart, convert
from autopar.codegen.transport import Collective, Place, communicate
from autopar.ir.decisions import Compression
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
from autopar.ir.sizes import divides, is_symbolic, settled
from autopar.ops.packing import FORMATS, pack, unpack

Conversion = Generator[Collective, Tensor, Tensor]
"""Yields each collective that it needs, and is sent the result."""


Wanted = tuple[Tensor, Shape, Layout, Layout, Compression | None]


def converted(
    x: Tensor, shape: Shape, source: Layout, target: Layout, place: Place, compression: Compression | None = None
) -> Tensor:
    """Change a tensor's layout.

    `x` is this device's part of a tensor of `shape`. Unless the layouts are equal, the result is a new tensor.
    """
    if place.window:
        return _converted_chunk(x, shape, source, target, place, place.window)
    return converted_together([(x, shape, source, target, compression)], place)[0]


def converted_together(wanted: Sequence[Wanted], place: Place) -> list[Tensor]:
    """Change several tensors' layouts, in rounds of one collective each, so that small ones can share a bucket."""
    conversions = [_conversion(*item, place) for item in wanted]
    answers: dict[Conversion, Tensor | None] = dict.fromkeys(conversions)
    results = {}
    while answers:
        collectives = {}
        for conversion, answer in answers.items():
            try:
                collectives[conversion] = conversion.send(answer)  # type: ignore[arg-type]
            except StopIteration as end:
                results[conversion] = end.value
        answers = dict(zip(collectives, communicate(list(collectives.values()), place), strict=True))
    return [results[conversion] for conversion in conversions]


def _conversion(
    x: Tensor, shape: Shape, source: Layout, target: Layout, compression: Compression | None, place: Place
) -> Conversion:
    for hop in convert(shape, source, target, place.mesh):
        if compression and compression.narrows(hop.axis, hop.move):
            x = yield from _Axis(hop, shape, place).reduced(x, compression.kind == "fp8")
        elif x.is_complex():
            pairs = yield from _Axis(hop, (*shape, 2), place).move(torch.view_as_real(x.resolve_conj()))
            x = torch.view_as_complex(pairs.contiguous())
        elif x.is_floating_point() and (old := hop.before[hop.axis]) in (Partial("max"), Partial("min")):
            x = yield from _Axis(hop, shape, place).extreme(x, is_max=old == Partial("max"))
        elif x.dtype == torch.int16 and hop.move.is_collective:  # neither gloo nor NCCL has it
            x = (yield from _Axis(hop, shape, place).move(x.int())).short()
        else:
            x = yield from _Axis(hop, shape, place).move(x)
    return x


def _converted_chunk(x: Tensor, shape: Shape, source: Layout, target: Layout, place: Place, window: Window) -> Tensor:
    """A chunk converts as a smaller tensor would. Along the loop, the only change is from whole to cut."""
    size, cut = place.mesh[-1], target[-1]
    devices = replace(place, mesh=place.mesh[:-1], coordinate=place.coordinate[:-1], window=None)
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

    smaller = (*shape[: cut.dim], settled(shape[cut.dim] // size * window.width), *shape[cut.dim + 1 :])
    return converted(x, smaller, shrunk(source), shrunk(target), devices)


class _Axis:
    def __init__(self, hop: Hop, shape: Shape, place: Place) -> None:
        self.hop, self.mesh = hop, place.mesh
        self.size, self.own = place.mesh[hop.axis], place.coordinate[hop.axis]
        self.others = with_placement(hop.before, hop.axis, R)
        self.whole = local_shape(shape, self.others, place.mesh, place.coordinate)
        """What the devices along the axis hold between them."""
        self.result = local_shape(shape, hop.after, place.mesh, place.coordinate)

    def move(self, x: Tensor) -> Conversion:
        old, new = self.hop.before[self.hop.axis], self.hop.after[self.hop.axis]
        op = old.op if isinstance(old, Partial) else ""
        axis = self.hop.axis
        match move := self.hop.move:
            case Move.ZERO:
                return x.clone() if self.own == 0 else torch.zeros_like(x)
            case Move.SLICE:
                return self.trimmed(self.dealt(x, new)[self.own], new).clone(memory_format=torch.contiguous_format)
            case Move.ALL_REDUCE:
                return (yield Collective(move, axis, x, op))
            case Move.REDUCE_SCATTER:
                return self.trimmed((yield Collective(move, axis, self.dealt(x, new), op)), new)
            case Move.ALL_GATHER:
                dim, _ = self.digit(old)
                return self.joined(
                    (yield Collective(move, axis, _padded(x, dim, -(-self.whole[dim] // self.size)))), old
                )
            case Move.ALL_TO_ALL if self.digit(old)[0] == self.digit(new)[0]:
                (dim, here), (_, there) = self.digit(old), self.digit(new)
                are_many = is_symbolic(here * there) or math.lcm(here, there) > MAX_BLOCKS
                exchange = self.swapped if are_many and are_apart(here, there, self.size) else self.exchanged
                return (yield from exchange(x, dim, here, there))
            case Move.ALL_TO_ALL:
                shares = yield Collective(move, axis, self.dealt(x, new))
                dim, _ = self.digit(new)
                return self.joined(shares.flatten(dim + 1, dim + 2), old)

    def extreme(self, x: Tensor, is_max: bool) -> Conversion:
        """A max or min that a NaN wins, as on one device. The numbers travel as integers of the same order."""
        wide, integers = (torch.float64, torch.int64) if x.dtype == torch.float64 else (torch.float32, torch.int32)
        limits = torch.iinfo(integers)

        def flipped(bits: Tensor) -> Tensor:
            return torch.where(bits < 0, bits ^ limits.max, bits)

        keys = flipped(x.to(wide).view(integers)).masked_fill(x.isnan(), limits.max if is_max else limits.min)
        return flipped((yield from self.move(keys))).view(wide).to(x.dtype)

    def reduced(self, x: Tensor, in_float8: bool) -> Conversion:
        """A reduce-scatter or an all-reduce whose shares travel in bf16 or float8, and are added in float32."""
        new, block = self.hop.after[self.hop.axis], FORMATS["mxfp8"].block
        dealt = (
            self.dealt(x, new)
            if isinstance(new, Shard)
            else _padded(x.flatten(), 0, -(-x.numel() // self.size) * self.size).view(self.size, -1)
        )
        count = dealt[0].numel()

        def narrowed(rows: Tensor) -> Tensor:
            return pack(_padded(rows, 1, -(-count // block) * block), "mxfp8", block) if in_float8 else rows.bfloat16()

        def widened(rows: Tensor) -> Tensor:
            return unpack(rows, "mxfp8", x.dtype)[:, :count] if in_float8 else rows.to(x.dtype)

        shares = yield Collective(Move.ALL_TO_ALL, self.hop.axis, narrowed(dealt.reshape(self.size, count)))
        total = widened(shares).sum(0, keepdim=True)
        if isinstance(new, Shard):
            return self.trimmed(total.view(dealt.shape[1:]), new)
        totals = yield Collective(Move.ALL_GATHER, self.hop.axis, narrowed(total)[0])
        return _cut(widened(totals).flatten(), 0, x.numel()).view(x.shape)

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

    def swapped(self, x: Tensor, dim: int, old: int, new: int) -> Conversion:
        """From one digit of a dim to another that is apart from it, as between two dims."""
        cut, joint = (new // self.size, old) if divides(old * self.size, new) else (new, old // self.size)
        dealt = torch.unflatten(x, dim, (cut, self.size, x.size(dim) // (cut * self.size))).movedim(dim + 1, 0)
        shares = (yield Collective(Move.ALL_TO_ALL, self.hop.axis, dealt)).flatten(dim + 1, dim + 2)
        shares = torch.unflatten(shares, dim + 1, (joint, shares.size(dim + 1) // joint))
        return shares.movedim(0, dim + 1).flatten(dim, dim + 2)

    def exchanged(self, x: Tensor, dim: int, old: int, new: int) -> Conversion:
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
        blocks = yield Collective(Move.ALL_TO_ALL, self.hop.axis, _reordered(blocks, outgoing), counts=(received, sent))
        return (
            _reordered(blocks, sorted(range(len(incoming)), key=incoming.__getitem__))
            .movedim(0, dim)
            .flatten(dim, dim + 1)
        )


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    widths = [0, 0] * (x.ndim - dim - 1) + [0, length - x.size(dim)]
    return torch.constant_pad_nd(x, widths) if any(widths) else x


def _cut(x: Tensor, dim: int, length: int) -> Tensor:
    return x if x.size(dim) == length else x.narrow(dim, 0, length).contiguous()


def _reordered(blocks: Tensor, order: list[int]) -> Tensor:
    return blocks if order == sorted(order) else torch.stack([blocks[index] for index in order])
