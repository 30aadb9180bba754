"""Questions about the nodes of a functional graph that works on selected rows."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.ir.graph import leaves
from autopar.ir.sizes import is_same

aten = torch.ops.aten

_RESHAPES = frozenset("view _unsafe_view reshape squeeze unsqueeze".split())
_COPIES = frozenset("alias detach clone".split())
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
WRITES = frozenset("index_put index_add index_copy scatter scatter_add".split())


def name_of(node: fx.Node) -> str:
    return str(node.target.overloadpacket.__name__) if getattr(node.target, "namespace", "") == "aten" else ""  # type: ignore[union-attr]


def value_of(node: Any) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]


def is_view(node: fx.Node) -> bool:
    return (
        node.target is operator.getitem
        or name_of(node) in _RESHAPES | _COPIES
        or getattr(node.target, "is_view", False)
    )


def is_mask(item: Any) -> bool:
    return isinstance(item, fx.Node) and value_of(item).dtype in (torch.bool, torch.uint8)


def masks_among(node: fx.Node) -> list[fx.Node]:
    """The masks that a node selects by."""
    if name_of(node) == "nonzero_static":
        return node.all_input_nodes
    return list(filter(is_mask, node.args[1])) if name_of(node) in ("index", "index_put") else []  # type: ignore[arg-type]


def fill_value(node: fx.Node) -> Any:
    """Of `zeros_like`, `new_ones` and their kin. NotImplemented for other nodes."""
    if (name := name_of(node).removeprefix("new_").removesuffix("_like")) not in _FILLS:
        return NotImplemented
    return node.args[-1] if _FILLS[name] is None else _FILLS[name]


def call_of(node: fx.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A node's call in a form that holds for any strides, and for any number of rows, also 0 or 1."""
    if name_of(node) in _RESHAPES:
        return aten.reshape.default, (node.args[0], list(value_of(node).shape)), {}
    if (fill := fill_value(node)) is not NotImplemented:
        value = value_of(node)
        return aten.full.default, (list(value.shape), fill), {"dtype": value.dtype, "device": value.device}
    return node.target, node.args, dict(node.kwargs)


def inputs_of(node: fx.Node) -> list[fx.Node]:
    """Those whose values it reads."""
    return node.all_input_nodes if fill_value(node) is NotImplemented else []


def selection_of(mask: fx.Node) -> Hashable:
    """Equal for masks that select the same rows. `(top == i).any(-1)` does as `top == i`, as a top-k never repeats."""
    mask = _without_reshapes(mask)
    if mask.target is aten.any.dim and (equal := mask.all_input_nodes[0]).target is aten.eq.Scalar:
        shape, chosen = value_of(equal).shape, _without_reshapes(equal.all_input_nodes[0])
        if (
            mask.args[1] in (-1, len(shape) - 1)
            and _is_top_k(chosen)
            and is_same(shape[-1:], value_of(chosen).shape[-1:])
        ):
            return structure_of(equal)
    return structure_of(mask)


def _is_top_k(node: fx.Node) -> bool:
    """Whether it is the indices of a top-k along the last dim."""
    if node.target is not operator.getitem or node.args[1] != 1 or name_of(top := node.all_input_nodes[0]) != "topk":
        return False
    return _torch.named_arguments(aten.topk.default, top.args, top.kwargs)["dim"] in (-1, value_of(node).ndim - 1)


def _without_reshapes(node: fx.Node) -> fx.Node:
    while name_of(node) in _RESHAPES | _COPIES:
        node = node.all_input_nodes[0]
    return node


def structure_of(node: fx.Node, depth: int = 4) -> Hashable:
    """Equal for nodes that are one, or the same pointwise work or views on such."""
    is_pure = name_of(node) == "any" or (name_of(node) and (is_view(node) or torch.Tag.pointwise in node.target.tags))  # type: ignore[union-attr]
    if not (depth and is_pure) or torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
        return node
    parts = [structure_of(x, depth - 1) if isinstance(x, fx.Node) else repr(x) for x in leaves(node.args)]
    return node.target, *parts, repr(node.kwargs)
