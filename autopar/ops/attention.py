"""Scaled dot-product attention as one node, which picks the device's fused kernel when it runs.

q is (batch, heads, queries, d). k and v are (batch, kv_heads, keys, d), where kv_heads divides heads.
Results lie in memory as (batch, tokens, heads, d), which makes the usual transpose and reshape free.

A query sees a key if all three of these allow it:

    marks   integers of shape (batch or 1, queries, n) and (batch or 1, keys, n): each of the query's n is at least
            the key's. Padding, sliding windows and packed documents are all of this form.
    mask    four dims that broadcast to the scores; boolean (True: attend), or added to them
    causal  the key's index is at most the query's

`general_attention` also has dropout, from `draws`, a uniform sample for each query, and gives the mask a gradient.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from autopar.ops import autotune, sdpa, tiles, varlen
from autopar.ops.decoding import are_few, attend_few
from autopar.ops.defining import define
from autopar.ops.sdpa import Gradients, empty_token_major
from autopar.ops.tiles import Scoring

BLOCK = 256
"""Where no kernel takes marks, this many queries at a time get their rows of the mask."""

_VISIBILITY = "Tensor? query_marks, Tensor? key_marks, Tensor? mask, bool causal, float scale"

Marks = tuple[Tensor, Tensor]


def with_mark(marks: Marks | None, query: Tensor, key: Tensor) -> Marks:
    """The marks with one more condition, `query >= key`. Those two are (batch or 1, tokens)."""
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
    if are_few(q, k, *visibility):
        return attend_few(q, k, v, query_marks, key_marks, scale)  # type: ignore[no-any-return]
    if tiles.takes(q, scoring := Scoring(None, 0.0, *visibility)):

        def by_tiles(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            out, statistics = tiles.forward(q, k, v, scoring)
            return out, statistics.sum(-1)

        return _fastest(by_tiles, varlen.forward, (q, k, v), scoring)(q, k, v)  # type: ignore[no-any-return]
    out, lse = _results(q)
    for rows, keys, visible in _blocks(*_marks(query_marks, key_marks, causal), mask):
        out[rows], lse[rows] = sdpa.forward(q[rows], k[keys], v[keys], visible, False, scale)
    return out, lse


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *visibility: Any) -> Gradients:
    query_marks, key_marks, mask, causal, scale = visibility
    if query_marks is None:
        return sdpa.backward(grad, q, k, v, out, lse, mask, causal, scale)
    if tiles.takes(q, scoring := Scoring(None, 0.0, *visibility)):

        def by_tiles(*tensors: Tensor) -> Any:
            grad, q, k, v, out, lse = tensors
            return tiles.backward(grad, q, k, v, out, pad(lse[..., None], (0, 1)), scoring, False)[:3]

        tensors = grad, q, k, v, out, lse
        return _fastest(by_tiles, varlen.backward, tensors, scoring)(*tensors)  # type: ignore[no-any-return]
    dq, dk, dv = empty_token_major(q), *(empty_token_major(x, lse.dtype).zero_() for x in (k, v))
    for rows, keys, visible in _blocks(*_marks(query_marks, key_marks, causal), mask):
        parts = sdpa.backward(grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], visible, False, scale)
        dq[rows] = parts[0]
        dk[keys].add_(parts[1])
        dv[keys].add_(parts[2])
        del parts
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _fastest(by_tiles: Any, by_sequences: Any, tensors: tuple[Tensor, ...], scoring: Scoring) -> Callable[..., Any]:
    """The faster of the Triton kernel and, if the marks allow it, the variable-length one."""
    (q, k, v), kernels = tensors[:3] if len(tensors) == 3 else tensors[1:4], {"tiles": by_tiles}
    assert scoring.query_marks is not None and scoring.key_marks is not None
    calls = varlen.find(q, k, v, scoring.query_marks, scoring.key_marks, scoring.causal) if scoring.mask is None else ()
    if calls:
        kernels["variable-length flash"] = functools.partial(by_sequences, calls=calls, scale=scoring.scale)
    sizes = q.shape[:2], k.size(1), q.size(2).bit_length(), q.size(3)
    return autotune.fastest(
        (by_sequences.__name__, sizes, q.dtype, scoring.causal, len(calls)), kernels, lambda: tensors
    )


def _general_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    scoring = Scoring(*rest)
    return (tiles.forward if tiles.takes(q, scoring) else tiles.plain_forward)(q, k, v, scoring)


def _general_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, wanted: list[bool], *rest: Any
) -> tuple[Tensor, ...]:
    scoring = Scoring(*rest)
    backward = tiles.backward if tiles.takes(q, scoring) else tiles.plain_backward
    dq, dk, dv, dmask = backward(grad, q, k, v, out, statistics, scoring, wanted[3])
    return dq, dk, dv, q.new_empty(0) if dmask is None else dmask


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


def _results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return empty_token_major(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Gradients:
    return empty_token_major(q), empty_token_major(k), empty_token_major(v)


def _general_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out, lse = _results(q)
    return out, lse.new_empty(*lse.shape, 2)


def _general_gradients(*args: Any) -> tuple[Tensor, ...]:
    wanted, mask = args[6], Scoring(*args[7:]).mask
    return *_gradients(*args), mask.new_empty(mask.shape) if wanted[3] and mask is not None else args[0].new_empty(0)


_SAVED = "Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out"
attention = define(f"attention(Tensor q, Tensor k, Tensor v, {_VISIBILITY}) -> (Tensor, Tensor)", _forward, _results)
attention_backward = define(
    f"attention_backward({_SAVED}, Tensor lse, {_VISIBILITY}) -> (Tensor, Tensor, Tensor)", _backward, _gradients
)
general_attention = define(
    f"general_attention(Tensor q, Tensor k, Tensor v, Tensor? draws, float dropout, {_VISIBILITY}) -> (Tensor, Tensor)",
    _general_forward,
    _general_results,
)
general_attention_backward = define(
    f"general_attention_backward({_SAVED}, Tensor statistics, bool[4] output_mask, Tensor? draws, float dropout,"
    f" {_VISIBILITY}) -> (Tensor, Tensor, Tensor, Tensor)",
    _general_backward,
    _general_gradients,
)
