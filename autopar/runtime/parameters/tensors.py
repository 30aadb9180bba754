"""Tensors that are spread over the ranks, and yet give what a plain tensor gives, whatever is done to them.

Elementwise operators on like layouts run on each rank's part. Reductions of all elements exchange one number. A view
remembers how it was taken. Everything else gathers its operands, runs whole, and gives a plain tensor; what it writes
to is cut up again, and each element gets its value from the first rank that writes it. A rank may do any of this by
itself, as ledger.py describes.
"""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar._torch import saving
from autopar._torch.subclasses import can_swap, honour_dispatch, is_loading_state_dict, is_memory_shared
from autopar.codegen.collectives import converted
from autopar.distributed.deputy import Errand
from autopar.distributed.whereabouts import line_number
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.lowerings.sparse import as_dense
from autopar.ir.layout import OnStage, P, Shard, is_even, replicated, stored
from autopar.runtime.gatherable import Gatherable
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters import interim
from autopar.runtime.parameters.collectives import check_collective, is_uniform, unified
from autopar.runtime.parameters.history import Call
from autopar.runtime.parameters.ledger import Ledger, Visits, key_for, meet
from autopar.runtime.parameters.operators import Facts, Kind, column_of, facts_of
from autopar.runtime.parameters.overwrites import Rereads
from autopar.runtime.parameters.saving import NoStorage, teach_safetensors, teach_torchscript
from autopar.runtime.parameters.shards import MERGED, Form, Share, finish_sums, merged, spread
from autopar.runtime.parameters.sources import Source
from autopar.runtime.parameters.streaming import in_pieces

aten = torch.ops.aten

Step = Callable[[Tensor], Tensor]


