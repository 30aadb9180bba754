"""Ring attention: each rank keeps its queries, and the keys and values go round.

The ranks of `group` hold the sequence in runs of `run` tokens, which are dealt out in turn. q, k, v and the queries'
marks are one rank's, and the keys' marks are the whole sequence's. In step s, a rank attends to the keys of the rank s
places before it, and passes those on meanwhile. The steps' results are merged by their log-sum-exps. In backward, the
gradients of k and v follow a step behind, in float32, until they are back where they began.

With runs of one token, each rank has an even share of every document, and each step is one causal kernel:

    rank 1 of 3 has    tokens 1 4 7
    keys 1 4 7         causal
    keys 0 3 6         causal
    keys 2 5 8         causal, for queries 4 7 and keys 2 5

Every message is a collective of the whole group, and all ranks start the same ones in one order, whatever the marks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops import prepared
from autopar.ops.attention import attention, attention_backward
from autopar.ops.defining import define
from autopar.ops.sdpa import Gradients, empty_token_major


class Ring(NamedTuple):
    """The operators' last arguments. Without a `group`, the device runs alone and takes its own keys for all."""

    run: int
    group: str
    ranks: int
    rank: int

    def start_passing(self, message: Tensor) -> Tensor:
        """Send a message to the next rank. The result is the previous rank's, once it has `arrived`."""
        if not self.group:
            return message.clone()
        source, target = (self.rank - 1) % self.ranks, (self.rank + 1) % self.ranks
        received, sent = ([len(message) * (rank == peer) for rank in range(self.ranks)] for peer in (source, target))
        return _torch.collectives.all_to_all_single(message, received, sent, self.group)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Block:
    """One call of `attention` in a step: some of this rank's queries, and the first keys of those that are here."""

    rows: slice
    keys: slice
    causal: bool
    query_marks: Tensor | None = None
    key_marks: Tensor | None = None
    cache: prepared.Prepared = field(default_factory=lambda: prepared.Prepared(prepared.may_wait()))
    """Its own, as a large ring's blocks would push each other out of the step's."""

    def run(self, op: Any, scale: float, *tensors: Tensor) -> Any:
        """`attention` or its backward, on the block's parts of their tensors."""
        with self.cache.shared():
            return op(*tensors, self.query_marks, self.key_marks, None, self.causal, scale)

    def blind(self, q: Tensor) -> Tensor | None:
        """Which queries see no key, if there are marks."""
        if self.query_marks is None or self.key_marks is None:
            return None
        with self.cache.shared():
            return prepared.once(_blind, self.query_marks, self.key_marks, self.causal, q.dtype, q.size(3))


def _blind(query_marks: Tensor, key_marks: Tensor, causal: bool, dtype: torch.dtype, width: int) -> Tensor:
    """Such a query's log-sum-exp is 0, as another's may be. But only it gets zeros from values that are all ones."""
    rows = max(len(query_marks), len(key_marks))
    q, k = (marks.new_zeros(rows, 1, marks.size(1), width, dtype=dtype) for marks in (query_marks, key_marks))
    return attention(q, k, k + 1, query_marks, key_marks, None, causal, 1.0)[0][..., 0] == 0  # type: ignore[no-any-return]


def blocks(ring: Ring, source: int, tokens: int, causal: bool) -> Iterator[tuple[slice, slice, bool]]:
    """Queries, the keys of the rank `source` that they may see, and whether only causally. Each rank has `tokens`."""
    is_later = source > ring.rank
    if not causal or source == ring.rank:
        yield slice(0, tokens), slice(0, tokens), causal
    elif ring.run == 1 and tokens > is_later:
        yield slice(int(is_later), tokens), slice(0, tokens - is_later), True
    else:
        for start in range(ring.run * is_later, tokens, ring.run):
            yield slice(start, start + ring.run), slice(0, start if is_later else start + ring.run), False


