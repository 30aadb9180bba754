"""A call on a few of the batch's rows, as a call of its own."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import _torch, ops
from autopar.analysis.rules import Part, Piece, rule_of
from autopar.ir.graph import Call, Slot, TensorType, leaves, map_leaves
from autopar.ir.layout import Placement, Shard, Window
from autopar.ir.sizes import settled

aten = torch.ops.aten

_SIZE_AT = {aten.reshape.default: 1, aten.expand.default: 1, aten.full.default: 0, ops.uniform: 1}
"""Operators that are told their result's shape, with the position of that argument."""


class _Positional(Exception):
    """A piece depends on where its rows lie in the batch, or is more than one call."""


class _Anywhere:
    """The first row of a microbatch, which code for all of them must not read."""

    def __mul__(self, _: object) -> Any:
        raise _Positional

    __rsub__ = __mul__


def narrowed_type(type: TensorType, placement: Placement, rows: int, width: int) -> TensorType:
    """The type of `width` of a tensor's `rows`."""
    return TensorType(tuple(map(settled, _part(type, placement, rows, width).shape)), type.dtype)


@functools.lru_cache(maxsize=2**14)
def narrowed(call: Call, placements: tuple[Placement, ...], rows: int, width: int) -> Call | None:
    """The call on `width` of the `rows`, or None if no one call does that for every microbatch.

    `placements` says where the rows lie in each operand and result.
    """
    if not any(isinstance(placement, Shard) for placement in placements):
        return call
    pairs, count = list(zip((*call.operands, *call.results), placements, strict=True)), len(call.operands)
    types = tuple(narrowed_type(type, placement, rows, width) for type, placement in pairs)
    smaller = replace(call, operands=types[:count], results=types[count:])
    if (at := _SIZE_AT.get(call.op)) is not None:
        return replace(smaller, args=[*call.args[:at], list(types[-1].shape), *call.args[at + 1 :]])
    if (local := rule_of(call).local) is None or call.op in (aten.view_as_complex.default, aten.view_as_real.default):
        return smaller
    parts = tuple(_part(type, placement, rows, width) for type, placement in pairs)
    spy = _Spy(smaller)
    args, kwargs = call.bind(spy.operands)
    try:
        with _torch.clean_slate(), spy:
            result = local(Piece(parts[:count], parts[count:]), *args, **kwargs)
    except _Positional:
        return None
    return spy.call if result is spy.result else None


def _part(type: TensorType, placement: Placement, rows: int, width: int) -> Part:
    return Part(type.shape, (placement,), (rows,), (0,), Window(_Anywhere(), width))  # type: ignore[arg-type]


class _Spy(TorchFunctionMode):
    """Notes the arguments that a rule's `local` passes to the operator."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = call
        with _torch.clean_slate():
            self.operands, results = (list(map(TensorType.on_meta, side)) for side in (call.operands, call.results))
        self.result: Any = results[0] if call.returned == (0,) else tuple(results)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.gather:
            function = aten.gather.default
        if function is not self.call.op:
            return function(*args, **kwargs or {})
        slots = {id(x): Slot(index) for index, x in enumerate(self.operands)}
        if not slots.keys() >= {id(x) for x in leaves((args, kwargs)) if isinstance(x, Tensor)}:
            raise _Positional
        given = map_leaves(args, lambda x: slots[id(x)] if isinstance(x, Tensor) else settled(x))
        self.call = replace(self.call, args=[*given, *self.call.args[len(given) :]])
        return self.result
