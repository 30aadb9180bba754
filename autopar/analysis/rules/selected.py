"""Work on the rows that a mask selects. The tracer has proved along which dims of the mask it splits."""

import math
from typing import Any

from torch import Tensor

from autopar.analysis.rules.rule import Factor, Rule
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call
from autopar.ir.layout import P, R, Shard
from autopar.ir.sizes import hint
from autopar.ops.selected import Selected, on_selected


def _work(call: Call) -> Selected:
    return Selected.parse(call.named["work"])


def _rows(call: Call) -> float:
    """How many are expected."""
    return _work(call).share * int(hint(math.prod(call.operands[0].shape)))


def _scratch(_device: str, _results: Any, /, operands: list[Tensor], work: str) -> int:
    """If the mask selects all."""
    return Selected.parse(work).scratch * operands[0].numel()


@register_rule(
    on_selected,
    flops=lambda call: int(_work(call).flops * _rows(call)),
    shuffled=lambda call: int(_work(call).traffic * _rows(call)),
    effort=lambda call: (1, len(_work(call).program["steps"])),
    scratch=_scratch,
)
def selected(call: Call, *_: Any) -> Rule:
    factors, count = [], len(call.operands)
    for number, dims in enumerate(_work(call).splits):
        sizes = (type.shape[dim] for type, dim in zip(call.operands, dims, strict=False) if dim is not None)
        operands = tuple(R if dim is None else Shard(dim) for dim in dims[:count])
        results = tuple(P if dim is None else Shard(dim) for dim in dims[count:])
        factors.append(Factor(f"token{number or ''}", min(sizes, key=hint), operands, results))
    return Rule(tuple(factors))
