"""Running the original model, uncompiled, on sharded parameters. Each is gathered when an operator reads it."""

from collections.abc import Callable
from typing import Any

import torch

from autopar import _torch
from autopar.frontend.autocast import map_tensors
from autopar.runtime.parameters.tensors import Spread, gathered
from autopar.runtime.world import World


class Gathering(_torch.TorchDispatchMode):
    """Saves the meeting that each read would otherwise start with, for ranks that are known to be in step."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Spread) for kind in types) and not _torch.schema(op).is_mutable:
            args, kwargs = map_tensors((args, kwargs), lambda x: gathered(x).detach())
        return op(*args, **kwargs or {})


def random_states(world: World) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _cards(world))]


def run_gathered(function: Callable[[], Any], world: World) -> Any:
    """Every rank draws rank 0's random numbers. That one's generator moves on as it would alone."""
    cards, states = _cards(world), world.from_first(lambda: random_states(world))
    in_step = all(world.gather(torch.equal(states[0], torch.get_rng_state())))
    with torch.random.fork_rng(cards, enabled=not (world.is_first or in_step)), torch.no_grad():
        torch.set_rng_state(states[0])
        for state, card in zip(states[1:], cards, strict=True):
            torch.cuda.set_rng_state(state, card)
        with Gathering():
            return function()


def _cards(world: World) -> list[torch.device]:
    return [world.device] * (world.device.type == "cuda")
