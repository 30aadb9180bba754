"""The ranks of a mesh, and how they agree on things."""

import atexit
import contextlib
import datetime
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autopar import _torch
from autopar.codegen.transport import Place
from autopar.errors import AutoparError, UsageError
from autopar.ir.mesh import Mesh, parse_mesh, show_mesh, stride_of
from autopar.runtime.cards import select_own_card

T = TypeVar("T")
MeshLike = DeviceMesh | Sequence[int] | int | str | None

TIMEOUT = datetime.timedelta(minutes=30)
"""How long a rank waits for the others, if autopar starts the process group. Solving and compiling count."""


@dataclass(frozen=True)
class World:
    device: torch.device
    place: Place
    device_mesh: DeviceMesh | None = None
    """None for a mesh of one."""
    control: dist.ProcessGroup | None = None
    """All the mesh's ranks, over gloo, so that a message need not wait for the device."""

    @property
    def mesh(self) -> Mesh:
        return self.place.mesh

    @property
    def size(self) -> int:
        return math.prod(self.mesh)

    @property
    def rank(self) -> int:
        return sum(index * stride_of(self.mesh, axis) for axis, index in enumerate(self.place.coordinate))

    @property
    def is_first(self) -> bool:
        return not any(self.place.coordinate)

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each rank's `numbers`. Quick enough for every step."""
        if self.control is None:
            return [list(numbers)]
        with _torch.without_dispatch_modes():
            table = torch.zeros(self.control.size(), len(numbers), dtype=torch.int64, device="cpu")
            dist.all_gather(list(table), torch.tensor(numbers, device="cpu"), group=self.control)
            return table.tolist()

    def gather(self, item: T) -> list[T]:
        if self.control is None:
            return [item]
        items: list[Any] = [None] * self.control.size()
        with _torch.without_dispatch_modes():
            dist.all_gather_object(items, item, group=self.control)
        return items

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. It must not communicate."""
        try:
            yield
        except Exception as error:
            self.raise_first(error)
            raise
        self.raise_first(None)

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on this rank. If it raises on any rank, raise on all."""
        with self.all_or_none():
            return work()

    def raise_first(self, error: Exception | None) -> None:
        """Every rank reports how it fared. One that did well raises the error of the first that did not."""
        portable = error if isinstance(error, AutoparError | None) else AutoparError(f"{type(error).__name__}: {error}")
        for rank, theirs in enumerate(self.gather(portable)):
            if theirs is not None and error is None:
                theirs.add_note(f"(raised on rank {rank} of the mesh)")
                raise theirs

    def from_first(self, work: Callable[[], T]) -> T:
        """The result of `work`, which the first rank alone runs."""
        result = self.together(lambda: [work()] if self.is_first else [])
        return next(items[0] for items in self.gather(result) if items)


def mesh_shape(mesh: MeshLike) -> Mesh:
    if isinstance(mesh, DeviceMesh):
        return parse_mesh(tuple(mesh.shape))
    if mesh is None:
        return (dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1)),)
    return parse_mesh(mesh)


def wanted_mesh(mesh: MeshLike) -> Mesh | int:
    """A shape, or just a number of devices if the shape is left to the planner."""
    shape = mesh_shape(mesh)
    return shape[0] if mesh is None or isinstance(mesh, int) else shape


def join(mesh: MeshLike, device_type: str) -> World:
    """`device_type` is that of the model, which a DeviceMesh overrides."""
    shape, device_type = mesh_shape(mesh), mesh.device_type if isinstance(mesh, DeviceMesh) else device_type
    if device_type not in ("cpu", "cuda"):
        raise UsageError(f"autopar runs on CPUs and CUDA devices, not on {device_type!r}")
    device = torch.device("cpu")
    if device_type == "cuda":
        device = select_own_card()
    if not isinstance(mesh, DeviceMesh):
        (ranks,) = mesh_shape(None)
        if math.prod(shape) != ranks:
            raise UsageError(
                f"the mesh {show_mesh(shape)} has {math.prod(shape)} devices, but the world size is {ranks}."
                f" Launch with `torchrun --nproc-per-node {math.prod(shape)}`, or pass mesh=None."
            )
    if math.prod(shape) == 1:
        return World(device, Place.first(shape, device_type))
    with _explaining_interfaces():
        if not dist.is_initialized():
            # NCCL starts only when it is first used, so a model that is still on the CPU may move to a card later.
            has_cards = device_type == "cuda" or (torch.cuda.is_available() and dist.is_nccl_available())
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_cards else "gloo", timeout=TIMEOUT)
            atexit.register(_leave)
        everyone = dist.group.WORLD
        device_mesh = mesh if isinstance(mesh, DeviceMesh) else _device_mesh(everyone, device_type, shape)
        place, members = place_on(device_mesh), device_mesh.mesh.flatten().tolist()
        return World(device, place, device_mesh, _control_group(everyone, tuple(members)))


def place_on(device_mesh: DeviceMesh) -> Place:
    coordinate, members = device_mesh.get_coordinate(), device_mesh.mesh.flatten().tolist()
    if coordinate is None:
        raise UsageError(f"rank {dist.get_rank()} is not in the mesh")
    groups = [device_mesh.get_group(axis) for axis in range(device_mesh.ndim)]
    if [group.rank() for group in groups] != list(coordinate) or members != sorted(members):
        raise UsageError("the ranks of the DeviceMesh must be in ascending order")
    names = tuple(group.group_name for group in groups)
    return Place(tuple(device_mesh.shape), tuple(coordinate), names, device_mesh.device_type)


@contextlib.contextmanager
def _explaining_interfaces() -> Iterator[None]:
    """gloo listens on the address that the host's name resolves to, which other nodes often cannot reach."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise AutoparError(
            f"the ranks cannot reach each other over gloo, which autopar uses beside NCCL: {error}\nSet"
            " GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0, on every node."
        ) from error


def _leave() -> None:
    """Destroying an NCCL group waits for its peers. After a failure they are stuck in a collective with this rank."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # Python sets that for an uncaught exception
        dist.destroy_process_group()


# Groups hold sockets and are never freed, so models on one mesh share them. They end with the default group.


@functools.cache
def _device_mesh(_everyone: dist.ProcessGroup, device_type: str, shape: Mesh) -> DeviceMesh:
    return init_device_mesh(device_type, shape)


@functools.cache
def _control_group(everyone: dist.ProcessGroup, ranks: tuple[int, ...]) -> dist.ProcessGroup:
    is_partial = len(ranks) < everyone.size()
    timeout = _torch.timeout_of(everyone)
    return dist.new_group(list(ranks), timeout, "gloo", use_local_synchronization=is_partial)  # type: ignore[return-value, no-any-return]
