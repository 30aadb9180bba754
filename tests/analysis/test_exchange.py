"""The price of the experts' exchange follows what its code does."""

from dataclasses import replace

import pytest
import torch

from autopar.analysis.rules.exchange import Exchange, price_of_a_copy, relayed_among
from autopar.ir.hardware import PRESETS

H100 = PRESETS["h100"]
LARGE = Exchange(8192, 7168, 8, 2, ranks=32, together=1, overlaps=True, is_backward=False)


@pytest.mark.parametrize(
    ("mesh", "axis", "choices", "together"),
    [((32,), 0, 8, 8), ((8, 2), 0, 8, 4), ((4, 8), 1, 8, 1), ((4, 8), 0, 8, 1), ((256,), 0, 8, 1), ((32,), 0, 1, 1)],
)
def test_tokens_are_relayed_where_many_would_cross_to_one_node_twice(mesh, axis, choices, together):
    assert relayed_among(mesh, axis, 8, choices) == together
    assert relayed_among(mesh, axis, None, choices) == 1


def test_a_copy_of_an_expert_costs_more_pairs_on_a_slower_link():
    places = [(H100, (8,)), (H100, (32,)), (PRESETS["l40s"], (8,))]
    within, across, pcie = (price_of_a_copy(3 * 4096 * 14336, torch.bfloat16, False, *place, 0) for place in places)
    assert within == 2048 and min(across, pcie) == 16384  # 8 bytes at 360 GB/s take as long as 14,000 FLOPs


def test_a_relay_sends_more_bytes_in_less_time():
    relayed = replace(LARGE, together=8)
    assert sum(relayed.hops) > sum(LARGE.hops)
    assert relayed.seconds(H100, (32,), 0, 0, 0)[0] < 0.75 * LARGE.seconds(H100, (32,), 0, 0, 0)[0]


def test_work_hides_no_more_than_its_own_time_and_never_the_first_round():
    whole, exposed = LARGE.seconds(H100, (32,), 0, 1e-3, 0)
    assert 0 < whole - exposed <= 1e-3
    assert LARGE.seconds(H100, (32,), 0, 1e3, 1e3)[1] > whole * LARGE.rounds[0] / 2
    assert LARGE.seconds(H100, (32,), 0, 1, 0.5)[1] < LARGE.seconds(H100, (32,), 0, 1, 0)[1]
    assert len(set(replace(LARGE, overlaps=False).seconds(H100, (32,), 0, 1, 0.5))) == 1
