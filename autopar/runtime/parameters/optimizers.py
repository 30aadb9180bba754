"""Letting torch's elementwise optimizers step on the plain local shards, and Adam in one pass over memory."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer
from torch.optim.adam import adam

from autopar import _torch
from autopar._torch.subclasses import hook_just_after_step
from autopar.runtime.parameters.streaming import in_pieces
from autopar.runtime.parameters.tensors import Distributed, Sharded

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
"""These exact classes. Any other optimizer goes through the sharded tensors' dispatch, operator by operator."""


_PLAIN = (Tensor, nn.Parameter)
_LOCAL, _FORM = operator.attrgetter("share.held"), operator.attrgetter("share.form")


def speed_up(optimizer: Optimizer, fuses: bool, offloads: Callable[[], bool]) -> None:
    if type(optimizer) not in ELEMENTWISE:
        return
    stand_ins: list[Tensor] = []

    files_again = type(optimizer) is optim.SGD

    def unwrap(group: dict[str, Any], lists: Sequence[list[Any]]) -> None:
        may_fuse = isinstance(optimizer, optim.Adam) and not (group["capturable"] or group["differentiable"])
        if offloads() and may_fuse:
            _step_offloaded(group, lists)
        is_here = not (offloads() and any(isinstance(x, Sharded) and x.share.tier for x in lists[0]))
        if is_here and (sharded := _aligned(lists)):
            torch.autograd.graph.increment_version(lists[0])  # so that autograd still notices a step before backward
            for items in sharded:
                items[:] = map(_LOCAL, items)
            stand_ins.extend(lists[0] if files_again else ())
        if fuses and may_fuse and not group["fused"]:
            _step_fused(group, lists)

    @torch.compiler.disable
    def tidy(optimizer: Optimizer, *_: Any) -> None:
        """SGD files its momentum under the tensors that it stepped. It is already under the parameters."""
        for local in stand_ins:
            optimizer.state.pop(local, None)
        stand_ins.clear()

    _torch.after_collecting(optimizer, unwrap)
    hook_just_after_step(optimizer, tidy)


def _step_fused(group: dict[str, Any], lists: Sequence[list[Any]]) -> None:
    """Step with torch's fused kernel where that differs only in rounding, and take those tensors off Adam's lists."""
    *states, steps = lists
    numbers, rows = _numbers(group), list(zip(*filter(None, states), strict=True))
    if not rows or any(isinstance(x, Tensor) for x in numbers.values()):
        return
    device = rows[0][0].device
    suits = [_are_dense_floats(row, device) and step.is_cpu for row, step in zip(rows, steps, strict=True)]
    if not any(suits):
        return
    *tensors, counts = ([*itertools.compress(items, suits)] for items in lists)
    on_device = torch.stack(counts).to(device, torch.float32, non_blocking=True).unbind()
    adam(*tensors, list(on_device), fused=True, **numbers)  # type: ignore[misc, arg-type]
    _torch.add_to_each(counts, 1)
    torch.autograd.graph.increment_version(tensors[0])
    _strike(lists, suits)


def _step_offloaded(group: dict[str, Any], lists: Sequence[list[Any]]) -> None:
    """The same where the state is offloaded: on the CPU, piece by piece."""
    *states, steps = lists
    numbers, rows = _numbers(group), list(zip(*filter(None, states), strict=True))
    if group["fused"] or any(isinstance(x, Tensor) for x in numbers.values()):
        return
    suits = [
        all(isinstance(x, Sharded) and x.share.form == row[0].share.form and x.dtype == row[0].dtype for x in row)
        and bool(row[0].share.tier and row[0].is_floating_point())
        for row in rows
    ]
    for row, step in itertools.compress(zip(rows, steps, strict=True), suits):
        shares = [x.share for x in row]
        for _, _, parts in in_pieces(shares, [shares[0], *shares[2:]]):
            adam(*([x] for x in parts), *[[]] * (5 - len(parts)), [step.float().clone()], fused=True, **numbers)  # type: ignore[misc, arg-type]
        step += 1
        torch.autograd.graph.increment_version(row[0])
    _strike(lists, suits)


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    names = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "decoupled_weight_decay")
    return {name: group[name] for name in names} | {"beta1": group["betas"][0], "beta2": group["betas"][1]}


def _strike(lists: Sequence[list[Any]], done: Sequence[bool]) -> None:
    for items in lists:
        items[:] = [x for x, is_done in zip(items, done, strict=False) if not is_done]


def _are_dense_floats(tensors: Sequence[Tensor], device: torch.device) -> bool:
    for x in tensors:
        if not (type(x) in _PLAIN and x.dtype is torch.float32 and x.device == device and x.is_contiguous()):
            return False
    return True


def _aligned(lists: Sequence[list[Any]]) -> list[list[Sharded]]:
    """The lists of sharded tensors, if they are all laid out as the parameters are, and the rest hold counters.

    It runs at every step, so the loops are left to C.
    """
    sharded = [items for items in lists if set(map(type, items)) in ({Sharded}, {Distributed})]
    others = [x for items in lists if not any(items is each for each in sharded) for x in items]
    if len(sharded) < 2 or sharded[0] is not lists[0] or sharded[1] is not lists[1]:
        return []
    are_counters = set(map(type, others)) <= {Tensor} and not any(map(Tensor.dim, others))
    forms = [list(map(_FORM, items)) for items in sharded]
    return sharded if are_counters and all(each == forms[0] for each in forms) else []
