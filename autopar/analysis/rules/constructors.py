"""Tensors made from nothing: each device makes only its part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Fusion, Rule
from autopar.analysis.rules.signature import linear_factors, signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call
from autopar.ir.layout import Shape
from autopar.ops.hashing import LOW_BITS, mix

aten = torch.ops.aten


@register_rule(aten.full.default, fusion=Fusion.POINTWISE)
def full(call: Call, _shape: Any, value: Any, **_: Any) -> Rule:
    def local(piece: Piece, *_: Any, **__: Any) -> Tensor:
        return torch.full(piece.shape, value, dtype=call.results[0].dtype, device="cpu")

    zero_is_partial = linear_factors(call, [[]] if value == 0 else [])
    return Rule((*signature(call, "-> ...").factors, *zero_is_partial), local)


@register_rule(aten.arange.default, aten.arange.start, aten.arange.start_step, fusion=Fusion.POINTWISE)
def arange(call: Call, *_: Any, **__: Any) -> Rule:
    def local(piece: Piece, *args: Any, **kwargs: Any) -> Any:
        whole = call.op(*args, **kwargs | {"dtype": call.results[0].dtype})
        return whole[piece.results[0].positions(0)] if piece.results[0].is_split(0) else whole

    return signature(call, "-> n", local=local)


@register_rule(ops.uniform, fusion=Fusion.POINTWISE)
def uniform(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, seed: Tensor, _size: Any) -> Tensor:
        part = piece.results[0]
        return hash_positions(seed, part.whole, [part.positions(dim, seed.device) for dim in range(len(part.whole))])

    return signature(call, "_ -> ...", local=local)


def hash_positions(seed: Tensor, whole: Shape, positions: Sequence[Any]) -> Tensor:
    """Each sample is a hash of the seed and its global position, so every layout and every repeat draws the same."""
    row = column = torch.zeros((), dtype=torch.int64, device=seed.device)
    for size, index in zip(whole[:-1], positions, strict=False):
        row = (row * size + index)[..., None]
    if whole:
        column = positions[-1]
    low, high = seed & LOW_BITS, (seed >> 32) & LOW_BITS
    row_key = mix(mix((row & LOW_BITS) ^ low) ^ (row >> 32) ^ high)
    column_key = mix((mix((column & LOW_BITS) ^ high) + low + (column >> 32)) & LOW_BITS)
    return (mix(row_key ^ column_key) >> 8).to(torch.float32) * 2**-24
