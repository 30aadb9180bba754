"""Gathering the operators between matmuls, attention and collectives into groups, which Inductor compiles one by one.

Inductor never sees more than a group. So it cannot merge a recomputation with its original, move work, or hold on to a
buffer, and the memory of the code is that of its outline: each group allocates its results, and nothing else of size.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

import networkx as nx
import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.analysis.rules import Fusion, operator_of
from autopar.codegen.peephole.nodes import (
    base,
    drop_dead_code,
    elements,
    is_mutation,
    is_view,
    last_reads,
    readers,
    storages,
    tensors,
)
from autopar.codegen.peephole.rounding import is_exact, mark_exact

aten = torch.ops.aten

_SLOW_ON_A_CPU = (aten.gelu.default, aten.gelu_backward.default)
"""PyTorch's own kernels for these take several times as long as Inductor's, so each is a group even alone."""


def fuse(module: fx.GraphModule, device: str) -> fx.GraphModule:
    """The outline of `module`, in which each group is a call of a submodule."""
    _straighten_broadcasts(module.graph)
    mark_exact(module.graph, _is_fusible)
    _split_biases(module.graph)
    _repeat_cheap_work(module.graph)
    graph = fx.Graph()
    found: dict[fx.Node, fx.Node] = {}

    def copied(node: fx.Node) -> fx.Node:
        if node not in found:  # a view is made where it is first needed
            found[node] = graph.node_copy(node, copied)
        return found[node]

    for group in _groups(module.graph):
        if not _is_compiled(group, device):
            for node in group:
                copied(node)
            continue
        inner, inputs, outputs = _extract(group)
        name = f"fused_{len(list(module.children()))}"
        module.add_module(name, inner)
        call = graph.call_module(name, ([copied(node) for node in inputs],))
        call.meta["val"] = [node.meta["val"] for node in outputs]
        for index, node in enumerate(outputs):
            found[node] = graph.call_function(operator.getitem, (call, index))
            found[node].meta = node.meta
    return _torch.graph_module(module, graph)


def hidden_bytes(group: fx.Graph, device: str) -> int:
    """What Inductor allocates besides a group's results: reductions, values that are broadcast, and on a CPU, joins."""
    results, total = set(group.output_node().all_input_nodes), 0
    for node in group.nodes:
        if _fusion(node) is Fusion.BY_ROW:
            total += 12 * math.prod(node.all_input_nodes[0].meta["val"].shape[:-1])  # up to three statistics a row
        if (
            node.op != "call_function"
            or node in results
            or is_view(node)
            or not isinstance(x := node.meta["val"], Tensor)
        ):
            continue
        is_join = node.target in (aten.cat.default, aten.stack.default)
        is_reduction = node.target in (aten.sum.dim_IntList, aten.amax.default, aten.amin.default)
        is_broadcast = any(t.numel() > x.numel() for reader in readers(node) for t in tensors(reader))
        if is_reduction or (is_join and device == "cpu") or is_broadcast:
            total += x.nbytes
    return total


def _is_compiled(group: Sequence[fx.Node], device: str) -> bool:
    if device == "cpu" and any(map(is_exact, group)):  # torch 2.11's C++ drops the casts that would round
        return False
    is_slow = device == "cpu" and group[0].target in _SLOW_ON_A_CPU and _is_fusible(group[0])
    return is_slow or sum(node.target is not operator.getitem for node in group) > 1


