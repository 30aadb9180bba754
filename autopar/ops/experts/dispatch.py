"""Sending tokens to the ranks that hold their experts, in rounds of a bounded size.

In a round, a rank sends each other at most its *quota* of tokens. So if all tokens choose one rank's experts, that
takes more rounds and no more memory. A token goes to a rank once, however many of its experts lie there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops.experts.pairs import Pairs

MAX_ROUNDS = 256
ROUND_ELEMENTS = {True: 2**27, False: 2**23}
"""Of the tokens that a rank receives in a round, if rounds overlap and if they do not."""
SLACK = 1.25
"""How far above an even share a rank's load may be before it takes another round."""

Compute = Callable[[Sequence[Tensor], Tensor, Tensor, int], Sequence[Tensor]]
"""From the rows that arrive, their choices, their gates and the number of pairs, to the rows that go back."""


@dataclass(frozen=True)
class Round:
    """One exchange of tokens, as this rank sees it."""

    sent: list[int]
    """Tokens, for each rank."""
    received: list[int]
    pairs: int
    """That the received tokens make with this rank's experts."""


def reach(choices: int, ranks: int) -> float:
    """The share of the tokens that go to a given rank, if choices are independent and even."""
    return 1 - (1 - 1 / ranks) ** choices


def quota(tokens: int, features: int, choices: int, ranks: int, overlaps: bool) -> int:
    """The most tokens that a rank sends to another in a round.

    If rounds overlap, an even load takes two, so that one travels while the other is computed.
    """
    even = SLACK * tokens * reach(choices, ranks) / (2 if overlaps else 1)
    return math.ceil(max(1, tokens / MAX_ROUNDS, min(tokens, even, ROUND_ELEMENTS[overlaps] / (features * ranks))))


class Dispatch:
    """The all-to-alls of one pass. Each of the group's `ranks` holds a run of `experts`, and any number of tokens."""

    def __init__(
        self, choices: Tensor, features: int, experts: int, group: str, ranks: int, overlaps: bool, is_tuned: bool
    ) -> None:
        limit, self._lag = quota(len(choices), features, choices.size(1), ranks, overlaps), int(overlaps)
        self._choices, self._experts, self._group, self._ranks = choices, experts, group, ranks
        owners = choices // experts
        same = owners[:, :, None] == owners[:, None, :]
        is_sent = (owners < ranks) & ~same.tril(-1).any(-1)
        owners, by_owner = torch.where(is_sent, owners, ranks).flatten().sort(stable=True)
        places = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        keys = torch.where(owners < ranks, places // limit * ranks + owners, MAX_ROUNDS * ranks)
        self._keys, by_round = keys.sort(stable=True)
        self._pairs = Pairs.of(by_owner[by_round], is_sent, is_tuned)
        self._shared = same.sum(-1).take(self._pairs.positions)

    def agree(self) -> list[Round]:
        """The rounds, of which all ranks get the same number. The host waits for the device here, and nowhere else."""
        ranks, keys = self._ranks, self._keys
        counts = torch.stack([torch.ones_like(keys), self._shared], 1)
        table = keys.new_zeros(MAX_ROUNDS * ranks + 1, 2).index_add_(0, keys, counts)[:-1].view(MAX_ROUNDS, ranks, 2)
        is_busy = table[..., :1].amax(1, keepdim=True).expand(-1, ranks, -1)
        ours = torch.cat([table, is_busy], -1).transpose(0, 1).contiguous()
        ours, theirs = torch.stack([ours, _torch.arrived(self._send(ours, [1] * ranks, [1] * ranks))]).cpu()
        return [
            Round(ours[:, index, 0].tolist(), theirs[:, index, 0].tolist(), int(theirs[:, index, 1].sum()))
            for index in range(int(theirs[..., 2].any(0).sum()))
        ]

    def run(
        self,
        rounds: Sequence[Round],
        given: Sequence[Tensor],
        gates: Tensor,
        compute: Compute,
        totals: Sequence[Tensor],
    ) -> None:
        """Add to `totals` what the ranks' `compute` makes of the rows of `given`."""
        ends = accumulate((sum(each.sent) for each in rounds), initial=0)
        parts = [self._pairs.part(start, stop) for start, stop in pairwise(ends)]
        arriving: dict[int, list[Tensor]] = {}
        returning: dict[int, list[Tensor]] = {}
        for index in range(len(rounds) + 2 * self._lag):
            served, back = index - self._lag, index - 2 * self._lag
            if index < len(rounds):
                arriving[index] = self._dispatch(parts[index], rounds[index], given, gates)
            if served in arriving:
                returning[served] = self._serve(arriving.pop(served), rounds[served], compute)
            if back in returning:
                for total in totals:
                    parts[back].add(total, _torch.arrived(returning[back].pop(0)))

    def _dispatch(self, pairs: Pairs, round: Round, given: Sequence[Tensor], gates: Tensor) -> list[Tensor]:
        """The choices, as the receiver numbers its experts, travel with the gates."""
        keys = self._keys[pairs.first : pairs.first + len(pairs), None]
        owners = keys % keys.new_full((), self._ranks)
        choices = self._choices[pairs.tokens] - owners * self._experts
        choices = torch.where(choices >= 0, choices, self._experts).clamp(max=self._experts)
        routes = torch.cat([choices.float(), gates[pairs.tokens]], 1)
        return [self._send(rows, round.received, round.sent) for rows in (routes, *map(pairs.rows_of, given))]

    def _serve(self, arriving: Sequence[Tensor], round: Round, compute: Compute) -> list[Tensor]:
        routes, *rows = map(_torch.arrived, arriving)
        choices, gates = routes.chunk(2, 1)
        results = compute(rows, choices.long(), gates.contiguous(), round.pairs)
        return [self._send(result, round.sent, round.received) for result in results]

    def _send(self, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
        return _torch.collectives.all_to_all_single(rows, received, sent, self._group)  # type: ignore[no-any-return]
