"""The hooks through which every optimizer tells the stores of its parameters that it steps."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar._torch.subclasses import hook_just_after_step, hook_just_before_step
from autopar.distributed.world import World
from autopar.runtime.parameters.owners.steps import Arguments, Steps, closure_in, with_closure


class Store(Protocol):
    """What the hooks need of a `ParameterStore`."""

    world: World
    on_stepped: Callable[[], None] | None

    @property
    def is_joined(self) -> bool: ...

    def attach(self, optimizer: Optimizer) -> bool: ...

    def is_attached(self, optimizer: Optimizer) -> bool: ...

    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self) -> None: ...


@torch.compiler.disable
def _outside_the_step(closure: Callable[[], Any], optimizer: Optimizer, stores: Sequence[Store]) -> Any:
    """Run a step's closure. It makes the gradients, so the step begins when it returns, each time that it does."""
    for store in stores:
        store.after_step()
    loss = closure()
    for store in stores:
        store.before_step(optimizer)
    return loss


@functools.cache
def stores() -> weakref.WeakKeyDictionary[Store, None]:
    """Those that are alive, oldest first, as each syncs in turn. Every optimizer tells them when it steps.

    The script's hooks are no part of a step, so that one rank may have them alone. Under `Join` they are, as a rank
    that has run out runs its own.
    """
    alive, steps = weakref.WeakKeyDictionary[Store, None](), Steps()

    def stepped_by(optimizer: Optimizer, is_joined: bool) -> list[Store]:
        own = [store for store in list(alive) if store.is_attached(optimizer)]
        return own if any(store.is_joined for store in own) == is_joined else []

    @torch.compiler.disable
    def begin(optimizer: Optimizer, args: Any, kwargs: Any, is_joined: bool = False) -> Arguments:
        arguments = args, kwargs
        if not (own := stepped_by(optimizer, is_joined)):
            return arguments
        if closure := closure_in(arguments):
            arguments = with_closure(arguments, functools.partial(_outside_the_step, closure, optimizer, own))
        else:
            for store in own:
                store.before_step(optimizer)
        return steps.begin(optimizer, own[0].world, arguments)

    @torch.compiler.disable
    def end(optimizer: Optimizer, *_: Any, is_joined: bool = False) -> None:
        for store in stepped_by(optimizer, is_joined):
            steps.finish(optimizer)
            store.after_step()
            if store.on_stepped:
                store.on_stepped()

    @torch.compiler.disable
    def before_hooks(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments:
        if [store for store in list(alive) if store.attach(optimizer)]:
            hook_just_before_step(optimizer, begin)
            hook_just_after_step(optimizer, end)
        return begin(optimizer, args, kwargs, is_joined=True)  # type: ignore[no-any-return]

    @torch.compiler.disable
    def after_hooks(optimizer: Optimizer, *_: Any) -> None:
        end(optimizer, is_joined=True)

    register_optimizer_step_pre_hook(before_hooks)
    register_optimizer_step_post_hook(after_hooks)
    return alive
