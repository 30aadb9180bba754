"""Flash attention with what PyTorch's kernels lack: marks, soft caps, finite fills, and a broadcast bias's gradient.

autopar/ops/attention.py and scoring.py define those. This module picks the tiles and launches the kernels of flash.py.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from autopar_kernels.dots import precision_for
from autopar_kernels.flash import forward_kernel, keys_kernel, queries_kernel

MAX_STRIDE = 2**22
"""Up to this, offsets inside a block of tokens fit in 32 bits."""


@dataclass(frozen=True)
class Sight:
    """Which keys a query sees."""

    causal: bool = False
    marks: tuple[Tensor, Tensor] | None = None
    mask: Tensor | None = None
    """Boolean, with four dims that broadcast to the scores."""
    spans: tuple[Tensor, Tensor] | None = None
    """With marks or a mask. First (batch, tiles of queries, 4) in int32: the range of keys that a tile may see, and one
    of which it sees all. Then the same for each tile of keys. A tile here is 128 tokens, which each block divides."""


@dataclass(frozen=True)
class Fill:
    """What becomes of the scores of the keys that a query does not see."""

    value: float
    replaces: str
    floor: Tensor
    """A top score of at most this is low."""


@dataclass(frozen=True)
class Scoring:
    """How scores come from q and k, and weights from scores."""

    scale: float
    sight: Sight = Sight()
    cap: float = 0.0
    bias: Tensor | None = None
    """Four dims that broadcast to the scores."""
    fill: Fill | None = None
    safe: bool = True
    """Whether a query whose scores are all -inf gives zeros."""
    draws: Tensor | None = None
    """For dropout: a float32 sample from [0, 1) for each query, of shape (batch, heads, queries)."""
    dropout: float = 0.0


Results = tuple[Tensor, Tensor, Tensor]
"""The output, each query's top score, and the log of its sum below that."""


def forward(results: Results, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
    """Fills the results, of which the statistics are contiguous."""
    (q, k, v), (out, *statistics) = map(_compact, (q, k, v)), results
    tensors = *_strided(q, k, v, out), *statistics, *_spans(scoring.sight, 0, q)
    _launch(forward_kernel, q.shape[:3], tensors, q, k, scoring, scoring.safe)


def backward(
    gradients: tuple[Tensor, Tensor, Tensor, Tensor | None],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    results: Results,
    scoring: Scoring,
) -> None:
    """Fills the gradients of q, k and v, and adds to that of the bias, in float32, if there is one."""
    (dq, dk, dv, dbias), (out, *statistics) = gradients, results
    grad, q, k, v, out = map(_compact, (grad, q, k, v, out))
    # The first kernel leaves the second two numbers for each query, and for each row the range of its low queries.
    low = q if scoring.fill is None else q.new_zeros(len(q), 2, dtype=torch.int32)
    rows = *(x.contiguous() for x in statistics), *(q.new_empty(q.shape[:3], dtype=torch.float32) for _ in "ab"), low
    filled = _strided(dq, dq if dbias is None else dbias.expand(*q.shape[:3], k.size(2)))
    tensors = (*_strided(q, k, v, out, grad), *rows, *filled, *_spans(scoring.sight, 0, q))
    _launch(queries_kernel, q.shape[:3], tensors, q, k, scoring, dbias is not None)
    tensors = (*_strided(q, k, v, grad), *rows, *_strided(dk, dv), *_spans(scoring.sight, 1, q))
    for parts in [(True, False), (False, True)] if _is_crowded(q, scoring) else [(True, True)]:
        _launch(keys_kernel, k.shape[:3], tensors, q, k, scoring, *parts)


class Tiling(NamedTuple):
    own: int
    other: int
    """Tokens in a program's block, and in each tile of the other side."""
    warps: int
    stages: int


HOPPER = {
    forward_kernel: {64: Tiling(64, 64, 4, 2), 128: Tiling(64, 64, 4, 3), 256: Tiling(128, 32, 8, 3)},
    queries_kernel: {64: Tiling(64, 64, 4, 2), 128: Tiling(64, 64, 4, 2), 256: Tiling(128, 32, 8, 2)},
    keys_kernel: {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 32, 4, 3), 256: Tiling(128, 32, 8, 2)},
}
"""For 16-bit heads of up to these widths. Its matrix instructions need 64 own tokens for each four warps.

Those up to 128 were the fastest of twelve on an H100, for causal attention within documents of 1,400 tokens.
"""


