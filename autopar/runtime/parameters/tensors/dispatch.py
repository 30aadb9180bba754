"""The route that an operator on sharded tensors takes: a view, an owner's work, each rank's part, or the wholes."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.runtime.offload.tier import Slab
from autopar.runtime.parameters import interim
from autopar.runtime.parameters.operators import Facts, Kind, column_of, facts_of
from autopar.runtime.parameters.overwrites import Watcher
from autopar.runtime.parameters.shards import finish_sums
from autopar.runtime.parameters.tensors.classes import Disguised, OnMesh, Sharded, Spread, View, viewed, visits_of
from autopar.runtime.parameters.tensors.on_shards import common_form, elementwise, reduced
from autopar.runtime.parameters.tensors.on_wholes import on_wholes
from autopar.runtime.parameters.tensors.operands import meet_for, operands, written_by

aten = torch.ops.aten


@torch.compiler.disable
def run_operator(_kind: type, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_dispatch__` of all sharded tensors."""
    facts, kwargs = facts_of(op), kwargs or {}
    if facts.is_composite and torch.is_inference_mode_enabled():  # otherwise autograd has taken it apart
        return op.decompose(*args, **kwargs)
    if facts.kind in (Kind.ALIAS, Kind.VIEW):
        if torch.is_inference_mode_enabled() and not args[0].is_inference():  # a view is of its base's kind
            with torch.inference_mode(False), torch.no_grad():
                return _view(op, facts, args[0], args[1:], kwargs)
        return _view(op, facts, args[0], args[1:], kwargs)
    if facts.kind is Kind.RESHAPING:
        _reshape(op, args[0], args[1:], kwargs)
        return args[0]
    tensors = operands(args, kwargs)
    world = next(x for x in tensors if isinstance(x, Spread)).share.form.world
    if early := [x.share for x in tensors if isinstance(x, Spread) and x.share.is_interim]:
        interim.check_operator(op, facts, early, len(tensors))
    if facts.written:
        Watcher.see_writes(lambda: written_by(op, facts, args, kwargs))
    is_repeated = facts.written or facts.kind is Kind.ELEMENTWISE  # by ranks that have no batches left
    if is_repeated and (mirror := world.control_group and world.control_group.mirror):
        mirror.see_operator(op, args, kwargs, written_by(op, facts, args, kwargs))
        if not _torch.is_in_backward():
            with mirror.doing(f"running {op}", lambda: ("operator", str(op), (args, kwargs))) as results:
                results.append(_run(op, facts, args, kwargs, tensors, world))
            return results[0]
    return _run(op, facts, args, kwargs, tensors, world)


def _run(op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], world: World) -> Any:
    if facts.kind is Kind.FACTORY:
        return _made_like(op, args[0], args[1:], kwargs)
    if visits := visits_of(world):
        call = op, facts, args, kwargs, tensors, written_by(op, facts, args, kwargs)
        if (result := visits.run(*call)) is not NotImplemented:
            return result
    partial = [x.share for x in tensors if isinstance(x, Spread) and x.share.form.is_partial]
    if partial and not (facts.is_linear and len(partial) == len(tensors) == len(args) and common_form(tensors, False)):
        if not meet_for(world, "finishing the sum of", Errand.WRITE if facts.written else Errand.READ, tensors):
            is_list = facts.is_foreach and len(args[0]) > 1
            return _one_by_one(op, args, kwargs) if is_list else on_wholes(op, facts, args, kwargs, tensors, world)
        finish_sums(list(dict.fromkeys(partial)))
    result = NotImplemented
    if facts.kind is Kind.ELEMENTWISE:
        result = elementwise(op, facts, args, kwargs, tensors, world)
    elif facts.kind is Kind.REDUCTION:
        result = reduced(op, args, kwargs, world)
    if result is not NotImplemented:
        return result
    if facts.is_foreach and len(args[0]) > 1:
        return _one_by_one(op, args, kwargs)
    if visits and (result := visits.run_instead_of_gathering(*call)) is not NotImplemented:
        return result
    return on_wholes(op, facts, args, kwargs, tensors, world)


def _view(op: Any, facts: Facts, x: Spread, rest: Any, kwargs: Any) -> Any:
    if facts.kind is Kind.ALIAS:
        if isinstance(x, View):
            return View(x.share, x.steps, x)
        kind: Any = type(x).__bases__[0] if getattr(x, "declared", None) else type(x)  # an alias is no parameter
        return kind(x.share)

    def taken(whole: Tensor, index: int | None = None) -> Any:
        return op(whole, *rest, **kwargs) if index is None else op(whole, *rest, **kwargs)[index]

    found = taken(viewed(x.share.like(), x))
    if isinstance(found, Tensor):
        return View(x.share, (*x.steps, taken), found)
    return [View(x.share, (*x.steps, functools.partial(taken, index=i)), like) for i, like in enumerate(found)]


def _reshape(op: Any, x: Tensor, rest: Any, kwargs: Any) -> None:
    """Run an operator such as `transpose_`. A view, or a result in an optimizer's step, becomes a view of its share."""

    def taken(whole: Tensor) -> Tensor:
        return op(whole.detach(), *rest, **kwargs)  # type: ignore[no-any-return]

    if isinstance(x, Spread) and op.overloadpacket in (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_):
        like = taken(viewed(x.share.like(), x))
        if (like.shape, like.stride()) == (x.shape, x.stride()):
            return
        if (visits := visits_of(x.share.form.world)) and visits.reshape(x, like):
            return
        if isinstance(x, View) or (isinstance(x, OnMesh) and not isinstance(x, DTensor | Disguised)):
            x.__class__, x.steps = View, (*x.steps, taken)
            _torch.set_sizes(x, like)
            return
    raise UsageError(f"{op} would change a sharded tensor's shape or memory in place. Assign to `.data` instead.")


def _made_like(op: Any, x: Spread, rest: Any, kwargs: Any) -> Tensor:
    """Autograd makes a gradient's buffer so, and that must be sharded like the gradient."""
    if op is aten.new_empty_strided.default and isinstance(x, Sharded) and tuple(rest[0]) == x.shape:
        if isinstance(held := x.share.held, Slab):
            return Sharded(replace(x.share, held=held.tier.allocate(held.shape, kwargs.get("dtype") or held.dtype)))
        return Sharded(replace(x.share, held=held.new_empty(held.shape, **kwargs)))
    return op(torch.empty(0, dtype=x.dtype, device=x.device), *rest, **kwargs)  # type: ignore[no-any-return]


def _one_by_one(op: Any, args: Any, kwargs: Any) -> Any:
    """So that only one tensor of each list is whole at a time."""
    results = [op(*(column_of(argument, index) for argument in args), **kwargs) for index in range(len(args[0]))]
    return None if results[0] is None else [result[0] for result in results]
