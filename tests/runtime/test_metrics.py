"""`autopar.metrics`, the profiler's names, and what is said when memory runs out.

A sleep takes at least its time on any machine, so only lower bounds on times are asserted.
"""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar import stopwatch
from autopar.cli.measure import peak_bytes
from autopar.runtime.monitor import recorder
from tests.ddp_twins import HARDWARE, Net
from tests.models import Lambda, llama, text
from tests.ranks import Ranks

HOW = {"backend": "eager", "hardware": HARDWARE}


def train(model, steps, draw=lambda: torch.ones(4, 8), calls=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        for _ in range(calls):
            model(draw()).sum().backward()
        optimizer.step(), optimizer.zero_grad()


class Clock:
    """Stands still but for `sleep`."""

    now = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock():
    with mock.patch.object(stopwatch, "time", clock := Clock()), mock.patch.object(recorder, "time", clock):
        yield clock


def test_a_step_is_all_calls_up_to_the_optimizers_and_the_loaders_time_is_told_apart(clock):
    model = autopar.compile(Net(), **HOW)
    assert autopar.metrics(model).step_time is None and "step time" in str(autopar.metrics(model))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        for _ in range(2):
            clock.sleep(3)  # the loader
            out = model(torch.ones(4, 8))
            clock.sleep(1)  # the loss
            out.sum().backward()
        clock.sleep(2)  # clipping
        optimizer.step()
        if step == 4:
            with torch.no_grad():
                model(torch.ones(4, 8))
                clock.sleep(100)
    found = autopar.metrics(model)
    assert (found.step_time, found.time_between_steps, found.slowest_rank) == (10, 6, 0)
    assert found.predicted_step_time == pytest.approx(2 * model.plan.step_time)
    assert "60% of a step passes before the model is called" in str(found)


def test_it_gives_tokens_mfu_and_regions_for_a_logger_and_a_page(clock, tmp_path):
    model, batch = autopar.compile(llama(), **HOW), text()
    for _ in range(4):
        model(**batch).loss.backward()
        clock.sleep(2)
    found = autopar.metrics(model, by_region=True)
    numbers = found.as_dict()
    assert numbers["tokens_per_second"] == batch["input_ids"].numel() / 2
    assert numbers["mfu"] == pytest.approx(numbers["predicted_mfu"] * model.plan.step_time / 2)
    assert f"{numbers['predicted_mfu']:.1%}" in str(autopar.report.text.comparison(model.plan))
    assert numbers["regions/model.layers.1/predicted_time"] > 0 and numbers["peak_memory"] > 0
    found.save_html(tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text().count('class="measured"') == len(model.plan.regions)


def test_it_says_why_the_model_was_traced_again():
    model = autopar.compile(Lambda(lambda m, x: m.f(x) * len(m.mood), f=nn.Linear(8, 8), mood=""), **HOW)
    for model.mood in ("a", "bb", "ccc"):
        model(torch.ones(4, 8))
    model(torch.ones(4, 3, 8)), model(torch.ones(4, 1, 8))
    assert autopar.metrics(model).traces == {
        "mood had changed": 2,
        "the call had another mode, or other arguments": 1,
        "the inputs had new shapes": 1,
    }


def with_a_slow_rank(wrap, slow):
    def draw():
        time.sleep(0.2 * (dist.get_rank() == slow))
        return torch.ones(4, 8)

    train(model := getattr(autopar, wrap)(Net(), strategy="fsdp", **HOW), 7, draw)
    return autopar.metrics(model) if dist.get_rank() != slow else None


@pytest.mark.parametrize(("wrap", "slow"), [("compile", 1), ("DistributedDataParallel", 0)])
def test_one_rank_by_itself_can_name_the_slowest(two, wrap, slow):
    found = two.run(with_a_slow_rank, wrap, slow)[1 - slow]
    assert found.slowest_rank == slow and found.step_time > found.waiting_time > 0.1
    assert f"Rank {slow} is busy" in str(found)


def peak_over_the_measured_one():
    blocks = (nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256)) for _ in range(6))
    model, x = autopar.compile(nn.Sequential(*blocks), memory="1GiB", **HOW), torch.randn(4096, 256)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    for _ in range(3):
        step()
    moments = [x for state in optimizer.state.values() for x in state.values()]
    return autopar.metrics(model).peak_memory / peak_bytes(step, lambda: [x, *model.parameters(), *moments])


def test_the_peak_is_the_one_that_is_measured_from_outside():
    ranks = Ranks(1)
    try:
        assert ranks.run(peak_over_the_measured_one) == [pytest.approx(1, abs=0.05)]
    finally:
        ranks.close()


def profiled():
    model = autopar.compile(llama(), strategy="fsdp", **HOW)
    model(**text()).loss.backward()
    with torch.profiler.profile() as profile:
        model(**text()).loss.backward()
    return {event.name for event in profile.events()}


def test_the_profiler_shows_regions_passes_and_collectives(two):
    for names in two.run(profiled):
        assert {"model.layers.0 forward", "model.layers.1 backward", "CompiledModelBackward"} <= names
        assert all(any(word in name for name in names) for word in ("gather weights", "reduce gradients", "c10d"))


def test_running_out_of_memory_says_what_the_plan_expected():
    model = autopar.compile(Net(), **HOW)
    train(model, 1)
    program = model._autopar_runner.program
    with (
        mock.patch.object(program, "forward", side_effect=torch.OutOfMemoryError("CUDA out of memory")),
        pytest.raises(torch.OutOfMemoryError, match=r"the plan expected a peak of .* parameters"),
    ):
        train(model, 1)


def test_a_plain_model_has_no_metrics():
    with pytest.raises(autopar.UsageError, match="not a Net"):
        autopar.metrics(Net())
