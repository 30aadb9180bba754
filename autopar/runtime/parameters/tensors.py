"""Tensors that are spread over the ranks, and yet give what a plain tensor gives, whatever is done to them.

Elementwise operators on like layouts run on each rank's part. Reductions of all elements exchange one number. A view
remembers how it was taken. Everything else gathers its operands, runs whole, and gives a plain tensor; what it writes
to is cut up again, and each element gets its value from the first rank that writes it.
"""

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
from autopar._torch.subclasses import can_swap, honour_dispatch, is_loading_state_dict, is_memory_shared
from autopar.codegen.collectives import converted
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.ir.layout import OnStage, P, Shard, is_even, replicated, stored
from autopar.runtime.gatherable import Gatherable
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.collectives import check_collective, is_uniform, unified
from autopar.runtime.parameters.history import history_after, sync_over
from autopar.runtime.parameters.operators import Facts, Kind, facts_of
from autopar.runtime.parameters.overwrites import Rereads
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
        """The whole tensor, on every rank. Gradients flow back through it."""
        return _Whole.apply(self)  # type: ignore[no-any-return]

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it could not reach the shards."""
        array = super().numpy(force=force).copy()
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the whole tensor. It waits in the CPU's memory, as a pickler keeps all that it has seen."""
        return self.plain("cpu").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(result, self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return result

    def data_ptr(self) -> int:
        """Equal where plain tensors' would be, for code that looks for ties. It is too large to be an address."""
        return (id(self.share) << 64) + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> NoReturn:
        raise UsageError(
            "this tensor is sharded over the ranks, and has no one block of memory to write to a file or share. Call"
            " `.full_tensor()` on every rank first, or use the compiled model's `save_pretrained`."
        )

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
        elif new.share.form is not form and new.share.form != form:
            _sync(world, "laying out", [new])
            new.share.move(form)
        _torch.set_data(self, new)
        if self.share.tier:
            new.share.put(self.share.tier, self.share.is_offloaded)
        if isinstance(self, nn.Parameter):
            self.share.is_parameter, new.share.is_parameter = False, True
        self.share = new.share

    def requires_grad_(self, mode: bool = True) -> "Sharded":
        if mode and self.is_leaf:
            self.shard_gradients()
        return super().requires_grad_(mode)  # type: ignore[return-value]

    def shard_gradients(self) -> None:
        """From now on, whatever computes a gradient for this leaf, it arrives with the leaf's form."""
        if not self._shards_gradients:
            self._shards_gradients, own = True, weakref.ref(self)
            _torch.prepend_hook(self, lambda grad: grad if grad is None else _placed(grad, own().share))  # type: ignore[union-attr]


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
    if issubclass(kind, Sharded):
        _torch.allow_foreach(kind)
    if issubclass(kind, DTensor):
        honour_dispatch(kind)


def shard(whole: Tensor, form: Form) -> Sharded:
    """A copy of the first rank's `whole`."""
    form.world.sync(f"writing to {form.describe()}")
    with torch.no_grad():
        first, loss = unified(gathered(whole).detach().clone(), form.world)
        share = Share(form.cut(first), form)
    share.loss = loss
    return Sharded(share)


def _placed(gradient: Tensor, like: Share) -> Tensor:
    if isinstance(gradient := shard_gradient(gradient, like.form), Sharded) and like.tier:
        gradient.share.put(like.tier, like.is_offloaded)
    return gradient


def shard_gradient(gradient: Tensor, form: Form) -> Tensor:
    """Code outside the compiled graphs gives each rank a whole gradient, of its own rows or else of them all."""
    if isinstance(gradient, Sharded) or torch.is_grad_enabled():
        return gradient
    world = form.world
    if not world.has_own_rows or world.size == 1:
        return shard(gradient.to_dense(), form)
    world.sync(f"reducing the gradient of {form.describe()}")
    share = (gathered(gradient).to_dense() / world.size).to(world.device)
    total = converted(share, form.shape, (P,) * len(world.mesh), form.on_every_stage.layout, world.place)
    total = form.cut(total) if form.is_elsewhere else total
    return Sharded(Share(total.to(gradient.device).contiguous(), form))


def gathered(x: Tensor) -> Tensor:
    """The whole of any tensor, outside autograd. The ranks must have synced."""
    if isinstance(x, Spread):
        return _viewed(x.share.whole(), x)
    return x.full_tensor() if isinstance(x, DTensor) else x


def _viewed(whole: Tensor, like: Spread) -> Tensor:
    """The part of `whole` that `like` is of its share."""
    return functools.reduce(lambda view, step: step(view), like.steps, whole)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Spread) -> Tensor:
        if not x.share.form.is_whole:
            _sync(x.share.form.world, "gathering", [x])
        return gathered(x).detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    facts = facts_of(op)
    if facts.kind in (Kind.ALIAS, Kind.VIEW):
        return _view(op, facts, args[0], args[1:], kwargs)
    if facts.kind is Kind.RESHAPING:
        raise UsageError(f"{op} would change a sharded tensor's shape or memory in place. Assign to `.data` instead.")
    tensors = _tensors(args, kwargs)
    world = next(x for x in tensors if isinstance(x, Spread)).share.form.world
    if world.control_group and world.control_group.mirror and not _torch.is_in_backward():
        with world.mirrored(f"running {op}", lambda: ("operator", str(op), (args, kwargs))) as results:
            results.append(_run(op, facts, args, kwargs, tensors, world))
        return results[0]
    return _run(op, facts, args, kwargs, tensors, world)


