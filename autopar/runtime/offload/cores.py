"""The threads with which the host works on offloaded tensors."""

import contextlib
from collections.abc import Iterator

import torch

from autopar.ir.node import host_threads


@contextlib.contextmanager
def using_the_hosts_cores(device: torch.device) -> Iterator[None]:
    """torchrun leaves each rank one thread, which steps Adam at a fraction of the memory's speed."""
    before = torch.get_num_threads()
    if device.type == "cpu" or before >= host_threads():
        yield
        return
    torch.set_num_threads(host_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)
