"""Who owns which matrix, and the collectives that take shards to an owner and back."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar.distributed.world import World
from autopar.ir.layout import Box, OnStage, R
from autopar.ir.mesh import Mesh, stride_of
from autopar.runtime.parameters.shards import Form, Share

Trip = tuple[Share, int]
"""A share, and the rank that is to have all of it."""


class OwnerForm(Form):
    """The form of a tensor that one rank holds whole, while the others hold nothing."""

    @staticmethod
    def of(shape: Sequence[int], owner: int, line: World, name: str) -> "OwnerForm":
        return OwnerForm(tuple(shape), (OnStage(owner) if line.size > 1 else R,), line, name)

    @property
    def owner(self) -> int:
        return self.stage or 0

    def share(self, whole: Tensor | None, dtype: torch.dtype, device: torch.device) -> Share:
        """Only the owner's `whole` is used."""
        if self.is_elsewhere or whole is None:
            return Share(torch.empty((0, *self.shape[1:]), dtype=dtype, device=device), self)
        return Share(whole.contiguous(), self)


def in_a_line(world: World) -> World | None:
    """The same ranks on a mesh of one axis. None for a part of the job with several axes, which cannot be reshaped."""
    if len(world.mesh) == 1:
        return world
    return world.on((world.size,), world.device.type) if world.size in (1, dist.get_world_size()) else None


class Assignment:
    """Gives each parameter an owner, for good, so that the ranks get about equal costs."""

    def __init__(self) -> None:
        self._owners: dict[int, int] = {}
        self._loads = defaultdict[int, float](float)

    def __getitem__(self, parameter: Tensor) -> int:
        return self._owners[id(parameter)]

    def add(self, parameters: Sequence[Tensor], forms: Sequence[Form], costs: Sequence[float]) -> None:
        """The costliest go first. In a pipeline, a parameter stays on its stage."""
        for parameter, form, cost in sorted(zip(parameters, forms, costs, strict=True), key=lambda row: -row[2]):
            if id(parameter) not in self._owners:
                holders = (rank for rank in range(form.world.size) if _boxes(form, rank))
                owner = self._owners[id(parameter)] = min(holders, key=self._loads.__getitem__)
                self._loads[owner] += cost


def in_waves(owners: Sequence[int]) -> Iterator[list[int]]:
    """Indices into `owners`, in groups that have each rank once at most."""
    queues = defaultdict[int, list[int]](list)
    for index, owner in enumerate(owners):
        queues[owner].append(index)
    for turn in range(max(map(len, queues.values()), default=0)):
        yield [queue[turn] for queue in queues.values() if turn < len(queue)]


def collect(trips: Sequence[Trip], line: World) -> list[Tensor | None]:
    """Each share whole on its owner's device, and None on the other ranks. A whole share is not copied."""
    wholes: list[Tensor | None] = [None] * len(trips)
    for wave in _waves(trips):
        sent, received = _Parcels(line), _Parcels(line)
        for index in wave:
            share, owner = trips[index]
            sources = _sources(share.form, owner)
            if owner == line.rank and sources == [owner]:
                wholes[index] = share.local.to(line.device)
            elif owner == line.rank:
                whole = wholes[index] = torch.empty(share.form.shape, dtype=share.held.dtype, device=line.device)
                for rank in sources:
                    received.add(rank, *(whole[box] for box, _ in _boxes(share.form, rank)))
            if line.rank in sources and sources != [owner]:
                sent.add(owner, *_blocks(share))
        if any(_sources(share.form, owner) != [owner] for share, owner in map(trips.__getitem__, wave)):
            _trade(sent, received, trips[wave[0]][0].held.dtype, line)
    return wholes


def hand_back(trips: Sequence[Trip], wholes: Sequence[Tensor | None], line: World) -> None:
    """Write each owner's whole into all ranks' parts of the share."""
    for wave in _waves(trips):
        sent, received, is_traded = _Parcels(line), _Parcels(line), False
        for (share, owner), whole in ((trips[index], wholes[index]) for index in wave):
            form = share.form
            holders = [rank for rank in range(line.size) if _boxes(form, rank)]
            if holders == [owner]:
                if whole is not None:
                    share.local.copy_(whole)
            elif holders != _sources(form, owner):  # the owner would need a copy for each replica
                there = OwnerForm.of(form.shape, owner, line, form.name).share(whole, share.held.dtype, line.device)
                share.fill(there.whole())
            else:
                is_traded = True
                for rank in holders if whole is not None else ():
                    sent.add(rank, *(whole[box] for box, _ in _boxes(form, rank)))  # type: ignore[index]
                if line.rank in holders:
                    received.add(owner, *_blocks(share))
        if is_traded:
            _trade(sent, received, trips[wave[0]][0].held.dtype, line)


class _Parcels:
    """Tensors by the rank that they go to, or come from."""

    def __init__(self, line: World) -> None:
        self._by_rank: list[list[Tensor]] = [[] for _ in range(line.size)]

    def add(self, rank: int, *tensors: Tensor) -> None:
        self._by_rank[rank] += tensors

    @property
    def counts(self) -> list[int]:
        return [sum(x.numel() for x in own) for own in self._by_rank]

    def beside(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor, with its place in a buffer for them all."""
        tensors = [x for own in self._by_rank for x in own]
        for x, place in zip(tensors, flat.split([x.numel() for x in tensors]) if tensors else (), strict=True):
            yield x, place.view(x.shape)


def _trade(sent: _Parcels, received: _Parcels, dtype: torch.dtype, line: World) -> None:
    """One all-to-all."""
    leaving = torch.empty(sum(sent.counts), dtype=dtype, device=line.device)
    for x, place in sent.beside(leaving):
        place.copy_(x)
    arriving = _torch.collectives.all_to_all_single(leaving, received.counts, sent.counts, line.place.groups[0])
    for x, place in received.beside(_torch.collectives.wait_tensor(arriving)):
        x.copy_(place)


def _waves(trips: Sequence[Trip]) -> Iterator[list[int]]:
    for dtype in dict.fromkeys(share.held.dtype for share, _ in trips):
        alike = [index for index, (share, _) in enumerate(trips) if share.held.dtype == dtype]
        for wave in in_waves([trips[index][1] for index in alike]):
            yield [alike[index] for index in wave]


def _sources(form: Form, owner: int) -> list[int]:
    """The ranks whose parts make the whole once. Of replicas, those that are nearest to the owner."""
    mesh, there = form.world.mesh, _coordinate(form.world.mesh, owner)
    copied = [axis for axis, placement in enumerate(form.layout) if placement == R]
    near = (rank for rank in range(math.prod(mesh)) if all(_coordinate(mesh, rank)[x] == there[x] for x in copied))
    return [rank for rank in near if _boxes(form, rank)]


def _boxes(form: Form, rank: int) -> list[tuple[Box, Box]]:
    return form.boxes(_coordinate(form.world.mesh, rank))


def _blocks(share: Share) -> list[Tensor]:
    """Views of this rank's part, one for each of its boxes."""
    local = share.local
    return [local[box] for _, box in share.form.boxes()]


@functools.cache
def _coordinate(mesh: Mesh, rank: int) -> Mesh:
    return tuple(rank // stride_of(mesh, axis) % size for axis, size in enumerate(mesh))
