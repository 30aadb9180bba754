"""One rank's share of a parameter, a gradient or a piece of optimizer state, and the collectives that move it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor

from autopar import _torch
from autopar.analysis.strategies import store
from autopar.codegen.collectives import converted, converted_together
from autopar.ir.layout import Layout, P, R, Shape, Shard, replicated, stored
from autopar.runtime.world import World

TOGETHER = 8
"""How many partial sums are reduced at a time. Each makes a copy."""


@dataclass(frozen=True)
class Form:
    """How a tensor of `shape` is spread over a world. Tensors of one form can be combined shard by shard."""

    shape: Shape
    layout: Layout
    world: World
    is_partial: bool = field(init=False, compare=False)
    _specs: dict[torch.dtype, _torch.DTensorSpec] = field(default_factory=dict, compare=False, repr=False)
    _likes: dict[torch.dtype, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_partial", P in self.layout)

    @property
    def is_whole(self) -> bool:
        return self.layout == replicated(self.world.mesh)

    def like(self, dtype: torch.dtype) -> Tensor:
        """The whole tensor, on the meta device."""
        if dtype not in self._likes:
            with _torch.without_dispatch_modes():
                self._likes[dtype] = torch.empty(self.shape, dtype=dtype, device="meta")
        return self._likes[dtype]

    def spec(self, dtype: torch.dtype) -> _torch.DTensorSpec:
        """The same in DTensor's terms."""
        if dtype not in self._specs:
            assert self.world.device_mesh is not None
            placements = [
                dtensor.Shard(p.dim) if isinstance(p, Shard) else dtensor.Partial() if p == P else dtensor.Replicate()
                for p in self.layout
            ]
            self._specs[dtype] = _torch.dtensor_spec(self.world.device_mesh, placements, self.like(dtype))
        return self._specs[dtype]

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part. Every rank must have the same `whole`."""
        part = converted(whole, self.shape, replicated(self.world.mesh), self.layout, self.world.place)
        return part.contiguous()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Share:
    """Aliases of a tensor, such as `p.data` and a `state_dict`'s entry, hold one share, so all follow when it moves."""

    local: Tensor
    form: Form

    def whole(self) -> Tensor:
        """A collective, unless every rank holds it all. It is then the local tensor itself."""
        form, world = self.form, self.form.world
        if form.is_whole:
            return self.local
        whole = converted(self.local.to(world.device), form.shape, form.layout, replicated(world.mesh), world.place)
        return whole.to(self.local.device).contiguous()

    def move(self, form: Form) -> None:
        """To another layout, perhaps on another mesh of the same ranks. A collective."""
        if self.form != form:
            old, world = self.form, form.world
            with _torch.clean_slate():
                if old.world.mesh == world.mesh:
                    local = converted(self.local.to(world.device), old.shape, old.layout, form.layout, world.place)
                else:
                    local = form.cut(self.whole().to(world.device))
                self.local = local.detach().contiguous()
        self.form = form


def finish_sums(shares: Sequence[Share]) -> None:
    """All-reduce the partial sums that gradient accumulation leaves, in place."""
    for group in (shares[start : start + TOGETHER] for start in range(0, len(shares), TOGETHER)):
        forms = [Form(x.form.shape, tuple(R if p == P else p for p in x.form.layout), x.form.world) for x in group]
        pairs = list(zip(group, forms, strict=True))
        wanted = [(share.local, form.shape, share.form.layout, form.layout) for share, form in pairs]
        for (share, form), local in zip(pairs, converted_together(wanted, forms[0].world.place), strict=True):
            share.local, share.form = local, form


def spread(parameter: Tensor, world: World) -> Layout:
    """A layout to hold a parameter in until there is a plan: each axis takes the first dim that it can."""
    dims: tuple[int | None, ...] = (None,) * len(world.mesh)
    for axis in range(len(dims)):
        options = ((*dims[:axis], dim, *dims[axis + 1 :]) for dim in range(parameter.ndim))
        dims = next((option for option in options if store(tuple(parameter.shape), option, world.mesh)), dims)
    return stored(dims, world.mesh)


def from_first(tensor: Tensor, world: World) -> Tensor:
    """Overwrite a tensor with the first rank's values. Returns it."""
    assert world.device_mesh is not None
    dense = tensor.to(world.device).contiguous()
    for axis in range(len(world.mesh)) if dense.numel() else ():
        dist.broadcast(dense.view(-1).view(torch.uint8), group=world.device_mesh.get_group(axis), group_src=0)
    if dense is not tensor and not torch.equal(tensor, dense := dense.to(tensor.device)):
        tensor.copy_(dense)
    return tensor
