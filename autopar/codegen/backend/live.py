"""Matmuls over just the live tokens: run by run, in place, or with the tokens gathered into one matrix.

On a CPU a formula chooses between those and the whole matmul. On a GPU the autotuner does, as launches and copies can
cost a narrow matmul more than its padding does.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn.functional import linear  # as it is now: a script's patch is for its own calls

from autopar import ops
from autopar.codegen.backend.cpu import matmuls as cpu
from autopar.ops import autotune, mirrors, prepared
from autopar.ops import matmuls as gpu
from autopar_kernels import empty_aligned

CALL = 48
"""A CPU's matmul takes as long to pack its weight as to multiply about this many rows."""
GATHERING = 1.1
"""What a row costs on a CPU if it is copied in and out."""
SLACK = 8
"""A GPU leaves tokens out once one in so many is dead, and runs may take in as large a share of dead ones."""
MAX_RUNS = 64
CPU_SCRATCH, GPU_SCRATCH = 2**24, 2**30
"""The most bytes that gathered rows take."""

Parts = Sequence[slice | Tensor] | None
"""The rows of each matmul that a product is made of. None: one matmul, of all rows."""


class Tokens:
    """Where the live tokens lie. All matmuls with the same flags share it."""

    def __init__(self, flags: bytes, device: torch.device) -> None:
        self.index, self._device = np.flatnonzero(np.frombuffer(flags, np.bool_)), device
        gaps = np.diff(self.index) - 1
        bridged = min(CALL, len(self.index) // (SLACK * max(1, int(np.count_nonzero(gaps)))))
        runs = np.split(self.index, np.flatnonzero(gaps > bridged)[:MAX_RUNS] + 1)
        self._runs = [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]

    def ways(self, most: int) -> Mapping[str, Sequence[slice | Tensor]]:
        if len(self._runs) <= 1 or len(self.index) > most * MAX_RUNS:
            return {"runs": self._runs}
        return {"runs": self._runs, "gathered": self._on_device.tensor_split(-(-len(self.index) // most))}

    @functools.cached_property
    def _on_device(self) -> Tensor:
        return mirrors.uploaded(torch.from_numpy(self.index), self._device)


def skip_dead_tokens(graph: fx.Graph, device: str, spare: int, uses_onednn: bool) -> None:
    """Make the matmuls leave out the rows that cannot reach the loss.

    Gathered rows are not in the plan, so they are held to a part of the `spare` bytes.
    """
    scratch = min(CPU_SCRATCH if device == "cpu" else GPU_SCRATCH, spare // 4)
    onednn = min(cpu.MAX_SCRATCH, spare // 4) if uses_onednn else None
    found: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        if node.target in _FUNCTIONS and (node.target not in (gpu.matmul, gpu.add_matmul_) or node.args[4:]):
            *operands, live = node.args
            if live not in found:
                with graph.inserting_before(node):
                    found[live] = graph.call_function(live_tokens, (live,))
            node.target, node.args = _FUNCTIONS[node.target], (*operands, found[live], scratch, onednn)


def keep_mirrors(graph: fx.Graph) -> None:
    """Let the host read the flags in the copies that the code makes of them, too."""
    for node in [node for node in graph.nodes if node.target is torch.ops.aten.clone.default]:
        node.target = mirrors.clone


def live_tokens(live: Tensor) -> Tokens | None:
    """The live tokens, if the host knows them and enough are dead. With None, a matmul takes all rows."""
    if (flags := mirrors.on_host(live)) is None:
        return None
    tokens = prepared.by_value(Tokens, flags.numpy().tobytes(), live.device)
    least = len(live) / SLACK if autotune.on_gpu(live) else CALL // 4
    return tokens if len(live) - len(tokens.index) >= least else None


def live_mm(
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    tokens: Tokens | None,
    scratch: int,
    onednn: int | None,
    transposed: bool = False,
    aligned: bool = False,
) -> Tensor:
    if tokens is None and onednn is None and not aligned:
        return linear(a, b, bias) if transposed else torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    b = b.T if transposed else b

    def empty(rows: int) -> Tensor:
        return empty_aligned(a, (rows, b.size(1)), a.dtype) if aligned else a.new_empty(rows, b.size(1))

    def product(x: Tensor) -> Tensor:
        return _product(lambda: empty(len(x)), x, b, bias, onednn)

    if tokens is None:
        return product(a)

    def over(parts: Parts) -> Tensor:
        if parts is None:
            return product(a)
        result, end = empty(len(a)), 0
        for rows in parts:
            if isinstance(rows, slice):
                result[end : rows.start].zero_()
                _write(result[rows], a[rows], b, bias, onednn)
                end = rows.stop
        result[end:].zero_()
        for rows in parts:
            if isinstance(rows, Tensor):
                result[rows] = product(a.index_select(0, rows))
        return result

    most = scratch // (a.element_size() * sum(b.shape))
    return over(_fastest(("rows", b.shape, b.stride(), b.dtype), a, tokens, most, over))


def live_outer(a: Tensor, b: Tensor, tokens: Tokens | None, scratch: int, onednn: int | None) -> Tensor:
    def empty() -> Tensor:
        return a.new_empty(len(a), b.size(1))

    if tokens is None:
        return _product(empty, a, b, None, onednn)
    return _summed(empty, a.dtype, a.T, b, tokens, scratch, onednn)


def live_matmul(
    a: Tensor, b: Tensor, transposed: bool, dtype: torch.dtype, tokens: Tokens | None, *limits: Any
) -> Tensor:
    empty = functools.partial(gpu.empty_result, a, b, transposed, dtype)
    if tokens is None:
        return gpu.multiply(empty(), a.T if transposed else a, b, adds=False)
    return _summed(empty, dtype, a if transposed else a.T, b, tokens, *limits)


def add_live_outer(total: Tensor, a: Tensor, b: Tensor, tokens: Tokens | None, *limits: Any) -> Tensor:
    return add_live_matmul(total, a, b, False, tokens, *limits)


def add_live_matmul(
    total: Tensor, a: Tensor, b: Tensor, transposed: bool, tokens: Tokens | None, scratch: int, onednn: int | None
) -> Tensor:
    a = a if transposed else a.T

    def over(parts: Parts, b: Tensor) -> Tensor:
        for rows in [slice(None)] if parts is None else parts:
            _add(total, _taken(a, rows).T, _taken(b, rows), onednn)
        return total

    def trial(parts: Parts) -> Tensor:
        return over(parts, torch.zeros_like(b))

    return over(_fastest_sum("added", total.dtype, a, b, tokens, scratch, trial), b)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    ops.live_mm: live_mm,
    ops.live_outer: live_outer,
    ops.live_outer_: add_live_outer,
    gpu.matmul: live_matmul,
    gpu.add_matmul_: add_live_matmul,
}


def _summed(
    empty: Callable[[], Tensor],
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    tokens: Tokens,
    scratch: int,
    onednn: int | None,
) -> Tensor:
    """`a.T @ b`, where the rows of both are tokens."""

    def over(parts: Parts) -> Tensor:
        parts = [slice(None)] if parts is None else parts
        if not parts:
            return empty().zero_()
        total = _product(empty, _taken(a, parts[0]).T, _taken(b, parts[0]), None, onednn)
        for rows in parts[1:]:
            _add(total, _taken(a, rows).T, _taken(b, rows), onednn)
        return total

    return over(_fastest_sum("summed", dtype, a, b, tokens, scratch, over))


def _taken(x: Tensor, rows: slice | Tensor) -> Tensor:
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def _product(empty: Callable[[], Tensor], a: Tensor, b: Tensor, bias: Tensor | None, onednn: int | None) -> Tensor:
    return _write(empty(), a, b, bias, None) if onednn is None else cpu.matmul(a, b, bias, onednn)


def _write(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, onednn: int | None) -> Tensor:
    if onednn is not None:
        return cpu.matmul_into(out, a, b, bias, onednn)
    if bias is not None:
        return torch.addmm(bias, a, b, out=out) if out.is_contiguous() else _add(out.copy_(bias), a, b, None)
    return gpu.multiply(out, a, b, adds=False) if _is_narrow_on_a_gpu(a) else torch.mm(a, b, out=out)


def _add(total: Tensor, a: Tensor, b: Tensor, onednn: int | None) -> Tensor:
    if onednn is not None:
        return cpu.add_matmul(a, b, total, onednn)
    return gpu.multiply(total, a, b, adds=True) if _is_narrow_on_a_gpu(a) else total.addmm_(a, b)


def _is_narrow_on_a_gpu(x: Tensor) -> bool:
    return x.element_size() == 2 and autotune.on_gpu(x)


# Choosing the parts


def _fastest_sum(
    kind: str,
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    tokens: Tokens | None,
    scratch: int,
    trial: Callable[[Parts], Tensor],
) -> Parts:
    """A sum in 16 bits is one matmul, as each further part would round it again."""
    most = scratch // (a.element_size() * (a.size(1) + b.size(1)))
    return _fastest((kind, a.size(1), b.size(1), a.dtype, dtype), a, tokens, most, trial, is_single=dtype.itemsize < 4)


def _fastest(
    key: tuple[Any, ...],
    x: Tensor,
    tokens: Tokens | None,
    most: int,
    trial: Callable[[Parts], Tensor],
    is_single: bool = False,
) -> Parts:
    """The quickest way to cover the live rows of `x`, gathering at `most` so many at a time."""
    if tokens is None:
        return None
    ways = {name: parts for name, parts in tokens.ways(most).items() if len(parts) <= (1 if is_single else MAX_RUNS)}
    if not autotune.on_gpu(x):
        return min([None, *ways.values()], key=lambda parts: len(x) + CALL if parts is None else _cpu_cost(parts))

    def timed(parts: Parts, _sample: Tensor) -> None:
        """With no result to compare, a trial needs no more memory than the matmul does."""
        trial(parts)

    trials = {name: functools.partial(timed, parts) for name, parts in ({"all tokens": None} | ways).items()}
    quarter, counts = 4 * len(tokens.index) // len(x), (len(parts).bit_length() for parts in ways.values())
    key = ("live tokens", *key, len(x).bit_length(), quarter, *counts)
    return ways.get(autotune.name_of_fastest(key, trials, lambda: (x.new_empty(0),), autotune.Clock.WALL))


def _cpu_cost(parts: Sequence[slice | Tensor]) -> float:
    return sum(CALL + (x.stop - x.start if isinstance(x, slice) else GATHERING * len(x)) for x in parts)
