"""Running the original model, uncompiled, on sharded parameters. Each is gathered when an operator reads it."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autopar import _torch
from autopar.distributed.world import World
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.runtime.parameters.operators import BATCH_NORMS
from autopar.runtime.parameters.tensors import Spread, gathered


class Gathering(_torch.TorchDispatchMode):
    """Saves the sync that each read would otherwise start with, for ranks that are known to be in step."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A view stays one, so that a write to it reaches the shards."""
        are_sharded = any(issubclass(kind, Spread) for kind in types)
        if are_sharded and not (_torch.schema(op).is_mutable or op.is_view or op in BATCH_NORMS):
            args, kwargs = map_tensors((args, kwargs), lambda x: gathered(x).detach())
        return op(*args, **kwargs or {})


def random_states(world: World) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(world))]


def run_gathered(function: Callable[[], Any], world: World) -> Any:
    """Every rank draws rank 0's random numbers. That one's generator moves on as it would alone.

    Ranks that have their own rows draw their own, and so may take other ways. They sync at every read.
    """
    GPUs, states = _gpus(world), world.from_first(lambda: random_states(world))
    in_step = all(world.gather(all(map(torch.equal, states, random_states(world)))))
    if world.has_own_rows and not in_step:
        return function()
    with torch.random.fork_rng(GPUs, enabled=not (world.is_first or in_step)):
        _set_random_states(states, world)
        with Gathering():
            return function()


def share_random_state(world: World) -> None:
    """Give every rank the first one's generators, of torch, NumPy and Python, so that they draw alike from here on."""
    if world.control_group is not None:
        torchs, numpys, pythons = world.from_first(
            lambda: (random_states(world), np.random.get_state(), random.getstate())
        )
        _set_random_states(torchs, world)
        np.random.set_state(numpys)
        random.setstate(pythons)


def _set_random_states(states: list[torch.Tensor], world: World) -> None:
    torch.set_rng_state(states[0])
    for state, gpu in zip(states[1:], _gpus(world), strict=True):
        torch.cuda.set_rng_state(state, gpu)


def _gpus(world: World) -> list[torch.device]:
    return [world.device] if world.device.type == "cuda" else []
