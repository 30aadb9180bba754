"""Gradients that travel in fewer bytes: on which axes, and as what."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from autopar.analysis.conversions import Hop, Move, convert
from autopar.analysis.weights import is_gradient
from autopar.ir.decisions import Compression
from autopar.ir.graph import Graph, Role, TensorType, Value
from autopar.ir.hardware import Hardware
from autopar.ir.layout import Layout, local_shape, replicated
from autopar.ir.mesh import Mesh

LEAST = 4096
"""Elements. A smaller gradient's time is latency."""
PASSES = 6
"""Over a gradient's bytes: to narrow it, to widen and add the shares, and to narrow and widen the sum."""
RANK = 16
"""Of PowerSGD's factors."""
_WIRE = {"bf16": torch.bfloat16, "fp8": torch.uint8, "powersgd": torch.bfloat16}


def compression_for(kind: str | None, mesh: Mesh, hardware: Hardware) -> Compression | None:
    """Compression on the axes where the bytes that are saved take longer to send than to pass over, if any."""

    def gains(axis: int) -> bool:
        link = hardware.measured(Move.ALL_REDUCE, mesh, axis)
        bandwidth, saved = link.bandwidth if link else hardware.link(mesh, axis)[0], 0.5 if kind == "bf16" else 0.75
        return mesh[axis] > 1 and saved / bandwidth > PASSES / hardware.memory_bandwidth

    axes = frozenset(filter(gains, range(len(mesh))))
    return Compression(kind, axes) if kind and axes else None


def is_compressible(graph: Graph, value: Value) -> bool:
    """Whether it is a large gradient of a parameter, in more bits than it would travel in."""
    readers, type = graph.consumers[value], value.type
    is_parameters = all(reader.role is not Role.GRADIENT or graph.parameter_of(reader) for reader in readers)
    return (
        is_gradient(graph, value) and is_parameters and type.dtype == torch.float32 and math.prod(type.shape) >= LEAST
    )


def is_low_rank(shape: tuple[int, ...]) -> bool:
    """Whether PowerSGD's factors are at most half of such a gradient."""
    return len(shape) > 1 and 2 * RANK * (shape[0] + math.prod(shape[1:])) <= math.prod(shape)


def as_sent(type: TensorType, hop: Hop, compression: Compression | None) -> Iterator[tuple[TensorType, Hop]]:
    """The collectives of a hop. A compressed all-reduce is two, as the sum between them is made in float32."""
    if compression is None or not compression.narrows(hop.axis, hop.move):
        yield type, hop
        return
    narrow = replace(type, dtype=_WIRE[compression.kind])
    yield narrow, replace(hop, move=Move.REDUCE_SCATTER)
    if hop.move is Move.ALL_REDUCE:
        yield narrow, replace(hop, move=Move.ALL_GATHER)


def as_deferred(
    type: TensorType, source: Layout, target: Layout, mesh: Mesh, compression: Compression | None
) -> Iterator[tuple[TensorType, Hop]]:
    """The collectives that finish a gradient's sum after backward. PowerSGD's are two, of about its factors' size."""
    local, is_large = (
        local_shape(type.shape, source, mesh),
        type.dtype == torch.float32 and math.prod(type.shape) >= LEAST,
    )
    for hop in convert(type.shape, source, target, mesh):
        if compression and compression.kind == "powersgd" and hop.axis in compression.axes and is_low_rank(local):
            whole = replace(hop, before=replicated(mesh), after=replicated(mesh))
            yield from ((replace(type, shape=(size, RANK)), whole) for size in (local[0], math.prod(local[1:])))
        else:
            yield from as_sent(type, hop, compression if is_large else None)
