"""`tune=True` keeps the plan that was timed as the fastest, and the timing leaves no trace in the run."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar import cache
from autopar.runtime import tuning
from autopar.runtime.module import runner_of
from autopar.runtime.rehearsal import Rehearsal
from tests.parity import assert_same_state, assert_trains_alike, pair, whole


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

    def seconds(*args):
        assert measure(*args) > 0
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
    with mock.patch.object(cache, "store", wraps=cache.store) as store:
        assert tuned([], folder) == ([], kept)
    assert "winners" not in [call.args[0] for call in store.call_args_list]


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


class WithTeacher(nn.Module):
    """As in MoCo, its forward pass writes to parameters. It starts on one of them in its second call."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(16, 16), nn.Linear(16, 16).requires_grad_(False)
        self.is_warm = False

    def forward(self, x):
        with torch.no_grad():
            self.teacher.weight.lerp_(self.student.weight, 0.1)
            if self.is_warm:
                self.student.weight.mul_(0.9)
        self.is_warm = True
        self.teacher.bias.data = 0.9 * self.teacher.bias.data + 0.1 * self.student.bias.data
        return (self.student(x) - self.teacher(x)).tanh().square().mean()


def writes_once_in_a_call(options):
    torch.manual_seed(0)
    compiled, plain = pair(WithTeacher(), **options)
    with clock(compiled, [1.0, 0.5, 1.0, 1.0]) as timed:
        assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(8, 16)})
    torch.testing.assert_close([whole(x) for x in compiled.parameters()], list(plain.parameters()))
    assert bool(timed) == ("tune" in options) and not autopar.metrics(compiled).uncompiled


@pytest.mark.parametrize("options", [{"tune": True}, {"verify": True, "strategy": "fsdp"}], ids=["tune", "verify"])
def test_parameters_that_forward_writes_to_are_put_back(two, options):
    two.run(writes_once_in_a_call, options)


class Decaying(nn.Module):
    """It changes a weight on the side of a branch that its trace does not guess."""

    def __init__(self, sign):
        super().__init__()
        self.layer, self.sign = nn.Linear(16, 16), sign
        self.scale = nn.Parameter(torch.ones(16), requires_grad=False)

    def forward(self, x):
        if (hidden := self.layer(x)).sum() * self.sign > 0:
            self.scale.mul_(0.5)
        return (hidden * self.scale).square().mean()


@pytest.mark.parametrize("sign", [1, -1])
def test_what_the_other_side_of_a_branch_writes_to_is_put_back(sign):
    torch.manual_seed(0)
    (compiled, plain), x = pair(Decaying(sign)), torch.randn(8, 16)
    rehearsal = Rehearsal.of(runner_of(compiled), runner_of(compiled).model, [x], {})
    for run in (rehearsal.run_compiled, rehearsal.run_plainly):
        with rehearsal.undone():
            run()
    torch.testing.assert_close(compiled.scale, plain.scale)


def test_the_option_is_checked():
    with pytest.raises(autopar.UsageError, match="tune must be True or False"):
        autopar.compile(Counting(), tune="yes")
