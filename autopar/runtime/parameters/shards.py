"""One rank's share of a parameter, a gradient or a piece of optimizer state, and the collectives that move it."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor

from autopar import _torch
from autopar._torch.pieces import strided_shard
from autopar.analysis.compression import LEAST
from autopar.analysis.strategies import store
from autopar.codegen.collectives import converted, converted_together
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.quantization import Codec
from autopar.ir.decisions import Compression
from autopar.ir.layout import (
    Box,
    Cut,
    Layout,
    OnStage,
    P,
    Partial,
    Placement,
    R,
    Shape,
    Shard,
    boxes,
    replicated,
    stored,
    stored_dims,
    with_placement,
)
from autopar.ir.mesh import Mesh, stride_of
from autopar.ops.raw import bytes_of
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.arrays import Mirror
from autopar.runtime.parameters.sources import Source

TOGETHER = 8
"""How many partial sums are reduced at a time. Each makes a copy."""
MERGED = "merged"


Part = Callable[["Identity"], Tensor]
"""Gives a copy of one rank's part of a tensor."""


class Identity(NamedTuple):
    """What a share holds, in terms that are the same on every rank that has done the same. See history.py."""

    birth: int
    """Which tensor it is, or 0 if that is not known."""
    history: int
    """What has led to its values. A copy has its source's."""
    recipe: Callable[[Part], Tensor] | None = None
    """Works out another rank's part from those of the tensors that it was made from."""

    def same(self, part: Part) -> Tensor:
        """The recipe of a copy."""
        return part(self)


