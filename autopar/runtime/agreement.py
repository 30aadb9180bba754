"""What the ranks check at every call: that they run the same graph on the same batch. They also share a seed."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.planning.tracing import Traced
from autopar.runtime.world import World

SAMPLE = 4096
"""How many elements of each input are compared, spread evenly over it."""
_FAILED = -1


class Agreement:
    def __init__(self, world: World) -> None:
        self._world = world
        self._pending: tuple[list[Tensor], torch.cuda.Event] | None = None

    @contextlib.contextmanager
    def or_fail(self) -> Iterator[None]:
        """If the work raises, tell the other ranks, which are in `exchange` by then."""
        try:
            yield
        except Exception as error:
            self._world.gather_numbers([_FAILED, 0, 0, 0])
            self._world.raise_first(error)
            raise

    def exchange(self, *numbers: int) -> list[tuple[int, ...]]:
        """For up to four numbers, what every rank has. The first is not negative. Raises if a rank has failed."""
        columns = list(zip(*self._world.gather_numbers([*numbers, 0, 0, 0][:4]), strict=True))
        if _FAILED in columns[0]:
            self._world.raise_first(None)
        return columns[: len(numbers)]

    def have_same_program(self, serial: int, call: int, shared: Sequence[Tensor], seed: int) -> tuple[bool, int]:
        """Whether all ranks are about to run the program with this `serial`, and the first rank's `seed`.

        A serial of 0 means that a rank has no program. `call` is a checksum of the shapes. Raises if those agree, but
        the `shared` tensors differ in their values.
        """
        if self._world.control is None:
            return serial > 0, seed
        with _torch.without_dispatch_modes():
            checksum = self._checksum(shared)
        serials, calls, checksums, seeds = self.exchange(serial, call, checksum, seed)
        if len(set(calls)) == 1:
            _check_batches(checksums)
        return serial > 0 and len(set(serials)) == len(set(calls)) == 1, int(seeds[0])

    def check_same_graph(self, traced: Traced) -> None:
        (graphs,) = self.exchange(int(traced.model.fingerprint[:15], 16) ^ zlib.crc32(repr(traced.inputs).encode()))
        if len(set(graphs)) > 1:
            calls = self._world.gather(_describe(traced))
            other = next(rank for rank, graph in enumerate(graphs) if graph != graphs[0])
            how = f"rank 0 has {calls[0]}, rank {other} has {calls[other]}"
            how = how if calls[0] != calls[other] else f"ranks 0 and {other} differ in an attribute or argument"
            hint = ". For each rank to pass its own rows, compile with batch='local'."
            raise UsageError(f"every rank must make the same call to the same model, but {how}{hint}")

    def check_same(self, tensors: Sequence[Tensor], rest: str) -> None:
        """For a call that has no graph."""
        with _torch.without_dispatch_modes():
            data = b"".join(_sample(tensor.detach()).cpu().view(torch.uint8).numpy().tobytes() for tensor in tensors)
        _check_batches(self.exchange(0, zlib.crc32(data + rest.encode()))[1])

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


def _check_batches(checksums: Sequence[int]) -> None:
    if len(set(checksums)) > 1:
        raise UsageError(
            "the ranks passed different batches. Each must pass the whole batch, as the single-device script does. For"
            " each to pass its own rows, as from a DistributedSampler, compile with batch='local'. Even then, scalars,"
            " `unbatched` inputs and the arguments of generate() must be the same on all ranks."
        )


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
