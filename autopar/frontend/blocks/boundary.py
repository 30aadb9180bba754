"""The ends of a block's call, and the checks that nothing else connects it with the rest of the model."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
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
    """By the index of an input."""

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
    differentiable: list[int]
    """The indices of the inputs that autograd reaches from the output."""
    edges: Counter[Edge]
    """Of the autograd graph, from the output to those inputs."""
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


def trace_edges(output: Tensor, inputs: Sequence[Tensor]) -> tuple[list[int], Counter[Edge]]:
    """The indices of the inputs that autograd reaches from `output`, and how often it passes each edge on the way."""
    ends = {(x if x.is_leaf else x.grad_fn, x.output_nr): i for i, x in enumerate(inputs) if x.requires_grad}
    stack, seen, found, edges = [(output.grad_fn, output.output_nr)], set(), set(), Counter[Edge]()
    while stack:
        function, number = stack.pop()
        if (edge := (getattr(function, "variable", function), number)) in ends:
            found.add(ends[edge])
        elif function is not None and function not in seen:
            seen.add(function)
            stack += function.next_functions
            edges.update(edge for edge in function.next_functions if edge[0] is not None)
    return sorted(found), edges


def check_readers(
    templates: Sequence[Template], outputs: Sequence[Tensor], check_leaf: Callable[[Tensor], None]
) -> None:
    """Gradients may enter a call only at its output, and it must be all that gives its inputs theirs.

    A template's nodes would otherwise include the sum with another gradient, and a repeat's sum in another order.
    """
    if not templates:
        return
    functions = list(functions_behind(outputs))
    edges = Counter(edge for function in functions for edge in function.next_functions)
    edges.update((x.grad_fn, x.output_nr) for x in outputs)
    for function in functions:
        if hasattr(function, "variable"):
            check_leaf(function.variable)
    for template in templates:
        call = template.call
        given = {(x.grad_fn, x.output_nr) for x, _ in call.inputs}
        inside = {call.output.grad_fn, *(edge[0] for edge in template.edges if edge not in given)} - {None}
        entered = [edge for edge in edges if edge[0] in inside and edge != (call.output.grad_fn, call.output.output_nr)]
        if any(edges[edge] > template.edges[edge] for edge in (*entered, *template.edges)):
            raise Leak(call, "it shares a parameter, its input or an activation")
        for call in template.repeats:
            if (function := call.output.grad_fn) and any(edges[edge] > 1 for edge in function.next_functions):
                raise Leak(call, "it shares a parameter or its input")


def watch_gradients(template: Template, builder: _torch.GraphBuilder) -> None:
    """Have the backward pass note which nodes are the gradients at a template's ends."""
    call = template.call

    def see(index: int | None, gradient: Tensor | None) -> None:
        if gradient is None or (node := builder.node_of(gradient)) is None:
            return
        if index is None:
            call.gradient = node
        else:
            call.gradients[index] = node

    if not template.differentiable:
        return
    for index, x in [(None, call.output), *((i, call.inputs[i][0]) for i in template.differentiable)]:
        if not x.requires_grad:
            raise Leak(call, "its input or output is detached in place")
        x.register_hook(functools.partial(see, index))


def check_gradients(template: Template) -> None:
    """The repeats were differentiated before their template, so they had to guess what it would give."""
    first = template.call
    for call in template.repeats:
        if call.gradient is None:
            continue
        if first.gradient is None or first.gradients.keys() != call.gradients.keys():
            raise Leak(call, "its inputs do not all get a gradient")
        pairs = [(first.gradients[i], node) for i, node in call.gradients.items() if not call.inputs[i][0].is_leaf]
        if any(_layout(a) != _layout(b) for a, b in [(first.gradient, call.gradient), *pairs]):
            raise Leak(call, "its gradients lie otherwise in memory than an earlier block's")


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
        ends = (*(node for _, node in call.inputs), call.node, call.gradient, *call.gradients.values())
        if any(last_write.get(x, -1) >= starts[call.module_call] for end in ends if end for x in storages(end)):
            raise Leak(call, "one of its inputs, its output or a gradient is written to")


def _layout(node: fx.Node) -> Hashable:
    x = node.meta["val"]
    return x.dtype, x.shape, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size != 1]
