"""What happens around the step of an optimizer that has sharded parameters."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from autopar.distributed.world import World
from autopar.integrations.torchao import steps_plain_tensors
from autopar.runtime.parameters.optimizers import ELEMENTWISE
from autopar.runtime.parameters.owners.plain import PlainSteps, stand_in_for
from autopar.runtime.parameters.owners.visits import Visits
from autopar.runtime.parameters.sparse_adam import step_dense_gradients
from autopar.runtime.parameters.tensors import Sharded

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Those of `step`, with the optimizer first."""


class Steps:
    """Keeps each optimizer's owners from one step to the next."""

    def __init__(self) -> None:
        self._visits = weakref.WeakKeyDictionary[Optimizer, Visits]()
        self._plain = weakref.WeakKeyDictionary[Optimizer, PlainSteps]()
        self._hidden = weakref.WeakKeyDictionary[Optimizer, dict[Tensor, Tensor]]()
        """The dense gradients that a `SparseAdam` has stepped on."""

    def begin(self, optimizer: Optimizer, world: World, arguments: Arguments) -> Arguments:
        """Returns the arguments to step with."""
        if steps_plain_tensors(optimizer):
            return self._leaving_out_shards(optimizer, world, arguments)
        if world.size > 1 and type(optimizer) not in ELEMENTWISE:
            arguments = self._visiting(optimizer, world, arguments)
        return self._taking_dense_gradients(optimizer, arguments) if isinstance(optimizer, SparseAdam) else arguments

    def finish(self, optimizer: Optimizer) -> None:
        for parameter, gradient in self._hidden.pop(optimizer, {}).items():
            parameter.grad = gradient
        if visits := self._visits.get(optimizer):
            visits.finish()

    def _visiting(self, optimizer: Optimizer, world: World, arguments: Arguments) -> Arguments:
        visits = self._visits.setdefault(optimizer, Visits())
        visits.begin(optimizer, world)
        if (closure := closure_in(arguments)) is None:
            return arguments

        def at_home() -> Any:
            visits.finish()
            loss = closure()
            visits.begin(optimizer, world)
            return loss

        return with_closure(arguments, at_home)

    def _taking_dense_gradients(self, optimizer: SparseAdam, arguments: Arguments) -> Arguments:
        closure = closure_in(arguments)

        def with_the_dense() -> Any:
            loss = closure() if closure else None
            step_dense_gradients(optimizer, self._hidden.setdefault(optimizer, {}))
            return loss

        return with_closure(arguments, with_the_dense)

    def _leaving_out_shards(self, optimizer: Optimizer, world: World, arguments: Arguments) -> Arguments:
        """The step proper gets only the plain parameters. The others are stepped in its closure, after all hooks."""
        groups = optimizer.param_groups
        if not any(isinstance(x, Sharded) for group in groups for x in group["params"]):
            return arguments
        steps, closure = self._plain.setdefault(optimizer, PlainSteps()), closure_in(arguments)

        def with_the_shards() -> Any:
            loss = closure() if closure else None
            with torch.no_grad():
                steps.step(optimizer, world)
            return loss

        rest = [group | {"params": [x for x in group["params"] if not isinstance(x, Sharded)]} for group in groups]
        return (stand_in_for(optimizer, rest, optimizer.state),), {"closure": with_the_shards}


def closure_in(arguments: Arguments) -> Callable[[], Any] | None:
    args, kwargs = arguments
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(arguments: Arguments, closure: Callable[[], Any]) -> Arguments:
    args, kwargs = arguments
    return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": closure})
