"""Which GPU a rank uses, and how much of its memory and its host's is there to plan with."""

import os
from collections.abc import Sequence
from dataclasses import replace

import psutil
import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.hardware import Hardware, fragmentation
from autopar.ir.node import local_ranks

GRAIN = 2**29
"""What others hold is rounded up to this many bytes, so that small changes in it do not change the plan."""
LIBRARIES = 2**30
"""Bytes for what NCCL, cuBLAS and cuDNN allocate once a step runs."""


def default_to_own_gpu() -> None:
    """Under torchrun, make "cuda" mean this rank's GPU from the moment that CUDA starts. This does not start it.

    A single-device script says `.to("cuda")` before it reaches `compile`, and GPU 0 has no room for every rank's
    model. A script's own `set_device` still has the last word.
    """
    if _has_neighbours() and not torch.cuda.is_initialized():
        _torch.when_cuda_starts(select_own_gpu)


def select_own_gpu() -> torch.device:
    """Make this rank's GPU the current one. A node's only task may start ranks of its own, which choose theirs."""
    index = int(os.environ["LOCAL_RANK"]) if _has_neighbours() else torch.cuda.current_device()
    torch.cuda.set_device(device := torch.device("cuda", index % torch.cuda.device_count()))
    return device


def _has_neighbours() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("LOCAL_WORLD_SIZE") != "1"


def available_bytes(device: torch.device, own: int) -> int:
    """What a plan can count on, if `own` bytes of what is allocated now are among the things that it counts itself."""
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    taken = max(0, total - free - cached - own)
    rest = total - -(-taken // GRAIN) * GRAIN
    return rest - LIBRARIES - fragmentation(rest)


def available_host_bytes(own: int) -> int:
    """What one rank can count on of the host's memory, if `own` bytes there are its offloaded tensors already.

    A tenth is left to the script. The rest is rounded down to four binary digits, so that plans repeat.
    """
    share = max(1, (psutil.virtual_memory().available // local_ranks() + own) * 9 // 10)
    dropped = max(0, share.bit_length() - 4)
    return share >> dropped << dropped


def bytes_with_gradients(tensors: Sequence[Tensor]) -> int:
    """What these tensors and their gradients take on the GPU."""
    both = [*tensors, *(x.grad for x in tensors if x.is_leaf and x.grad is not None)]
    storages = (x.untyped_storage() for x in map(_torch.local_of, both) if x.is_cuda)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def within(hardware: Hardware, available: int) -> Hardware:
    """With a reserve that holds the default cap to the `available` bytes."""
    return replace(hardware, reserve=max(hardware.reserve, min(hardware.memory - available, hardware.memory - 1)))
