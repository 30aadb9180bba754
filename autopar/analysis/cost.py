"""Predicted seconds: a roofline for compute, latency and bandwidth for collectives."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from autopar import _torch, ops
from autopar.analysis.compression import as_deferred, as_sent
from autopar.analysis.conversions import Hop, Move, convert
from autopar.analysis.rules import Bottleneck, Fusion, Traffic, fusion_of, operator_of
from autopar.analysis.rules.experts import (
    has_few_pairs,
    hidden_in_backward,
    is_experts,
    share_for_backward,
    shares_moved,
)
from autopar.analysis.rules.microbatches import is_marker
from autopar.analysis.rules.ring import RING, RingLoad, has_uneven_work, ring_load
from autopar.analysis.strategies import read_through
from autopar.analysis.weights import is_cast, is_gradient
from autopar.ir.decisions import Compression, Strategy
from autopar.ir.graph import Call, Graph, Node, TensorType, Use, Value, once_per_graph
from autopar.ir.hardware import Hardware
from autopar.ir.layout import Layout, Shard, local_shape
from autopar.ir.mesh import Mesh, with_stages
from autopar.ir.sizes import hint
from autopar.ops.experts import few
from autopar.ops.query_blocks import BLOCK
from autopar.ops.tiles import TILE

aten = torch.ops.aten

FUSED_SHARE = 0.1
"""What it costs to compute an element inside another kernel, as a share of moving it through memory."""
EXCHANGED = 8
"""About this many of a block's weights are gathered, or gradients reduced, with one wait for the slowest rank."""
KEY_BLOCK = 512
"""PyTorch's attention on a CPU skips only whole blocks of so many keys."""
BUCKETED_BYTES = 2**20
"""Between CPUs, parameters and gradients up to this size travel together. Between GPUs, all do."""


@functools.lru_cache(maxsize=2**14)
def flops(call: Call) -> int:
    """The FLOPs of a matmul, a convolution or attention. Other operators are bound by memory, and have 0."""
    own = operator_of(call.op).flops
    if own is None and call.op.overloadpacket not in flop_registry:
        return 0
    call = call.at(hint)
    if own is not None:
        return own(call)
    args, kwargs = call.bind([type.on_meta() for type in call.operands])
    returns = dict(zip(call.returned, map(TensorType.on_meta, call.results), strict=True))
    value = (
        returns[0]
        if len(returns) == 1 and call.op != aten.convolution_backward.default
        else [*map(returns.get, range(3))]
    )
    return int(flop_registry[call.op.overloadpacket](*args, **kwargs, out_val=value))


def is_heavy(node: Node) -> bool:
    """Whether a node has FLOPs."""
    return node.call is not None and flops(node.call) > 0


def local_bytes(type: TensorType, layout: Layout, mesh: Mesh) -> int:
    return math.prod(local_shape(type.shape, layout, mesh)) * type.dtype.itemsize


@once_per_graph
def fused_values(graph: Graph) -> frozenset[Value]:
    """The values that a fusing compiler computes inside their readers, unless they are kept for backward."""

    def fusion(node: Node) -> Fusion:
        return fusion_of(node.call) if node.call else Fusion.NONE

    return frozenset(
        value
        for value, producer in graph.producer.items()
        if fusion(producer) is Fusion.POINTWISE
        and all(fusion(reader) is not Fusion.NONE for reader in graph.consumers[value])
        and all(graph.region_of(reader) == graph.region_of(producer) for reader in graph.consumers[value])
    )


@once_per_graph
def _casts_after_matmuls(graph: Graph) -> frozenset[tuple[Value, ...]]:
    """The results of the casts that cost nothing on a GPU, where a weight's gradient leaves its matmul in float32."""
    casts = (x for x in graph.nodes if is_cast(x) and is_gradient(graph, x.results[0]))
    matmuls = (aten.mm.default, ops.live_outer)
    return frozenset(x.results for x in casts if is_marker(graph.producer[x.uses[0].value], *matmuls))


