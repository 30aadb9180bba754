"""Whole copies of sharded state, for code that knows nothing of shards. By default they lie in the CPU's memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autopar.distributed.world import World
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.python_state.state import State
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.tensors import Sharded, Spread, gathered
from autopar.runtime.runner import Runner


def whole(tree: Any, world: World, keeps: bool = True, device: torch.device | str = "cpu") -> Any:
    """Dicts, lists and tuples with each sharded tensor made whole. Ties stay. Every rank calls it.

    A rank that only helps, and does not set `keeps`, gets empty tensors.
    """
    copies: dict[Share | int, Tensor] = {}

    def copy(x: Tensor) -> Tensor:
        if not isinstance(x, Spread):
            return x
        if not copies:
            world.sync("gathering whole tensors")
        if (key := x.share if isinstance(x, Sharded) else id(x)) not in copies:
            with world.guarding():
                found = gathered(x).detach()
            copies[key] = found.to(device, copy=True) if keeps else torch.empty(0)
        return copies[key]

    if isinstance(tree, dict) and type(tree) is not dict:  # a `state_dict`, which has attributes of its own
        result = tree.copy()
        vars(result).update(vars(tree))
        result.update(map_tensors(dict(tree), copy))
        return result
    return map_tensors(tree, copy)


@contextlib.contextmanager
def whole_parameters(
    runner: Runner, keeps: bool, writes_back: bool = False, device: torch.device | str = "cpu"
) -> Iterator[None]:
    """Meanwhile the model is a plain one, on each rank that `keeps` its parameters. Every rank enters."""
    state = State(runner.model)
    copies = whole(state.tensors, runner.world, keeps, device)
    pairs = zip(state.tensors, copies, strict=True)
    plain = [old if new is old or not keeps else nn.Parameter(new, old.requires_grad) for old, new in pairs]
    runner.is_bypassed = keeps
    try:
        with state.substituted(plain):
            yield
    finally:
        runner.is_bypassed = False
    with torch.no_grad():
        for old, new in zip(state.tensors, plain, strict=True) if writes_back else ():
            if isinstance(old, Spread):
                old.share.fill(new)