def _run(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    if facts.kind is Kind.FACTORY:
        return _made_like(op, args[0], args[1:], kwargs)
    partial = [x.share for x in tensors if isinstance(x, Spread) and x.share.form.is_partial]
    if partial and not (facts.is_linear and len(partial) == len(tensors) == len(args) and _common_form(tensors, False)):
        _sync(world, "finishing the sum of", tensors)
        finish_sums(list(dict.fromkeys(partial)))
    result = NotImplemented
    if facts.kind is Kind.ELEMENTWISE:
        result = _on_shards(op, facts, args, kwargs, tensors, world)
        if result is not NotImplemented and world.control_group and not _torch.is_in_backward():
            _record(facts, args, kwargs, tensors, result)
    elif facts.kind is Kind.REDUCTION:
        result = _reduced(op, args, kwargs, world)
    if result is not NotImplemented:
        return result
    if facts.is_foreach and len(args[0]) > 1:
        return _one_by_one(op, args, kwargs)
    return _on_wholes(op, facts, args, kwargs, tensors, world)


def _record(facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], result: Any) -> None:
    """Give what an elementwise operator has written or made its history."""
    targets = _tensors([kwargs.get("out", args[0]) if facts.written else result], {})
    read = tensors[len(targets) :] if facts.overwrites else tensors
    history = history_after(facts.tag, (*args, *kwargs.values()), [x.share for x in read if isinstance(x, Sharded)])
    for x in targets:
        if isinstance(x, Sharded):
            x.share.history = history


def _view(op: Any, facts: Facts, x: Spread, rest: Any, kwargs: Any) -> Any:
    if facts.kind is Kind.ALIAS:
        return View(x.share, x.steps, x) if isinstance(x, View) else type(x)(x.share)

    def taken(whole: Tensor, index: int | None = None) -> Any:
        return op(whole, *rest, **kwargs) if index is None else op(whole, *rest, **kwargs)[index]

    found = taken(_viewed(x.share.like(), x))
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
        _sync(world, "looking for infinities in", tensors)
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
    named = _torch.named_arguments(op, args, kwargs) if facts.written else {}
    written = [x.share for x in _tensors([named[name] for name in facts.written], {}) if isinstance(x, Sharded)]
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
    named = _torch.named_arguments(op, args, kwargs)
    tensors, order = args[0] if isinstance(args[0], list) else args[:1], named.get("ord")
    takes_empty = op is aten.sum.default or (order is not None and order < torch.inf)
    if named.get("dim") is not None or named.get("keepdim") or (order is not None and order <= 0):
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
    if groups := {key: indices for key, indices in groups.items() if 0 in key[0]}:
        _sync(world, f"running {op} on", tensors)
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

    def item(argument: Any, index: int) -> Any:
        is_list = isinstance(argument, list) or (isinstance(argument, Tensor) and argument.shape == (len(args[0]),))
        return argument[index : index + 1] if is_list else argument

    results = [op(*(item(argument, index) for argument in args), **kwargs) for index in range(len(args[0]))]
    return None if results[0] is None else [result[0] for result in results]


def _on_wholes(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    named = _torch.named_arguments(op, args, kwargs) if facts.written else {}
    written = [x for x in _tensors([named[name] for name in facts.written], {}) if isinstance(x, Spread)]
    shares, targets = _shares(tensors), _shares(written)
    is_collective = op.namespace == "c10d"
    may_differ = is_collective or facts.is_random or not all(isinstance(x, Spread) for x in tensors)
    are_parts_own = False
    if (written and may_differ) or not all(share.form.is_whole for share in shares) or View in map(type, written):
        _refuse_ddp()
        read = _shares(tensors[1:] if facts.overwrites and isinstance(args[0], Sharded) else tensors)
        read = [share for share in read if not (is_collective and share.form.is_whole)]
        parts = hash(tuple(number for x in written for number in (x.storage_offset(), *x.shape, *x.stride())))
        are_parts_own = sync_over(world, f"running {op} on", shares, read, parts)[0].differs
    if is_collective:
        check_collective(op, named, shares, targets, world)
    wholes = {share: share.whole() for share in shares}
    given = {id(x): _viewed(wholes[x.share], x) if isinstance(x, Spread) else gathered(x) for x in tensors}
    plain_args, plain_kwargs = map_tensors((args, kwargs), lambda x: given[id(x)])
    results = op(*plain_args, **plain_kwargs)
    if is_collective:
        dist.Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
    for share, new in ((share, wholes[share]) for share in targets):
        if new.shape != share.like().shape:
            raise UsageError(f"{op} would change a sharded tensor's shape. Assign to `.data` instead.")
        if is_collective and share.form.is_whole and not is_uniform(op):  # each keeps its own, until they agree again
            share.history, share.loss = world.rank, None
        elif are_parts_own and not is_collective:
            marks = torch.zeros_like(new, dtype=torch.bool)
            for x in (x for x in written if x.share is share):
                _viewed(marks, x).fill_(True)
            new, share.history, share.loss = merged(new, marks, world), 0, MERGED
        elif may_differ:
            (new, share.loss), share.history = unified(new, share.form.world), 0
        else:
            share.history = history_after(facts.tag, (*args, *kwargs.values()), shares)
        _write(share, new)
    originals = {id(given[id(x)]): x for x in written}
    return map_tensors(results, lambda x: originals.get(id(x), x))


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


def _sync(world: World, doing: str, tensors: Sequence[Tensor]) -> None:
    sync_over(world, doing, shares := _shares(tensors), shares)


def _refuse_ddp() -> None:
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_qualname == "DistributedDataParallel.__init__":
            raise UsageError(NO_DDP)


NO_DDP = (
    "a compiled model reduces its own gradients, so remove the line that wraps it in DistributedDataParallel."
    " If a framework has it, use `autopar.huggingface.adapt(YourTrainer)`, `autopar.huggingface.Accelerator` or"
    " `Trainer(strategy=autopar.lightning.Strategy())`."
)
