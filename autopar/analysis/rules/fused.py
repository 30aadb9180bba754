"""The operators of ops/layers.py."""

from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Fusion, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call
from autopar.ir.layout import P, Partial

_SIGNATURES = {
    ops.rms_norm: "... _, _ -> ... _, ... _",
    ops.rms_norm_backward: "... _, ... _, _, ... _ -> ... _, _",
    ops.rotary: "... _, ... _, ... _ -> ... _",
    ops.rotary_backward: "... _, ... _, ... _ -> ... _",
    ops.gated: "..., ... -> ...",
    ops.gated_backward: "..., ..., ... -> ..., ...",
    ops.sum_exp: "... class, ... _ -> ... _",
    ops.top_logit: "... class -> ... _",
}


@register_rule(*_SIGNATURES, fusion=Fusion.REDUCTION)
def layer(call: Call, *_: Any) -> Rule:
    reduce = Partial("max", keeps_nan=False) if call.op is ops.top_logit else P  # a NaN shows in `sum_exp`
    return signature(call, _SIGNATURES[call.op], reduce=reduce)


@register_rule(ops.logits_gradient, fusion=Fusion.POINTWISE)
def logits_gradient(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, logits: Tensor, top: Tensor, scale: Tensor, target: Tensor, label: Tensor) -> Any:
        if piece.operands[0].is_split(-1):
            index, mine = piece.operands[0].locate(-1, target)
            target = torch.where(mine, index, -1)
        return call.op(logits, top, scale, target, label)

    text = "... class, ... _, ... _, ... _, ... _ -> ... class"
    return signature(call, text, local=local)
