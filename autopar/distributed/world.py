"""The ranks of a mesh, and how they agree on things."""

import atexit
import contextlib
import datetime
import functools
import math
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autopar import _torch
from autopar.codegen.backend.cpu.immediate import SHARED
from autopar.codegen.transport import Place
from autopar.distributed import rendezvous
from autopar.distributed.control_backend import as_process_group
from autopar.distributed.control_group import ControlGroup
from autopar.distributed.gpus import select_own_gpu
from autopar.distributed.shared_memory import shared_group
from autopar.distributed.sockets import INTERFACE_ADVICE
from autopar.distributed.tree import ByRank
from autopar.errors import AutoparError, UsageError
from autopar.ir.mesh import Mesh, parse_mesh, show_mesh, stride_of

T = TypeVar("T")
MeshLike = DeviceMesh | Sequence[int] | int | str | None

TIMEOUT = datetime.timedelta(minutes=30)
"""How long a rank waits for the others, if autopar starts the process group."""


@dataclass(frozen=True)
class World:
    """This rank's device and its place on a mesh, with the ways to agree with the mesh's other ranks."""

    device: torch.device
    place: Place
    device_mesh: DeviceMesh | None = None
    """None for a mesh of one."""
    control_group: ControlGroup | None = None
    timeout: float = field(default=TIMEOUT.total_seconds(), compare=False)
    """Seconds that a rank waits at a sync, or in a collective of a step."""
    has_own_rows: bool = field(default=False, compare=False)
    """Whether the ranks' scripts work on different rows, so that their plain tensors differ."""
    has_own_calls: bool = False
    """Under `DistributedDataParallel`: whether each rank's script takes its parameters for a copy of its own."""

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The mesh's hosts as a process group, for `Join` and `torch.distributed.checkpoint`."""
        return as_process_group(self.control_group) if self.control_group else None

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
    def shares_memory(self) -> tuple[bool, ...]:
        """For each axis, whether its collectives go through shared memory."""
        return tuple(name.startswith(SHARED) for name in self.place.groups)

    @property
    def is_first(self) -> bool:
        return not any(self.place.coordinate)

    def sync(self, what: str, *numbers: int) -> list[ByRank[int]]:
        """Wait until all ranks are about to do `what`, such as "saving". For each number, what every rank has.

        The messages grow with the number of ranks only as far as those differ in their numbers.
        """
        if self.control_group is None:
            return [ByRank([(1, number)]) for number in numbers]
        with self.mirrored(what, None):
            rows = self.control_group.sync(what, numbers, self.timeout)
        padded = [(count, [*own, *[0] * (len(numbers) - len(own))]) for count, (_, own) in rows.runs]
        return [ByRank(padded).map(operator.itemgetter(index)) for index in range(len(numbers))]

    def mirrored(self, what: str, order: Callable[[], Any] | None) -> contextlib.AbstractContextManager[list[Any]]:
        """A context for work that all ranks must do.

        Under `Join`, ranks that have no batches left follow the `order` meanwhile. Without one, that raises.
        """
        mirror = self.control_group and self.control_group.mirror
        return mirror.doing(what, order) if mirror else contextlib.nullcontext([])

    def guarding(self) -> contextlib.AbstractContextManager[None]:
        return self.control_group.guarding(self.timeout) if self.control_group else contextlib.nullcontext()

    def for_background(self) -> "World":
        """The same ranks with connections of their own, for a thread that works beside the training."""
        return self._background

    @functools.cached_property
    def _background(self) -> "World":
        """Each model has its own world, so two models may be saved at once."""
        return replace(self, control_group=self.control_group.beside()) if self.control_group else self

    def on(self, mesh: Mesh, device_type: str) -> "World":
        """The same ranks, as a mesh of another shape or kind of device."""
        joined = join(mesh, device_type, self.timeout)
        return replace(joined, has_own_rows=self.has_own_rows, has_own_calls=self.has_own_calls)

    def largest(self, *numbers: int) -> tuple[int, ...]:
        """The largest of each number, over ranks that are in sync.

        Its messages stay small, however much the ranks differ.
        """
        return self.control_group.largest(numbers) if self.control_group else numbers

    def gather(self, item: T) -> list[T]:
        """Every rank's item, from ranks that have synced. One may be slow to come, so `timeout` does not apply.

        Each rank receives all items that differ, so where one is enough, use `broadcast`.
        """
        return [item for ranks, item in self._runs(item) for _ in ranks]

    def broadcast(self, item: T, source: int = 0) -> T:
        """The item of the rank `source`. The others' are not sent."""
        own = [item] if self.rank == source else []
        return next(found[0] for _, found in self._runs(own) if found)

    def collect(self, item: T) -> list[T]:
        """Every rank's item on the first rank, and an empty list on the others."""
        if self.control_group is None:
            return [item]
        with _torch.without_dispatch_modes():
            return list(map(pickle.loads, self.control_group.gather(pickle.dumps(item))))

    def _runs(self, item: T) -> list[tuple[range, T]]:
        if self.control_group is None:
            return [(range(1), item)]
        return self.control_group.all_gather(item, timeout=max(self.timeout, self.control_group.patience))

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
        for ranks, theirs in self._runs(portable):
            if theirs is not None and error is None:
                theirs.add_note(f"(raised on rank {ranks[0]} of the mesh)")
                raise theirs

    def from_first(self, work: Callable[[], T]) -> T:
        """The result of `work`, which the first rank alone runs."""
        results = self.together(lambda: [work()] if self.is_first else [])
        return self.broadcast(results)[0]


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


