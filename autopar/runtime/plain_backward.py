"""The backward pass of a function that runs in plain PyTorch, by that function's own autograd graph."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend.data_dependent.invocation import Outcome, is_unmarked, marks_of
from autopar.frontend.gradients import functions_behind, is_users_function
from autopar.frontend.python_state.state import State


def gradients(
    name: str, outcome: Outcome, state: State, pairs: Sequence[tuple[Tensor, Tensor]], keeps_graph: bool
) -> dict[int, Tensor | None]:
    """By operand, those that come from these `pairs` of a result and its tangent."""
    leaves = {index: x for index, x in enumerate(outcome.leaves) if x.requires_grad}
    if not pairs:
        return dict.fromkeys(leaves)
    roots, seeds = [root for root, _ in pairs], [x.to(root.device) for root, x in pairs]
    with _refusing_writes(name, outcome, state), _with_operands(outcome, state):
        found = torch.autograd.grad(roots, list(leaves.values()), seeds, keeps_graph, allow_unused=True)
    return dict(zip(leaves, found, strict=True))


def take_accumulated(outcome: Outcome) -> dict[int, Tensor]:
    """By operand, what an inner `backward()` has left on it, as that of a reversible block does."""
    found = {index: x.grad for index, x in enumerate(outcome.leaves) if x.grad is not None}
    for index in found:
        outcome.leaves[index].grad = None
    return found


@contextlib.contextmanager
def _with_operands(outcome: Outcome, state: State) -> Iterator[None]:
    """While a custom `backward` runs, the modules hold the operands that it knows as their parameters.

    It may run them again, as an ODE solver's adjoint does. A module's hook finds the parameters themselves.
    """
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as swap:
        for node in filter(is_users_function, functions_behind(outcome.results if outcome.parameters else ())):
            if not _torch.function_class(node).__module__.startswith("torch.nn."):
                hooks.enter_context(
                    node.register_prehook(lambda _: swap.enter_context(state.swapped(outcome.parameters)))
                )
                hooks.enter_context(node.register_hook(lambda *_: swap.close()))
        yield


@contextlib.contextmanager
def _refusing_writes(name: str, outcome: Outcome, state: State) -> Iterator[None]:
    """Those that would be lost with the operand: to a buffer's values, and to a parameter's `.data` or attributes."""
    parameters = [(place, x, _torch.storage_id(x), marks_of(x)) for place, x in outcome.parameters.items()]
    yield
    changed = [place for place, x, version in outcome.buffers if _torch.version(x) != version]
    changed += [place for place, x, at, marks in parameters if _torch.storage_id(x) != at or not is_unmarked(x, marks)]
    if changed:
        raise UsageError(
            f"the backward pass of {name}, which cannot be traced, writes to a copy of {state.names[changed[0]]}."
            " Reach that through its module, in a hook."
        )
