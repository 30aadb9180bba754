"""The ends of a block's call, and the checks that nothing else connects it with the rest of the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.blocks.transcript import Step
from autopar.frontend.functionalize import is_mutation, storages, targets
from autopar.frontend.gradients import functions_behind
from autopar.frontend.origin import ModuleCall, origin

Edge = tuple[Any, int]
"""A node of the autograd graph, and which of its results."""


@dataclass(frozen=True)
class Port:
    """An edge of the autograd graph that leads out of a template. An input that is read twice has two."""

    function: Any
    index: int
    """Among the function's results."""
    input: int
    """The index of the input that it leads to."""


@dataclass(eq=False)
class BlockCall:
    """One call of a block: a template's, or a repeat."""

    kind: type
    start: int
    """The position of its first node."""
    stacks: Sequence[tuple[ModuleCall, ...]]
    """The modules that were running after each was entered, from the block itself on."""
    inputs: list[tuple[Tensor, fx.Node]]
    output: Tensor
    node: fx.Node
    """The output's."""
    gradient: fx.Node | None = None
    """The output's."""
    gradients: dict[int, fx.Node] = field(default_factory=dict)
    """By the index of a port."""

    @property
    def module_call(self) -> ModuleCall:
        return self.stacks[0][-1]


@dataclass(eq=False)
class Template:
    """A call that was traced, with what it takes to repeat it."""

    call: BlockCall
    steps: list[Step]
    output_slot: int
    output_type: tuple[torch.Size, tuple[int, ...], torch.dtype]
    positions: int
    """How many forward nodes it has."""
    entry: Edge
    """The output's."""
    ports: list[Port]
    edges: Counter[Edge]
    """Those between the entry and the ports."""
    repeats: list[BlockCall] = field(default_factory=list)


class Leak(Exception):
    """Something other than its inputs, its output and their gradients crosses the boundary of a call."""

    def __init__(self, call: BlockCall, reason: str) -> None:
        self.call, self.reason = call, reason


def written_after(node: fx.Node) -> set[int]:
    """The storages that the nodes after this one write to."""
    found = set[int]()
    while (node := node.next).op != "root":
        if is_mutation(node):
            found.update(*map(storages, targets(node)))
    return found


def find_ports(output: Tensor, inputs: Sequence[Tensor]) -> tuple[list[Port], Counter[Edge]]:
    """Where autograd leaves a call, in the order in which it will; and how often it passes each edge inside."""
    ends = {(x if x.is_leaf else x.grad_fn, x.output_nr): i for i, x in enumerate(inputs) if x.requires_grad}
    stack, ports, edges = [output.grad_fn] if output.grad_fn else [], [], Counter[Edge]()
    seen = set(stack)
    while stack:
        function = stack.pop()
        for index, (child, number) in enumerate(function.next_functions):
            if (end := ends.get((getattr(child, "variable", child), number))) is not None:
                ports.append(Port(function, index, end))
            elif child is not None:
                edges[child, number] += 1
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
    return sorted(ports, key=lambda port: (-_torch.autograd_number(port.function), port.index)), edges


def check_readers(
    templates: Sequence[Template], outputs: Sequence[Tensor], check_leaf: Callable[[Tensor], None]
) -> None:
    """A gradient may enter a template only at its output. Its nodes would otherwise include the sum with another."""
    if not templates:
        return
    functions = list(functions_behind(outputs))
    edges = Counter(edge for function in functions for edge in function.next_functions)
    edges.update((x.grad_fn, x.output_nr) for x in outputs)
    for function in functions:
        if hasattr(function, "variable"):
            check_leaf(function.variable)
    for template in templates:
        inside = {function for function, _ in (template.entry, *template.edges)} - {None}
        if any(n > template.edges[edge] for edge, n in edges.items() if edge[0] in inside and edge != template.entry):
            raise Leak(template.call, "a tensor from inside it is used outside")


def check_gradients(template: Template) -> None:
    """The repeats were differentiated before their template, so they had to assume a gradient at each port."""
    first = template.call
    for call in template.repeats:
        if call.gradient is None:
            continue
        if first.gradient is None or first.gradients.keys() != call.gradients.keys():
            raise Leak(call, "its inputs do not all get a gradient")
        if _layout(first.gradient) != _layout(call.gradient):
            raise Leak(call, "its output's gradient lies otherwise in memory than an earlier block's")


def check_graph(module: fx.GraphModule, templates: Sequence[Template]) -> None:
    """No operator may read a stand-in, or write to the ends of a call once that has begun."""
    for node in module.graph.find_nodes(op="get_attr", sort=False):
        if isinstance(getattr(module, str(node.target)), _torch.FakeTensor):
            raise Leak(templates[0].call, "an operator reads a tensor that the trace does not know")
    last_write: dict[int, int] = {}
    starts: dict[ModuleCall, int] = {}
    for index, node in enumerate(module.graph.nodes):
        for module_call in origin(node).calls:
            starts.setdefault(module_call, index)
        if is_mutation(node):
            last_write.update((storage, index) for x in targets(node) for storage in storages(x))
    if not last_write:
        return
    for call in (call for template in templates for call in (template.call, *template.repeats)):
        sources = (source for node in call.gradients.values() for source in (node, *node.all_input_nodes))
        ends = (*(node for _, node in call.inputs), call.node, call.gradient, *sources)
        if any(last_write.get(x, -1) >= starts[call.module_call] for end in ends if end for x in storages(end)):
            raise Leak(call, "one of its inputs, its output or a gradient is written to")


def _layout(node: fx.Node) -> tuple[object, ...]:
    x = node.meta["val"]
    return x.dtype, x.shape, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size != 1]
