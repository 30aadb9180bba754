"""The peak memory that the operating system sees stays under the cap."""

import sys

import pytest
import torch

import autopar
from autopar.cli.measure import peak_bytes
from tests.models import Stack
from tests.ranks import Ranks


def peaks(share):
    """The cap, as a share of what no cap needs, then the predicted and the measured peak."""
    x, options = torch.randn(8192, 128), {"backend": "eager"}
    model = Stack(128, 1024, depth=4)
    cap = int(share * autopar.plan(model, example_args=x, **options).peak_memory)
    model = autopar.compile(model, memory=cap, **options)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state():
        return [x, *model.parameters(), *(tensor for entry in optimizer.state.values() for tensor in entry.values())]

    measured = peak_bytes(step, state)
    return cap, model.plan.peak_memory, measured


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_measured_peak_is_under_the_cap_and_near_the_prediction(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that what is freed leaves the resident set
    ranks = Ranks(2, "spawn")
    try:
        for cap, predicted, measured in (found for share in (1, 0.4) for found in ranks.run(peaks, share)):
            assert 0.8 * predicted <= measured <= cap
    finally:
        ranks.close()
