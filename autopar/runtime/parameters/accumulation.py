"""`accumulate=n`: gradients that only need an all-reduce stay partial sums until the n-th backward pass.

In between they are DTensors with `Partial` placements, so whatever reads them early still sees the right values.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.collectives import converted_together
from autopar.ir.layout import Layout
from autopar.runtime.parameters import shards
from autopar.runtime.world import World


class Accumulation:
    def __init__(self, passes: int) -> None:
        self._passes, self._done = passes, 0

    def begin(self, deferred: Mapping[Tensor, Layout], world: World) -> None:
        """At the start of a backward pass that gives these parameters gradients in these layouts."""
        held = {p: (p.grad, layout) for p, layout in deferred.items() if isinstance(p.grad, DTensor)}
        if not any(shards.is_partial(grad) for grad, _ in held.values()):
            self._done = 0
        for grad, layout in held.values():
            if not shards.is_partial(grad):  # as after zero_grad(set_to_none=False)
                shards.move(grad, layout, world)
        _torch.after_backward(lambda: self._end(deferred, world))

    def _end(self, deferred: Mapping[Tensor, Layout], world: World) -> None:
        self._done += 1
        if self._done < self._passes:
            return
        self._done = 0
        waiting = [
            (p, p.grad)
            for p in deferred
            if isinstance(p, DTensor) and isinstance(p.grad, DTensor) and shards.is_partial(p.grad)
        ]
        # A few at a time, as each makes a copy.
        for group in (waiting[start : start + 8] for start in range(0, len(waiting), 8)):
            wanted = [
                (
                    _torch.local_of(grad),
                    tuple(p.shape),
                    shards.layout_of(grad),
                    shards.layout_of(p),
                )
                for p, grad in group
            ]
            for (parameter, grad), local in zip(group, converted_together(wanted, world.place), strict=True):
                _torch.replace_shard(grad, local, _torch.spec_of(parameter))
