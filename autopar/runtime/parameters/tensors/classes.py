"""The classes of sharded tensors, and the ways to make and gather one. Their operators are in dispatch.py."""

import contextlib
import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar._torch import saving
from autopar._torch.pieces import full_tensor, write_items
from autopar._torch.subclasses import can_swap, copy_sign_bits, honour_dispatch, is_memory_shared, with_dispatch
from autopar.codegen.collectives import converted
from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.lowerings.sparse import as_dense
from autopar.frontend.successors import Heir
from autopar.frontend.surface import attributes, is_ours
from autopar.ir.layout import P
from autopar.runtime.gatherable import Gatherable
from autopar.runtime.parameters import interim
from autopar.runtime.parameters.arrays import Array, Mirror
from autopar.runtime.parameters.collectives import differ, keeps_own_values, unified
from autopar.runtime.parameters.ledger import Ledger, Visits, key_for, meet
from autopar.runtime.parameters.overwrites import Watcher
from autopar.runtime.parameters.saving import NO_MEMORY, NoStorage, teach_safetensors, teach_torchscript
from autopar.runtime.parameters.shards import Form, Share, spread
from autopar.runtime.parameters.sources import Source
from autopar.runtime.parameters.torch_checkpoints import teach_distributed_checkpoint

Step = Callable[[Tensor], Tensor]


