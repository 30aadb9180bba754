"""The types of operators' results, kept on disk. Torch takes about a millisecond to work each out on fake tensors."""

import contextlib
from collections.abc import Iterator

from autopar import cache
from autopar._torch.fake_cache import remembering
from autopar.compiler.stored.entries import Entry


@contextlib.contextmanager
def stored_fakes(work: object) -> Iterator[None]:
    """Meanwhile, fake tensors know the results that the same `work` has needed in an earlier process.

    Each result goes by its operator and all its arguments. So `work` only says which are worth loading.
    """
    if not cache.folder():
        yield
        return
    entry = Entry("autopar-fakes", work)
    with remembering(known := entry.load() or {}) as used:
        yield
    if used.keys() - known.keys():
        entry.save(used)
