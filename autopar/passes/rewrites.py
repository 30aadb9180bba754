"""Operators spelled in terms of others, so that few need a rule. Each returns NotImplemented to decline."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import ops
from autopar.passes import attention
from autopar.passes.views import clamped

aten = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = dict(attention.REWRITES)


def _rewrites(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(operators, function))
        return function

    return register


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Copying and joining


@_rewrites(aten.copy.default)
def _copy(target: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    return source.to(target.dtype).reshape(source.shape[max(0, source.ndim - target.ndim) :]).expand(target.shape)


@_rewrites(aten.fill.Tensor)
def _fill(target: Tensor, value: Tensor) -> Tensor:
    return value.to(target.dtype).expand(target.shape)


@_rewrites(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int) -> Any:
    dtype = torch.cat(list(tensors), dim).dtype
    kept = [x.to(dtype) for x in tensors if x.numel()]
    if not kept or (len(kept) == len(tensors) > 1 and all(x.dtype == dtype for x in tensors)):
        return NotImplemented
    return torch.cat(kept, dim) if len(kept) > 1 else kept[0]


@_rewrites(aten.stack.default)
def _stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@_rewrites(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + tuple(x.shape), strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


@_rewrites(aten.slice_backward.default)
def _slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, start: int, _end: int, step: int) -> Any:
    dim %= grad.ndim
    start, length = clamped(start, sizes[dim]), grad.size(dim)
    if step > 1:
        gaps = [0, 0] * (grad.ndim - dim - 1) + [0, step - 1]
        grad, length = aten.constant_pad_nd(grad.unsqueeze(dim + 1), gaps).flatten(dim, dim + 1), length * step
    widths = [0, 0] * (grad.ndim - dim - 1) + [start, sizes[dim] - start - length]
    return aten.constant_pad_nd(grad, widths) if any(widths) else grad


@_rewrites(aten.select_backward.default)
def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Any:
    index = clamped(index, sizes[dim])
    return _slice_backward(grad.unsqueeze(dim), sizes, dim, index, index + 1, 1)


@_rewrites(aten.slice_scatter.default)
def _slice_scatter(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Any:
    start, end = clamped(start or 0, x.size(dim)), x.size(dim) if end is None else clamped(end, x.size(dim))
    source = source.to(x.dtype)
    if step > 1:
        index = torch.arange(x.size(dim), device=x.device).view([-1] + [1] * (x.ndim - dim % x.ndim - 1))
        chosen = (index >= start) & (index < end) & ((index - start) % step == 0)
        return torch.where(chosen, _slice_backward(source, x.shape, dim, start, end, step), x)
    return torch.cat([aten.slice(x, dim, 0, start), source, aten.slice(x, dim, max(start, end))], dim)


@_rewrites(aten.select_scatter.default)
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Any:
    index = clamped(index, x.size(dim))
    return _slice_scatter(x, source.unsqueeze(dim), dim, index, index + 1, 1)


@_rewrites(aten.index_put.default)
def _masked_put(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool) -> Any:
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype != torch.bool or value.numel() != 1:
        return NotImplemented
    value = value.reshape(()).to(x.dtype)
    return torch.where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), x + value if accumulate else value, x)


@_rewrites(aten._unsafe_index.Tensor)
def _unsafe_index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, indices)


@_rewrites(aten._unsafe_index_put.default)
def _unsafe_index_put(*args: Any) -> Any:
    return aten.index_put(*args)


# Statistics, as sums: those can be split along the dims that they reduce


@_rewrites(aten.sum.default)
def _sum(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.sum(list(range(x.ndim)), dtype=dtype)


REWRITES[aten.max.default] = lambda x: x.amax()
REWRITES[aten.min.default] = lambda x: x.amin()


def _count(x: Tensor, dims: list[int] | None) -> int:
    return math.prod(x.size(dim) for dim in dims) if dims and x.ndim else x.numel()


@_rewrites(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return (_wide(x.to(dtype or x.dtype)).sum(dims, keepdim) / _count(x, dims)).to(dtype or x.dtype)


@_rewrites(aten.var_mean.correction)
def _var_mean(x: Tensor, dims: list[int] | None, correction: float | None, keepdim: bool) -> Any:
    if x.is_complex():
        return NotImplemented
    mean = _mean(_wide(x), dims, True)
    centered = _wide(x) - mean
    var = (centered * centered).sum(dims, keepdim) / max(0, _count(x, dims) - (1 if correction is None else correction))
    return var.to(x.dtype), mean.reshape(var.shape).to(x.dtype)


@_rewrites(aten.var.correction)
def _var(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if x.is_complex() else _var_mean(x, *args, **kwargs)[0]


@_rewrites(aten.native_batch_norm_backward.default)
def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    _, _, mean, rstd, training, _, wanted = rest  # the frontend's forward returns the statistics in both modes
    dims, channels = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    grad, centered = _wide(grad), _wide(x) - mean.view(channels)
    dbias, dweight = grad.sum(dims), (grad * centered).sum(dims) * rstd
    if training:
        count = _count(x, dims)
        grad = grad - (dbias / count).view(channels) - centered * (dweight * rstd / count).view(channels)
    dx = grad * (rstd if weight is None else rstd * weight).view(channels)
    dtype = x.dtype if weight is None else weight.dtype
    found = (dx.to(x.dtype), dweight.to(dtype), dbias.to(dtype))
    return [gradient if want else None for gradient, want in zip(found, wanted, strict=True)]


@_rewrites(aten.convolution_backward.default)
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *rest: Any) -> Any:
    *settings, wanted = rest
    if not wanted[2]:
        return NotImplemented
    others = aten.convolution_backward(grad, x, weight, None, *settings, [*wanted[:2], False])
    return *others[:2], grad.sum([0, *range(2, grad.ndim)])


# Random operators, from the one that autopar can split and repeat


def _uniform(shape: Sequence[int], dtype: torch.dtype | None = None) -> Any:
    """A draw has 24 bits. A model asks for float64 to get more, as for the tails of Gumbel noise."""
    drawn = ops.uniform(None, list(shape))
    return drawn.double() + _uniform(shape).double() * 2**-24 if dtype == torch.float64 else drawn


def _rand(shape: Sequence[int], dtype: torch.dtype | None) -> Any:
    if (dtype := dtype or torch.get_default_dtype()).is_complex:
        return _between(0, 1, shape, dtype)
    steps = 2 / torch.finfo(dtype).eps  # rounding to a narrow dtype must not give 1
    return (_uniform(shape, dtype) if dtype.itemsize > 2 else (_uniform(shape) * steps).floor() / steps).to(dtype)


def _between(low: float, high: float, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """What rounds to `high` becomes `low`, as in torch's kernels."""
    if dtype.is_complex:
        return torch.complex(*(_between(low, high, shape, dtype.to_real()) for _ in range(2)))
    drawn = low + (high - low) * _rand(shape, dtype)
    return drawn.masked_fill(drawn == high, low)


