"""16-bit matmuls on a GPU, with what `aten.mm` lacks: a float32 result or accumulator, and odd sizes at full speed.

Tensor cores need each row to start at a multiple of 16 bytes. So a wide result with an odd row length, such as the
logits of 50,257 words, gets padding between its rows, and an odd size is split into a multiple of 8 and a short rest.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from autopar.ops import autotune
from autopar.ops.defining import define
from autopar_kernels import ALIGNMENT, empty_aligned, is_odd

Product = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""Writes `a @ b` to its first argument, or with the flag adds it there, and returns that."""


def empty_result(a: Tensor, b: Tensor, transposed: bool, dtype: torch.dtype, _live: Tensor | None = None) -> Tensor:
    """An empty result. A float32 one is a weight's gradient, which must be contiguous."""
    shape = a.size(int(transposed)), b.size(1)
    return empty_aligned(a, shape, dtype) if dtype == a.dtype else a.new_empty(shape, dtype=dtype)


def _matmul(a: Tensor, b: Tensor, transposed: bool, dtype: torch.dtype, _live: Tensor | None = None) -> Tensor:
    return multiply(empty_result(a, b, transposed, dtype), a.T if transposed else a, b, adds=False)


def _add_matmul(total: Tensor, a: Tensor, b: Tensor, transposed: bool, _live: Tensor | None = None) -> None:
    multiply(total, a.T if transposed else a, b, adds=True)


def multiply(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> Tensor:
    """The fastest `Product` for these operands."""
    product = _same_dtype if out.dtype == a.dtype else _widening(a.device, a.dtype, out.dtype)
    if not any(is_odd(x.size(0 if x.stride(0) == 1 else 1)) for x in (out, a, b)):
        return product(out, a, b, adds)
    products: dict[str, Product] = {"whole": product, "split": functools.partial(_split, product)}
    key = ("matmul", *(n.bit_length() for n in (*a.shape, b.size(1))), a.stride(0) == 1, a.dtype, out.dtype)
    trials = {name: functools.partial(_into_new, each, out) for name, each in products.items()}
    return products[autotune.name_of_fastest(key, trials, lambda: (a, b))](out, a, b, adds)


def _into_new(product: Product, like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return product(like.new_empty_strided(like.shape, like.stride()), a, b, False)


def _split(product: Product, out: Tensor, a: Tensor, b: Tensor, adds: bool) -> Tensor:
    def parts(size: int) -> list[slice]:
        return [slice(size - size % ALIGNMENT), slice(size - size % ALIGNMENT, size)] if is_odd(size) else [slice(size)]

    for rows, columns in itertools.product(parts(len(a)), parts(b.size(1))):
        for index, inner in enumerate(parts(len(b))):
            product(out[rows, columns], a[rows, inner], b[inner, columns], adds or index > 0)
    return out


def _same_dtype(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> Tensor:
    return out.addmm_(a, b) if adds else torch.mm(a, b, out=out)


def _cast_after(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> Tensor:
    return out.add_(a @ b) if adds else out.copy_(a @ b)


def _cast_inside(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> Tensor:
    return torch.addmm(out, a, b, out.dtype, out=out) if adds else torch.mm(a, b, out.dtype, out=out)


@functools.cache
def _widening(device: torch.device, narrow: torch.dtype, wide: torch.dtype) -> Product:
    """The product whose result is wider than its operands. Some GPUs and builds let cuBLAS write it directly."""

    def twice(product: Product, a: Tensor, b: Tensor) -> Tensor:
        return product(product(a.new_empty(len(a), b.size(1), dtype=wide), a, b, False), a, b, True)

    def sample() -> tuple[Tensor, Tensor]:
        x = torch.randn(64, 32, dtype=narrow, device=device, generator=torch.Generator(device).manual_seed(0))
        return x.T, x.flip(0)

    products = {
        "a cast after the matmul": functools.partial(twice, _cast_after),
        "out_dtype": functools.partial(twice, _cast_inside),
    }
    works = autotune.preferred(("widening", narrow, wide), products, sample) is products["out_dtype"]
    return _cast_inside if works else _cast_after


# `a @ b`, or `a.T @ b` if `transposed`. With `live`, the sum is over tokens, as that of `live_outer` is.
matmul = define(
    "matmul(Tensor a, Tensor b, bool transposed, ScalarType dtype, Tensor? live=None) -> Tensor", _matmul, empty_result
)
add_matmul_ = define(
    "add_matmul_(Tensor(a!) total, Tensor a, Tensor b, bool transposed, Tensor? live=None) -> ()",
    _add_matmul,
    lambda *_: None,
)
