"""Writing a snapshot of a run as a new version of a checkpoint."""

import contextlib
import hashlib
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from autopar import _torch
from autopar.checkpoint import folder
from autopar.checkpoint.manifest import FROZEN, Manifest, checksums
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.structure import split
from autopar.ops.raw import bytes_of
from autopar.runtime.parameters.tensors import Sharded


@dataclass(frozen=True)
class Snapshot:
    """All that one save writes."""

    tensors: dict[str, Any]
    """Under "model", "optimizer" and the like."""
    frozen: dict[str, Tensor]
    ties: dict[str, str]
    files: Mapping[str, bytes]
    """Small ones, by name. The first rank's are written."""


def write(snapshot: Snapshot, path: Path, earlier: Path | None, world: World) -> None:
    """Write a new version, on all ranks. Frozen weights that `path`, or else `earlier`, has already are linked."""
    with contextlib.ExitStack() as held, explained(f"cannot save to {path}"):
        draft = world.from_first(lambda: held.enter_context(folder.drafting(path)))
        _write_tensors(snapshot.tensors, draft, world)
        digest = _digest(snapshot.frozen, world)
        if digest and not any(_link_frozen(source, draft, digest, world) for source in (path, earlier) if source):
            _write_tensors({"model": snapshot.frozen}, draft / FROZEN, world)
        names = world.from_first(lambda: _write_files(snapshot.files, draft))
        manifest = Manifest(checksums(draft, names, world), snapshot.ties, digest)
        if unread := [name for name, checksum in manifest.files.items() if not checksum]:
            raise UsageError(f"cannot save to {path}: a rank cannot read {unread[0]}. All must reach the one folder.")
        world.from_first(lambda: (manifest.write(draft), folder.commit(draft)))  # type: ignore[func-returns-value]


def _write_tensors(tensors: dict[str, Any], target: Path, world: World) -> None:
    """Write this rank's shards. The writer holds a file's tensors until it is done, so offloaded ones get one each.

    It must not copy ahead, which would pin memory and wait for a GPU's stream even if no tensor is there.
    """
    is_offloaded = any(isinstance(x, Sharded) and x.share.is_offloaded for x in split(tensors)[1])
    writer = dcp.FileSystemWriter(target, single_file_per_rank=not is_offloaded, per_thread_copy_ahead=0)
    dcp.save(tensors, storage_writer=writer, process_group=world.process_group, no_dist=world.process_group is None)


def _write_files(files: Mapping[str, bytes], draft: Path) -> list[str]:
    """Write the small files. Returns the names of all the draft's files."""
    for name, data in files.items():
        with open(draft / name, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    return [x.relative_to(draft).as_posix() for x in draft.rglob("*") if x.is_file() and x.name != ".autopar"]


def _digest(tensors: Mapping[str, Tensor], world: World) -> str:
    """Empty if no rank has a tensor."""
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name}{tensor.shape}{tensor.dtype}{getattr(tensor, 'placements', '')}{world.mesh}".encode())
        digest.update(bytes_of(_torch.local_of(tensor).detach().cpu()).numpy().data)
    digests = "".join(world.gather(digest.hexdigest() if tensors else ""))
    return digests and hashlib.sha256(digests.encode()).hexdigest()


def _link_frozen(source: Path, draft: Path, digest: str, world: World) -> bool:
    """Whether the draft now has sound links to the same frozen weights."""

    def link() -> Manifest | None:
        with contextlib.suppress(OSError, UsageError), folder.reading(source) as (version, format):
            if (manifest := Manifest.read(version, format)).frozen == digest:
                shutil.copytree(version / FROZEN, draft / FROZEN, copy_function=os.link)
                return manifest
        return None

    if (manifest := world.from_first(link)) and not manifest.damaged(draft, world, FROZEN):
        return True
    world.from_first(lambda: shutil.rmtree(draft / FROZEN, ignore_errors=True))
    return False


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Raise a failure to read or write as a UsageError that starts with `what`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        raise UsageError(f"{what}: {next(iter(error.failures.values()))[0]}") from error
    except (OSError, RuntimeError, EOFError, pickle.PickleError) as error:
        raise UsageError(f"{what}: {error}") from error
