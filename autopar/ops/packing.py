"""Matrices in few bits. Each block of a row has a scale of its own, so a shard never needs another's.

A packed tensor is bytes, of shape (..., rows, blocks, bytes of a block): first the block's codes, then its scale.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear  # as it is now: a script's patch is for its own calls

from autopar.ops.defining import define

NF4 = (
    -1.0,
    -0.6962,
    -0.5251,
    -0.3949,
    -0.2844,
    -0.1848,
    -0.0911,
    0.0,
    0.0796,
    0.1609,
    0.2461,
    0.3379,
    0.4407,
    0.5626,
    0.723,
    1.0,
)
"""The quantiles of a normal distribution that QLoRA uses (Dettmers et al., 2023), rounded as in torchao."""
BNB_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""The same to the precision of float32, as in bitsandbytes."""
BNB_FP4 = tuple(sign * x / 12 for sign in (1, -1) for x in (0, 0.0625, 8, 12, 4, 6, 2, 3))
"""The values of bitsandbytes' 4-bit floats."""
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALLEST_BLOCK = 16
AT_ONCE = 2**18
"""Elements. Unless they are fused, `pack` and `unpack` take this many at a time, to bound their temporaries."""


@dataclass(frozen=True)
class Format:
    """How a block is stored: a code of so many bits for each element, and then a scale."""

    bits: int
    block: int
    """The most elements that share a scale. A row that it does not divide gets smaller blocks."""
    scale_bytes: int
    """Four for a float32; one for a power of two."""
    table: tuple[float, ...] = ()
    """With 4 bits, each code's value."""

    def block_of(self, length: int) -> int:
        """The size of the blocks in a row of this length. 0 if such a row cannot be packed."""
        return block if (block := math.gcd(length, self.block)) >= SMALLEST_BLOCK else 0

    def packed_shape(self, shape: Sequence[int], block: int) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // block, block * self.bits // 8 + self.scale_bytes)

    def dense_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-2] * (shape[-1] - self.scale_bytes) * 8 // self.bits)


FORMATS = {
    "nf4": Format(4, 64, 4, NF4),
    "bnb_nf4": Format(4, 64, 4, BNB_NF4),
    "bnb_fp4": Format(4, 64, 4, BNB_FP4),
    "int8": Format(8, 128, 4),
    "float8": Format(8, 128, 4),
    "mxfp8": Format(8, 32, 1),
}


def exponent_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The exponent of the least power of two that divides `largest` into the range of a float8 dtype."""
    return (largest.float() / torch.finfo(dtype).max).log2().ceil().clamp(-126, 126)


def signed_byte(words: Tensor, index: int) -> Tensor:
    """One byte of each int32, counting from the lowest."""
    return (words << (24 - 8 * index)) >> 24


def assemble(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """A packed tensor, from each block's codes, one to a byte, and its scale. For "mxfp8" that is an exponent."""
    if FORMATS[format].bits == 4:
        low, high = codes.chunk(2, -1)
        codes = low + high * 16
    if FORMATS[format].scale_bytes == 1:
        return torch.cat([codes, (scales + 127).to(torch.uint8)], -1)
    word = scales.float().view(torch.int32)
    return torch.cat([codes, *(signed_byte(word, index).to(torch.int8).view(torch.uint8) for index in range(4))], -1)


