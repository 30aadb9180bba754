"""The scans of ops/scans/ split by row and by head, the convolution before them by channel, and RNNs by row."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.analysis.rules.rule import Fusion, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import register_rule
from autopar.frontend.data_dependent.meter import Cost, Meter
from autopar.ir.graph import Call
from autopar.ir.sizes import hint
from autopar.ops.recurrent import kept_bytes, recurrent, recurrent_backward
from autopar.ops.scans import operators as scans
from autopar.ops.scans import ssd
from autopar.ops.scans.segments import segment_length
from autopar.ops.short_convolution import short_convolution, short_convolution_backward

_TERMS = {scans.SSD: "T, T, H, G, G, S", scans.DELTA_RULE: "T, G, G, T, T, S"}
"""T has a head's values for each token, G a group's, H one number for each head, and S is the state."""


def _is_backward(op: Any) -> bool:
    return op not in scans.BACKWARDS


def _operands(op: Any, named: dict[str, Any]) -> list[Any]:
    """The five that are neither a state nor a gradient."""
    return [named[each.name] for each in _torch.schema(op).arguments[-6:-1]]


def _groups(op: Any, operands: Sequence[Any]) -> int:
    return int(operands[_TERMS[scans.RECURRENCES[op]].split(", ").index("G")].shape[2])


@functools.lru_cache(maxsize=2**8)
def _measured(op: Any, types: tuple[tuple[tuple[int, ...], torch.dtype], ...]) -> Cost:
    """What the matmuls' way does with one segment of these operands."""
    recurrence, meter = scans.RECURRENCES[op], Meter()
    with _torch.clean_slate():
        operands = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types]
        state = recurrence.state(operands, None)
        with meter:
            if _is_backward(op):
                recurrence.matmuls.backward(operands[0], state, *operands, state)
            else:
                recurrence.matmuls.forward(*operands, state)
    return meter.cost


def _per_chunk(op: Any, operands: Sequence[Any], length: int, chunks: int = 1) -> tuple[Cost, int]:
    """The cost of a few chunks of one row and group, and how many such chunks there are in `length` positions."""
    shapes, groups = [tuple(map(hint, x.shape)) for x in operands], _groups(op, operands)
    chunk = max(1, min(length, scans.RECURRENCES[op].chunk(shapes)))
    small = [(1, chunks * chunk, s[2] // groups, *s[3:]) if s[1:] else (s[0] // groups,) for s in shapes]
    cost = _measured(op, tuple(zip(small, (x.dtype for x in operands), strict=True)))
    return cost, shapes[0][0] * groups * math.ceil(length / chunk)


def _scan_flops(call: Call) -> int:
    operands = _operands(call.op, call.named)
    cost, count = _per_chunk(call.op, operands, operands[0].shape[1])
    return cost.flops * count


def _kernels_states(op: Any, operands: Sequence[Any]) -> int:
    """The bytes of the chunks' states, and their gradients, that autopar's kernels store. 0 if those do not apply."""
    if scans.RECURRENCES[op] is not scans.SSD or not ssd.fits_kernel(operands[0], operands[3]):
        return 0
    shapes = [tuple(map(hint, x.shape)) for x in operands]
    elements = math.prod(scans.SSD.state_shape(shapes)) * math.ceil(shapes[0][1] / ssd.CHUNK)
    return int(elements * (4 if _is_backward(op) else 2))


def _scan_effort(call: Call) -> tuple[float, int]:
    """That of autopar's kernels where they apply, or else of the matmuls. A library's must be faster to be used."""
    call = call.at(hint)
    operands, own = _operands(call.op, call.named), sum(x.nbytes for x in (*call.operands, *call.results))
    if states := _kernels_states(call.op, operands):
        sweeps = 3 if _is_backward(call.op) else 2  # each goes over the operands and the states
        moved = sweeps * (states + sum(x.nbytes for x in call.operands)) + sum(x.nbytes for x in call.results)
        return moved / own, 3 * sweeps
    rows, length = operands[0].shape[:2]
    (one, count), (two, _) = (_per_chunk(call.op, operands, length, chunks) for chunks in (1, 2))
    chunks = count // (rows * _groups(call.op, operands))
    return (two.traffic - one.traffic) * count / own, one.kernels + (two.kernels - one.kernels) * (chunks - 1)


def _scan_scratch(op: Any, device: str, _result: Any, /, **named: Any) -> int:
    """One segment's temporaries, with copies of its operands and results, and the states between segments."""
    operands = _operands(op, named)
    shapes = [tuple(map(hint, x.shape)) for x in operands]
    length, step = shapes[0][1], segment_length(shapes[0], device)
    cost, count = _per_chunk(op, operands, min(length, step))
    states = 2 + (math.ceil(length / step) if _is_backward(op) else 0)
    state = math.prod(scans.RECURRENCES[op].state_shape(shapes)) * max(4, operands[0].element_size())
    copies = 2 * sum(math.prod(s) * x.element_size() for s, x in zip(shapes, operands, strict=True))
    matmuls = cost.peak * count + copies * min(length, step) // length
    return int(max(matmuls, _kernels_states(op, operands) if device == "cuda" else 0) + states * state)


def scan(call: Call, *_: Any) -> Rule:
    """If the heads of a group are split, all devices hold what they share, and its gradient is a partial sum."""
    groups, terms = _groups(call.op, _operands(call.op, call.named)), _TERMS[scans.RECURRENCES[call.op]]
    text = f"T, S, {terms} -> {terms}" if _is_backward(call.op) else f"{terms} -> T, S"
    dims = {"T": "batch _ (group head)", "G": "batch _ group", "H": "(group head)", "S": "batch (group head)"}
    return signature(call, "".join(dims.get(letter, letter) for letter in text), sizes={"group": groups})


for _op in scans.RECURRENCES:
    register_rule(_op, flops=_scan_flops, effort=_scan_effort, scratch=functools.partial(_scan_scratch, _op))(scan)


@register_rule(short_convolution, short_convolution_backward, fusion=Fusion.REDUCTION)
def convolution(call: Call, *_: Any) -> str:
    if call.op is short_convolution:
        return "row _ channel, channel, channel -> row _ channel"
    return "row _ channel, row _ channel, channel -> row _ channel, channel, channel"


def _layers_flops(call: Call) -> int:
    positions, rows, _ = call.named["x"].shape
    matrices = sum(math.prod(weight.shape) for weight in call.named["weights"] if weight.ndim == 2)
    return int((2 if call.op is recurrent else 4) * positions * rows * matrices)


def _layers_effort(call: Call) -> tuple[float, int]:
    """Each step of each layer and direction is a matmul and a pointwise kernel."""
    return 2, 2 * hint(call.named["x"].shape[0]) * call.named["states"][0].shape[0]


def _layers_scratch(_device: str, _result: Any, /, x: Tensor, states: Any, weights: Any, kind: str, **_: Any) -> int:
    """The gates or their gradients, and the weights in the kernels' own order."""
    return int(hint(x.size(1) * kept_bytes(x, states, kind)) + 2 * sum(4 * weight.numel() for weight in weights))


@register_rule(recurrent, recurrent_backward, flops=_layers_flops, effort=_layers_effort, scratch=_layers_scratch)
def layers(call: Call, *_: Any) -> Rule:
    count, operands = 1 + len(call.named["states"]), "_ row, row, _ row, _"
    if call.op is recurrent:
        return signature(call, f"{operands} -> {'_ row, ' * count}row")
    results = ", ".join("_ row" if index < count else "_" for index in call.named["wanted"])
    return replace(signature(call, f"row, _ row, {operands} -> {results}"), tied=0)
