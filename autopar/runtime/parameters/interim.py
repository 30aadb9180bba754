"""Sharded gradients between the passes of `no_sync()`, which are averaged already where DDP's are a rank's own.

The two agree in the end if all that happens to them meanwhile commutes with averaging. Anything else is refused.
"""

from collections.abc import Sequence
from typing import Any

from autopar.errors import UsageError
from autopar.runtime.parameters.operators import Facts, Kind
from autopar.runtime.parameters.shards import Share

_SCALING = frozenset(("mul_", "div_", "_foreach_mul_", "_foreach_div_"))
_ENDING = frozenset(("zero_", "_foreach_zero_", "allreduce_", "allreduce_coalesced_"))
"""After these, all ranks would have the same under DDP too."""


def check_operator(op: Any, facts: Facts, interim: Sequence[Share], operands: int) -> None:
    """Before an operator with so many tensor `operands` runs on these gradients."""
    name = op.overloadpacket.__name__
    if name in _ENDING:
        for share in interim:
            share.is_interim = False
    elif not (facts.is_factory or facts.kind is Kind.FACTORY or (name in _SCALING and operands == len(interim))):
        raise refusal(interim[0])


def refusal(gradient: Share) -> UsageError:
    return UsageError(
        f"the script uses the gradient of {gradient.form.name} after a backward pass that does not sync, as under"
        " `no_sync()`. DDP would give it this rank's own, but sharded gradients are averaged in every pass. Use it"
        " after a pass that follows a call of the wrapped model outside `no_sync()`, or keep the state whole with"
        " strategy='ddp'."
    )
