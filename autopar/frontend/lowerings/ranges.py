"""The checks of values that torch's kernels make, and that a program would leave out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.intermediates import ancestors
from autopar.frontend.origin import origin
from autopar.ops.host import BARRIERS

aten = torch.ops.aten

LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.gather.default, aten.index.Tensor)
_CHOICES = (aten.argmax.default, aten.argmin.default, aten.topk.default, aten.max.dim, aten.sort.default)
_ENDS = (aten.copy_.default, aten._assert_async.default, aten._assert_async.msg, *BARRIERS)
_PROBABILITIES = (aten.sigmoid.default, aten._softmax.default)
_POSITIVES = (*_PROBABILITIES, aten.exp.default, aten.softplus.default)


def unread_lookups(graph: fx.Graph) -> set[str]:
    """The source lines of the lookups that nothing reads, but for those by choices that nothing reads either."""
    lookups = [node for op in LOOKUPS for node in graph.find_nodes(op="call_function", target=op)]
    read = ancestors([node for node in graph.nodes if node.op == "output" or node.target in _ENDS])
    unread = (node for node in lookups if node not in read and not origin(node).backward)
    return {
        origin(node).line
        for node in unread
        if not any(x.target in _CHOICES for x in ancestors(node.all_input_nodes[1:]) - read)
    }


def check_lookup(op: Any, x: Tensor, *args: Any) -> None:
    """Of one of the `LOOKUPS`, without masks."""
    indices: Sequence[Tensor | None]
    if op is aten.index.Tensor:
        indices, sizes = args[0], list(x.shape)
    else:
        dim, index = (0, args[0]) if op is aten.embedding.default else args[:2]
        indices, sizes = [index], [x.size(dim) if x.ndim else 1]
    for index, size in zip(indices, sizes, strict=False):
        if index is not None:
            is_valid = (index >= (-size if op is aten.index.Tensor else 0)) & (index < size)
            aten._assert_async(is_valid.all(), "an index is out of range")


def _one_hot(tensor: Tensor, num_classes: int = -1) -> None:
    """A router's choices are not worth a check in every layer."""
    if not _is_made_by(tensor, *_CHOICES):
        is_valid = tensor >= 0 if num_classes == -1 else (tensor >= 0) & (tensor < num_classes)
        aten._assert_async(is_valid.all(), "one_hot: a class is out of range")


def _binary_cross_entropy(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    _check_range(input, 1, "binary_cross_entropy: the input")
    _check_range(target, 1, "binary_cross_entropy: the target")


def _bernoulli(input: Tensor, p: Any = None, **_: Any) -> None:
    _check_range(input if p is None else p, 1, "bernoulli: a probability")


def _bernoulli_(_self: Tensor, p: Any = 0.5, **_: Any) -> None:
    _check_range(p, 1, "bernoulli: a probability")


def _normal(mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> None:
    _check_range(std, math.inf, "normal: a deviation")


def _check_range(x: Any, most: float, what: str) -> None:
    """That a tensor or a number lies between 0 and `most`, unless the operator that has made it ensures that."""
    message = f"{what} is out of range, which is 0 to {most}"
    if type(x) in (int, float) and not 0 <= x <= most:
        raise RuntimeError(message)
    if isinstance(x, Tensor) and not _is_made_by(x, *(_PROBABILITIES if most == 1 else _POSITIVES)):
        aten._assert_async(((x >= 0) & (x <= most)).all(), message)


def _is_made_by(x: Tensor, *operators: Any) -> bool:
    """Whether it is a result of one of these, or a view of that."""
    node: Any = _torch.node_of(x) if isinstance(x, _torch.FakeTensor) else None
    while node and (getattr(node.target, "is_view", False) or getattr(node.target, "__name__", "") == "getitem"):
        node = node.args[0]
    return node is not None and node.target in operators


CHECKS: dict[Any, Callable[..., None]] = {
    F.one_hot: _one_hot,
    F.binary_cross_entropy: _binary_cross_entropy,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_,
    torch.normal: _normal,
    Tensor.normal_: lambda _self, *args, **kwargs: _normal(*args, **kwargs),
}
"""Each takes its function's arguments."""
