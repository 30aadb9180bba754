"""Tidying the views that tracing leaves."""

import torch
from torch import fx

from autopar.ir.sizes import is_same

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.reshape.default)


def merge_reshapes(graph: fx.Graph) -> None:
    """Each run of views that keep the elements in order becomes one reshape, or none.

    A reshape, unlike a view, works whatever strides the device's kernels turn out to give.
    """
    for node in list(graph.nodes):
        if not _keeps_order(node):
            continue
        (source,) = node.all_input_nodes
        source = source.all_input_nodes[0] if source.target is aten.reshape.default else source
        node.target, node.args = aten.reshape.default, (source, list(node.meta["val"].shape))
        if is_same(source.meta["val"].shape, node.meta["val"].shape):
            node.replace_all_uses_with(source)
            if "label" in node.meta:
                source.meta.setdefault("label", node.meta["label"])
    graph.eliminate_dead_code()


def _keeps_order(node: fx.Node) -> bool:
    if node.target is not aten.permute.default:
        return node.target in _RESHAPES
    shape = node.all_input_nodes[0].meta["val"].shape
    moved = [dim % len(shape) for dim in node.args[1] if shape[dim] != 1]  # type: ignore[union-attr, operator]
    return moved == sorted(moved)
