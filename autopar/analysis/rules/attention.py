"""Attention splits by batch, by query, by key-value head, or by query head with keys and values whole."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules import scratch
from autopar.analysis.rules.piece import Part, Piece
from autopar.analysis.rules.rule import Bottleneck, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, TensorType
from autopar.ops.scoring import with_mark
from autopar.ops.tiles import TILE


def _rule(call: Call, text: str, q: TensorType, k: TensorType, local: Any) -> Rule:
    """The rule for a signature in which Q stands for a term with the queries' dims, and K for the keys'."""
    by_group = text.replace("Q", "batch (kv _) query").replace("K", "batch kv")
    rule = signature(call, by_group, sizes={"kv": k.shape[1]}, local=local)
    if q.shape[1] == k.shape[1]:
        return rule
    by_head = signature(call, text.replace("Q", "batch head").replace("K", "batch"))
    return replace(rule, factors=(*rule.factors, replace(by_head.by_name["head"], loops=False)))


def _flops(matmuls: int, call: Call) -> int:
    """The FLOPs of so many matmuls of the scores' size, without the tiles that the causal flag or a window skips."""
    q, k, causal, window = (call.named[name] for name in ("q", "k", "causal", "window"))
    twice_seen = k.shape[2] * (1 if causal else 2)
    return int(matmuls * math.prod(q.shape) * (min(twice_seen, 2 * (window + TILE)) if window else twice_seen))


_FORWARD = {"flops": partial(_flops, 2), "bottleneck": Bottleneck.ATTENTION, "scratch": scratch.attention}
_BACKWARD = _FORWARD | {"flops": partial(_flops, 5)}
_VISIBILITY = "batch query, batch, Q"


@register_rule(ops.attention, ops.general_attention, **_FORWARD)
def attention(call: Call, q: TensorType, k: TensorType, *_: Any, **__: Any) -> Rule:
    def local(piece: Piece, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Any:
        heads = _key_heads(piece.operands[0], piece.operands[1], q.device)
        if heads is not None:
            k, v = k.index_select(1, heads), v.index_select(1, heads)
        return call.op(q, k, v, *rest[:-5], *_visibility(piece.operands[0], k, *rest[-5:]))

    bias_and_draws = "Q, Q, " if "draws" in call.named else ""
    return _rule(call, f"Q, K, K, {bias_and_draws}{_VISIBILITY} -> Q, Q, Q", q, k, local)


@register_rule(ops.attention_backward, ops.general_attention_backward, **_BACKWARD)
def attention_backward(call: Call, _grad: TensorType, q: TensorType, k: TensorType, *_: Any, **__: Any) -> Rule:
    def local(piece: Piece, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Any:
        rest = (*rest[:-5], *_visibility(piece.operands[1], k, *rest[-5:]))
        heads = _key_heads(piece.operands[1], piece.operands[2], q.device)
        if heads is None:
            return call.op(grad, q, k, v, *rest)
        dq, dk, dv, *dmask = call.op(grad, q, k.index_select(1, heads), v.index_select(1, heads), *rest)
        return dq, torch.zeros_like(k).index_add(1, heads, dk), torch.zeros_like(v).index_add(1, heads, dv), *dmask

    general = "Q, Q, Q, " if "draws" in call.named else ""  # the second statistic, the bias and the draws
    return _rule(call, f"Q, Q, K, K, Q, Q, {general}{_VISIBILITY} -> Q, K, K, Q", q, k, local)


def _key_heads(q: Part, k: Part, device: torch.device) -> Tensor | None:
    """Which of the local key heads the local query heads attend to; None if that is all of them, in the usual way."""
    group = q.whole[1] // k.whole[1]
    if q.shape[1] == k.shape[1] * group:
        return None
    first_turn = replace(q, window=q.window and replace(q.window, start=0))
    wanted = [int(first_turn.to_global(1, head)) // group for head in range(q.shape[1])]
    run = math.gcd(len(wanted), *(i for i in range(1, len(wanted)) if wanted[i] != wanted[i - 1]))
    return k.locate(1, q.positions(1, device)[::run] // group)[0]


def _visibility(q: Part, k: Tensor, *visibility: Any) -> tuple[Any, ...]:
    """The kernels' causal flag counts queries from zero, so split queries get their positions as marks instead."""
    query_marks, key_marks, mask, causal, scale = visibility
    if not (causal and q.is_split(2)):
        return visibility
    marks = None if query_marks is None else (query_marks, key_marks)
    positions = q.positions(2, k.device)[None], torch.arange(k.size(2), device=k.device)[None]
    return *with_mark(marks, *positions), mask, False, scale
