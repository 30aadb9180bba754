"""Predicted seconds: a roofline for compute, latency and bandwidth for collectives."""

import functools
import math
from collections.abc import Sequence

import torch
from torch.utils.flop_counter import flop_registry

from autopar import ops
from autopar.analysis.conversions import Move, Step, convert
from autopar.analysis.rules import Fusion, rule_of
from autopar.analysis.strategies import read_through
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Call, Graph, Node, TensorType, Use, Value
from autopar.ir.hardware import Hardware
from autopar.ir.layout import Layout, Shard, local_shape
from autopar.ir.mesh import Mesh

aten = torch.ops.aten

FUSED_SHARE = 0.1
"""What it costs to compute an element inside another kernel, as a share of moving it through memory."""
BUCKETED_BYTES = 2**20
"""Parameters and gradients up to this size travel together."""
_ATTENTION_MATMULS = {ops.attention: 2, ops.attention_backward: 5}


@functools.lru_cache(maxsize=2**14)
def flops(call: Call) -> int:
    """Of matmuls, convolutions and attention. Other operators are bound by memory."""
    if call.op in _ATTENTION_MATMULS:
        q, k = call.operands[:2] if call.op is ops.attention else call.operands[1:3]
        return _ATTENTION_MATMULS[call.op] * math.prod(q.shape) * k.shape[2] * (1 if call.args[-2] else 2)
    if call.op.overloadpacket not in flop_registry:
        return 0
    args, kwargs = call.bind([_meta(type) for type in call.operands])
    returns = dict(zip(call.returned, map(_meta, call.results), strict=True))
    value = (
        returns[0]
        if len(returns) == 1 and call.op != aten.convolution_backward.default
        else [*map(returns.get, range(3))]
    )
    return int(flop_registry[call.op.overloadpacket](*args, **kwargs, out_val=value))


def is_heavy(node: Node) -> bool:
    return node.call is not None and flops(node.call) > 0


def local_bytes(type: TensorType, layout: Layout, mesh: Mesh) -> int:
    return math.prod(local_shape(type.shape, layout, mesh)) * type.dtype.itemsize


def fused_values(graph: Graph) -> frozenset[Value]:
    """The values that a fusing compiler computes inside their readers, unless they are kept for backward."""

    def fusion(node: Node) -> Fusion:
        return rule_of(node.call).fusion if node.call else Fusion.NONE

    return frozenset(
        value
        for value, producer in graph.producer.items()
        if fusion(producer) is Fusion.POINTWISE
        and all(fusion(reader) is not Fusion.NONE for reader in graph.consumers[value])
        and all(graph.region_of(reader) == graph.region_of(producer) for reader in graph.consumers[value])
    )


class Costs:
    """Times on one device of `mesh`."""

    def __init__(self, graph: Graph, mesh: Mesh, hardware: Hardware, fuses: bool) -> None:
        self.mesh = mesh
        self.hardware = hardware
        self.fused = fused_values(graph) if fuses else frozenset()
        self._conversions: dict[tuple[TensorType, Layout, Layout, bool], float] = {}

    def compute(self, node: Node, strategy: Strategy) -> float:
        seconds = sum(self._finishing(use, layout) for use, layout in zip(node.uses, strategy.operands, strict=True))
        if node.call is None:
            return seconds
        values = [*(use.value for use in node.uses), *node.results]
        sizes = [self._read_bytes(use, layout) for use, layout in zip(node.uses, strategy.operands, strict=True)]
        sizes += [
            local_bytes(v.type, layout, self.mesh) for v, layout in zip(node.results, strategy.results, strict=True)
        ]
        if node.call.op in (aten.embedding.default, aten.gather.default, aten.index.Tensor, aten.index_select.default):
            sizes[0] = min(sizes[0], sizes[-1])
        moved = sum(size * (FUSED_SHARE / 2 if v in self.fused else 1) for v, size in zip(values, sizes, strict=True))
        math_time = self._local_flops(node.call, strategy) / self.hardware.matmul_rate(values[0].type.dtype)
        launch = 0 if self.fused.issuperset(node.results) else self.hardware.kernel_latency
        return seconds + launch + max(math_time, moved / self.hardware.memory_bandwidth)

    def conversion(self, type: TensorType, source: Layout, target: Layout, exchanged: bool = False) -> float:
        key = (type, source, target, exchanged)
        if key not in self._conversions:
            self._conversions[key] = sum(
                self.step(type, step, exchanged) for step in convert(type.shape, source, target, self.mesh)
            )
        return self._conversions[key]

    def step(self, type: TensorType, step: Step, exchanged: bool = False) -> float:
        """If `exchanged`, a small tensor shares a bucket, and so its latency, with a few others."""
        sharing = 4 if exchanged and type.nbytes <= BUCKETED_BYTES else 1
        copying = 2 * local_bytes(type, step.after, self.mesh) / self.hardware.memory_bandwidth
        sending = step.elements_sent(type.shape, self.mesh) * type.dtype.itemsize
        if step.move in (Move.ALL_GATHER, Move.REDUCE_SCATTER):
            sending *= self.hardware.gather_slowdown
        return self.latency(step) / sharing + copying + sending / self.hardware.link(self.mesh, step.axis)[0]

    def latency(self, step: Step) -> float:
        hops = (self.mesh[step.axis] - 1) * (2 if step.move is Move.ALL_REDUCE else step.move.is_collective)
        return self.hardware.kernel_latency + hops * self.hardware.link(self.mesh, step.axis)[1]

    def masking(self, call: Call, strategy: Strategy, looped: Strategy) -> float:
        """What causal attention loses if a loop splits its queries."""
        lost = _unskipped(call, looped) / _unskipped(call, strategy) - 1
        return lost and lost * self._local_flops(call, strategy) / self.hardware.matmul_rate(call.operands[0].dtype)

    def keeping(self, value: Value, layout: Layout) -> float:
        """A value that would have been fused away has to be written and read back."""
        moved = 2 * local_bytes(value.type, layout, self.mesh) if value in self.fused else 0
        return moved / self.hardware.memory_bandwidth

    def optimizer(self, type: TensorType, layout: Layout, state_bytes: float) -> float:
        """An update reads the gradient, and reads and writes the parameter and its state."""
        elements = math.prod(local_shape(type.shape, layout, self.mesh))
        return elements * (3 * type.dtype.itemsize + 2 * state_bytes) / self.hardware.memory_bandwidth

    def _read_bytes(self, use: Use, layout: Layout) -> int:
        root = read_through(use.views, layout, self.mesh).root
        return min(local_bytes(use.type, layout, self.mesh), local_bytes(use.value.type, root, self.mesh))

    def _finishing(self, use: Use, layout: Layout) -> float:
        return self.conversion(use.type, read_through(use.views, layout, self.mesh).layouts[-1], layout)

    def _local_flops(self, call: Call, strategy: Strategy) -> float:
        layouts: Sequence[Layout] = (*strategy.operands, *strategy.results)
        sharing = [size for axis, size in enumerate(self.mesh) if any(isinstance(x[axis], Shard) for x in layouts)]
        return flops(call) * _unskipped(call, strategy) / math.prod(sharing)


def _unskipped(call: Call, strategy: Strategy) -> int:
    """Split queries get an explicit mask, so that causal attention no longer skips the half that is hidden."""
    splits_queries = any(split and split.factor == "query" for split in strategy.splits)
    return 2 if call.op in _ATTENTION_MATMULS and call.args[-2] and splits_queries else 1


def _meta(type: TensorType) -> torch.Tensor:
    return torch.empty(type.shape, dtype=type.dtype, device="meta")
