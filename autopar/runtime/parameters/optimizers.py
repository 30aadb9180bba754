"""Letting torch's elementwise optimizers step on the plain local shards, at a plain optimizer's speed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from autopar import _torch
from autopar.runtime.parameters.shards import Share
from autopar.runtime.parameters.tensors import Sharded, Spread

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
"""These exact classes. Any other optimizer goes through the sharded tensors' dispatch, operator by operator."""


def step_on_shards(optimizer: Optimizer) -> None:
    if type(optimizer) not in ELEMENTWISE:
        return
    stand_ins: list[tuple[Tensor, Sharded]] = []

    def unwrap(lists: Sequence[list[Any]]) -> None:
        full = [items for items in lists if items]
        if not full or not all(map(_is_aligned, zip(*full, strict=True))):
            return
        torch.autograd.graph.increment_version(full[0])  # so that autograd still notices a step before backward
        stand_ins.extend((p.share.local, p) for p in full[0] if isinstance(p, Sharded))
        for items in full:
            items[:] = [x.share.local if isinstance(x, Sharded) else x for x in items]

    def rewrap(optimizer: Optimizer, *_: Any) -> None:
        """SGD files its momentum under the tensors that it stepped."""
        for local, parameter in stand_ins if isinstance(optimizer, optim.SGD) else ():
            for name, item in optimizer.state.pop(local, {}).items():
                if getattr(optimizer.state[parameter].get(name), "_local_tensor", None) is not item:
                    optimizer.state[parameter][name] = Sharded(Share(item, parameter.share.form))
        stand_ins.clear()

    _torch.after_collecting(optimizer, unwrap)
    optimizer.register_step_post_hook(rewrap)


def _is_aligned(column: Sequence[Any]) -> bool:
    """Whether a parameter's gradient and state are laid out as it is, but for counters."""
    if not isinstance(parameter := column[0], Sharded):
        return not any(isinstance(x, Spread) for x in column)
    form = parameter.share.form
    return isinstance(column[1], Sharded) and all(
        x.share.form is form or x.share.form == form if isinstance(x, Sharded) else x is None or not x.ndim
        for x in column
    )
