"""`memory` is the cap of all compiled models of a process together, and of a loss outside them."""

import copy
import logging
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.cli.measure import peak_bytes
from tests.ranks import Ranks

MIB = 2**20
SLOW_LINKS = autopar.Hardware(flops=1e12, memory=2**36, memory_bandwidth=1e12, link_bandwidth=1e6, link_latency=1e-3)
HOW = {"backend": "eager", "hardware": SLOW_LINKS, "optimizer": "sgd", "stages": 1, "microbatches": 1}


@pytest.fixture(scope="module")
def two():
    """Processes of their own: a model that another test has left alive would share the cap."""
    yield (ranks := Ranks(2))
    ranks.close()


@pytest.fixture(scope="module")
def one():
    yield (ranks := Ranks(1))
    ranks.close()


def tower(depth=8):
    """A MiB for each layer."""
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(depth)))


def bytes_here(model):
    return model.plan.predicted.memory.get("parameters", 0)


def distilled(order, is_frozen=True, **options):
    """The MiB of the student's and the teacher's weights on a device, after steps that give plain PyTorch's losses."""
    torch.manual_seed(0)
    plain, x = {"student": tower(), "teacher": tower().requires_grad_(not is_frozen)}, torch.randn(4, 512)
    models, losses = {}, []
    for name in plain if order != "teacher alone first" else ["teacher"]:
        models[name] = autopar.compile(copy.deepcopy(plain[name]), **HOW, **options)
    if order == "teacher alone first":
        with torch.no_grad():
            models["teacher"](x)
        models["student"] = autopar.compile(copy.deepcopy(plain["student"]), **HOW, **options)
    for each in (plain, models):
        optimizer = torch.optim.SGD(each["student"].parameters(), 0.1)
        for _ in range(3):
            outputs = {}
            for name in ("student", "teacher") if order == "student first" else ("teacher", "student"):
                with torch.set_grad_enabled(name == "student"):
                    outputs[name] = each[name](x)
            losses.append((outputs["student"] - outputs["teacher"]).square().sum())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(losses[3:], losses[:3], rtol=1e-4, atol=0)
    assert models["student"].plan.peak_memory + bytes_here(models["teacher"]) <= options["memory"]
    return bytes_here(models["student"]) / MIB, bytes_here(models["teacher"]) / MIB


@pytest.mark.parametrize("order", ["student first", "teacher alone first"])
def test_the_frozen_model_is_sharded_and_the_trained_one_stays_whole(two, order):
    assert two.run(distilled, order, memory=22 * MIB) == [(8, 4)] * 2


def test_a_teacher_that_is_only_called_without_gradients_counts_as_frozen(two):
    assert two.run(distilled, "teacher first", is_frozen=False, memory=22 * MIB) == [(8, 4)] * 2


def after_a_copy_on_one_rank():
    earlier = autopar.compile(nn.Linear(2, 2), **HOW)
    if torch.distributed.get_rank() == 0:
        copy.deepcopy(earlier)
    return distilled("student first", memory=22 * MIB)


def test_a_copy_that_one_rank_has_made_does_not_confuse_later_models(two):
    assert two.run(after_a_copy_on_one_rank) == [(8, 4)] * 2


def test_nothing_gives_way_if_all_fits(two):
    assert two.run(distilled, "teacher first", memory=40 * MIB) == [(8, 8)] * 2


def test_on_one_device_the_frozen_model_is_offloaded_first(one, tmp_path):
    assert one.run(distilled, "student first", memory=20 * MIB, offload_to=tmp_path) == [(8, 0)]


def too_many():
    student, teacher = (autopar.compile(tower(2).requires_grad_(x), memory=5 * MIB, **HOW) for x in (True, False))
    with pytest.raises(autopar.InfeasibleError, match="beside 2.00 MiB for Sequential") as caught:
        student(torch.randn(4, 512))
    assert 6 * MIB < caught.value.min_memory < 7 * MIB
    del teacher, caught
    student(torch.randn(4, 512))


def test_models_that_cannot_share_the_cap_are_refused_until_one_is_dropped(one):
    one.run(too_many)


def divided_by_hand():
    student = autopar.compile(tower(2), memory=5 * MIB, **HOW)
    teacher = autopar.compile(tower(2).requires_grad_(False), memory=3 * MIB, **HOW)
    with mock.patch.object(logging.getLogger("autopar"), "warning") as warning:
        (student(x := torch.randn(4, 512)) - teacher(x)).sum().backward()
    assert "the cap will be passed" in str(warning.call_args_list)
    assert student.plan.peak_memory <= 5 * MIB and teacher.plan.peak_memory <= 3 * MIB


def test_caps_that_were_divided_by_hand_are_kept_with_a_warning(one):
    one.run(divided_by_hand)


def peak_with_a_wasteful_loss():
    blocks = (nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)) for _ in range(6))
    x, cap = torch.randn(4096, 32), 80 * MIB  # each block keeps 8 MiB
    model = autopar.compile(nn.Sequential(*blocks), memory=cap, **HOW)

    def step():
        model(x).repeat(1, 24).exp().mean().backward()
        model.zero_grad()

    step()
    first = model.plan
    step()
    return peak_bytes(step, model.parameters) / cap, first.options.outside.between, model.plan.options.outside.between


def test_a_loss_outside_the_model_counts_once_it_has_been_seen(one):
    ((peak, before, after),) = one.run(peak_with_a_wasteful_loss)
    assert peak <= 1 and before == 0 and 24 * MIB <= after <= 42 * MIB


def beside_ddp():
    teacher = autopar.compile(tower().requires_grad_(False), memory=36 * MIB, **HOW)
    student = autopar.DistributedDataParallel(tower(), memory=36 * MIB, **HOW)
    (student(x := torch.ones(4, 512)) - teacher(x)).sum().backward()
    return bytes_here(student) / MIB


def test_ddp_leaves_room_for_another_model(two):
    assert two.run(beside_ddp) == [4, 4]