class Costs:
    """The seconds that nodes, conversions and the optimizer take on one device of `mesh`."""

    def __init__(self, graph: Graph, mesh: Mesh, hardware: Hardware, fuses: bool) -> None:
        self.mesh = mesh
        self.hardware = hardware
        self._fuses, self._is_tuned = fuses, fuses and hardware.device == "cuda"
        self.fused = fused_values(graph) if fuses else frozenset()
        self._conversions: dict[Hashable, float] = {}
        self._folded = _casts_after_matmuls(graph) if fuses and hardware.device == "cuda" else frozenset()
        self._computed: dict[Hashable, float] = {}

    def compute(self, node: Node, strategy: Strategy) -> float:
        """The seconds of a node under a strategy, without the conversions of its operands."""
        uses = ((use.views or use.value.type, use.value in self.fused) for use in node.uses)
        if node.results in self._folded:
            return self.moving(node.uses[0].type, strategy.operands[0])  # the matmul writes twice the bytes
        key = (node.call, strategy, *uses, *map(self.fused.__contains__, node.results))
        if (seconds := self._computed.get(key)) is None:
            seconds = self._computed[key] = self._compute(node, strategy)
        return seconds

    def _compute(self, node: Node, strategy: Strategy) -> float:
        seconds = sum(self._finishing(use, layout) for use, layout in zip(node.uses, strategy.operands, strict=True))
        if node.call is None:
            return seconds
        values = [*(use.value for use in node.uses), *node.results]
        sizes = [self._read_bytes(use, layout) for use, layout in zip(node.uses, strategy.operands, strict=True)]
        sizes += [
            local_bytes(v.type, layout, self.mesh) for v, layout in zip(node.results, strategy.results, strict=True)
        ]
        bottleneck = operator_of(node.call.op).bottleneck
        if bottleneck is Bottleneck.LOOKUP:
            sizes[0] = min(sizes[0], sizes[-1])
        if is_experts(node):
            shares = shares_moved(node.call, strategy.factors, self.mesh)
            sizes = [int(size * share) for size, share in zip(sizes, shares, strict=True)]
        moved = sum(size * (FUSED_SHARE / 2 if v in self.fused else 1) for v, size in zip(values, sizes, strict=True))
        passes, kernels = _unfused(node.call) if node.call.op in ops.DEFINITIONS and not self._fuses else (1, 1)
        if effort := operator_of(node.call.op).effort:
            passes, kernels = effort(node.call)
        if self._is_tuned and is_experts(node) and has_few_pairs(node.call, strategy.factors, self.mesh):
            kernels = few.KERNELS
        dtype = next((v.type.dtype for v in values if v.type.dtype.is_floating_point), values[0].type.dtype)
        rate = self.hardware.matmul_rate(torch.float8_e4m3fn if bottleneck is Bottleneck.FLOAT8 else dtype)
        if float8_share := operator_of(node.call.op).float8_share:
            rate = 1 / self.hardware.seconds_per_flop(dtype, float8_share(node.call.at(hint)))
        if bottleneck is Bottleneck.ATTENTION:
            rate *= _attention_share(node.call, self.hardware)
        if bottleneck is Bottleneck.MATMUL and values[0].type.dtype == torch.float32 and self._fuses:
            rate *= self.hardware.compiled_gain
        share = _share(node.call, strategy, self.mesh)
        times = flops(node.call) * share / rate, passes * moved / self.hardware.memory_bandwidth
        if shuffled := operator_of(node.call.op).shuffled:
            seconds += shuffled(node.call) * share / self.hardware.memory_bandwidth
        if ring := ring_load(node.call, strategy, self.mesh):
            seconds, kernels = seconds + ring.moved / self.hardware.memory_bandwidth, ring.kernels
        seconds += sum(exposed for _, _, exposed in self.traffic(node, strategy))
        launch = 0 if self.fused.issuperset(node.results) else kernels * self.hardware.kernel_latency
        return seconds + launch + max(times) + self.hardware.packing * min(times)

    def traffic(self, node: Node, strategy: Strategy) -> Iterator[tuple[Traffic, float, float]]:
        """What a node sends itself, with the seconds that takes, and those of them that `compute` includes."""
        if node.call and (ring := ring_load(node.call, strategy, self.mesh)):
            yield self._round_the_ring(node.call, strategy, ring)
        if node.call and (sends := operator_of(node.call.op).traffic):
            yield from sends(node.call, strategy.factors, self.mesh, self.hardware, self._is_tuned)

    def refilling(self, node: Node, strategy: Strategy) -> float | None:
        """The seconds of recomputing only what a layer of experts keeps for backward, which does that itself.

        None for other nodes.
        """
        if node.call is None or not (share := share_for_backward(node)):
            return None
        seconds = share * (self.compute(node, strategy) - sum(exposed for *_, exposed in self.traffic(node, strategy)))
        place = (strategy.factors, self.mesh, self.hardware, self._is_tuned)
        return seconds - hidden_in_backward(node.call, *place, seconds)

    def _round_the_ring(self, call: Call, strategy: Strategy, ring: RingLoad) -> tuple[Traffic, float, float]:
        """Each message travels while one step's kernels run. It has one link, or one network card, to itself."""
        hardware, ranks, traffic = (
            self.hardware,
            self.mesh[ring.axis],
            Traffic(ring.axis, ring.sent, ring.messages, RING),
        )
        if link := hardware.measured(Move.ALL_TO_ALL, self.mesh, ring.axis):
            seconds = hardware.skew + ring.messages * link.latency / (ranks - 1) + ring.sent / link.bandwidth
        else:
            bandwidth, latency = hardware.all_to_all(self.mesh, ring.axis)
            if bandwidth < hardware.link_bandwidth:
                bandwidth = min(bandwidth, hardware.network_bandwidth or bandwidth)
            seconds = ring.messages * (hardware.kernel_latency + latency) + ring.sent / bandwidth
        rate = hardware.matmul_rate(call.operands[0].dtype) * _attention_share(call, hardware)
        beside = flops(call) * _share(call, strategy, self.mesh) / rate * (ranks - 1) / ranks
        hideable = seconds * hardware.overlap * (1 - ring.sent_last / max(1, ring.sent))
        return traffic, seconds, seconds - min(hideable, beside)

    def conversion(
        self, type: TensorType, source: Layout, target: Layout, exchanged: bool = False, how: Compression | None = None
    ) -> float:
        """The seconds of a change of layout. `exchanged` says that it is a weight's or a gradient's."""
        if (key := (type, source, target, exchanged, how)) not in self._conversions:
            hops = (sent for hop in convert(type.shape, source, target, self.mesh) for sent in as_sent(type, hop, how))
            self._conversions[key] = sum(self.hop(*sent, exchanged) for sent in hops)
        return self._conversions[key]

    def deferred(self, type: TensorType, source: Layout, target: Layout, how: Compression | None) -> float:
        """The seconds of a gradient's reduction that waits until after the last backward pass."""
        return sum(self.hop(*sent, exchanged=True) for sent in as_deferred(type, source, target, self.mesh, how))

    def hop(self, type: TensorType, hop: Hop, exchanged: bool = False) -> float:
        """The seconds of one hop. If `exchanged`, a tensor may share a bucket, and so its latency, with others."""
        sharing = 4 if exchanged and (self.hardware.device == "cuda" or type.nbytes <= BUCKETED_BYTES) else 1
        sending = hop.elements_sent(type.shape, self.mesh) * type.dtype.itemsize
        if link := self.hardware.measured(hop.move, self.mesh, hop.axis):
            waiting = self.hardware.skew / (EXCHANGED if exchanged else 1)
            return waiting + link.latency / sharing + sending / link.bandwidth
        copying = 2 * local_bytes(type, hop.after, self.mesh) / self.hardware.memory_bandwidth
        return self.latency(hop) / sharing + copying + sending / self.hardware.link(self.mesh, hop.axis)[0]

    def latency(self, hop: Hop) -> float:
        """The seconds of a hop that sends nothing."""
        if link := self.hardware.measured(hop.move, self.mesh, hop.axis):
            return self.hardware.skew + link.latency
        if not hop.move.is_collective:
            return self.hardware.kernel_latency
        hops = (self.mesh[hop.axis] - 1) * (2 if hop.move is Move.ALL_REDUCE else 1)
        return self.hardware.kernel_latency + hops * self.hardware.link(self.mesh, hop.axis)[1]

    def moving(self, type: TensorType, layout: Layout) -> float:
        """The seconds of one pass over a tensor."""
        return local_bytes(type, layout, self.mesh) / self.hardware.memory_bandwidth

    def sending(self, size: int, stages: int) -> float:
        """The seconds of sending so many bytes to another stage of a pipeline."""
        mesh = with_stages(self.mesh, stages)
        link = self.hardware.measured(Move.ALL_GATHER, mesh, 0)
        bandwidth, latency = (link.bandwidth, link.latency / (stages - 1)) if link else self.hardware.link(mesh, 0)
        return latency + size / bandwidth

    def keeping(self, value: Value, layout: Layout) -> float:
        """The extra time of keeping a value for backward: one that would be fused away must be written and read."""
        moved = 2 * local_bytes(value.type, layout, self.mesh) if value in self.fused else 0
        return moved / self.hardware.memory_bandwidth

    def optimizer(self, type: TensorType, layout: Layout, state_bytes: float) -> float:
        """The seconds of a parameter's step. SGD takes three passes; AdamW twenty, or seven if it is fused."""
        elements = math.prod(local_shape(type.shape, layout, self.mesh))
        is_fused = self._fuses and type.dtype == torch.float32
        calls = self.hardware.optimizer_latency if math.prod(self.mesh) > 1 and state_bytes and not is_fused else 0
        moved = (
            3 * type.dtype.itemsize + 2 * state_bytes if is_fused else max(3 * type.dtype.itemsize, 10 * state_bytes)
        )
        return calls + elements * moved / self.hardware.memory_bandwidth

    def optimizer_on_host(self, type: TensorType, layout: Layout, state_bytes: float, is_there: bool) -> float:
        """The seconds of a fused step on the host. Unless the parameter `is_there`, it and its gradient travel."""
        size, hardware = local_bytes(type, layout, self.mesh), self.hardware
        crossing = 0 if is_there or hardware.device == "cpu" else 2 * size / hardware.host_bandwidth
        passes = 2 * state_bytes / type.dtype.itemsize + (3 if is_there or hardware.device == "cuda" else 0)
        return crossing + passes * size / hardware.host_memory_bandwidth

    def _read_bytes(self, use: Use, layout: Layout) -> int:
        root = read_through(use.views, layout, self.mesh).root
        return min(local_bytes(use.type, layout, self.mesh), local_bytes(use.value.type, root, self.mesh))

    def _finishing(self, use: Use, layout: Layout) -> float:
        """The time of slicing an operand after its views, where they cannot pass a shard through."""
        return self.conversion(use.type, read_through(use.views, layout, self.mesh).layouts[-1], layout)


