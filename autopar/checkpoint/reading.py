"""Reading `torch.distributed.checkpoint`'s files without running code from them.

They hold three kinds of pickle. torch loads tensors with `weights_only`, but the metadata and a module's extra state
with no restriction, so the first is loaded here, and the second in extra_state.py.
"""

import io
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from autopar.distributed.world import World

_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, item in vars(torch).items() if isinstance(item, torch.dtype))),
    "collections": ("OrderedDict",),
}
"""All that a `.metadata` file may name, by module, besides the path that it was saved to."""


def read_metadata(source: Path) -> dcp.Metadata:
    """The folder's list of tensors. Raises OSError or UnpicklingError."""
    with open(path := source / ".metadata", "rb") as file:
        try:
            metadata = _MetadataUnpickler(file).load()
        except Exception as error:  # a broken pickle can raise any
            raise pickle.UnpicklingError(f"{path}: {error}") from None
    if not isinstance(metadata, dcp.Metadata):
        raise pickle.UnpicklingError(f"{path} holds a {type(metadata).__name__}")
    return metadata


def read_into(state: dict[str, Any], source: Path, world: World | None = None) -> None:
    """Fill the tensors of `state` in place, and put pickles for its other values, which are at its top.

    All ranks of the `world` call it.
    """
    group = world.process_group if world else None
    dcp.load(state, storage_reader=_Reader(source), planner=_Planner(), process_group=group, no_dist=group is None)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return PurePosixPath
        if name not in _METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return read_metadata(Path(self.path))


class _Planner(dcp.DefaultLoadPlanner):
    """An entry that is no tensor is a pickle. It is handed over as it is."""

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = value.read()
