"""Padded and packed batches, through FlashAttention's kernel for sequences of different lengths.

A *run* is a stretch of tokens with equal marks: a document, or a row's padding. The kernel serves if each run sees only
itself, only one other run, as padding sees the text before it, or nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from autopar.ops import mirrors, prepared
from autopar.ops.sdpa import Gradients, takes_flash

aten = torch.ops.aten

MIN_RUN = 16
"""If runs are shorter than this on average, as under a sliding window, tiles do better."""


@dataclass(frozen=True)
class Tokens:
    """The queries or the keys of several sequences, one after another."""

    index: Tensor | None
    """Of each token among the batch's; None if that is all of them, in order."""
    edges: Tensor
    longest: int

    def of(self, x: Tensor) -> Tensor:
        """From (batch, heads, tokens, d) to (tokens, heads, d)."""
        flat = x.transpose(1, 2).flatten(0, 1)
        return flat.contiguous() if self.index is None else flat.index_select(0, self.index)

    def added_to(self, total: Tensor | None, x: Tensor, count: int) -> Tensor:
        if self.index is None:
            return x if total is None else total.add_(x)
        return (x.new_zeros(count, *x.shape[1:]) if total is None else total).index_add_(0, self.index, x)


@dataclass(frozen=True)
class Sequences:
    """One call of the kernel."""

    queries: Tokens
    keys: Tokens
    causal: bool


def find(q: Tensor, k: Tensor, v: Tensor, query_marks: Tensor, key_marks: Tensor, causal: bool) -> Sequence[Sequences]:
    """The calls that compute this attention; none if the kernel cannot. The host reads the marks, once in a step."""
    if q.size(2) != k.size(2) or not prepared.may_wait() or not takes_flash(q, k, v, causal):
        return ()
    return prepared.once(_sequences, query_marks, key_marks, len(q), causal)


def forward(q: Tensor, k: Tensor, v: Tensor, calls: Sequence[Sequences], scale: float) -> tuple[Tensor, Tensor]:
    out = lse = None
    for call in calls:
        queries, keys, count = call.queries, call.keys, len(q) * q.size(2)
        part, statistics = aten._flash_attention_forward(
            *(queries.of(q), keys.of(k), keys.of(v), queries.edges, keys.edges, queries.longest, keys.longest),
            *(0.0, call.causal, False),
            scale=scale,
        )[:2]
        out, lse = queries.added_to(out, part, count), queries.added_to(lse, statistics.T, count)
    return _by_head(out, q), _by_head(lse, q).contiguous()


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, calls: Sequence[Sequences], scale: float
) -> Gradients:
    dq = dk = dv = None
    state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only for dropout
    for call in calls:
        queries, keys, count = call.queries, call.keys, len(q) * q.size(2)
        parts = aten._flash_attention_backward(
            *(queries.of(grad), queries.of(q), keys.of(k), keys.of(v), queries.of(out), queries.of(lse).T.contiguous()),
            *(queries.edges, keys.edges, queries.longest, keys.longest, 0.0, call.causal, state, state[0]),
            scale=scale,
        )
        dq = queries.added_to(dq, parts[0], count)
        dk, dv = keys.added_to(dk, parts[1], count), keys.added_to(dv, parts[2], count)
    return _by_head(dq, q), _by_head(dk, q), _by_head(dv, q)


def _by_head(flat: Tensor | None, q: Tensor) -> Tensor:
    assert flat is not None
    return torch.unflatten(flat.contiguous(), 0, (len(q), -1)).transpose(1, 2)


def _sequences(query_marks: Tensor, key_marks: Tensor, batch: int, causal: bool) -> Sequence[Sequences]:
    device, tokens = key_marks.device, key_marks.size(1)
    on_host = [x for marks in (query_marks, key_marks) if (x := mirrors.on_host(marks)) is not None]
    on_host = on_host if len(on_host) == 2 else mirrors.fetched([query_marks, key_marks])
    rows = torch.stack([marks.expand(batch, -1, -1) for marks in on_host], 2)
    changes = (rows[:, 1:] != rows[:, :-1]).flatten(2).any(2)
    if int(changes.sum()) * MIN_RUN > batch * tokens:
        return ()
    pairs = [pair for row in range(batch) for pair in _pairs(rows[row], changes[row], causal, row * tokens)]
    if any(len(seen) > 1 for _, seen in pairs):
        return ()
    own = [(run, run) for run, seen in pairs if seen == [run]]
    other = [(run, seen[0]) for run, seen in pairs if seen and seen != [run]]
    return [
        Sequences(*(_tokens(side, batch * tokens, device) for side in zip(*group, strict=True)), causal=is_causal)  # type: ignore[misc, arg-type]
        for group, is_causal in ((own, causal), (other, False))
        if group
    ]


def _pairs(marks: Tensor, changes: Tensor, causal: bool, offset: int) -> Iterator[tuple[range, list[range]]]:
    """Each run of one row, with the runs that it sees."""
    starts = [0, *(changes.nonzero()[:, 0] + 1).tolist()]
    runs = [range(offset + a, offset + b) for a, b in zip(starts, [*starts[1:], len(marks)], strict=True)]
    sees = (marks[starts, None, 0] >= marks[None, starts, 1]).all(-1)
    for run, seen in zip(runs, (sees.tril() if causal else sees).tolist(), strict=True):
        yield run, [other for other, is_seen in zip(runs, seen, strict=True) if is_seen]


def _tokens(runs: Sequence[range], count: int, device: torch.device) -> Tokens:
    edges = list(accumulate(map(len, runs), initial=0))
    is_all = edges == [*(run.start for run in runs), count]
    index = None if is_all else torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])
    starts = mirrors.uploaded(torch.tensor(edges, dtype=torch.int32, device="cpu"), device)
    return Tokens(None if index is None else mirrors.uploaded(index, device), starts, max(map(len, runs)))
