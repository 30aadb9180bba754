"""Finding where a value that is not finite came from.

A watched program notes the worst element of each tensor that it reads or makes. Many are infinite on purpose, as masks
are, so nothing is said until a result of the pass is bad. The ranks then follow that back through the graph together.
"""

import functools
from collections.abc import Sequence

import torch.distributed as dist

from autopar.distributed.world import World
from autopar.errors import NonFiniteError
from autopar.ir.graph import Graph, Node, Role, Value
from autopar.ops.finite import Notes, Worst

_WORDS = {Worst.INFINITE: "an infinity", Worst.NAN: "a NaN"}


class Inspector:
    """For one call of a watched program."""

    def __init__(self, graph: Graph, world: World) -> None:
        self.notes: Notes = {}
        self._graph, self._world = graph, world

    def check(self, role: Role) -> None:
        """On all ranks, after the pass that ends in sinks of this role. Raises NonFiniteError if one of them is bad."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        trail = _Trail(self._graph, self._world.gather((rank, self.notes)))
        for sink in (node for node in self._graph.nodes if node.role is role):
            may_be_infinite = role is Role.OUTPUT and sink.type.ndim > 0  # as masked logits are
            if trail.worst[value := sink.uses[0].value] > (Worst.INFINITE if may_be_infinite else Worst.FINITE):
                raise NonFiniteError(trail.explain(value))


class _Trail:
    """All ranks' notes, on the graph."""

    def __init__(self, graph: Graph, notes: Sequence[tuple[int, Notes]]) -> None:
        self._graph, self._notes = graph, notes
        self.worst: dict[Value, Worst] = {}
        for node in graph.nodes:
            inherited = max((self.worst[x] for x in self._operands(node)), default=Worst.FINITE)
            for value in node.results:
                keys = (value.name, True), (value.name, False)
                seen = [own[key] for _, own in notes for key in keys if key in own]
                is_float = value.type.dtype.is_floating_point
                self.worst[value] = max(seen, default=inherited if is_float else Worst.FINITE)

    def explain(self, value: Value) -> str:
        """The trail follows each node's worst operand, and of equals the latest: the scores, and not their mask."""
        path = [value]
        while bad := [x for x in self._operands(self._graph.producer[path[-1]]) if self.worst[x]]:
            path.append(max(bad, key=lambda x: (self.worst[x], self._positions[x])))
        first = path[-1]
        text = f"the first value that is not finite is {_WORDS[self.worst[first]]} on {self._ranks(first)}: "
        text += f"{self._origin(first)}."
        if later := [x for x in path if self.worst[x] > self.worst[first]]:
            text += f" It leads to a NaN: {self._origin(later[-1])}."
        return text

    @functools.cached_property
    def _positions(self) -> dict[Value, int]:
        return {value: index for index, value in enumerate(self._graph.producer)}

    def _operands(self, node: Node) -> list[Value]:
        """A tangent comes from its output, through the script's loss."""
        source = self._graph.leader_of(node) if node.role is Role.TANGENT else node
        return [use.value for use in source.uses if use.value in self.worst]

    def _ranks(self, value: Value) -> str:
        makers, readers = ([r for r, own in self._notes if own.get((value.name, x))] for x in (True, False))
        first, *others = makers or readers
        return f"rank {first}" + (f" and {len(others)} more" if others else "")

    def _origin(self, value: Value) -> str:
        node = self._graph.producer[value]
        if node.role is Role.TANGENT:
            return "the backward pass is given it, by the script's loss or its scale"
        if node.call is None:
            return f"the {node.role} {node.name} has it"
        is_backward = node.name.rpartition(":")[2].startswith("grad.")  # a fused loss has that in the forward phase
        return f"`{node.call.name}` makes it in the {'backward' if is_backward else 'forward'} pass of {node.place}"
