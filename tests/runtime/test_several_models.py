"""`memory` is the cap of all compiled models of a process together, and of a loss outside them."""

import copy
import logging
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.cli.measure import peak_bytes
from tests.parity import whole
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


def local_mib(model):
    return sum(x.to_local().nbytes for x in model.parameters() if not x.share.is_offloaded) / MIB


def joining_under_ddp(first, sizes, **options):
    """The MiB of the student's and the teacher's weights on a device. One has been called before the other joins."""
    torch.manual_seed(0)
    plain = {"student": tower(sizes[0]), "teacher": tower(sizes[1]).requires_grad_(False)}
    x, rank, ours, found = torch.randn(2, 4, 512), torch.distributed.get_rank(), {}, []
    for name in sorted(plain, key=lambda name: name != first):
        ours[name] = autopar.DistributedDataParallel(copy.deepcopy(plain[name]), **HOW, **options)
        if name == first == "student":  # these gradients move with the weights
            ours[name](x[rank]).mean().backward()
            plain[name](x).mean().backward()
        elif name == first:
            ours[name](x[rank])
    for models, rows in ((plain, x), (ours, x[rank])):
        optimizer = torch.optim.SGD(models["student"].parameters(), 0.1)
        for _ in range(2):
            (models["student"](rows) - models["teacher"](rows) + 1).square().mean().backward()
            found.append([whole(p.grad).clone() for p in models["student"].parameters()])
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(found[2:], found[:2], rtol=1e-4, atol=1e-8)
    assert ours["student"].plan.peak_memory + local_mib(ours["teacher"]) * MIB <= options["memory"]
    return local_mib(ours["student"]), local_mib(ours["teacher"])


@pytest.mark.parametrize(
    ("first", "sizes", "wanted"),
    [("student", (8, 16), (4, 8)), ("teacher", (4, 16), (4, 8))],
    ids=["student", "teacher"],
)
def test_a_model_under_ddp_gives_way_when_another_joins(two, first, sizes, wanted):
    assert two.run(joining_under_ddp, first, sizes, memory=36 * MIB) == [wanted] * 2


def test_under_ddp_the_frozen_model_is_offloaded_first(two, tmp_path):
    assert two.run(joining_under_ddp, "teacher", (16, 16), memory=31 * MIB, offload_to=tmp_path) == [(8, 0)] * 2


def with_a_loss_on_one_rank():
    """Whether the weights are whole, and the room for the loss, after the first step and after the third."""
    model = autopar.DistributedDataParallel(tower(), memory=44 * MIB, **HOW)
    repeats, found = 1 + 1023 * torch.distributed.get_rank(), []
    for _ in range(3):
        output = model(torch.ones(4, 512))
        found.append((local_mib(model), model.runner.program.plan.options.outside.between / MIB))
        output.repeat(repeats, 1).exp().mean().backward()
        model.zero_grad()
    return found[0], found[-1]


def test_a_loss_outside_a_model_under_ddp_counts_on_all_ranks(two):
    (first, last), (_, (weights, loss)) = two.run(with_a_loss_on_one_rank)
    assert first == (8, 0) and last[0] == weights == 4 and 12 <= loss <= 32
