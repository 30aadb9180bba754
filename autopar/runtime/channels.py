"""Point-to-point messages between the stages of a pipeline."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autopar import _torch
from autopar.errors import UsageError
from autopar.runtime.world import World


class Channels:
    """NCCL runs a group's messages one after another, so there each direction between two stages has a group of its
    own, and a receive that starts early holds nothing up. gloo needs only the axis's, and carries the host's memory.
    """

    def __init__(self, world: World) -> None:
        assert world.device_mesh is not None
        self._world, self._mesh, self._stage = world, world.device_mesh, world.place.coordinate[0]
        self._axis = self._mesh.get_group(0)
        self._is_direct = world.device.type == "cuda" and "nccl" in dist.get_backend_config(self._axis)
        self._groups: dict[tuple[int, int], dist.ProcessGroup] = {}

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """All ranks call it with the same senders and receivers. NCCL's first message blocks, so it is sent here."""
        for pair in sorted(set(pairs)) if self._is_direct else ():
            if (group := _pair_group(self._mesh, pair, self._world.device)) is not None:
                self._groups[pair] = group

    def send(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        group, peer = self._route(self._stage, stage, stage)
        dense = [_bytes(x.contiguous() if self._is_direct else x.cpu().contiguous()) for x in tensors if x.numel()]
        works = [dist.isend(x, group=group, group_dst=peer) for x in dense]
        return lambda: [work.wait() for work, _ in zip(works, dense, strict=True) if work]

    def receive(self, tensors: Sequence[Tensor], stage: int) -> Callable[[], object]:
        group, peer = self._route(stage, self._stage, stage)
        targets = [_bytes(x) for x in tensors if x.numel()]
        buffers = [x if self._is_direct or x.is_cpu else torch.empty_like(x, device="cpu") for x in targets]
        works = [dist.irecv(x, group=group, group_src=peer) for x in buffers]

        def wait() -> None:
            for work, buffer, target in zip(works, buffers, targets, strict=True):
                assert work is not None
                work.wait()
                if buffer is not target:
                    target.copy_(buffer)

        return wait

    def _route(self, sender: int, receiver: int, other: int) -> tuple[dist.ProcessGroup, int]:
        return (self._groups[sender, receiver], int(other > self._stage)) if self._is_direct else (self._axis, other)


def _bytes(x: Tensor) -> Tensor:
    return x.detach().resolve_conj().view(-1).view(torch.uint8)


@functools.cache
def _pair_group(mesh: DeviceMesh, pair: tuple[int, int], device: torch.device) -> Any:
    """This rank's, if its stage is one of the pair."""
    if mesh.size() < dist.get_world_size():
        raise UsageError("on GPUs, a pipeline needs a mesh of all the job's ranks")
    lines = mesh.mesh[sorted(pair)].reshape(2, -1).T.tolist()
    timeout = _torch.timeout_of(mesh.get_group(0))
    group: Any = dist.new_subgroups_by_enumeration(lines, timeout)[0]
    if (stage := mesh.get_local_rank(0)) not in pair:
        return None
    greeting, peer = torch.zeros(1, device=device), int(stage == min(pair))
    dist.send(greeting, group=group, group_dst=peer) if stage == pair[0] else dist.recv(
        greeting, group=group, group_src=peer
    )
    return group
