"""Making a call once more, forward and backward, so that it leaves no trace. `verify` and `tune` do."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.distributed.world import World
from autopar.frontend.data_dependent.chance import Chance
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments
from autopar.runtime.jit.variants import Variant
from autopar.runtime.outputs.tensors import SplitTensor
from autopar.runtime.parameters.tensors import Spread


@contextlib.contextmanager
def undone(model: nn.Module, traced: State, variant: Variant, world: World) -> Iterator[None]:
    """Put back what the `variant` changes: Python state, tensors and random generators. `traced` is its state.

    The tensors wait whole on the host, as the cap has no room for them and another plan may lay them out anew.
    """

    def tensors() -> list[Tensor]:
        return [*model.parameters(), *traced.tensors[traced.parameters :]]

    state, chance = State(model), Chance.now(world.device)
    for effect in (effect for effect in variant.traced.capture.effects if not effect.is_message):
        state.watch.anything(effect.change.container, effect.change.key)
    written = {variant.traced.used[port] for port in variant.program.updates}
    written |= {i for i, x in enumerate(traced.tensors) if i >= traced.parameters and not isinstance(x, Spread)}
    saved = {i: whole(x.detach()).to("cpu", copy=True) for i, x in enumerate(tensors()) if i in written}
    try:
        yield
    finally:
        for change in reversed(state.watch.changes()):
            change.undo()
        for i, x in enumerate(tensors()):
            if i in saved:
                x.data.copy_(saved[i].to(x.device))
        chance.restore()


def copied(arguments: Arguments) -> Arguments:
    """With copies of the tensors, as the model may write to them."""
    copies = [whole(x).detach().requires_grad_(x.requires_grad).clone() for x in arguments.tensors]
    return replace(arguments, tensors=arguments.shared(copies))


def gradients(
    roots: Sequence[Tensor], leaves: Sequence[Tensor], tangents: Sequence[Tensor] | None = None
) -> Sequence[Tensor | None]:
    """They are not stored, and the script's hooks on the `leaves` do not see them."""
    with _torch.without_hooks(leaves):
        return torch.autograd.grad(roots, leaves, tangents, allow_unused=True)


def whole(x: Tensor) -> Tensor:
    if isinstance(x, SplitTensor):
        return x.plain()
    return x.full_tensor() if isinstance(x, Spread) else x
