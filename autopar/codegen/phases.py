"""Cutting code at its waits, so that other work can go between the start of a collective and its end."""

from collections.abc import Iterator

from torch import fx

from autopar import _torch
from autopar.codegen.nodes import is_mutation, storages
from autopar.codegen.tracing import Code

_WAIT = _torch.collectives.wait_tensor.default


def cut_at_waits(code: Code, rounds: int) -> Iterator[Code]:
    """Each part takes what the one before it returns. What is being sent is passed on too, as it is still in memory."""
    phase: dict[fx.Node, int] = {}
    written: dict[object, int] = {}
    for node in code.module.graph.nodes:
        after = [phase[other] for other in node.all_input_nodes]
        after += [written.get(key, 0) for other in node.all_input_nodes for key in storages(other)]
        phase[node] = rounds if node.op == "output" else min(rounds, max(after, default=0) + (node.target is _WAIT))
        written.update(dict.fromkeys(storages(node), phase[node]) if is_mutation(node) else {})
    needed = {node: max((phase[user] for user in node.users), default=0) for node in phase}
    for wait in (node for node in phase if node.target is _WAIT):
        needed.update((sent, max(needed[sent], phase[wait])) for sent in wait.all_input_nodes[0].all_input_nodes)

    passed = code.module.graph.find_nodes(op="placeholder")
    for index in range(rounds + 1):
        graph, found = fx.Graph(), {}
        for position, node in enumerate(passed):
            found[node] = graph.placeholder(f"x{position}")
            found[node].meta = node.meta
        for node in (node for node in phase if phase[node] == index and node not in found):
            found[node] = graph.node_copy(node, found.__getitem__)
        if index < rounds:
            passed = [node for node in found if needed[node] > index]
            graph.output([found[node] for node in passed])
        yield Code(
            f"{code.name}-{'start' if not index else 'finish' if index == rounds else index}", fx.GraphModule({}, graph)
        )
