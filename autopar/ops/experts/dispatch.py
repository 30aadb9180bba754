"""Sending tokens to the ranks that hold their experts, in rounds of a bounded size.

In a round, at most a *quota* of a rank's tokens reach each other rank. So if all tokens choose one rank's experts, that
takes more rounds and no more memory. A token goes to a rank once, however many of its experts lie there.

Between nodes, tokens may be *relayed*: a token crosses the network once for each node, to the rank that has its own
place there, which passes it on inside the node. Results come back the same way, summed at each step.

Both hops use the one process group, and the order of the all-to-alls depends only on the number of rounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops.experts.guests import loads_of
from autopar.ops.experts.pairs import Pairs, new_total

MAX_ROUNDS = 256
ROUND_ELEMENTS = {True: 2**27, False: 2**23}
"""Of the tokens that a rank receives in a round, if rounds overlap and if they do not."""
SLACK = 1.25
"""How far above an even share a rank's load may be before it takes another round."""

Compute = Callable[[Sequence[Tensor], Tensor, Tensor, Sequence[int]], Sequence[Tensor]]
"""From the rows that arrive, their choices, their gates and the round's `pairs`, to the rows that go back."""
Counts = tuple[list[int], list[int]]
"""The rows that go to each peer of a hop, and that come from each."""


@dataclass(frozen=True)
class Round:
    """One exchange of tokens, as this rank sees it."""

    hops: list[Counts]
    pairs: list[int]
    """How many the received tokens make with this rank's own experts, and with its guests."""


def reach(choices: int, ranks: int) -> float:
    """The share of the tokens that go to a given rank, if choices are independent and even."""
    return 1 - (1 - 1 / ranks) ** choices


def quota(tokens: int, features: int, choices: int, ranks: int, overlaps: bool) -> int:
    """The most of a rank's tokens that reach another in a round.

    If rounds overlap, an even load takes two, so that one travels while the other is computed.
    """
    even = SLACK * tokens * reach(choices, ranks) / (2 if overlaps else 1)
    return math.ceil(max(1, tokens / MAX_ROUNDS, min(tokens, even, ROUND_ELEMENTS[overlaps] / (features * ranks))))


