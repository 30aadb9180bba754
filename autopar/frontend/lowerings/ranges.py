"""The checks of values that torch's kernels make, and that their decompositions leave out."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import _torch

aten = torch.ops.aten


def _one_hot(tensor: Tensor, num_classes: int = -1) -> None:
    """A router's choices are not worth a check in every layer."""
    if not _is_made_by(tensor, aten.argmax.default, aten.argmin.default, aten.topk.default, aten.max.dim):
        is_valid = tensor >= 0 if num_classes == -1 else (tensor >= 0) & (tensor < num_classes)
        aten._assert_async(is_valid.all(), "one_hot: a class is out of range")


def _binary_cross_entropy(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    for name, x in {"input": input, "target": target}.items():
        if not _is_made_by(x, aten.sigmoid.default, aten._softmax.default):
            is_valid = (x >= 0) & (x <= 1)
            aten._assert_async(is_valid.all(), f"binary_cross_entropy: the {name} is out of range, which is 0 to 1")


def _is_made_by(x: Tensor, *operators: Any) -> bool:
    """Whether it is a result of one of these, or a view of that."""
    node: Any = _torch.node_of(x) if isinstance(x, _torch.FakeTensor) else None
    while node and (getattr(node.target, "is_view", False) or getattr(node.target, "__name__", "") == "getitem"):
        node = node.args[0]
    return node is not None and node.target in operators


CHECKS: dict[Any, Callable[..., None]] = {F.one_hot: _one_hot, F.binary_cross_entropy: _binary_cross_entropy}
"""Each takes its function's arguments."""
