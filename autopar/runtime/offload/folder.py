"""Offloading to one file in a folder. A tensor is read by mapping its part, and leaves memory when that is dropped.

The file is locked while its process lives. So a file that can be locked is a killed run's, and is removed.
"""

import contextlib
import fcntl
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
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
from autopar.runtime.offload.tier import Slab, Tier, spanned

_PREFIX, _SUFFIX = "autopar-", ".offload"
_PAGE = mmap.ALLOCATIONGRANULARITY


class _Mapping(mmap.mmap):
    slab: Slab
    """Whose place in the file must not be reused meanwhile."""


class _Filed(Slab):
    def __init__(self, tier: "Folder", shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None) -> None:
        super().__init__(tier, shape, dtype, strides)
        self._folder, self._place = tier, -1
        self.source: Source | None = None
        """Until it is first written or handed out: the file that has its values."""

    @property
    def place(self) -> int:
        if self._place < 0:
            self._place = self._folder.claim(self)
        return self._place

    def flat(self, start: int, stop: int) -> Tensor:
        if source := self.source:
            self.write(self._mapped(source.checked(), source.offset, 0, self.count, mmap.MAP_PRIVATE))
            self.source = None
        return self._mapped(self._folder.file, self.place, start, stop, mmap.MAP_SHARED)

    def read(self) -> Tensor:
        """For code that does not write to it."""
        if source := self.source:
            return self.shaped(self._mapped(source.checked(), source.offset, 0, self.count, mmap.MAP_PRIVATE))
        return self.tensor()

    def write(self, flat: Tensor) -> "_Filed":
        with _torch.clean_slate(), self._folder.explained(flat.nbytes):
            data, done = flat.view(torch.uint8).numpy().data, 0
            while done < len(data):
                done += os.pwrite(self._folder.file, data[done:], self.place + done)
        return self

    def _mapped(self, file: int, offset: int, start: int, stop: int, kind: int) -> Tensor:
        with _torch.clean_slate():
            if start == stop:
                return torch.empty(0, dtype=self.dtype, device="cpu")
            first, size = offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
            ahead = getattr(mmap, "MAP_POPULATE", 0) * (kind == mmap.MAP_SHARED)  # a private one would be copied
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


class Folder(Tier):
    def __init__(self, path: str, device: torch.device) -> None:
        super().__init__(device)
        self._path, self._end, self._size = path, 0, 0
        self._free: dict[int, list[int]] = defaultdict(list)
        """Places that were given back, by their size."""
        with self.explained(0):
            Path(path).mkdir(parents=True, exist_ok=True)
            _sweep(Path(path))
            self.file, draft = tempfile.mkstemp(prefix=_PREFIX, dir=path)
            fcntl.flock(self.file, fcntl.LOCK_EX)
            os.rename(draft, name := os.path.abspath(draft + _SUFFIX))  # only now may another job's sweep see it
        weakref.finalize(self, _remove, name, self.file, os.getpid())
        self._reader, self._writer = (ThreadPoolExecutor(1, f"autopar-{job}") for job in ("fetch", "stash"))
        for thread in (self._reader, self._writer):
            # A thread's first use of torch rebuilds torch's pool after a fork. Two that race to do so can abort.
            thread.submit(torch.get_num_threads).result()

    def allocate(self, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> _Filed:
        return _Filed(self, shape, dtype, strides)

    def borrow(self, shape: Shape, dtype: torch.dtype, source: Source) -> Slab:
        (slab := self.allocate(shape, dtype)).source = source
        return slab

    def reserve(self, size: int) -> None:
        """The blocks are allocated, since a write to a mapping has no way to fail but to end the process."""
        if size > self._size:
            with self.explained(size):
                try:
                    os.posix_fallocate(self.file, self._size, size - self._size)
                except OSError:
                    os.ftruncate(self.file, self._size)
                    raise
            self._size = size

    def claim(self, slab: Slab) -> int:
        """A place for a slab, until that is freed. Sizes are rounded up by at most a sixteenth, to be reused."""
        size = slab.count * slab.dtype.itemsize
        unit = max(_PAGE, 2 ** (size.bit_length() - 5))
        free = self._free[size := int(-(-size // unit) * unit)]
        if not free:
            self.reserve(self._end + size)
            free.append(self._end)
            self._end += size
        weakref.finalize(slab, free.append, place := free.pop()).atexit = False
        return place

    def fetch(self, slab: Slab) -> Callable[[], Tensor]:
        assert isinstance(slab, _Filed)
        reading = self._reader.submit(slab.read)
        return (
            reading.result
            if self.device.type == "cpu"
            else lambda: slab.shaped(spanned(reading.result()).to(self.device))
        )

    def stash(self, tensor: Tensor) -> Callable[[], Slab]:
        slab = self.allocate(tuple(tensor.shape), tensor.dtype, tensor.stride())
        _ = slab.place  # on this thread
        return self._writer.submit(slab.write, spanned(tensor).cpu()).result

    @contextlib.contextmanager
    def explained(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            amount = f"{show_bytes(size)} " * bool(size)
            raise UsageError(f"cannot offload {amount}to {self._path}: {error.strerror or error}") from None


def _sweep(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _remove(name: str, file: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a data loader's worker
        Path(name).unlink(missing_ok=True)
        os.close(file)
