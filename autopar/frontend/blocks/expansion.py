"""Putting a template's nodes where a later call of its block has left markers.

y = repeated_forward(1, [x, w])                    y = relu(mm(x, w))
dx, dw = repeated_backward(1, dy)          ->      d = threshold_backward(dy, y, 0)
                                                   dx, dw = mm(d, w.T), mm(x.T, d)
"""

from collections import defaultdict
from collections.abc import Container, Sequence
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
    """The marker for its backward nodes. It has a result for each port of the template."""
    raise NotImplementedError


def port(index: int, gradient: fx.Node) -> NoReturn:
    """The marker on a gradient that leaves a template. What autograd adds to it is no part of the template."""
    raise NotImplementedError


def template_ends(inputs: Sequence[fx.Node], output: fx.Node, gradient: fx.Node | None) -> NoReturn:
    """The marker that holds on to a template's other ends while the graph is functionalized."""
    raise NotImplementedError


_UNREPEATABLE = (*host.FUNCTIONS, *host.BARRIERS, torch.ops.aten._linalg_check_errors.default, repeated_backward)


def mark_templates(graph: fx.Graph, templates: Sequence[Template]) -> None:
    with graph.inserting_before(graph.output_node()):
        for template in templates:
            call = template.call
            graph.call_function(template_ends, ([node for _, node in call.inputs], call.node, call.gradient))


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
    ends, ports, forwards, backwards = (
        graph.find_nodes(op="call_function", target=target)
        for target in (template_ends, port, repeated_forward, repeated_backward)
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

    def latest(node: fx.Node) -> fx.Node:
        while node in replaced:
            node = replaced[node]
        return node

    for marker in forwards:
        template, call = repeats[marker.args[0]]
        copies[call] = bodies[template].copy_forward(marker, call)
        replace(marker, copies[call][bodies[template].output])
    for marker in backwards:
        template, call = repeats[marker.args[0]]
        for item, gradient in bodies[template].copy_backward(marker, call, copies.pop(call)).items():
            replace(item, gradient)
    for marker in ports:
        replace(marker, marker.args[1])
    output.args = fx.node.map_arg(output.args, latest)  # type: ignore[assignment]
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
    port: int | None
    """If the row only says where autograd adds the gradient of a port to its input's, that port."""

    def origin_in(self, call: BlockCall, is_backward: bool) -> Origin:
        return Origin(call.start + self.position, is_backward, call.stacks[self.stack], self.line)


class _Body:
    """A template's nodes in the functionalized graph. They must read nothing from outside but its ends."""

    def __init__(self, module: fx.GraphModule, call: BlockCall, marker: fx.Node, nodes: Sequence[fx.Node]) -> None:
        self._module = module
        ends: Any = marker.args
        self._inputs, self.output, self._gradient = ends
        self._forward: list[_Row] = []
        self._backward: list[_Row] = []
        ports: dict[Any, Any] = {node: node.args for node in nodes if node.target is port}
        self._gradients: dict[Any, Any] = dict(ports.values())
        """By port."""
        if list(self._gradients) != sorted(self._gradients):
            raise Leak(call, "its gradients leave in another order than was foreseen")
        stacks, known = {stack: index for index, stack in enumerate(call.stacks)}, {*self._inputs, self._gradient}
        if len(known) <= len(self._inputs) or self._gradient in nodes:
            raise Leak(call, "one node stands for two of its ends")
        sums = {node.args[1]: node for node in nodes if _is_sum_with(node, ports)}
        places = {sums.get(node, node): index for node, (index, _) in ports.items()}
        for node in nodes:
            if node in sums:
                continue
            if node not in places:
                if node.target in _UNREPEATABLE or "site" in node.meta or not known.issuperset(node.all_input_nodes):
                    raise Leak(call, f"its {node.name} depends on what lies outside it")
                known.add(node)
            source, arguments = origin(node), (node.args, node.kwargs)
            row = _Row(
                node, arguments, source.position - call.start, stacks[source.calls], source.line, places.get(node)
            )
            (self._backward if source.backward else self._forward).append(row)
        if len(ports) != len(call.gradients) or not known.issuperset((self.output, *self._gradients.values())):
            raise Leak(call, "one of its results is made outside it")

    def copy_forward(self, marker: fx.Node, call: BlockCall) -> dict[fx.Node, fx.Node]:
        """Put the forward nodes before a repeat's marker. Returns the repeat's node for each of the template's."""
        inputs: Any = marker.args[1]
        copies = dict(zip(self._inputs, inputs, strict=True))
        for row in self._forward:
            self._copy(row, marker, call, copies, False)
        return copies

    def copy_backward(self, marker: fx.Node, call: BlockCall, copies: dict[fx.Node, Any]) -> dict[fx.Node, fx.Node]:
        """Likewise the backward nodes. Returns the gradient that each of the marker's results stands for.

        Autograd has added those results to other gradients after the marker. The sums move to where they would be.
        """
        copies[self._gradient] = marker.args[1]
        items, sums, node = marker.users, {}, marker.next
        while node in items or (_is_sum_with(node, items) and origin(node) == origin(marker)):
            if node not in items:
                sums[node.args[1].args[1]] = node  # type: ignore[union-attr]
            node = node.next
        for row in self._backward:
            if row.port is None:
                self._copy(row, marker, call, copies, True)
            elif row.port in sums:
                marker.prepend(sums[row.port])
                sums[row.port].meta["origin"] = row.origin_in(call, True)
        return {item: copies[self._gradients[item.args[1]]] for item in items}

    def _copy(
        self, row: _Row, marker: fx.Node, call: BlockCall, copies: dict[fx.Node, fx.Node], is_backward: bool
    ) -> None:
        node, suffix = row.node, f"_at{call.start}"
        target = self._constant(str(node.target), suffix) if node.op == "get_attr" else node.target
        args, kwargs = fx.node.map_arg(row.arguments, copies.__getitem__)
        copies[node] = copy = _torch.insert_before(marker, node.name + suffix, node.op, target, args, kwargs)
        copy.meta = {"val": node.meta.get("val"), "origin": row.origin_in(call, is_backward), "original": node}

    def _constant(self, name: str, suffix: str) -> str:
        """Each call would have made one of its own. Returns its name."""
        with _torch.outside_trace():
            setattr(self._module, name + suffix, getattr(self._module, name).clone())
        return name + suffix


def _is_sum_with(node: fx.Node, gradients: Container[Any]) -> bool:
    """Whether it is autograd's sum of what a tensor has got so far and one of these gradients."""
    return node.target is torch.ops.aten.add.Tensor and node.args[1] in gradients
