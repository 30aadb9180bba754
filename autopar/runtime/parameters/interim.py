"""Sharded gradients between the passes of `no_sync()`, which are averaged already where DDP's are a rank's own.

The two agree in the end if all that happens to them meanwhile commutes with averaging, and is the same on all ranks.
Anything else is refused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from autopar.errors import UsageError
from autopar.runtime.parameters.operators import Facts, Kind
from autopar.runtime.parameters.shards import Share

_SCALING = frozenset(("mul_", "div_", "_foreach_mul_", "_foreach_div_"))
_ZEROING = frozenset(("zero_", "_foreach_zero_"))
_REDUCING = frozenset(("allreduce_", "allreduce_coalesced_"))
_LINEAR = (dist.ReduceOp.SUM.value, dist.ReduceOp.AVG.value)
_ADVICE = (
    "Sharded gradients are averaged in every pass, so no rank has its own. Use them after a pass that follows a call of"
    " the wrapped model outside `no_sync()`, or keep the state whole with strategy='ddp'."
)


def check_operator(op: Any, facts: Facts, interim: Sequence[Share], operands: int) -> None:
    """Before an operator with so many tensor `operands` runs on these gradients."""
    name = op.overloadpacket.__name__
    is_harmless = facts.is_factory or facts.kind is Kind.FACTORY or (name in _SCALING and operands == len(interim))
    if name in _ZEROING:
        for share in interim:
            share.is_interim = False
    elif not (is_harmless or name in _REDUCING):
        raise refusal(interim[0])


def end_by_reducing(named: Mapping[str, Any], shares: Sequence[Share], are_alike: bool) -> None:
    """On all ranks, before an all-reduce with these arguments. Only a sum over all of them is the same under DDP."""
    if not are_alike:
        raise uneven(shares[0].form.name)
    ranks = dist.ProcessGroup.unbox(named["process_group"]).size()
    if named["reduce_op"].op() not in _LINEAR or ranks != shares[0].form.world.size:
        raise refusal(shares[0])
    for share in shares:
        share.is_interim = False


def refusal(gradient: Share) -> UsageError:
    return UsageError(
        f"the script uses the gradient of {gradient.form.name} after a backward pass that does not sync, as under"
        f" `no_sync()`. {_ADVICE}"
    )


def uneven(name: str) -> UsageError:
    return UsageError(
        f"the ranks have scaled or dropped the gradient of {name} in different ways, after a backward pass that does"
        f" not sync. {_ADVICE}"
    )
