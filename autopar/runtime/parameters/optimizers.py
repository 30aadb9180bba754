"""Letting torch's elementwise optimizers step on the plain local shards, at a plain optimizer's speed."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from autopar import _torch
from autopar.runtime.parameters.tensors import Sharded

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
"""These exact classes. Any other optimizer goes through the sharded tensors' dispatch, operator by operator."""


_LOCAL, _FORM = operator.attrgetter("share.local"), operator.attrgetter("share.form")


def step_on_shards(optimizer: Optimizer) -> None:
    if type(optimizer) not in ELEMENTWISE:
        return
    stand_ins: list[Tensor] = []

    files_again = type(optimizer) is optim.SGD

    def unwrap(lists: Sequence[list[Any]]) -> None:
        if not (sharded := _aligned(lists)):
            return
        torch.autograd.graph.increment_version(lists[0])  # so that autograd still notices a step before backward
        for items in sharded:
            items[:] = map(_LOCAL, items)
        stand_ins.extend(lists[0] if files_again else ())

    def tidy(optimizer: Optimizer, *_: Any) -> None:
        """SGD files its momentum under the tensors that it stepped. It is already under the parameters."""
        for local in stand_ins:
            optimizer.state.pop(local, None)
        stand_ins.clear()

    _torch.after_collecting(optimizer, unwrap)
    optimizer.register_step_post_hook(tidy)


def _aligned(lists: Sequence[list[Any]]) -> list[list[Sharded]]:
    """The lists of sharded tensors, if they are all laid out as the parameters are, and the rest hold counters.

    It runs at every step, so the loops are left to C.
    """
    sharded = [items for items in lists if set(map(type, items)) == {Sharded}]
    others = [x for items in lists if not any(items is each for each in sharded) for x in items]
    if len(sharded) < 2 or sharded[0] is not lists[0] or sharded[1] is not lists[1]:
        return []
    are_counters = set(map(type, others)) <= {Tensor} and not any(map(Tensor.dim, others))
    forms = [list(map(_FORM, items)) for items in sharded]
    return sharded if are_counters and all(each == forms[0] for each in forms) else []
