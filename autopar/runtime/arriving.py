"""Reading a small result of a GPU later, so that the host need not wait for it now."""

import torch
from torch import Tensor


class Arriving:
    """A tensor on its way to the host. One that lies there has arrived."""

    def __init__(self, x: Tensor) -> None:
        self._copy, self._event = x.to("cpu", non_blocking=True), torch.cuda.Event() if x.is_cuda else None
        if self._event:
            self._event.record()

    @property
    def has_arrived(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> Tensor:
        if self._event:
            self._event.synchronize()
        return self._copy
