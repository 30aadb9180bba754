"""Reading parts of tensors from safetensors files."""

import functools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.files import read_text
from autopar.ir.layout import Shape
from autopar.ir.tiles import Tile
from autopar.runtime.offload.folder import Source
from autopar.runtime.parameters.scaled_files import from_float8, from_mxfp4, mxfp4_shape, scale_key

_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MXFP4 = "MXFP4"
_SCALE = re.compile("scale|scb|absmax|quant", re.IGNORECASE)


class Weights:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        """A file, an index, a folder that has either, or the name of a model on the Hugging Face hub."""
        self.source = os.fspath(source)
        self._where: dict[str, tuple[Path, Shape, str]] = {}
        self._assembled: dict[str, tuple[Shape, Sequence[Tile]]] = {}
        self._header = functools.cache(_header)
        try:
            for path in _files(self.source):
                with _open(path) as file:
                    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
                    self._where |= {key: (path, tuple(x.get_shape()), x.get_dtype()) for key, x in slices.items()}
            for key, (path, shape, stored) in list(self._where.items()):
                stem = key.removesuffix("_blocks")
                if stored == "U8" and len(shape) == 4 and f"{stem}_scales" in self._where and stem != key:
                    self._where[stem] = path, mxfp4_shape(shape), _MXFP4
        except UsageError:
            raise
        except Exception as error:  # safetensors and the hub have errors of their own
            raise UsageError(f"cannot read the weights {self.source}: {str(error).partition(chr(10))[0]}") from error

    def find(self, names: Sequence[str], prefix: str) -> str | None:
        """The key for a tensor with these names. A file's model may have its head or not, and so `prefix`."""
        others = (other for name in names for other in (name.removeprefix(f"{prefix}."), f"{prefix}.{name}"))
        return next((key for key in (*names, *others) if key in self._where or key in self._assembled), None)

    def stored(self) -> dict[str, Shape]:
        return {key: shape for key, (_, shape, _) in self._where.items()}

    def assemble(self, key: str, shape: Shape, tiles: Sequence[Tile]) -> None:
        """From now on, `key` names a tensor that these make up."""
        self._assembled[key] = shape, tiles

    def shape(self, key: str) -> Shape:
        return self._assembled[key][0] if key in self._assembled else self._where[key][1]

    def quantized_as(self, key: str, wanted: torch.dtype) -> str | None:
        """The stored dtype, if its numbers are codes that a cast to the model's dtype would turn into garbage."""
        stored = self._where[key := self._assembled[key][1][0].key if key in self._assembled else key][2]
        if stored == _MXFP4 or self._scales_of(key):
            return None
        if stored in _PLAIN or not wanted.is_floating_point or wanted.itemsize == 1 or stored == "BOOL":
            return None
        is_scaled = any(map(_SCALE.search, self._where))
        return stored if stored in ("I8", "U8") or (is_scaled and not stored.startswith("I6")) else None

    def read(self, key: str, part: tuple[slice, ...], into: Tensor) -> None:
        """Tiles outside the `part` are not opened."""
        if key not in self._assembled:
            return self._read(key, part, into)
        for tile in self._assembled[key][1]:
            sizes = (1 if dim is None else self._where[tile.key][1][dim] for dim in tile.dims)
            spans = [
                (max(cut.start, at), min(cut.stop, at + n)) for cut, at, n in zip(part, tile.start, sizes, strict=True)
            ]
            if all(first < last for first, last in spans):
                target = into[
                    tuple(slice(a - cut.start, b - cut.start) for (a, b), cut in zip(spans, part, strict=True))
                ]
                order = sorted(range(len(spans)), key=lambda i: -1 if tile.dims[i] is None else tile.dims[i])  # type: ignore[arg-type, return-value]
                own = (slice(*(end - tile.start[i] for end in spans[i])) for i in order if tile.dims[i] is not None)
                self._read(tile.key, tuple(own), target.permute(order))
        return None

    def source_of(self, key: str, part: tuple[slice, ...], dtype: torch.dtype) -> Source | None:
        """Where the `part` lies in its file, if it is one run of bytes there that needs no cast."""
        path, shape, stored = self._where.get(key, (None, (), ""))
        is_run = all(cut == slice(0, size) for cut, size in zip(part[1:], shape[1:], strict=False))
        if path is None or key in self._assembled or _PLAIN.get(stored) != dtype or not (part and is_run):
            return None
        file, start, header = self._header(path)
        offset = start + header[key]["data_offsets"][0] + part[0].start * math.prod(shape[1:]) * dtype.itemsize
        return None if offset % dtype.itemsize else Source(file, offset)

    def _read(self, key: str, part: tuple[slice, ...], into: Tensor) -> None:
        """The file is mapped only for this one read, so that its pages do not add up."""
        if self._where[key][2] == _MXFP4:
            for index, target in enumerate(into, part[0].start):
                blocks, exponents = (
                    self._stored(f"{key}_{kind}", (slice(index, index + 1),)) for kind in ("blocks", "scales")
                )
                target.copy_(from_mxfp4(blocks, exponents)[0][part[1:]])
        elif scales := into.dtype.itemsize > 1 and self._scales_of(key):
            into.copy_(from_float8(self._stored(key, part), self._stored(scales, ()), part, self._where[key][1]))
        else:
            into.copy_(self._stored(key, part))

    def _stored(self, key: str, part: tuple[slice, ...]) -> Tensor:
        with _open(self._where[key][0]) as file:
            return file.get_slice(key)[part] if part else file.get_tensor(key)  # type: ignore[no-any-return]

    def _scales_of(self, key: str) -> str | None:
        """If it is float8 with scales that are floats."""
        scales = scale_key(key, self._where) if self._where[key][2].startswith("F8_E") else None
        return scales if scales and self._where[scales][2] in _PLAIN else None


def _header(path: Path) -> tuple[Any, int, dict[str, Any]]:
    """The file, left open for as long as something reads from it; where its data starts; and its table."""
    file = open(path, "rb", buffering=0)  # noqa: SIM115
    size = int.from_bytes(file.read(8), "little")
    return file, 8 + size, json.loads(file.read(size))


def _open(path: Path) -> Any:
    from safetensors import safe_open

    return safe_open(path, "pt")


def _files(source: str) -> list[Path]:
    path = Path(source)
    if not path.exists():
        if path.is_absolute() or source.startswith(".") or source.endswith((".safetensors", ".json")):
            raise UsageError(f"there is no file or folder {source}")
        from huggingface_hub import snapshot_download

        path = Path(snapshot_download(source, allow_patterns=["model*.safetensors", "model.safetensors.index.json"]))
    if path.is_dir():
        found = (
            [*path.glob("model.safetensors")]
            or [*path.glob("*.safetensors.index.json")]
            or [*path.glob("*.safetensors")]
        )
        if len(found) != 1:
            raise UsageError(f"{source} has {'several' if found else 'no'} safetensors files or indexes; name one")
        (path,) = found
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in sorted(set(json.loads(read_text(path))["weight_map"].values()))]
