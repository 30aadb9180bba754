"""Functional collectives for groups that share memory, whose work is done when a call returns.

They have the names and arguments of torch's. Its way through the dispatcher, a future and a registry of work takes
several times as long as exchanging a token's activations does.
"""

from typing import Any

from torch import Tensor, fx

from autopar import _torch

SHARED = "shared-"
"""How the names of such groups begin."""


def _group(name: str) -> Any:
    return _torch.group_named(name)


def all_reduce_(x: Tensor, op: str, group: str) -> Tensor:
    _group(group).reduce_all(x, op)
    return x


def broadcast_(x: Tensor, source: int, group: str) -> Tensor:
    _group(group).hand_out(x, source)
    return x


def all_to_all_single(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    _group(group).trade(result := x.new_empty(sum(received), *x.shape[1:]), x, received, sent)
    return result


def wait_tensor(x: Tensor) -> Tensor:
    return x


def use_immediate(graph: fx.Graph) -> None:
    """For a mesh whose every axis shares memory."""
    for function in (all_reduce_, broadcast_, all_to_all_single, wait_tensor):
        for node in graph.find_nodes(op="call_function", target=getattr(_torch.collectives, function.__name__).default):
            node.target = function
