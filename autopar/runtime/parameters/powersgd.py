"""PowerSGD (Vogels et al., 2019): a gradient travels as two thin factors, and what they miss is added to the next.

    m = gradient + error;  p = orthonormal(sum(m @ q));  q = sum(m.T @ p);  gradient = p @ q.T

torch's own implementation is a hook of DDP's buckets, and cannot take a shard of a gradient.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from autopar.analysis.compression import RANK, is_low_rank
from autopar.codegen.collectives import converted_together
from autopar.distributed.world import World
from autopar.ir.decisions import Compression
from autopar.ir.layout import P, R, by_rows, local_shape, replicated
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.tensors import Sharded


class Feedback:
    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}
        """By parameter: this rank's error, and then `q`, in one flat tensor as long as the first rank's."""

    def reduce(self, gradients: Mapping[int, Share], compression: Compression, world: World) -> None:
        """Finish the sums of the large matrices along the compressed axes, in place."""
        taken = {str(number): x for number, x in gradients.items() if _suits(x, compression)}
        layouts = [
            tuple(P if p == P and axis in compression.axes else R for axis, p in enumerate(x.form.layout))
            for x in taken.values()
        ]

        def summed(factors: list[Tensor]) -> list[Tensor]:
            wanted = [
                (x, tuple(x.shape), at, replicated(world.mesh), None) for x, at in zip(factors, layouts, strict=True)
            ]
            return converted_together(wanted, world.place)

        matrices = [x.local.flatten(1) for x in taken.values()]
        states = [self._state(name, share) for name, share in taken.items()]
        lefts = summed([m.add_(error) @ q for m, (error, q) in zip(matrices, states, strict=True)])
        lefts = [torch.linalg.qr(p.nan_to_num(0, 0, 0)).Q for p in lefts]
        rights = summed([m.T @ p for m, p in zip(matrices, lefts, strict=True)])
        for share, layout, m, (error, q), p, right in zip(
            taken.values(), layouts, matrices, states, lefts, rights, strict=True
        ):
            ranks = math.prod(size for size, placement in zip(world.mesh, layout, strict=True) if placement == P)
            torch.addmm(m, p, right.T, alpha=-1 / ranks, out=error)
            error.copy_(torch.where(right.isfinite().all(), error, 0))  # a step that `GradScaler` skips leaves no trace
            q.copy_(torch.where(right.isfinite().all() & right.any(0), right, q))
            torch.mm(p, right.T, out=m)
            rest = tuple(R if done == P else own for done, own in zip(layout, share.form.layout, strict=True))
            share.form = Form(share.form.shape, rest, world)

    def stored(self, world: World) -> dict[str, Tensor]:
        """For a checkpoint: a row for each rank."""
        return {
            name: Sharded(Share(x[None], Form((world.size, len(x)), by_rows(world.mesh), world)))
            for name, x in self.state.items()
        }

    def blank(self, sizes: Mapping[str, torch.Size], world: World) -> dict[str, Tensor]:
        """What to load a checkpoint's into. On another number of ranks, the errors start from zero."""
        other = Feedback()
        other.state = {
            name: torch.empty(n, device=world.device) for name, (ranks, n) in sizes.items() if ranks == world.size
        }
        return other.stored(world)

    def restore(self, loaded: Mapping[str, Tensor]) -> None:
        self.state = {name: x.share.local[0] for name, x in loaded.items() if isinstance(x, Sharded)}

    def _state(self, name: str, share: Share) -> tuple[Tensor, Tensor]:
        form, (rows, columns) = share.form, share.local.flatten(1).shape
        largest = local_shape(form.shape, form.layout, form.world.mesh)
        size = math.prod(largest) + RANK * math.prod(largest[1:])
        if len(self.state.get(name, ())) != size:
            self.state[name] = flat = torch.zeros(size, dtype=torch.float32, device=share.device)
            flat[-columns * RANK :].normal_(generator=torch.Generator(share.device).manual_seed(int(name)))
        flat = self.state[name]
        return flat[: rows * columns].view(rows, columns), flat[-columns * RANK :].view(columns, RANK)


def _suits(share: Share, compression: Compression) -> bool:
    """Alike on all ranks."""
    form = share.form
    smallest = local_shape(form.shape, form.layout, form.world.mesh, tuple(size - 1 for size in form.world.mesh))
    is_partial = any(form.layout[axis] == P for axis in compression.axes)
    return is_partial and share.held.dtype == torch.float32 and is_low_rank(smallest)
