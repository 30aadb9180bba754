"""Pinned host memory in exact sizes.

torch rounds each pinned allocation up to a power of two, so a weight of 130 MiB takes 256. This pool asks it only for
powers of two, and packs tensors into them.
"""

import weakref

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.offload.space import Space

_APART = 2**48
"""Between the blocks' addresses in the `Space`, so that no range spans two."""
_PACKED = 32
"""A new block holds up to so many tensors like the one that it is made for. Less than one's room is left over."""


class PinnedPool:
    """A pool of pinned host memory.

    Blocks are kept, as pinning takes far longer than a copy. A CPU's are ordinary memory.
    """

    def __init__(self, device: torch.device) -> None:
        self.blocks: list[Tensor] = []
        self.expected = 0
        """Bytes that the pool is likely to grow to. Blocks get smaller as it nears that."""
        self._pins, self._space = device.type == "cuda", Space(self._grow)

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor with a storage of its own. Its memory is reused once it and its views are gone."""
        size = max(1, count) * dtype.itemsize
        block, start = divmod(address := self._space.take(size), _APART)
        with _torch.clean_slate():
            window = self.blocks[block].numpy()[start : start + size]
            weakref.finalize(window, self._space.add, address, size).atexit = False
            return torch.frombuffer(window, dtype=dtype)[:count]

    def _grow(self, size: int) -> None:
        wanted = min(max(self.expected - self.size, self.size // 16, 1), _PACKED * size)
        length = max(2 ** (size - 1).bit_length(), 2 ** (wanted.bit_length() - 1))
        with _torch.clean_slate():
            self.blocks.append(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=self._pins))
        self._space.add((len(self.blocks) - 1) * _APART, length)
