"""Transfers as code. Nothing is traced: the run's `Tier` does the copying."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, dtype

from autopar.codegen.unhooked import Unhooked
from autopar.schedule.instructions import Transfer


class Tier(Protocol):
    """A place off the device. Each method starts copies, and returns what waits for each and gives its result."""

    def fetch_each(self, handles: Sequence[Any], narrow: Sequence[dtype | None]) -> Sequence[Callable[[], Tensor]]: ...

    def stash_each(self, tensors: Sequence[Tensor], ports: Sequence[Sequence[int]]) -> Sequence[Callable[[], Any]]: ...


@dataclass(frozen=True)
class TransferCode:
    """The start of a transfer, or the wait for it."""

    transfer: Transfer
    sizes: Sequence[int]
    """The bytes of each tensor."""
    ports: Sequence[Sequence[int]]
    """For each tensor, the inputs whose gradient it is."""

    @property
    def name(self) -> str:
        return f"{'start' if self.transfer.is_start else 'finish'} {'fetch' if self.transfer.fetches else 'stash'}"


class Copying(Unhooked):
    """Runs a `TransferCode`. Like all linked code, it takes a list and empties it."""

    def __init__(self, code: TransferCode, tier: Tier) -> None:
        super().__init__()
        self._code, self._tier = code, tier

    def forward(self, inputs: list[Any]) -> Sequence[Any]:
        transfer, given = self._code.transfer, inputs[: len(self._code.sizes)]
        inputs.clear()
        if not transfer.is_start:
            return [given.pop(0)() for _ in range(len(given))]
        if transfer.fetches:
            return self._tier.fetch_each(given, transfer.narrow)
        return self._tier.stash_each(given, self._code.ports)
