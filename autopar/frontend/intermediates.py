"""Outputs from which other outputs are computed, such as a feature beside the logits, or a hooked activation.

A program's backward pass keeps their gradients to itself. A script may hook them, retain them or ask `autograd.grad`
for them, so the trace keeps the operators that compute them. See runtime/intermediates.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from autopar import _torch, ops
from autopar.frontend.gradients import functions_behind


@dataclass
class Intermediates:
    """Outputs go by their ports."""

    sources: dict[int, frozenset[int]] = field(default_factory=dict)
    """For each output that is computed from others, all of those."""
    opaque: frozenset[int] = frozenset()
    """Those whose gradients the graph does not have as the script would see them."""
    graph: fx.Graph = field(default_factory=fx.Graph)
    """In `meta`, each placeholder has its input's place, and each draw its seed's port."""
    constants: nn.Module = field(default_factory=nn.Module)
    gradients: dict[int, fx.Node] = field(default_factory=dict)
    places: list[int] = field(default_factory=list)
    """Of the inputs that the graph reads."""

    @property
    def ports(self) -> list[int]:
        return sorted(frozenset[int]().union(*self.sources.values()))

    def take_gradients(self, module: fx.GraphModule) -> None:
        """From the end of the module's results, where `differentiate` has put them."""
        if not (ports := self.ports):
            return
        output = module.graph.output_node()
        results: list[fx.Node | None] = list(output.args[0])  # type: ignore[arg-type]
        output.args = (results[: -len(ports)],)
        wanted = {port: node for port, node in zip(ports, results[-len(ports) :], strict=True) if node is not None}
        needed, copies = ancestors(list(wanted.values())), dict[fx.Node, fx.Node]()
        seeds = _seed_ports(module.graph)
        for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if node in needed:
                copies[node] = self.graph.placeholder(f"input{place}")
                copies[node].meta["place"] = place
        for node in (node for node in module.graph.nodes if node in needed and node not in copies):
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"seed": seeds[node]} if node in seeds else {}
            if node.op == "get_attr":
                setattr(self.constants, str(node.target), getattr(module, str(node.target)))
            if node.target is torch.ops.aten.native_batch_norm_backward.default and node.args[7]:
                copies[node].update_arg(3, None)  # in training it ignores the running statistics, which will change
                copies[node].update_arg(4, None)
        self.gradients = {port: copies[node] for port, node in wanted.items()}
        read = ancestors(list(self.gradients.values()))
        self.places = [node.meta["place"] for node in self.graph.find_nodes(op="placeholder") if node in read]


def find(outputs: Sequence[Tensor]) -> Intermediates:
    """From the autograd graph. Results of one plain function may come from each other, out of its sight."""
    found, edges = Intermediates(), dict[tuple[object, int], int]()
    for port, x in enumerate(outputs):
        if x.grad_fn is not None:
            edges.setdefault((x.grad_fn, x.output_nr), port)
    for port in edges.values() if len(edges) > 1 else ():
        functions = set(functions_behind([outputs[port]]))
        behind = {edge for function in functions for edge in function.next_functions}
        sources = {
            other for edge, other in edges.items() if edge in behind or (edge[0] in functions and is_entangled(edge[0]))
        }
        if sources - {port}:
            found.sources[port] = frozenset(sources - {port})
    hidden = (port for port in found.ports if _torch.hooks_of(outputs[port]) or is_entangled(outputs[port].grad_fn))
    found.opaque = frozenset(hidden)
    return found


def is_entangled(function: object) -> bool:
    """Whether this node of the autograd graph is a plain function of whose results one comes from another."""
    return getattr(function, "is_entangled", False)


def ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """With the nodes themselves."""
    found, stack = set(nodes), list(nodes)
    while stack:
        fresh = set(stack.pop().all_input_nodes) - found
        found |= fresh
        stack += fresh
    return found


def is_random(node: fx.Node) -> bool:
    return node.target is ops.uniform or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _seed_ports(graph: fx.Graph) -> dict[fx.Node, int]:
    """Seeds are numbered in order. Another random operator takes as many as its rewrite has draws."""
    ports: dict[fx.Node, int] = {}
    for node in filter(is_random, graph.nodes):
        if node.target is not ops.uniform:
            break
        ports[node] = len(ports)
    return ports
