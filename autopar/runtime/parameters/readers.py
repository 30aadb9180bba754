"""Readers: tensors that are known by how to read any part of them, such as a cast of a stack of stored matrices."""

import abc
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from autopar.frontend.quantization import Codec
from autopar.ir.layout import Shape
from autopar.runtime.offload.folder import Source

Part = tuple[slice, ...]
"""A start and a stop for each dim."""


def all_of(shape: Sequence[int]) -> Part:
    return tuple(slice(0, size) for size in shape)


def shape_of(part: Part) -> Shape:
    return tuple(cut.stop - cut.start for cut in part)


class Reader(abc.ABC):
    """A contiguous tensor whose values never change."""

    shape: Shape
    dtype: torch.dtype
    codec: Codec | None = None
    """If the values come quantized, the packed form that holds them exactly."""

    @abc.abstractmethod
    def read(self, part: Part, into: Tensor) -> None:
        """Copy a part to a tensor of that shape, which may have any dtype, strides and device."""

    def new(self, part: Part, device: torch.device | str) -> Tensor:
        """A part, in memory of its own."""
        self.read(part, result := torch.empty(shape_of(part), dtype=self.dtype, device=device))
        return result

    def packed(self, part: Part, codec: Codec, device: torch.device) -> Tensor:
        """Some whole rows, quantized."""
        return codec.encode(self.new(part, device))

    def source_of(self, part: Part) -> Source | None:
        """Where the part lies in a file, if it is one run of bytes there."""
        return None

    def cast(self, dtype: torch.dtype) -> "Reader":
        return self if dtype == self.dtype else _Cast(self, dtype)

    def view(self, like: Tensor) -> "Reader":
        """The view that has the sizes, strides and offset of `like`."""
        return self if like.shape == self.shape and like.is_contiguous() else _View(self, like)


class InMemory(Reader):
    """A tensor that has been read already."""

    def __init__(self, values: Tensor) -> None:
        self._values, self.shape, self.dtype = values, tuple(values.shape), values.dtype

    def read(self, part: Part, into: Tensor) -> None:
        into.copy_(self._values[part])


class Joined(Reader):
    """`torch.cat`. Pieces outside the part are not read."""

    def __init__(self, pieces: Sequence[Reader], dim: int, like: Tensor) -> None:
        self._pieces, self._dim, self.shape, self.dtype = pieces, dim, tuple(like.shape), like.dtype

    def read(self, part: Part, into: Tensor) -> None:
        dim, cut, start = self._dim, part[self._dim], 0
        for piece in self._pieces:
            first, last = max(cut.start, start), min(cut.stop, start + piece.shape[dim])
            if first < last:
                own = (*part[:dim], slice(first - start, last - start), *part[dim + 1 :])
                piece.read(own, into.narrow(dim, first - cut.start, last - first))
            start += piece.shape[dim]


class _Cast(Reader):
    def __init__(self, inner: Reader, dtype: torch.dtype) -> None:
        self._inner, self.shape, self.dtype = inner, inner.shape, dtype
        self.codec = replace(inner.codec, dtype=dtype) if inner.codec and dtype.is_floating_point else None

    def read(self, part: Part, into: Tensor) -> None:
        if into.dtype == self.dtype:
            self._inner.read(part, into)
        else:
            into.copy_(self.new(part, into.device))

    def packed(self, part: Part, codec: Codec, device: torch.device) -> Tensor:
        return self._inner.packed(part, codec, device) if self.codec else super().packed(part, codec, device)


class _View(Reader):
    """If it only narrows, permutes and adds dims, no more than the part is read. Otherwise the whole base is."""

    def __init__(self, base: Reader, like: Tensor) -> None:
        self._base, self.shape, self.dtype = base, tuple(like.shape), base.dtype
        self._strides, self._offset = like.stride(), int(like.storage_offset())

    def read(self, part: Part, into: Tensor) -> None:
        if not into.numel():
            return
        offset = self._offset + sum(cut.start * stride for cut, stride in zip(part, self._strides, strict=True))
        if box := self._box(into, offset):
            own, strides = box
            self._base.read(own, into.as_strided(shape_of(own), strides))
        else:
            into.copy_(self._base.new(all_of(self._base.shape), "cpu").as_strided(into.shape, self._strides, offset))

    def _box(self, into: Tensor, offset: int) -> tuple[Part, list[int]] | None:
        """The part of the base that fills `into`, if there is one, and the strides of `into` along the base's dims."""
        long = [dim for dim, size in enumerate(into.shape) if size > 1]
        by_stride = {self._strides[dim]: dim for dim in long}
        part, strides, step, matched = list[slice](), list[int](), 1, 0
        for size in reversed(self._base.shape):
            dim, start = by_stride.get(step) if size > 1 else None, offset // step % size
            stop = start + (1 if dim is None else into.size(dim))
            if stop > size:
                return None
            part.insert(0, slice(start, stop))
            strides.insert(0, 1 if dim is None else into.stride(dim))
            step, matched = step * size, matched + (dim is not None)
        return (tuple(part), strides) if matched == len(long) else None
