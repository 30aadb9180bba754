"""Parameters as DTensors: making them so, and changing their layouts under the optimizers that hold them."""

import gc
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.analysis.strategies import store
from autopar.codegen.collectives import converted
from autopar.errors import UsageError
from autopar.frontend.state import State
from autopar.frontend.successors import retire
from autopar.ir.layout import Layout, P, Shard, replicated, stored
from autopar.runtime.world import World


def distribute(state: State, world: World, buffers: bool) -> bool:
    """Make each plain parameter a replicated DTensor with the first rank's values. Returns whether there was one."""
    if world.device_mesh is None:
        return False
    plain = [index for index in range(state.parameters) if not isinstance(state.tensors[index], DTensor)]
    others = [t for t in state.buffers if t.device == world.device and not isinstance(t, DTensor)] if buffers else []
    if not plain and not others:
        return False
    new = list(state.tensors)
    with _torch.clean_slate():
        for buffer in others:
            _broadcast(buffer.detach(), world)
        for index in plain:
            old = state.tensors[index]
            whole = _broadcast(old.detach().to(world.device), world).contiguous()
            new[index] = from_shard(whole, old, replicated(world.mesh), world)
            new[index].grad = None if old.grad is None else _replicate(old.grad.to(world.device), world)
        replace(state, new, world)
    return bool(plain)


def from_shard(shard: Tensor, old: Tensor, layout: Layout, world: World) -> nn.Parameter:
    """A parameter to take the place of `old`."""
    data = shard if world.device_mesh is None else _torch.as_dtensor(shard, spec(old, layout, world))
    new = nn.Parameter(data, old.requires_grad)
    _torch.move_attributes(old, new)
    return new


def replace(state: State, tensors: Sequence[Tensor], world: World) -> None:
    _torch.support_fused_sgd()
    state.replace(tensors)
    replaced = {old: new for old, new in zip(state.tensors, tensors, strict=True) if old is not new}
    _repoint_optimizers(replaced, world)
    for old, new in replaced.items():
        retire(old, new)


def spread(parameter: Tensor, world: World) -> Layout:
    """A layout to hold a parameter in until there is a plan: each axis takes the first dim that it can."""
    dims: tuple[int | None, ...] = (None,) * len(world.mesh)
    for axis in range(len(dims)):
        options = ((*dims[:axis], dim, *dims[axis + 1 :]) for dim in range(parameter.ndim))
        dims = next((option for option in options if store(tuple(parameter.shape), option, world.mesh)), dims)
    return stored(dims, world.mesh)


def is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def layout_of(parameter: Tensor, world: World) -> Layout:
    if not isinstance(parameter, DTensor):
        return replicated(world.mesh)
    if parameter.device_mesh != world.device_mesh or any(
        type(placement) not in (dtensor.Shard, dtensor.Replicate, dtensor.Partial) for placement in parameter.placements
    ):
        raise UsageError("the model has parameters that something else has already sharded. Compile the plain model.")
    layout = stored(tuple(p.dim if isinstance(p, dtensor.Shard) else None for p in parameter.placements), world.mesh)
    return tuple(P if theirs.is_partial() else ours for ours, theirs in zip(layout, parameter.placements, strict=True))


def lay_out(parameters: Sequence[Tensor], layouts: Sequence[Layout], world: World, earlier: World) -> None:
    """In place, together with each parameter's gradient and optimizer state. They may be on the `earlier` mesh."""

    def is_behind(tensor: Tensor) -> bool:
        return earlier is not world and isinstance(tensor, DTensor) and tensor.device_mesh == earlier.device_mesh

    pairs = zip(parameters, layouts, strict=True)
    moving = [(p, layout) for p, layout in pairs if is_behind(p) or layout_of(p, world) != layout]
    optimizers = _optimizers() if moving else []
    with _torch.clean_slate():
        for parameter, layout in moving:
            companions = [item for optimizer in optimizers for item in optimizer.state.get(parameter, {}).values()]
            for tensor in (parameter, parameter.grad, *companions):
                if not isinstance(tensor, DTensor) or tensor.shape != parameter.shape:
                    continue
                local, shape, source = _torch.local_of(tensor), tuple(tensor.shape), replicated(world.mesh)
                if is_behind(tensor):
                    local = converted(local, shape, layout_of(tensor, earlier), replicated(earlier.mesh), earlier.place)
                else:
                    source = layout_of(tensor, world)
                local = converted(local, shape, source, layout, world.place)
                _torch.replace_shard(tensor, local.detach().contiguous(), spec(tensor, layout, world))


def spec(like: Tensor, layout: Layout, world: World) -> _torch.DTensorSpec:
    assert world.device_mesh is not None
    placements = [
        dtensor.Shard(p.dim) if isinstance(p, Shard) else dtensor.Partial() if p == P else dtensor.Replicate()
        for p in layout
    ]
    return _torch.dtensor_spec(world.device_mesh, placements, like)


def _replicate(tensor: Tensor, world: World) -> DTensor:
    return _torch.as_dtensor(tensor.contiguous(), spec(tensor, replicated(world.mesh), world))


def _broadcast(tensor: Tensor, world: World) -> Tensor:
    assert world.device_mesh is not None
    dense = tensor.contiguous()
    for axis in range(len(world.mesh)) if dense.numel() else ():
        dist.broadcast(dense.view(-1).view(torch.uint8), group=world.device_mesh.get_group(axis), group_src=0)
    if dense is not tensor and not torch.equal(tensor, dense):
        tensor.copy_(dense)
    return tensor


def _repoint_optimizers(replaced: Mapping[Tensor, Tensor], world: World) -> None:
    """An optimizer that was built before `compile` would otherwise go on updating tensors that nothing reads."""
    for optimizer in _optimizers():
        for group in optimizer.param_groups:
            group["params"][:] = [replaced.get(parameter, parameter) for parameter in group["params"]]
        for old in [parameter for parameter in optimizer.state if parameter in replaced]:
            optimizer.state[replaced[old]] = {
                name: _replicate(item, world)
                if world.device_mesh and isinstance(item, Tensor) and item.shape == old.shape and name != "step"
                else item
                for name, item in optimizer.state.pop(old).items()
            }


def _optimizers() -> list[torch.optim.Optimizer]:
    found = (item for item in gc.get_objects() if issubclass(type(item), torch.optim.Optimizer))
    return [optimizer for optimizer in found if {"state", "param_groups"} <= vars(optimizer).keys()]
