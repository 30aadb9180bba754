"""The one owner of a model's parameter state: where each parameter, its gradient and its optimizer state live."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopar import _torch
from autopar.errors import UsageError
from autopar.frontend import successors
from autopar.frontend.state import State
from autopar.ir.layout import Layout, replicated
from autopar.runtime.parameters import shards
from autopar.runtime.world import World


class ParameterStore:
    """On several ranks each parameter is a DTensor, whose gradient and optimizer state share its layout.

    Optimizers are not searched for. Each comes forward when it steps, or is passed to `save` or `load`.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._parameters: dict[int, Tensor] = {}
        """By id."""
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        _stores().add(self)

    def adopt(self, state: State, buffers: bool = False) -> bool:
        """Make each plain parameter a replicated DTensor with the first rank's values. Returns whether there was one.

        With `buffers`, those get the first rank's values too.
        """
        world, tensors = self._world, list(state.tensors)
        own = tensors[: state.parameters]
        self._check(own, state.names)
        plain = [index for index, x in enumerate(own) if world.device_mesh and not isinstance(x, DTensor)]
        with _torch.clean_slate():
            for buffer in state.buffers if buffers and world.device_mesh else ():
                if buffer.device == world.device and not isinstance(buffer, DTensor):
                    _broadcast(buffer.detach(), world)
            for index, old in ((index, own[index]) for index in plain):
                whole, layout = _broadcast(old.detach().to(world.device), world).contiguous(), replicated(world.mesh)
                tensors[index] = shards.parameter_from(whole, old, layout, world)
                tensors[index].grad = None if old.grad is None else shards.from_whole(old.grad, layout, world)
            if plain:
                shards.replace_tensors(state, tensors)
        self._parameters = {id(x): x for x in tensors[: state.parameters]}
        return bool(plain)

    def lay_out(self, layouts: Sequence[Layout], world: World) -> None:
        """Move the parameters to these layouts in place, with their gradients and known optimizers' state."""
        self._world = world
        with _torch.clean_slate():
            for parameter, layout in zip(self._parameters.values(), layouts, strict=True):
                if isinstance(parameter, DTensor) and not self._is_in(parameter, layout):
                    for tensor in (parameter, parameter.grad):
                        if isinstance(tensor, DTensor):
                            shards.move(tensor, layout, world)
        for optimizer in sorted(self._optimizers, key=self._order):
            self.attach(optimizer)

    def change_device(self, world: World) -> None:
        """After `model.to(device)`, which moves the shards but leaves them on the old device's mesh."""
        sharded = [x for x in self._parameters.values() if isinstance(x, DTensor)]
        self.lay_out([shards.layout_of(x) for x in sharded] or [()] * len(self._parameters), world)

    def spread(self) -> None:
        """Shard every parameter somehow, so that nothing need be whole before there is a plan."""
        self.lay_out([shards.spread(parameter, self._world) for parameter in self._parameters.values()], self._world)

    def attach(self, optimizer: Optimizer) -> None:
        """Point an optimizer at the parameters as they are now, and give its state their layouts."""
        for group in optimizer.param_groups:
            for index, held in enumerate(group["params"]):
                if id(parameter := successors.current(held, self._parameters)) not in self._parameters:
                    continue
                self._optimizers.add(optimizer)
                if parameter is not held:  # it was built before `compile`
                    group["params"][index] = parameter
                    if held in optimizer.state:
                        optimizer.state[parameter] = optimizer.state.pop(held)
                if isinstance(parameter, DTensor):
                    self._align(optimizer.state.get(parameter, {}), parameter)

    def _align(self, state: dict[str, Any], parameter: DTensor) -> None:
        wanted = _torch.spec_of(parameter)
        for name, item in state.items():
            if isinstance(item, DTensor):
                has = _torch.spec_of(item)
                if (has.placements, has.mesh) != (wanted.placements, wanted.mesh) and item.shape == parameter.shape:
                    with _torch.clean_slate():
                        shards.move(item, shards.layout_of(parameter), self._world)
            elif isinstance(item, Tensor) and name != "step" and item.shape == parameter.shape:
                with _torch.clean_slate():
                    state[name] = shards.from_whole(item, shards.layout_of(parameter), self._world)

    def _is_in(self, tensor: DTensor, layout: Layout) -> bool:
        return tensor.device_mesh == self._world.device_mesh and shards.layout_of(tensor) == layout

    def _order(self, optimizer: Optimizer) -> tuple[str, list[int]]:
        """The same on all ranks, unlike a set's."""
        position = {key: index for index, key in enumerate(self._parameters)}
        held = [position.get(id(p), -1) for group in optimizer.param_groups for p in group["params"]]
        return type(optimizer).__name__, held

    def _check(self, parameters: Sequence[Tensor], names: Sequence[str]) -> None:
        mesh = self._world.device_mesh
        ranks = mesh.mesh.flatten().tolist() if mesh else None
        for parameter, name in zip(parameters, names, strict=False):
            if isinstance(parameter, successors.Alias):
                raise UsageError(
                    f"{name} belongs to another compiled model. Compile modules that share one as one model."
                )
            if isinstance(parameter, DTensor) and parameter.device_mesh.mesh.flatten().tolist() != ranks:
                raise UsageError(shards.ALREADY_SHARDED)


@functools.cache
def _stores() -> weakref.WeakSet[ParameterStore]:
    """Those that are alive. Every optimizer tells them when it is about to step."""
    stores = weakref.WeakSet[ParameterStore]()

    def announce(optimizer: Optimizer, *_: Any) -> None:
        for store in list(stores):
            store.attach(optimizer)

    register_optimizer_step_pre_hook(announce)
    return stores


def _broadcast(tensor: Tensor, world: World) -> Tensor:
    assert world.device_mesh is not None
    dense = tensor.contiguous()
    for axis in range(len(world.mesh)) if dense.numel() else ():
        dist.broadcast(dense.view(-1).view(torch.uint8), group=world.device_mesh.get_group(axis), group_src=0)
    if dense is not tensor and not torch.equal(tensor, dense):
        tensor.copy_(dense)
    return tensor