def _normal(mean: float, std: float, shape: Sequence[int], dtype: torch.dtype | None) -> Any:
    if dtype is not None and dtype.is_complex:
        return torch.complex(*(_normal(mean, std / math.sqrt(2), shape, dtype.to_real()) for _ in range(2)))
    return mean + std * _randn(shape, dtype)


def _randn(shape: Sequence[int], dtype: torch.dtype | None) -> Any:
    if dtype is not None and dtype.is_complex:
        return _normal(0, 1, shape, dtype)
    radius, angle = (-2 * (1 - _uniform(shape, dtype)).log()).sqrt(), 2 * math.pi * _uniform(shape)
    return (radius * angle.cos()).to(dtype or torch.get_default_dtype())


def _randint(low: int, high: int, shape: Sequence[int], dtype: torch.dtype | None) -> Any:
    first, second, third = ((_uniform(shape) * 2**21).long() for _ in range(3))
    return ((first * 2**42 + second * 2**21 + third) % (high - low) + low).to(dtype or torch.int64)


def _exponential(shape: Sequence[int], dtype: torch.dtype) -> Any:
    half_step = 2**-49 if dtype == torch.float64 else 2**-25
    return -(_uniform(shape, dtype).double() + half_step).log()


@_rewrites(aten.multinomial.default)
def _multinomial(weights: Tensor, count: int, replacement: bool, **_: Any) -> Any:
    is_valid = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
    aten._assert_async(is_valid, "multinomial: the probabilities hold `inf`, `nan` or a negative one, or are all zero")
    if not replacement:
        return (weights / _exponential(weights.shape, weights.dtype)).topk(count).indices
    shape = [*weights.shape[:-1], count, weights.size(-1)]
    return (weights.unsqueeze(-2) / _exponential(shape, weights.dtype)).argmax(-1)


@_rewrites(aten.native_dropout.default)
def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    p = 0 if train is False else p
    kept = _uniform(x.shape) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


REWRITES |= {
    aten.rand.default: lambda shape, dtype, **_: _rand(shape, dtype),
    aten.rand_like.default: lambda x, dtype, **_: _rand(x.shape, dtype or x.dtype),
    aten.uniform.default: lambda x, low, high, **_: _between(low, high, x.shape, x.dtype),
    aten.randn.default: lambda shape, dtype, **_: _randn(shape, dtype),
    aten.randn_like.default: lambda x, dtype, **_: _randn(x.shape, dtype or x.dtype),
    aten.normal_functional.default: lambda x, mean, std, **_: _normal(mean, std, x.shape, x.dtype),
    aten.normal.Tensor_float: lambda mean, std, **_: mean + std * _randn(mean.shape, mean.dtype),
    aten.normal.float_Tensor: lambda mean, std, **_: mean + std * _randn(std.shape, std.dtype),
    aten.normal.Tensor_Tensor: lambda mean, std, **_: mean + std * _randn((mean + std).shape, mean.dtype),
    aten.normal.float_float: lambda mean, std, shape, dtype, **_: _normal(mean, std, shape, dtype),
    aten.randint.default: lambda high, shape, dtype, **_: _randint(0, high, shape, dtype),
    aten.randint.low: lambda low, high, shape, dtype, **_: _randint(low, high, shape, dtype),
    aten.randint_like.default: lambda x, high, dtype, **_: _randint(0, high, x.shape, dtype or x.dtype),
    aten.randint_like.low_dtype: lambda x, low, high, dtype, **_: _randint(low, high, x.shape, dtype or x.dtype),
    aten.randperm.default: lambda n, dtype, **_: _randint(0, 2**62, [n], None).argsort().to(dtype or torch.int64),
    aten.bernoulli.default: lambda p, **_: (_uniform(p.shape) < p).to(p.dtype),
    aten.bernoulli.p: lambda x, p, **_: (_uniform(x.shape) < p).to(x.dtype),
    aten.bernoulli.Tensor: lambda x, p, **_: (_uniform(x.shape) < p).to(x.dtype),
    aten.exponential.default: lambda x, rate, **_: (_exponential(x.shape, x.dtype) / rate).to(x.dtype),
}