def _is_fusible(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_fusible(node.all_input_nodes[0])
    if not isinstance(op := node.target, _torch.OpOverload) or is_mutation(node):
        return False
    values = [tensor for other in (node, *node.all_input_nodes) for tensor in tensors(other)]
    if any(tensor.is_complex() or not tensor.numel() for tensor in values):
        return False
    if op is aten.index.Tensor and any(index.dtype in (torch.bool, torch.uint8) for index in values[2:]):
        return False
    return op.namespace == "aten" and _fusion(node) is not Fusion.NONE


def _is_inlined(node: fx.Node) -> bool:
    """Whether its readers can compute it, element by element, as they go."""
    return _fusion(node) is Fusion.POINTWISE


def _fusion(node: fx.Node) -> Fusion:
    return operator_of(node.target).fusion if isinstance(node.target, _torch.OpOverload) else Fusion.NONE


def _runs(graph: fx.Graph) -> Iterator[tuple[bool, list[fx.Node]]]:
    nodes = (node for node in graph.nodes if not is_view(node))
    return ((is_fusible, list(run)) for is_fusible, run in groupby(nodes, _is_fusible))


def _groups(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Every node but the views, in order. Within a run, nodes that share no tensor gain nothing by being together."""
    for is_fusible, run in _runs(graph):
        links = nx.Graph()
        links.add_nodes_from(run)
        links.add_edges_from((node, base(other)) for node in run if is_fusible for other in node.all_input_nodes)
        label = {node: index for index, part in enumerate(nx.connected_components(links)) for node in part}
        parts = defaultdict(list)
        for node in run:
            parts[label[node]].append(node)
        yield from parts.values()


def _straighten_broadcasts(graph: fx.Graph) -> None:
    """A small operand that is read over and over across its strides, as a transposed bias is, would not vectorize."""
    for node in [node for node in graph.nodes if _is_inlined(node) and _is_fusible(node)]:
        for other in filter(is_view, node.all_input_nodes):
            x = other.meta["val"]
            if x.ndim and x.size(-1) > 1 and x.stride(-1) > 1 and 8 * elements(x) <= elements(tensors(node)[0]):
                with graph.inserting_before(node), _torch.clean_slate():
                    copy = graph.call_function(aten.contiguous.default, (other,))
                    copy.meta["val"] = x.contiguous()
                node.replace_input_with(other, copy)


def _split_biases(graph: fx.Graph) -> None:
    """Where only the next run reads a linear layer's result, that run adds the bias as it goes."""
    for (_, before), (is_fusible, run) in list(pairwise(_runs(graph))):
        node = before[-1]
        has_bias = node.target in (aten.addmm.default, ops.live_mm) and node.args[0] is not None
        if not is_fusible or not has_bias or "aligned" in node.kwargs or set(node.kwargs.values()) - {1}:
            continue
        if not is_exact(node) and all(reader in run for reader in readers(node)):
            with graph.inserting_before(node):
                is_live = node.target is ops.live_mm
                product = graph.call_function(
                    *((ops.live_mm, (None, *node.args[1:])) if is_live else (aten.mm.default, node.args[1:]))
                )
            with _torch.clean_slate():
                product.meta["val"] = torch.empty_like(node.meta["val"])
            node.target, node.args, node.kwargs = aten.add.Tensor, (product, node.args[0]), {}


def _repeat_cheap_work(graph: fx.Graph) -> None:
    """Compute a value again in each run that reads it, unless that keeps more memory alive than it saves."""
    last, position = last_reads(graph), {node: index for index, node in enumerate(graph.nodes)}
    runs = [run for is_fusible, run in _runs(graph) if is_fusible]
    run_of = {node: index for index, run in enumerate(runs) for node in run}
    written = {
        base(other)
        for node in graph.nodes
        if node not in run_of and not is_view(node)
        for other in node.all_input_nodes
    }
    changed = {key for node in graph.nodes if is_mutation(node) for key in storages(node)}
    cheap = {node for node in run_of if _is_inlined(node) and node not in written}

    def sources(node: fx.Node, seen: set[fx.Node]) -> dict[Hashable, int]:
        if (node := base(node)) not in cheap:
            return storages(node)
        unseen = [other for other in node.all_input_nodes if other not in seen]
        seen.update(unseen)
        return {key: size for other in unseen for key, size in sources(other, seen).items()}

    def repeated(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        if base(node) in cheap and node not in copies:
            copies[node] = graph.node_copy(node, lambda other: repeated(other, copies))
        return copies.get(node, node)

    for index, run in enumerate(runs):
        copies: dict[fx.Node, fx.Node] = {}
        for node, other in [(reader, other) for reader in run for other in reader.all_input_nodes]:
            if (value := base(other)) not in cheap or run_of[value] == index:
                continue
            needed = sources(value, set())
            revived = sum(size for key, size in needed.items() if last[key] < position[run[0]])
            if changed.isdisjoint(needed) and revived <= 1.1 * sum(storages(value).values()):
                with graph.inserting_before(run[0]):
                    node.replace_input_with(other, repeated(other, copies))
            else:
                cheap.remove(value)
    drop_dead_code(graph)


def _extract(group: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """A module with plain names, so that equal groups have equal code, and the nodes that it reads and makes."""
    members, graph = set(group), fx.Graph()
    inputs = list(dict.fromkeys(base(o) for node in group for o in node.all_input_nodes if base(o) not in members))
    found = {node: graph.placeholder(f"x{index}") for index, node in enumerate(inputs)}
    for node in inputs:
        found[node].meta["val"] = node.meta["val"]

    def copied(node: fx.Node) -> fx.Node:
        if node not in found:
            found[node] = graph.create_node(node.op, node.target, *fx.node.map_arg((node.args, node.kwargs), copied))
            found[node].meta["val"] = node.meta["val"]
        return found[node]

    for node in group:
        copied(node)
    outputs = [node for node in group if not members.issuperset(readers(node))]
    graph.output([found[node] for node in outputs])
    module = _torch.graph_module({}, graph)
    module.meta["is_exact"] = any(map(is_exact, group))
    return module, inputs, outputs
