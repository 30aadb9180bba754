"""Putting other work between the start of a collective and its end."""

import operator
from collections.abc import Iterator, Mapping

import torch
from torch import fx

from autopar import _torch, ops
from autopar.codegen.peephole.nodes import is_mutation, is_view, is_wait, storages
from autopar.ops.float8 import scaled_mm

aten = torch.ops.aten


def fill_waits(graph: fx.Graph) -> None:
    """A matmul that nothing here reads, such as a weight's gradient, is put off until a collective has started."""
    spare: list[fx.Node] = []
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, ops.live_outer, scaled_mm) and (tail := _tail(node)):
            spare = tail
        elif is_wait(node):
            for other in (other for other in spare if other < node):
                node.prepend(other)
            spare = []


def _tail(node: fx.Node) -> list[fx.Node]:
    """A node with all that follows from it, if that only casts it, adds it to a total or returns it."""
    found = [node]
    for user in (user for user in node.users if user.op != "output"):
        is_last = user.target is aten.add_.Tensor and not user.users
        if not (tail := _tail(user) if is_last or is_view(user) or user.target is aten._to_copy.default else []):
            return []
        found += tail
    return found


def cut_at_waits(whole: fx.GraphModule, rounds: int) -> Iterator[fx.GraphModule]:
    """The code in parts, each with all that can run once one more round of collectives is over."""
    part: dict[fx.Node, int] = {}
    written: dict[object, int] = {}
    for node in whole.graph.nodes:
        after = [part[other] for other in node.all_input_nodes]
        after += [written.get(key, 0) for other in node.all_input_nodes for key in storages(other)]
        part[node] = rounds if node.op == "output" else min(rounds, max(after, default=0) + is_wait(node))
        written.update(dict.fromkeys(storages(node), part[node]) if is_mutation(node) else {})
    return _parts(whole, part)


def cut_in_order(whole: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The code in parts, of which each but the first begins by waiting. Nothing changes its place."""
    part: dict[fx.Node, int] = {}
    index, is_waiting = 0, False
    for node in whole.graph.nodes:
        part[node] = index = index + (is_wait(node) and not is_waiting)
        is_waiting = is_wait(node) or (is_waiting and is_view(node))
    return _parts(whole, part)


def _parts(whole: fx.GraphModule, part: Mapping[fx.Node, int]) -> Iterator[fx.GraphModule]:
    """Each part takes what the one before it returns. What is being sent is passed on too, as it is still in memory."""
    needed = {node: max((part[user] for user in node.users), default=0) for node in part}
    for wait in filter(is_wait, part):
        needed.update((sent, max(needed[sent], part[wait])) for sent in _sent(wait))

    passed, last = whole.graph.find_nodes(op="placeholder"), part[whole.graph.output_node()]
    for index in range(last + 1):
        graph, found = fx.Graph(), {}
        for position, node in enumerate(passed):
            found[node] = graph.placeholder(f"x{position}")
            found[node].meta = node.meta
        for node in (node for node in part if part[node] == index and node not in found):
            found[node] = graph.node_copy(node, found.__getitem__)
        if index < last:
            passed = [node for node in found if needed[node] > index]
            graph.output([found[node] for node in passed])
        yield _torch.graph_module(whole, graph)


def _sent(wait: fx.Node) -> list[fx.Node]:
    (result,) = wait.all_input_nodes
    if any(map(is_mutation, result.users)):  # it is sent in place
        return []
    return (result.all_input_nodes[0] if result.target is operator.getitem else result).all_input_nodes