def join(mesh: MeshLike, device_type: str, timeout: float | None = None) -> World:
    """Connect to the other ranks of a mesh, and return this rank's `World`.

    `device_type` is that of the model, which a DeviceMesh overrides. `timeout` is by default the process group's.
    """
    shape, device_type = mesh_shape(mesh), mesh.device_type if isinstance(mesh, DeviceMesh) else device_type
    if device_type not in ("cpu", "cuda"):
        raise UsageError(f"autopar runs on CPUs and CUDA devices, not on {device_type!r}")
    device = torch.device("cpu")
    if device_type == "cuda":
        device = select_own_gpu()
    if not isinstance(mesh, DeviceMesh):
        (ranks,) = mesh_shape(None)
        if math.prod(shape) != ranks:
            raise UsageError(_wrong_size(shape, ranks))
    if math.prod(shape) == 1:
        if dist.is_torchelastic_launched() and not dist.is_initialized():  # the job may have shrunk to this rank
            _start_group(device_type, dist.HashStore(), 0, 1)
        return World(device, Place.first(shape, device_type))
    with _explaining_interfaces():
        if not dist.is_initialized():
            _start_group(device_type, *rendezvous.meet(TIMEOUT))
        everyone = dist.group.WORLD
        assert everyone is not None
        members = mesh.mesh.flatten().tolist() if isinstance(mesh, DeviceMesh) else range(everyone.size())
        if dist.get_rank() not in members:
            raise UsageError(f"rank {dist.get_rank()} is not in the mesh")
        timeout = timeout or _torch.timeout_of(everyone).total_seconds()
        control_group = _control_group(everyone, tuple(members))
        _timeouts()[control_group] = timeout
        control_group.sync(f"joining the {device_type} mesh {show_mesh(shape)}", (), timeout)
        device_mesh = mesh if isinstance(mesh, DeviceMesh) else _device_mesh(everyone, device_type, shape)
        place, groups = place_on(device_mesh), [device_mesh.get_group(axis) for axis in range(device_mesh.ndim)]
        control_group.carriers.update(groups)
        if device_type == "cpu":
            names, carriers = zip(*map(_quickest, groups), strict=True)
            place = replace(place, groups=names)
            control_group.carriers.update(carriers)
        return World(device, place, device_mesh, control_group, timeout)


