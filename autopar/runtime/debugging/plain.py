"""A call in plain PyTorch that means what the compiled call would, under `batch="local"` too."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from autopar.distributed.world import World
from autopar.frontend.structure import Arguments, split
from autopar.ir.layout import replicated
from autopar.runtime.boundary import mapped
from autopar.runtime.local_batch import LocalBatch


def on_whole_batch(forward: Callable[..., Any], arguments: Arguments, batch: LocalBatch, world: World) -> Any:
    """Run `forward` on all ranks' rows, and return this rank's. The ranks' lengths must be equal."""
    whole = replicated(world.mesh)

    def own(x: Tensor) -> Tensor:
        has_rows = x.ndim == 0 or len(x) == sum(batch.counts)
        return mapped(x, *(batch.exit_for if has_rows else batch.exit_for_stored)(whole, world))

    args, kwargs = arguments.fill(whole_inputs(arguments, batch, world))
    template, outputs = split(forward(*args, **kwargs))
    return template.fill(list(map(own, outputs)))


def whole_inputs(arguments: Arguments, batch: LocalBatch, world: World) -> list[Tensor]:
    """The call's tensors, with all ranks' rows."""
    pairs = zip((x.to(world.device) for x in arguments.tensors), batch.has_rows, strict=True)
    return [batch.give(x, replicated(world.mesh), world) if has_rows else x for x, has_rows in pairs]
