"""Scaled dot-product attention as one node, which picks the device's fused kernel when it runs.

q is (batch, heads, queries, d). k and v are (batch, kv_heads, keys, d), where kv_heads divides heads.
Results lie in memory as (batch, tokens, heads, d), which makes the usual transpose and reshape free.

A query sees a key if all three of these allow it:

    marks   integers of shape (batch or 1, queries, n) and (batch or 1, keys, n): each of the query's n is at least
            the key's. Padding, sliding windows and packed documents are all of this form.
    mask    four dims that broadcast to the scores; boolean (True: attend), or added to them
    causal  the key's index is at most the query's

`general_attention` has all of `Scoring` besides: a learned bias, dropout, a soft cap, and a finite fill for the keys
that a query does not see. In place of the log-sum-exp it returns each query's top score and the log of its sum below
that, as the sum of the two would lose the second where a fill hides a whole row.

`window`, unless it is 0, is the most keys that the marks let a query see. Only the cost model reads it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.ops import autotune, query_blocks, sdpa, tiles, varlen
from autopar.ops.decoding import FEW_QUERIES, are_few, attend_few
from autopar.ops.defining import define
from autopar.ops.query_blocks import Results, empty_results
from autopar.ops.scoring import Scoring, seeing
from autopar.ops.sdpa import Gradients, empty_token_major

_VISIBILITY = "Tensor? query_marks, Tensor? key_marks, Tensor? mask, bool causal, float scale, *, int window=0"
_SCORING = f"Tensor? bias, Tensor? draws, float dropout, float cap, float fill, str replaces, bool safe, {_VISIBILITY}"


def _forward(q: Tensor, k: Tensor, v: Tensor, *visibility: Any, **_: Any) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp of each query's scores."""
    query_marks, key_marks, mask, causal, scale = visibility
    if query_marks is None:
        return sdpa.forward(q, k, v, mask, causal, scale)
    if are_few(q, k, *visibility):
        return attend_few(q, k, v, query_marks, key_marks, scale)  # type: ignore[no-any-return]
    scoring = seeing(*visibility)

    def by(way: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, top, log_total = way.forward(q, k, v, scoring)
        return out, top.add_(log_total)

    if not tiles.takes(q, scoring):
        return by(query_blocks, q, k, v)
    return _fastest(functools.partial(by, tiles), varlen.forward, (q, k, v), scoring)(q, k, v)  # type: ignore[no-any-return]


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *visibility: Any, **_: Any
) -> Gradients:
    query_marks, _key_marks, mask, causal, scale = visibility
    if query_marks is None:
        return sdpa.backward(grad, q, k, v, out, lse, mask, causal, scale)
    scoring, tensors = seeing(*visibility), (grad, q, k, v, out, lse)

    def by(way: Any, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        return way.backward(grad, q, k, v, (out, lse, torch.zeros_like(lse)), scoring, False)[:3]  # type: ignore[no-any-return]

    if not tiles.takes(q, scoring):
        return by(query_blocks, *tensors)
    return _fastest(functools.partial(by, tiles), varlen.backward, tensors, scoring)(*tensors)  # type: ignore[no-any-return]


def _fastest(by_tiles: Any, by_sequences: Any, tensors: tuple[Tensor, ...], scoring: Scoring) -> Callable[..., Any]:
    """The faster of the Triton kernel and, if the marks allow it, the variable-length one."""
    (q, k, v), kernels = tensors[:3] if len(tensors) == 3 else tensors[1:4], {"tiles": by_tiles}
    assert scoring.marks is not None
    calls = varlen.find(q, k, v, *scoring.marks, scoring.causal) if scoring.mask is None else ()
    if calls:
        kernels["variable-length flash"] = functools.partial(by_sequences, calls=calls, scale=scoring.scale)
    sizes = q.shape[:2], k.size(1), q.size(2).bit_length(), q.size(3)
    return autotune.fastest(
        (by_sequences.__name__, sizes, q.dtype, scoring.causal, len(calls)), kernels, lambda: tensors
    )


def _general_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Results:
    scoring = Scoring(*rest)
    if not tiles.takes(q, scoring):
        return query_blocks.forward(q, k, v, scoring)
    if q.size(2) > FEW_QUERIES:
        return tiles.forward(q, k, v, scoring)
    key = ("few queries", q.shape, k.size(1), k.size(2).bit_length(), tiles.form_of(q, scoring))
    kernels = {"plain attention": query_blocks.forward, "tiles": tiles.forward}
    outputs = {name: lambda *args, way=way: way(*args)[0] for name, way in kernels.items()}
    return kernels[autotune.name_of_fastest(key, outputs, lambda: (q, k, v, scoring))](q, k, v, scoring)


def _general_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> tuple[Tensor, ...]:
    out, top, log_total, wanted, scoring = *rest[:4], Scoring(*rest[4:])
    backward = tiles.backward if tiles.takes(q, scoring) else query_blocks.backward
    dq, dk, dv, dbias = backward(grad, q, k, v, (out, top, log_total), scoring, wanted[3])
    return dq, dk, dv, q.new_empty(0) if dbias is None else dbias


def _gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> Gradients:
    return empty_token_major(q), empty_token_major(k), empty_token_major(v)


def _general_gradients(*args: Any, **_: object) -> tuple[Tensor, ...]:
    wanted, bias = args[7:9]
    return *_gradients(*args), bias.new_empty(bias.shape) if wanted[3] and bias is not None else args[0].new_empty(0)


_SAVED = "Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out"
attention = define(
    f"attention(Tensor q, Tensor k, Tensor v, {_VISIBILITY}) -> (Tensor, Tensor)",
    _forward,
    lambda q, *_, **__: empty_results(q)[:2],
)
attention_backward = define(
    f"attention_backward({_SAVED}, Tensor lse, {_VISIBILITY}) -> (Tensor, Tensor, Tensor)", _backward, _gradients
)
general_attention = define(
    f"general_attention(Tensor q, Tensor k, Tensor v, {_SCORING}) -> (Tensor, Tensor, Tensor)",
    _general_forward,
    lambda q, *_, **__: empty_results(q),
)
general_attention_backward = define(
    f"general_attention_backward({_SAVED}, Tensor top, Tensor log_total, bool[4] output_mask, {_SCORING})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _general_backward,
    _general_gradients,
)
