"""Scaled dot-product attention as one node, which picks the device's fused kernel when it runs.

q is (batch, heads, queries, d). k and v are (batch, kv_heads, keys, d), where kv_heads divides heads.
Results lie in memory as (batch, tokens, heads, d), which makes the usual transpose and reshape free.

A query sees a key if all three of these allow it:

    marks   integers of shape (batch or 1, queries, n) and (batch or 1, keys, n): each of the query's n is at least
            the key's. Padding, sliding windows and packed documents are all of this form.
    mask    four dims that broadcast to the scores; boolean (True: attend), or added to them
    causal  the key's index is at most the query's
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autopar.ops import flex, sdpa
from autopar.ops.sdpa import Gradients, token_major

BLOCK = 256
"""Where no kernel takes marks, this many queries at a time get their rows of the mask."""

_VISIBILITY = "Tensor? query_marks, Tensor? key_marks, Tensor? mask, bool causal, float scale"
_library = torch.library.Library("autopar", "FRAGMENT")
_library.define(f"attention(Tensor q, Tensor k, Tensor v, {_VISIBILITY}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_VISIBILITY})"
    " -> (Tensor, Tensor, Tensor)"
)
attention = torch.ops.autopar.attention.default
attention_backward = torch.ops.autopar.attention_backward.default

Marks = tuple[Tensor, Tensor]


def with_mark(marks: Marks | None, query: Tensor, key: Tensor) -> Marks:
    """One more condition. `query` and `key` are (batch or 1, tokens)."""
    if marks is None:
        return query[..., None], key[..., None]
    old_queries, old_keys = (old.unbind(-1) for old in marks)
    return _stacked(*old_queries, query), _stacked(*old_keys, key)


def _stacked(*marks: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*marks), -1)


def _marks(query_marks: Tensor, key_marks: Tensor, causal: bool) -> Marks:
    if not causal:
        return query_marks, key_marks
    query, key = (torch.arange(marks.size(1), device=marks.device)[None] for marks in (query_marks, key_marks))
    return with_mark((query_marks, key_marks), query, key)


def _forward(q: Tensor, k: Tensor, v: Tensor, *visibility: Any) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp of each query's scores."""
    query_marks, key_marks, mask, causal, scale = visibility
    if query_marks is None:
        return sdpa.forward(q, k, v, mask, causal, scale)
    marks = _marks(query_marks, key_marks, causal)
    if mask is None and flex.takes(q):
        out, lse = flex.forward(q, k, v, *marks, scale)
        return token_major(out), lse.contiguous()
    out, lse = _results(q)
    for rows, keys, visible in _blocks(*marks, mask):
        out[rows], lse[rows] = sdpa.forward(q[rows], k[keys], v[keys], visible, False, scale)
    return out, lse


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *visibility: Any) -> Gradients:
    query_marks, key_marks, mask, causal, scale = visibility
    if query_marks is None:
        return sdpa.backward(grad, q, k, v, out, lse, mask, causal, scale)
    marks = _marks(query_marks, key_marks, causal)
    if mask is None and flex.takes(q):
        dq, dk, dv = map(token_major, flex.backward(grad, q, k, v, *marks, scale))
        return dq, dk, dv
    dq, dk, dv = _empty(q, q.dtype), _empty(k, lse.dtype).zero_(), _empty(v, lse.dtype).zero_()
    for rows, keys, visible in _blocks(*marks, mask):
        parts = sdpa.backward(grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], visible, False, scale)
        dq[rows] = parts[0]
        dk[keys].add_(parts[1])
        dv[keys].add_(parts[2])
        del parts
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _blocks(query_marks: Tensor, key_marks: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor]]:
    """Indices of a block of queries and of the keys that they may see, and the mask between them."""
    for start in range(0, query_marks.size(1), BLOCK):
        rows, keys = slice(start, start + BLOCK), slice(None)
        if key_marks.is_cpu:  # elsewhere the host would have to wait for the answer
            seen = (key_marks <= query_marks[:, rows].amax(1, keepdim=True)).all(-1).any(0).nonzero()
            keys = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(1)
        pairs = zip(query_marks[:, None, rows, None].unbind(-1), key_marks[:, None, None, keys].unbind(-1), strict=True)
        visible = torch.ones((), dtype=torch.bool, device=key_marks.device)
        for query, key in pairs:
            visible = visible & (query >= key)
        if mask is not None:
            given = mask.expand(-1, -1, query_marks.size(1), key_marks.size(1))[:, :, rows, keys]
            visible = given & visible if mask.dtype == torch.bool else torch.where(visible, given, -torch.inf)
        yield (slice(None), slice(None), rows), (slice(None), slice(None), keys), visible


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(like.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)


def _results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty(q, q.dtype), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Gradients:
    return _empty(q, q.dtype), _empty(k, k.dtype), _empty(v, v.dtype)


_library.impl(attention, _forward, "CompositeExplicitAutograd")
_library.impl(attention_backward, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _results, lib=_library)
torch.library.register_fake(attention_backward, _gradients, lib=_library)