def packed(x: Tensor, format: str, block: int) -> Tensor:
    blocks = x.float().unflatten(-1, (x.size(-1) // block, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    if format == "mxfp8":
        exponent = exponent_for(largest, E4M3)
        return assemble((blocks * torch.exp2(-exponent)).to(E4M3).view(torch.uint8), exponent.nan_to_num(), format)
    scale = largest / {"int8": 127, "float8": torch.finfo(E4M3).max}.get(format, 1)
    units = blocks / torch.where(scale > 0, scale, 1)
    if table := FORMATS[format].table:
        levels, codes = torch.tensor(table, device=x.device).sort(stable=True)
        return assemble(codes.to(torch.uint8)[torch.bucketize(units, (levels[1:] + levels[:-1]) / 2)], scale, format)
    return assemble(
        (units.round().to(torch.int8) if format == "int8" else units.to(E4M3)).view(torch.uint8), scale, format
    )


def values_and_scales(
    x: Tensor, format: str, decode: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """A packed tensor's values and scales by block, in float32. `decode` looks up a byte's low 4-bit code."""
    count = FORMATS[format].scale_bytes
    codes, tail = x[..., :-count], [x[..., x.size(-1) - count + i, None].to(torch.int32) for i in range(count)]
    if count == 1:
        return codes.view(E4M3).float(), torch.exp2(tail[0].float() - 127)
    scale = (tail[0] | tail[1] << 8 | tail[2] << 16 | tail[3] << 24).view(torch.float32)
    if format == "int8":  # Inductor's CPU code widens signed bytes one by one
        return signed_byte(codes.to(torch.int32), 0).float(), scale
    if format == "float8":
        return codes.view(E4M3).float(), scale
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=x.device)[:, None]  # a `cat` would not fuse
    halves = (codes[..., None, :] >> shifts).to(torch.int32)
    return (decode(halves) if decode else table_values(halves, format)).flatten(-2), scale


def unpacked(x: Tensor, format: str, dtype: torch.dtype, decode: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    values, scales = values_and_scales(x, format, decode)
    return (values * scales).to(dtype).flatten(-2)


def multiplied(bias: Tensor | None, a: Tensor, weight: Tensor, transposed: bool, format: str) -> Tensor:
    """`packed_mm` as one reduction, so that a fusing compiler reads each of the weight's bytes once."""
    values, scales = values_and_scales(weight, format)
    if transposed and FORMATS[format].table:
        codes = weight[..., :-4].to(torch.int32)
        low, high = a.float().view(a.size(0), 1, weight.size(1), -1).chunk(2, -1)
        product = ((table_values(codes, format) * low + table_values(codes >> 4, format) * high) * scales).sum((-2, -1))
    elif transposed:
        product = (values * scales * a.float().view(a.size(0), 1, weight.size(1), -1)).sum((-2, -1))
    else:
        product = (values * scales * a.float()[..., None, None]).sum(1).flatten(1)
    return biased(product, bias).to(a.dtype)


def biased(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias


def table_values(codes: Tensor, format: str) -> Tensor:
    """The values of the lowest four bits of int32s. The table is a tree of selections, which vectorizes."""
    found: list[Any] = list(FORMATS[format].table)
    for bit in range(4):
        is_set = (codes << (31 - bit)) < 0
        found = [torch.where(is_set, odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)]
    return found[0].float()  # type: ignore[no-any-return]


def _in_parts(function: Callable[[Tensor], Tensor], rows: Tensor, result: Tensor) -> Tensor:
    """Fill `result` with `function` of `rows`, a few rows at a time."""
    step = max(1, AT_ONCE // max(1, math.prod(rows.shape[1:]), math.prod(result.shape[1:])))
    for part, target in zip(rows.split(step), result.split(step), strict=True):
        target.copy_(function(part))
    return result


def _blank_packed(x: Tensor, format: str, block: int) -> Tensor:
    return x.new_empty(FORMATS[format].packed_shape(x.shape, block), dtype=torch.uint8)


def _blank_dense(x: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty(FORMATS[format].dense_shape(x.shape), dtype=dtype)


def _pack(x: Tensor, format: str, block: int) -> Tensor:
    result = _blank_packed(x, format, block)
    _in_parts(functools.partial(packed, format=format, block=block), x.flatten(0, -2), result.flatten(0, -3))
    return result


def _unpack(x: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    result = _blank_dense(x, format, dtype)
    table = torch.tensor(FORMATS[format].table * 16, dtype=torch.float32, device=x.device)
    decoding = functools.partial(unpacked, format=format, dtype=dtype, decode=table.__getitem__)
    _in_parts(decoding, x.flatten(0, -3), result.flatten(0, -2))
    return result


def _packed_mm(bias: Tensor | None, a: Tensor, weight: Tensor, transposed: bool, format: str) -> Tensor:
    matrix = _unpack(weight, format, a.dtype)
    return linear(a, matrix if transposed else matrix.T, bias)


def _blank_product(_bias: Tensor | None, a: Tensor, weight: Tensor, transposed: bool, format: str) -> Tensor:
    return a.new_empty(a.size(0), FORMATS[format].dense_shape(weight.shape)[0 if transposed else 1])


pack = define("pack(Tensor x, str format, int block) -> Tensor", _pack, _blank_packed)
unpack = define("unpack(Tensor x, str format, ScalarType dtype) -> Tensor", _unpack, _blank_dense)
# `a` times a packed weight, or times its transpose.
packed_mm = define(
    "packed_mm(Tensor? bias, Tensor a, Tensor weight, bool transposed, str format) -> Tensor",
    _packed_mm,
    _blank_product,
)

FUSED = {pack: packed, unpack: unpacked, packed_mm: multiplied}
"""What stands in for the operators in code that is fused."""
