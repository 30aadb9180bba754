"""Calling a model's `generate` on all ranks together, whether their prompts are the same or not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar.ir.graph import map_leaves
from autopar.runtime.parameters.gathering import random_states, run_gathered
from autopar.runtime.runner import Runner


def generate_together(runner: Runner, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Each weight is gathered when an operator reads it. Only transformers' own loop can take prompts that differ."""
    args, kwargs = runner.on_device((args, kwargs))
    world = runner.world
    if world.process_group is None:
        return generate(*args, **kwargs)
    seen: list[Tensor] = []
    leaves = map_leaves((args, dict(sorted(kwargs.items()))), lambda x: _summary(x, seen))
    if may_differ := world.has_own_rows and hasattr(runner.model, "generation_config"):
        seen += random_states(world)  # each rank samples for itself, also from the same prompts
    if runner.agreement.are_same(seen, repr(leaves), may_differ):
        return run_gathered(lambda: generate(*args, **kwargs), world)
    with torch.no_grad():
        return generate(*args, **kwargs | {"synced_gpus": True})  # a rank that is done keeps gathering with the rest


def _summary(item: Any, tensors: list[Tensor]) -> object:
    """What can be compared between ranks."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return item.shape
    return item if isinstance(item, int | float | str | None) else type(item).__name__
