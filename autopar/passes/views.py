"""Every view as a chain of four: reshape, permute, expand and slice."""

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import Call, Slot, TensorType, Use, map_leaves
from autopar.ir.layout import Shape
from autopar.ir.sizes import is_same, settled, surely

aten = torch.ops.aten

_RESHAPES = frozenset(
    "view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias detach clone lift_fresh lift_fresh_copy".split()
)
_SPLITS = frozenset(("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"))


def as_views(call: Call, args: Sequence[Any]) -> list[Use] | None:
    """The results of `call` as views of its first argument; None if it computes something."""
    name = call.name if call.name == "lift_fresh_copy" else call.name.removesuffix("_copy")
    if call.op.namespace != "aten" or not args or not isinstance(x := args[0], Use):
        return None
    if any(result.dtype != x.type.dtype for result in call.results):
        return None
    shapes, ndim = [result.shape for result in call.results], x.type.ndim
    if name in _RESHAPES or call.name == "_to_copy":
        return [reshape(x, shapes[0])]
    if name in _SPLITS:
        dim, starts = args[2] % ndim, [0]
        for shape in shapes:
            starts.append(starts[-1] + shape[dim])
        return [narrow(x, dim, start, shape[dim]) for start, shape in zip(starts, shapes, strict=False)]
    match name:
        case "expand":
            return [expand(x, shapes[0])]
        case "permute":
            return [permute(x, [dim % ndim for dim in args[1]])]
        case "t":
            return [permute(x, range(ndim)[::-1])]
        case "transpose":
            swap = {args[1] % ndim: args[2] % ndim, args[2] % ndim: args[1] % ndim} if ndim else {}
            return [permute(x, [swap.get(dim, dim) for dim in range(ndim)])]
        case "slice":
            dim = args[1] % ndim
            return [narrow(x, dim, clamped(args[2] or 0, x.type.shape[dim]), shapes[0][dim], args[4])]
        case "select":
            return [reshape(narrow(x, args[1] % ndim, clamped(args[2], x.type.shape[args[1]]), 1), shapes[0])]
        case "unbind":
            return [reshape(narrow(x, args[1] % ndim, index, 1), shape) for index, shape in enumerate(shapes)]
    return None


def reshape(x: Use, shape: Shape) -> Use:
    if x.views and x.views[-1].op == aten.reshape.default:
        x = Use(x.value, x.views[:-1])
    return _then(x, aten.reshape.default, shape, list(shape))


def expand(x: Use, shape: Shape) -> Use:
    return _then(x, aten.expand.default, shape, list(shape))


def permute(x: Use, order: Sequence[int]) -> Use:
    if x.views and x.views[-1].op == aten.permute.default:
        x, order = Use(x.value, x.views[:-1]), [x.views[-1].args[1][dim] for dim in order]
    if list(order) == sorted(order):
        return x
    return _then(x, aten.permute.default, tuple(x.type.shape[dim] for dim in order), list(order))


def narrow(x: Use, dim: int, start: int, length: int, step: int = 1) -> Use:
    shape = (*x.type.shape[:dim], length, *x.type.shape[dim + 1 :])
    end = start + length if step == 1 else min(start + length * step, x.type.shape[dim])
    return _then(x, aten.slice.Tensor, shape, dim, start, end, step)


def clamped(index: int, size: int) -> int:
    """An end of a slice, as Python takes it."""
    if surely(index >= 2**62):
        return size
    return max(index + size, 0) if index < 0 else min(index, size)


def _then(x: Use, op: Any, shape: Shape, *args: Any) -> Use:
    if is_same(shape, x.type.shape) and op != aten.permute.default:
        return x
    result = TensorType(tuple(map(settled, shape)), x.type.dtype)
    view = Call(op, [Slot(0), *map_leaves(args, settled)], {}, (x.type,), (result,), (0,))
    return Use(x.value, (*x.views, view))