class Spread(Gatherable):
    """A sharded tensor or a view of one."""

    share: Share
    steps: tuple[Step, ...] = ()
    """The views that lead from the whole of the share to this tensor."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})

    def full_tensor(self, **_: Any) -> Tensor:
        """The whole tensor. Gradients flow back through it."""
        return _Whole.apply(self)  # type: ignore[no-any-return]

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it could not reach the shards."""
        array = super().numpy(force=force).copy()
        array.flags.writeable = False
        return array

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
            return nn.Parameter(result, self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return result

    def data_ptr(self) -> int:
        """Equal where plain tensors' would be, for code that looks for ties. It is too large to be an address."""
        return (id(self.share) << 64) + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> Any:
        return NoStorage(id(self.share) << 64, self.share.like().nbytes, self.device)

    storage = untyped_storage

    def plain(self, device: str | None = None) -> Tensor:
        whole = self.detach().full_tensor().to(device or self.device)  # type: ignore[attr-defined]
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(whole, self.requires_grad) if is_parameter else whole.requires_grad_(self.requires_grad)


class View(Spread):
    def __new__(cls, share: Share, steps: tuple[Step, ...], like: Tensor) -> "View":
        view: View = _torch.wrapper(cls, like, share.device)
        view.share, view.steps = share, steps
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
    # With these, torch.compile would look inside and apply DTensor's rules, and `Module.to` would drop the hooks.
    __tensor_flatten__ = __tensor_unflatten__ = Missing()  # type: ignore[assignment]

    def __new__(cls, share: Share) -> Self:
        introduce(kind := Distributed if share.form.world.device_mesh else Sharded)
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
        return _torch.write_items(fqn, self.share.form.like(self.dtype))

    def __create_chunk_list__(self) -> Any:
        return [item.tensor_data.chunk for item in self.__create_write_items__("", self)]

    def __get_tensor_shard__(self, _index: Any) -> Tensor:
        return self.share.local

    @property
    def data(self) -> Tensor:
        Rereads.see_data(self)
        return _torch.data_of(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """As in plain PyTorch, this tensor shares `new`'s values from now on, and earlier aliases keep the old."""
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
        elif new.share.form != form and _meet(world, "laying out", Errand.WRITE, [new]):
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
            return gradient.full_tensor() if isinstance(gradient, Spread) else gradient
        if isinstance(gradient := shard_gradient(gradient, self.share.form), Sharded) and self.share.tier:
            gradient.share.put(self.share.tier, self.share.is_offloaded)
        return gradient


class Distributed(Sharded, DTensor):
    """A `DTensor` to whatever looks for one, such as `torch.distributed.checkpoint`."""

    to_local = DTensor.to_local  # type: ignore[assignment]

    @property
    def _spec(self) -> _torch.DTensorSpec:  # type: ignore[override]
        return self.share.form.spec(self.dtype)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:  # type: ignore[override]
        """torch knows no pipeline stages, so a tensor that lies on one is first sent to all."""
        if self.share.form.stage is None and not self.share.is_offloaded:
            return super().redistribute(*args, **kwargs)
        form = self.share.form.on_every_stage
        return Distributed(Share(form.cut(self.full_tensor().detach()), form)).redistribute(*args, **kwargs)

    def __create_write_items__(self, fqn: str, _object: Any) -> Any:
        return [] if self.share.form.is_elsewhere else DTensor.__create_write_items__(own := self._own(), fqn, own)

    def __create_chunk_list__(self) -> Any:
        return [] if self.share.form.is_elsewhere else DTensor.__create_chunk_list__(self._own())

    def _own(self) -> "Distributed":
        """As its stage's ranks see it."""
        return Distributed(Share(self.share.held, self.share.form.on_every_stage))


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
    teach_safetensors(Spread)
    teach_torchscript(Spread)
    if issubclass(kind, Sharded):
        _torch.allow_foreach(kind)
    if issubclass(kind, DTensor):
        honour_dispatch(kind)


def shard(whole: Tensor, form: Form) -> Sharded:
    """A copy of the first rank's `whole`. If this rank is alone, a copy of its own, which stays whole."""
    ledger = Ledger.of(form.world)
    with torch.no_grad():
        whole = whole.full_tensor() if isinstance(whole, Spread | DTensor) else whole
        own = whole.detach().clone(memory_format=torch.contiguous_format)
        if meet(form.world, f"writing to {form.describe()}", Errand.WRITE, 0) is None:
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
    return x.full_tensor() if isinstance(x, DTensor) else x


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


def _dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    facts = facts_of(op)
    if facts.is_composite and torch.is_inference_mode_enabled():  # otherwise autograd has taken it apart
        return op.decompose(*args, **kwargs)
    if facts.kind in (Kind.ALIAS, Kind.VIEW):
        if torch.is_inference_mode_enabled() and not args[0].is_inference():  # a view is of its base's kind
            with torch.inference_mode(False), torch.no_grad():
                return _view(op, facts, args[0], args[1:], kwargs)
        return _view(op, facts, args[0], args[1:], kwargs)
    if facts.kind is Kind.RESHAPING:
        visits = isinstance(args[0], Spread) and _visits(args[0].share.form.world)
        if visits and visits.reshape(op, args[0], args[1:], kwargs):
            return args[0]
        raise UsageError(f"{op} would change a sharded tensor's shape or memory in place. Assign to `.data` instead.")
    tensors = _tensors(args, kwargs)
    world = next(x for x in tensors if isinstance(x, Spread)).share.form.world
    if early := [x.share for x in tensors if isinstance(x, Spread) and x.share.is_interim]:
        interim.check_operator(op, facts, early, len(tensors))
    is_repeated = facts.written or facts.kind is Kind.ELEMENTWISE  # by ranks that have no batches left
    if is_repeated and world.control_group and world.control_group.mirror and not _torch.is_in_backward():
        with world.mirrored(f"running {op}", lambda: ("operator", str(op), (args, kwargs))) as results:
            results.append(_run(op, facts, args, kwargs, tensors, world))
        return results[0]
    return _run(op, facts, args, kwargs, tensors, world)


def _run(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    if facts.kind is Kind.FACTORY:
        return _made_like(op, args[0], args[1:], kwargs)
    if visits := _visits(world):
        call = op, facts, args, kwargs, tensors, _written(op, facts, args, kwargs)
        if (result := visits.run(*call)) is not NotImplemented:
            return result
    partial = [x.share for x in tensors if isinstance(x, Spread) and x.share.form.is_partial]
    if partial and not (facts.is_linear and len(partial) == len(tensors) == len(args) and _common_form(tensors, False)):
        if not _meet(world, "finishing the sum of", Errand.WRITE if facts.written else Errand.READ, tensors):
            is_list = facts.is_foreach and len(args[0]) > 1
            return _one_by_one(op, args, kwargs) if is_list else _on_wholes(op, facts, args, kwargs, tensors, world)
        finish_sums(list(dict.fromkeys(partial)))
    result = NotImplemented
    if facts.kind is Kind.ELEMENTWISE:
        result = _elementwise(op, facts, args, kwargs, tensors, world)
    elif facts.kind is Kind.REDUCTION:
        result = _reduced(op, args, kwargs, world)
    if result is not NotImplemented:
        return result
    if facts.is_foreach and len(args[0]) > 1:
        return _one_by_one(op, args, kwargs)
    if visits and (result := visits.run_instead_of_gathering(*call)) is not NotImplemented:
        return result
    return _on_wholes(op, facts, args, kwargs, tensors, world)


def _visits(world: World) -> Visits | None:
    return ledger.visits if (ledger := Ledger.of(world)) else None


def _elementwise(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    """Run an operator on this rank's parts, if their forms allow it, and give the results their identities."""
    if (ledger := Ledger.of(world)) is None:
        return _on_shards(op, facts, args, kwargs, tensors, world)
    written = _written(op, facts, args, kwargs)
    if not written and ledger.is_aside:
        return NotImplemented
    ledger.await_readers(shares := [x.share for x in written if isinstance(x, Sharded)], facts.tag)
    with ledger.parts.changing(shares):
        if (result := _on_shards(op, facts, args, kwargs, tensors, world)) is NotImplemented:
            return result
        targets, line = written or _tensors([result], {}), None if ledger.is_in_step else line_number()
        identities = ledger.history.of_elementwise(Call(op, facts, args, kwargs, _share_of), tensors, targets, line)
        pairs = [(x.share, identity) for x, identity in zip(targets, identities, strict=True) if isinstance(x, Sharded)]
        for share, identity in pairs:
            share.identity = identity
        ledger.parts.add(share for share, _ in pairs)
    return result


def _share_of(x: Tensor) -> Share | None:
    return x.share if isinstance(x, Sharded) else None


def _written(op: Any, facts: Facts, args: Any, kwargs: Any) -> list[Tensor]:
    if facts.written in ((), ("self",)):
        return _tensors(args[: len(facts.written)], {})
    by_name = _torch.named_arguments(op, args, kwargs)
    return _tensors([by_name[name] for name in facts.written], {})


def _view(op: Any, facts: Facts, x: Spread, rest: Any, kwargs: Any) -> Any:
    if facts.kind is Kind.ALIAS:
        return View(x.share, x.steps, x) if isinstance(x, View) else type(x)(x.share)

    def taken(whole: Tensor, index: int | None = None) -> Any:
        return op(whole, *rest, **kwargs) if index is None else op(whole, *rest, **kwargs)[index]

    found = taken(viewed(x.share.like(), x))
    if isinstance(found, Tensor):
        return View(x.share, (*x.steps, taken), found)
    return [View(x.share, (*x.steps, functools.partial(taken, index=i)), like) for i, like in enumerate(found)]


def _made_like(op: Any, x: Spread, rest: Any, kwargs: Any) -> Tensor:
    """Autograd makes a gradient's buffer so, and that must be sharded like the gradient."""
    if op is aten.new_empty_strided.default and isinstance(x, Sharded) and tuple(rest[0]) == x.shape:
        if isinstance(held := x.share.held, Slab):
            return Sharded(replace(x.share, held=held.tier.allocate(held.shape, kwargs.get("dtype") or held.dtype)))
        return Sharded(replace(x.share, held=held.new_empty(held.shape, **kwargs)))
    return op(torch.empty(0, dtype=x.dtype, device=x.device), *rest, **kwargs)  # type: ignore[no-any-return]


def _common_form(tensors: Sequence[Tensor], allows_scalars: bool) -> Form | None:
    form = None
    for x in tensors:
        if isinstance(x, Sharded):
            form = form or x.share.form
            if x.share.form is not form and x.share.form != form:
                return None
        elif x.ndim or not allows_scalars or isinstance(x, Spread | DTensor):
            return None
    return form


def _on_shards(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    """Where the ranks have their own rows, a plain scalar may differ between them, and a new result would mix those."""
    allows_scalars = bool(facts.written) or not world.has_own_rows
    tier = next((x.share.tier for x in tensors if isinstance(x, Sharded) and x.share.tier), None)
    is_streamed = tier and (not facts.written or any(isinstance(x, Sharded) and x.share.is_offloaded for x in tensors))
    if is_streamed and op is not _UNSCALE and facts.is_foreach and len(args[0]) > 1:
        return NotImplemented
    if facts.is_foreach:
        lists = [item for item in args if isinstance(item, list) and item and isinstance(item[0], Tensor)]
        shared = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor) and op is not _UNSCALE]
        columns = [[*column, *shared] for column in zip(*lists, strict=True)]
        forms = [_common_form(column, allows_scalars) for column in columns]
        if any(
            form is None and any(isinstance(x, Spread) for x in xs) for form, xs in zip(forms, columns, strict=True)
        ):
            return NotImplemented
    else:
        forms = [_common_form(tensors, allows_scalars)]
        target = kwargs.get("out", args[0]) if facts.written else None
        if forms[0] is None or not isinstance(target, Sharded | None):
            return NotImplemented
    if tier and is_streamed and op is not _UNSCALE:
        return _streamed(op, facts, args, kwargs, tensors, tier)
    results: Any = None
    if is_streamed:
        _unscale_each(*args)
    else:
        local_args, local_kwargs = map_tensors((args, kwargs), lambda x: x.share.local if isinstance(x, Sharded) else x)
        results = op(*local_args, **local_kwargs)
    if op is _UNSCALE and world.size > 1:
        world.sync("looking for infinities in the gradients")
        found = converted(
            args[1].to(world.device), tuple(args[1].shape), (P,) * len(world.mesh), replicated(world.mesh), world.place
        )
        args[1].copy_(found.clamp(max=1))
    if facts.written:
        return None if results is None else kwargs.get("out", args[0])
    if facts.is_foreach:
        return [x if form is None else Sharded(Share(x, form)) for x, form in zip(results, forms, strict=True)]
    assert forms[0] is not None
    form = forms[0]
    return map_tensors(results, lambda x: Sharded(Share(x.contiguous(), form)))


_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default


def _streamed(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], tier: Tier) -> Any:
    """On tensors of one form and scalars. New results are offloaded."""
    if kwargs.get("device") not in (None, tier.device):
        return NotImplemented
    written = [x.share for x in _written(op, facts, args, kwargs) if isinstance(x, Sharded)]
    shares = list(dict.fromkeys(x.share for x in tensors if isinstance(x, Sharded)))
    scalars = {id(x): x.cpu() for x in tensors if not isinstance(x, Sharded)}
    on_host = kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {})
    slabs: list[Slab] = []

    def on_piece(parts: Sequence[Tensor]) -> Any:
        own = dict(zip(shares, parts, strict=True))
        given = map_tensors((args, on_host), lambda x: own[x.share] if isinstance(x, Sharded) else scalars[id(x)])
        return op(*given[0], **given[1])

    for start, stop, parts in in_pieces(shares, written):
        results = on_piece(parts)
        made = [] if facts.written else _tensors([results], {})
        slabs = slabs or [tier.allocate(tuple(shares[0].held.shape), x.dtype) for x in made]
        for slab, part in zip(slabs, made, strict=True):
            slab.flat(start, stop).copy_(part)
    if facts.written:
        return None if results is None else kwargs.get("out", args[0])
    return map_tensors(results, lambda _: Sharded(Share(slabs.pop(0), shares[0].form, tier)))


def _unscale_each(gradients: Sequence[Tensor], found: Tensor, scale: Tensor) -> None:
    flag, inverse = found.cpu(), scale.cpu()
    for x in gradients:
        if isinstance(x, Sharded):
            for _, _, parts in in_pieces([x.share], [x.share]):
                _UNSCALE(parts, flag, inverse)
        else:
            _UNSCALE([x], found, scale)
    found.copy_(torch.maximum(found, flag.to(found.device)))


def _reduced(op: Any, args: Any, kwargs: Any, world: World) -> Any:
    """A norm of the ranks' norms is the whole tensor's, and so on. One exchange serves all tensors of a list."""
    by_name = _torch.named_arguments(op, args, kwargs)
    tensors, order = args[0] if isinstance(args[0], list) else args[:1], by_name.get("ord")
    takes_empty = op is aten.sum.default or (order is not None and order < torch.inf)
    if by_name.get("dim") is not None or by_name.get("keepdim") or (order is not None and order <= 0):
        return NotImplemented
    if not all(isinstance(x, Sharded) and x.share.form.world == world for x in tensors):
        return NotImplemented
    if not takes_empty and not all(is_even(x.share.form.layout, x.shape, world.mesh) for x in tensors):
        return NotImplemented

    def on_parts(given: Sequence[Tensor]) -> list[Tensor]:
        parts = list(map(_torch.local_of, given))
        return list(op(parts, *args[1:], **kwargs)) if isinstance(args[0], list) else [op(*parts, *args[1:], **kwargs)]

    is_offloaded = any(x.share.is_offloaded for x in tensors)
    found = [on_parts([x])[0].to(x.device) for x in tensors] if is_offloaded else on_parts(tensors)
    groups: dict[Any, list[int]] = {}
    for index, x in enumerate(tensors):
        dims = tuple(0 if isinstance(placement, Shard | OnStage) else None for placement in x.share.form.layout)
        groups.setdefault((dims, found[index].dtype), []).append(index)
    groups = {key: indices for key, indices in groups.items() if 0 in key[0]}
    if groups and not _meet(world, f"running {op}{'' if order is None else f' {order}'} on", Errand.READ, tensors):
        return NotImplemented
    for (dims, _), indices in groups.items():
        count = functools.reduce(int.__mul__, (size for size, dim in zip(world.mesh, dims, strict=True) if dim == 0))
        own = torch.stack([found[index] for index in indices])[None]
        table = Share(own, Form((count, len(indices)), stored(dims, world.mesh), world)).whole()
        totals = [op(table)] if order is None else torch.linalg.vector_norm(table, order, dim=0).unbind()
        for index, total in zip(indices, totals, strict=True):
            found[index] = total.to(own.dtype, copy=True)
    return found if isinstance(args[0], list) else found[0]


def _one_by_one(op: Any, args: Any, kwargs: Any) -> Any:
    """So that only one tensor of each list is whole at a time."""
    results = [op(*(column_of(argument, index) for argument in args), **kwargs) for index in range(len(args[0]))]
    return None if results[0] is None else [result[0] for result in results]


def _on_wholes(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    """Gather the operands, run the operator, and write back what it has changed."""
    written = [x for x in _written(op, facts, args, kwargs) if isinstance(x, Spread)]
    shares, targets, ledger = _shares(tensors), _shares(written), Ledger.of(world)
    if op.namespace == "c10d":
        return _collective(op, args, kwargs, tensors, written, world)
    may_differ = facts.is_random or not all(isinstance(x, Spread) for x in tensors)
    read = _shares(tensors[1:] if facts.overwrites and isinstance(args[0], Sharded) else tensors)
    is_shared = (written and may_differ) or not all(x.form.is_whole for x in shares) or View in map(type, written)
    is_together = are_parts_own = False
    if ledger and is_shared:
        _refuse_ddp()
        what, errand = f"running {op} on {shares[0].form.describe()}", Errand.WRITE if written else Errand.READ
        parts = hash(tuple(number for x in written for number in (x.storage_offset(), *x.shape, *x.stride())))
        found, columns = ledger.read(shares, what, errand, key_for(shares, read), parts)
        is_together, are_parts_own = columns is not None, bool(columns and columns[0].differs)
        found = [x.clone() if written and ledger.lends(x) else x for x in found]
        found = [share.unpacked(x) for share, x in zip(shares, found, strict=True)]
    else:
        found = [share.whole() for share in shares]
    wholes = dict(zip(shares, found, strict=True))
    results = _call_on(wholes, op, args, kwargs, tensors, written)
    with ledger.overwriting(targets, is_together) if ledger and targets else contextlib.nullcontext():
        history = ledger.history.checksum(facts, args, kwargs, read) if ledger and targets else 0
        for index, share in enumerate(targets):
            new = wholes[share]
            if ledger and not is_together:
                is_own = facts.is_random or any(x.ndim for x in tensors if not isinstance(x, Spread))
                _write_alone(share, new, ledger, None if is_own else hash((history, index)))
                continue
            if are_parts_own:
                marks = torch.zeros_like(new, dtype=torch.bool)
                for x in (x for x in written if x.share is share):
                    viewed(marks, x).fill_(True)
                new, share.loss = merged(new, marks, world), MERGED
            elif may_differ:
                new, share.loss = unified(new, share.form.world)
            _write(share, new)
        if ledger and is_together and targets:
            ledger.name(targets)
    return results


def _call_on(
    wholes: dict[Share, Tensor], op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], written: Sequence[Spread]
) -> Any:
    """Run an operator on the whole tensors. In place of one that it has written, it returns the sharded one."""
    given = {id(x): viewed(wholes[x.share], x) if isinstance(x, Spread) else gathered(x) for x in tensors}
    plain_args, plain_kwargs = map_tensors((args, kwargs), lambda x: given[id(x)])
    results = op(*plain_args, **plain_kwargs)
    if any(wholes[x.share].shape != x.share.like().shape for x in written):
        raise UsageError(f"{op} would change a sharded tensor's shape. Assign to `.data` instead.")
    originals = {id(given[id(x)]): x for x in written}
    return map_tensors(results, lambda x: originals.get(id(x), x))


def _collective(op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], written: list[Spread], world: World) -> Any:
    """One of the script's own, such as `dist.broadcast(p, 0)`. Each rank brings the values that it would read."""
    _refuse_ddp()
    shares, targets, ledger = _shares(tensors), _shares(written), Ledger.of(world)
    with ledger.unsettled() if ledger else contextlib.nullcontext():
        (keys,) = world.sync(f"running {op} on {shares[0].form.describe()}", key_for(shares, shares))
        check_collective(op, _torch.named_arguments(op, args, kwargs), shares, targets, world)
        if ledger and keys.differs:
            found = world.together(lambda: [x.unpacked(ledger.parts.whole(x).to(x.device)) for x in shares])
        else:
            found = [share.whole() for share in shares]
        wholes = dict(zip(shares, found, strict=True))
        results = _call_on(wholes, op, args, kwargs, tensors, written)
        dist.Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
        for share in targets:
            if ledger and share.form.is_whole and not is_uniform(op):  # each keeps its own, until they agree again
                share.loss = None
                _write_alone(share, wholes[share], ledger, None)
                continue
            new, share.loss = unified(wholes[share], share.form.world)
            if ledger and keys.differs:
                ledger.lay_out_alike(share)
            _write(share, new)
            if ledger:
                ledger.name([share])
    return results


