"""Between the caller's plain, whole tensors and the layouts in which a program takes and returns them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.codegen.collectives import converted
from autopar.ir.layout import Layout, Shard, replicated
from autopar.runtime.world import World

Conversion = Callable[[Tensor], Tensor]


class Exit(NamedTuple):
    """How an output leaves a program, and how its gradient comes back."""

    output: Conversion
    tangent: Conversion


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
