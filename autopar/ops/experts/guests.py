"""Evening out the ranks' loads: for one call, an idle rank takes a copy of a busy rank's expert, as its *guest*.

The weights go out in forward and again in backward, and the gradient comes back. No parameter changes its owner, and
nothing outlasts the call. The visits follow from the experts' loads alone, so all ranks arrive at the same ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops.experts.layer import Layer, Sums

SHARES = 61
"""An expert's tokens are divided by their index modulo this. It is prime, as routing may go by a token's position."""


@dataclass(frozen=True)
class Visit:
    """A copy of an expert on a rank, which computes some `shares` of its tokens."""

    expert: int
    host: int
    shares: range


def most_copies(experts: int) -> int:
    """How many copies a rank that has so many experts may send and receive in all."""
    return math.ceil(experts / 4)


def loads_of(choices: Tensor, experts: int) -> Tensor:
    """Each expert's pairs. Unlike `bincount`, this has the host wait for nothing."""
    flat = choices.flatten()
    return flat.new_zeros(experts + 1).index_add_(0, flat, torch.ones_like(flat))[:-1].clone()


def plan_visits(loads: Sequence[int], ranks: int, price: int) -> list[Visit]:
    """The visits that let the slowest rank finish soonest, given each expert's pairs. Mostly there are none.

    In a turn, the busiest rank gives pairs of its hottest expert to the idlest, the next to the next, and so on. Their
    copies travel at once, which takes as long as `price` pairs do. The best number of turns is kept.
    """
    experts = len(loads) // ranks
    owned = [range(rank * experts, (rank + 1) * experts) for rank in range(ranks)]
    work: list[float] = [sum(loads[expert] for expert in each) for each in owned]
    left, visits = [SHARES] * len(loads), list[Visit]()
    best, soonest = 0, max(work)
    for turn in range(1, most_copies(experts) + 1):
        if turn * price + sum(work) / ranks >= soonest:
            break
        order = sorted(range(ranks), key=work.__getitem__)
        for idle, busy in zip(order[: ranks // 2], reversed(order), strict=False):
            expert = max(owned[busy], key=lambda expert: loads[expert] * left[expert])
            share, excess = loads[expert] / SHARES, (work[busy] - work[idle]) / 2
            count = min(left[expert], round(excess / share)) if share else 0
            if count * share > price:
                visits.append(Visit(expert, idle, range(left[expert] - count, left[expert])))
                left[expert] -= count
                work[busy] -= count * share
                work[idle] += count * share
        if (end := max(work) + turn * price) < soonest:
            best, soonest = len(visits), end
    return visits[:best]


class Guests:
    """One rank's part in the visits of a pass. Each of the group's `ranks` owns a run of as many experts as `layer`.

    The weights start to travel when this is made.
    """

    def __init__(self, visits: Sequence[Visit], layer: Layer, group: str, ranks: int) -> None:
        self._layer, self._group, self._ranks = layer, group, ranks
        self._by_host: list[list[Visit]] = [[] for _ in range(ranks)]
        for visit in sorted(visits, key=lambda visit: visit.expert):  # the order in which copies arrive
            self._by_host[visit.host].append(visit)
        self.room = max(map(len, self._by_host))
        """The most guests that a rank has."""
        rank, experts = _torch.group_named(group).rank(), layer.experts
        leaving = [[x.expert % experts for x in hosted if x.expert // experts == rank] for hosted in self._by_host]
        owners = [visit.expert // experts for visit in self._by_host[rank]]
        self._leaving = [expert for each in leaving for expert in each]
        self._sent, self._received = list(map(len, leaving)), list(map(owners.count, range(ranks)))
        self._arriving = [None if weight is None else self._send(weight) for weight in layer.banks[0].weights]

    def rerouted(self, choices: Tensor) -> Tensor:
        """The choices, numbered as if each rank's experts were followed by its `room` for guests."""
        own = self._layer.experts
        experts = torch.arange(own * self._ranks + 1, device=choices.device)
        table = (experts + experts // own * self.room)[:, None].repeat(1, SHARES)
        for host, hosted in enumerate(self._by_host):
            for place, visit in enumerate(hosted, host * (own + self.room) + own):
                table[visit.expert, visit.shares.start : visit.shares.stop].fill_(place)
        shares = torch.arange(SHARES, device=choices.device).repeat(math.ceil(len(choices) / SHARES))
        return table[choices, shares[: len(choices), None]]

    def arrive(self) -> None:
        """Wait for the weights of this rank's guests, and give them to the layer."""
        self._layer.host([None if weight is None else _torch.arrived(weight) for weight in self._arriving])

    def settle(self, own: Sums, hosted: Sums) -> None:
        """Send the guests' gradients to their owners, and add what comes back to those of this rank's own experts."""
        for total, theirs in zip(own, hosted, strict=True):
            if total and theirs:
                parts = _torch.collectives.all_to_all_single(theirs.finished(), self._sent, self._received, self._group)
                for expert, part in zip(self._leaving, _torch.arrived(parts), strict=True):
                    total.finished()[expert].add_(part)

    def _send(self, weight: Tensor) -> Tensor:
        parts = torch.cat([weight[:0], *(weight[expert, None] for expert in self._leaving)]).contiguous()
        return _torch.collectives.all_to_all_single(parts, self._received, self._sent, self._group)  # type: ignore[no-any-return]
