"""float32 matmuls through oneDNN, on the CPUs where that is about twice as fast as PyTorch's own.

PyTorch calls MKL, which uses AVX-512 only on Intel's processors. The choice goes by the processor and not by a timing,
so that every rank and every run rounds alike.
"""

import functools
from pathlib import Path

import torch
from torch import Tensor, fx

from autopar import _torch

aten = torch.ops.aten

MIN_WORK = 2**21
"""Of multiplications. Below this, oneDNN's overhead is more than it gains."""
MAX_SCRATCH = 2**22
MIN_ROWS = 64


@functools.cache
def prefers_onednn() -> bool:
    info = Path("/proc/cpuinfo")
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    have_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return is_wide and have_both and info.exists() and "GenuineIntel" not in info.read_text()


def use_onednn(graph: fx.Graph, spare: int) -> None:
    """Put oneDNN's matmuls in place of PyTorch's.

    Its temporaries are not in the plan, so they are held to a part of the `spare` bytes.
    """
    scratch = min(MAX_SCRATCH, spare // 2)
    for node in graph.nodes:
        if node.target is aten.mm.default:
            node.target, node.args = matmul, (*node.args, None, scratch)
        elif node.target in (aten.addmm.default, aten.addmm_.default) and set(node.kwargs.values()) <= {1}:
            function = matmul if node.target is aten.addmm.default else add_matmul
            node.target, node.args, node.kwargs = function, (*node.args[1:], node.args[0], scratch), {}


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, scratch: int) -> Tensor:
    if _takes(a, b, bias) and (a.is_contiguous() or a.nbytes <= scratch):  # it copies any other
        return _torch.onednn_linear(a, b.T, bias)
    return matmul_into(a.new_empty(len(a), b.size(1)), a, b, bias, scratch)


def matmul_into(result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, scratch: int) -> Tensor:
    if not (rows := _rows(b, scratch)) or not _takes(a, b, bias):
        return torch.mm(a, b, out=result) if bias is None else torch.addmm(bias, a, b, out=result)
    for part, block in zip(result.split(rows), a.split(rows), strict=True):
        part.copy_(_torch.onednn_linear(block, b.T, bias))
    return result


def add_matmul(a: Tensor, b: Tensor, total: Tensor, scratch: int) -> Tensor:
    if not _takes(a, b) or not (rows := _rows(b, scratch)):
        return total.addmm_(a, b)
    for part, block in zip(total.split(rows), a.split(rows), strict=True):
        part.add_(_torch.onednn_linear(block, b.T, None))
    return total


def _takes(a: Tensor, b: Tensor, bias: Tensor | None = None) -> bool:
    if bias is not None and not (bias.shape == b.shape[1:] and bias.is_contiguous()):
        return False
    is_dense = b.is_contiguous() or b.T.is_contiguous()  # or else it falls back on code a thousand times slower
    return a.dtype == torch.float32 and is_dense and len(a) * b.numel() >= MIN_WORK and min(b.shape) >= 16


def _rows(b: Tensor, scratch: int) -> int:
    """How many rows of the first operand and of the result fit the scratch together; 0 if too few to be quick."""
    rows = scratch // (4 * sum(b.shape)) // 16 * 16
    return rows if rows >= MIN_ROWS else 0
