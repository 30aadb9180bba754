"""What the passes make and replace nodes with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Graph, Node, Role, Slot, TensorType, Use, Value, leaves
from autopar.ops.host import BARRIERS

aten = torch.ops.aten

_CHECKS = (aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default, *BARRIERS)


def without_dead(nodes: dict[Node, Origin]) -> dict[Node, Origin]:
    """The nodes that a sink or a check depends on, and all parameters. A source may come after its readers."""
    needed: set[Value] = set()
    alive = set[Node]()
    for node in sorted(nodes, key=lambda node: bool(node.uses))[::-1]:
        is_sink = node.role is not Role.COMPUTE and not node.results
        is_check = node.call is not None and node.call.op in _CHECKS
        if is_sink or is_check or node.role is Role.PARAMETER or not needed.isdisjoint(node.results):
            needed.update(use.value for use in node.uses)
            alive.add(node)
    return {node: origin for node, origin in nodes.items() if node in alive}


def edited(graph: Graph, edit: Callable[[Node], Iterable[Node]]) -> Graph:
    """With `edit(node)` in each node's place, in order, and without the nodes that nothing reads any more."""
    phases = [[new for node in nodes for new in edit(node)] for nodes in graph.phases]
    read: set[Value] = set()
    for nodes in reversed(phases):
        kept = []
        for node in reversed(nodes):
            was_read = any(graph.consumers.get(value, True) for value in node.results)
            if node.call is None or not was_read or not read.isdisjoint(node.results):
                read.update(use.value for use in node.uses)
                kept.append(node)
        nodes[:] = reversed(kept)
    return with_phases(graph, phases)


def with_phases(graph: Graph, phases: Sequence[Sequence[Node]]) -> Graph:
    """The same regions, with these nodes in each phase."""
    regions = (
        replace(x, forward=tuple(phases[i]), backward=tuple(phases[-1 - i])) for i, x in enumerate(graph.regions)
    )
    return replace(graph, regions=tuple(regions))


def reading(node: Node, values: Mapping[Value, Value]) -> Node:
    """The node, reading the new value in place of each old one that `values` has."""
    if not any(use.value in values for use in node.uses):
        return node
    return replace(node, uses=tuple(Use(values.get(use.value, use.value), use.views) for use in node.uses))


def call_of(op: Any, args: Sequence[Any], results: Sequence[TensorType]) -> tuple[Call, tuple[Use, ...]]:
    """A call and its operands. `args` has a `Use` for each tensor."""
    uses = tuple(x for x in leaves(args) if isinstance(x, Use))
    slots = map(Slot, range(len(uses)))

    def slotted(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(slotted, item))
        return next(slots) if isinstance(item, Use) else item

    given = slotted(list(args))
    return Call(op, given, {}, tuple(use.type for use in uses), tuple(results), tuple(range(len(results)))), uses


def arguments_of(node: Node) -> dict[str, Any]:
    """A node's positional arguments by name, with a `Use` for each tensor."""
    assert node.call is not None
    return dict(zip(node.call.named, node.call.bind(node.uses)[0], strict=False))


def calling(node: Node, op: Any, args: Sequence[Any]) -> Node:
    """The node, with its results made by another operator. `args` has a `Use` for each tensor."""
    call, uses = call_of(op, args, [value.type for value in node.results])
    if node.call and node.call.op is op:
        call = replace(call, returned=node.call.returned)
    return replace(node, uses=uses, call=call)


def new_node(name: str, op: Any, args: Sequence[Any], type: TensorType, like: Node) -> Node:
    """A node with one result, which is reported under the module and the line of `like`."""
    return calling(Node(name, Role.COMPUTE, (), (Value(name, type),), module=like.module, line=like.line), op, args)
