"""Stepping an optimizer that takes only plain tensors, and treats each parameter by itself.

Each owner runs the optimizer's own step on a whole copy of its parameter, one parameter at a time. So the result is
that of one device, also where the state is quantized in blocks. The state stays with the owner.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.runtime.parameters.composite import flattened, unflattened
from autopar.runtime.parameters.ledger import Ledger
from autopar.runtime.parameters.owners.moves import Assignment, OwnerForm, collect, hand_back, in_a_line, in_waves
from autopar.runtime.parameters.shards import Share, finish_sums
from autopar.runtime.parameters.tensors import Sharded


class PlainSteps:
    """The owners of one such optimizer's parameters."""

    def __init__(self) -> None:
        self._assignment = Assignment()

    def step(self, optimizer: Optimizer, world: World) -> None:
        """Step the sharded parameters. All ranks call it together."""
        world.sync("stepping an optimizer on whole parameters")
        if (line := in_a_line(world)) is None:
            raise UsageError(f"{type(optimizer).__name__} needs a mesh that has one axis, or all of the job's ranks")
        groups = {x: group for group in optimizer.param_groups for x in group["params"] if isinstance(x, Sharded)}
        parameters: list[Any] = [x for x in groups if x.grad is not None]
        self._assignment.add(parameters, [x.share.form for x in parameters], [x.numel() for x in parameters])
        with torch.no_grad():
            with world.guarding():
                finish_sums([x.grad.share for x in parameters if x.grad.share.form.is_partial])
            for wave in in_waves([self._assignment[x] for x in parameters]):
                self._step_wave(optimizer, [parameters[index] for index in wave], groups, line)
        if ledger := Ledger.of(world):
            states = (item for x in parameters for item in flattened(optimizer.state[x]).values())
            ledger.name([x.share for x in (*parameters, *states) if isinstance(x, Sharded)])

    def _step_wave(self, optimizer: Optimizer, wave: Sequence[Any], groups: dict[Any, Any], line: World) -> None:
        trips = [(x.share, self._assignment[x]) for x in wave]
        with line.guarding():
            wholes = collect(trips, line)
            gradients = collect([(x.grad.share, self._assignment[x]) for x in wave], line)
            states = [self._state_with_owner(optimizer.state[x], x, line) for x in wave]
        stepped: dict[str, Any] = {}
        with line.all_or_none():
            for parameter, whole, gradient, state in zip(wave, wholes, gradients, states, strict=True):
                if whole is not None:
                    stepped = _step_one(optimizer, groups[parameter], whole, gradient, state)
        with line.guarding():
            hand_back(trips, wholes, line)
        torch.autograd.graph.increment_version(list(wave))
        outlines = [] if all(states) else line.gather({key: _outline(x) for key, x in stepped.items()})
        for parameter, (_, owner), state in zip(wave, trips, states, strict=True):
            if not state:
                state = {key: _held(x, stepped.get(key), parameter, owner, line) for key, x in outlines[owner].items()}
            optimizer.state[parameter].update(unflattened(state))

    def _state_with_owner(self, entry: dict[str, Any], parameter: Sharded, line: World) -> dict[str, Any]:
        """A parameter's state, flattened. What has been loaded lies anywhere, and goes to the owner first."""
        state, owner = flattened(entry), self._assignment[parameter]
        for key, x in state.items():
            if isinstance(x, Sharded) and x.share.form == OwnerForm.of(x.shape, owner, line, ""):
                continue
            if isinstance(x, Tensor):
                whole = x.share.whole() if isinstance(x, Sharded) else x
                state[key] = _held(_outline(x), whole.clone(), parameter, owner, line)
        return state


def stand_in_for(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    """The same optimizer with other parameters."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups, state=state)
    return other


def _step_one(optimizer: Optimizer, group: Any, whole: Tensor, gradient: Tensor | None, state: Any) -> dict[str, Any]:
    """Step one whole parameter, and its flattened `state`, in place. Returns that state as plain tensors."""
    parameter = nn.Parameter(whole)
    parameter.grad = gradient
    plain = {key: x.share.local.to(x.device) if isinstance(x, Sharded) else x for key, x in state.items()}
    states = defaultdict[Tensor, dict[str, Any]](dict, {parameter: unflattened(plain)})
    step = inspect.unwrap(type(optimizer).step)  # without the hooks, which run once for the whole step
    step(stand_in_for(optimizer, [group | {"params": [parameter]}], states))
    stepped = flattened(states[parameter])
    for key, x in state.items():
        if isinstance(x, Sharded) and stepped[key] is not x.share.held:
            x.share.local.copy_(stepped[key])
    return stepped


def _outline(x: Any) -> Any:
    """What the other ranks need to know of an item of the state."""
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x


def _held(outline: Any, whole: Any, parameter: Sharded, owner: int, line: World) -> Any:
    """An item of the state as a tensor that lies with the owner. Counters stay on the CPU, and are not offloaded."""
    if not isinstance(outline, Tensor):
        return outline
    device, tier = (line.device, parameter.share.tier) if outline.ndim else (torch.device("cpu"), None)
    form = OwnerForm.of(outline.shape, owner, line, parameter.share.form.name)
    share: Share = form.share(None if form.is_elsewhere else whole.to(device), outline.dtype, device)
    share.put(tier, is_offloaded=tier is not None)
    return Sharded(share)