def _write_alone(share: Share, whole: Tensor, ledger: Ledger, history: int | None) -> None:
    if share.codec and not is_loading_state_dict():
        raise UsageError(f"{share.form.name} is quantized, so one rank cannot change it alone")
    ledger.make_own(share, share.codec.encode(whole) if share.codec else whole, history)


def _write(share: Share, whole: Tensor) -> None:
    """A quantized weight that changes turns dense, as rounding it again would lose most of a small change.

    Only weights that are loaded are quantized anew.
    """
    if share.source:
        share.source.is_stale = True
    if share.codec is None or is_loading_state_dict():
        share.fill(whole)
    elif not torch.equal(whole, share.whole()):
        tensors = list((share.packed_tensors or {}).values())
        share.expand(whole)
        for tensor in tensors:
            tensor.__class__ = Distributed if share.form.world.device_mesh else Sharded


def _shares(tensors: Sequence[Tensor]) -> list[Share]:
    return list(dict.fromkeys(x.share for x in tensors if isinstance(x, Spread)))


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    flat = (x for item in (*args, *kwargs.values()) for x in (item if isinstance(item, list | tuple) else (item,)))
    return [x for item in flat for x in (item if isinstance(item, list) else (item,)) if isinstance(x, Tensor)]


def _meet(world: World, doing: str, errand: Errand, tensors: Sequence[Tensor]) -> bool:
    """Whether all ranks have come to do this to the same tensors."""
    shares = _shares(tensors)
    return meet(world, f"{doing} {shares[0].form.describe()}", errand, key_for(shares, shares)) is not None


def _refuse_ddp() -> None:
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_qualname == "DistributedDataParallel.__init__" and frame.f_globals is _TORCHS_DDP:
            raise UsageError(NO_DDP)


_TORCHS_DDP = vars(nn.parallel.distributed)
NO_DDP = (
    "a compiled model reduces its own gradients, so remove the line that wraps it in DistributedDataParallel."
    " If a framework has it, use `autopar.huggingface.adapt(YourTrainer)`, `autopar.huggingface.Accelerator` or"
    " `Trainer(strategy=autopar.lightning.Strategy())`."
)
