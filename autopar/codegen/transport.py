"""The four collectives, one at a time or several in a bucket. Each result is a new tensor."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.analysis.conversions import Move
from autopar.analysis.cost import BUCKETED_BYTES
from autopar.codegen.backend.cpu import immediate
from autopar.ir.graph import TensorType
from autopar.ir.hardware import Hardware
from autopar.ir.layout import Window
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import hint
from autopar.ops import buckets

FEW = 8
"""gloo's gather and reduce-scatter go through copies of the whole tensor, and take up to five times as long as sending
each share directly. So that is done instead, between up to this many CPUs."""


@dataclass(frozen=True)
class Place:
    """Where a device is on the mesh."""

    mesh: Mesh
    coordinate: Mesh
    groups: tuple[str, ...]
    """The name of its process group along each axis. With none, the device runs alone and collectives are pretended."""
    device: str = "cpu"
    window: Window | None = None
    """Inside a chunk loop, the turn that is running."""
    hardware: Hardware | None = None
    """The plan's, if there is one."""

    @property
    def shares_memory(self) -> bool:
        """Whether collectives go through shared memory, along every axis that has several devices."""
        pairs = zip(self.groups, self.mesh, strict=False)
        return {name.startswith(immediate.SHARED) for name, size in pairs if size > 1} == {True}

    @staticmethod
    def first(mesh: Mesh, device: str = "cpu", hardware: Hardware | None = None) -> "Place":
        groups = tuple(f"axis{axis}" for axis in range(len(mesh)))
        return Place(mesh, (0,) * len(mesh), groups, device, hardware=hardware)


@dataclass(frozen=True)
class Collective:
    """What a reduce-scatter or an all-to-all takes, and what an all-gather gives, has the devices as its first dim."""

    move: Move
    axis: int
    tensor: Tensor
    op: str = ""
    counts: tuple[list[int], list[int]] | None = None
    """For an all-to-all of unequal shares, how many rows come from and go to each device."""


def communicate(collectives: Sequence[Collective], place: Place) -> list[Tensor]:
    """Run the collectives, in buckets. The devices along an axis hold tensors of one size, so they agree on those."""
    together: dict[Hashable, list[int]] = defaultdict(list)
    for index, collective in enumerate(collectives):
        together[_bucket(collective, place) or index].append(index)
    results: dict[int, Tensor] = {}
    for key, indices in together.items():
        send = _coalesced if place.device == "cuda" and place.groups and not isinstance(key, int) else _flattened
        results.update(zip(indices, send([collectives[index] for index in indices], place), strict=True))
    return [results[index] for index in range(len(collectives))]


def _bucket(collective: Collective, place: Place) -> Hashable:
    """Equal for collectives that travel together; None for one that goes alone. On CPUs only small ones are packed."""
    is_gather = collective.move is Move.ALL_GATHER
    size = hint(TensorType.of(collective.tensor).nbytes) * (place.mesh[collective.axis] if is_gather else 1)
    if collective.move is Move.ALL_TO_ALL or not size or (place.device == "cpu" and size > BUCKETED_BYTES):
        return None
    may_mix = is_gather and place.device == "cuda" and bool(place.groups)
    return collective.move, collective.axis, collective.op, None if may_mix else collective.tensor.dtype


def _coalesced(collectives: Sequence[Collective], place: Place) -> list[Tensor]:
    """The devices are merged into the first dim, so that a weight and its gradient keep the shapes that they have."""
    first, given = collectives[0], [collective.tensor for collective in collectives]
    size, group = place.mesh[first.axis], place.groups[first.axis]
    if first.move is Move.ALL_GATHER:
        results = buckets.all_gather([torch.atleast_1d(x.contiguous()) for x in given], size, group)
        shapes = [(size, *x.shape) for x in given]
    elif first.move is Move.REDUCE_SCATTER:
        merged = [x.contiguous().flatten(0, min(2, x.ndim - 1)) for x in given]
        results, shapes = buckets.reduce_scatter(merged, first.op, size, group), [x.shape[1:] for x in given]
    else:
        results, shapes = [x.clone(memory_format=torch.contiguous_format) for x in given], [x.shape for x in given]
        buckets.all_reduce_(results, first.op, group)
    arrived = [_torch.arrived(x) for x in results]
    return [x.view(shape) for x, shape in zip(arrived, shapes, strict=True)]