@dataclass(frozen=True)
class Form:
    """How a tensor of `shape` is spread over a world. Tensors of one form can be combined shard by shard."""

    shape: Shape
    layout: Layout
    world: World
    name: str = field(default="", compare=False)
    """Of the parameter that the tensor is, or derives from."""
    is_partial: bool = field(init=False, compare=False)
    _specs: dict[torch.dtype, _torch.DTensorSpec] = field(default_factory=dict, compare=False, repr=False)
    _likes: dict[torch.dtype, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_partial", P in self.layout)

    @functools.cached_property
    def is_whole(self) -> bool:
        return self.layout == replicated(self.world.mesh)

    @property
    def stage(self) -> int | None:
        """The one that holds the tensor, in a pipeline."""
        return first.stage if isinstance(first := self.layout[0], OnStage) else None

    @property
    def is_elsewhere(self) -> bool:
        return self.stage not in (None, self.world.place.coordinate[0])

    @functools.cached_property
    def on_every_stage(self) -> "Form":
        return self if self.stage is None else self.laid_out(with_placement(self.layout, 0, R))

    def laid_out(self, layout: Layout, world: World | None = None) -> "Form":
        return Form(self.shape, layout, world or self.world, self.name)

    def describe(self) -> str:
        return f"a sharded tensor of shape {list(self.shape)}" + (f" (of {self.name})" if self.name else "")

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
            placements = list(map(_as_torch_has_it, self.layout, stored_dims(self.layout)))
            self._specs[dtype] = _torch.dtensor_spec(self.world.device_mesh, placements, self.like(dtype))
        return self._specs[dtype]

    def boxes(self, coordinate: Mesh | None = None) -> list[tuple[Box, Box]]:
        """Where each block of a rank's part lies in the whole, and in that part. By default, this rank's."""
        return boxes(self.shape, self.layout, self.world.mesh, coordinate or self.world.place.coordinate)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part. Every rank must have the same `whole`."""
        if self.is_elsewhere:
            return whole.new_empty((0, *self.shape[1:]))
        mesh, layout = self.world.mesh, self.on_every_stage.layout
        return converted(whole, self.shape, replicated(mesh), layout, self.world.place).contiguous()

    def joined(self, part: Callable[[int], Tensor], axis: int = 0, rank: int = 0) -> Tensor:
        """The whole, from the `part` of each rank that is needed. Outer axes have the leading digits."""
        mesh = self.world.mesh
        if axis == len(mesh):
            return part(rank)

        def inner(index: int) -> Tensor:
            return self.joined(part, axis + 1, rank + index * stride_of(mesh, axis))

        match self.layout[axis]:
            case Shard(dim, runs) if isinstance(stored_dims(self.layout)[axis], Shard):
                parts = [inner(index).unflatten(dim, (runs, -1)) for index in range(mesh[axis])]
                return torch.cat(parts, dim + 1).flatten(dim, dim + 1)
            case Shard(dim):
                return torch.cat(list(map(inner, range(mesh[axis]))), dim)
            case Partial():
                return functools.reduce(torch.add, map(inner, range(mesh[axis])))
            case OnStage(stage):
                return inner(stage)
        return inner(self.world.place.coordinate[axis])


def _as_torch_has_it(placement: Placement, cut: Cut) -> dtensor.Placement:
    if isinstance(placement, OnStage):
        return _torch.OnOneRank(placement.stage)
    if isinstance(cut, Shard):
        return strided_shard(cut.dim, cut.outer)
    return dtensor.Shard(cut) if cut is not None else dtensor.Partial() if placement == P else dtensor.Replicate()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Share:
    """Aliases of a tensor, such as `p.data` and a `state_dict`'s entry, hold one share, so all follow when it moves."""

    held: Tensor | Slab
    form: Form
    tier: Tier | None = None
    """If set, what is computed from it element by element, as an optimizer's state is, is offloaded there."""
    codec: Codec | None = None
    """If set, `held` and `form` are those of the packed tensor."""
    alias: str = field(default="", init=False)
    """If set, it says with which other tensor `held` shares its memory, and so must stay as it is."""
    is_parameter: bool = field(default=False, init=False)
    source: Source | None = field(default=None, init=False)
    """The plain memory that a plain parameter would have."""
    mirrors: dict[Hashable, Mirror] = field(default_factory=dict, init=False)
    """The memory of the arrays that `numpy()` has given, by the geometry of the view."""
    identity: Identity = field(default=Identity(0, 0), init=False)
    is_interim: bool = field(default=False, init=False)
    """See interim.py."""
    is_disputed: bool = field(default=False, init=False)
    """Whether it is a parameter's, and each rank holds a whole of its own because those differ."""
    former: Identity | None = field(default=None, init=False)
    """What it was, if it has been another tensor's since the ranks last settled, and has not changed."""
    ready: Any = field(default=None, init=False)
    """On a GPU, an event after which `held` has its values."""
    loss: Tensor | str | None = field(default=None, init=False)
    """What the last write did to ranks that brought other values: `MERGED` them, or if this is true, dropped them."""
    packed_tensors: "weakref.WeakValueDictionary[int, Tensor] | None" = field(default=None, init=False)
    """With a `codec`: by id, the tensors that are this share."""

    @property
    def local(self) -> Tensor:
        """If it is offloaded, this is on the CPU, and takes memory only while it is in use."""
        return self.held.tensor() if isinstance(self.held, Slab) else self.held

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self.held, Slab)

    @property
    def count(self) -> int:
        return math.prod(self.held.shape)

    @property
    def device(self) -> torch.device:
        return self.held.tier.device if isinstance(self.held, Slab) else self.held.device

    def check_mirrors(self) -> None:
        """Raise if a write to one has not reached this. Those that the script no longer holds are dropped."""
        mirrors = list(self.mirrors.values())
        self.mirrors = {key: mirror for key, mirror in self.mirrors.items() if mirror.is_held}
        for mirror in mirrors:
            mirror.check()

    def put(self, tier: Tier | None, is_offloaded: bool) -> None:
        """Offload it, or bring it back."""
        if tier and is_offloaded:
            self._check_can_leave()
        with _torch.clean_slate():
            if self.is_offloaded and (tier is not self.tier or not is_offloaded):
                self.held = self.local.to(self.form.world.device, copy=True)
            if tier and is_offloaded and not self.is_offloaded:
                self.held = tier.stash(self.local.contiguous())()
        self.tier = tier

    def like(self) -> Tensor:
        """The whole tensor, on the meta device."""
        packed = self.form.like(self.held.dtype)
        return self.codec.decode(packed) if self.codec else packed

    def whole(self) -> Tensor:
        """A collective, unless every rank holds it all. It is then the local tensor itself, if that is not packed."""
        return self.unpacked(self._gathered())

    def unpacked(self, whole: Tensor) -> Tensor:
        return self.codec.decode(whole) if self.codec else whole

    def fill(self, whole: Tensor) -> None:
        self.local.copy_(self.form.cut(self.codec.encode(whole) if self.codec else whole))

    def expand(self, whole: Tensor) -> None:
        """Hold these values as they are, in place of packed ones."""
        form, is_offloaded = self.form, self.is_offloaded
        self.form = Form(tuple(whole.shape), spread(whole.shape, form.world), form.world, form.name)
        self.held, self.codec, self.packed_tensors = self.form.cut(whole.detach()).clone(), None, None
        self.put(self.tier, is_offloaded)

    def _gathered(self) -> Tensor:
        form, world = self.form, self.form.world
        if form.is_whole:
            return self.local.to(self.device).contiguous()
        if form.is_elsewhere:
            whole = torch.empty(form.shape, dtype=self.held.dtype, device=world.device)
        else:
            layout = form.on_every_stage.layout
            whole = converted(self.local.to(world.device), form.shape, layout, replicated(world.mesh), world.place)
        if form.stage is not None:
            _broadcast(whole := whole.detach().contiguous(), world, 0, form.stage)
        return whole.to(self.device).contiguous()

    def move(self, form: Form) -> None:
        """To another layout, perhaps on another mesh of the same ranks. A collective."""
        if self.form != form and not (self.form.is_whole and form.is_whole and self.alias):
            self._check_can_leave()
            old, world = self.form, form.world
            with _torch.clean_slate():
                if old.world.mesh == world.mesh and old.stage is form.stage is None:
                    local = converted(self.local.to(world.device), old.shape, old.layout, form.layout, world.place)
                else:
                    local = form.cut(self._gathered().to(world.device))
                is_offloaded, self.held = self.is_offloaded, local.detach().contiguous()
                self.put(self.tier, is_offloaded)
        self.form = form

    def _check_can_leave(self) -> None:
        if self.alias:
            raise UsageError(
                f"{self.alias}, so it must stay whole on every device, and cannot be offloaded or put on a stage."
                " Register the same `nn.Parameter` in both places, and take views of it in `forward`."
            )


