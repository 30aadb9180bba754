"""What the passes over emitted code need to know about an FX node."""

import operator
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from autopar import _torch
from autopar.ir.sizes import hint


def tensors(item: Any) -> list[Tensor]:
    value = item.meta.get("val") if isinstance(item, fx.Node) else None
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in value if isinstance(leaf, Tensor)] if isinstance(value, list | tuple) else []


def elements(tensor: Tensor) -> int:
    return hint(tensor.numel())  # type: ignore[no-any-return]


def storages(node: fx.Node) -> dict[Hashable, int]:
    """The memory that a node's results lie in, with its bytes."""
    if is_wait(node) or is_mutation(node):
        changed: Any = node.args[0] if isinstance(node.args[0], list | tuple) else node.args[:1]
        return {key: size for other in changed for key, size in storages(other).items()}
    return {(storage := tensor.untyped_storage()): hint(storage.nbytes()) for tensor in tensors(node)}


def is_wait(node: fx.Node) -> bool:
    return node.target is _torch.collectives.wait_tensor.default


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if not isinstance(node.target, _torch.OpOverload) or node.target.namespace != "aten" or is_mutation(node):
        return False
    return len(node.all_input_nodes) == 1 and storages(node).keys() == storages(node.all_input_nodes[0]).keys()


def base(node: fx.Node) -> fx.Node:
    """The node that a chain of views starts from."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: fx.Node) -> list[fx.Node]:
    """Those that read it, directly or through views."""
    return [reader for user in node.users for reader in (readers(user) if is_view(user) else [user])]


def drop_dead_code(graph: fx.Graph) -> None:
    """Erase the nodes that nothing reads.

    FX's own pass checks the whole graph first, and asks of every node whether it has an effect.
    """
    for node in reversed(graph.nodes):
        if not node.users and not node.is_impure():
            graph.erase_node(node)


def last_reads(graph: fx.Graph) -> dict[Hashable, int]:
    """For each storage, the position of the last node that touches it."""
    found = {node: storages(node) for node in graph.nodes}
    return {
        key: position
        for position, node in enumerate(graph.nodes)
        for other in (*([] if node.target is operator.getitem else node.all_input_nodes), node)
        for key in found[other]
    }
