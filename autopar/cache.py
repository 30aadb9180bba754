"""Results kept on disk between runs. Each file is written whole or not at all, so processes may share the folder."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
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
    """`parse(make())`, once for each key and each version of the code. `make` gives JSON."""
    if (found := load(kind, key, parse)) is not None:
        return found
    store(kind, key, text := make())
    return parse(text)


def load(kind: str, key: object, parse: Callable[[str], T], root: Path | None = None) -> T | None:
    """A damaged file counts as none. Our own folder holds only data, so code has another `root`."""
    with contextlib.suppress(OSError, ValueError, AutoparError):
        if path := _path(kind, key, root):
            sealed = read_text(path)
            text = sealed.partition("\n")[2].removesuffix("]")
            return parse(text) if sealed == _sealed(text) else None
    return None


def store(kind: str, key: object, text: str, root: Path | None = None) -> None:
    if path := _path(kind, key, root):
        with contextlib.suppress(OSError):  # a full or read-only disk only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _sealed(text))


def _sealed(text: str) -> str:
    """JSON text with its checksum. Damage may leave a file that still parses."""
    return f'["{_digest(text)}",\n{text}]'


def _path(kind: str, key: object, root: Path | None) -> Path | None:
    root = root or folder()
    return root and root / kind / f"{_digest(_version() + _spelled(key))}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _spelled(key: object) -> str:
    """As `repr`, but the same in every process. That lists a set's strings in the order of their random hashes."""
    if isinstance(key, set | frozenset):
        parts = sorted(map(_spelled, key))
    elif isinstance(key, tuple | list | Mapping):
        parts = list(map(_spelled, key.items() if isinstance(key, Mapping) else key))
    elif dataclasses.is_dataclass(type(key)):
        parts = [_spelled(getattr(key, field.name)) for field in dataclasses.fields(key)]  # type: ignore[arg-type]
    else:
        return repr(key)
    return f"{type(key).__name__}({', '.join(parts)})"


@functools.cache
def _version() -> str:
    digest = hashlib.sha256(torch.__version__.encode())
    for package in (Path(__file__).parent, Path(autopar_kernels.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
