"""Between autopar's layouts and DTensor's placements."""

from collections.abc import Sequence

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
from autopar.runtime.world import World, place_on

ALREADY_SHARDED = "the model has parameters that something else has already sharded. Compile the plain model."


def layout_of(tensor: DTensor) -> Layout:
    """On the tensor's own mesh."""
    if any(type(p) not in (dtensor.Shard, dtensor.Replicate, dtensor.Partial) for p in tensor.placements):
        raise UsageError(ALREADY_SHARDED)
    dims = tuple(p.dim if isinstance(p, dtensor.Shard) else None for p in tensor.placements)
    layout = stored(dims, tuple(tensor.device_mesh.shape))
    return tuple(P if theirs.is_partial() else ours for ours, theirs in zip(layout, tensor.placements, strict=True))


def spec(like: Tensor, layout: Layout, world: World) -> _torch.DTensorSpec:
    assert world.device_mesh is not None
    placements = [
        dtensor.Shard(p.dim) if isinstance(p, Shard) else dtensor.Partial() if p == P else dtensor.Replicate()
        for p in layout
    ]
    return _torch.dtensor_spec(world.device_mesh, placements, like)


def is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def spread(parameter: Tensor, world: World) -> Layout:
    """A layout to hold a parameter in until there is a plan: each axis takes the first dim that it can."""
    dims: tuple[int | None, ...] = (None,) * len(world.mesh)
    for axis in range(len(dims)):
        options = ((*dims[:axis], dim, *dims[axis + 1 :]) for dim in range(parameter.ndim))
        dims = next((option for option in options if store(tuple(parameter.shape), option, world.mesh)), dims)
    return stored(dims, world.mesh)


def from_whole(whole: Tensor, layout: Layout, world: World) -> DTensor:
    """Every rank must have the same `whole`."""
    shard = converted(whole.to(world.device), tuple(whole.shape), replicated(world.mesh), layout, world.place)
    return _torch.as_dtensor(shard.contiguous(), spec(whole, layout, world))


def move(tensor: DTensor, layout: Layout, world: World) -> None:
    """Give a DTensor this layout on the world's mesh, in place. It may be on another mesh of the same ranks."""
    local, shape, source = _torch.local_of(tensor), tuple(tensor.shape), layout_of(tensor)
    if tensor.device_mesh == world.device_mesh and source == layout:
        return
    if tuple(tensor.device_mesh.shape) != world.mesh:
        earlier = place_on(tensor.device_mesh)
        local, source = converted(local, shape, source, replicated(earlier.mesh), earlier), replicated(world.mesh)
    local = converted(local, shape, source, layout, world.place)
    _torch.replace_shard(tensor, local.detach().contiguous(), spec(tensor, layout, world))


def parameter_from(shard: Tensor, old: Tensor, layout: Layout, world: World) -> nn.Parameter:
    """A parameter to take the place of `old`, with its attributes and hooks."""
    data = shard if world.device_mesh is None else _torch.as_dtensor(shard, spec(old, layout, world))
    new = nn.Parameter(data, old.requires_grad)
    _torch.move_attributes(old, new)
    return new


def replace_tensors(state: State, tensors: Sequence[Tensor]) -> None:
    """Put `tensors` in the model. Whatever still holds one of its old parameters reaches the new one through it."""
    _torch.support_fused_sgd()
    state.replace(tensors)
    for old, new in zip(state.tensors, tensors, strict=True):
        if old is not new:
            retire(old, new)
