"""Checksums of tensors, in which every bit counts. Of a tensor on a GPU, only a short digest travels to the host."""

import functools
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops.raw import bytes_of
from autopar.runtime.parameters.tensors import Spread

ROW = 2**12
"""So many 32-bit words fold into one number."""
CHUNK = 2**22
"""Bytes that are folded at a time. That takes up to five times as many of the device's memory."""
PIECE = 2**18
"""Bytes that the host copies at a time. NumPy must not see the tensor itself, which could then never be resized."""


def checksum_of(tensors: Iterable[Tensor]) -> int:
    """Of those that are dense and whole. It waits for any that lie on a GPU."""
    checksum = 0
    with _torch.without_dispatch_modes(), _torch.without_function_modes():
        for x in tensors:
            if not (isinstance(x, Spread) or x.is_meta) and x.layout == torch.strided:
                for piece in (_bytes(x) if x.is_cpu else digest(x).cpu()).split(PIECE):
                    checksum = zlib.crc32(piece.clone().numpy().data, checksum)
    return checksum


def digest(tensor: Tensor) -> Tensor:
    """Bytes on the tensor's device, about a 2,000th as many. It does not wait for the device.

    Each row of words is multiplied by fixed random weights and summed, modulo 2**64, so the order of the sum does not
    matter. Two rows that differ give the same number with a chance of about 2**-32 at most.
    """
    data = _bytes(tensor)
    cut = len(data) - len(data) % (4 * ROW)
    parts = []
    for start in range(0, cut, CHUNK):
        chunk = data[start : min(start + CHUNK, cut)]
        words = (chunk.clone() if chunk.storage_offset() % 4 else chunk).view(torch.int32).view(-1, ROW)
        parts.append((words * _weights(data.device)).sum(1).view(torch.uint8))
    return torch.cat([*parts, data[cut:]])


def _bytes(tensor: Tensor) -> Tensor:
    return bytes_of(tensor.detach().resolve_conj().resolve_neg())


@functools.cache
def _weights(device: torch.device) -> Tensor:
    weights = torch.randint(-(2**63), 2**63 - 1, (ROW,), generator=torch.Generator().manual_seed(0), device="cpu")
    return weights.to(device)
