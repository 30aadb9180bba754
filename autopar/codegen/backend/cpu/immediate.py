"""Functional collectives for groups that share memory, whose work is done when a call returns.

They have the names and arguments of torch's. Its way through the dispatcher, a future and a registry of work takes
several times as long as exchanging a token's activations does.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from autopar import _torch
from autopar._torch.profiling import is_profiling

SHARED = "shared-"
"""How the names of such groups begin."""

_INSTEAD_OF: dict[Any, Callable[..., Tensor]] = {}


def _unless_watched(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A dispatch mode, such as a tracer or `CommDebugMode`, gets to see torch's operator. So does the profiler."""
    operator = getattr(_torch.collectives, function.__name__).default

    @functools.wraps(function)
    def call(*args: Any) -> Tensor:
        return (operator if _torch.is_under_dispatch_mode() or is_profiling() else function)(*args)

    _INSTEAD_OF[operator] = call
    return call


def _group(name: str) -> Any:
    return _torch.group_named(name)


@_unless_watched
def all_reduce_(x: Tensor, op: str, group: str) -> Tensor:
    _group(group).reduce_all(x, op)
    return x


@_unless_watched
def broadcast_(x: Tensor, source: int, group: str) -> Tensor:
    _group(group).hand_out(x, source)
    return x


@_unless_watched
def all_to_all_single(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    _group(group).trade(result := x.new_empty(sum(received), *x.shape[1:]), x, received, sent)
    return result


@_unless_watched
def wait_tensor(x: Tensor) -> Tensor:
    return x


def use_immediate(graph: fx.Graph) -> None:
    """Put these functions in place of torch's collectives. Every axis of the mesh must share memory."""
    for operator, function in _INSTEAD_OF.items():
        for node in graph.find_nodes(op="call_function", target=operator):
            node.target = function
