"""A pass of a layer whose experts are divided among ranks that exchange their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar.ops.experts.dispatch import Dispatch, Round
from autopar.ops.experts.guests import Guests, Visit, plan_visits
from autopar.ops.experts.layer import Layer, Sums
from autopar.ops.experts.pairs import in_range, new_total


@dataclass(frozen=True)
class Agreed:
    """What the ranks have made of the routing. It sets the order of `kept`, and follows from the choices alone."""

    visits: Sequence[Visit]
    rounds: Sequence[Round]


class Exchange:
    """The ranks first agree on rounds without guests, so that an even load pays nothing for them.

    If the loads that they learn thereby make copies worth their `price`, they sort their tokens and agree once more.
    Backward does neither if it is given what forward `agreed`.
    """

    def __init__(
        self,
        layer: Layer,
        choices: Tensor,
        group: str,
        ranks: int,
        together: int,
        overlaps: bool,
        price: int,
        agreed: Agreed | None = None,
    ) -> None:
        def dispatch(choices: Tensor, room: int) -> Dispatch:
            sizes = (layer.features, layer.experts + room, room)
            return Dispatch(choices, *sizes, group, ranks, together, overlaps, layer.is_tuned)

        self._layer, self._guests, choices = layer, None, in_range(choices, layer.experts * ranks)
        if agreed:
            visits, rounds = agreed.visits, agreed.rounds
            if not visits:
                self._dispatch = dispatch(choices, 0)
        else:
            self._dispatch = dispatch(choices, 0)
            rounds, loads = self._dispatch.agree()
            visits = plan_visits(loads, ranks, price) if price else []
        if visits:
            self._guests = guests = Guests(visits, layer, group, ranks)
            self._dispatch = dispatch(guests.rerouted(choices), guests.room)
            rounds = rounds if agreed else self._dispatch.agree()[0]
            guests.arrive()
        self.agreed = Agreed(visits, rounds)

    def forward(self, x: Tensor, gates: Tensor) -> Tensor:
        def compute(rows: Sequence[Tensor], choices: Tensor, gates: Tensor, pairs: Sequence[int]) -> Sequence[Tensor]:
            return [self._layer.forward(rows[0], choices, gates, pairs)]

        self._dispatch.run(self.agreed.rounds, [x], gates, compute, self._layer.finish, [total := new_total(x)])
        return total.to(x.dtype)

    def backward(
        self, grad: Tensor, x: Tensor, gates: Tensor, wanted: Sequence[bool], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Sums]:
        """The gradients of `x`, of `gates`, and of this rank's own experts."""
        dx, dgates, sums = new_total(x), new_total(gates), self._layer.sums(wanted, dtype)

        def compute(rows: Sequence[Tensor], choices: Tensor, gates: Tensor, pairs: Sequence[int]) -> Sequence[Tensor]:
            return self._layer.backward(rows[0], rows[1], choices, gates, pairs, sums)

        self._dispatch.run(self.agreed.rounds, [grad, x], gates, compute, self._layer.finish, [dx, dgates])
        if self._guests:
            self._guests.settle(*sums)
        return dx.to(x.dtype), dgates.to(gates.dtype), sums[0]