def node_quota(quota: int, choices: int, ranks: int, together: int) -> int:
    """The most tokens that a rank sends to a node in a round, where `together` ranks share one."""
    return math.ceil(quota * reach(choices, ranks // together) / reach(choices, ranks))


@dataclass(frozen=True)
class _Hop:
    """An all-to-all with some of a group's ranks, the `peers`. Each leads to a run of so many `experts`."""

    group: str
    ranks: int
    peers: range
    experts: int

    def sort(self, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs' peers in order, the pairs in that order, and which are sent. Those that are not come last."""
        owners, count = choices // self.experts, len(self.peers)
        is_sent = (owners < count) & ~(owners[:, :, None] == owners[:, None, :]).tril(-1).any(-1)
        owners, order = torch.where(is_sent, owners, count).flatten().sort(stable=True)
        return owners, order, is_sent

    def renumbered(self, choices: Tensor, owners: Tensor) -> Tensor:
        """Each row's choices as its peer numbers the experts, with their number for those that it does not lead to."""
        choices = choices - owners[:, None] * self.experts
        return torch.where(choices >= 0, choices, self.experts).clamp(max=self.experts)

    def dispatch(
        self, pairs: Pairs, owners: Tensor, counts: Counts, choices: Tensor, gates: Tensor, given: Sequence[Tensor]
    ) -> list[Tensor]:
        """Start sending the rows of `given`. Before them go the choices, with the gates."""
        routes = torch.cat([self.renumbered(choices[pairs.tokens], owners).float(), gates[pairs.tokens]], 1)
        return [self.send(rows, *counts) for rows in (routes, *map(pairs.rows_of, given))]

    def reply(self, results: Sequence[Tensor], counts: Counts) -> list[Tensor]:
        """Start sending a result back for each row that came."""
        return [self.send(rows, counts[1], counts[0]) for rows in results]

    def swapped(self, table: Tensor) -> Tensor:
        """The peers' entries for this rank, given its own for each of them."""
        ones = [1] * len(self.peers)
        return _torch.arrived(self.send(table.contiguous(), ones, ones))

    def send(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        sizes = [[0] * self.ranks, [0] * self.ranks]
        for own, counts in zip(sizes, (received, sent), strict=True):
            own[self.peers.start : self.peers.stop : self.peers.step] = counts
        return _torch.collectives.all_to_all_single(rows, *sizes, self.group)  # type: ignore[no-any-return]


class Dispatch:
    """The all-to-alls of one pass. Each of the group's `ranks` holds any number of tokens, and a run of `experts`.

    The last `guests` of each run are not the rank's own.
    If runs of `together` ranks share a node, and that is more than one, tokens are relayed.
    """

    def __init__(
        self,
        choices: Tensor,
        features: int,
        experts: int,
        guests: int,
        group: str,
        ranks: int,
        together: int,
        overlaps: bool,
        is_tuned: bool,
    ) -> None:
        self._choices, self._overlaps, self._is_tuned = choices, overlaps, is_tuned
        self._experts = experts * ranks
        node, place = divmod(_torch.group_named(group).rank(), together)
        self._across = _Hop(group, ranks, range(place, ranks, together), experts * together)
        self._within = _Hop(group, ranks, range(node * together, (node + 1) * together), experts)
        self._is_relayed, nodes = together > 1, ranks // together

        owners, order, is_sent = self._across.sort(choices)
        places = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        local = self._across.renumbered(choices[order // choices.size(1)], owners)
        banks = local // experts + (local + guests) // experts  # twice the rank's place, and one more for a guest
        loads = local.new_zeros(len(local), 2 * together + 1).scatter_add_(1, banks, torch.ones_like(banks))
        loads = loads[:, :-1].unflatten(1, (together, 2))
        limit = quota(len(choices), features, choices.size(1), ranks, overlaps)
        length = self._relayed_length(limit, owners, places, loads.sum(2)) if self._is_relayed else limit
        keys = torch.where(owners < nodes, places // length * nodes + owners, MAX_ROUNDS * nodes)
        self._keys, by_round = keys.sort(stable=True)
        self._owners, self._loads = owners[by_round], loads[by_round]
        """For each row that is sent: its node, and its pairs with the own experts and the guests of each rank there."""
        self._pairs = Pairs.of(order[by_round], is_sent, is_tuned)

    def _relayed_length(self, limit: int, owners: Tensor, places: Tensor, loads: Tensor) -> Tensor:
        """How many tokens go to a node in a round: as many short runs as bring no rank of it more than the limit."""
        (tokens, width), nodes, together = self._choices.shape, len(self._across.peers), len(self._within.peers)
        run = math.ceil(limit / 2)
        count = math.ceil(tokens / run) * nodes
        keys = torch.where(owners < nodes, places // run * nodes + owners, count)
        table = loads.new_zeros(count + 1, together).index_add_(0, keys, loads.clamp(max=1))
        table[-1] = 1
        runs = (torch.full_like(table[0, 0], limit) // table.amax()).clamp(
            max=node_quota(limit, width, nodes * together, together) // run
        )
        return (runs * run).clamp(min=limit)

    def agree(self) -> tuple[list[Round], list[int]]:
        """The rounds, of which all ranks get the same number, and how often all ranks' tokens chose each expert.

        The host waits for the device here, and nowhere else.
        """
        nodes, loads = len(self._across.peers), self._loads
        is_reached = loads.sum(2, keepdim=True).clamp(max=1)
        counts = torch.cat([torch.ones_like(is_reached), is_reached, loads], -1)
        table = counts.new_zeros(MAX_ROUNDS * nodes + 1, *counts.shape[1:]).index_add_(0, self._keys, counts)
        table = table[:-1].unflatten(0, (MAX_ROUNDS, nodes)).permute(1, 2, 0, 3)
        is_busy = table[..., :1].amax(0, keepdim=True).expand(nodes, -1, -1, -1)
        # By peer and round: the node's rows, the rank's rows, its two kinds of pairs, and whether the sender has any.
        table = torch.cat([table, is_busy], -1).flatten(2)
        ours = torch.cat([table, loads_of(self._choices, self._experts).expand(*table.shape[:2], -1)], -1)
        theirs = self._across.swapped(ours)
        found = [ours[:, 0], theirs[:, 0]]
        if self._is_relayed:
            found += [passed_on := theirs.sum(0), self._within.swapped(passed_on)]
        found = list(torch.cat(found).cpu().split([len(x) for x in found]))
        tables = [x[:, : -self._experts].unflatten(1, (MAX_ROUNDS, -1)) for x in found]
        hops = list(zip(tables[::2], tables[1::2], strict=True))
        rounds = [
            Round(
                [(out[:, index, hop].tolist(), back[:, index, hop].tolist()) for hop, (out, back) in enumerate(hops)],
                tables[-1][:, index, 2:4].sum(0).tolist(),
            )
            for index in range(int(tables[-1][..., 4].any(0).sum()))
        ]
        return rounds, found[-1][:, -self._experts :].sum(0).tolist()

    def run(
        self,
        rounds: Sequence[Round],
        given: Sequence[Tensor],
        gates: Tensor,
        compute: Compute,
        finish: Callable[[], None],
        totals: Sequence[Tensor],
    ) -> None:
        """Add to `totals` what the ranks' `compute` makes of the rows of `given`.

        `finish` does what `compute` has put off, while its results travel. If rounds overlap, the next round arrives
        and the one before returns while one is computed.
        """
        ends = pairwise(accumulate((sum(each.hops[0][0]) for each in rounds), initial=0))
        trips = [
            self._trip(self._pairs.part(*end), each, given, gates, compute, finish, totals)
            for end, each in zip(ends, rounds, strict=True)
        ]
        # Each number takes that round's trip one leg further.
        order = [0]
        for index in range(len(trips) + 1):
            if self._overlaps:
                order += [index, index + 1, index - 1, index, index - 1]
            else:
                order += [index, index, index, index, index + 1]
        for index in order:
            if 0 <= index < len(trips):
                next(trips[index], None)

    def _trip(
        self,
        pairs: Pairs,
        round: Round,
        given: Sequence[Tensor],
        gates: Tensor,
        compute: Compute,
        finish: Callable[[], None],
        totals: Sequence[Tensor],
    ) -> Iterator[None]:
        """One round in five legs: leaving, being passed on, being computed, being passed back, and returning."""
        owners = self._owners[pairs.first : pairs.first + len(pairs)]
        travelling = self._across.dispatch(pairs, owners, round.hops[0], self._choices, gates, given)
        yield
        if self._is_relayed:
            relayed, travelling = self._pass_on(travelling, round.hops[1])
        yield
        travelling = list(compute(*_unpacked(travelling), round.pairs))
        travelling = (self._within if self._is_relayed else self._across).reply(travelling, round.hops[-1])
        finish()
        yield
        if self._is_relayed:
            travelling = [_summed(relayed, _torch.arrived(x), sum(round.hops[0][1])) for x in travelling]
            travelling = self._across.reply(travelling, round.hops[0])
        yield
        for total in totals:
            pairs.add(total, _torch.arrived(travelling.pop(0)))

    def _pass_on(self, arriving: Sequence[Tensor], counts: Counts) -> tuple[Pairs, list[Tensor]]:
        """Start sending the rows that have crossed the network to the ranks of this node."""
        rows, choices, gates = _unpacked(arriving)
        owners, order, is_sent = self._within.sort(choices)
        pairs = Pairs.of(order, is_sent, self._is_tuned).part(0, sum(counts[0]))
        return pairs, self._within.dispatch(pairs, owners[: len(pairs)], counts, choices, gates, rows)


def _unpacked(arriving: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, Tensor]:
    """The rows, choices and gates of a dispatch, once they have arrived."""
    routes, *rows = map(_torch.arrived, arriving)
    choices, gates = routes.chunk(2, 1)
    return rows, choices.long(), gates.contiguous()


def _summed(pairs: Pairs, results: Tensor, rows: int) -> Tensor:
    """For each of the rows that were passed on, the sum of its results."""
    pairs.add(total := new_total(results, rows), results)
    return total.to(results.dtype)
