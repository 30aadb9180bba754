"""Recomputing a layer of experts inside its backward, which spares the second matmul and the trip of the tokens.

before:  y, kept = routed_experts(x);  routed_experts_backward(grad, kept, x)  # nothing reads y
after:   routed_experts_backward(grad, None, x)
"""

from torch import fx

from autopar import _torch, ops


def fold_recomputation(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.routed_experts):
        match [item for item in node.users if item.users]:
            case [kept] if kept.args[1] == 1 and all(x.target is ops.routed_experts_backward for x in kept.users):
                for backward in list(kept.users):
                    backward.update_arg(1, None)
                for dead in (*node.users, node):
                    graph.erase_node(dead)


def allow_kernels(graph: fx.Graph) -> None:
    for op in (ops.routed_experts, ops.routed_experts_backward):
        for node in graph.find_nodes(op="call_function", target=op):
            node.args = tuple((_torch.named_arguments(op, node.args, {}) | {"tuned": True}).values())
