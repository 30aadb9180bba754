"""Decoding: appending to a cache in place, and the attention of a few queries."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar.errors import CaptureError
from autopar.ops import autotune, prepared, sdpa
from autopar.ops.defining import define

FEW_QUERIES = 16
WORTH_A_CALL = 128
"""On a CPU, each row attends by itself if that saves reading this many positions a row."""


def _only_in_a_graph(*_: Any) -> NoReturn:
    raise CaptureError("the part of the model that uses its cache runs in plain PyTorch")


# Writes the last entries of `new`, along dim 2, to these slots of the cache, and returns the cache, or else `new`.
# To the planner it is pure. Writing the same again changes nothing, and the cache is never converted.
appended = define(
    "appended(Tensor cache, Tensor new, Tensor slots, bool returns_cache) -> Tensor",
    _only_in_a_graph,
    lambda cache, new, _slots, returns_cache: (
        cache.new_empty(cache.shape) if returns_cache else new.new_empty(new.shape)
    ),
)


def are_few(q: Tensor, k: Tensor, *visibility: Any) -> bool:
    """Whether these arguments of `attention` are a few queries against a cache, with marks alone."""
    query_marks, _, mask, causal, _ = visibility
    has_marks = query_marks is not None and mask is None and not causal
    return has_marks and k.numel() > 0 and 0 < q.size(2) <= min(FEW_QUERIES, k.size(2) // 4)


def attend_few(q: Tensor, k: Tensor, v: Tensor, query_marks: Tensor, key_marks: Tensor, scale: float) -> Any:
    """As `attention`, for a few queries. A cache's empty slots are not read, nor are those of finished rows."""
    if not autotune.on_gpu(q):
        parts = [
            _by_torch(q[rows], k[rows, :, keys], v[rows, :, keys], bias, scale)
            for rows, keys, bias in prepared.once(_parts, query_marks, key_marks, q.dtype)
        ]
        if len(parts) == 1:
            return parts[0]
        out, lse = map(torch.cat, zip(*parts, strict=True))
        return sdpa.token_major(out), lse
    visible, bias = prepared.once(_visible, query_marks, key_marks, q.dtype)
    kernels = {
        "torch's attention": lambda q, k, v: _by_torch(q, k, v, bias, scale),
        "the decoding kernel": lambda q, k, v: _by_triton(q, k, v, visible, scale),
    }
    key = ("decoding", q.shape, k.size(1), k.size(2).bit_length(), q.dtype)
    return autotune.fastest(key, kernels, lambda: (q, k, v))(q, k, v)


def _visible(query_marks: Tensor, key_marks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Any]:
    """Which keys each row's queries see, and the same as a bias."""
    visible = (key_marks[:, None] <= query_marks[:, :, None]).all(-1)
    return visible, sdpa.additive(visible[:, None], dtype)


def _parts(query_marks: Tensor, key_marks: Tensor, dtype: torch.dtype) -> list[tuple[slice, slice, Tensor | None]]:
    """Rows, the keys that they may see, and a bias if they do not see all of those. The host reads the marks."""
    visible, bias = _visible(query_marks, key_marks, dtype)
    seen = visible.any(1).byte()
    starts, ends = seen.argmax(1).tolist(), (seen.size(1) - seen.flip(1).argmax(1)).tolist()
    parts = [(slice(None), slice(min(starts), max(ends)))]
    if len(seen) * (max(ends) - min(starts) - WORTH_A_CALL) > sum(ends) - sum(starts):
        parts = [(slice(row, row + 1), slice(*keys)) for row, keys in enumerate(zip(starts, ends, strict=True))]
    return [(rows, keys, None if visible[rows, :, keys].all() else bias[rows, :, :, keys]) for rows, keys in parts]


def _by_torch(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """With one query, the heads of a group stand in for queries, so that their keys are read once."""
    grouped = q.reshape(len(q), k.size(1), -1, q.size(3)) if q.size(2) == 1 else q
    out, lse = sdpa.forward(grouped, k, v, bias, False, scale)
    return out.reshape(q.shape), lse.reshape(q.shape[:3])


def _by_triton(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    from autopar_kernels.decoding import attend

    out, lse = attend(q, k, v, visible, scale)
    return sdpa.token_major(out), lse
