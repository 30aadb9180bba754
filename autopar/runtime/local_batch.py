"""`batch="local"`: each rank's script passes, and gets back, only its own rows of the batch."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autopar.codegen.collectives import converted
from autopar.distributed.world import World
from autopar.errors import UnequalLengths, UsageError
from autopar.frontend.structure import Arguments
from autopar.ir.graph import TensorType
from autopar.ir.layout import Layout, P, Shape, by_rows, replicated
from autopar.ir.options import Options
from autopar.runtime.agreement import Agreement
from autopar.runtime.boundary import Exit, Rows, from_layout, mapped, to_layout

Shapes = tuple[Shape, ...]
"""Of a call's tensors."""
MAX_ROW = 2**16

OR_DDP = "For a call that is each rank's own, whatever its inputs and outputs, use `autopar.DistributedDataParallel`."


@dataclass(frozen=True)
class LocalBatch:
    """The ranks' rows of one call. As under DDP, the loss that is differentiated is the mean of the ranks' losses."""

    counts: tuple[int, ...]
    """How many rows each rank has."""
    has_rows: tuple[bool, ...]
    """For each of the call's tensors."""
    shapes: tuple[Shapes, ...]
    """Those of the whole batch. If the ranks' lengths differ, those that it would have at each rank's."""
    ranks: int
    """How many losses the mean is of: the ranks, less those that have no batches left under `Join`."""
    stays: bool = False
    """Whether the program takes each rank's rows as they are, however many."""

    @property
    def is_ragged(self) -> bool:
        return len(self.shapes) > 1

    def example(self, arguments: Arguments) -> Arguments:
        """Stand-ins for the whole batch, at the longest lengths. They are the same on all ranks."""
        return _with_shapes(arguments, max(self.shapes, key=lambda shapes: sum(map(math.prod, shapes))))

    def integers(self, arguments: Arguments, example: Arguments, world: World) -> list[Tensor]:
        """The `example`, with the whole batch's values where they are small integers, which may decide a trace."""
        pairs = list(zip(arguments.tensors, self.has_rows, strict=True))
        own = [
            x.cpu() if has and not x.is_floating_point() and math.prod(x.shape[1:]) <= MAX_ROW else None
            for x, has in pairs
        ]
        columns = zip(*world.gather([None] * len(own) if self.is_ragged else own), strict=True)
        return [x if parts[0] is None else torch.cat(parts) for x, parts in zip(example.tensors, columns, strict=True)]

    def give(self, rows: Tensor, layout: Layout, world: World) -> Tensor:
        """An input in the layout that the program takes. Its gradient is not averaged over the ranks."""
        return mapped(
            rows, lambda x: self._laid_out(x, layout, world), lambda g: self.own(g, layout, world) * self.ranks
        )

    def exit_for(self, layout: Layout, world: World) -> Exit:
        """The caller gets this rank's rows of an output. A scalar is the whole batch's."""
        sums, whole = (P,) * len(world.mesh), replicated(world.mesh)

        def tangent(grad: Tensor) -> Tensor:
            share = grad / self.ranks
            return self._laid_out(share, layout, world) if grad.ndim else converted(share, (), sums, whole, world.place)

        return Exit(lambda x: self.own(x, layout, world) if x.ndim else x.clone(), tangent)

    def exit_for_stored(self, layout: Layout, world: World) -> Exit:
        """The model stores the whole batch's tensor. Each rank's loss may still use it in its own way."""
        sums = (P,) * len(world.mesh)
        return Exit(
            lambda x: from_layout(x, layout, world),
            lambda grad: converted(grad / self.ranks, tuple(grad.shape), sums, layout, world.place),
        )

    def own(self, x: Tensor, layout: Layout, world: World) -> Tensor:
        if self._is_own(layout, world):
            return x
        whole = from_layout(x, layout, world)
        self.check([TensorType.of(whole)])
        return Rows(self.counts).part(whole, world)

    def check(self, outputs: Sequence[TensorType], times: int = 1) -> None:
        """Of a call with so many `times` the batch's rows."""
        for type in outputs:
            if type.ndim and type.shape[0] != times * sum(self.counts):
                raise UsageError(
                    "with batch='local', each output must be a scalar or have one row for each of the whole batch's,"
                    f" but for {times * sum(self.counts)} rows one is {type}. Put the batch first. {OR_DDP}"
                )

    def refusal(self, reason: object) -> UnequalLengths:
        """For a ragged call that cannot be compiled."""
        other = next(rank for rank, shapes in enumerate(self.shapes) if shapes != self.shapes[0])
        first, second = (
            ", ".join(
                str([self.counts[r], *s[1:]]) for s, has in zip(self.shapes[r], self.has_rows, strict=True) if has
            )
            for r in (0, other)
        )
        error = UnequalLengths(
            f"rank 0 has inputs of shape {first} and rank {other} of {second}. Lengths may differ only where"
            f" activations can be split by batch alone, but {reason}. Pad all ranks to one length."
        )
        error.reason, error.shapes = str(reason), self.shapes
        return error

    def _is_own(self, layout: Layout, world: World) -> bool:
        return layout == by_rows(world.mesh) and (self.stays or min(self.counts) == max(self.counts))

    def _laid_out(self, rows: Tensor, layout: Layout, world: World) -> Tensor:
        if self._is_own(layout, world):
            return rows
        return to_layout(Rows(self.counts).joined(rows, world), layout, world)


