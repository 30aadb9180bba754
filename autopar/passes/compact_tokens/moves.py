"""Gathering a tensor's live tokens, and putting them back in their places. Both are `gather`s between views."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autopar import ops
from autopar.ir.graph import TensorType, Use
from autopar.ir.layout import Layout, Shape, Shard
from autopar.ir.sizes import divides, hint, settled
from autopar.passes.dead_tokens.flags import Flags
from autopar.passes.dead_tokens.proof import Dead, Proof, Unproved
from autopar.passes.views import expand, permute, reshape

aten = torch.ops.aten

New = Callable[[Any, list[Any], Shape, torch.dtype], Use]
"""Makes a node of an operator and its arguments, whose result has this shape and dtype."""


@dataclass(frozen=True)
class Compaction:
    """The grid of the compact tokens."""

    groups: int
    width: int
    """A symbol. No group has more live tokens."""


class Moves:
    """Between a proof's grid and the compact one. A layout has an axis for each dim of the first that is not 1."""

    def __init__(self, proof: Proof, compaction: Compaction, flags: Flags) -> None:
        (rows, length), groups = proof.grid, compaction.groups
        if not divides(groups, rows):
            raise Unproved
        self._proof, self._flags, self.grid = proof, flags, (groups, compaction.width)
        self._by_group = groups, settled(rows // groups * length)
        live = reshape(flags.live(proof, Dead.UNSEEN), (groups, settled(rows // groups), length))
        types = [TensorType(shape, torch.int64) for shape in (self.grid, self.grid, self._by_group)]
        self._order, self.rows, self._places = flags.several(ops.live_first, [live, compaction.width], types)

    def shape(self, whole: Shape, layout: Layout) -> Shape:
        """Of a tensor's compact tokens. A layout without tokens leaves it as it is."""
        shape = list(whole)
        for dim, axes in self._axes(layout).items():
            count = math.prod(self._proof.grid[axis] for axis in axes)
            if not divides(count, whole[dim]):
                raise Unproved
            shape[dim] = settled(whole[dim] // count * math.prod(self.grid[axis] for axis in axes))
        return tuple(shape)

    def compacted(self, x: Use, layout: Layout, new: New) -> Use:
        by_token, back = self._tokens_first(x, layout, self._proof.grid)
        rest = by_token.type.shape[2:]
        found = _gathered(reshape(by_token, (*self._by_group, *rest)), self._order, new)
        return reshape(back(found), self.shape(x.type.shape, layout))

    def restored(self, x: Use, whole: Shape, layout: Layout, new: New, with_zeros: bool) -> Use:
        """Dead tokens get zeros, or else another token's values, so that a softmax's sum is still positive."""
        by_token, back = self._tokens_first(x, layout, self.grid)
        found, rest = _gathered(by_token, self._places, new), by_token.type.shape[2:]
        if with_zeros:
            dead = reshape(self._flags.dead(self._proof), (*self._by_group, *[1] * len(rest)))
            found = new(aten.masked_fill.Scalar, [found, dead, 0], found.type.shape, x.type.dtype)
        return reshape(back(reshape(found, (*self._proof.grid, *rest))), whole)

    def _axes(self, layout: Layout) -> dict[int, list[int]]:
        """For each of a tensor's dims that has tokens, the grid's dims in it, from the outermost."""
        axes = [axis for axis, size in enumerate(self._proof.grid) if hint(size) > 1]
        shards = sorted((at.dim, at.outer, axis) for axis, at in zip(axes, layout, strict=True) if type(at) is Shard)
        return {dim: [axis for *_, axis in own] for dim, own in itertools.groupby(shards, lambda shard: shard[0])}

    def _tokens_first(self, x: Use, layout: Layout, grid: Shape) -> tuple[Use, Callable[[Use], Use]]:
        """A view as (*grid, ...), and what takes such a tensor, of any grid, back to the order of `x`'s elements."""
        axes, outers = self._axes(layout), sorted((at.dim, at.outer) for at in layout if isinstance(at, Shard))
        counts = [hint(size) for size in self._proof.grid]
        if outers != [(dim, outer) for dim, own in axes.items() for outer in (1, counts[own[0]])[: len(own)]]:
            raise Unproved  # the tokens are not the leading digits of their dims
        digits: list[tuple[int, int]] = [(0, 1)] * (counts[0] == 1)
        for dim, size in enumerate(x.type.shape):
            digits += [(axis, grid[axis]) for axis in axes.get(dim, ())]
            if hint(rest := settled(size // math.prod(grid[axis] for axis in axes.get(dim, ())))) != 1:
                digits.append((2 + dim, rest))
        order = sorted(range(len(digits)), key=lambda index: digits[index][0])
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return permute(reshape(x, tuple(size for _, size in digits)), order), lambda y: permute(y, inverse)


def _gathered(x: Use, index: Use, new: New) -> Use:
    """`x[group, index[group, i]]`."""
    shape = (*index.type.shape, *x.type.shape[2:])
    spread = expand(reshape(index, (*index.type.shape, *[1] * (len(shape) - 2))), shape)
    return new(aten.gather.default, [x, 1, spread], shape, x.type.dtype)
