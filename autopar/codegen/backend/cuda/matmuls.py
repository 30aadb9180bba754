"""On a GPU, folding transposes, casts and accumulation into the matmuls next to them.

before:  t = permute(grad);  p = mm(t, x);  dw = _to_copy(p, float32)
after:   dw = matmul(grad, x, transposed=True, float32)
"""

from typing import Any

import torch
from torch import Tensor, fx

from autopar import ops
from autopar.codegen.peephole.nodes import base, drop_dead_code, readers
from autopar.ops.matmuls import add_matmul_, matmul
from autopar_kernels import aligned, is_odd

aten = torch.ops.aten


def _is_slow(a: Tensor, b: Tensor) -> bool:
    return a.dtype.itemsize == 2 and any(map(is_odd, (*a.shape, b.size(1))))


def _with_aligned_rows(x: Tensor) -> Tensor:
    """A copy, if `x` would keep the matmul off the fast kernels. The group that makes `x` can write that instead."""
    if x.stride(1) == 1:
        return aligned(x) if is_odd(x.stride(0)) else x
    return aligned(x.permute(1, 0)).permute(1, 0) if x.stride(0) == 1 and is_odd(x.stride(1)) else x


def _mm(a: Tensor, b: Tensor, *live: Tensor) -> Any:
    return matmul(*map(_with_aligned_rows, (a, b)), False, a.dtype, *live) if _is_slow(a, b) else NotImplemented


def _live_mm(bias: Tensor | None, a: Tensor, b: Tensor, live: Tensor, aligned: bool = False) -> Any:
    if aligned or not _is_slow(a, b):
        return NotImplemented
    return ops.live_mm(bias, *map(_with_aligned_rows, (a, b)), live, aligned=True)


ODD_SIZES = {aten.mm.default: _mm, ops.live_outer: _mm, ops.live_mm: _live_mm}
"""These stand in for matmuls while tracing, as later code must know of the padding between a result's rows."""


def fold_into_matmuls(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.target is ops.live_mm]:
        if node.args[0] is None and (weight := _untransposed(node.args[2])):
            node.update_arg(2, weight)
            node.update_kwarg("transposed", True)
    for node in [node for node in graph.nodes if node.target in (aten.mm.default, ops.live_outer, matmul)]:
        (a, b), live = node.args[:2], node.args[4 if node.target is matmul else 2 :]
        left, result = _untransposed(a), node.meta["val"]
        (user, *others), operands = node.users, (left or a, b, left is not None)
        is_alone = not others and result.dtype.itemsize == 2 and result.is_contiguous()
        last = next(iter(user.users)) if user.target is aten._to_copy.default and len(user.users) == 1 else user
        if is_alone and last.target is aten.add_.Tensor and base(last.args[0]).op == "placeholder" and not last.users:
            node.target, node.args, node.meta["val"] = add_matmul_, (last.args[0], *operands, *live), None
            for dead in dict.fromkeys((last, user)):
                graph.erase_node(dead)
        elif is_alone and _is_final_cast(user):
            node.target, node.args, node.meta = matmul, (*operands, torch.float32, *live), user.meta
            user.replace_all_uses_with(node)
        elif node.target is matmul or (left and result.dtype.itemsize == 2):
            node.target, node.args = matmul, (*operands, result.dtype, *live)
        elif not live and (weight := _untransposed(b)):
            node.target, node.args = aten.linear.default, (a, weight)
    drop_dead_code(graph)


def _untransposed(node: fx.Node) -> fx.Node | None:
    return node.all_input_nodes[0] if node.target is aten.permute.default and list(node.args[1]) == [1, 0] else None  # type: ignore[arg-type]


def _is_final_cast(node: fx.Node) -> bool:
    """Whether it is a cast that no fused group would take in, as that of a weight's gradient is."""
    is_cast = node.target is aten._to_copy.default and node.meta["val"].dtype == torch.float32
    return is_cast and node.meta["val"].is_contiguous() and all(reader.op == "output" for reader in readers(node))
