"""A checkpoint folder holds numbered versions, and a small file that names the whole one.

A save fills a new version and then replaces that file, so a crash at any moment leaves a whole checkpoint. Whoever
writes or reads a version holds a lock on it, so that another job's save does not remove it.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from autopar.errors import UsageError
from autopar.files import read_text, write_atomically

FORMAT_VERSION = 2
INDEX, _MARK = "checkpoint.json", ".autopar"

_VERSION = re.compile(r"version-([0-9]+)")


def current(folder: Path) -> tuple[Path, int]:
    """The whole version, and its format."""
    try:
        index = json.loads(read_text(folder / INDEX))
        version, name = index["format_version"], index["current"]
    except FileNotFoundError:
        raise UsageError(f"there is no checkpoint in {folder}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / INDEX} is damaged: {error!r}") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(f"{folder} has format {version!r}, and this autopar reads up to format {FORMAT_VERSION}")
    if not isinstance(name, str) or not _VERSION.fullmatch(name):
        raise UsageError(f"{folder / INDEX} is damaged: it names {name!r}")
    return folder / name, version


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[tuple[Path, int]]:
    """The whole version and its format, locked so that no save removes it meanwhile."""
    with contextlib.ExitStack() as held:
        with _locked(folder, fcntl.LOCK_SH):
            version, format = current(folder)
            held.enter_context(_locked(version, fcntl.LOCK_SH))
        yield version, format


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A new, empty version. If the save fails it is removed, as a full disk may be the cause."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with _locked(folder, fcntl.LOCK_EX):
            if (folder / INDEX).exists():
                _remove_all_but(current(folder)[0])
            draft = folder / f"version-{max(_versions(folder).values(), default=0) + 1}"
            draft.mkdir()
            (draft / _MARK).touch()
            held.enter_context(_locked(draft, fcntl.LOCK_SH))
        try:
            yield draft
        except Exception:
            with contextlib.suppress(OSError, UsageError):
                if not (folder / INDEX).exists() or current(folder)[0] != draft:
                    shutil.rmtree(draft)
            raise


def commit(draft: Path) -> None:
    for folder in (*filter(Path.is_dir, draft.iterdir()), draft):
        _sync(folder)
    with _locked(draft.parent, fcntl.LOCK_EX):
        index = {"format_version": FORMAT_VERSION, "current": draft.name}
        write_atomically(draft.parent / INDEX, json.dumps(index) + "\n")
        _sync(draft.parent)
        _remove_all_but(draft)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Whether nobody else is in the way. A folder that is read-only or cannot be locked is taken to be free."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            file = stack.enter_context(open(folder / _MARK, "r+b" if how == fcntl.LOCK_SH else "a+b"))
            fcntl.flock(file, how)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a loader's worker that is forked meanwhile keeps it open
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _versions(folder: Path) -> dict[Path, int]:
    return {path: int(match[1]) for path in folder.iterdir() if (match := _VERSION.fullmatch(path.name))}


def _remove_all_but(kept: Path) -> None:
    """Remove the other versions that `drafting` made, unless somebody is using them."""
    for path in _versions(kept.parent):
        if path != kept and (path / _MARK).exists():
            with _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
                if is_free:
                    shutil.rmtree(path, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
