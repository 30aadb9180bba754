"""What the ranks check at every call: that they run the same graph on the same batch. They also share a seed."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor

from autopar import _torch
from autopar.distributed.tree import ByRank
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.python_state.state import State
from autopar.passes.traced import Traced
from autopar.runtime.arriving import Arriving
from autopar.runtime.checksums import checksum_of, digest

PIECE = 2**12
"""So many elements of the model's untouched tensors are compared at each call."""
_FAILED = -1
_CALLING = "calling the model"
_OWN_ROWS = "For each rank to pass its own rows, as from a DistributedSampler, compile with batch='local'."
_OWN_CALLS = "For each rank to make a call of its own, use autopar.DistributedDataParallel."


class Agreement:
    def __init__(self, world: World) -> None:
        self._world = world
        self._batches, self._samples = _LateChecksums(waits_first=True), _LateChecksums(waits_first=False)
        self._versions: list[tuple[int, int]] = []
        self._sample: list[Tensor] = []

    @contextlib.contextmanager
    def or_fail(self) -> Iterator[None]:
        """If the work raises, tell the other ranks, which are in `exchange` by then."""
        try:
            yield
        except Exception as error:
            self._world.sync(_CALLING, _FAILED)
            self._world.raise_first(error)
            raise

    def exchange(self, *numbers: int) -> list[ByRank[int]]:
        """For each number, what every rank has. The first is not negative. Raises if a rank has failed."""
        columns = self._world.sync(_CALLING, *numbers)
        if _FAILED in columns[0].distinct:
            self._world.raise_first(None)
        return columns

    def have_same_program(
        self, serial: int, call: int, shared: Sequence[Tensor], seed: int, steps: int, state: State
    ) -> tuple[bool, int]:
        """Whether all ranks are about to run the program with this `serial`, and the first rank's `seed`.

        A serial of 0 means that a rank has no program. `call` is a checksum of the shapes. Raises if those agree, but
        the `shared` tensors differ in their values; or if the optimizers' `steps` or the `state`'s tensors do.
        """
        if self._world.process_group is None:
            return serial > 0, seed
        with _torch.without_dispatch_modes():
            checksum, own = self._batches.of(shared), self._changed(state)
        seed = seed if self._world.is_first else 0
        serials, calls, checksums, seeds, histories, states = self.exchange(serial, call, checksum, seed, steps, own)
        if histories.differs:
            raise UsageError(
                f"since the last call, ranks 0 and {_odd_one(histories)} differ in how often they stepped an"
                " optimizer, or in its learning rate. Each holds a part of the weights, so all must step alike."
            )
        if states.differs:
            self.check_same_state(state)
        if not calls.differs:
            self._check_batches(checksums)
        return serial > 0 and not (serials.differs or calls.differs), int(seeds[0])

    def check_same_graph(self, traced: Traced) -> None:
        (graphs,) = self.exchange(int(traced.model.fingerprint[:15], 16) ^ zlib.crc32(repr(traced.inputs).encode()))
        if graphs.differs:
            calls = self._world.gather(_describe(traced))
            other = _odd_one(graphs)
            how = f"rank 0 has {calls[0]}, rank {other} has {calls[other]}"
            if calls[0] == calls[other]:
                how = f"ranks 0 and {other} differ in an attribute or argument (or a set's order: fix PYTHONHASHSEED)"
            hint = _OWN_CALLS if self._world.has_own_rows else _OWN_ROWS
            raise UsageError(f"every rank must make the same call to the same model, but {how}. {hint}")
        self.check_same_tensors({f"of shape {list(x.shape)} (constant {i})": x for i, x in enumerate(traced.constants)})

    def are_same(self, tensors: Sequence[Tensor], rest: str, may_differ: bool) -> bool:
        """Of the ranks' arguments to a call that has no graph. Unless they `may_differ`, that raises."""
        (checksums,) = self._world.sync("generating", zlib.crc32(rest.encode(), checksum_of(tensors)))
        if not may_differ:
            self._check_batches(checksums)
        return not checksums.differs

    def check_same_state(self, state: State) -> None:
        self.check_same_tensors(dict(islice(zip(state.names, state.tensors, strict=True), state.parameters, None)))

    def check_same_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Of the model's tensors other than its parameters. A graph takes every rank's copy to be the same."""
        if self._world.control_group is None:
            return
        own = {name: checksum_of([x]) for name, x in tensors.items()}
        first = self._world.broadcast(own)
        differing = next((name for name in first if own.get(name, first[name]) != first[name]), None)
        for rank, name in enumerate(self._world.gather(differing)):
            if name is not None:
                raise UsageError(
                    f"the model's tensor {name} differs between ranks 0 and {rank}. Seed all ranks alike, or make it a"
                    " buffer before `compile`, which gives every rank the first one's values."
                )

    def settle(self, state: State) -> None:
        """After a call, whose own changes to buffers are the same on all ranks.

        No version counts a write through `.data` or NumPy. So the next call also compares one piece of a tensor that
        seems untouched, which the ranks draw alike.
        """
        if (group := self._world.control_group) is None:
            return
        known, tensors = set(self._versions), state.tensors[state.parameters :]
        self._versions = [(id(x), _torch.version(x)) for x in tensors]
        untouched = [x for x, now in zip(tensors, self._versions, strict=True) if now in known]
        self._sample = _piece(untouched, zlib.crc32(str(group.count).encode()))

    def _changed(self, state: State) -> int:
        """A checksum of the tensors other than parameters that the script has changed since `settle`."""
        known, sample, self._sample = set(self._versions), self._sample, []
        changed = [x for x in state.tensors[state.parameters :] if (id(x), _torch.version(x)) not in known]
        return checksum_of(changed) + (self._samples.of(sample) << 30 if sample else 0)

    def _check_batches(self, checksums: ByRank[int]) -> None:
        if checksums.differs and self._world.has_own_rows:
            raise UsageError(
                "the ranks passed different values for a scalar or an `unbatched` input. Under batch='local' they make"
                f" one call together, so those must be the same. {_OWN_CALLS}"
            )
        if checksums.differs:
            raise UsageError(
                "the ranks passed different batches. Each must pass the whole batch, as the single-device script does."
                " Data that is drawn or shuffled before `compile` needs a seed."
                f" {_OWN_ROWS}"
            )


class _LateChecksums:
    """Tensors on a GPU count one call late, so that the host never waits for them, except perhaps for the first."""

    def __init__(self, waits_first: bool) -> None:
        self._waits_first = waits_first
        self._pending: Arriving | None = None

    def of(self, tensors: Sequence[Tensor]) -> int:
        ready = [x for x in tensors if not x.is_cuda]
        if len(ready) < len(tensors):
            digests = Arriving(torch.cat([digest(x) for x in tensors if x.is_cuda]))
            due, self._pending = self._pending or (digests if self._waits_first else None), digests
            if due:
                ready.append(due.wait())
        return checksum_of(ready)


def _piece(tensors: Sequence[Tensor], number: int) -> list[Tensor]:
    """A view of the piece that this number picks, or nothing if that tensor is not plain and dense."""
    if not tensors:
        return []
    number, place = divmod(number, len(tensors))
    x = tensors[place]
    if type(x) is not Tensor or x.is_meta or x.layout != torch.strided or not (x.is_contiguous() and x.numel()):
        return []
    start = number % math.ceil(x.numel() / PIECE) * PIECE
    with _torch.without_dispatch_modes():
        return [x.detach().view(-1)[start : start + PIECE]]


def _odd_one(numbers: Sequence[int]) -> int:
    return next(rank for rank, number in enumerate(numbers) if number != numbers[0])


def _describe(traced: Traced) -> str:
    inputs = ", ".join(f"{name} {entry}" for name, entry in traced.inputs.items())
    modes = [
        "train" if traced.model.training else "eval",
        "grad" if traced.model.grad else "no_grad",
        traced.model.autocast,
    ]
    return f"({inputs}; {', '.join(filter(None, modes))})"