def _attention_share(call: Call, hardware: Hardware) -> float:
    """The share of the matmul rate that attention reaches.

    A CPU's is given for causal attention over one block of keys, which wastes half its work.
    """
    if hardware.device != "cpu":
        return hardware.attention_share
    wasted = min(1, KEY_BLOCK / max(1, hint(call.named["k"].shape[2]))) if call.named["causal"] else 0
    if window := call.named.get("window"):  # its FLOPs count a tile beside the window, but a block is wider
        wasted = (BLOCK - TILE) / (window + TILE)
    return 2 * hardware.attention_share / (1 + wasted)


def _share(call: Call, strategy: Strategy, mesh: Mesh) -> float:
    """The share of a call's work that the busiest device does."""
    layouts: Sequence[Layout] = (*strategy.operands, *strategy.results)
    sharing = [size for axis, size in enumerate(mesh) if any(isinstance(x[axis], Shard) for x in layouts)]
    return _imbalance(call, strategy, mesh) / math.prod(sharing)


def _imbalance(call: Call, strategy: Strategy, mesh: Mesh) -> float:
    """How many times the mean work the busiest device does, if it is causal. A ring's steps wait for the busiest.

    With long runs of tokens, that is the device with the last queries. Short runs even it out, but a tile of queries
    then reaches over the other devices' runs too, and computes keys that only some of them see.
    """
    if operator_of(call.op).bottleneck is not Bottleneck.ATTENTION or not has_uneven_work(call):
        return 1
    tokens, excess = hint(call.named["q"].shape[2]), 0.0
    seen = min(tokens, call.named.get("window") or tokens)
    for split, size in zip(strategy.splits, mesh, strict=True):
        if split and split.factor in ("query", RING):
            run = tokens / (hint(split.outer) * size)
            has_wide_tiles = run < TILE and hint(split.outer) > 1
            excess += min(1, (size - 1) * (TILE / seen if has_wide_tiles else min(run, seen) / tokens))
    return 1 + excess


@functools.lru_cache(maxsize=2**12)
def _unfused(call: Call) -> tuple[float, int]:
    """If an operator's definition runs op by op: how many times its own bytes that moves, and in how many kernels."""
    moved = []

    class Count(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **kwargs or {})
            if not op.is_view:
                moved.append(sum(x.nbytes for x in (*args, result) if isinstance(x, torch.Tensor)))
            return result

    operands = call.bind([type.on_meta() for type in call.operands])[0]
    with _torch.clean_slate(), Count():
        ops.DEFINITIONS[call.op](*operands)
    return sum(moved) / max(1, sum(type.nbytes for type in (*call.operands, *call.results))), len(moved)
