"""Giving one order to work that a model does in the order of a set, which differs from process to process.

    for kind in set(config.layer_types):
        tables[kind] = self.rotary(positions, kind)

Outside the blocks, a run of nodes that need no parameter goes in the order in which later nodes read it, and is
numbered so. All ranks then have one graph, and a saved plan fits it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from autopar.analysis.rules import is_barrier
from autopar.frontend.origin import Origin
from autopar.ir.graph import Node, Role, Value
from autopar.passes.editing import reading


def in_stable_order(origins: Mapping[Node, Origin]) -> Mapping[Node, Origin]:
    """The nodes in an order, and with names, that are the same in every process."""
    learned: set[Value] = set()
    for node in origins:
        if node.role is Role.PARAMETER or any(use.value in learned for use in node.uses):
            learned.update(node.results)

    def is_free(node: Node) -> bool:
        is_set_up = node.call and node.results and learned.isdisjoint(node.results) and not is_barrier(node)
        if not is_set_up or origins[node].backward:
            return False
        return not any(call.path.rpartition(".")[2].isdigit() for call in origins[node].calls)

    found: dict[Node, Origin] = {}
    stems, nodes = set[str](), list(origins)
    for are_free, group in groupby(nodes, is_free):
        run = list(group)
        order = _as_needed(run, nodes[len(found) + len(run) :]) if are_free and len(run) > 1 else run
        if are_free:
            stems.update(map(_stem, run))
        for node, before in zip(order, run, strict=True):
            found[node] = origins[node] if node is before else replace(origins[node], position=origins[before].position)
    return _renumbered(found, stems) if stems else origins


def _as_needed(run: Sequence[Node], later: Sequence[Node]) -> list[Node]:
    """The run, depth first from the values that the later nodes read, in the order of those reads."""
    maker = {value: node for node in run for value in node.results}
    order: dict[Node, None] = {}
    stack = [*reversed(run), *(maker[x.value] for node in later[::-1] for x in node.uses[::-1] if x.value in maker)]
    while stack:
        operands = (maker[use.value] for use in stack[-1].uses if use.value in maker)
        if first := next((node for node in operands if node not in order), None):
            stack.append(first)
        else:
            order.setdefault(stack.pop())
    return list(order)


def _stem(node: Node) -> str:
    """A node's name without its number."""
    stem, _, number = node.name.rpartition(".")
    return stem if number.isdecimal() else node.name


def _renumbered(origins: Mapping[Node, Origin], stems: set[str]) -> dict[Node, Origin]:
    counts: Counter[str] = Counter()
    values: dict[Value, Value] = {}
    found = {}
    for node, origin in origins.items():
        new = reading(node, values)
        if node.call and (stem := _stem(node)) in stems:
            name = f"{stem}.{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
            if name != node.name:
                results = tuple(Value(name + x.name.removeprefix(node.name), x.type) for x in node.results)
                values.update(zip(node.results, results, strict=True))
                new = replace(new, name=name, results=results)
        found[new] = origin
    return found
