"""Attention for one block of queries at a time, where the Triton kernel does not serve.

On a CPU a block meets only the range of keys that it may see, and queries that see none are left out at either end of
a row. On a GPU the host would have to wait to learn those ranges.
A block goes to the device's fused kernel if that can compute its scores, and otherwise to plain operators.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autopar.ops import sdpa
from autopar.ops.hashing import mix, mix_32
from autopar.ops.scoring import Scoring, with_mark
from autopar.ops.sdpa import empty_token_major

BLOCK = 256
FEW_SCORES = 2**16
"""If the batch's rows have marks of their own, a CPU takes as many at a time as have so many scores."""
PRECISE = 1e3
"""A fused kernel keeps only the sum of a query's two statistics. Beyond this, that has lost digits of the second."""

Results = tuple[Tensor, Tensor, Tensor]
"""The output, each query's top score, and the log of its sum below that."""
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""Of q, k, v and the bias."""

_ALL = slice(None)


def forward(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Results:
    out, top, log_total = map(_cleared, empty_results(q))
    scoring = scoring.with_one_bias()
    floor = scoring.floor(q, k) if scoring.has_fill else None
    for block in _blocks(q, k, v, scoring):
        rows, is_fused = (block.batch, _ALL, block.rows), block.can_fuse
        found = block.fused_forward() if is_fused else block.plain_forward()
        if floor is not None and not block.suffices(found[1], floor, is_fused):
            found = replace(block, keys=_ALL).plain_forward()
        out[rows], top[rows], log_total[rows] = found
    return out, top, log_total


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, results: Results, scoring: Scoring, learns: bool
) -> Gradients:
    """The gradients of q, k and v, and of the bias if it `learns`."""
    wide, bias, scoring = results[1].dtype, scoring.bias if learns else None, scoring.with_one_bias()
    dq, dk, dv = _cleared(empty_token_major(q)), *(empty_token_major(x, wide).zero_() for x in (k, v))
    dbias = None if bias is None else bias.new_zeros(bias.shape, dtype=wide)
    floor = scoring.floor(q, k) if scoring.has_fill else None
    for block in _blocks(q, k, v, scoring):
        given, out, top, log_total = (x[block.batch, :, block.rows] for x in (grad, *results))
        is_fused = block.can_fuse and dbias is None
        if floor is not None and not block.suffices(top, floor, is_fused):
            block, is_fused = replace(block, keys=_ALL), False
        if is_fused:
            parts = block.fused_backward(given, out, top + log_total)
        else:
            parts = block.plain_backward(given, (out, top, log_total), dbias)
        dq[block.batch, :, block.rows] = parts[0]
        dk[block.batch, :, block.keys].add_(parts[1])
        dv[block.batch, :, block.keys].add_(parts[2])
        del parts
    return dq, dk.to(k.dtype), dv.to(v.dtype), None if dbias is None or bias is None else dbias.to(bias.dtype)


def empty_results(q: Tensor) -> Results:
    top, log_total = (q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32)) for _ in range(2))
    return empty_token_major(q), top, log_total


def _cleared(x: Tensor) -> Tensor:
    """For the queries that no block has."""
    return x.zero_() if x.is_cpu else x


@dataclass(frozen=True)
class _Block:
    """Some queries against a range of keys. The tensors are whole."""

    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Scoring
    """Without the causal flag or an additive mask."""
    batch: slice
    rows: slice
    keys: slice

    @property
    def can_fuse(self) -> bool:
        """Only on a CPU can the host check that a fill was of no account."""
        scoring = self.scoring
        return scoring.draws is None and not scoring.cap and (self.q.is_cpu or not scoring.has_fill)

    def suffices(self, top: Tensor, floor: Tensor, is_fused: bool) -> bool:
        """Whether these keys and this way to compute are exact for queries with these top scores."""
        if is_fused:
            return bool(((top > floor) & (top.abs() < PRECISE)).all())
        return self.keys == _ALL or bool((top > floor).all())

    def fused_forward(self) -> Results:
        out, lse = sdpa.forward(*self._operands(), self._fused_mask(), False, self.scoring.scale)
        return out, lse, torch.zeros_like(lse)

    def fused_backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> sdpa.Gradients:
        return sdpa.backward(grad, *self._operands(), out, lse, self._fused_mask(), False, self.scoring.scale)

    def plain_forward(self) -> Results:
        q, k, v = (x.to(self._wide) for x in self._operands())
        scores = self._scores(self._products(q, k), self._visible())
        top = scores.amax(-1).clamp(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(top[..., None]).exp_()
        total = weights.sum(-1)
        if self.scoring.safe:
            top, total = top.masked_fill(total == 0, 0), total.masked_fill(total == 0, 1)
        if self.scoring.draws is not None:
            weights.mul_(self._kept())
        return _matmul(weights, v).div_(total[..., None] * (1 - self.scoring.dropout)), top, total.log()

    def plain_backward(self, grad: Tensor, results: Results, dbias: Tensor | None) -> sdpa.Gradients:
        """The block's terms of the gradients of q, k and v. It adds to `dbias` itself."""
        (out, top, log_total), scoring, visible = results, self.scoring, self._visible()
        grad, q, k, v = (x.to(self._wide) for x in (grad, *self._operands()))
        products = self._products(q, k)
        slope = (products / scoring.cap).square_().neg_().add_(1) if scoring.cap else None
        weights = self._scores(products, visible).sub_(top[..., None]).sub_(log_total[..., None]).exp_()
        delta, grad = (grad * out).sum(-1, keepdim=True), grad / (1 - scoring.dropout)
        kept, dscores = None if scoring.draws is None else self._kept(), _matmul(grad, v.mT)
        if kept is not None:
            dscores.mul_(kept)
        dscores.sub_(delta).mul_(weights)
        dv = _summed_outer(weights if kept is None else weights.mul_(kept), grad, v)
        if visible is not None and scoring.replaces == "all":
            dscores.masked_fill_(~visible, 0)
        if dbias is not None:
            part = self._cut(dbias)
            part.add_(dscores.sum_to_size(part.shape))
        if visible is not None and scoring.replaces == "product":
            dscores.masked_fill_(~visible, 0)
        if slope is not None:
            dscores.mul_(slope)
        return _matmul(dscores, k).mul_(scoring.scale), _summed_outer(dscores, q * scoring.scale, k), dv

    @property
    def _wide(self) -> torch.dtype:
        return torch.promote_types(self.q.dtype, torch.float32)

    def _operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q[self.batch, :, self.rows], self.k[self.batch, :, self.keys], self.v[self.batch, :, self.keys]

    def _cut(self, x: Tensor) -> Tensor:
        """The block's part of a tensor that broadcasts to the scores."""
        return _of(x, self.batch)[:, :, self.rows if x.size(2) > 1 else _ALL, self.keys if x.size(3) > 1 else _ALL]

    def _visible(self) -> Tensor | None:
        visible = None if self.scoring.mask is None else self._cut(self.scoring.mask)
        if marks := [_of(x, self.batch) for x in self.scoring.marks or ()]:
            queries, keys = marks[0][:, None, self.rows, None], marks[1][:, None, None, self.keys]
            for query, key in zip(queries.unbind(-1), keys.unbind(-1), strict=True):
                visible = query >= key if visible is None else visible & (query >= key)
        return visible

    def _fused_mask(self) -> Tensor | None:
        """With a fill it is finite, so that the statistics show a query that sees nothing."""
        mask, bias, has_fill = self._visible(), self.scoring.bias, self.scoring.has_fill
        if bias is not None:
            bias = self._cut(bias).to(self._wide if self.q.is_cpu else bias.dtype)
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
        if has_fill and (mask := sdpa.additive(mask, self._wide)) is not None:
            return mask.clamp(min=torch.finfo(self._wide).min)
        return mask

    def _products(self, q: Tensor, k: Tensor) -> Tensor:
        scale, cap = self.scoring.scale, self.scoring.cap
        return _matmul(q * (scale / cap), k.mT).tanh_().mul_(cap) if cap else _matmul(q * scale, k.mT)

    def _scores(self, products: Tensor, visible: Tensor | None) -> Tensor:
        """In the memory of `products`."""
        bias, fill, replaces = self.scoring.bias, self.scoring.fill, self.scoring.replaces
        if visible is not None and replaces == "product":
            products.masked_fill_(~visible, fill)
        if bias is not None:
            products.add_(self._cut(bias))
        if visible is not None and replaces == "all":
            products.masked_fill_(~visible, fill)
        if visible is not None and replaces == "nothing":
            products.add_(torch.where(visible, products.new_zeros(()), fill))
        return products

    def _kept(self) -> Tensor:
        """What dropout keeps. Each flag hashes its query's draw and its key's position, so any split repeats it."""
        assert self.scoring.draws is not None
        rows = mix((self.scoring.draws[self.batch, :, self.rows] * 2**24).long())
        columns = mix(torch.arange(self.k.size(2), device=rows.device)[self.keys] + 2**24)
        samples = mix_32(rows.int()[..., None] ^ columns.int()).bitwise_right_shift_(8).bitwise_and_(2**24 - 1)
        return samples >= math.ceil(self.scoring.dropout * 2**24)


