"""What the ranks check at every call: that they run the same graph on the same batch. They also share a seed."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.planning import Traced
from autopar.runtime.world import World

SAMPLE = 4096
"""How many elements of each input are compared, spread evenly over it."""
_FAILED = -1


class Agreement:
    def __init__(self, world: World) -> None:
        self._world = world
        self._pending: tuple[list[Tensor], torch.cuda.Event] | None = None

    def fail(self, error: Exception) -> None:
        """Tell the other ranks, which are in `reach`, that this one cannot go on."""
        self._world.gather_numbers([_FAILED, 0, 0])
        self._world.raise_first(error)

    def reach(self, traced: Traced, arguments: Sequence[Tensor], draws: bool) -> int:
        """Returns the first rank's seed. Torch's generator is left alone unless the graph `draws`."""
        with _torch.without_dispatch_modes():
            seed = int(torch.randint(2**62, (), device="cpu")) if draws else 0
            if self._world.control is None:
                return seed
            mine = [int(traced.model.fingerprint[:15], 16), self._checksum(arguments), seed]
        graphs, batches, seeds = zip(*self._world.gather_numbers(mine), strict=True)
        if _FAILED in graphs:
            self._world.raise_first(None)
        if len(set(graphs)) > 1:
            calls = self._world.gather(_describe(traced))
            other = next(rank for rank, graph in enumerate(graphs) if graph != graphs[0])
            how = f"rank 0 has {calls[0]}, rank {other} has {calls[other]}"
            how = how if calls[0] != calls[other] else f"ranks 0 and {other} differ in an attribute or argument"
            raise UsageError(f"every rank must make the same call to the same model, but {how}")
        if len(set(batches)) > 1:
            raise UsageError(
                "the ranks passed different batches. Each must pass the whole batch, as the single-device script does:"
                " seed the data loader alike on all ranks, and use no DistributedSampler."
            )
        return int(seeds[0])

    def _checksum(self, arguments: Sequence[Tensor]) -> int:
        """Inputs on a GPU are compared one call late, after the first, so that the host never waits for them."""
        samples = [_sample(tensor.detach()) for tensor in arguments]
        ready = [sample for sample in samples if not sample.is_cuda]
        if len(ready) < len(samples):
            copies = [sample.to("cpu", non_blocking=True) for sample in samples if sample.is_cuda]
            (event := torch.cuda.Event()).record()
            (earlier, done), self._pending = self._pending or (copies, event), (copies, event)
            done.synchronize()
            ready += earlier
        return zlib.crc32(b"".join(sample.view(torch.uint8).numpy().tobytes() for sample in ready))


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().reshape(-1)
    sample = flat[:: (len(flat) // SAMPLE) | 1]
    return sample.new_empty(len(sample)).copy_(sample)


def _describe(traced: Traced) -> str:
    inputs = ", ".join(f"{name} {entry}" for name, entry in traced.inputs.items())
    modes = [
        "train" if traced.model.training else "eval",
        "grad" if traced.model.grad else "no_grad",
        traced.model.autocast,
    ]
    return f"({inputs}; {', '.join(filter(None, modes))})"
