"""Compressed gradients are near the true ones, alike on all ranks, and only used where a link is slow."""

import copy
from dataclasses import replace

import pytest
import torch

import autopar
from tests.models import Stack
from tests.parity import SLOW_CHIPS, whole

SLOW_LINKS = replace(SLOW_CHIPS, link_bandwidth=1e7)


def flat(model):
    return torch.cat([whole(p.grad).flatten() for p in model.parameters()])


def narrowed(kind, strategy):
    plain, x = Stack(66, 130), torch.randn(64, 66)
    options = {"backend": "eager", "strategy": strategy, "hardware": SLOW_LINKS}
    models = [autopar.compile(copy.deepcopy(plain), compress=each, **options) for each in (kind, None)]
    for model in models:
        model(x).square().mean().backward()
    ours, exact = map(flat, models)
    sent = [sum(c.bytes for c in model.plan.predicted.collectives if "reduce" in c.kind) for model in models]
    return float((ours - exact).norm() / exact.norm()), float(ours.sum()), sent[0] / sent[1]


@pytest.mark.parametrize(
    ("kind", "strategy", "loss"), [("bf16", "ddp", 4e-3), ("fp8", "ddp", 5e-2), ("fp8", "fsdp", 5e-2)]
)
def test_narrow_gradients_lose_only_their_rounding(two, kind, strategy, loss):
    first, second = two.run(narrowed, kind, strategy)
    assert first == second and loss / 10 < first[0] < loss and first[2] < 0.6


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_named_strategy_reduces_gradients_even_where_computing_them_whole_is_faster(strategy):
    hardware, model = replace(SLOW_LINKS, flops=1e15), Stack(64, 128)
    plan = autopar.plan(model, 2, example_args=(torch.randn(4, 64),), hardware=hardware, strategy=strategy)
    matrices = sum(p.nbytes for p in model.parameters() if p.ndim == 2)
    assert sum(x.bytes for x in plan.predicted.collectives if "reduce" in x.kind) >= matrices / 2


def low_rank(folder):
    plain, x = Stack(64, 128), torch.randn(256, 64)
    options = {"backend": "eager", "strategy": "ddp", "hardware": SLOW_LINKS, "compress": "powersgd"}
    compiled, resumed = (autopar.compile(copy.deepcopy(plain), **options) for _ in range(2))
    plain(x).square().mean().backward()
    found = []
    for step in range(60):
        autopar.save(folder, compiled) if step == 59 else None
        compiled.zero_grad()
        (compiled(x).square().mean() * (torch.inf if step == 3 else 1)).backward()
        found += [flat(compiled)] * (step != 3)
    errors = [float((x - flat(plain)).norm() / flat(plain).norm()) for x in (found[0], torch.stack(found).mean(0))]
    assert errors[1] < 0.1 < errors[0], "what one step misses, later ones bring"
    assert compiled.plan.predicted.memory["error feedback"] >= 4 * 4 * 64 * 128
    autopar.load(folder, resumed)
    resumed(x).square().mean().backward()
    assert torch.equal(flat(resumed), found[-1])


def test_powersgd_feeds_its_error_back_and_saves_it(two, tmp_path):
    two.run(low_rank, tmp_path)


def test_only_the_slow_axis_is_compressed():
    with torch.device("meta"):
        model, x = Stack(1024, 4096), torch.empty(64, 1024)
    plan = autopar.plan(model, (8,), example_args=x, hardware="h100", strategy="ddp", compress="bf16")
    assert plan.compressed == () and "No link gains" in str(plan)
    assert autopar.plan(model, (8, 8), example_args=x, hardware="h100", strategy="ddp", compress="bf16").compressed == (
        0,
    )
