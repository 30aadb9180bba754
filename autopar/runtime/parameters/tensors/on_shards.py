"""Operators that each rank runs on its own part: elementwise ones, and reductions of all elements."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.codegen.collectives import converted
from autopar.distributed.deputy import Errand
from autopar.distributed.whereabouts import line_number
from autopar.distributed.world import World
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.ir.layout import OnStage, P, Shard, is_even, replicated, stored
from autopar.runtime.offload.tier import Slab, Tier
from autopar.runtime.parameters.history import Call
from autopar.runtime.parameters.ledger import Ledger
from autopar.runtime.parameters.operators import Facts
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.streaming import in_pieces
from autopar.runtime.parameters.tensors.classes import Sharded, Spread
from autopar.runtime.parameters.tensors.operands import meet_for, operands, written_by

aten = torch.ops.aten


def elementwise(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    """Run an operator on this rank's parts, if their forms allow it, and give the results their identities."""
    if (ledger := Ledger.of(world)) is None:
        return _on_shards(op, facts, args, kwargs, tensors, world)
    written = written_by(op, facts, args, kwargs)
    if not written and ledger.is_aside:
        return NotImplemented
    scalars, numbers = list[Any](), 0
    if written and world.has_own_calls and not ledger.is_in_step:  # each rank may bring numbers of its own
        scalars = [x.item() for x in tensors if not (isinstance(x, Spread) or x.ndim)]
        numbers = ledger.history.checksum(facts, (*args, *scalars), kwargs, ())
    ledger.await_readers(shares := [x.share for x in written if isinstance(x, Sharded)], facts.tag, numbers)
    with ledger.parts.changing(shares):
        if (result := _on_shards(op, facts, args, kwargs, tensors, world)) is NotImplemented:
            return result
        targets, line = written or operands([result], {}), None if ledger.is_in_step else line_number()
        identities = ledger.history.of_elementwise(
            Call(op, facts, args, kwargs, _share_of, scalars), tensors, targets, line
        )
        pairs = [(x.share, identity) for x, identity in zip(targets, identities, strict=True) if isinstance(x, Sharded)]
        for share, identity in pairs:
            share.identity = identity
        ledger.parts.add(share for share, _ in pairs)
    return result


def _share_of(x: Tensor) -> Share | None:
    return x.share if isinstance(x, Sharded) else None


def common_form(tensors: Sequence[Tensor], allows_scalars: bool) -> Form | None:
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
        forms = [common_form(column, allows_scalars) for column in columns]
        if any(
            form is None and any(isinstance(x, Spread) for x in xs) for form, xs in zip(forms, columns, strict=True)
        ):
            return NotImplemented
    else:
        forms = [common_form(tensors, allows_scalars)]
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
    written = [x.share for x in written_by(op, facts, args, kwargs) if isinstance(x, Sharded)]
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
        made = [] if facts.written else operands([results], {})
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


def reduced(op: Any, args: Any, kwargs: Any, world: World) -> Any:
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
    if groups and not meet_for(world, f"running {op}{'' if order is None else f' {order}'} on", Errand.READ, tensors):
        return NotImplemented
    for (dims, _), indices in groups.items():
        count = functools.reduce(int.__mul__, (size for size, dim in zip(world.mesh, dims, strict=True) if dim == 0))
        own = torch.stack([found[index] for index in indices])[None]
        table = Share(own, Form((count, len(indices)), stored(dims, world.mesh), world)).whole()
        totals = [op(table)] if order is None else torch.linalg.vector_norm(table, order, dim=0).unbind()
        for index, total in zip(indices, totals, strict=True):
            found[index] = total.to(own.dtype, copy=True)
    return found if isinstance(args[0], list) else found[0]
