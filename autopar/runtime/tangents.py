"""What the ranks check before a backward pass: that it is the same call's, with the same gradients from outside.

Under `batch="global"` every rank computes the whole loss. If a head or a label differs between them, so does the
gradient of the model's output, and weights that are replicated would drift apart.
"""

import functools
import math
import struct
import zlib
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.ir.layout import Layout
from autopar.runtime.arriving import Arriving
from autopar.runtime.boundary import to_layout

ELEMENTS = 2**20
"""Of a larger gradient, evenly spaced rows with about this many elements are compared."""
TOLERANCE = 1e-2
"""Of the sketch's size. A GPU's atomic additions let equal computations differ by rounding."""
_WAITING = -1
_NOT_READY = (_WAITING, 0, 0, 0)
_OF_WHOLE = "_autopar_sketch"


class TangentCheck:
    """The ranks compare a *sketch* of the gradients: a few fixed projections of them.

    A GPU's sketch is compared at the first backward pass by which it has arrived. The host waits only for the first.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[int, Arriving]] = deque()
        self._has_waited = False

    def agree(
        self, tangents: Sequence[Tensor | None], is_split: Sequence[bool], number: int, world: World
    ) -> list[int]:
        """The outputs that have a gradient on any rank, as a rank's loss may leave one out for its own rows.

        Of an output that `is_split`, a rank has only its own rows. `number` names the call.
        """
        given = [port for port, tangent in enumerate(tangents) if tangent is not None]
        own: Sequence[int] = _NOT_READY
        if world.control_group is not None and not world.has_own_rows:
            pairs = [(x, is_part) for x, is_part in zip(tangents, is_split, strict=True) if x is not None]
            parts = (vars(x).get(_OF_WHOLE) if is_part else _projected(x) for x, is_part in pairs)
            own = self._ready([part for part in parts if part is not None], world)
        ports = zlib.crc32(repr(given).encode())
        numbers, sums, counts, *sketches = world.sync("running backward", number, ports, *own)
        if numbers.differs:
            raise UsageError(f"the ranks run backward through different calls of the model. By rank: {list(numbers)}")
        if sums.differs and not world.has_own_rows:
            self._pending.clear()
            raise UsageError("the ranks' losses use different outputs of the model. Each must compute the same loss.")
        if _WAITING not in counts.distinct:
            if self._pending:
                self._pending.popleft()
            if not counts.differs and any(column.differs for column in sketches):
                _compare([list(map(_from_bits, sketch)) for sketch in zip(*sketches, strict=True)])
        return sorted(set().union(*world.gather(given))) if sums.differs else given

    def _ready(self, parts: Sequence[Tensor], world: World) -> Sequence[int]:
        """Of the oldest sketch, once it is on the host: how many gradients it covers, and its numbers."""
        with _torch.without_dispatch_modes():
            count, sketch = len(parts), _combined(parts) if parts else torch.zeros(3, device=world.device)
            if sketch.is_cuda:
                self._pending.append((count, Arriving(sketch)))
                count, oldest = self._pending[0]
                if self._has_waited and not oldest.has_arrived:
                    return _NOT_READY
                sketch, self._has_waited = oldest.wait(), True
            return count, *map(_to_bits, sketch.tolist())


def own_rows(whole: Tensor, layout: Layout, world: World) -> Tensor:
    """This rank's part of a whole gradient of an output that is split. It carries the whole's sketch to the check."""
    part = to_layout(whole, layout, world)
    vars(part)[_OF_WHOLE] = _projected(whole)
    return part


def _combined(parts: Sequence[Tensor]) -> Tensor:
    """Each gradient counts the same, whatever its scale."""
    if len(parts) == 1:
        return parts[0]
    table = torch.stack(list(parts))
    sizes: Tensor = table.norm(dim=1, keepdim=True).clamp(min=torch.finfo(table.dtype).tiny)
    return (table / sizes).sum(0) * sizes.sum()


def _projected(x: Tensor) -> Tensor:
    """A gradient's sketch, of three numbers."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    if x.numel() == 1:
        return x.reshape(1).float().expand(3)
    if x.numel() > ELEMENTS:
        for dim in reversed(range(x.ndim - 1)):
            x = x[(slice(None),) * dim + (slice(None, None, max(1, x.numel() // ELEMENTS)),)]
    rows = x.reshape(math.prod(x.shape[:-1]), x.size(-1)).float()
    with _torch.without_autocast():
        return (rows @ _weights(rows.size(1), x.device) * _weights(rows.size(0), x.device).flip(1)).sum(0)


@functools.lru_cache(maxsize=64)
def _weights(count: int, device: torch.device) -> Tensor:
    """Three columns of numbers that look random, and are the same on all ranks."""
    with _torch.without_dispatch_modes():
        return (torch.arange(1, 3 * count + 1, dtype=torch.float64, device=device) ** 2).cos().float().view(count, 3)


def _compare(sketches: Sequence[Sequence[float]]) -> None:
    """Sketches that are not finite pass: a `GradScaler` skips that step."""
    for rank, sketch in enumerate(sketches):
        if math.dist(sketch, sketches[0]) > TOLERANCE * max(math.hypot(*sketch), math.hypot(*sketches[0])):
            raise UsageError(
                f"the gradient of the model's output differs between ranks 0 and {rank}, so their losses do. Every rank"
                " must have the same labels, and the same weights in any module outside the compiled one. Build such a"
                " module after `compile` or from one seed, or make it a part of the model."
            )


def _to_bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _from_bits(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])
