"""The quantized formats that checkpoints come in: float8 with scales, and MXFP4. Both are read as dense weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.ir.layout import Shape
from autopar.runtime.parameters.readers import Part, Reader, all_of

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float, by the Open Compute Project's Microscaling Formats 1.0."""
BLOCK = 128
"""Of DeepSeek's block scales, which cover an edge block that is cut short too."""


def expanded(stored: Mapping[str, Reader]) -> dict[str, Reader]:
    """The stored tensors, and for each weight that is in one of these formats, the dense one."""
    found = dict(stored)
    for key, x in stored.items():
        stem = key.removesuffix("_blocks")
        # Despite its name, DeepSeek's `weight_scale_inv` multiplies too.
        scales = stored.get(f"{key}_scale_inv") or stored.get(f"{key}_scale")
        if _is_float8(x) and scales and scales.dtype.is_floating_point and not _is_float8(scales):
            found[key] = _Float8(x, scales)
        elif stem != key and x.dtype == torch.uint8 and len(x.shape) == 4 and f"{stem}_scales" in stored:
            found[stem] = _Mxfp4(x, stored[f"{stem}_scales"])
    return found


def without_codes(stored: Mapping[str, Reader]) -> dict[str, Reader] | None:
    """As `expanded`, less the tensors that the dense weights were made from. None if other codes are left."""
    found = expanded(stored)
    for key in [key for key, x in found.items() if x is not stored.get(key)]:
        for end in ("scale_inv", "scale", "blocks", "scales"):
            found.pop(f"{key}_{end}", None)
    return None if any(x.dtype.itemsize == 1 and x.dtype != torch.bool for x in found.values()) else found


def _is_float8(x: Reader) -> bool:
    return x.dtype.is_floating_point and x.dtype.itemsize == 1


class _Float8(Reader):
    """A model that is in float8 itself gets the codes."""

    def __init__(self, codes: Reader, scales: Reader) -> None:
        self._codes, self._scales, self.shape, self.dtype = codes, scales, codes.shape, torch.float32

    def read(self, part: Part, into: Tensor) -> None:
        if into.itemsize == 1:
            self._codes.read(part, into)
        else:
            scales = self._scales.new(all_of(self._scales.shape), "cpu")
            into.copy_(from_float8(self._codes.new(part, "cpu"), scales, part, self.shape))


class _Mxfp4(Reader):
    """A stack of weights, which gpt-oss multiplies by from the other side."""

    def __init__(self, blocks: Reader, exponents: Reader) -> None:
        self._stored, self.dtype = (blocks, exponents), torch.float32
        experts, columns, count, size = blocks.shape
        self.shape = experts, 2 * count * size, columns

    def read(self, part: Part, into: Tensor) -> None:
        for index, target in enumerate(into, part[0].start):
            blocks, exponents = (x.new((slice(index, index + 1), *all_of(x.shape[1:])), "cpu") for x in self._stored)
            target.copy_(from_mxfp4(blocks, exponents)[0][part[1:]])


def from_float8(codes: Tensor, scales: Tensor, part: Part, whole: Shape) -> Tensor:
    """`codes` is a `part` of the whole. There is one scale for the tensor, for each row, or for each block."""
    scales = scales.float().reshape(*scales.shape, *[1] * (len(whole) - scales.ndim))
    for dim, (cut, size) in enumerate(zip(part, whole, strict=True)):
        count = scales.size(dim)
        run = BLOCK if count == -(-size // BLOCK) else size // count
        if run != BLOCK and size % count:
            raise UsageError(f"a float8 weight of shape {list(whole)} has scales of shape {list(scales.shape)}")
        scales = (
            scales.index_select(dim, torch.arange(cut.start, cut.stop, device="cpu") // run) if count > 1 else scales
        )
    return codes.float() * scales


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device="cpu")
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
    return torch.ldexp(values, exponents.int()[..., None] - 127).flatten(-2).mT