def _flattened(collectives: Sequence[Collective], place: Place) -> list[Tensor]:
    """Through one flat buffer."""
    first = collectives[0]
    if len(collectives) == 1:
        return [_send(first, place)]
    start = 1 if first.move is Move.REDUCE_SCATTER else 0
    flat = [collective.tensor.reshape(*collective.tensor.shape[:start], -1) for collective in collectives]
    parts = _send(replace(first, tensor=torch.cat(flat, -1)), place).split([x.size(-1) for x in flat], -1)
    return [
        part.clone(memory_format=torch.contiguous_format).view((*part.shape[:-1], *collective.tensor.shape[start:]))
        for part, collective in zip(parts, collectives, strict=True)
    ]


def _send(collective: Collective, place: Place) -> Tensor:
    if not place.groups:
        return _pretend(collective, place.mesh[collective.axis])
    x, axis = collective.tensor, collective.axis
    size, own, group = place.mesh[axis], place.coordinate[axis], place.groups[axis]
    c10d: Any = immediate if place.shares_memory and size > 1 and not x.requires_grad else _torch.collectives
    match collective.move, place.device == "cpu" and size <= FEW:
        case Move.ALL_REDUCE, _:
            copy = x.clone(memory_format=torch.contiguous_format)
            return _torch.arrived(c10d.all_reduce_(copy, collective.op, group))
        case Move.ALL_GATHER, True:
            return _gather_by_broadcasts(c10d, x, size, own, group)
        case Move.ALL_GATHER, _:
            return _torch.arrived(c10d.all_gather_into_tensor(x.contiguous()[None], size, group))
        case Move.REDUCE_SCATTER, True:
            return _reduce_by_exchanges(c10d, x, collective.op, own, group)
        case Move.REDUCE_SCATTER, _:
            return _torch.arrived(c10d.reduce_scatter_tensor(x.contiguous(), collective.op, size, group))[0]
    received, sent = collective.counts or ([1] * size, [1] * size)
    return _torch.arrived(c10d.all_to_all_single(x.contiguous(), received, sent, group))


def _pretend(collective: Collective, size: int) -> Tensor:
    """A result of the right size, as if every device had sent the same."""
    x = collective.tensor
    if collective.move is Move.ALL_GATHER:
        x = x.expand(size, *x.shape)
    elif collective.move is Move.REDUCE_SCATTER:
        x = x[0]
    return x.clone(memory_format=torch.contiguous_format)


def _gather_by_broadcasts(c10d: Any, x: Tensor, size: int, own: int, group: str) -> Tensor:
    result = torch.empty(size, *x.shape, dtype=x.dtype, device=x.device)
    result[own].copy_(x)
    for source in range(size if x.numel() else 0):
        c10d.broadcast_(result[source], source, group)
    return _torch.arrived(result)


def _reduce_by_exchanges(c10d: Any, shares: Tensor, op: str, own: int, group: str) -> Tensor:
    size, arriving = len(shares), []
    for shift in range(1, size):
        source, target = (own - shift) % size, (own + shift) % size
        counts = ([int(device == peer) for device in range(size)] for peer in (source, target))
        arriving.append(c10d.all_to_all_single(shares[target : target + 1].contiguous(), *counts, group))
    total, *others = (_torch.arrived(share)[0] for share in arriving)
    for share in (*others, shares[own]):
        combine_into(total, share, op)
    return total


def combine_into(total: Tensor, piece: Tensor, op: str) -> Tensor:
    return total.add_(piece) if op == "sum" else total.clamp_min_(piece) if op == "max" else total.clamp_max_(piece)