def all_hosts() -> World:
    """The hosts of the default group's ranks, which can sync before there is a mesh. It has the latest's timeout."""
    everyone = dist.group.WORLD
    assert everyone is not None
    world = World(torch.device("cpu"), replace(Place.first((everyone.size(),)), coordinate=(everyone.rank(),)))
    if world.size == 1:
        return world
    control_group = _control_group(everyone, tuple(range(world.size)))
    timeout = _timeouts().get(control_group) or _torch.timeout_of(everyone).total_seconds()
    return replace(world, control_group=control_group, timeout=timeout)


def _wrong_size(shape: Mesh, ranks: int) -> str:
    devices = math.prod(shape)
    advice = "To use only some ranks, pass a DeviceMesh of those."
    if devices > ranks:
        advice = f"Start a process for each, as `torchrun --nproc-per-node {devices}` does on one node."
    cause = f"the mesh {show_mesh(shape)} has {devices} devices, but the world size is {ranks}"
    return f"{cause}. {advice} Or pass mesh=None, for all ranks."


def _start_group(device_type: str, store: dist.Store, rank: int, size: int) -> None:
    dist.init_process_group(_default_backend(device_type), timeout=TIMEOUT, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def backend_for(device_type: str) -> str | None:
    """The backend of a new group for tensors on this kind of device, or None for that of the default group.

    A group for GPUs leaves gloo out, which would connect each of its ranks to every other.
    """
    default = str(dist.get_backend())
    if device_type == "cuda":
        return "nccl" if "nccl" in default and "gloo" in default else None
    return "gloo" if "nccl" in default and "gloo" not in default else None


def _default_backend(device_type: str) -> str:
    """The backend of a process group that autopar starts.

    NCCL starts only when it is first used, so a model that is still on the CPU may move to a GPU later.
    """
    if device_type == "cuda":
        return "nccl"
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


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
    """Add advice to gloo's errors.

    gloo listens on the address that the host's name resolves to, which other nodes often cannot reach.
    """
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        if "by peer" in str(error):
            raise AutoparError(f"another rank has ended, and its own output says why: {error}") from error
        raise AutoparError(f"the ranks cannot reach each other over gloo: {error}\n{INTERFACE_ADVICE}") from error


def _leave() -> None:
    """Destroying an NCCL group waits for its peers. After a failure they are stuck in a collective with this rank."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # Python sets that for an uncaught exception
        dist.destroy_process_group()


# Groups hold sockets and are never freed, so models on one mesh share them. They end with the default group.


@functools.cache
def _device_mesh(_everyone: dist.ProcessGroup, device_type: str, shape: Mesh) -> DeviceMesh:
    """The `DeviceMesh` of all ranks. One axis of GPUs is the default group itself, which costs nothing more."""
    backend = None if device_type == "cuda" and len(shape) == 1 else backend_for(device_type)
    overrides: Any = dict.fromkeys(range(len(shape)), backend) if backend else None
    return init_device_mesh(device_type, shape, backend_override=overrides)


@functools.cache
def _quickest(group: dist.ProcessGroup) -> tuple[str, dist.ProcessGroup]:
    """What carries CPU tensors between the group's ranks, and its name."""
    with _torch.clean_slate():
        if (shared := shared_group(group)) is None:
            return group.group_name, group
    _torch.register_group(name := f"{SHARED}{group.group_name}", shared)
    return name, shared


@functools.cache
def _timeouts() -> dict[ControlGroup, float]:
    """For each group, the timeout of the mesh that was joined last."""
    return {}


@functools.cache
def _control_group(everyone: dist.ProcessGroup, ranks: tuple[int, ...]) -> ControlGroup:
    store = dist.PrefixStore(f"autopar/{hash(ranks)}", _torch.default_store())
    return ControlGroup(ranks, store, _torch.timeout_of(everyone).total_seconds())
