"""Guards, and functions that run in plain PyTorch: the operators of ops/host.py."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Factor, Rule
from autopar.analysis.rules.table import describe, register_rule
from autopar.ir.graph import Call, TensorType
from autopar.ir.layout import P, R, Shard
from autopar.ops import host
from autopar.ops.host import Outline


def outline_of(call: Call) -> Outline:
    return Outline.parse(call.args[-1])


def _elements(outline: Outline, tensors: Sequence[TensorType | Tensor]) -> int:
    return 1 if outline.lead is None else math.prod(tensors[outline.lead].shape)


def _flops(call: Call) -> int:
    return int(outline_of(call).flops * _elements(outline_of(call), (*call.operands[1:], *call.results)))


def _effort(call: Call) -> tuple[float, int]:
    outline, own = outline_of(call), sum(type.nbytes for type in (*call.operands, *call.results))
    return max(1, outline.traffic * _elements(outline, (*call.operands[1:], *call.results)) / own), outline.kernels


def _scratch(_device: str, results: list[Tensor], /, operands: list[Tensor], outline: str, **_: Any) -> int:
    return int(Outline.parse(outline).scratch * _elements(Outline.parse(outline), [*operands, *results]))


@register_rule(*host.FUNCTIONS, flops=_flops, effort=_effort, scratch=_scratch)
def function(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, handle: Tensor, operands: list[Tensor], _sizes: Any, text: str) -> Any:
        return call.op(handle, operands, [size for part in piece.results for size in part.shape], text)

    factors, count = [], len(call.operands) - 1
    for number, dims in enumerate(outline_of(call).splits):
        types = zip((*call.operands[1:], *call.results), dims, strict=True)
        size = next(type.shape[dim] for type, dim in types if dim is not None)
        operands = (R, *(R if dim is None else Shard(dim) for dim in dims[:count]))
        factors.append(Factor(f"f{number}", size, operands, tuple(P if d is None else Shard(d) for d in dims[count:])))
    return Rule(tuple(factors), local)


describe(host.guard, rule=lambda *_: Rule())
describe(*host.BARRIERS, recomputable=False)
