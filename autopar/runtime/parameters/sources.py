"""Plain memory that a plain parameter would share, and a sharded one cannot: a flat vector's, or a NumPy array's.

While the script holds such memory, it gets the parameter's values after each optimizer's step, and at the next call
after any other change. A write to it raises.
"""

import weakref

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.runtime.parameters.fingerprints import differs, fingerprint


class Source:
    """The memory of `x`, which it does not keep alive. With None, memory that only other ranks hold."""

    def __init__(self, x: Tensor | None) -> None:
        self._storage = None if x is None else weakref.ref(x.untyped_storage())
        self._calls = 0
        self._history: int | None = None
        self.is_stale = False
        """Whether the parameter may have changed since the last `refresh`."""
        if x is not None:
            self._dtype, self._view = x.dtype, (x.storage_offset(), x.shape, x.stride())
            self._fingerprint = fingerprint(x)

    @property
    def is_held(self) -> bool:
        return self._tensor() is not None

    def see_call(self, name: str, history: int) -> None:
        """Note the parameter's history. Calls 1, 2, 4 and so on `check` too."""
        self.is_stale |= self._history not in (None, history)
        self._calls, self._history = self._calls + 1, history
        if self._calls.bit_count() == 1:
            self.check(name)

    def refresh(self, whole: Tensor, history: int) -> None:
        """Give it the parameter's values."""
        self.is_stale, self._history = False, history
        if (x := self._tensor()) is not None:
            self._fingerprint = fingerprint(x.copy_(whole))

    def check(self, name: str) -> None:
        """Raise if the script has written to it."""
        x = self._tensor()
        if x is not None and differs(x, self._fingerprint):
            raise UsageError(
                f"the script has changed a tensor whose memory {name} had. The parameter is sharded, and did not change"
                " with it. Assign to its `.data` after each change, or give it a clone."
            )

    def _tensor(self) -> Tensor | None:
        storage = None if self._storage is None else self._storage()
        if storage is None or not storage.nbytes():
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._view)
