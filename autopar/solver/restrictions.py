"""What the `strategy`, `recompute` and `precision` options rule out.

A restriction that a node cannot meet, such as sharding a scalar, is met as far as it can be.
"""

import torch

from autopar import ops
from autopar.analysis.conversions import Move, convert
from autopar.analysis.cost import is_heavy
from autopar.analysis.rules.decoding import caches
from autopar.analysis.rules.experts import BY_EXPERT, is_experts, tensor_names
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.strategies import read_through
from autopar.analysis.weights import expert_weights, is_cast, is_gradient, is_weights_gradient, weights
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Graph, Node, Role, Value, once_per_graph
from autopar.ir.layout import Layout, P, R, Shard
from autopar.ops.microbatches import lasting, total
from autopar.ops.packing import unpack
from autopar.solver.problem import Problem

aten = torch.ops.aten


class Restrictions:
    def __init__(self, problem: Problem) -> None:
        self._graph, self._mesh, self._options = problem.graph, problem.mesh, problem.options
        self._weights, self._caches = weights(self._graph), caches(self._graph)
        self._caches |= {
            x.results[0] for value in self._caches for x in self._graph.consumers[value] if x.type == value.type
        }
        self._matrices = {
            parameter
            for value, parameter in self._weights.items()
            if parameter.results[0].type.ndim > 1 and any(map(_multiplies, self._graph.consumers[value]))
        }
        self._matrices -= _routers(self._graph)
        self._experts = expert_weights(self._graph) if self._options.strategy == "ep" else set()
        self._narrow_gradients = _narrow_gradients(self._graph) if self._options.precision else frozenset()

    def broken_by(self, node: Node, strategy: Strategy) -> int:
        """How many times `strategy` goes against the `strategy` option."""
        if self._options.strategy == "auto" or node.role not in (Role.PARAMETER, Role.COMPUTE):
            return 0
        if node.role is Role.PARAMETER:
            return self._misplaced(node, strategy.results[0], stored=True)
        last = strategy.splits[-1]
        is_unsplit = bool(self._experts) and is_experts(node) and not (last and last.factor in BY_EXPERT)
        if is_marker(node, lasting):  # it may be gathered for all microbatches, along the axes that gather at all
            parameter, (layout,) = self._weights[node.uses[0].value], strategy.results
            return min(self._misplaced(parameter, layout, stored) for stored in (True, False))
        return (
            is_unsplit
            + self._whole_batches(node, strategy)
            + sum(
                self._misplaced(
                    self._weights[use.value], read_through(use.views, layout, self._mesh).root, is_cast(node)
                )
                for use, layout in zip(node.uses, strategy.operands, strict=True)
                if use.value in self._weights
            )
        )

    def forbids(self, value: Value, source: Layout, target: Layout) -> bool:
        """Whether it copies a cache, gathers a tensor-parallel weight or an expert's, or sums a gradient in 16 bits."""
        if value in self._caches:
            return True
        is_matrix = self._options.strategy == "tp" and self._weights.get(value) in self._matrices
        is_matrix |= self._weights.get(value) in self._experts
        if not is_matrix and value not in self._narrow_gradients:
            return False
        hops = convert(value.type.shape, source, target, self._mesh)
        if is_matrix:
            return any(hop.move is Move.ALL_GATHER and hop.axis == len(self._mesh) - 1 for hop in hops)
        return any(hop.move in (Move.ALL_REDUCE, Move.REDUCE_SCATTER) for hop in hops)

    def recomputed(self, region: int) -> frozenset[Node] | None:
        """The nodes of a region whose results must not be kept; None if the solver is to choose."""
        regions, policy = self._graph.regions, self._options.recompute
        if policy == "auto":
            return None
        if policy == "none" or (not regions[region].is_block and any(other.is_block for other in regions)):
            return frozenset()
        nodes = [node for node in regions[region].forward if node.call]
        attention = [node for node in nodes if node.call and node.call.op in (ops.attention, ops.general_attention)]
        matmuls = [node for node in nodes if is_heavy(node) and node not in attention]
        return frozenset(nodes).difference([*attention, *matmuls[::2]] if policy == "selective" else [])

    def _whole_batches(self, node: Node, strategy: Strategy) -> int:
        """The data-parallel axes on which a weight's gradient is not a sum of each device's own rows.

        On a slow link it can be faster for every device to compute everything, but nobody means that by DDP.
        """
        if not is_heavy(node) or (self._experts and is_experts(node)):
            return 0
        axes, is_matmuls = len(self._mesh) - (self._options.strategy == "tp"), is_weights_gradient(self._graph, node)
        made = zip(node.results, strategy.results, strict=True)
        gradients = (layout for value, layout in made if is_matmuls or is_gradient(self._graph, value))
        return sum(placement != P for layout in gradients for placement in layout[:axes])

    def _misplaced(self, parameter: Node, layout: Layout, stored: bool) -> int:
        style, count = self._options.strategy, 0
        for axis, placement in enumerate(layout):
            if style == "tp" and axis == len(layout) - 1:
                count += parameter in self._matrices and not isinstance(placement, Shard)
            elif parameter in self._experts and axis == len(layout) - 1:
                count += (getattr(placement, "dim", None) != 0) + (placement != Shard(0))
            elif parameter in self._experts and stored:
                count += getattr(placement, "dim", 0) == 0  # the last axis is to have the experts' dim alone
            else:
                count += not isinstance(placement, Shard) if stored and style != "ddp" else placement != R
        return count


@once_per_graph
def _narrow_gradients(graph: Graph) -> frozenset[Value]:
    """The 16-bit values that become parameters' gradients by casts and sums alone."""
    stack = [node.uses[0].value for node in graph.nodes if node.role is Role.GRADIENT and graph.parameter_of(node)]
    seen, found = set[Value](), set[Value]()
    while stack:
        producer = graph.producer[value := stack.pop()]
        if value not in seen and (is_cast(producer) or is_marker(producer, aten.add.Tensor, total)):
            stack += [use.value for use in producer.uses]
            found.update(use.value for use in producer.uses if use.type.dtype.itemsize < 4 <= value.type.dtype.itemsize)
        seen.add(value)
    return frozenset(found)


@once_per_graph
def _routers(graph: Graph) -> frozenset[Node]:
    """The weights that choose experts. Tensor parallelism may leave them whole, as each device needs all scores."""
    layers = (zip(tensor_names(x.call), x.uses, strict=False) for x in graph.nodes if x.call and is_experts(x))
    stack = [graph.producer[use.value] for layer in layers for name, use in layer if name == "choices"]
    seen = set[Node]()
    while stack:
        if (node := stack.pop()) not in seen and not is_heavy(node):
            stack += [graph.producer[use.value] for use in node.uses]
        seen.add(node)
    read = (use.value for node in seen if is_heavy(node) for use in node.uses)
    return frozenset(weights(graph)[value] for value in read if value in weights(graph))


def _multiplies(node: Node) -> bool:
    return is_heavy(node) or is_marker(node, aten.embedding.default, unpack)
