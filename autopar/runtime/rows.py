"""`batch="local"`: the ranks' rows are joined into the whole batch, and each rank gets its own rows of the outputs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar.codegen.collectives import converted
from autopar.errors import UsageError
from autopar.frontend.structure import Arguments
from autopar.ir.graph import TensorType
from autopar.ir.layout import P, replicated, stored
from autopar.ir.pins import matches
from autopar.runtime.agreement import Agreement
from autopar.runtime.world import World


@dataclass(frozen=True)
class Rows:
    world: World
    counts: tuple[int, ...]
    """Of each rank."""

    def own(self, whole: Tensor) -> Tensor:
        rank = self.world.rank
        return whole.narrow(0, sum(self.counts[:rank]), self.counts[rank])

    def joined(self, rows: Tensor) -> Tensor:
        mesh, most = self.world.mesh, max(self.counts)
        padded = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])]) if len(rows) < most else rows
        shape, layout = (
            (most * len(self.counts), *rows.shape[1:]),
            stored(tuple(0 if n > 1 else None for n in mesh), mesh),
        )
        whole = converted(padded.to(self.world.device), shape, layout, replicated(mesh), self.world.place)
        if min(self.counts) == most:
            return whole
        return torch.cat([part[:count] for part, count in zip(whole.split(most), self.counts, strict=True)])

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for tensor in tensors:
            if tensor.ndim and len(tensor) != sum(self.counts):
                raise UsageError(
                    f"with batch='local', each output must be a scalar or have one row for each of the whole batch's"
                    f" {sum(self.counts)}, but one is {TensorType.of(tensor)}"
                )
        return [_Own.apply(tensor, self) for tensor in tensors]


def join_rows(
    arguments: Arguments, unbatched: Sequence[str], world: World, agreement: Agreement
) -> tuple[Arguments, Rows]:
    named, batched = _sorted(arguments, unbatched)
    counts, rest = set(map(len, batched.values())), repr([(name, x.shape[1:], x.dtype) for name, x in batched.items()])
    facts = agreement.exchange(zlib.crc32(rest.encode()), counts.pop() if len(counts) == 1 else -1, 0)
    if len(set(facts[0])) > 1 or min(facts[1]) < 0:
        calls = world.gather(", ".join(f"{name} {TensorType.of(x)}" for name, x in batched.items()) or "no tensor")
        if min(facts[1]) < 0:
            raise UsageError(
                f"with batch='local', dim 0 of every input is the batch, but a rank passed {calls[facts[1].index(-1)]}."
                " Name the inputs that have no rows in `unbatched=`."
            )
        other = next(rank for rank, fact in enumerate(facts[0]) if fact != facts[0][0])
        raise UsageError(
            f"with batch='local', the ranks' inputs may differ only in their number of rows, but rank 0 has {calls[0]}"
            f" and rank {other} has {calls[other]}. Pad all ranks to one length."
        )
    rows = Rows(world, facts[1])
    return replace(arguments, tensors=[_Joined.apply(x, rows) if n in batched else x for n, x in named.items()]), rows


def as_if_joined(arguments: Arguments, unbatched: Sequence[str], ranks: int) -> Arguments:
    """For planning: with the shapes that the whole batch would have."""
    named, batched = _sorted(arguments, unbatched)
    wider = {
        name: x.new_empty((ranks * len(x), *x.shape[1:]), device="meta", requires_grad=x.requires_grad)
        for name, x in batched.items()
    }
    return replace(arguments, tensors=list((named | wider).values()))


def _sorted(arguments: Arguments, unbatched: Sequence[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """All the tensors, and those with rows. Scalars, and the inputs that `unbatched` names, have none."""
    named = dict(zip(arguments.names, arguments.tensors, strict=True))
    return named, {name: x for name, x in named.items() if x.ndim and not any(matches(name, p) for p in unbatched)}


class _Joined(torch.autograd.Function):
    """As under DDP, an input's gradient is not averaged over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows, ctx.device = rows, x.device
        return rows.joined(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (ctx.rows.own(grad) * len(ctx.rows.counts)).to(ctx.device), None


class _Own(torch.autograd.Function):
    """The gradient that goes back is that of the mean of the ranks' losses."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows) -> Tensor:
        ctx.rows = rows
        return (rows.own(x) if x.ndim else x).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, world = ctx.rows, ctx.rows.world
        if grad.ndim:
            return rows.joined(grad / len(rows.counts)), None
        return converted(grad, (), (P,) * len(world.mesh), replicated(world.mesh), world.place) / len(rows.counts), None
