"""Flash attention with what PyTorch's kernels lack: marks, dropout by position, and a gradient for a broadcast bias.

autopar/ops/attention.py defines marks. The scores exist only tile by tile. Backward takes two kernels, one that owns a
tile of queries and one that owns a tile of keys, so that only the bias's gradient needs atomics.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128
"""Spans are given for this many tokens at a time. Every block size divides it."""


@triton.jit
def _pointers(x, strides, batch, head, rows, columns):
    return x + batch * strides[0] + head * strides[1] + rows[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.jit
def _load(x, strides, batch, head, rows, count, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    inside = (rows[:, None] < count) & (columns[None, :] < width)
    return tl.load(_pointers(x, strides, batch, head, rows, columns), mask=inside, other=0.0)


@triton.jit
def _store(values, x, strides, batch, head, rows, count, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    inside = (rows[:, None] < count) & (columns[None, :] < width)
    tl.store(_pointers(x, strides, batch, head, rows, columns), values.to(x.dtype.element_ty), mask=inside)


@triton.jit
def _dot(a, b, PRECISION: tl.constexpr):
    """`a` is rounded to the dtype of `b`."""
    if PRECISION == "widened":
        return tl.dot(a.to(tl.float32), b.to(tl.float32))
    else:  # noqa: RET505 (Triton would compile both)
        return tl.dot(a.to(b.dtype), b, input_precision=PRECISION)


@triton.jit
def _span(spans, stride, batch, start, count, MARKS: tl.constexpr):
    """The tokens on the other side that the block at `start` may meet."""
    first, last = start * 0, start * 0 + count
    if MARKS:
        at = spans + batch * stride + start // 128 * 2
        first, last = tl.load(at), tl.minimum(tl.load(at + 1), last)
    return first, last


@triton.jit
def _scores(
    q, k, batch, head, rows, columns, queries, keys, scale,
    query_marks, query_strides, key_marks, key_strides, bias, bias_strides,
    MARKS: tl.constexpr, BIAS: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A tile of scores, with -inf where a query does not see a key."""
    scores = _dot(q, tl.trans(k), PRECISION) * scale
    visible = (rows[:, None] < queries) & (columns[None, :] < keys)
    if BIAS:
        pointers = _pointers(bias, bias_strides, batch, head, rows, columns)
        scores += tl.load(pointers, mask=visible, other=0.0).to(tl.float32)
    if CAUSAL:
        visible &= rows[:, None] >= columns[None, :]
    for mark in tl.static_range(MARKS):
        own = query_marks + batch * query_strides[0] + rows * query_strides[1] + mark * query_strides[2]
        other = key_marks + batch * key_strides[0] + columns * key_strides[1] + mark * key_strides[2]
        visible &= tl.load(own, mask=rows < queries)[:, None] >= tl.load(other, mask=columns < keys)[None, :]
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _mix(x):
    """As in autopar/ops/hashing.py."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _kept(draws, at, rows, columns, queries, dropout):
    """A tile of the factors that dropout multiplies the weights by."""
    row_keys = _mix((tl.load(draws + at + rows, mask=rows < queries, other=0.0) * 16777216).to(tl.uint32))
    column_keys = _mix((columns + 16777216).to(tl.uint32))
    samples = (_mix(row_keys[:, None] ^ column_keys[None, :]) >> 8).to(tl.float32) / 16777216
    return tl.where(samples >= dropout, 1 / (1 - dropout), 0.0)


@triton.jit
def _weights(scores, statistics, at, rows, queries):
    top = tl.load(statistics + (at + rows) * 2, mask=rows < queries, other=0.0)
    log_total = tl.load(statistics + (at + rows) * 2 + 1, mask=rows < queries, other=0.0)
    return tl.exp(scores - top[:, None] - log_total[:, None])


@triton.jit
def _place(heads, count, BLOCK: tl.constexpr):
    """This program's batch row, head and first token."""
    program, blocks = tl.program_id(0), tl.cdiv(count, BLOCK)
    return (program // blocks // heads).to(tl.int64), (program // blocks % heads).to(tl.int64), program % blocks * BLOCK


@triton.jit
def forward_kernel(
    q, q_strides, k, k_strides, v, v_strides, out, out_strides, statistics, spans, spans_stride,
    query_marks, query_strides, key_marks, key_strides, bias, bias_strides, draws,
    heads, group, queries, keys, width, scale, dropout,
    MARKS: tl.constexpr, BIAS: tl.constexpr, CAUSAL: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    batch, head, start = _place(heads, queries, OWN)
    rows, at = (start + tl.arange(0, OWN)).to(tl.int64), (batch * heads + head) * queries
    own = _load(q, q_strides, batch, head, rows, queries, width, WIDTH)
    first, last = _span(spans, spans_stride, batch, start, keys, MARKS)
    if CAUSAL:
        last = tl.minimum(last, start + OWN)
    top = tl.full([OWN], -3.4028234663852886e38, tl.float32)  # finite, so that a tile of -inf adds zero and not NaN
    total, result = tl.zeros([OWN], tl.float32), tl.zeros([OWN, WIDTH], tl.float32)
    for offset in range(first, last, OTHER):
        columns = (offset + tl.arange(0, OTHER)).to(tl.int64)
        scores = _scores(
            own, _load(k, k_strides, batch, head // group, columns, keys, width, WIDTH),
            batch, head, rows, columns, queries, keys, scale,
            query_marks, query_strides, key_marks, key_strides, bias, bias_strides, MARKS, BIAS, CAUSAL, PRECISION,
        )  # fmt: skip
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total, top = total * fading + tl.sum(weights, 1), higher
        if DROPS:
            weights *= _kept(draws, at, rows, columns, queries, dropout)
        values = _load(v, v_strides, batch, head // group, columns, keys, width, WIDTH)
        result = result * fading[:, None] + _dot(weights, values, PRECISION)
    top, total = tl.where(total == 0, 0.0, top), tl.where(total == 0, 1.0, total)  # a query that sees no key
    _store(result / total[:, None], out, out_strides, batch, head, rows, queries, width, WIDTH)
    tl.store(statistics + (at + rows) * 2, top, mask=rows < queries)
    tl.store(statistics + (at + rows) * 2 + 1, tl.log(total), mask=rows < queries)


@triton.jit
def queries_kernel(
    q, q_strides, k, k_strides, v, v_strides, out, out_strides, grad, grad_strides, statistics, deltas,
    dq, dq_strides, dbias, dbias_strides, spans, spans_stride,
    query_marks, query_strides, key_marks, key_strides, bias, bias_strides, draws,
    heads, group, queries, keys, width, scale, dropout,
    MARKS: tl.constexpr, BIAS: tl.constexpr, CAUSAL: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, LEARNS: tl.constexpr,
):  # fmt: skip
    batch, head, start = _place(heads, queries, OWN)
    rows, at = (start + tl.arange(0, OWN)).to(tl.int64), (batch * heads + head) * queries
    own = _load(q, q_strides, batch, head, rows, queries, width, WIDTH)
    given = _load(grad, grad_strides, batch, head, rows, queries, width, WIDTH)
    result = _load(out, out_strides, batch, head, rows, queries, width, WIDTH)
    delta = tl.sum(given.to(tl.float32) * result.to(tl.float32), 1)
    tl.store(deltas + at + rows, delta, mask=rows < queries)
    first, last = _span(spans, spans_stride, batch, start, keys, MARKS)
    if CAUSAL:
        last = tl.minimum(last, start + OWN)
    total = tl.zeros([OWN, WIDTH], tl.float32)
    for offset in range(first, last, OTHER):
        columns = (offset + tl.arange(0, OTHER)).to(tl.int64)
        other = _load(k, k_strides, batch, head // group, columns, keys, width, WIDTH)
        scores = _scores(
            own, other, batch, head, rows, columns, queries, keys, scale,
            query_marks, query_strides, key_marks, key_strides, bias, bias_strides, MARKS, BIAS, CAUSAL, PRECISION,
        )  # fmt: skip
        values = _load(v, v_strides, batch, head // group, columns, keys, width, WIDTH)
        dweights = _dot(given, tl.trans(values), PRECISION)
        if DROPS:
            dweights *= _kept(draws, at, rows, columns, queries, dropout)
        dscores = _weights(scores, statistics, at, rows, queries) * (dweights - delta[:, None])
        total += _dot(dscores, other, PRECISION)
        if LEARNS:
            inside = (rows[:, None] < queries) & (columns[None, :] < keys)
            tl.atomic_add(_pointers(dbias, dbias_strides, batch, head, rows, columns), dscores, inside, "relaxed")
    _store(total * scale, dq, dq_strides, batch, head, rows, queries, width, WIDTH)


@triton.jit
def keys_kernel(
    q, q_strides, k, k_strides, v, v_strides, grad, grad_strides, statistics, deltas,
    dk, dk_strides, dv, dv_strides, spans, spans_stride,
    query_marks, query_strides, key_marks, key_strides, bias, bias_strides, draws,
    heads, group, queries, keys, width, scale, dropout,
    MARKS: tl.constexpr, BIAS: tl.constexpr, CAUSAL: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    batch, key_head, start = _place(heads // group, keys, OWN)
    columns = (start + tl.arange(0, OWN)).to(tl.int64)
    own = _load(k, k_strides, batch, key_head, columns, keys, width, WIDTH)
    values = _load(v, v_strides, batch, key_head, columns, keys, width, WIDTH)
    first, last = _span(spans, spans_stride, batch, start, queries, MARKS)
    if CAUSAL:
        first = tl.maximum(first, start)
    key_total, value_total = tl.zeros([OWN, WIDTH], tl.float32), tl.zeros([OWN, WIDTH], tl.float32)
    for member in range(group):
        head = key_head * group + member
        at = (batch * heads + head) * queries
        for offset in range(first, last, OTHER):
            rows = (offset + tl.arange(0, OTHER)).to(tl.int64)
            other = _load(q, q_strides, batch, head, rows, queries, width, WIDTH)
            given = _load(grad, grad_strides, batch, head, rows, queries, width, WIDTH)
            scores = _scores(
                other, own, batch, head, rows, columns, queries, keys, scale,
                query_marks, query_strides, key_marks, key_strides, bias, bias_strides, MARKS, BIAS, CAUSAL, PRECISION,
            )  # fmt: skip
            weights, dweights = (
                _weights(scores, statistics, at, rows, queries),
                _dot(given, tl.trans(values), PRECISION),
            )
            used = weights
            if DROPS:
                kept = _kept(draws, at, rows, columns, queries, dropout)
                used, dweights = weights * kept, dweights * kept
            dscores = weights * (dweights - tl.load(deltas + at + rows, mask=rows < queries, other=0.0)[:, None])
            value_total += _dot(tl.trans(used), given, PRECISION)
            key_total += _dot(tl.trans(dscores), other, PRECISION)
    _store(key_total * scale, dk, dk_strides, batch, key_head, columns, keys, width, WIDTH)
    _store(value_total, dv, dv_strides, batch, key_head, columns, keys, width, WIDTH)


@dataclass(frozen=True)
class Marks:
    queries: Tensor
    keys: Tensor
    key_spans: Tensor
    """(batch, tiles of queries, 2) in int32: the first key that a tile may see, and the end of the last."""
    query_spans: Tensor
    """The same for each tile of keys."""


@dataclass(frozen=True)
class Scoring:
    """How scores come from q and k, and weights from scores."""

    scale: float
    causal: bool = False
    marks: Marks | None = None
    bias: Tensor | None = None
    """Four dims that broadcast to the scores."""
    draws: Tensor | None = None
    """For dropout: a float32 sample from [0, 1) for each query, of shape (batch, heads, queries)."""
    dropout: float = 0.0


def forward(out: Tensor, statistics: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
    """Fills `out`, and the contiguous `statistics` with each query's top score and the log of its sum below that."""
    spans = _spans(scoring.marks.key_spans if scoring.marks else None, q)
    _launch(forward_kernel, q.shape[:3], (*_strided(q, k, v, out), statistics, *spans), q, k, scoring, 1)


def backward(
    results: tuple[Tensor, Tensor, Tensor, Tensor | None],
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: Tensor,
    scoring: Scoring,
) -> None:
    """Fills the gradients of q, k and v, and adds to that of the bias, in float32, if there is one."""
    (dq, dk, dv, dbias), marks = results, scoring.marks
    rows = statistics.contiguous(), q.new_empty(q.shape[:3], dtype=torch.float32)
    filled = _strided(dq, dq if dbias is None else dbias.expand(*q.shape[:3], k.size(2)))
    tensors = (*_strided(q, k, v, out, grad), *rows, *filled, *_spans(marks.key_spans if marks else None, q))
    _launch(queries_kernel, q.shape[:3], tensors, q, k, scoring, 2, dbias is not None)
    tensors = (*_strided(q, k, v, grad), *rows, *_strided(dk, dv), *_spans(marks.query_spans if marks else None, q))
    _launch(keys_kernel, k.shape[:3], tensors, q, k, scoring, 2)


def _launch(
    kernel: Any,
    owned: torch.Size,
    tensors: tuple[Any, ...],
    q: Tensor,
    k: Tensor,
    scoring: Scoring,
    held: int,
    *more: bool,
) -> None:
    """A program owns a block of the `owned` tokens, for which it keeps `held` tensors' rows on the chip."""
    (batch, heads, queries, width), keys, marks = q.shape, k.size(2), scoring.marks
    padded = max(16, triton.next_power_of_2(width))
    row_bytes = padded * q.element_size()
    own = max(16, min(128, 2**15 // (row_bytes * held)))
    other = max(16, min(64, 2**14 // row_bytes) // (1 + (scoring.bias is not None)))
    marked = [x.expand(batch, -1, -1) for x in (marks.queries, marks.keys)] if marks else [q[0], q[0]]
    bias = q if scoring.bias is None else scoring.bias.expand(batch, heads, queries, keys)
    draws = q if scoring.draws is None else scoring.draws.contiguous()
    sizes = heads, heads // k.size(1), queries, keys, width, scoring.scale, scoring.dropout
    flags = marks.keys.size(2) if marks else 0, scoring.bias is not None, scoring.causal, scoring.draws is not None
    with torch.cuda.device_of(q):
        kernel[(owned[0] * owned[1] * triton.cdiv(owned[2], own),)](
            *(*tensors, *_strided(*marked, bias), draws, *sizes, *flags, _precision(q), padded, own, other, *more),
            num_warps=8 if own * padded >= 2**13 else 4,
            num_stages=3 if row_bytes <= 256 else 2,
        )


def _strided(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(item for x in tensors for item in (x, x.stride()))


def _spans(spans: Tensor | None, q: Tensor) -> tuple[Tensor, int]:
    return (q, 0) if spans is None else (spans, spans.stride(0) * (len(spans) > 1))


def _precision(q: Tensor) -> str:
    if triton.knobs.runtime.interpret:  # the interpreter cannot multiply bfloat16
        return "widened"
    return "ieee" if q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
