"""Views, and the operators that join and pad tensors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Factor, Fusion, Rule
from autopar.analysis.rules.signature import dims_except, signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, TensorType
from autopar.ir.layout import Shard
from autopar.ir.sizes import divides, gcd, lcm

aten = torch.ops.aten


@register_rule(aten.reshape.default)
def reshape(_call: Call, x: TensorType, shape: Sequence[int]) -> Rule:
    """A factor is a run of digits of the flat index that lies within one dim both before and after."""
    factors = []
    for old, new in product(range(x.ndim), range(len(shape))) if math.prod(shape) else ():
        old_start, new_start = math.prod(x.shape[:old]), math.prod(shape[:new])
        start, end = lcm(old_start, new_start), gcd(old_start * x.shape[old], new_start * shape[new])
        if divides(start, end) and end // start > 1:
            before, after = Shard(old, start // old_start), Shard(new, start // new_start)
            factors.append(Factor(f"d{old}d{new}", end // start, (before,), (after,)))
    return Rule(tuple(factors), lambda piece, x, _: x.reshape(piece.shape))


@register_rule(aten.permute.default)
def permute(_call: Call, x: TensorType, order: Sequence[int]) -> str:
    return f"{dims_except(x.ndim)} -> {' '.join(f'd{dim}' for dim in order)}"


@register_rule(aten.expand.default)
def expand(call: Call, *_: Any, **__: Any) -> Rule:
    return signature(call, "... -> ...", local=lambda piece, x, *_, **__: x.expand(piece.shape))


def _with_blocks(rule: Rule, call: Call, dim: int, *edges: int) -> Rule:
    """Where every cut along `dim` falls between equal blocks, as in a fused QKV, each block splits alike."""
    size = gcd(*edges, *(type.shape[dim] for type in (*call.operands, *call.results)))
    if size < 2 or not all(type.shape[dim] for type in (*call.operands, *call.results)):
        return rule
    operands, results = (
        tuple(Shard(dim, t.shape[dim] // size) for t in side) for side in (call.operands, call.results)
    )
    return replace(rule, factors=(*rule.factors, Factor(f"block{dim}", size, operands, results)))


@register_rule(aten.slice.Tensor)
def slice_(call: Call, x: TensorType, dim: int, start: int, end: int, step: int) -> Rule:
    def local(piece: Piece, x: Tensor, *_: int) -> Any:
        return call.op(x, dim, piece.operands[0].scaled(dim, start), piece.operands[0].scaled(dim, end), step)

    term = dims_except(x.ndim, dim)
    rule = signature(call, f"{term} -> {term}", local=local)
    return _with_blocks(rule, call, dim, start) if step == 1 else rule


@register_rule(aten.cat.default, fusion=Fusion.REDUCTION)
def cat(call: Call, tensors: Sequence[TensorType], dim: int) -> Rule:
    term = dims_except(tensors[0].ndim, dim)
    rule = signature(call, f"{term} -> {term}", linear=[range(len(tensors))])
    return _with_blocks(rule, call, dim % tensors[0].ndim)


@register_rule(aten.constant_pad_nd.default, fusion=Fusion.POINTWISE)
def pad(call: Call, x: TensorType, widths: Sequence[int], value: float) -> Rule:
    def local(piece: Piece, x: Tensor, *_: Any) -> Any:
        return call.op(x, [piece.operands[0].scaled(-1 - i // 2, width) for i, width in enumerate(widths)], value)

    padded = {x.ndim - 1 - i // 2: widths[i] for i in range(0, len(widths), 2) if widths[i] or widths[i + 1]}
    term = dims_except(x.ndim, *padded)
    rule = signature(call, f"{term} -> {term}", linear=[] if value else [[0]], local=local)
    for dim, before in padded.items():
        rule = _with_blocks(rule, call, dim, before)
    return rule


@register_rule(aten.view_as_complex.default)
def as_complex(call: Call, *_: Any) -> Rule:
    def local(_: Piece, x: Tensor) -> Tensor:
        return torch.view_as_complex(x.clone(memory_format=torch.contiguous_format))

    return signature(call, "... _ -> ...", local=local)


@register_rule(aten.view_as_real.default)
def as_real(call: Call, *_: Any) -> Rule:
    return signature(call, "... -> ... _", local=lambda _, x: torch.view_as_real(x.clone()))
