"""Between the caller's plain, whole tensors and the layouts in which a program takes and returns them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.codegen.collectives import converted
from autopar.distributed.world import World
from autopar.ir.layout import Layout, Shard, by_rows, replicated

Conversion = Callable[[Tensor], Tensor]


class Exit(NamedTuple):
    """How an output leaves a program, and how its gradient comes back."""

    output: Conversion
    tangent: Conversion

    def in_order(self, order: Sequence[int]) -> "Exit":
        """The same, for an output whose dims lie in memory in this order."""
        return Exit(lambda x: in_order(self.output(x), order), self.tangent)

    def expanded(self, dims: Sequence[int]) -> "Exit":
        """The same, for an output that repeats its memory along these dims."""

        def output(part: Tensor) -> Tensor:
            x = self.output(part)
            return x.as_strided(x.shape, [0 if dim in dims else stride for dim, stride in enumerate(x.stride())])

        return Exit(output, self.tangent)


AS_IT_IS = Exit(lambda x: x, lambda grad: grad)


def give(whole: Tensor, layout: Layout, world: World) -> Tensor:
    """This rank's part of an input. Its gradient comes back in the same layout, and is made whole."""
    if layout == replicated(world.mesh):
        return whole
    return mapped(whole, lambda x: to_layout(x, layout, world), lambda grad: from_layout(grad, layout, world))


def exit_for(layout: Layout, world: World) -> Exit:
    """For an output that the caller gets whole."""
    if layout == replicated(world.mesh):
        return AS_IT_IS
    return Exit(lambda x: from_layout(x, layout, world), lambda grad: to_layout(grad, layout, world))


@dataclass(frozen=True)
class Rows:
    """For a program that each rank runs on a number of rows of its own, while the caller has them all."""

    counts: tuple[int, ...]

    def give(self, whole: Tensor, layout: Layout, world: World) -> Tensor:
        if layout == replicated(world.mesh):
            return whole
        return mapped(whole, lambda x: self.part(x, world), lambda grad: self.joined(grad, world))

    def exit_for(self, layout: Layout, world: World) -> Exit:
        if layout == replicated(world.mesh):
            return AS_IT_IS
        return Exit(lambda x: self.joined(x, world), lambda grad: self.part(grad, world))

    def own(self, x: Tensor, layout: Layout, world: World) -> Tensor:
        """As the caller has it."""
        return self.exit_for(layout, world).output(x)

    def part(self, whole: Tensor, world: World) -> Tensor:
        return whole.narrow(0, sum(self.counts[: world.rank]), self.counts[world.rank]).clone()

    def joined(self, rows: Tensor, world: World) -> Tensor:
        most = max(self.counts)
        padded = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])]) if len(rows) < most else rows
        whole = from_layout(padded, by_rows(world.mesh), world)
        if min(self.counts) == most:
            return whole
        return torch.cat([part[:count] for part, count in zip(whole.split(most), self.counts, strict=True)])


def in_order(x: Tensor, order: Sequence[int] | None) -> Tensor:
    """A copy whose dims lie in memory in this order, from the outermost. With None, the tensor itself."""
    if order is None:
        return x
    return torch.empty_permuted(x.shape, list(order), dtype=x.dtype, device=x.device).copy_(x)


def to_layout(whole: Tensor, layout: Layout, world: World) -> Tensor:
    return converted(whole, tuple(whole.shape), replicated(world.mesh), layout, world.place)


def from_layout(part: Tensor, layout: Layout, world: World) -> Tensor:
    """The whole tensor, if all ranks' parts have one shape."""
    shape = list(part.shape)
    for placement, size in zip(layout, world.mesh, strict=True):
        if isinstance(placement, Shard):
            shape[placement.dim] *= size
    return converted(part, tuple(shape), layout, replicated(world.mesh), world.place)


def mapped(x: Tensor, forward: Conversion, backward: Conversion) -> Tensor:
    """`forward(x)`, whose gradient goes through `backward`."""
    return _Mapped.apply(x, forward, backward)  # type: ignore[no-any-return]


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Conversion, backward: Conversion) -> Tensor:
        ctx.convert = backward
        ctx.set_materialize_grads(False)
        return forward(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else ctx.convert(grad), None, None