def wholes_of(shares: Sequence[Share]) -> list[Tensor]:
    """All of each share, packed if it is. A collective, in which they travel together unless they lie on stages."""
    world = shares[0].form.world
    with _torch.clean_slate(), world.guarding():
        if any(x.form.stage is not None or x.form.world.mesh != world.mesh for x in shares):
            return [x._gathered() for x in shares]
        wanted = [(x.local.to(world.device), x.form.shape, x.form.layout, replicated(world.mesh), None) for x in shares]
        wholes = converted_together(wanted, world.place)
        return [whole.to(x.device).contiguous() for x, whole in zip(shares, wholes, strict=True)]


def finish_sums(shares: Sequence[Share], compression: Compression | None = None) -> None:
    """All-reduce the partial sums that gradient accumulation leaves, in place."""
    for group in (shares[start : start + TOGETHER] for start in range(0, len(shares), TOGETHER)):
        forms = [x.form.laid_out(tuple(R if p == P else p for p in x.form.layout)) for x in group]
        pairs = list(zip(group, forms, strict=True))
        ways = (
            compression if x.held.dtype == torch.float32 and math.prod(x.form.shape) >= LEAST else None for x in group
        )
        wanted = [(x.local, to.shape, x.form.layout, to.layout, how) for (x, to), how in zip(pairs, ways, strict=True)]
        for (share, form), local in zip(pairs, converted_together(wanted, forms[0].world.place), strict=True):
            share.held, share.form = local, form


def spread(shape: Sequence[int], world: World) -> Layout:
    """A layout to hold a parameter in until there is a plan: each axis takes the first dim that it can."""
    dims: tuple[int | None, ...] = (None,) * len(world.mesh)
    for axis in range(len(dims)):
        options = ((*dims[:axis], dim, *dims[axis + 1 :]) for dim in range(len(shape)))
        dims = next((option for option in options if store(tuple(shape), option, world.mesh)), dims)
    return stored(dims, world.mesh)


def from_first(tensor: Tensor, world: World) -> Tensor:
    """Overwrite a tensor with the first rank's values. Returns it."""
    if tensor.layout != torch.strided:
        return tensor.copy_(world.broadcast(tensor.cpu()).to(tensor.device))
    dense = tensor.to(world.device).contiguous()
    from_rank(dense, world, 0)
    if dense is not tensor and not torch.equal(tensor, dense := dense.to(tensor.device)):
        tensor.copy_(dense)
    return tensor


def from_rank(dense: Tensor, world: World, rank: int) -> None:
    """Overwrite a contiguous tensor on the world's device with one rank's values."""
    for axis, size in enumerate(world.mesh):
        _broadcast(dense, world, axis, rank // stride_of(world.mesh, axis) % size)


def merged(tensor: Tensor, is_written: Tensor, world: World) -> Tensor:
    """Each element from the first rank that has written it. The others are the same on all ranks."""

    def reduced(x: Tensor, op: str) -> Tensor:
        partial = (Partial(op),) * len(world.mesh)
        return converted(x.to(world.device), tuple(x.shape), partial, replicated(world.mesh), world.place).to(x.device)

    first = reduced(torch.where(is_written, world.rank, world.size).int(), "min")
    return reduced(tensor.masked_fill(first % world.size != world.rank, 0), "sum")


def _broadcast(dense: Tensor, world: World, axis: int, source: int) -> None:
    if world.device_mesh and dense.numel():
        dist.broadcast(bytes_of(dense), group=world.device_mesh.get_group(axis), group_src=source)
