"""Attention's factor `ring`: queries, keys and values are all split by token, and the keys and values go round.

Other axes may split the batch or the heads, and so may a chunk loop. See ops/ring.py.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules.attention import _key_heads
from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Factor, Rule
from autopar.analysis.rules.table import describe, operator_of
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Call
from autopar.ir.layout import R, Shard, digits, local_shape
from autopar.ir.mesh import Mesh
from autopar.ir.sizes import hint, is_same, settled
from autopar.ops.ring import Ring, ring_attention, ring_attention_backward

RING = "ring"
KERNELS = 8
"""For each block: attention's, and those that add its results to the totals."""

_IN_A_RING = {ops.attention: ring_attention, ops.attention_backward: ring_attention_backward}
_BY_TOKEN = ("grad", "q", "k", "v", "out", "lse")
_PASSED_ON = (*_BY_TOKEN, "query_marks", "key_marks", "causal", "scale")
_FOR_PRICING = ("window",)


@dataclass(frozen=True)
class RingLoad:
    """What one device does for a call in a ring, beside attention's arithmetic. Sizes are in bytes."""

    axis: int
    messages: int
    sent: int
    sent_last: int
    """Of those, after the last kernel, so that nothing hides them."""
    moved: int
    """Through the memory, for reading the operands again and adding up the steps' results."""
    kernels: int
    buffers: int


def has_uneven_work(call: Call) -> bool:
    """Whether an attention's queries may see unequal numbers of keys. Padding alone takes one mark, documents two.

    Packed rows lack the causal flag where their order comes from the positions that the model is given.
    """
    marks = call.named["query_marks"]
    return bool(call.named["causal"] or (marks is not None and marks.shape[2] > 1))


def ring_load(call: Call | None, strategy: Strategy, mesh: Mesh) -> RingLoad | None:
    """None unless the call is attention, and the strategy has a ring."""
    if call is None or call.op not in _IN_A_RING or RING not in strategy.factors:
        return None
    axis, is_backward = strategy.factors.index(RING), call.op is ops.attention_backward
    ranks, size, split = mesh[axis], call.named["q"].dtype.itemsize, strategy.splits[axis]
    pairs = zip(call.operands, strategy.operands, strict=True)
    q, k = [hint(math.prod(local_shape(x.shape, at, mesh))) * size for x, at in pairs][is_backward:][:2]
    assert split is not None
    has_runs = call.named["causal"] and hint(split.outer * ranks) < hint(call.named["q"].shape[2])
    kernels, wide = KERNELS * (1 + (ranks - 1) * (hint(split.outer) if has_runs else 1)), max(1, 4 // size)
    sent, buffers = (ranks - 1) * 2 * k, _buffers(q, k, size, is_backward)
    if not is_backward:
        return RingLoad(axis, ranks - 1, sent, 0, ranks * (3 + 4 * wide) * q, kernels, buffers)
    moved = ranks * ((5 + 2 * wide) * q + (4 + 4 * wide) * k)
    return RingLoad(axis, 2 * ranks - 1, sent + ranks * 2 * wide * k, 2 * wide * k, moved, kernels, buffers)


def _buffers(q: int, k: int, itemsize: int, is_backward: bool) -> int:
    """Given the bytes of q and of k: two steps' keys and values, their gradients, and a total in float32."""
    wide = max(1, 4 // itemsize)
    return 4 * k + wide * q + (4 * wide * k if is_backward else 0)


def _scratch(op: Any, device: str, result: Any, /, q: Tensor, k: Tensor, **rest: Any) -> int:
    """The ring's buffers, and what one block needs. A CPU widens a block's result before it adds it."""
    of_attention = operator_of(op).scratch
    assert of_attention is not None
    q_bytes, k_bytes = (x.numel() * x.element_size() for x in (q, k))
    widened = 4 * q.numel() if device == "cpu" and q.element_size() < 4 else 0
    block = max(widened, of_attention(device, result, q=q, k=k, mask=None, **rest))
    return _buffers(q_bytes, k_bytes, q.element_size(), op is ops.attention_backward) + block


def _has_a_ring(call: Call) -> bool:
    """Whether the ring computes this call: a sequence attends to itself, with no argument that it does not know."""
    given = {name for name, item in call.named.items() if item is not None}
    queries, keys = (call.named[name].shape[2] for name in "qk")
    return given <= {*_PASSED_ON, *_FOR_PRICING} and is_same([queries], [keys]) and hint(queries) > 1


def _with_ring(maker: Callable[..., Rule], call: Call, *args: Any, **kwargs: Any) -> Rule:
    """The rule of `maker`, with one more factor if the call allows it."""
    rule = maker(call, *args, **kwargs)
    if not _has_a_ring(call):
        return rule
    tensors = [name for name in _PASSED_ON[:-2] if call.named.get(name) is not None]
    operands = tuple(Shard(2) if name in _BY_TOKEN else Shard(1) if name == "query_marks" else R for name in tensors)
    results, tokens = (Shard(2),) * len(call.results), call.named["q"].shape[2]
    factor = Factor(RING, tokens, operands, results, False, communicates=True, excludes=frozenset({RING, "query"}))

    def local(piece: Piece, *args: Any, **kwargs: Any) -> Any:
        q, k = (piece.operands[tensors.index(name)] for name in "qk")
        if not k.is_split(2):
            return rule.local(piece, *args, **kwargs) if rule.local else call.op(*args, **kwargs)
        ((outer, ranks, axis),) = digits(k.layout, k.mesh, 2)
        group = piece.groups[axis] if piece.groups else ""
        ring = Ring(settled(tokens // (outer * ranks)), group, ranks, k.coordinate[axis])
        given = {name: item for name, item in zip(call.named, args, strict=False) if name in _PASSED_ON}
        return _run(_IN_A_RING[call.op], given, ring, _key_heads(q, k, given["q"].device))

    return replace(rule, factors=(*rule.factors, factor), local=local)


def _run(op: Any, given: dict[str, Any], ring: Ring, heads: Tensor | None) -> Any:
    """If another axis splits the query heads, only the key `heads` that this device's attend to go round."""
    if heads is None:
        return op(*given.values(), *ring)
    results = op(*(x.index_select(1, heads) if name in ("k", "v") else x for name, x in given.items()), *ring)
    if op is ring_attention:
        return results
    return results[0], *(torch.zeros_like(given["k"]).index_add(1, heads, x) for x in results[1:])


for _op, _in_a_ring in _IN_A_RING.items():
    describe(_op, rule=functools.partial(_with_ring, operator_of(_op).rule))  # type: ignore[arg-type]
    describe(_in_a_ring, scratch=functools.partial(_scratch, _op))