def local_batch(arguments: Arguments, options: Options, world: World, agreement: Agreement) -> LocalBatch:
    """Compare the ranks' arguments, which may differ in their number of rows and in their lengths."""
    named = dict(zip(arguments.names, arguments.tensors, strict=True))
    batched = {name: x for name, x in named.items() if options.has_own_rows(name, x.ndim)}
    counts = set(map(len, batched.values()))
    kinds = [(name, x.ndim, x.dtype, None if name in batched else x.shape) for name, x in named.items()]
    kinds_sum, sizes_sum = (zlib.crc32(repr(x).encode()) for x in (kinds, [x.shape[1:] for x in batched.values()]))
    kinds_sums, counts_by_rank, sizes_sums = agreement.exchange(
        kinds_sum, counts.pop() if len(counts) == 1 else -1, sizes_sum
    )
    is_ragged, fewest, rank_counts = sizes_sums.differs, min(counts_by_rank.distinct), tuple(counts_by_rank)
    if kinds_sums.differs or fewest < 0 or (is_ragged and fewest == 0):
        calls = world.gather(", ".join(f"{name} {TensorType.of(x)}" for name, x in named.items()) or "no tensor")
        raise _mismatch(calls, rank_counts, kinds_sums.differs, any(world.gather(bool(batched))))
    rows = sum(ranks * count for ranks, count in counts_by_rank.runs)
    shapes = tuple((rows, *x.shape[1:]) if name in batched else tuple(x.shape) for name, x in named.items())
    has_rows = tuple(name in batched for name in named)
    ranks = world.control_group.mirror.divisor if world.control_group and world.control_group.mirror else world.size
    return LocalBatch(rank_counts, has_rows, tuple(world.gather(shapes)) if is_ragged else (shapes,), ranks)


def as_if_joined(arguments: Arguments, options: Options, ranks: int) -> Arguments:
    """For planning: stand-ins for the whole batch, if every rank passed as many rows as these."""
    pairs = zip(arguments.names, arguments.tensors, strict=True)
    shapes = ((ranks * len(x), *x.shape[1:]) if options.has_own_rows(name, x.ndim) else x.shape for name, x in pairs)
    return _with_shapes(arguments, tuple(map(tuple, shapes)))


def _with_shapes(arguments: Arguments, shapes: Shapes) -> Arguments:
    pairs = zip(arguments.tensors, shapes, strict=True)
    tensors = [
        x if x.shape == shape else torch.empty(shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
        for x, shape in pairs
    ]
    return replace(arguments, tensors=tensors)


def _mismatch(calls: Sequence[str], counts: Sequence[int], kinds_differ: bool, has_rows: bool) -> UsageError:
    if not has_rows:
        return UsageError(
            f"with batch='local', each rank passes its own rows, but no input has any: rank 0 passed {calls[0]}."
            f" If all ranks make the same call, compile with batch='global'. {OR_DDP}"
        )
    if min(counts) < 0 and not kinds_differ:
        return UsageError(
            "with batch='local', dim 0 of every input is the batch, but a rank passed"
            f" {calls[counts.index(-1)]}. Name the inputs that have no rows in `unbatched=`. {OR_DDP}"
        )
    other = next((rank for rank, call in enumerate(calls) if call != calls[0]), 0)
    advice = OR_DDP if kinds_differ else "Pad all ranks to one length."
    return UsageError(
        f"with batch='local', the ranks' inputs may differ in their rows, and if each has some, in length, but"
        f" rank 0 has {calls[0]} and rank {other} has {calls[other]}. {advice}"
    )