class Spread(Heir, Gatherable):
    """A sharded tensor or a view of one. The package gives it its `__torch_dispatch__`, which needs all subclasses."""

    share: Share
    steps: tuple[Step, ...] = ()
    """The views that lead from the whole of the share to this tensor."""

    def full_tensor(self, **_: Any) -> Tensor:
        """The whole tensor. Gradients flow back through it."""
        self.share.check_mirrors()
        return _Whole.apply(self)  # type: ignore[no-any-return]

    def numpy(self, *, force: bool = False) -> Any:
        """It follows the tensor, and passes writes on to the shards. Where torch would give a copy, so does this."""
        values, share, steps = super().numpy(force=force), self.share, self.steps
        if not self.is_cpu or self.is_conj() or self.is_neg():
            return values
        like = viewed(share.like(), self)
        key = like.storage_offset(), like.shape, like.stride(), like.dtype
        mirror = share.mirrors.setdefault(key, Mirror(lambda share: View(share, steps, like)))
        return Array.of(self.data, mirror, torch.from_numpy(values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the whole tensor, for the CPU. `torch.save` gathers each as it writes it, and others at once."""
        if not (saving.is_saving(sys._getframe(1)) and saving.has_typed_storage(self.dtype)):
            return self.plain("cpu").__reduce_ex__(protocol)
        if isinstance(self, nn.Parameter):
            return saving.saved_as_parameter(self.detach(), self.requires_grad)
        return saving.saved_late(self, functools.partial(self.detach().plain, "cpu"))  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            keep_class(self, result := nn.Parameter(result, self.requires_grad))
            if isinstance(self, Sharded) and self.declared:  # its class's constructor would have set them
                vars(result).update(copy.deepcopy(attributes(self), memo))
            return result
        result.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return result

    def data_ptr(self) -> int:
        """Equal where plain tensors' would be, for code that looks for ties. It is too large to be an address."""
        return (id(self.share) << 64) + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> Any:
        return NoStorage(id(self.share) << 64, self.share.like().nbytes, self.device)

    storage = untyped_storage

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("copy"):
            raise UsageError(NO_MEMORY)
        return self.plain().__dlpack__(*args, **kwargs)

    def share_memory_(self) -> NoReturn:
        raise UsageError(NO_MEMORY)

    def is_shared(self) -> bool:
        return self.is_cuda

    __bool__, __int__, __index__, __float__, __complex__ = map(  # type: ignore[assignment]
        with_dispatch, (Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__complex__)
    )

    def plain(self, device: str | None = None) -> Tensor:
        whole = self.detach().full_tensor().to(device or self.device)  # type: ignore[attr-defined]
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(whole, self.requires_grad) if is_parameter else whole.requires_grad_(self.requires_grad)


class View(Spread):
    def __new__(cls, share: Share, steps: tuple[Step, ...], like: Tensor) -> "View":
        view: View = _torch.wrapper(cls, like, share.device)
        view.share, view.steps = share, steps
        if like.is_conj() or like.is_neg():
            copy_sign_bits(view, like)
        return view


class Missing:
    def __get__(self, *_: Any) -> NoReturn:
        raise AttributeError


class Sharded(Spread):
    """A tensor that is a `Share`. On one rank, only what is offloaded needs to be."""

    __slotnames__: list[str] = []
    _shards_gradients = False
    on_gradient: Callable[[], None] | None = None
    """If set, it is called when a gradient arrives, and that stays this rank's own."""
    declared: type[nn.Parameter] | None = None
    """The subclass that the parameter had before it was sharded, and is still an instance of."""
    is_averaged = False
    """Under `DistributedDataParallel`: whether it is of a copy of the wrapper. Other copies' gradients stay apart."""
    # With these, torch.compile would look inside and apply DTensor's rules, and `Module.to` would drop the hooks.
    __tensor_flatten__ = __tensor_unflatten__ = Missing()  # type: ignore[assignment]

    def __new__(cls, share: Share) -> Self:
        kind: Any = cls
        if cls is Sharded and share.form.world.device_mesh:
            kind = OnMesh if visits_of(share.form.world) else Distributed
        introduce(kind)
        tensor: Self = _torch.wrapper(kind, share.form.like(share.held.dtype), share.device)
        tensor.share = share
        return tensor

    @property
    def _local_tensor(self) -> Tensor:
        return self.share.local

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        self.share = Share(local, self.share.form)

    def to_local(self, **_: Any) -> Tensor:
        return self.share.local

    def __create_write_items__(self, fqn: str, _object: Any) -> Any:
        """For `torch.distributed.checkpoint`, as are the next two."""
        if (form := self.share.form).is_partial:
            raise UsageError(f"{form.describe()} is a sum that the ranks have not finished. Save its `full_tensor()`.")
        return write_items(fqn, form.like(self.dtype), [box for box, _ in form.boxes()])

    def __create_chunk_list__(self) -> Any:
        return [item.tensor_data.chunk for item in self.__create_write_items__("", self)]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        by_offset = {tuple(x.start for x in box): own for box, own in self.share.form.boxes()}
        return self.share.local[by_offset[tuple(index.offset)]] if len(by_offset) > 1 else self.share.local

    @property
    def data(self) -> Tensor:
        return _torch.data_of(self)

    @data.setter
    @torch.compiler.disable
    def data(self, new: Tensor) -> None:
        """As in plain PyTorch, this tensor shares `new`'s values from now on, and earlier aliases keep the old."""
        Watcher.see_data(self, is_assigned=True)
        form, world = self.share.form, self.share.form.world
        if isinstance(new, View) and not new.steps:
            new = Sharded(new.share)
        if isinstance(new, View) and new.share.is_parameter and new.share is not self.share:
            raise UsageError(
                f"a view of {new.share.form.name} cannot become another tensor's memory once it is sharded. Tie the two"
                " before `compile`, or assign a clone."
            )
        if new.shape != self.shape:
            form = Form(tuple(new.shape), spread(new.shape, world), world, form.name)
        if not isinstance(new, Sharded) or new.share.form.world != world:
            given, new = new, shard(new, form)
            if type(given) in (Tensor, nn.Parameter):
                new.share.source = Source(given)
                if type(given) is Tensor and not (given.requires_grad or is_memory_shared(given)) and can_swap(given):
                    torch.utils.swap_tensors(given, View(new.share, (), new.share.like()))
        elif new.share.form != form:
            key = key_for([new.share], [new.share])
            if meet(world, f"laying out {new.share.form.describe()}", Errand.WRITE, key) is not None:
                new.share.move(form)
        _torch.set_data(self, new)
        ledger = Ledger.of(world)
        if self.share.tier and not (ledger and self.share.tier is ledger.host):
            new.share.put(self.share.tier, self.share.is_offloaded)
        if isinstance(self, nn.Parameter):
            self.share.is_parameter, new.share.is_parameter = False, True
        if ledger and new.share is not self.share:
            ledger.hand_over(self.share, new.share)
        self.share = new.share

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`torch.nn.utils.parametrize` assigns with it."""
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)  # type: ignore[no-any-return]
        self.data = args[0].detach()
        torch.autograd.graph.increment_version(self)
        return self

    def requires_grad_(self, mode: bool = True) -> "Sharded":
        if mode and self.is_leaf:
            self.shard_gradients()
        return super().requires_grad_(mode)  # type: ignore[return-value]

    def shard_gradients(self) -> None:
        """From now on, whatever computes a gradient for this leaf, it arrives with the leaf's form."""
        if not self._shards_gradients:
            self._shards_gradients, own = True, weakref.ref(self)
            _torch.prepend_hook(self, lambda grad: grad if grad is None else own()._arrived(grad))  # type: ignore[union-attr]

    def _arrived(self, gradient: Tensor) -> Tensor:
        if self.on_gradient:
            self.on_gradient()
        if self.on_gradient or (self.share.form.world.has_own_calls and not self.is_averaged):
            return gradient.full_tensor() if isinstance(gradient, Spread) else gradient
        if isinstance(gradient := shard_gradient(gradient, self.share.form), Sharded) and self.share.tier:
            gradient.share.put(self.share.tier, self.share.is_offloaded)
        return gradient


class OnMesh(Sharded):
    """A tensor on several ranks that has a `DTensor`'s attributes, and is none. An optimizer's step makes these."""

    to_local, device_mesh, placements = DTensor.to_local, DTensor.device_mesh, DTensor.placements  # type: ignore[assignment]

    @property
    def _spec(self) -> _torch.DTensorSpec:
        return self.share.form.spec(self.dtype)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """Gathered first if it lies on a stage or by an inner digit, which torch cannot be trusted to convert."""
        form = self.share.form
        if form.stage is None and len(form.boxes()) == 1 and not self.share.is_offloaded:
            return DTensor.redistribute(self, *args, **kwargs)  # type: ignore[arg-type]
        return DTensor.from_local(self.full_tensor(), form.world.device_mesh).redistribute(*args, **kwargs)


class Distributed(OnMesh, DTensor):  # type: ignore[misc, override]
    """A `DTensor` to whatever looks for one, such as `torch.distributed.checkpoint`."""


class _Slots(Tensor):
    """Gives a class the memory layout of `DTensor`, so that an object can change between the two."""

    __slots__ = DTensor.__slots__


class Disguised(OnMesh, _Slots):
    """What a `Distributed` tensor is while an optimizer steps it."""


@contextlib.contextmanager
def disguising(tensors: Iterable[Tensor | None]) -> Iterator[None]:
    """Meanwhile none of them is a `DTensor`, so code that has another formula for those keeps to one device's."""
    own = [x for x in tensors if isinstance(x, Distributed)]
    introduce(Disguised)
    for x in own:
        x.__class__ = _blend(Disguised, x.declared) if x.declared else Disguised  # type: ignore[assignment]
    try:
        yield
    finally:
        for x in own:
            x.__class__ = _blend(Distributed, x.declared) if x.declared else Distributed


def keep_class(old: Tensor, new: Tensor) -> None:
    """If `old` is of another's subclass of `nn.Parameter`, which an optimizer may look for, make `new` one too."""
    declared = old.declared if isinstance(old, Sharded) else None if is_ours(type(old)) else type(old)
    if declared and declared is not nn.Parameter and issubclass(declared, nn.Parameter):
        new.__class__ = _blend(type(new), declared) if isinstance(new, Sharded) else declared


@functools.cache
def _blend(kind: type[Sharded], declared: type[nn.Parameter]) -> Any:
    handler = inspect.getattr_static(declared, "__torch_function__")  # `DTensor` turns it off
    members = {"__module__": __name__, "declared": declared, "__torch_function__": handler}
    blend: Any = type(declared.__name__, (kind, declared), members)
    introduce(blend)
    return blend


def _check_assignment(target: Tensor, data: Tensor) -> None:
    """Torch would let it pass, and crash at the next read."""
    if isinstance(data, Spread) and not isinstance(target, Spread):
        raise UsageError(
            "a plain tensor cannot share the memory of a sharded one. Write `x.data = sharded.full_tensor()`, or"
            " `x.data.copy_(sharded)`."
        )


@functools.cache
def introduce(kind: type[Spread]) -> None:
    """Tell torch about a class before its first tensor is made. A process without any leaves torch as it is."""
    _torch.before_set_data(_check_assignment)
    teach_distributed_checkpoint(Spread)
    teach_safetensors(Spread)
    teach_torchscript(Spread)
    if issubclass(kind, Sharded):
        _torch.allow_foreach(kind)
    if issubclass(kind, DTensor):
        honour_dispatch(kind)


def shard(whole: Tensor, form: Form) -> Sharded:
    """A copy of the first rank's `whole`. A rank that is alone, or keeps its own values, gets a whole copy."""
    ledger = Ledger.of(form.world)
    with torch.no_grad():
        whole = whole.full_tensor() if isinstance(whole, Spread) else gathered(whole)
        own = whole.detach().clone(memory_format=torch.contiguous_format)
        is_alone = meet(form.world, f"writing to {form.describe()}", Errand.WRITE, 0) is None
        if is_alone or (keeps_own_values(form.world) and differ([own], form.world)):
            assert ledger is not None
            ledger.make_own(share := Share(own, form), own)
            return Sharded(share)
        first, loss = unified(own, form.world)
        share = Share(form.cut(first), form)
    share.loss = loss
    return named(share)


def named(share: Share) -> Sharded:
    """The tensor of a share that all ranks have just made together."""
    if ledger := Ledger.of(share.form.world):
        ledger.name([share])
    return Sharded(share)


def shard_gradient(gradient: Tensor, form: Form) -> Tensor:
    """Code outside the compiled graphs gives each rank a whole gradient, of its own rows or else of them all."""
    if isinstance(gradient, Sharded) or torch.is_grad_enabled():
        return gradient
    world = form.world
    if not world.has_own_rows or world.size == 1:
        return shard(as_dense(gradient), form)
    world.sync(f"reducing the gradient of {form.describe()}")
    share = (as_dense(gathered(gradient)) / world.size).to(world.device)
    total = converted(share, form.shape, (P,) * len(world.mesh), form.on_every_stage.layout, world.place)
    total = form.cut(total) if form.is_elsewhere else total
    return named(Share(total.to(gradient.device).contiguous(), form))


def gathered(x: Tensor) -> Tensor:
    """The whole of any tensor, outside autograd. The ranks must have synced."""
    if isinstance(x, Spread):
        return viewed(x.share.whole(), x)
    if isinstance(x, Gatherable):
        return x.plain()
    return full_tensor(x) if isinstance(x, DTensor) else x


def viewed(whole: Tensor, like: Spread) -> Tensor:
    """The part of `whole` that `like` is of its share."""
    return functools.reduce(lambda view, step: step(view), like.steps, whole)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Spread) -> Tensor:
        if x.share.is_interim:
            raise interim.refusal(x.share)
        if x.share.form.is_whole or (ledger := Ledger.of(x.share.form.world)) is None:
            return gathered(x).detach()
        shares = [x.share]
        (whole,), _ = ledger.read(shares, f"reading {x.share.form.describe()}", Errand.READ, key_for(shares, shares))
        return viewed(x.share.unpacked(whole.clone() if ledger.lends(whole) else whole), x).detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


def visits_of(world: World) -> Visits | None:
    return ledger.visits if (ledger := Ledger.of(world)) else None
