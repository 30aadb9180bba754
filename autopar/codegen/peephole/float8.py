"""Casting a tensor to float8 once for all matmuls that read it, as those of queries, keys and values do."""

from typing import Any

from torch import fx

from autopar.codegen.peephole.nodes import is_mutation, storages
from autopar.ops.float8 import scaled_mm


def share_casts(graph: fx.Graph) -> None:
    """Among the nodes that lead to a scaled matmul, equal calls on tensors that nothing changes become one."""
    stack = [x for node in graph.find_nodes(op="call_function", target=scaled_mm) for x in node.all_input_nodes]
    leading = set()
    while stack:
        if (node := stack.pop()) not in leading and getattr(node.target, "namespace", "") == "aten":
            leading.add(node)
            stack += node.all_input_nodes
    changed = {key for node in graph.nodes if leading and is_mutation(node) for key in storages(node)}
    seen: dict[Any, fx.Node] = {}
    for node in [node for node in graph.nodes if node in leading]:
        is_constant = all(changed.isdisjoint(storages(x)) for x in (node, *node.all_input_nodes))
        if (
            is_constant
            and (first := seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)) is not node
        ):
            node.replace_all_uses_with(first)
            graph.erase_node(node)