def _steps(
    query_marks: Tensor | None, key_marks: Tensor | None, ring: Ring, tokens: int, causal: bool
) -> list[list[Block]]:
    """The blocks of each step."""
    steps = []
    for step in range(ring.ranks):
        source = (ring.rank - step) % ring.ranks
        found = blocks(ring, source, tokens, causal)
        if query_marks is None or key_marks is None:
            steps.append([Block(*each) for each in found])
            continue
        theirs = torch.unflatten(key_marks, 1, (-1, ring.ranks, ring.run))[:, :, source].flatten(1, 2)
        steps.append([Block(rows, keys, flag, query_marks[:, rows], theirs[:, keys]) for rows, keys, flag in found])
    return steps


def _rounds(
    k: Tensor, v: Tensor, query_marks: Tensor | None, key_marks: Tensor | None, causal: bool, ring: Ring
) -> Iterator[tuple[list[Block], list[Tensor]]]:
    """Each step's blocks, and its keys and values in a list that is then emptied. The next ones travel meanwhile."""
    if query_marks is None or key_marks is None:
        steps = _steps(None, None, ring, k.size(2), causal)
    else:
        steps = prepared.once(_steps, query_marks, key_marks, ring, k.size(2), causal)
    message = torch.stack([k.transpose(1, 2), v.transpose(1, 2)]).contiguous()
    for step, own in enumerate(steps):
        here = list(_torch.arrived(message).transpose(2, 3))
        if step < ring.ranks - 1:
            message = ring.start_passing(message)
        yield own, here
        here.clear()


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    query_marks, key_marks, causal, scale, *ring = rest
    wide = torch.promote_types(q.dtype, torch.float32)
    nothing = torch.finfo(wide).min  # finite, or merging two queries that have seen nothing would give NaN
    out, lse = empty_token_major(q, wide).zero_(), q.new_full(q.shape[:3], nothing, dtype=wide)
    for own, here in _rounds(k, v, query_marks, key_marks, causal, Ring(*ring)):
        for block in own:
            _attend(block, scale, *(x[:, :, block.rows] for x in (q, out, lse)), *(x[:, :, block.keys] for x in here))
    return out.to(q.dtype), lse.masked_fill_(lse == nothing, 0)


def _attend(block: Block, scale: float, q: Tensor, out: Tensor, lse: Tensor, k: Tensor, v: Tensor) -> None:
    """Merge one block's attention into `out` and `lse`."""
    blind = block.blind(q)
    part, own = block.run(attention, scale, q, k, v)
    if blind is not None:
        own = own.masked_fill(blind, -torch.inf)
    both = torch.logaddexp(lse, own)
    out.mul_((lse - both).exp_()[..., None]).addcmul_(part, (own - both).exp_()[..., None])
    lse.copy_(both)


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Gradients:
    query_marks, key_marks, causal, scale, *settings = rest
    ring, dq = Ring(*settings), empty_token_major(q, lse.dtype).zero_()
    sums = k.new_zeros(2, *k.transpose(1, 2).shape, dtype=lse.dtype)
    for own, here in _rounds(k, v, query_marks, key_marks, causal, ring):
        for block in own:
            before, after = ([x[:, :, block.rows] for x in pair] for pair in ((grad, q), (out, lse)))
            parts = block.run(attention_backward, scale, *before, *(x[:, :, block.keys] for x in here), *after)
            dq[:, :, block.rows].add_(parts[0])
            for index in (0, 1):  # they have travelled while the kernel ran
                _torch.arrived(sums)[index, :, block.keys].add_(parts[1 + index].transpose(1, 2))
            del parts
        sums = ring.start_passing(_torch.arrived(sums))
    dq = dq.to(q.dtype)
    dk, dv = (x.to(k.dtype, copy=True).transpose(1, 2) for x in _torch.arrived(sums))
    return dq, dk, dv


def _results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return empty_token_major(q), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Gradients:
    return empty_token_major(q), empty_token_major(k), empty_token_major(v)


_REST = "Tensor? query_marks, Tensor? key_marks, bool causal, float scale, SymInt run, str group, int ranks, int rank"
ring_attention = define(
    f"ring_attention(Tensor q, Tensor k, Tensor v, {_REST}) -> (Tensor, Tensor)", _forward, _results
)
ring_attention_backward = define(
    f"ring_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_REST})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _gradients,
)