def tiling(kernel: Any, padded: int, q: Tensor, scoring: Scoring) -> Tiling:
    """Other GPUs get blocks that fit the smallest shared memory."""
    if q.element_size() == 2 and _is_hopper(q):
        found = HOPPER[kernel][max(64, padded)]
    elif q.element_size() == 4:
        found = Tiling(64 if padded <= 64 else 32 if padded <= 128 else 16, 32 if padded <= 128 else 16, 4, 2)
    else:
        row_bytes, held = padded * q.element_size(), 1 if kernel is forward_kernel else 2
        own, other = max(16, min(128, 2**15 // (row_bytes * held))), max(16, min(64, 2**14 // row_bytes))
        found = Tiling(own, other, 8 if own * padded >= 2**13 else 4, 3 if row_bytes <= 256 else 2)
    is_heavy = scoring.bias is not None or scoring.sight.mask is not None
    is_heavy |= bool(scoring.cap) and padded == 256 and kernel is not forward_kernel
    return found._replace(other=max(16, found.other // 2)) if is_heavy else found


def _is_crowded(q: Tensor, scoring: Scoring) -> bool:
    """Whether the registers cannot hold the gradients of both keys and values. Each then takes a launch."""
    has_more = bool(scoring.cap) or scoring.draws is not None or scoring.bias is not None
    return q.size(3) > (64 if has_more else 128)


def _is_hopper(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9


def _launch(
    kernel: Any, owned: torch.Size, tensors: tuple[Any, ...], q: Tensor, k: Tensor, scoring: Scoring, *more: bool
) -> None:
    """One program for each block of the `owned` tokens. No tuple holds another, as Triton 3.6 loses a 1 in those."""
    (batch, heads, queries, width), keys, sight, fill = q.shape, k.size(2), scoring.sight, scoring.fill
    own, other, warps, stages = tiling(kernel, padded := max(16, triton.next_power_of_2(width)), q, scoring)
    marks = [x.expand(batch, -1, -1) for x in sight.marks] if sight.marks else [q[0], q[0]]
    mask = q if sight.mask is None else sight.mask.view(torch.uint8).expand(batch, heads, queries, keys)
    bias = q if scoring.bias is None else scoring.bias.expand(batch, heads, queries, keys)
    draws = q if scoring.draws is None else scoring.draws.contiguous()
    has_bias, precision = scoring.bias is not None, precision_for(q, "tf32x3")  # as torch's own kernel multiplies
    arguments = (
        *(*tensors, *_strided(*marks, mask, bias), draws, fill.floor if fill else q),
        *(heads, heads // k.size(1), queries, keys),
        *(scoring.scale, scoring.cap, fill.value if fill else 0.0, scoring.dropout),
        *(marks[1].size(2) if sight.marks else 0, sight.mask is not None, sight.causal, has_bias, bool(scoring.cap)),
        *(fill.replaces if fill else "", has_bias or fill is not None, scoring.draws is not None, precision),
        *(width, padded, own, other),
    )
    with torch.cuda.device_of(q):
        kernel[(owned[0] * owned[1] * triton.cdiv(owned[2], own),)](
            *arguments, *more, num_warps=warps, num_stages=stages
        )


def _compact(x: Tensor) -> Tensor:
    return x if max(x.stride()[2:]) <= MAX_STRIDE else x.contiguous()


def _strided(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(item for x in tensors for item in (x, x.stride()))


def _spans(sight: Sight, side: int, q: Tensor) -> tuple[Tensor, int]:
    if sight.spans is None:
        return q, 0
    spans = sight.spans[side]
    return spans, spans.stride(0) if len(spans) > 1 else 0
