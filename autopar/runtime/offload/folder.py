"""Offloading to one file in a folder. A tensor is read by mapping its part, and leaves memory when that is dropped.

The file is locked while its process lives. So a file that can be locked is a killed run's, and is removed.
"""

import contextlib
import fcntl
import functools
import logging
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import UsageError
from autopar.ir.layout import Shape
from autopar.ir.units import show_bytes
from autopar.runtime.offload.background import started
from autopar.runtime.offload.space import Space, aligned
from autopar.runtime.offload.tier import Slab, Tier, spanned

log = logging.getLogger("autopar")

_PREFIX, _SUFFIX = "autopar-", ".offload"
_PAGE = mmap.ALLOCATIONGRANULARITY


class _Mapping(mmap.mmap):
    slab: Slab
    """Whose place in the file must not be reused meanwhile."""


class _Filed(Slab):
    def __init__(self, tier: "Folder", shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None) -> None:
        super().__init__(tier, shape, dtype, strides)
        self._folder = tier
        self.source: Source | None = None
        """Until it is first written or handed out: the file that has its values."""

    @functools.cached_property
    def place(self) -> tuple[int, int]:
        """A file descriptor and an offset."""
        return self._folder.claim(self)

    def flat(self, start: int, stop: int) -> Tensor:
        if source := self.source:
            self.write(self._mapped(source.checked(), source.offset, 0, self.count, mmap.MAP_PRIVATE))
            self.source = None
        return self._mapped(*self.place, start, stop, mmap.MAP_SHARED)

    def read(self) -> Tensor:
        """The tensor, for code that does not write to it."""
        if source := self.source:
            return self.shaped(self._mapped(source.checked(), source.offset, 0, self.count, mmap.MAP_PRIVATE))
        return self.tensor()

    def write(self, flat: Tensor) -> "_Filed":
        with _torch.clean_slate(), self._folder.explained(flat.nbytes):
            (file, offset), data, done = self.place, flat.view(torch.uint8).numpy().data, 0
            while done < len(data):
                done += os.pwrite(file, data[done:], offset + done)
        return self

    def _mapped(self, file: int, offset: int, start: int, stop: int, kind: int) -> Tensor:
        with _torch.clean_slate():
            if start == stop:
                return torch.empty(0, dtype=self.dtype, device="cpu")
            first, size = offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
            ahead = getattr(mmap, "MAP_POPULATE", 0) if kind == mmap.MAP_SHARED else 0  # a private one would be copied
            mapping = _Mapping(file, size + first % _PAGE, kind | ahead, offset=first - first % _PAGE)
            mapping.slab = self
            mapping.madvise(mmap.MADV_WILLNEED)
            return torch.frombuffer(mapping, dtype=self.dtype, count=stop - start, offset=first % _PAGE)


class Source:
    """Where a tensor lies in a file of weights."""

    def __init__(self, file: Any, offset: int) -> None:
        """`file` is open, and may be shared."""
        self._file, self.offset, self._seen = file, offset, os.fstat(file.fileno())

    def checked(self) -> int:
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._seen.st_size, self._seen.st_mtime_ns):
            raise UsageError(f"{self._file.name} has been written to, and offloaded weights are read from there")
        return int(self._file.fileno())


class _File:
    """An open file whose blocks are allocated, since a write to a mapping has no way to fail but to end the process."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size, self.space = descriptor, 0, Space(self.grow)
        self._lock = threading.Lock()
        weakref.finalize(self, os.close, descriptor).atexit = False

    def grow(self, size: int) -> None:
        """By so many bytes, or else it raises OSError and stays as it was."""
        with self._lock:
            try:
                os.posix_fallocate(self.descriptor, self.size, size := aligned(size))
            except OSError:
                os.ftruncate(self.descriptor, self.size)
                raise
            self.space.add(self.size, size)
            self.size += size

    def claim(self, slab: Slab) -> tuple[int, int]:
        offset = self.space.take(slab.nbytes)
        weakref.finalize(slab, self.space.add, offset, slab.nbytes).atexit = False
        return self.descriptor, offset


class Folder(Tier):
    """The tier that keeps tensors in one file in a folder."""

    def __init__(self, path: str, device: torch.device) -> None:
        super().__init__(device)
        self._path = path
        with self.explained(0):
            Path(path).mkdir(parents=True, exist_ok=True)
            _sweep(Path(path))
            file, draft = tempfile.mkstemp(prefix=_PREFIX, dir=path)
            fcntl.flock(file, fcntl.LOCK_EX)
            os.rename(draft, name := os.path.abspath(draft + _SUFFIX))  # only now may another job's sweep see it
        weakref.finalize(self, _remove, name, os.getpid())
        self._disk = _File(file)
        self._overflow: _File | None = None
        self._reader, self._writer = (ThreadPoolExecutor(1, f"autopar-{job}") for job in ("fetch", "stash"))
        for thread in (self._reader, self._writer):
            # A thread's first use of torch rebuilds torch's pool after a fork. Two that race to do so can abort.
            thread.submit(torch.get_num_threads).result()

    def allocate(self, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> _Filed:
        return _Filed(self, shape, dtype, strides)

    def borrow(self, shape: Shape, dtype: torch.dtype, source: Source) -> Slab:
        (slab := self.allocate(shape, dtype)).source = source
        return slab

    def _make_room(self, size: int) -> None:
        """With a sixteenth to spare, for the gaps between tensors and an optimizer's temporaries."""
        if (more := size + size // 16 - self._disk.size) > 0:
            with self.explained(size):
                self._disk.grow(more)

    def claim(self, slab: Slab) -> tuple[int, int]:
        """A file and an offset for a slab, until that is freed.

        A script may need more than its plan reserved, in the middle of an optimizer's step. To raise then would leave
        the model half updated, so what a full disk cannot take goes to a file in memory.
        """
        with self.explained(slab.nbytes):
            try:
                return self._disk.claim(slab)
            except OSError as error:
                if not self._reserved:
                    raise
                if self._overflow is None:
                    log.warning("autopar: %s: %s. What does not fit there stays in memory.", self._path, error.strerror)
                    self._overflow = _File(os.memfd_create("autopar-overflow"))
                return self._overflow.claim(slab)

    def fetch(self, slab: Slab, narrow: torch.dtype | None = None) -> Callable[[], Tensor]:
        assert isinstance(slab, _Filed)
        read = started(self._reader, slab.read)
        return read if self.device.type == "cpu" else lambda: slab.shaped(spanned(read()).to(self.device))

    def stash(self, tensor: Tensor) -> Callable[[], Slab]:
        slab = self.allocate(tuple(tensor.shape), tensor.dtype, tensor.stride())
        _ = slab.place  # on this thread
        return started(self._writer, slab.write, spanned(tensor).cpu())

    @contextlib.contextmanager
    def explained(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            amount = f"{show_bytes(size)} " if size else ""
            raise UsageError(f"cannot offload {amount}to {self._path}: {error.strerror or error}") from None


def _sweep(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _remove(name: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a data loader's worker
        Path(name).unlink(missing_ok=True)