def _blocks(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Iterator[_Block]:
    if scoring.causal:
        positions = (torch.arange(x.size(2), device=q.device)[None] for x in (q, k))
        query_marks, key_marks = with_mark(scoring.marks, *positions)
        scoring = scoring._replace(query_marks=query_marks, key_marks=key_marks, causal=False)
    for batch, queries in _parts(q, k, scoring):
        for start in queries[::BLOCK]:
            rows = slice(start, min(start + BLOCK, queries.stop))
            yield _Block(q, k, v, scoring, batch, rows, _seen(scoring, batch, rows, k.size(2)) if q.is_cpu else _ALL)


def _parts(q: Tensor, k: Tensor, scoring: Scoring) -> Iterator[tuple[slice, range]]:
    """Some of the batch's rows, and a range with all their queries whose results may not be zero."""
    if not (q.is_cpu and (marks := scoring.marks) and max(map(len, marks)) > 1):
        yield from ((_ALL, queries) for queries in _documents(q, k, scoring))
        return
    sees = (marks[0] >= marks[1].amin(1, keepdim=True)).all(-1) | scoring.has_fill
    count = max(1, FEW_SCORES // (q.size(1) * q.size(2) * k.size(2)))
    for batch in (slice(start, start + count) for start in range(0, len(q), count)):
        yield batch, _range_of(sees[batch].any(0).expand(q.size(2)))


def _documents(q: Tensor, k: Tensor, scoring: Scoring) -> Iterator[range]:
    """All queries. A CPU cuts before those that do not see the token before them, as where compact rows meet."""
    start, marks = 0, scoring.marks
    if q.is_cpu and marks and marks[0].size(1) == marks[1].size(1) == q.size(2) == k.size(2):
        for end in ((marks[0][0, 1:] < marks[1][0, :-1]).any(-1).nonzero()[:, 0] + 1).tolist():
            if q.size(1) * (end - start) ** 2 >= FEW_SCORES // 4:
                yield range(start, end)
                start = end
    yield range(start, q.size(2))


def _seen(scoring: Scoring, batch: slice, rows: slice, keys: int) -> slice:
    """A range with all the keys that these queries may see."""
    seen = torch.ones(keys, dtype=torch.bool, device="cpu")
    if marks := [_of(x, batch) for x in scoring.marks or ()]:
        seen &= (marks[1] <= marks[0][:, rows].amax(1, keepdim=True)).all(-1).any(0)
    if (mask := scoring.mask) is not None:
        seen &= _of(mask, batch)[:, :, rows if mask.size(2) > 1 else _ALL].view(torch.uint8).amax((0, 1, 2)).bool()
    found = _range_of(seen) or range(1)
    return _ALL if len(found) == keys else slice(found.start, found.stop)


def _range_of(flags: Tensor) -> range:
    places = flags.nonzero()
    return range(int(places[0]), int(places[-1]) + 1) if len(places) else range(0)


def _of(x: Tensor, batch: slice) -> Tensor:
    """Some rows of a tensor that may have one for all."""
    return x[batch] if len(x) > 1 else x


def _matmul(x: Tensor, kv: Tensor) -> Tensor:
    """`x @ kv`, where each head of `kv` serves a group of those of `x`."""
    return (x.reshape(*kv.shape[:2], -1, x.size(3)) @ kv).view(*x.shape[:3], kv.size(3))


def _summed_outer(a: Tensor, b: Tensor, kv: Tensor) -> Tensor:
    """`a.mT @ b`, summed over the heads that share one of `kv`."""
    a, b = (x.reshape(*kv.shape[:2], -1, x.size(3)) for x in (a, b))
    return a.mT @ b
