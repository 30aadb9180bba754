"""A checkpoint folder holds numbered versions, and a small file that names the whole one.

A save fills a new version and then replaces that file, so a crash at any moment leaves a whole checkpoint.
"""

import json
import os
import re
import shutil
from pathlib import Path

from autopar.errors import UsageError
from autopar.files import read_text, write_atomically

FORMAT_VERSION = 1
INDEX = "checkpoint.json"

_VERSION = re.compile(r"version-([0-9]+)")


def current(folder: Path) -> Path:
    try:
        index = json.loads(read_text(folder / INDEX))
        version, name = index["format_version"], index["current"]
    except FileNotFoundError:
        raise UsageError(f"there is no checkpoint in {folder}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / INDEX} is damaged: {error!r}") from None
    if version != FORMAT_VERSION:
        raise UsageError(f"{folder} has format {version!r}, and this autopar reads format {FORMAT_VERSION}")
    if not isinstance(name, str) or not _VERSION.fullmatch(name):
        raise UsageError(f"{folder / INDEX} is damaged: it names {name!r}")
    return folder / name


def begin(folder: Path) -> Path:
    """A new, empty version."""
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / INDEX).exists():
        _remove_all_but(current(folder))
    draft = folder / f"version-{max(_versions(folder).values(), default=0) + 1}"
    draft.mkdir()
    (draft / ".autopar").touch()
    return draft


def commit(draft: Path) -> None:
    _sync(draft)
    write_atomically(draft.parent / INDEX, json.dumps({"format_version": FORMAT_VERSION, "current": draft.name}) + "\n")
    _sync(draft.parent)
    _remove_all_but(draft)


def _versions(folder: Path) -> dict[Path, int]:
    return {path: int(match[1]) for path in folder.iterdir() if (match := _VERSION.fullmatch(path.name))}


def _remove_all_but(kept: Path) -> None:
    """Of the folders that `begin` made."""
    for path in _versions(kept.parent):
        if path != kept and (path / ".autopar").exists():
            shutil.rmtree(path, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
