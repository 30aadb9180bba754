"""The Triton code of attention.py.

The scores exist only tile by tile. Backward takes two kernels, one that owns a block of queries and one that owns a
block of keys, so that only the bias's gradient needs atomics.

A program's own tokens are the rows of its tiles, so that no tile is transposed in registers. One loop goes over the
*inner* tiles, in which every query sees every key and nothing needs a mask, and one over the *edges* on both sides.
The other tiles are skipped, unless a query's top score is so *low* that a fill may compete with it.
"""

import triton
import triton.language as tl

from autopar_kernels.dots import dot


@triton.jit
def _pointers(x, strides, batch, head, start, ROWS: tl.constexpr, PADDED: tl.constexpr):
    first = x + batch * strides[0] + head * strides[1] + tl.cast(start, tl.int64) * strides[2]
    return first + (tl.arange(0, ROWS)[:, None] * strides[2] + tl.arange(0, PADDED)[None, :] * strides[3])


@triton.jit
def _load(
    x, strides, batch, head, start, count,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """A block of tokens, with zeros past the last feature. Only at an edge may it pass the last of `count` tokens."""
    pointers, inside = _pointers(x, strides, batch, head, start, ROWS, PADDED), tl.arange(0, PADDED)[None, :] < WIDTH
    if EDGE:
        inside &= start + tl.arange(0, ROWS)[:, None] < count
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def _store(values, x, strides, batch, head, start, count, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    PADDED: tl.constexpr = values.shape[1]
    inside = (start + tl.arange(0, ROWS)[:, None] < count) & (tl.arange(0, PADDED)[None, :] < WIDTH)
    tl.store(_pointers(x, strides, batch, head, start, ROWS, PADDED), values.to(x.dtype.element_ty), mask=inside)


@triton.jit
def _unit(EXTREME: tl.constexpr):
    """Scores are multiplied by this. Base 2 saves a multiplication, but an extreme bias or fill would overflow."""
    return 1.0 if EXTREME else 1.4426950408889634


@triton.jit
def _exp(x, EXTREME: tl.constexpr):
    return tl.exp(x) if EXTREME else tl.exp2(x)


@triton.jit
def _tanh(x):
    """Near zero the series, as the difference would lose digits."""
    square = x * x
    return tl.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _ranges(
    spans, stride, batch, start, count,
    SPANS: tl.constexpr, CAUSAL: tl.constexpr, OWNS_KEYS: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
):  # fmt: skip
    """The tokens on the other side that the block at `start` may meet, and the inner ones among them."""
    first, end = start * 0, start * 0 + count
    inner, inner_end = first, end
    if SPANS:
        at = spans + batch * stride + start // 128 * 4
        first, end, inner, inner_end = tl.load(at), tl.minimum(tl.load(at + 1), end), tl.load(at + 2), tl.load(at + 3)
    if CAUSAL and OWNS_KEYS:
        first, inner = tl.maximum(first, start // OTHER * OTHER), tl.maximum(inner, tl.cdiv(start + OWN, OTHER) * OTHER)
    if CAUSAL and not OWNS_KEYS:
        end, inner_end = tl.minimum(end, start + OWN), tl.minimum(inner_end, start)
    inner_end = tl.minimum(inner_end, end) // OTHER * OTHER
    is_empty = inner >= inner_end
    return first, end, tl.where(is_empty, first, inner), tl.where(is_empty, first, inner_end)


@triton.jit
def _has_low(top, floor, query, queries):
    return tl.max(((top <= tl.load(floor)) & (query < queries)).to(tl.int32), 0) > 0


@triton.jit
def _skipped(ranges, count, is_wanted, OTHER: tl.constexpr):
    """Ranges whose edges are the tiles that these ranges leave out, or none."""
    first, end = ranges[0], tl.maximum(ranges[0], tl.cdiv(ranges[1], OTHER) * OTHER)
    return first * 0, tl.where(is_wanted, count, 0), first, end


@triton.jit
def _loop(ranges, EDGE: tl.constexpr):
    """The bounds of a loop over the inner tiles, or over the edges as if the inner ones were cut out."""
    first, end, inner, inner_end = ranges
    return (first, end - (inner_end - inner)) if EDGE else (inner, inner_end)


@triton.jit
def _offset(step, ranges, EDGE: tl.constexpr):
    """The first token of the tile that such a loop has come to."""
    if EDGE:
        step = tl.where(step < ranges[2], step, step + ranges[3] - ranges[2])
    return (step >> 4) << 4  # tells the compiler that loads are aligned


@triton.jit
def _as_tile(of_queries, of_keys, OWNS_KEYS: tl.constexpr):
    """Two vectors as a column and a row. They are loaded as vectors, or each thread would load a copy."""
    return (of_queries[None, :], of_keys[:, None]) if OWNS_KEYS else (of_queries[:, None], of_keys[None, :])


@triton.jit
def _at_pairs(x, strides, batch, head, query, key):
    return x + batch * strides[0] + head * strides[1] + query.to(tl.int64) * strides[2] + key.to(tl.int64) * strides[3]


@triton.jit
def _visible(
    sight, batch, head, query, key, queries, keys,
    MARKS: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, OWNS_KEYS: tl.constexpr,
):  # fmt: skip
    query_marks, query_strides, key_marks, key_strides, mask, mask_strides = sight
    i, j = _as_tile(query, key, OWNS_KEYS)
    visible = (i < queries) & (j < keys)
    if MASK:
        visible = tl.load(_at_pairs(mask, mask_strides, batch, head, i, j), visible, other=0) != 0
    if CAUSAL:
        visible &= i >= j
    for mark in tl.static_range(MARKS):
        at_query = query_marks + batch * query_strides[0] + query * query_strides[1] + mark * query_strides[2]
        at_key = key_marks + batch * key_strides[0] + key * key_strides[1] + mark * key_strides[2]
        marks = _as_tile(tl.load(at_query, mask=query < queries), tl.load(at_key, mask=key < keys), OWNS_KEYS)
        visible &= marks[0] >= marks[1]
    return visible


@triton.jit
def _scores(
    own, other, batch, head, query, key, queries, keys, scale, cap, fill, bias, bias_strides, sight,
    MARKS: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, BIAS: tl.constexpr, CAP: tl.constexpr,
    FILL: tl.constexpr, PRECISION: tl.constexpr, EDGE: tl.constexpr, OWNS_KEYS: tl.constexpr,
):  # fmt: skip
    """The scores at these positions, their derivative by the scaled product, and where a query sees a key."""
    unit = _unit(BIAS or FILL != "")
    products, slope, visible = dot(own, tl.trans(other), None, PRECISION), 1.0, True
    if CAP:
        bent = _tanh(products * (scale / cap))
        scores, slope = bent * (cap * unit), 1 - bent * bent
    else:
        scores = products * (scale * unit)
    i, j = _as_tile(query, key, OWNS_KEYS)
    inside = (i < queries) & (j < keys)
    if EDGE:
        visible = _visible(sight, batch, head, query, key, queries, keys, MARKS, MASK, CAUSAL, OWNS_KEYS)
        if FILL == "product":
            scores = tl.where(visible, scores, fill)
    if BIAS:
        scores += tl.load(_at_pairs(bias, bias_strides, batch, head, i, j), inside, other=0.0).to(tl.float32)
    if EDGE:
        if FILL == "all":
            scores = tl.where(visible, scores, fill)
        if FILL == "nothing":
            scores = tl.where(visible, scores, scores + fill)
        scores = tl.where(visible if FILL == "" else inside, scores, float("-inf"))
    return scores, slope, visible


@triton.jit
def _through(dscores, slope, visible, CAP: tl.constexpr, FILL: tl.constexpr, EDGE: tl.constexpr):
    """The gradient of the scaled products, given that of the scores."""
    if CAP:
        dscores *= slope
    if EDGE and (FILL == "all" or FILL == "product"):
        dscores = tl.where(visible, dscores, 0.0)
    return dscores


@triton.jit
def _mix(x):
    """As in autopar/ops/hashing.py."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _kept(draws, query, key, queries, dropout, OWNS_KEYS: tl.constexpr):
    """A tile of the factors that dropout multiplies the weights by."""
    query_keys = _mix((tl.load(draws + query, mask=query < queries, other=0.0) * 16777216).to(tl.uint32))
    hashes = _as_tile(query_keys, _mix((key + 16777216).to(tl.uint32)), OWNS_KEYS)
    return tl.where(
        _mix(hashes[0] ^ hashes[1]) >> 8 >= tl.ceil(dropout * 16777216).to(tl.uint32), 1 / (1 - dropout), 0.0
    )


@triton.jit
def _weights(scores, top, log_total, EXTREME: tl.constexpr):
    """Only with extreme scores must the two statistics stay apart. Otherwise `top` has both."""
    return tl.exp(scores - top - log_total) if EXTREME else tl.exp2(scores - top)


@triton.jit
def _place(heads, count, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """This program's batch row, head and first token. Under a causal mask, the blocks with the most work go first."""
    program, blocks = tl.program_id(0), tl.cdiv(count, BLOCK)
    block = blocks - 1 - program % blocks if LAST_FIRST else program % blocks
    return (program // blocks // heads).to(tl.int64), (program // blocks % heads).to(tl.int64), block * BLOCK


@triton.jit
def forward_kernel(
    q, q_strides, k, k_strides, v, v_strides, out, out_strides, tops, log_totals, spans, spans_stride,
    query_marks, query_strides, key_marks, key_strides, mask, mask_strides,
    bias, bias_strides, draws, floor, heads, group, queries, keys, scale, cap, fill, dropout,
    MARKS: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, BIAS: tl.constexpr, CAP: tl.constexpr,
    FILL: tl.constexpr, EXTREME: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, SAFE: tl.constexpr,
):  # fmt: skip
    sight = query_marks, query_strides, key_marks, key_strides, mask, mask_strides
    batch, head, start = _place(heads, queries, OWN, True)
    query, at = start + tl.arange(0, OWN), (batch * heads + head) * queries
    own = _load(q, q_strides, batch, head, start, queries, OWN, WIDTH, PADDED, True)
    ranges = _ranges(spans, spans_stride, batch, start, keys, MARKS or MASK, CAUSAL, False, OWN, OTHER)
    top = tl.full([OWN], -3.4028234663852886e38, tl.float32)  # finite, so that a tile of -inf adds zero and not NaN
    total, result = tl.zeros([OWN], tl.float32), tl.zeros([OWN, PADDED], tl.float32)
    for EDGE in tl.static_range(2 if FILL == "" else 3):
        if EDGE == 2:
            ranges = _skipped(ranges, keys, _has_low(top, floor, query, queries), OTHER)
        first, end = _loop(ranges, EDGE)
        for step in range(first, end, OTHER):
            offset = _offset(step, ranges, EDGE)
            key = offset + tl.arange(0, OTHER)
            other = _load(k, k_strides, batch, head // group, offset, keys, OTHER, WIDTH, PADDED, EDGE)
            scores, _slope, _seen = _scores(
                own, other, batch, head, query, key, queries, keys, scale, cap, fill, bias, bias_strides, sight,
                MARKS, MASK, CAUSAL, BIAS, CAP, FILL, PRECISION, EDGE, False,
            )  # fmt: skip
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fading = _exp(scores - higher[:, None], EXTREME), _exp(top - higher, EXTREME)
            total, top = total * fading + tl.sum(weights, 1), higher
            if DROPS:
                weights *= _kept(draws + at, query, key, queries, dropout, False)
            values = _load(v, v_strides, batch, head // group, offset, keys, OTHER, WIDTH, PADDED, EDGE)
            result = dot(weights, values, result * fading[:, None], PRECISION)
    if SAFE:
        top, total = tl.where(total == 0, 0.0, top), tl.where(total == 0, 1.0, total)
    _store(result / total[:, None], out, out_strides, batch, head, start, queries, WIDTH)
    tl.store(tops + at + query, top / _unit(EXTREME), mask=query < queries)
    tl.store(log_totals + at + query, tl.log(total), mask=query < queries)


@triton.jit
def queries_kernel(
    q, q_strides, k, k_strides, v, v_strides, out, out_strides, grad, grad_strides, tops, log_totals, shifts, deltas,
    low, dq, dq_strides, dbias, dbias_strides, spans, spans_stride,
    query_marks, query_strides, key_marks, key_strides, mask, mask_strides,
    bias, bias_strides, draws, floor, heads, group, queries, keys, scale, cap, fill, dropout,
    MARKS: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, BIAS: tl.constexpr, CAP: tl.constexpr,
    FILL: tl.constexpr, EXTREME: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, LEARNS: tl.constexpr,
):  # fmt: skip
    sight = query_marks, query_strides, key_marks, key_strides, mask, mask_strides
    batch, head, start = _place(heads, queries, OWN, True)
    query, at = start + tl.arange(0, OWN), (batch * heads + head) * queries
    own = _load(q, q_strides, batch, head, start, queries, OWN, WIDTH, PADDED, True)
    given = _load(grad, grad_strides, batch, head, start, queries, OWN, WIDTH, PADDED, True)
    result = _load(out, out_strides, batch, head, start, queries, OWN, WIDTH, PADDED, True)
    delta = tl.sum(given.to(tl.float32) * result.to(tl.float32), 1)
    top = tl.load(tops + at + query, mask=query < queries, other=0.0)
    log_total = tl.load(log_totals + at + query, mask=query < queries, other=0.0)
    if not EXTREME:
        top = (top + log_total) * _unit(EXTREME)
    tl.store(deltas + at + query, delta, mask=query < queries)  # for `keys_kernel`
    tl.store(shifts + at + query, top, mask=query < queries)
    ranges = _ranges(spans, spans_stride, batch, start, keys, MARKS or MASK, CAUSAL, False, OWN, OTHER)
    if FILL != "":
        is_low = _has_low(top, floor, query, queries)
        tl.atomic_max(low + batch * 2, queries - start, is_low, "relaxed")
        tl.atomic_max(low + batch * 2 + 1, tl.minimum(start + OWN, queries), is_low, "relaxed")
        ranges = tl.where(is_low, 0, ranges[0]), tl.where(is_low, keys, ranges[1]), ranges[2], ranges[3]
    total = tl.zeros([OWN, PADDED], tl.float32)
    for EDGE in tl.static_range(2):
        first, end = _loop(ranges, EDGE)
        for step in range(first, end, OTHER):
            offset = _offset(step, ranges, EDGE)
            key = offset + tl.arange(0, OTHER)
            other = _load(k, k_strides, batch, head // group, offset, keys, OTHER, WIDTH, PADDED, EDGE)
            values = _load(v, v_strides, batch, head // group, offset, keys, OTHER, WIDTH, PADDED, EDGE)
            scores, slope, visible = _scores(
                own, other, batch, head, query, key, queries, keys, scale, cap, fill, bias, bias_strides, sight,
                MARKS, MASK, CAUSAL, BIAS, CAP, FILL, PRECISION, EDGE, False,
            )  # fmt: skip
            dweights = dot(given, tl.trans(values), None, PRECISION)
            if DROPS:
                dweights *= _kept(draws + at, query, key, queries, dropout, False)
            dscores = _weights(scores, top[:, None], log_total[:, None], EXTREME) * (dweights - delta[:, None])
            total = dot(_through(dscores, slope, visible, CAP, FILL, EDGE), other, total, PRECISION)
            if LEARNS:
                if EDGE and FILL == "all":
                    dscores = tl.where(visible, dscores, 0.0)
                i, j = _as_tile(query, key, False)
                pointers = _at_pairs(dbias, dbias_strides, batch, head, i, j)
                tl.atomic_add(pointers, dscores, (i < queries) & (j < keys), "relaxed")
    _store(total * scale, dq, dq_strides, batch, head, start, queries, WIDTH)


@triton.jit
def keys_kernel(
    q, q_strides, k, k_strides, v, v_strides, grad, grad_strides, tops, log_totals, shifts, deltas,
    low, dk, dk_strides, dv, dv_strides, spans, spans_stride,
    query_marks, query_strides, key_marks, key_strides, mask, mask_strides,
    bias, bias_strides, draws, floor, heads, group, queries, keys, scale, cap, fill, dropout,
    MARKS: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr, BIAS: tl.constexpr, CAP: tl.constexpr,
    FILL: tl.constexpr, EXTREME: tl.constexpr, DROPS: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
    OF_KEYS: tl.constexpr, OF_VALUES: tl.constexpr,
):  # fmt: skip
    """The gradients of the keys, of the values, or both. The compiler drops what only the other one needs."""
    sight = query_marks, query_strides, key_marks, key_strides, mask, mask_strides
    batch, key_head, start = _place(heads // group, keys, OWN, False)
    key = start + tl.arange(0, OWN)
    own = _load(k, k_strides, batch, key_head, start, keys, OWN, WIDTH, PADDED, True)
    values = _load(v, v_strides, batch, key_head, start, keys, OWN, WIDTH, PADDED, True)
    ranges = _ranges(spans, spans_stride, batch, start, queries, MARKS or MASK, CAUSAL, True, OWN, OTHER)
    if FILL != "":
        low_first, low_end = queries - tl.load(low + batch * 2), tl.load(low + batch * 2 + 1)
        low_first = tl.where(low_end > 0, low_first // OTHER * OTHER, ranges[0])
        ranges = tl.minimum(ranges[0], low_first), tl.maximum(ranges[1], low_end), ranges[2], ranges[3]
    key_total, value_total = tl.zeros([OWN, PADDED], tl.float32), tl.zeros([OWN, PADDED], tl.float32)
    for EDGE in tl.static_range(1, -1, -1):  # edges first, so that what only they need frees its registers
        first, end = _loop(ranges, EDGE)
        tiles = tl.cdiv(tl.maximum(end - first, 0), OTHER)
        for turn in range(group * tiles):  # one loop for all heads of the group, so that loads stay ahead of it
            head, offset = key_head * group + turn // tiles, _offset(first + turn % tiles * OTHER, ranges, EDGE)
            query, at = offset + tl.arange(0, OTHER), (batch * heads + head) * queries
            other = _load(q, q_strides, batch, head, offset, queries, OTHER, WIDTH, PADDED, EDGE)
            given = _load(grad, grad_strides, batch, head, offset, queries, OTHER, WIDTH, PADDED, EDGE)
            top = tl.load(shifts + at + query, mask=query < queries, other=0.0)[None, :]
            log_total = tl.load(log_totals + at + query, mask=query < queries, other=0.0)[None, :]
            delta = tl.load(deltas + at + query, mask=query < queries, other=0.0)[None, :]
            scores, slope, visible = _scores(
                own, other, batch, head, query, key, queries, keys, scale, cap, fill, bias, bias_strides, sight,
                MARKS, MASK, CAUSAL, BIAS, CAP, FILL, PRECISION, EDGE, True,
            )  # fmt: skip
            weights = _weights(scores, top, log_total, EXTREME)
            kept = _kept(draws + at, query, key, queries, dropout, True) if DROPS else 1.0
            if OF_KEYS:
                dweights = dot(values, tl.trans(given), None, PRECISION) * kept
            if OF_VALUES:
                value_total = dot(weights * kept, given, value_total, PRECISION)
            if OF_KEYS:
                dproducts = _through(weights * (dweights - delta), slope, visible, CAP, FILL, EDGE)
                key_total = dot(dproducts, other, key_total, PRECISION)
    if OF_KEYS:
        _store(key_total * scale, dk, dk_strides, batch, key_head, start, keys, WIDTH)
    if OF_VALUES:
        _store(value_total, dv, dv_strides, batch, key_head, start, keys, WIDTH)
