"""What a rank has that the first has not: its batch norms' statistics, a head of its own, or its loader's position.

Each rank writes such entries as one pickle, and gets them back if the run resumes on as many ranks.
"""

import functools
import io
import logging
import pickle
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopar._torch import local_of
from autopar.checkpoint.reading import read_into
from autopar.distributed.world import World
from autopar.runtime.checksums import checksum_of

log = logging.getLogger("autopar")

_KEY = "rank"

Changes = list[tuple[tuple[Any, ...], Any]]
"""Entries of nested dicts, each with its path."""


def unlike_the_firsts(parts: Mapping[str, Any], world: World) -> Changes:
    """The smallest entries of these nested dicts in which this rank differs. All ranks call it."""
    if world.size == 1:
        return []
    checksums = _checksums(parts)
    firsts = world.broadcast(checksums)
    return [change for part, x in parts.items() for change in _changes((part,), x, checksums[part], firsts.get(part))]


def applied(changes: Changes, parts: dict[str, Any]) -> dict[str, Any]:
    for (*path, last), item in changes:
        functools.reduce(lambda holder, key: holder.setdefault(key, {}), path, parts)[last] = item
    return parts


def stored_as(changes: Changes, world: World) -> dict[str, Any]:
    """What to add to a checkpoint's tensors."""
    if not changes:
        return {}
    torch.save(changes, file := io.BytesIO())
    return {_KEY: {str(world.rank): torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)}}


def restore(parts: dict[str, Any], version: Path, stored: Mapping[str, Any], ranks: int, world: World) -> None:
    """Put this rank's entries in the first one's `parts`. The checkpoint has so many `ranks`, and lists `stored`."""
    if ranks != world.size and world.is_first and any(key.startswith(f"{_KEY}.") for key in stored):
        log.warning("autopar: the checkpoint's %d ranks differ in their own state. All now get the first's.", ranks)
    if ranks == world.size and (key := f"{_KEY}.{world.rank}") in stored:
        read_into(found := {key: torch.empty(stored[key].size, dtype=torch.uint8, device="cpu")}, version)
        applied(torch.load(io.BytesIO(found[key].numpy().data), "cpu", weights_only=True), parts)


def _changes(path: tuple[Any, ...], item: Any, own: Any, first: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The smallest entries that differ, with their paths. Of a model's average, that is only the buffers."""
    if isinstance(own, dict) and isinstance(first, dict) and own.keys() == first.keys():
        for key in own:
            yield from _changes((*path, key), item[key], own[key], first[key])
    elif own != first:
        yield path, item


def _checksums(item: object) -> Any:
    """For nested dicts, the same with a checksum in place of each other value."""
    if isinstance(item, dict):
        return {key: _checksums(x) for key, x in item.items()}
    _ByValues(file := io.BytesIO()).dump(item)
    return zlib.crc32(file.getvalue())


class _ByValues(pickle.Pickler):
    """A tensor's own pickle has its address."""

    def persistent_id(self, x: object) -> object:
        return (*x.shape, checksum_of([local_of(x).to_dense()])) if isinstance(x, Tensor) else None
