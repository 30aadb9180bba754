"""What an operator allocates and frees inside itself.

The CPU's figures were measured with torch 2.14. CUDA's are read off PyTorch's kernels; cuDNN's workspace is not among
them, and is left to the reserve.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

import autopar_kernels as kernels
from autopar import _torch, ops
from autopar.codegen.fusion import hidden_bytes
from autopar.ops.attention import BLOCK

aten, c10d = torch.ops.aten, _torch.collectives

_WANT_CONTIGUOUS = ("softmax", "layer_norm", "group_norm")
_GLOO_RING_BUFFERS = 2 * 2**20


def scratch(node: fx.Node, device: str) -> int:
    op = node.target
    if node.op == "call_module":
        return hidden_bytes(node.graph.owning_module.get_submodule(str(op)).graph, device)  # type: ignore[union-attr, arg-type]
    if not isinstance(op, _torch.OpOverload):
        return 0
    args: Any = fx.node.map_arg(node.args, lambda other: other.meta.get("val"))
    tensors, result = [arg for arg in args if isinstance(arg, Tensor)], node.meta.get("val")
    if op in (ops.attention, ops.attention_backward):
        return _attention(args, op is ops.attention_backward, device)
    if op is kernels.norm_backward:  # each program's share of the weight's and the bias's gradients
        return 8 * args[1].size(-1) * min(512, args[1].numel() // args[1].size(-1))  # type: ignore[no-any-return]
    if op in (aten.mm.default, aten.addmm.default, aten.addmm_.default, aten.bmm.default):
        return sum(_dense(x) for x in tensors[-2:] if 0 in x.stride()[-2:] or 1 not in x.stride()[-2:])
    if any(name in op.name() for name in _WANT_CONTIGUOUS):
        hidden_rows = tensors[0].numel() if op is aten._safe_softmax.default else 0
        return hidden_rows + sum(_dense(x) for x in tensors if not x.is_contiguous())
    if device != "cpu" or not tensors:
        return 0
    if op is aten.convolution.default:
        return _convolution(args[0], args[1], result, args[3], backward=False)
    if op is aten.convolution_backward.default:
        return _convolution(args[1], args[2], args[0], args[4], backward=True)
    if op in (c10d.all_gather_into_tensor.default, c10d.reduce_scatter_tensor.default):
        return max(_dense(result), _dense(tensors[0]))
    if op is c10d.all_reduce_.default:
        return min(_dense(result), _GLOO_RING_BUFFERS)
    if isinstance(result, Tensor) and (torch.Tag.pointwise in op.tags or op is aten.sum.dim_IntList):
        return _promotions(op, tensors, result)
    return 0


def _dense(x: Any) -> int:
    return int(x.numel() * x.element_size())


def _attention(args: Sequence[Any], backward: bool, device: str) -> int:
    q, mask = args[backward], args[-3]
    if args[-5] is not None:
        return _attention_by_blocks(q, args[backward + 1], args[-5], args[-4], mask, backward, device)
    bias = mask.numel() * q.element_size() if mask is not None and (mask.dtype == torch.bool or device != "cpu") else 0
    reordering = 0 if args[0].stride(2) >= args[0].stride(1) else _dense(q)
    if device == "cpu" or not backward:
        return int(bias + reordering)
    k = args[2]
    per_query_head = 2 * _dense(k) * (q.size(1) // k.size(1)) if q.size(1) > k.size(1) else 0
    return int(bias + reordering + q.numel() * 4 + per_query_head)  # dq accumulates in float32


def _attention_by_blocks(
    q: Tensor, k: Tensor, query_marks: Tensor, key_marks: Tensor, mask: Tensor | None, backward: bool, device: str
) -> int:
    if device != "cpu" and mask is None:  # FlexAttention, whose backward runs its forward again
        return 2 * _dense(q) * backward
    rows = min(BLOCK, q.size(2))
    tiles = max(len(query_marks), len(key_marks)) if mask is None else len(q) * mask.size(1)
    block = tiles * rows * k.size(2) * (2 + q.element_size()) + (1 + backward) * _dense(q) * rows // q.size(2)
    return int(block + backward * 2 * (_dense(k) + (k.numel() * 4 if k.element_size() < 4 else 0)))


def _convolution(x: Tensor, weight: Tensor, y: Any, stride: Sequence[int], backward: bool) -> int:
    """oneDNN copies tensors to and from blocked layouts, except an input of few channels. float64 unfolds the input."""
    if x.dtype == torch.float64:
        return _dense(y) // int(y.size(1)) * math.prod(weight.shape[1:])
    blocked = _dense(x) if x.size(1) > 3 else 0
    if not backward:
        return max(blocked + _dense(weight), _dense(y))
    return blocked + _dense(weight) + max(_dense(y), blocked if max(stride) > 1 else 0)


def _promotions(op: Any, tensors: Sequence[Tensor], result: Tensor) -> int:
    """The CPU's elementwise kernels cast each operand to the common dtype first."""
    if op.overloadpacket in (aten.where, aten.masked_fill, aten.clone, aten._to_copy):
        return 0
    common = functools.reduce(torch.promote_types, (x.dtype for x in (*tensors, result) if x.ndim), result.dtype)
    return sum(x.numel() * common.itemsize for x in tensors if x.dtype != common)
