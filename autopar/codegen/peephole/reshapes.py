"""Tidying the views that tracing leaves."""

import operator
from collections.abc import Hashable

import torch
from torch import Tensor, fx

import autopar_kernels as kernels
from autopar import ops
from autopar.codegen.peephole.nodes import drop_dead_code, is_view
from autopar.ir.graph import TensorType
from autopar.ir.sizes import is_same, is_symbolic

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.addmm.default, aten.linear.default, ops.live_mm)
_FIX_STRIDES = (*_MATMULS, ops.attention, ops.attention_backward)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.reshape.default)


def merge_reshapes(graph: fx.Graph) -> None:
    """Each run of views that keep the elements in order becomes one reshape, or none.

    A reshape, unlike a view, works whatever strides the device's kernels turn out to give.
    """
    made: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if not _keeps_order(node):
            continue
        (source,) = node.all_input_nodes
        source = source.all_input_nodes[0] if source.target is aten.reshape.default else source
        node.target, node.args = aten.reshape.default, (source, list(node.meta["val"].shape))
        if "label" in node.meta:
            source.meta.setdefault("label", node.meta["label"])
        if is_same(source.meta["val"].shape, node.meta["val"].shape):
            node.replace_all_uses_with(source)
        elif is_view(node) and not _is_returned(node):
            earlier = made.setdefault((source, TensorType.of(node.meta["val"])), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
    drop_dead_code(graph)


def is_rows(x: Tensor) -> bool:
    """Whether it is (batch, tokens, features), and a matrix of its rows is a view. Symbolic sizes are left alone."""
    return x.ndim == 3 and not any(map(is_symbolic, x.shape)) and x.is_floating_point() and x.is_contiguous()


def has_known_strides(node: fx.Node) -> bool:
    """Whether a tensor is sure to have the strides that it was traced with, on any device."""
    if node.target in (operator.getitem, kernels.rotary, aten.as_strided.default):
        return has_known_strides(node.all_input_nodes[0])
    return node.target in _FIX_STRIDES or bool(node.op == "placeholder" and node.meta.get("has_known_strides"))


def merge_transposes(graph: fx.Graph) -> None:
    """A reshape and a permute in a row, as between features and heads, become one `as_strided`."""
    views = (aten.reshape.default, aten.permute.default)
    for node in [node for node in graph.nodes if node.target in views and is_view(node)]:
        (middle,), x = node.all_input_nodes, node.meta["val"]
        is_fixed = not any(map(is_symbolic, (*x.shape, *x.stride())))
        if (
            is_fixed
            and middle.target in views
            and is_view(middle)
            and has_known_strides(source := middle.all_input_nodes[0])
        ):
            node.target, node.args = aten.as_strided.default, (source, list(x.shape), list(x.stride()))
    seen: dict[Hashable, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if (earlier := seen.setdefault((node.args[0], repr(node.args[1:])), node)) is not node:
            node.replace_all_uses_with(earlier)
    drop_dead_code(graph)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _keeps_order(node: fx.Node) -> bool:
    if node.target is not aten.permute.default:
        return node.target in _RESHAPES
    shape = node.all_input_nodes[0].meta["val"].shape
    moved = [dim % len(shape) for dim in node.args[1] if shape[dim] != 1]  # type: ignore[union-attr, operator]
    return moved == sorted(moved)
