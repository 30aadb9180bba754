"""Tensors made from nothing: each device makes only its part."""

import math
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
from autopar.ir.layout import Shape, Shard
from autopar.ops.hashing import sample

aten = torch.ops.aten


@register_rule(aten.full.default, fusion=Fusion.POINTWISE)
def full(call: Call, _shape: Any, value: Any, **_: Any) -> Rule:
    def local(piece: Piece, *_: Any, **__: Any) -> Tensor:
        return torch.full(piece.shape, value, dtype=call.results[0].dtype, device="cpu")

    zero_is_partial = linear_factors(call, [[]] if value == 0 else [])
    return Rule((*signature(call, "-> ...").factors, *zero_is_partial), local)


@register_rule(aten.linspace.default, aten.logspace.default)  # not fused: as indices, their last bit shows
@register_rule(aten.arange.default, aten.arange.start, aten.arange.start_step, fusion=Fusion.POINTWISE)
def arange(call: Call, *_: Any, **__: Any) -> Rule:
    def local(piece: Piece, *args: Any, **kwargs: Any) -> Any:
        whole = call.op(*args, **kwargs | {"dtype": call.results[0].dtype, "device": "cpu"})
        return whole[piece.results[0].positions(0)] if piece.results[0].is_split(0) else whole

    return signature(call, "-> n", local=local)


@register_rule(ops.uniform, fusion=Fusion.POINTWISE)
def uniform(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, seed: Tensor, _size: Any) -> Tensor:
        part = piece.results[0]
        return hash_positions(seed, part.whole, [part.positions(dim, seed.device) for dim in range(len(part.whole))])

    return signature(call, "_ -> ...", local=local)


@register_rule(ops.own_uniform, fusion=Fusion.POINTWISE)
def own_uniform(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, seed: Tensor, _size: Any, own: int, first: int, batch: int) -> Tensor:
        part = piece.results[0]
        whole, positions = list(part.whole), [part.positions(dim, seed.device) for dim in range(len(part.whole))]
        axes = len(part.mesh) - bool(part.window)  # a loop's turns are no ranks
        if rows := next((at for at in part.layout[:axes] if isinstance(at, Shard)), None):
            index, ranks = positions[rows.dim], math.prod(part.mesh[:axes])
            run = whole[rows.dim] // (rows.outer * ranks)
            start = (index // (ranks * run) * batch + first) * (run // own)
            positions[rows.dim], whole[rows.dim] = start + index - index // run * run, rows.outer * batch * (run // own)
        return hash_positions(seed, tuple(whole), positions)

    return signature(call, "_ -> ...", local=local)


@register_rule(ops.uniform_at, fusion=Fusion.POINTWISE)
def uniform_at(*_: Any) -> str:
    return "_, ..., column -> ... column"


def hash_positions(seed: Tensor, whole: Shape, positions: Sequence[Any]) -> Tensor:
    """Each sample is a hash of the seed and its global position, so every layout and every repeat draws the same."""
    row = column = torch.zeros((), dtype=torch.int64, device=seed.device)
    for size, index in zip(whole[:-1], positions, strict=False):
        row = (row * size + index)[..., None]
    if whole:
        column = positions[-1]
    return sample(seed, row, column)
