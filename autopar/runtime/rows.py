"""`batch="local"`: the ranks' rows are joined into the whole batch, and each rank gets its own rows of the outputs."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar.analysis.rows import by_rows
from autopar.codegen.collectives import converted
from autopar.errors import UsageError
from autopar.frontend.structure import Arguments
from autopar.ir.graph import Role, TensorType
from autopar.ir.layout import P, replicated
from autopar.ir.options import Options
from autopar.ir.pins import matches
from autopar.planning import Traced
from autopar.runtime.agreement import Agreement
from autopar.runtime.lengths import Shapes, shapes_of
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
        shape = (most * len(self.counts), *rows.shape[1:])
        whole = converted(padded.to(self.world.device), shape, by_rows(mesh), replicated(mesh), self.world.place)
        if min(self.counts) == most:
            return whole
        return torch.cat([part[:count] for part, count in zip(whole.split(most), self.counts, strict=True)])

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.check(list(map(TensorType.of, tensors)))
        return [_Own.apply(tensor, self) for tensor in tensors]

    def check(self, outputs: Sequence[TensorType]) -> None:
        for type in outputs:
            if type.ndim and type.shape[0] != sum(self.counts):
                raise UsageError(
                    f"with batch='local', each output must be a scalar or have one row for each of the whole batch's"
                    f" {sum(self.counts)}, but one is {type}"
                )


@dataclass(frozen=True)
class Ragged(Rows):
    """The ranks' lengths differ, so their rows are never joined."""

    calls: tuple[Shapes, ...]
    """For each rank, the shapes that the whole batch would have at its lengths."""
    batched: tuple[bool, ...]

    def own(self, whole: Tensor) -> Tensor:
        return whole

    def joined(self, rows: Tensor) -> Tensor:
        return rows

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_Own.apply(tensor, self) for tensor in tensors]

    def ports(self, traced: Traced, first: int, options: Options) -> set[int]:
        """Those of the inputs with rows. The arguments are the capture's inputs from the `first` on."""
        self.check([node.uses[0].type for node in traced.graph.nodes if node.role is Role.OUTPUT])
        if options.strategy == "tp":
            raise self.refusal("strategy='tp' splits them by feature too")
        if traced.capture.stores:
            raise self.refusal("the model stores a tensor, which all ranks would have to share")
        batched = {first + index for index, has_rows in enumerate(self.batched) if has_rows}
        return {port for port, index in enumerate(traced.used) if index in batched}

    def largest(self, arguments: Arguments) -> Arguments:
        """Stand-ins that are the same on all ranks."""
        shapes = max(self.calls, key=lambda shapes: sum(map(math.prod, shapes)))
        pairs = zip(arguments.tensors, shapes, strict=True)
        return replace(
            arguments, tensors=[x.new_empty(shape, device="meta", requires_grad=x.requires_grad) for x, shape in pairs]
        )

    def refusal(self, reason: object) -> UsageError:
        other = next(rank for rank, shapes in enumerate(self.calls) if shapes != self.calls[0])
        first, second = (
            ", ".join(str([self.counts[0], *s[1:]]) for s, has in zip(self.calls[r], self.batched, strict=True) if has)
            for r in (0, other)
        )
        return UsageError(
            f"rank 0 has inputs of shape {first} and rank {other} of {second}. Lengths may differ only where"
            f" activations can be split by batch alone, but {reason}. Pad all ranks to one length."
        )


def join_rows(
    arguments: Arguments, unbatched: Sequence[str], world: World, agreement: Agreement
) -> tuple[Arguments, Rows]:
    named, batched = _sorted(arguments, unbatched)
    counts = set(map(len, batched.values()))
    kinds = [(name, x.ndim, x.dtype, None if name in batched else x.shape) for name, x in named.items()]
    kinds_sum, sizes_sum = (zlib.crc32(repr(x).encode()) for x in (kinds, [x.shape[1:] for x in batched.values()]))
    kinds_sums, rank_counts, sizes_sums = agreement.exchange(
        kinds_sum, counts.pop() if len(counts) == 1 else -1, sizes_sum
    )
    is_ragged = len(set(sizes_sums)) > 1
    if len(set(kinds_sums)) > 1 or min(rank_counts) < 0 or (is_ragged and len(set(rank_counts)) > 1):
        calls = world.gather(", ".join(f"{name} {TensorType.of(x)}" for name, x in named.items()) or "no tensor")
        if min(rank_counts) < 0:
            raise UsageError(
                "with batch='local', dim 0 of every input is the batch, but a rank passed"
                f" {calls[rank_counts.index(-1)]}. Name the inputs that have no rows in `unbatched=`."
            )
        other = next(rank for rank, call in enumerate(calls) if call != calls[0])
        raise UsageError(
            f"with batch='local', the ranks' inputs may differ in their number of rows or else in their lengths, but"
            f" rank 0 has {calls[0]} and rank {other} has {calls[other]}." + " Pad all ranks to one length." * is_ragged
        )
    rows = Rows(world, rank_counts)
    if is_ragged:
        shapes = world.gather(shapes_of(as_if_joined(arguments, unbatched, world.size)))
        rows = Ragged(world, rank_counts, tuple(shapes), tuple(name in batched for name in named))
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
