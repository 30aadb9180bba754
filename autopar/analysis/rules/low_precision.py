"""The operators of ops/packing.py and ops/float8.py. A shard takes whole blocks."""

import math
from typing import Any

from torch import Tensor

from autopar.analysis.rules.layers import matmul_flops
from autopar.analysis.rules.rule import Bottleneck, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import describe, register_rule
from autopar.ir.graph import Call, TensorType
from autopar.ops import float8, packing


def _parts(_device: str, result: Tensor, /, x: Tensor, **_: Any) -> int:
    return 24 * min(packing.AT_ONCE, max(x.numel(), result.numel()))


@register_rule(packing.pack, scratch=_parts)
def pack(call: Call, *_: Any) -> Rule:
    return signature(call, "... (block _) -> ... block _", sizes={"block": call.results[0].shape[-2]})


@register_rule(packing.unpack, scratch=_parts)
def unpack(call: Call, x: TensorType, *_: Any) -> Rule:
    return signature(call, "... block _ -> ... (block _)", sizes={"block": x.shape[-2]})


def _linear(call: Call, _bias: Any, _a: TensorType, weight: TensorType, transposed: bool, *_: Any) -> Rule:
    text = "+n, m (k _), n k _ -> m n" if transposed else "+(n _), m k, k n _ -> m (n _)"
    return signature(call, text, sizes={"k" if transposed else "n": weight.shape[1]})


def _expanded(_device: str, _result: Tensor, /, a: Tensor, weight: Tensor, format: str, **_: Any) -> int:
    return math.prod(packing.FORMATS[format].dense_shape(weight.shape)) * a.itemsize + 24 * packing.AT_ONCE


register_rule(packing.packed_mm, flops=matmul_flops, scratch=_expanded)(_linear)


def _casting(call: Call) -> int:
    """Beyond the operands' own bytes: an element is written as float8, and the matmul reads that."""
    return 2 * sum(math.prod(type.shape) for type in call.operands)


_MATMUL = {"flops": matmul_flops, "shuffled": _casting, "bottleneck": Bottleneck.FLOAT8, "effort": lambda _: (1, 4)}

register_rule(float8.float8_linear, **_MATMUL)(_linear)


@register_rule(float8.float8_outer, **_MATMUL)
def float8_outer(*_: Any) -> str:
    return "m k, k n -> m n"


def _emulation(device: str, result: Tensor, /, a: Tensor, b: Tensor, **_: Any) -> int:
    is_padded = any(size % float8.ALIGNMENT for size in b.shape if isinstance(size, int))
    return (a.numel() + b.numel() + result.numel()) * (4 if device == "cpu" else 2 if is_padded else 0)


describe(float8.scaled_mm, scratch=_emulation)
