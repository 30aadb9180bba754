"""Matmuls, convolutions, pooling and normalization."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.analysis.rules import scratch
from autopar.analysis.rules.microbatches import outside_loops
from autopar.analysis.rules.piece import Piece
from autopar.analysis.rules.rule import Bottleneck, Fusion, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import register_rule
from autopar.ir.graph import Call, TensorType

aten = torch.ops.aten


@register_rule(aten.mm.default, bottleneck=Bottleneck.MATMUL, scratch=scratch.matmul)
def mm(*_: Any) -> str:
    return "m k, k n -> m n"


@register_rule(aten.bmm.default, scratch=scratch.matmul)
def bmm(*_: Any) -> str:
    return "b m k, b k n -> b m n"


@register_rule(aten.addmm.default, bottleneck=Bottleneck.MATMUL, scratch=scratch.matmul)
def addmm(_call: Call, bias: TensorType, *_: Any, **__: Any) -> str:
    return f"+{'m n' if bias.ndim == 2 else 'n'}, m k, k n -> m n"


def matmul_flops(call: Call) -> int:
    """The FLOPs of a product whose left factor is the argument `a` or `x`, with every row counted."""
    return 2 * math.prod((call.named.get("a") or call.named["x"]).shape) * call.results[0].shape[-1]


@register_rule(ops.live_mm, bottleneck=Bottleneck.MATMUL, scratch=scratch.matmul, flops=matmul_flops)
def live_mm(*_: Any, **__: Any) -> str:
    return "+n, m k, k n, m -> m n"


@register_rule(ops.live_outer, bottleneck=Bottleneck.MATMUL, scratch=scratch.matmul, flops=matmul_flops)
def live_outer(*_: Any) -> str:
    return "m k, k n, k -> m n"


@register_rule(ops.seen_tokens, ops.blind_rows)
def seen_tokens(_call: Call, _live: TensorType, queries: TensorType | None, keys: TensorType | None, *_: Any) -> str:
    first, second = ("b" if marks and marks.shape[0] != 1 else "_" for marks in (queries, keys))
    return f"b, {first}, {second} -> b"


@register_rule(ops.live_first)
def live_first(*_: Any) -> str:
    return "g -> g, g, g"


@register_rule(ops.mirrored, recomputable=False)
def mirrored(call: Call, *_: Any) -> Rule:
    """The host may wait for each call, so there is one in a step."""
    return outside_loops(signature(call, "... -> ..."))


@register_rule(ops.grouped_mm, ops.grouped_outer, flops=matmul_flops)
def grouped(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, x: Tensor, y: Tensor, ends: Tensor) -> Any:
        if piece.operands[0].is_split(0):
            ends = torch.searchsorted(piece.operands[0].positions(0), ends.long())
        return call.op(x, y, ends)

    text = "m k, _ k n, _ -> m n" if call.op is ops.grouped_mm else "m k, m n, _ -> _ k n"
    return signature(call, text, local=local)


@register_rule(ops.ctc, scratch=scratch.ctc)
def ctc(*_: Any) -> str:
    return "_ row _, _, row, row, row -> row, _ row _"


@register_rule(aten.linalg_solve_triangular.default)
def solve_triangular(*_: Any, **__: Any) -> str:
    return "... _ _, ... _ _ -> ... _ _"


def _convolution_terms(transposed: bool, groups: int) -> tuple[str, str, str, str]:
    """Of the input, weight, bias and output."""
    if groups > 1:
        return "n (g _)", "(g _)", "(g _)", "n (g _)"
    return "n i", "i o" if transposed else "o i", "o", "n o"


@register_rule(aten.convolution.default, scratch=scratch.convolution)
def convolution(call: Call, *args: Any) -> Rule:
    def local(piece: Piece, *args: Any) -> Any:
        return call.op(*args[:-1], piece.operands[0].scaled(1, groups) if groups > 1 else 1)

    transposed, _, groups = args[-3:]
    x, weight, bias, out = _convolution_terms(transposed, groups)
    return signature(call, f"{x}, {weight}, +{bias} -> {out}", sizes={"g": groups}, local=local)


@register_rule(aten.convolution_backward.default, scratch=scratch.convolution_backward)
def convolution_backward(call: Call, *args: Any) -> Rule | None:
    def local(piece: Piece, *args: Any) -> Any:
        return call.op(*args[:-2], piece.operands[1].scaled(1, groups) if groups > 1 else 1, wanted)

    transposed, _, groups, wanted = args[-4:]
    x, weight, _, out = _convolution_terms(transposed, groups)
    text = f"{out}, {x}, {weight} -> {x}, {weight}, _"
    return None if wanted[2] else signature(call, text, sizes={"g": groups}, local=local)


_SPATIAL_DIMS = {
    getattr(aten, name.format(count) + suffix).default: count
    for name, counts in {
        "max_pool{}d_with_indices": (2, 3),
        "avg_pool{}d": (2, 3),
        "_adaptive_avg_pool{}d": (2, 3),
        "adaptive_max_pool{}d": (2, 3),
        "reflection_pad{}d": (1, 2, 3),
        "replication_pad{}d": (1, 2, 3),
    }.items()
    for count in counts
    for suffix in ("", "_backward")
}
_UPSAMPLINGS = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")


@register_rule(*_SPATIAL_DIMS)
def per_channel(call: Call, *_: Any) -> str:
    term = "..." + " _" * _SPATIAL_DIMS[call.op]
    return f"{', '.join([term] * len(call.operands))} -> {term}, {term}"


@register_rule(*(getattr(aten, f"upsample_{kind}").default for kind in _UPSAMPLINGS))
def upsample(*_: Any) -> str:
    return "n c -> n c"


@register_rule(*(getattr(aten, f"upsample_{kind}_backward").default for kind in _UPSAMPLINGS))
def upsample_backward(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, grad: Tensor, output_size: Sequence[int], _input_size: Sequence[int], *rest: Any) -> Any:
        return call.op(grad, output_size, piece.shape, *rest)

    return signature(call, "n c -> n c", local=local)


@register_rule(aten.native_layer_norm.default, fusion=Fusion.BY_ROW, scratch=scratch.contiguous_copies)
def layer_norm(call: Call, _x: TensorType, normalized: Sequence[int], *_: Any) -> Rule:
    rows = "..." + " _" * len(normalized)
    return signature(call, f"{rows}, _, _ -> {rows}, {rows}, {rows}")


@register_rule(aten.native_layer_norm_backward.default, fusion=Fusion.BY_ROW, scratch=scratch.contiguous_copies)
def layer_norm_backward(call: Call, _grad: TensorType, _x: TensorType, normalized: Sequence[int], *_: Any) -> Rule:
    def local(_: Piece, *args: Any) -> Any:  # the CPU kernel misreads statistics that are not contiguous
        return call.op(*args[:3], args[3].contiguous(), args[4].contiguous(), *args[5:])

    rows = "..." + " _" * len(normalized)
    text = f"{rows}, {rows}, {rows}, {rows}, _, _ -> {rows}, _, _"
    return signature(call, text, local=local)


@register_rule(
    aten.native_group_norm.default, aten.native_group_norm_backward.default, scratch=scratch.contiguous_copies
)
def group_norm(call: Call, *args: Any) -> Rule:
    def local(piece: Piece, *args: Any) -> Any:
        x, tensors = args[0], [None if t is None else t.contiguous() for t in args[:-5]]
        return call.op(*tensors, *x.shape[:2], math.prod(x.shape[2:]), piece.operands[0].scaled(1, groups), args[-1])

    groups, x, channels = args[-2], "n (g _)", "(g _)"
    forward = f"{x}, {channels}, {channels} -> {x}, n g, n g"
    backward = f"{x}, {x}, n g, n g, {channels} -> {x}, {channels}, {channels}"
    text = forward if call.op == aten.native_group_norm.default else backward
    return signature(call, text, sizes={"g": groups}, local=local)
