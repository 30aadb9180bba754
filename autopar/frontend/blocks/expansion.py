"""Putting a template's nodes where a later call of its block has left markers.

y = repeated_forward(1, [x, w])                    y = relu(mm(x, w))
dx, dw = repeated_backward(1, dy)          ->      d = threshold_backward(dy, y, 0)
                                                   dx, dw = mm(d, w.T), mm(x.T, d)
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx

from autopar import _torch
from autopar.frontend.blocks.boundary import BlockCall, Leak, Template
from autopar.frontend.origin import ModuleCall, Origin, origin
from autopar.ops import host


def repeated_forward(index: int, inputs: Sequence[fx.Node]) -> NoReturn:
    """The marker for the forward nodes of the repeat with this index."""
    raise NotImplementedError


def repeated_backward(index: int, gradient: fx.Node) -> NoReturn:
    """The marker for its backward nodes. It has a result for each input that gets a gradient."""
    raise NotImplementedError


def template_ends(
    inputs: Sequence[fx.Node], output: fx.Node, gradient: fx.Node, gradients: Sequence[fx.Node]
) -> NoReturn:
    """The marker that holds on to a template's ends while the graph is functionalized."""
    raise NotImplementedError


_UNREPEATABLE = (*host.FUNCTIONS, *host.BARRIERS, torch.ops.aten._linalg_check_errors.default, repeated_backward)


def mark_templates(graph: fx.Graph, templates: Sequence[Template]) -> None:
    with graph.inserting_before(graph.output_node()):
        for template in templates:
            call, gradient, gradients = template.call, None, []
            if any(repeat.gradient for repeat in template.repeats):
                gradient, gradients = call.gradient, [call.gradients[i] for i in template.differentiable]
            graph.call_function(template_ends, ([node for _, node in call.inputs], call.node, gradient, gradients))


def expand(
    module: fx.GraphModule, templates: Sequence[Template], repeats: Sequence[tuple[Template, BlockCall]]
) -> None:
    """Replace all markers in the functionalized graph."""
    graph, inside = module.graph, defaultdict[ModuleCall, list[fx.Node]](list)
    output = graph.output_node()
    for node in graph.nodes:
        if node is not output:
            for module_call in origin(node).calls:
                inside[module_call].append(node)
    ends, forwards, backwards = (
        graph.find_nodes(op="call_function", target=x) for x in (template_ends, repeated_forward, repeated_backward)
    )
    bodies = {
        template: _Body(module, template.call, marker, inside[template.call.module_call])
        for template, marker in zip(templates, ends, strict=True)
    }
    copies: dict[BlockCall, dict[fx.Node, fx.Node]] = {}
    replaced: dict[fx.Node, fx.Node] = {}

    def replace(old: fx.Node, new: fx.Node) -> None:
        replaced[old] = new  # the output has thousands of arguments, so it is changed once
        old.replace_all_uses_with(new, lambda user: user is not output)

    for marker in forwards:
        template, call = repeats[marker.args[0]]
        body = bodies[template]
        copies[call] = dict(zip(body.inputs, marker.args[1], strict=True))
        body.copy(False, marker, call, copies[call])
        replace(marker, copies[call][body.output])
    for marker in backwards:
        template, call = repeats[marker.args[0]]
        body = bodies[template]
        copies[call][body.gradient] = marker.args[1]
        body.copy(True, marker, call, copies[call])
        for item in marker.users:
            replace(item, copies[call][body.gradients[item.args[1]]])
    output.args = fx.node.map_arg(output.args, lambda node: replaced.get(node, node))  # type: ignore[assignment]
    for node in (*ends, *replaced, *backwards):
        graph.erase_node(node)


class _Row(NamedTuple):
    """One of a template's nodes."""

    node: fx.Node
    arguments: Any
    """As they were before any marker was replaced."""
    position: int
    """From the template's start."""
    stack: int
    line: str


class _Body:
    """A template's nodes in the functionalized graph. They must read nothing from outside but its ends."""

    def __init__(self, module: fx.GraphModule, call: BlockCall, marker: fx.Node, nodes: Sequence[fx.Node]) -> None:
        self._module = module
        ends: Any = marker.args
        self.inputs, self.output, self.gradient, self.gradients = ends
        self._rows: dict[bool, list[_Row]] = {False: [], True: []}
        """By whether they are of the backward pass."""
        stacks, known = {stack: index for index, stack in enumerate(call.stacks)}, {*self.inputs, self.gradient}
        if len(known) <= len(self.inputs) or self.gradient in nodes:
            raise Leak(call, "one node stands for two of its ends")
        for node in nodes:
            source = origin(node)
            if source.backward and self.gradient is None:
                break
            if node.target in _UNREPEATABLE or "site" in node.meta or not known.issuperset(node.all_input_nodes):
                raise Leak(call, f"its {node.name} depends on what lies outside it")
            known.add(node)
            row = _Row(node, (node.args, node.kwargs), source.position - call.start, stacks[source.calls], source.line)
            self._rows[source.backward].append(row)
        if not known.issuperset((self.output, *self.gradients)):
            raise Leak(call, "something outside it adds to the gradient of one of its inputs")

    def copy(self, is_backward: bool, marker: fx.Node, call: BlockCall, copies: dict[fx.Node, fx.Node]) -> None:
        """Put one pass's nodes before a repeat's marker. `copies` has the repeat's node for each of the template's."""
        suffix = f"_at{call.start}"
        for node, arguments, position, stack, line in self._rows[is_backward]:
            target = self._constant(str(node.target), suffix) if node.op == "get_attr" else node.target
            args, kwargs = fx.node.map_arg(arguments, copies.__getitem__)
            copies[node] = copy = _torch.insert_before(marker, node.name + suffix, node.op, target, args, kwargs)
            source = Origin(call.start + position, is_backward, call.stacks[stack], line)
            copy.meta = {"val": node.meta.get("val"), "origin": source, "original": node}

    def _constant(self, name: str, suffix: str) -> str:
        """Each call would have made one of its own. Returns its name."""
        with _torch.outside_trace():
            setattr(self._module, name + suffix, getattr(self._module, name).clone())
        return name + suffix
