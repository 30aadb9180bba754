"""Collectives between the CPU ranks of one node, through shared memory.

gloo sends through the kernel's network stack, from threads that need the cores that compute. Here a rank copies into a
small buffer that the other has mapped, and says so through a pipe. Each collective is over when its call returns.
"""

import datetime
import functools
import mmap
import os
import select
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch, stopwatch
from autopar.codegen.transport import FEW
from autopar.distributed.sockets import await_events

BUFFER = 2**20
"""Bytes that a rank has in flight to all others. More would leave the cache, and it is not counted under the cap."""
_CLOSED = (-1).to_bytes(8, "little", signed=True)

Combine = Callable[[Tensor, Tensor], object]
_COMBINE: dict[str, Combine] = {"sum": Tensor.add_, "max": Tensor.clamp_min_, "min": Tensor.clamp_max_}


class _Channel:
    """A link with one other rank. Each direction has two slots, so one can be filled while the other is read."""

    def __init__(self, slot: int) -> None:
        self._turn = 0
        self._memory, (self._bell, self._spare) = os.memfd_create("autopar"), os.pipe()
        os.ftruncate(self._memory, 2 * slot)
        self._inbox = _mapped(self._memory)
        self._inbox[0, :16] = torch.tensor(list(token := uuid.uuid4().bytes), device="cpu")
        self.address = (f"/proc/{os.getpid()}/fd/{self._memory}", f"/proc/{os.getpid()}/fd/{self._spare}", token)
        self._poll = select.poll()
        self._poll.register(self._bell, select.POLLIN)
        self._slot = functools.lru_cache(256)(self._view)

    def connect(self, memory: str, bell: str, token: bytes) -> None:
        """Open the other rank's end.

        Raises OSError if the paths do not lead to the other rank, as from another container.
        """
        if not os.readlink(memory).startswith("/memfd:autopar"):
            raise OSError("it is another program's")
        with open(memory, "r+b") as file:
            if file.read(len(token)) != token:
                raise OSError("it is another run's")
            self._outbox = _mapped(file.fileno())
        self._rope = os.open(bell, os.O_WRONLY)

    def seal(self) -> None:
        """Close the spare ends. From now on only the other rank can ring, so its end is noticed."""
        os.close(self._spare)
        os.close(self._memory)

    def send(self, part: Tensor) -> None:
        self._turn += 1
        if size := part.nbytes:
            self._slot(True, self._turn % 2, part.dtype, part.shape).copy_(part)
        try:
            os.write(self._rope, size.to_bytes(8, "little"))
        except BrokenPipeError:
            raise dist.DistError("another rank has ended") from None

    def receive(self, like: Tensor, timeout: float) -> Tensor:
        """The other rank's next part, which stays valid until the next `send`."""
        if not self._poll.poll(0):
            self._wait(timeout)
        if os.read(self._bell, 8) != like.nbytes.to_bytes(8, "little"):
            raise dist.DistError("another rank has ended, or has left a collective")
        return self._slot(False, self._turn % 2, like.dtype, like.shape)

    @stopwatch.waits
    def _wait(self, timeout: float) -> None:
        if not await_events(self._poll, timeout):
            raise dist.DistError(f"another rank has not come to a collective within {timeout:g} s")

    def _view(self, is_outgoing: bool, slot: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        box = self._outbox if is_outgoing else self._inbox
        with torch.inference_mode(False):
            return box[slot, : shape.numel() * dtype.itemsize].view(dtype).view(shape)

    def close(self) -> None:
        with suppress(OSError):
            os.write(self._rope, _CLOSED)


class SharedGroup(dist.ProcessGroup):
    """Has the collectives that codegen/transport.py uses between few CPUs."""

    def __init__(self, rank: int, channels: dict[int, _Channel], slot: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, len(channels) + 1)  # type: ignore[call-arg, arg-type]
        self._own, self._channels, self._slot, self.timeout = rank, channels, slot, timeout
        self._count, self._nothing = len(channels) + 1, torch.empty(0, device="cpu")

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.timeout = timeout

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        self.hand_out(tensors[0], options.rootRank)
        return _torch.finished_work(tensors)

    def all_to_all_single(self, result: Tensor, x: Tensor, received: list[int], sent: list[int], _: Any) -> Any:  # type: ignore[override]
        self.trade(result, x, received, sent)
        return _torch.finished_work(result)

    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        self.reduce_all(
            tensors[0], next(op for op in _COMBINE if options.reduceOp == getattr(dist.ReduceOp, op.upper()))
        )
        return _torch.finished_work(tensors)

    def hand_out(self, x: Tensor, source: int) -> None:
        sent = [x if self._own == source else self._nothing] * self._count
        self._exchange(sent, [x if rank == source else self._nothing for rank in range(self._count)], Tensor.copy_)

    def trade(self, result: Tensor, x: Tensor, received: list[int], sent: list[int]) -> None:
        shares, targets = x.split_with_sizes(sent), result.split_with_sizes(received)
        targets[self._own].copy_(shares[self._own])
        self._exchange(shares, targets, Tensor.copy_)

    def reduce_all(self, x: Tensor, op: str) -> None:
        """Each rank reduces one share and hands it out, so all get the same bits. Two get them by a mere swap."""
        if self._count == 2:
            self._exchange([x, x], [x, x], _COMBINE[op])
        else:
            shares = x.view(-1).tensor_split(self._count)
            own = [shares[self._own]] * self._count
            self._exchange(shares, own, _COMBINE[op])
            self._exchange(own, shares, Tensor.copy_)

    def disconnect(self) -> None:
        """Wakes the other ranks from any collective, now or later."""
        for channel in self._channels.values():
            channel.close()

    def _exchange(self, sent: Sequence[Tensor], targets: Sequence[Tensor], combine: Combine) -> None:
        """Both have a contiguous tensor for each rank."""
        sizes = {rank: max(sent[rank].nbytes, targets[rank].nbytes) for rank in self._channels}
        for start in range(0, max(sizes.values()), self._slot):
            active = [(rank, channel) for rank, channel in self._channels.items() if start < sizes[rank]]
            for rank, channel in active:
                channel.send(self._piece(sent[rank], start))
            for rank, channel in active:
                target = self._piece(targets[rank], start)
                received = channel.receive(target, self.timeout.total_seconds())
                if target.nbytes:
                    combine(target, received)

    def _piece(self, x: Tensor, start: int) -> Tensor:
        """What fills a slot, from this byte on."""
        if not start and x.nbytes <= self._slot:
            return x
        return x.view(-1)[start // x.itemsize : (start + self._slot) // x.itemsize]


def shared_group(group: dist.ProcessGroup) -> SharedGroup | None:
    """The same ranks as a group that goes through shared memory.

    On all of the group's ranks together. None unless torchrun started them as one node, and they can share.
    """
    rank, size = group.rank(), group.size()
    if not 1 < size <= FEW:
        return None

    def gather(item: Any) -> list[Any]:
        items = [None] * size
        dist.all_gather_object(items, item, group)
        return items

    is_possible = sys.platform == "linux" and os.environ.get("AUTOPAR_SHARED_MEMORY") != "0"
    if set(gather((is_possible, os.environ.get("GROUP_RANK")))) != {(True, os.environ.get("GROUP_RANK"))}:
        return None
    slot = BUFFER // (2 * (size - 1)) // mmap.PAGESIZE * mmap.PAGESIZE
    channels = {other: _Channel(slot) for other in range(size) if other != rank}
    addresses, is_connected = gather({other: channel.address for other, channel in channels.items()}), False
    with suppress(OSError):
        for other, channel in channels.items():
            channel.connect(*addresses[other][rank])
        is_connected = True
    are_connected = all(gather(is_connected))
    for channel in channels.values():
        channel.seal()
    return SharedGroup(rank, channels, slot, _torch.timeout_of(group)) if are_connected else None


def _mapped(file: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8).view(2, -1)
