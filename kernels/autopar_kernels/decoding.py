"""Attention of a few queries to a long cache. That is cut into spans, so that a small batch fills the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autopar_kernels.operators import PROGRAMS

BLOCK = 64
PARTS = 32
"""So many spans are joined at a time."""


@triton.jit(do_not_specialize=["length", "span"])
def decoding_kernel(
    q, k, k_batch, k_head, k_row, v, v_batch, v_head, v_row, visible, visible_batch,
    sums, tops, totals, count, heads, group, width, length, span, scale,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One key head's queries against one span. Blocks that no query sees are not read."""
    pair, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    batch, head, members, columns = pair // heads, pair % heads, tl.arange(0, GROUP), tl.arange(0, WIDTH)
    inside = (members[:, None] < group) & (columns[None, :] < width)
    queries = tl.load(q + (pair * group + members[:, None]) * width + columns[None, :], mask=inside, other=0.0)
    top, total = tl.full([GROUP], -float("inf"), tl.float32), tl.zeros([GROUP], tl.float32)
    result = tl.zeros([GROUP, WIDTH], tl.float32)
    for step in range(0, span, BLOCK):
        rows = part * span + step + tl.arange(0, BLOCK)
        at_row = visible + batch * visible_batch + (members % count)[:, None] * length + rows[None, :]
        seen = tl.load(at_row, mask=rows[None, :] < length, other=0).to(tl.int32)
        if tl.max(tl.max(seen, 0), 0) > 0:
            wanted = (tl.max(seen, 0) > 0)[:, None] & (columns[None, :] < width)
            keys = tl.load(k + batch * k_batch + head * k_head + rows[:, None] * k_row + columns, wanted, other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(seen > 0, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            shift = tl.where(higher > -float("inf"), higher, 0.0)
            weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
            values = tl.load(v + batch * v_batch + head * v_head + rows[:, None] * v_row + columns, wanted, other=0.0)
            result = result * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            top, total = higher, total * shrink + tl.sum(weights, 1)
    at = (pair * group + members) * tl.num_programs(1) + part
    tl.store(sums + at[:, None] * width + columns[None, :], result, mask=inside)
    tl.store(tops + at, top, mask=members < group)
    tl.store(totals + at, total, mask=members < group)


@triton.jit(do_not_specialize=["parts"])
def joining_kernel(sums, tops, totals, out, lse, parts, width, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    """One query's result from those of its spans. It is zero if the query sees no key."""
    query, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    top, total, result = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.float32), tl.zeros([WIDTH], tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)
        at, inside = query * parts + part, part < parts
        own = tl.load(tops + at, mask=inside, other=-float("inf"))
        higher = tl.maximum(top, tl.max(own, 0))
        shift = tl.where(higher > -float("inf"), higher, 0.0)
        weights, shrink = tl.exp(own - shift), tl.exp(top - shift)
        values = tl.load(sums + at[:, None] * width + columns, mask=inside[:, None] & (columns < width), other=0.0)
        result = result * shrink + tl.sum(weights[:, None] * values, 0)
        top, total = higher, total * shrink + tl.sum(weights * tl.load(totals + at, mask=inside, other=0.0), 0)
    top, total = tl.where(total == 0, 0.0, top), tl.where(total == 0, 1.0, total)
    tl.store(out + query * width + columns, (result / total).to(out.dtype.element_ty), mask=columns < width)
    tl.store(lse + query, top + tl.log(total))


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`visible` is (batch or 1, queries, keys). Returns the output and the log-sum-exp."""
    (batch, heads, length, width), group = k.shape, q.size(1) // k.size(1) * q.size(2)
    span = triton.cdiv(triton.cdiv(length, BLOCK), max(1, PROGRAMS // (batch * heads))) * BLOCK
    parts, visible = triton.cdiv(length, span), visible.contiguous().view(torch.uint8).expand(batch, -1, -1)
    k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (k, v))
    sums = q.new_empty(batch, heads * group, parts, width, dtype=torch.float32)
    tops, totals = sums.new_empty(2, batch, heads * group, parts)
    given = (q.contiguous(), k, *k.stride()[:3], v, *v.stride()[:3], visible, visible.stride(0), sums, tops, totals)
    blocks = [max(16, triton.next_power_of_2(size)) for size in (group, width)]
    out, lse = q.new_empty(q.shape), sums.new_empty(q.shape[:3])
    with torch.cuda.device_of(q):
        decoding_kernel[batch * heads, parts](
            *given, q.size(2), heads, group, width, length, span, scale, *blocks, BLOCK
        )
        joining_kernel[(lse.numel(),)](sums, tops, totals, out, lse, parts, width, PARTS, blocks[1])
    return out, lse
