"""`tune=True` keeps the plan that was timed as the fastest, and the timing leaves no trace in the run."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime import tuning
from tests.parity import assert_same_state, pair, whole


class Counting(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(dropout), nn.Linear(32, 16))
        self.losses = []

    def forward(self, x):
        loss = self.layers(x.mul_(2)).square().mean()
        self.losses.append(loss.detach())
        return loss


@contextlib.contextmanager
def clock(compiled, times):
    """The plans really run, and these are taken for their times. Gives the plans."""
    timed, measure, times = [], tuning.seconds_of_passes, iter(times)

    def seconds(model, call, world):
        assert measure(model, call, world) > 0
        timed.append(compiled.plan)
        return next(times)

    with mock.patch.object(tuning, "seconds_of_passes", seconds):
        yield timed


def tuned(times, folder="", **options):
    """The plans that were timed, and the one that was kept."""
    torch.manual_seed(0)
    compiled, plain = pair(Counting().double(), tune=True, **options)
    seen, own = [], torch.randn(8, 16, dtype=torch.float64)
    compiled.layers[0].weight.register_hook(seen.append)
    with clock(compiled, times) as timed, mock.patch.dict(os.environ, AUTOPAR_CACHE=folder):
        for _ in range(2):
            theirs = own.clone()
            (loss := compiled(own)).backward()
            (wanted := plain(theirs)).backward()
            torch.testing.assert_close((loss, own, compiled.losses), (wanted, theirs, plain.losses))
            assert_same_state(compiled, plain)
    torch.testing.assert_close(sum(map(whole, seen)), plain.layers[0].weight.grad)
    assert len(seen) == 2 and not autopar.metrics(compiled).traces
    return timed, compiled.plan


def keeps_the_fastest(folder):
    timed, kept = tuned([1.0, 0.99, 0.99, 0.99], accumulate=2)
    assert len(timed) > 2 and kept == timed[0] != timed[1]  # so small a gain is noise
    timed, kept = tuned([1.0, 0.9, 0.95, 0.95], folder)
    assert kept == timed[1] != timed[0]
    assert tuned([], folder) == ([], kept)


def test_the_fastest_plan_is_kept_and_cached(two, tmp_path):
    two.run(keeps_the_fastest, str(tmp_path))


def draws_and_resumes_alike(folder):
    x, losses = torch.randn(8, 16, generator=torch.Generator().manual_seed(1)), []
    for tune in (False, True):
        torch.manual_seed(0)
        compiled, _ = pair(Counting(dropout=0.5), tune=tune)
        with clock(compiled, [1.0, 0.5, 1.0, 1.0]) as timed:
            losses.append([compiled(x.clone()).item() for _ in range(2)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5) and losses[0][0] != losses[0][1]

    autopar.save(folder, compiled)
    resumed, _ = pair(Counting(dropout=0.5), tune=True)
    autopar.load(folder, resumed)
    with clock(resumed, []):
        resumed(x.clone())
    assert resumed.plan == timed[1] != timed[0]


def test_random_numbers_are_left_alone_and_a_resumed_run_keeps_its_plan(two, tmp_path):
    two.run(draws_and_resumes_alike, str(tmp_path / "checkpoint"))


def test_the_option_is_checked():
    with pytest.raises(autopar.UsageError, match="tune must be True or False"):
        autopar.compile(Counting(), tune="yes")
