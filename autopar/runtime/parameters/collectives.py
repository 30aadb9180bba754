"""A script's own collectives on sharded tensors, as in `dist.all_reduce(p.grad)`.

A script that calls one takes each rank to have a copy of its own, while the ranks have one between them. The two agree
unless the ranks have written different values before, or would get different ones now.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.codegen.collectives import converted
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.ir.layout import P, replicated
from autopar.ops.raw import bytes_of
from autopar.runtime.parameters.fingerprints import differs, fingerprint
from autopar.runtime.parameters.shards import MERGED, Share, from_first

_REMEDY = "Do that on a plain copy, from `.full_tensor().clone()`, and write the result back on every rank."


def unified(whole: Tensor, world: World) -> tuple[Tensor, Tensor | None]:
    """Overwrite a tensor with the first rank's values. Also returns whether that has changed it."""
    if world.control_group is None:
        return whole, None
    own = fingerprint(whole)
    return from_first(whole, world), differs(whole, own)


def keeps_own_values(world: World) -> bool:
    """Whether ranks that write different values each keep theirs, as under DDP. Not inside an optimizer's step."""
    return world.has_own_calls and world.control_group is not None and not world.control_group.deputy.is_stepping


def differ(wholes: Sequence[Tensor], world: World) -> bool:
    """Whether any rank has other bits in these than the first. A collective, for which the host waits."""
    bits = list(map(bytes_of, wholes))
    count = torch.tensor([sum(not torch.equal(x, from_first(x.clone(), world)) for x in bits)], device=world.device)
    return bool(converted(count, (1,), (P,) * len(world.mesh), replicated(world.mesh), world.place))


def is_uniform(op: Any) -> bool:
    """Whether all ranks get the same result."""
    return any(name in str(op) for name in ("allreduce", "allgather", "broadcast"))


def check_collective(
    op: Any, named: Mapping[str, Any], shares: Sequence[Share], outputs: Sequence[Share], world: World
) -> None:
    """Raises on all ranks if the result would not be that on plain tensors. `named` has the operator's arguments."""
    reduces, has_first_root = "reduce" in str(op), named.get("root_rank") == 0
    for share in outputs:
        if not (share.form.is_whole or is_uniform(op) or (reduces and has_first_root)):
            raise UsageError(f"{op} would give the ranks different values of {share.form.describe()}. {_REMEDY}")
    if has_first_root and not reduces:
        return
    lost = [i for i, x in enumerate(shares) if x.loss is not None and (reduces if x.loss is MERGED else bool(x.loss))]
    (places,) = world.sync(f"running {op}", min(lost, default=len(shares)))
    if (place := min(places.distinct)) < len(shares):
        raise UsageError(
            f"the ranks have written different values to {shares[place].form.describe()}, and {op} would combine"
            f" them. But they have one copy between them, so those values are gone. {_REMEDY}"
        )
