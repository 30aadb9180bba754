"""Files of tensors, in the format of safetensors or of `torch.save`. Reading leaves none of their pages in memory."""

import abc
import functools
import json
import math
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.ir.layout import Shape
from autopar.runtime.offload.folder import Source
from autopar.runtime.parameters.readers import Part, Reader

_DTYPES = (
    {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    | {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool}
    | {"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "C64": torch.complex64}
    | {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
)
"""By their names in safetensors. Any other counts as bytes."""
_MAPPED_BYTES = 2**25
"""After so much has been read from a file of torch's, it is mapped anew."""


def tensors_in(path: Path) -> dict[str, Reader]:
    file = _Safetensors(path) if path.suffix == ".safetensors" else _TorchFile(path)
    return {key: _Stored(file, key, *kind) for key, kind in file.contents().items()}


class _File(abc.ABC):
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._first = self._stamp()

    @abc.abstractmethod
    def contents(self) -> dict[str, tuple[Shape, torch.dtype]]: ...

    @abc.abstractmethod
    def read(self, key: str, part: Part) -> Tensor:
        """A part of a tensor. It may be mapped from the file."""

    def source_of(self, key: str, skipped: int) -> Source | None:
        """Where a tensor lies, but for its first bytes."""
        return None

    def check(self) -> None:
        if self._stamp() != self._first:
            raise UsageError(f"{self.path} has been changed or removed before its weights were read")

    def _stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None


class _Safetensors(_File):
    def contents(self) -> dict[str, tuple[Shape, torch.dtype]]:
        with self._open() as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
            return {key: (tuple(x.get_shape()), _DTYPES.get(x.get_dtype(), torch.uint8)) for key, x in slices.items()}

    def read(self, key: str, part: Part) -> Tensor:
        with self._open() as file:
            return file.get_slice(key)[part] if part else file.get_tensor(key)  # type: ignore[no-any-return]

    def source_of(self, key: str, skipped: int) -> Source | None:
        file, start, header = self._header
        return Source(file, start + header[key]["data_offsets"][0] + skipped)

    @functools.cached_property
    def _header(self) -> tuple[Any, int, dict[str, Any]]:
        """The file, left open for as long as something reads from it; where its data starts; and its table."""
        file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        size = int.from_bytes(file.read(8), "little")
        return file, 8 + size, json.loads(file.read(size))

    def _open(self) -> Any:
        from safetensors import safe_open

        return safe_open(self.path, "pt")


class _TorchFile(_File):
    """No code in it runs. One in the format of before torch 1.6 cannot be mapped, and is read whole."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._is_mapped, self._touched = zipfile.is_zipfile(path), 0
        self._tensors = self._load()

    def contents(self) -> dict[str, tuple[Shape, torch.dtype]]:
        return {key: (tuple(x.shape), x.dtype) for key, x in self._tensors.items()}

    def read(self, key: str, part: Part) -> Tensor:
        found = self._tensors[key][part]
        self._touched += self._tensors[key].nbytes
        if self._is_mapped and self._touched > _MAPPED_BYTES:
            self._tensors, self._touched = self._load(), 0
        return found

    def _load(self) -> dict[str, Tensor]:
        with torch.device("cpu"):
            found = torch.load(self.path, map_location="cpu", weights_only=True, mmap=self._is_mapped)
        if not isinstance(found, dict) or not any(isinstance(x, Tensor) for x in found.values()):
            raise UsageError(f"{self.path} does not hold a `state_dict`")
        return {key: x.detach() for key, x in found.items() if isinstance(x, Tensor)}


class _Stored(Reader):
    def __init__(self, file: _File, key: str, shape: Shape, dtype: torch.dtype) -> None:
        self._file, self._key, self.shape, self.dtype = file, key, shape, dtype

    def read(self, part: Part, into: Tensor) -> None:
        self._file.check()
        if into.numel():
            into.copy_(self._file.read(self._key, part))

    def source_of(self, part: Part) -> Source | None:
        self._file.check()
        if not part or any(cut != slice(0, size) for cut, size in zip(part[1:], self.shape[1:], strict=True)):
            return None
        source = self._file.source_of(self._key, part[0].start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        return source if source and source.offset % self.dtype.itemsize == 0 else None
