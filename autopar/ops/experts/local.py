"""A pass of a layer on the tokens that a device has. It may hold all experts, or only some."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops.experts.guests import Guests, Visit, loads_of, plan_visits
from autopar.ops.experts.layer import Layer, Sums
from autopar.ops.experts.pairs import in_range


def may_host(pairs: int, experts: int, sharing: int) -> bool:
    """Whether ranks that share so many pairs may have guests. Decoding has too few, and spares the memory."""
    return sharing > 1 and pairs > experts * sharing


@dataclass(frozen=True)
class Agreed:
    """What the ranks have made of the routing. It sets the order of `kept`, and follows from the choices alone."""

    visits: Sequence[Visit]
    pairs: int
    """At most so many have this rank's own experts."""


class Local:
    """If `sharing` ranks of the `group` have these tokens and divide the experts, they even out their loads by guests.

    The choices of the ranks before this one are then negative. Backward exchanges no loads if it is given what forward
    `agreed`.
    """

    def __init__(
        self,
        layer: Layer,
        choices: Tensor,
        sparse: bool,
        group: str = "",
        sharing: int = 1,
        price: int = 0,
        agreed: Agreed | None = None,
    ) -> None:
        experts, pairs = layer.experts, choices.numel()
        self._layer, self._guests, self.agreed = layer, None, agreed
        self._choices, self._counts = in_range(choices, experts), None if sparse else [pairs]
        if not (may_host(pairs, experts, sharing) and 0 < 2 * price < pairs):
            return
        rank = _torch.group_named(group).rank()
        choices = in_range(choices.long() + rank * experts, sharing * experts)
        if self.agreed is None:
            # Each rank has routed the tokens itself. Should they round differently, they must still plan alike.
            found = _torch.collectives.all_reduce_(loads_of(choices, sharing * experts), "max", group)
            loads = _torch.arrived(found).tolist()
            self.agreed = Agreed(plan_visits(loads, sharing, price), sum(loads[rank * experts : (rank + 1) * experts]))
        self._counts = [min(pairs, self.agreed.pairs)]
        if self.agreed.visits:
            self._guests = guests = Guests(self.agreed.visits, layer, group, sharing)
            first = rank * (experts + guests.room)
            self._choices, self._counts = in_range(guests.rerouted(choices) - first, experts + guests.room), None
            guests.arrive()

    def forward(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._layer.forward(x, self._choices, gates, self._counts)

    def backward(
        self, grad: Tensor, x: Tensor, gates: Tensor, wanted: Sequence[bool], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Sums]:
        """The gradients of `x`, of `gates`, and of this rank's own experts."""
        sums = self._layer.sums(wanted, dtype)
        dx, dgates = self._layer.backward(grad, x, self._choices, gates, self._counts, sums)
        self._layer.finish()
        if self._guests:
            self._guests.settle(*sums)
        return dx, dgates, sums[0]
