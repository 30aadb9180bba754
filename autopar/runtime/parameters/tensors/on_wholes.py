"""Operators that need whole tensors. Those are gathered, and what is written is cut up again."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.subclasses import is_loading_state_dict
from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.runtime.parameters import interim
from autopar.runtime.parameters.collectives import check_collective, differ, is_uniform, keeps_own_values, unified
from autopar.runtime.parameters.ledger import Ledger, key_for
from autopar.runtime.parameters.operators import Facts, with_statistics
from autopar.runtime.parameters.shards import MERGED, Share, merged
from autopar.runtime.parameters.tensors.classes import Distributed, Sharded, Spread, View, gathered, viewed
from autopar.runtime.parameters.tensors.operands import shares_of, written_by


def on_wholes(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    """Gather the operands, run the operator, and write back what it has changed."""
    facts = with_statistics(op, facts, args, kwargs)
    written = [x for x in written_by(op, facts, args, kwargs) if isinstance(x, Spread)]
    shares, targets, ledger = shares_of(tensors), shares_of(written), Ledger.of(world)
    if op.namespace == "c10d":
        return _collective(op, args, kwargs, tensors, written, world)
    may_differ = facts.is_random or not all(isinstance(x, Spread) for x in tensors)
    read = shares_of(tensors[1:] if facts.overwrites and isinstance(args[0], Sharded) else tensors)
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
    is_apart = False
    if is_together and targets and (may_differ or are_parts_own) and keeps_own_values(world):
        is_apart, may_differ, are_parts_own = differ([wholes[x] for x in targets], world), False, False
    with ledger.overwriting(targets, is_together) if ledger and targets else contextlib.nullcontext():
        history = ledger.history.checksum(facts, args, kwargs, read) if ledger and targets else 0
        for index, share in enumerate(targets):
            new = wholes[share]
            if ledger and (is_apart or not is_together):
                is_own = is_apart or facts.is_random or any(x.ndim for x in tensors if not isinstance(x, Spread))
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
        if ledger and is_together and targets and not is_apart:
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
    shares, targets, ledger = shares_of(tensors), shares_of(written), Ledger.of(world)
    with ledger.unsettled() if ledger else contextlib.nullcontext():
        what, named = f"running {op} on {shares[0].form.describe()}", _torch.named_arguments(op, args, kwargs)
        keys, are_interim = world.sync(what, key_for(shares, shares), any(x.is_interim for x in shares))
        if any(are_interim.distinct):
            interim.end_by_reducing(named, shares, not keys.differs)
        check_collective(op, named, shares, targets, world)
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
