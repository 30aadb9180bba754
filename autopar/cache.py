"""Results kept on disk between runs. Each file is written whole or not at all, so processes may share the folder."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

import autopar_kernels
from autopar.errors import AutoparError
from autopar.files import expanded, read_text, write_atomically

T = TypeVar("T")


def folder() -> Path | None:
    """`AUTOPAR_CACHE` names it, or if empty turns the cache off."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "autopar")
    return expanded(name) if (name := os.environ.get("AUTOPAR_CACHE", default)) else None


def cached(kind: str, key: object, make: Callable[[], str], parse: Callable[[str], T]) -> T:
    """`parse(make())`, once for each `repr(key)` and each version of the code."""
    if (found := load(kind, key, parse)) is not None:
        return found
    store(kind, key, text := make())
    return parse(text)


def load(kind: str, key: object, parse: Callable[[str], T], root: Path | None = None) -> T | None:
    """A damaged file counts as none. Our own folder holds only data, so code has another `root`."""
    with contextlib.suppress(OSError, ValueError, AutoparError):
        return None if (path := _path(kind, key, root)) is None else parse(read_text(path))
    return None


def store(kind: str, key: object, text: str, root: Path | None = None) -> None:
    if path := _path(kind, key, root):
        with contextlib.suppress(OSError):  # a full or read-only disk only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)


def _path(kind: str, key: object, root: Path | None) -> Path | None:
    root = root or folder()
    return root and root / kind / f"{hashlib.sha256(f'{_version()}{key!r}'.encode()).hexdigest()[:32]}.json"


@functools.cache
def _version() -> str:
    digest = hashlib.sha256(torch.__version__.encode())
    for package in (Path(__file__).parent, Path(autopar_kernels.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
