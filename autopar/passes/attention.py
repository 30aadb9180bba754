"""Giving an attention the arguments that cost least: marks for its mask, and no fill where none can matter."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.linearity import is_zeros
from autopar.ir.graph import Node, Value
from autopar.ir.sizes import surely
from autopar.ops.decoding import appended
from autopar.ops.scoring import ABSORBING, Scoring
from autopar.passes.masks import MaskReader, Reading
from autopar.passes.padding import HIDDEN


def with_mask_read(
    named: Mapping[str, Any], reader: MaskReader, producer: Mapping[Value, Node]
) -> tuple[dict[str, Any], Reading | None]:
    """An attention's arguments, and the reading that replaces its mask. The marks and the rest are yet to be made."""
    queries, keys, is_general = named["q"].type.shape[2], named["k"].type.shape[2], "fill" in named
    scoring = Scoring(**{name: named[name] for name in Scoring._fields if name in named})
    reading = None if named["mask"] is None else reader.read(named["mask"], queries, keys)
    if reading:
        read = scoring._replace(mask=None, causal=scoring.causal or reading.causal)
        if reading.fill is not None:
            read = read._replace(fill=reading.fill, replaces="nothing")
        is_own_fill = not scoring.causal or read.fill == scoring.fill
        if _is_fill_idle(read, reading, named, reader, producer):
            scoring = _without_fill(read)
        elif is_own_fill and (is_general or not (read.has_fill or reading.rest)):
            scoring = read
        else:
            reading = None
    elif scoring.mask is None and scoring.bias is None and scoring.marks is None:
        scoring = _without_fill(scoring)
    found = {name: getattr(scoring, name) if name in Scoring._fields else value for name, value in named.items()}
    if "log_total" in found and is_zeros(producer[found["log_total"].value]):  # forward has become the usual operator
        found["log_total"] = None
    return found | {"window": reading.window if reading else named["window"]}, reading


def _is_fill_idle(
    scoring: Scoring, reading: Reading, named: Mapping[str, Any], reader: MaskReader, producer: Mapping[Value, Node]
) -> bool:
    """Whether it has a fill, and each query sees a key whose score that cannot compete with."""
    if not scoring.has_fill or scoring.bias is not None or reading.rest:
        return False
    q, k = named["q"], named["k"]
    is_cached = (call := producer[k.value].call) is not None and call.op is appended
    if is_cached and surely(q.type.shape[2] == 1):  # a token sees itself, and padding.py has judged the fill
        return scoring.fill <= HIDDEN
    return scoring.fill <= ABSORBING and reader.sees_itself(reading, q.type.shape[2], k.type.shape[2])


def _without_fill(scoring: Scoring) -> Scoring:
    return scoring._replace(fill=-math.inf, replaces="all", safe=True)


def _is_usual(scoring: Scoring) -> bool:
    return scoring.bias is None and scoring.draws is None and not scoring.cap and not scoring.has_fill


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, window: int = 0) -> Any:
    if not _is_usual(Scoring(*rest)):
        return NotImplemented
    out, lse = ops.attention(q, k, v, *rest[-5:], window=window)
    return out, lse, torch.zeros_like(lse)


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, window: int = 0) -> Any:
    out, top, log_total, _ = rest[:4]
    if not _is_usual(Scoring(*rest[4:])):
        return NotImplemented
    lse = top if log_total is None else top + log_total
    return ops.attention_backward(grad, q, k, v, out, lse, *rest[-5:], window=window)


REWRITES = {ops.general_attention: _forward, ops.general_attention_backward: _backward}
"""The usual operator has more kernels to choose from, and more passes know it."""
