"""The features around a step, on two ranks over NCCL."""

import dataclasses

import pytest
import torch
from torch import nn

import autopar
from tests.ddp_twins import Net, as_data, own_rows, train
from tests.gpu.test_nccl import EAGER, SLOW_GPUS
from tests.gpu.twins import dense, on_gpu, pair, trains
from tests.models import Stack, llama
from tests.parity import assert_same_step, whole
from tests.planner.test_long_context import attention_splits, mistral, packed, splitting
from tests.runtime.test_compression import flat


def wrapped_as_by_ddp():
    def ours(model):
        return autopar.DistributedDataParallel(model, strategy="fsdp", **EAGER)

    found = []
    for wrap in (nn.parallel.DistributedDataParallel, ours):
        torch.manual_seed(0)
        found.append(as_data(train(wrap(Net().cuda()), draw=lambda step: [own_rows(step).cuda()])))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def round_a_ring():
    with splitting("ring"):
        compiled, plain = pair(mistral(), stages=1, microbatches=1, **EAGER)
        assert_same_step(compiled, plain, **on_gpu({"input_ids": (ids := packed(80)["input_ids"]), "labels": ids}))
    assert attention_splits(compiled.plan) == {("ring",)}


def stepped_by_muon():
    models, x = pair(Stack(), strategy="fsdp", **EAGER), torch.randn(6, 8, device="cuda")
    before = [p.detach().clone() for p in models[1].parameters()]
    for model in models:
        model(x).square().mean().backward()
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.1).step()
    for ours, theirs, old in zip(*(model.parameters() for model in models), before, strict=True):
        assert (whole(ours) - theirs).norm() <= 0.05 * (theirs - old).norm()  # Muon computes in bf16


def tuned():
    trains(llama, lambda: dense(4, 16), tune=True, **EAGER)


def measured():
    model, batch = autopar.compile(llama().cuda(), strategy="fsdp", **EAGER), dense(4, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
    found = autopar.metrics(model, by_region=True)
    assert 0 < found.waiting_time < found.step_time and found.regions and found.peak_memory > 0


def verified_and_searched_for_a_nan():
    compiled, plain = pair(Stack(), strategy="tp", verify=True, **EAGER)
    assert_same_step(compiled, plain, x := torch.randn(6, 8, device="cuda"))
    with torch.autograd.detect_anomaly(), pytest.raises(autopar.NonFiniteError):
        compiled(x * torch.inf).sum().backward()


def told_of_a_hidden_write():
    first, second, x = nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    second.weight = first.weight.requires_grad_(False)
    first = autopar.compile(first, strategy="fsdp", **EAGER)
    first(x), second.weight.data.mul_(2)
    with pytest.raises(autopar.UsageError, match="weight was frozen and another model had it too"):
        first(x), first(x)


SCRIPTS = [wrapped_as_by_ddp, round_a_ring, tuned, stepped_by_muon, measured, verified_and_searched_for_a_nan]


@pytest.mark.parametrize("script", [*SCRIPTS, told_of_a_hidden_write])
def test_on_two_ranks(two_gpus, script):
    two_gpus.run(script)


def compressed(kind, tolerance):
    slow_links = dataclasses.replace(SLOW_GPUS, link_bandwidth=1e7)
    compiled, plain = pair(Stack(66, 130), strategy="ddp", compress=kind, backend="eager", hardware=slow_links)
    x = torch.randn(64, 66, device="cuda")
    for model in (compiled, plain):
        model(x).square().mean().backward()
    assert 1e-5 < (flat(compiled) - flat(plain)).norm() / flat(plain).norm() < tolerance


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 4e-3), ("fp8", 5e-2)])
def test_compressed_gradients(two_gpus, kind, tolerance):
    two_gpus.run(compressed, kind, tolerance)
