"""Transfers as code. Nothing is traced: the run's `Tier` does the copying."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from autopar.schedule.instructions import Transfer


class Tier(Protocol):
    """A place off the device. Each method starts a copy, and returns what waits for it and gives the result."""

    def fetch(self, handle: Any) -> Callable[[], Tensor]: ...

    def stash(self, tensor: Tensor) -> Callable[[], Any]: ...


@dataclass(frozen=True)
class TransferCode:
    """The start of a transfer, or the wait for it."""

    transfer: Transfer
    sizes: Sequence[int]
    """The bytes of each tensor."""

    @property
    def name(self) -> str:
        return f"{'start' if self.transfer.is_start else 'finish'} {'fetch' if self.transfer.fetches else 'stash'}"


class Copying(nn.Module):
    """Runs a `TransferCode`. Like all linked code, it takes a list and empties it."""

    def __init__(self, code: TransferCode, tier: Tier) -> None:
        super().__init__()
        start = tier.fetch if code.transfer.fetches else tier.stash
        self._count, self._step = len(code.sizes), start if code.transfer.is_start else lambda wait: wait()

    def forward(self, inputs: list[Any]) -> list[Any]:
        results = [self._step(inputs.pop(0)) for _ in range(self._count)]
        inputs.clear()
        return results
