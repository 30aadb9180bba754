"""What the exchange of tokens between ranks' experts sends, how long that takes, and the buffers that it needs."""

import math
from dataclasses import dataclass

import torch

from autopar.analysis.conversions import Move
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import Mesh, stride_of
from autopar.ops.experts import dispatch

RELAY_GAIN = 0.75
"""Tokens are relayed if that leaves at most this share of their bytes on the network."""
RELAY_FILL = 0.75
"""How full a relayed round gets, as the busiest rank of a node decides its length."""
SORTING_KERNELS = 100
"""About how many it takes to sort the tokens into rounds."""


def relayed_among(mesh: Mesh, axis: int, per_node: int | None, choices: int) -> int:
    """How many of the ranks along an axis share a node, if tokens are to be relayed. Otherwise 1.

    It looks at no rate, so a plan's memory is the same under any profile of a cluster.
    """
    ranks, (together, rest) = mesh[axis], divmod(per_node or 0, stride_of(mesh, axis))
    if rest or not 1 < together < ranks or ranks % together:
        return 1
    share = dispatch.reach(choices, ranks // together) / (together * dispatch.reach(choices, ranks))
    return together if share <= RELAY_GAIN else 1


def _all_to_all(hardware: Hardware, mesh: Mesh, axis: int) -> tuple[float, float]:
    """Its bandwidth, and its latency with the launch."""
    if link := hardware.measured(Move.ALL_TO_ALL, mesh, axis):
        return link.bandwidth, link.latency
    bandwidth, latency = hardware.all_to_all(mesh, axis)
    return bandwidth, latency + hardware.kernel_latency


def price_of_a_copy(elements: int, dtype: torch.dtype, float8: bool, hardware: Hardware, mesh: Mesh, axis: int) -> int:
    """How many pairs an expert of so many `elements` trains on in the time that its visit to another rank costs.

    Its weights go out twice, their gradients come back, and the tokens are sorted and agreed on once more. The nearest
    power of two is taken, so that another profile of the same cluster seldom changes which experts visit.
    """
    bandwidth, latency = _all_to_all(hardware, mesh, axis)
    seconds = elements * (2 * dtype.itemsize + max(4, dtype.itemsize)) / bandwidth
    seconds += 7 * latency + SORTING_KERNELS * hardware.kernel_latency
    pairs = seconds / (6 * elements * hardware.seconds_per_flop(dtype, 2 / 3 if float8 else 0))
    return 1 << round(math.log2(min(max(1, pairs), 2**40)))


@dataclass(frozen=True)
class Exchange:
    """One rank's part in one pass, as ops/experts/dispatch.py runs it."""

    tokens: int
    features: int
    choices: int
    itemsize: int
    ranks: int
    together: int
    overlaps: bool
    is_backward: bool

    @property
    def quota(self) -> int:
        return dispatch.quota(self.tokens, self.features, self.choices, self.ranks, self.overlaps)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """On the way out and back. Forward sends a token and its result; backward it and two gradients."""
        row, numbers = self.features * self.itemsize, 4 * self.choices
        return (2 * row + 2 * numbers, row + numbers) if self.is_backward else (row + 2 * numbers, row)

    @property
    def hops(self) -> list[float]:
        """Under an even load, how many rows go to other ranks in each hop."""
        nodes, direct = self.ranks // self.together, dispatch.reach(self.choices, self.ranks)
        across = self.tokens * dispatch.reach(self.choices, nodes) * (nodes - 1)
        return [across, self.tokens * direct * (self.ranks - nodes)] if self.together > 1 else [across]

    @property
    def rounds(self) -> list[float]:
        """Under an even load, each one's share of the tokens."""
        limit = max(1, self.quota * (RELAY_FILL if self.together > 1 else 1))
        count = max(1, self.tokens * dispatch.reach(self.choices, self.ranks) / limit)
        return [min(1, count - index) / count for index in range(math.ceil(count))]

    @property
    def calls(self) -> int:
        """The all-to-alls, with those that agree on the rounds."""
        return len(self.hops) * (1 + len(self.rounds) * (5 if self.is_backward else 3))

    def buffers(self) -> int:
        """The most bytes that it allocates, under any routing."""
        rows, wide = self.ranks * self.quota, max(4, self.itemsize)
        each = (self.features * self.itemsize + 16 * self.choices) * (3 if self.is_backward else 2)
        total = (rows + min(rows, self.tokens * self.choices)) * each * (2 if self.overlaps else 1)
        total += rows * self.features * wide
        sorting = self.choices * (26 * self.choices + 96 + 112 * self.together)
        if self.together > 1:
            limit = dispatch.node_quota(self.quota, self.choices, self.ranks, self.together)
            relayed = self.ranks // self.together * limit
            if self.overlaps:  # one round is inside the node, while two others cross the network
                total = 2 * rows * each + rows * self.features * wide
            total += relayed * (2 * each + self.features * wide + sorting)
        return total + self.tokens * sorting + 200 * dispatch.MAX_ROUNDS * self.ranks

    def seconds(self, hardware: Hardware, mesh: Mesh, axis: int, work: float, put_off: float) -> tuple[float, float]:
        """The time of the all-to-alls, and how much of it the experts' `work` does not hide.

        A round's work hides the next round's way out and the way back of the one before. The seconds of it that are
        `put_off` also hide the first hop of its own way back.
        """
        bandwidth, latency = _all_to_all(hardware, mesh, axis)
        # Ranks wait as tokens leave, and as they return.
        waiting = 2 * hardware.skew if hardware.measured(Move.ALL_TO_ALL, mesh, axis) else 0.0
        if self.together > 1:  # all of the first hop crosses the network, and none of the second
            bandwidth *= (self.ranks - self.together) / (self.ranks - 1)
        rates = (bandwidth, hardware.link_bandwidth)
        per_byte = [rows / rate for rows, rate in zip(self.hops, rates, strict=False)]
        whole = waiting + self.calls * latency + sum(per_byte) * sum(self.row_bytes)
        hidden, (out, back), shares = 0.0, self.row_bytes, [0.0, *self.rounds, 0.0]
        for before, share, after in zip(shares, shares[1:], shares[2:], strict=False) if self.overlaps else ():
            beside = per_byte[0] * (after * out + before * back)
            if self.together > 1 or not after:
                beside += share * min(put_off, per_byte[-1] * back)
            hidden += min(share * work, beside)
        return whole, whole - hardware.overlap * hidden
