"""An operator's arguments as a `Call`, in the one form that rules and rewrites expect."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.graph import Call, Slot, TensorType, Use, map_leaves
from autopar.ir.sizes import settled

_ABOUT_MEMORY = ("memory_format", "pin_memory", "layout")


def with_defaults(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every argument, positional wherever the schema allows it."""
    positional, named = list(args), {}
    for parameter in _torch.schema(op).arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.name not in kwargs and value is not None and "ScalarType" in str(parameter.real_type):
            value = _dtype(value)
        if not parameter.kwarg_only:
            positional.append(value)
        elif op.namespace != "aten" or parameter.name not in _ABOUT_MEMORY:
            named[parameter.name] = value
    return positional, named


@functools.cache
def _dtype(number: int) -> torch.dtype:
    """The one that a schema's default stands for."""
    with _torch.clean_slate():
        return torch.ops.aten.empty.memory_format([], dtype=number, device="meta").dtype  # type: ignore[no-any-return]


def describe_call(op: Any, args: list[Any], kwargs: dict[str, Any], returns: list[Any]) -> tuple[Call, list[Use]]:
    """The arguments have a `Use` for each tensor, and `returns` has tensors. Also returns the call's operands."""
    uses: list[Use] = []

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Use):
            return settled(leaf)
        uses.append(leaf)
        return Slot(len(uses) - 1)

    args, kwargs = map_leaves((args, kwargs), slot)
    names = [parameter.name for parameter in _torch.schema(op).arguments]
    wanted = args[names.index("output_mask")] if "output_mask" in names else []
    wanted = wanted if len(wanted) == len(returns) else [True] * len(returns)
    returned = tuple(i for i, item in enumerate(returns) if isinstance(item, Tensor) and wanted[i])
    results = tuple(TensorType.of(returns[i]) for i in returned)
    return Call(op, args, kwargs, tuple(use.type for use in uses), results, returned), uses
