"""Finding the values of 16 bits that must be rounded after each operator, as PyTorch rounds them.

Inductor computes in float32, and rounds only what it stores. Mostly that just adds precision. But a value that one
group stores and another computes again then differs from itself, and `x == x.amax()` holds nowhere.
"""

from collections.abc import Callable

import torch
from torch import fx

from autopar.codegen.peephole.nodes import base, readers, tensors

aten = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16)
_CASTS = (aten._to_copy, aten.arange)
_STEPS = (aten.round, aten.floor, aten.ceil, aten.trunc, aten.frac, aten.fmod, aten.remainder, aten.floor_divide)
_PICKS = (aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.linalg_vector_norm)
_RANKS = (aten.topk, aten.sort, aten.kthvalue, aten.median, aten.nanmedian)
"""The results of these two are elements, which the model or its backward may look for by value."""


def mark_exact(graph: fx.Graph, is_fusible: Callable[[fx.Node], bool]) -> None:
    """Mark what a step is taken on, with all that it is fused from, and casts as in `x - x.half().float()`."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and _is_narrow(node) and node is base(node):
            others = readers(node)
            is_widened = _packet(node) in _CASTS and any(is_fusible(x) and not _is_narrow(x) for x in others)
            is_source = any(_takes_a_step(x) or (is_exact(x) and is_fusible(x)) for x in others)
            node.meta["is_exact"] = is_widened or is_source


def is_exact(node: fx.Node) -> bool:
    return bool(node.meta.get("is_exact"))


def _takes_a_step(node: fx.Node) -> bool:
    """Whether the last bit of an operand can change its result by far more."""
    is_discrete = node.op != "output" and any(not x.is_floating_point() for x in tensors(node)[:1])
    return is_discrete or _packet(node) in (*_STEPS, *_PICKS, *_RANKS) or bool(node.kwargs.get("rounding_mode"))


def _is_narrow(node: fx.Node) -> bool:
    return any(x.dtype in _NARROW for x in tensors(node)[:1])


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)
