"""Every view as a chain of four: reshape, permute, expand and slice."""

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import Call, Slot, TensorType, Use
from autopar.ir.layout import Shape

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
            return [_then(x, aten.expand.default, shapes[0], list(shapes[0]))]
        case "permute":
            return [permute(x, [dim % ndim for dim in args[1]])]
        case "t":
            return [permute(x, range(ndim)[::-1])]
        case "transpose":
            swap = {args[1] % ndim: args[2] % ndim, args[2] % ndim: args[1] % ndim} if ndim else {}
            return [permute(x, [swap.get(dim, dim) for dim in range(ndim)])]
        case "slice":
            dim = args[1] % ndim
            return [narrow(x, dim, slice(args[2], args[3]).indices(x.type.shape[dim])[0], shapes[0][dim], args[4])]
        case "select":
            return [reshape(narrow(x, args[1] % ndim, args[2] % x.type.shape[args[1]], 1), shapes[0])]
        case "unbind":
            return [reshape(narrow(x, args[1] % ndim, index, 1), shape) for index, shape in enumerate(shapes)]
    return None


def reshape(x: Use, shape: Shape) -> Use:
    if x.views and x.views[-1].op == aten.reshape.default:
        x = Use(x.value, x.views[:-1])
    return _then(x, aten.reshape.default, shape, list(shape))


def permute(x: Use, order: Sequence[int]) -> Use:
    if x.views and x.views[-1].op == aten.permute.default:
        x, order = Use(x.value, x.views[:-1]), [x.views[-1].args[1][dim] for dim in order]
    if list(order) == sorted(order):
        return x
    return _then(x, aten.permute.default, tuple(x.type.shape[dim] for dim in order), list(order))


def narrow(x: Use, dim: int, start: int, length: int, step: int = 1) -> Use:
    shape = (*x.type.shape[:dim], length, *x.type.shape[dim + 1 :])
    return _then(x, aten.slice.Tensor, shape, dim, start, min(start + length * step, x.type.shape[dim]), step)


def _then(x: Use, op: Any, shape: Shape, *args: Any) -> Use:
    if shape == x.type.shape and op != aten.permute.default:
        return x
    view = Call(op, [Slot(0), *args], {}, (x.type,), (TensorType(shape, x.type.dtype),), (0,))
    return Use(x.value, (*x.views, view))
