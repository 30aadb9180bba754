"""Elementwise work on shares of which some are offloaded: on the CPU, and a piece at a time."""

import functools
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.offload.tier import Slab, pieces
from autopar.runtime.parameters.shards import Share


def in_pieces(shares: Sequence[Share], written: Collection[Share]) -> Iterator[tuple[int, int, list[Tensor]]]:
    """The bounds of each piece, and the shares' elements between them. The next is read while the caller works."""
    held = [x.held if isinstance(x.held, Slab) else x.held.detach().view(-1) for x in shares]

    def mapped(bounds: tuple[int, int]) -> list[Tensor | None]:
        return [x.flat(*bounds) if isinstance(x, Slab) else None for x in held]

    spans = list(pieces(shares[0].count))
    ready = mapped(spans[0])
    for index, (start, stop) in enumerate(spans):
        coming = _reader().submit(mapped, spans[index + 1]) if index + 1 < len(spans) else None
        with _torch.clean_slate():
            own = {i: x[start:stop] for i, x in enumerate(held) if isinstance(x, Tensor)}
            parts = [own[i].cpu() if part is None else part for i, part in enumerate(ready)]
        yield start, stop, parts
        with torch.no_grad():
            for i in (i for i, part in own.items() if shares[i] in written and not part.is_cpu):
                own[i].copy_(parts[i])
        parts.clear()
        ready = coming.result() if coming else []


@functools.cache
def _reader() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "autopar-stream")
