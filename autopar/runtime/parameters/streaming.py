"""Elementwise work on shares of which some are offloaded: on the CPU, and a piece at a time."""

import functools
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.offload.background import started
from autopar.runtime.offload.cores import using_the_hosts_cores
from autopar.runtime.offload.tier import Slab, pieces
from autopar.runtime.parameters.shards import Share


def in_pieces(shares: Sequence[Share], written: Collection[Share]) -> Iterator[tuple[int, int, list[Tensor]]]:
    """The bounds of each piece, and the shares' elements between them. The next is read while the caller works."""
    held = [x.held if isinstance(x.held, Slab) else x.held.detach().view(-1) for x in shares]
    device = next((x.device for x in shares if x.device.type != "cpu"), shares[0].device)
    module, resident = torch.get_device_module(device), {i: x for i, x in enumerate(held) if isinstance(x, Tensor)}

    def mapped(start: int, stop: int) -> dict[int, Tensor]:
        return {i: x.flat(start, stop) for i, x in enumerate(held) if isinstance(x, Slab)}

    def copied(start: int, stop: int) -> tuple[dict[int, Tensor], Any]:
        """Pinned copies of a GPU's tensors, and the event after them."""
        with _torch.clean_slate():
            parts = {i: x[start:stop].to("cpu", non_blocking=True) for i, x in resident.items()}
        (done := module.Event()).record(module.current_stream(device))
        return parts, done

    spans = list(pieces(shares[0].count))
    offloaded, (own, done) = mapped(*spans[0]), copied(*spans[0])
    with using_the_hosts_cores(device):
        for (start, stop), following in zip_longest(spans, spans[1:]):
            parts = [own[i] if i in own else offloaded[i] for i in range(len(held))]
            done.synchronize()
            if following:
                coming, (own, done) = started(_reader(), mapped, *following), copied(*following)
            yield start, stop, parts
            with _torch.clean_slate():
                for i in (i for i, x in resident.items() if shares[i] in written and not x.is_cpu):
                    resident[i][start:stop].copy_(parts[i], non_blocking=True)
            parts.clear()
            offloaded = coming() if following else {}


@functools.cache
def _reader() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "autopar-stream")
