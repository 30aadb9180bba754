"""Recognizing common layers as they are traced, whoever wrote them, and replacing each by one operator.

A match is on the calls themselves, so what differs at all from a pattern is left as it is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import _torch, ops
from autopar.ops.layers import widened

_SPELLINGS = {
    "mul": "mul __mul__ __rmul__",
    "add": "add __add__ __radd__",
    "pow": "pow __pow__",
    "neg": "neg __neg__",
    "to": "to float type_as",
} | {name: name for name in "square mean rsqrt cat __getitem__ expand reshape repeat_interleave".split()}
_RECORDED: dict[Any, str] = {F.silu: "silu", F.gelu: "gelu"} | {
    getattr(owner, spelling): name
    for name, spellings in _SPELLINGS.items()
    for spelling in spellings.split()
    for owner in (torch, Tensor)
    if hasattr(owner, spelling)
}


@dataclass(frozen=True)
class _Made:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    states: tuple[tuple[Tensor, tuple[int, bool]], ...]


class Patterns:
    def __init__(self) -> None:
        self._made: dict[int, _Made] = {}
        self.bypassed: set[int] = set()
        """The ids of the tensors inside a match, through which no gradient flows any more."""

    def see(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
        """Returns `result`, or an equal tensor that a single operator makes."""
        name = _RECORDED.get(function)
        if name is None or not isinstance(result, Tensor) or not args or result is args[0]:
            return result
        if _torch.has_saved_tensors_hooks():  # they may round what is saved, and a pattern saves other tensors
            return result
        tensors = [x for x in (args[0] if name == "cat" else args) if isinstance(x, Tensor)]
        if result.requires_grad != any(x.requires_grad for x in tensors):  # as under no_grad
            return result
        self._made[id(result)] = _Made(name, tuple(args), kwargs, tuple((x, _state(x)) for x in (result, *tensors)))
        if name in ("mul", "add") and result.ndim > 1 and result.numel() and result.is_floating_point():
            for a, b in self._sides(result, name):
                found = self._rotary(a, b) if name == "add" else self._rms_norm(a, b) or self._gated(a, b)
                if found:
                    return self._replacing(result, found())
        return result

    def _replacing(self, old: Tensor, new: Tensor) -> Tensor:
        operands, stack = set(new.grad_fn.next_functions) if new.grad_fn else set(), [old]
        while stack:
            x = stack.pop()
            if x.grad_fn and (x.grad_fn, x.output_nr) not in operands and id(x) in self._made:
                self.bypassed.add(id(x))
                stack += [operand for operand, _ in self._made[id(x)].states[1:]]
        return new

    def ungrouped(self, x: Tensor) -> Tensor:
        """Keys or values before each of their heads was repeated."""
        match self._call(x):
            case ("repeat_interleave", (Tensor() as source, int(), 1 | -3), {}) if x.ndim == 4:
                return source
            case ("repeat_interleave", (Tensor() as source, int()), {"dim": 1 | -3}) if x.ndim == 4:
                return source
            case ("reshape", (Tensor() as wide, *_), _) if wide.ndim == 5 and (x.size(0), *x.shape[2:]) == (
                wide.size(0),
                *wide.shape[3:],
            ):
                match self._call(wide):
                    case ("expand", (source, *_), _) if source.shape == (*wide.shape[:2], 1, *wide.shape[3:]):
                        return source.squeeze(2)  # type: ignore[no-any-return]
        return x

    def _call(self, x: Any) -> tuple[str, tuple[Any, ...], dict[str, Any]] | None:
        made = self._made.get(id(x))
        if made is None or any(_state(tensor) != state for tensor, state in made.states):
            return None
        return made.name, made.args, made.kwargs

    def _sides(self, x: Any, name: str) -> Iterator[tuple[Any, Any]]:
        """The operands of a sum or product, in both orders."""
        match self._call(x):
            case (found, (a, b), kwargs) if found == name and not kwargs:
                yield from ((a, b), (b, a))

    def _before_cast(self, x: Tensor) -> Tensor:
        match self._call(x):
            case ("to", (source, *_), _) if source.is_floating_point():
                return source  # type: ignore[no-any-return]
        return x

    def _rms_norm(self, weight: Any, normalized: Any) -> Callable[[], Tensor] | None:
        """weight * (x * rsqrt(mean(x ** 2) + eps)), with the inner part perhaps in float32."""
        if not (isinstance(weight, Tensor) and isinstance(normalized, Tensor) and weight.is_floating_point()):
            return None
        for wide, scale in self._sides(self._before_cast(normalized), "mul"):
            if (eps := self._epsilon(scale, wide)) is not None and weight.shape == wide.shape[-1:]:
                x = wide if wide.dtype == normalized.dtype else self._before_cast(wide)
                if x.dtype == normalized.dtype and wide.dtype == torch.promote_types(x.dtype, torch.float32):
                    return lambda: _RmsNorm.apply(x, weight, eps)  # noqa: B023
        return None

    def _epsilon(self, scale: Any, x: Any) -> float | None:
        match self._call(scale):
            case ("rsqrt", (total,), _):
                sides = self._sides(total, "add")
                return next((eps for mean, eps in sides if type(eps) is float and self._is_mean_square(mean, x)), None)
        return None

    def _is_mean_square(self, mean: Any, x: Any) -> bool:
        match self._call(mean):
            case ("mean", (squares, *rest), kwargs):
                given = dict(zip(("dim", "keepdim"), rest, strict=False)) | kwargs
                match self._call(squares):
                    case ("pow", (base, int(2) | float(2)), _) | ("square", (base,), _):
                        return base is x and given == {"dim": -1, "keepdim": True}
        return False

    def _gated(self, active: Any, up: Any) -> Callable[[], Tensor] | None:
        match self._call(active):
            case ("silu" | "gelu" as name, (gate,), kwargs) if isinstance(up, Tensor):
                kind = kwargs.get("approximate", "none") if name == "gelu" else name
                if (gate.shape, gate.dtype) == (up.shape, up.dtype):
                    return lambda: _Gated.apply(gate, up, kind)
        return None

    def _rotary(self, straight: Any, turned: Any) -> Callable[[], Tensor] | None:
        """x * cos + cat(-x[..., half:], x[..., :half]) * sin"""
        for x, cos in self._sides(straight, "mul"):
            for swapped, sin in self._sides(turned, "mul"):
                if self._is_half_turn(swapped, x) and _is_table(cos, x) and _is_table(sin, x):
                    return lambda: _Rotary.apply(x, cos, sin)  # noqa: B023
        return None

    def _is_half_turn(self, swapped: Any, x: Any) -> bool:
        match self._call(swapped):
            case ("cat", ([negated, first],), {"dim": -1}) | ("cat", ([negated, first], -1), _):
                half, odd = divmod(swapped.size(-1), 2)
                match self._call(negated):
                    case ("neg", (second,), _) if not odd and swapped.dtype == first.dtype:
                        return self._is_slice(first, x, slice(half)) and self._is_slice(second, x, slice(half, None))
        return False

    def _is_slice(self, part: Tensor, x: Any, wanted: slice) -> bool:
        match self._call(part):
            case ("__getitem__", (source, (rest, slice() as given)), _):
                return source is x and rest is Ellipsis and given == wanted
        return False


def _state(x: Tensor) -> tuple[int, bool]:
    """Changes if the tensor is written to or detached, or turns out to be the result of a custom `Function`."""
    return _torch.version(x), x.requires_grad


def _is_table(table: Any, x: Tensor) -> bool:
    if not isinstance(table, Tensor) or table.requires_grad or not table.is_floating_point():
        return False
    return x.ndim == 4 and table.shape[-1:] == x.shape[-1:] and torch.broadcast_shapes(table.shape, x.shape) == x.shape


def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Any:
    """`F.rms_norm`."""
    usual = weight is not None and tuple(normalized_shape) == weight.shape == input.shape[-1:]
    if _torch.has_saved_tensors_hooks():
        return NotImplemented
    if not usual or eps is None or input.ndim < 2 or not input.numel() or not input.is_floating_point():
        return NotImplemented
    return _RmsNorm.apply(widened(input), weight, float(eps)).to(input.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Any:
        result, scale = ops.rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ops.rms_norm_backward(grad, *ctx.saved_tensors), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: str) -> Any:
        ctx.save_for_backward(gate, up)
        ctx.kind = kind
        return ops.gated(gate, up, kind)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *ops.gated_backward(grad, *ctx.saved_tensors, ctx.kind), None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return ops.rotary(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ops.rotary_backward(grad, *ctx.saved_tensors), None, None
