"""Reading and writing by index. Indices are always global."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Bottleneck, Factor, Fusion, Rule
from autopar.analysis.rules.signature import dims_except, signature
from autopar.analysis.rules.table import describe, register_rule
from autopar.ir.graph import Call, TensorType
from autopar.ir.layout import P, Placement, R, Shard

aten = torch.ops.aten


@register_rule(aten.embedding.default, fusion=Fusion.REDUCTION, bottleneck=Bottleneck.LOOKUP)
def embedding(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, table: Tensor, index: Tensor, *_: Any) -> Any:
        if not piece.operands[0].is_split(0):
            return call.op(table, index)
        index, mine = piece.operands[0].locate(0, index)
        return torch.where(mine[..., None], call.op(table, index), 0)

    return signature(call, "vocab d, ... -> ... d", local=local)


@register_rule(aten.embedding_dense_backward.default)
def embedding_backward(call: Call, _grad: TensorType, index: TensorType, _rows: int, padding: int, scale: bool) -> Rule:
    def local(piece: Piece, grad: Tensor, index: Tensor, *_: Any) -> Any:
        rows = piece.shape[0]
        if not piece.results[0].is_split(0):
            return call.op(grad, index, rows, padding, scale)
        own, mine = piece.results[0].locate(0, index)
        spare_row = torch.where(mine & (index != padding), own, rows)
        return call.op(grad, spare_row, rows + 1, rows, scale)[:rows]

    tokens = "_ " * index.ndim if scale else "..."  # frequencies are counted over all tokens
    return signature(call, f"{tokens} d, {tokens} -> vocab d", linear=[[0]], local=local)


def _shared(dim: int, name: str, *types: TensorType) -> str:
    """A term for tensors that are indexed along `dim`. Other dims split where all of them have one size."""
    names = [f"d{d}" if len({type.shape[d] for type in types}) == 1 else "_" for d in range(types[0].ndim)]
    names[dim] = name
    return " ".join(names)


@register_rule(aten.gather.default, fusion=Fusion.REDUCTION, bottleneck=Bottleneck.LOOKUP)
def gather(call: Call, x: TensorType, dim: int, index: TensorType, **_: Any) -> Rule | None:
    def local(piece: Piece, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
        if not piece.operands[0].is_split(dim):
            return x.gather(dim, index)
        index, mine = piece.operands[0].locate(dim, index)
        return torch.where(mine, x.gather(dim, index), 0)

    if not x.ndim == index.ndim > 0:
        return None
    source, picks = _shared(dim, "source", x, index), _shared(dim, "picks", x, index)
    return signature(call, f"{source}, {picks} -> {picks}", local=local)


@register_rule(
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two),
)
def scatter(call: Call, x: TensorType, dim: int, index: TensorType, source: Any, *_: Any, **__: Any) -> str | None:
    if {type.ndim for type in call.operands} != {x.ndim} or not x.ndim:
        return None
    adds = call.op == aten.scatter_add.default and source.shape[dim] == index.shape[dim]
    target, picks = _shared(dim, "_", *call.operands), _shared(dim, "picks" if adds else "_", *call.operands)
    return f"+{target}, {', '.join([picks] * (len(call.operands) - 1))} -> {target}"


@register_rule(aten.index_select.default, fusion=Fusion.REDUCTION, bottleneck=Bottleneck.LOOKUP)
def index_select(_call: Call, x: TensorType, dim: int, index: TensorType) -> str | None:
    result = dims_except(x.ndim, dim, fill="picks")
    return f"{dims_except(x.ndim, dim)}, picks -> {result}" if x.ndim and index.ndim else None


def _picked_dims(x: TensorType, indices: Sequence[TensorType | None]) -> list[tuple[int, int | None, int]] | None:
    """For each dim of `x[indices]`: its size, the dim of x that it is, if any, and else its place from the right."""
    used = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not used or any(index.dtype in (torch.bool, torch.uint8) for index in used.values()):
        return None
    shape = torch.broadcast_shapes(*(index.shape for index in used.values()))
    dims: list[tuple[int, int | None, int]] = [(size, d, 0) for d, size in enumerate(x.shape) if d not in used]
    at = min(used) if max(used) - min(used) + 1 == len(used) else 0
    dims[at:at] = [(size, None, d - len(shape)) for d, size in enumerate(shape)]
    return dims


def _from_right(type: TensorType, place: int) -> Placement:
    return Shard(type.ndim + place) if -place <= type.ndim and type.shape[place] > 1 else R


@register_rule(aten.index.Tensor, fusion=Fusion.REDUCTION, bottleneck=Bottleneck.LOOKUP)
def index(call: Call, x: TensorType, indices: Sequence[TensorType | None]) -> Rule | None:
    dims = _picked_dims(x, indices)
    factors = []
    for dim, (size, own, place) in enumerate(dims or ()):
        picks = [_from_right(type, place) if own is None else R for type in call.operands[1:]]
        factors.append(Factor(f"d{dim}", size, (R if own is None else Shard(own), *picks), (Shard(dim),)))
    return None if dims is None else Rule(tuple(f for f in factors if f.size > 1))


@register_rule(aten.index_put.default)
def index_put(
    call: Call, x: TensorType, indices: Sequence[TensorType | None], values: TensorType, accumulate: bool
) -> Rule | None:
    dims = _picked_dims(x, indices)
    if dims is None or values.ndim > len(dims):
        return None
    factors = []
    for dim, (size, own, place) in enumerate(dims):
        picks = [_from_right(type, place) if own is None else R for type in call.operands[1:-1]]
        target = P if own is None else Shard(own)
        if size > 1 and (own is not None or (accumulate and x.dtype != torch.bool)):
            factors.append(Factor(f"d{dim}", size, (target, *picks, _from_right(values, dim - len(dims))), (target,)))
    return Rule(tuple(factors))


describe(aten.nonzero_static.default, recomputable=False)  # a mask that rounds another way would have another count
