"""Offload to pinned host memory, under the streams' ordering rules."""

import contextlib
import copy
import gc
import random
import types
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime.offload.host import HostMemory
from autopar.runtime.offload.pinned import PinnedPool
from tests import streams
from tests.models import Lambda, Residual, Stack
from tests.parity import assert_same_step, pair, whole

CPU = torch.device("cpu")


def branching():
    def forward(m, x):
        for block in m.blocks:
            x = block(x)
            x = x * 2 if x.sum() > 0 else x - 1
        return x

    return Lambda(forward, blocks=nn.ModuleList(Residual(8, 16) for _ in range(3)))


def races_of(model=None, kind="all", **options):
    """Train with accumulation and clipping, beside a plain model. The batches' signs alternate."""
    with streams.stream_rules() as rules:
        compiled, plain = pair((model or Stack(depth=4)).double(), hardware="h100", offload=kind, **options)
        optimizers = [torch.optim.AdamW(each.parameters()) for each in (compiled, plain)]
        for _ in range(2):
            for shift in (9, -9):
                assert_same_step(compiled, plain, torch.randn(4, 8, dtype=torch.float64) + shift)
            for each, optimizer in zip((compiled, plain), optimizers, strict=True):
                nn.utils.clip_grad_norm_(each.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(list(map(whole, compiled.parameters())), list(plain.parameters()))
        assert rules.copies or kind == "optimizer"
        return set(rules.races)


@pytest.mark.parametrize("kind", ["optimizer", "parameters", "activations", "all"])
def test_training_has_no_race(kind, monkeypatch):
    monkeypatch.setattr("autopar.runtime.offload.tier.PIECE", 50)
    assert not races_of(kind=kind)


def test_a_failed_guard_waits_for_the_copies_that_it_drops():
    assert not races_of(branching())


@pytest.mark.parametrize("options", [{"strategy": "fsdp"}, {"stages": 2, "microbatches": 2}])
def test_sharded_training_has_no_race(two, options):
    assert two.run(races_of, **options) == [set(), set()]


@pytest.mark.parametrize(
    ("owner", "wait", "race"),
    [
        (streams.Stream, "wait_stream", "a copy may overtake the compute before it"),
        (streams.Stream, "wait_event", "the device's memory is freed during a copy"),
        (streams.Event, "synchronize", "the host touches memory during a copy"),
        (None, None, None),
    ],
)
def test_each_missing_wait_shows(owner, wait, race, monkeypatch):
    if owner:
        monkeypatch.setattr(owner, wait, lambda *_: None)
    with streams.stream_rules() as rules:
        tier = HostMemory(CPU)
        slab = tier.stash(torch.ones(9))()
        assert tier.fetch(slab)().isnan().all() == (wait == "wait_event")
        tier.fetch(slab)
        del slab
        tier.allocate((9,), torch.float32).tensor()  # where the dropped fetch reads
        assert race in rules.races if race else not rules.races


def test_a_tier_works_before_under_and_after_the_rules():
    tier, x = HostMemory(CPU), torch.arange(9.0)
    for rules in (contextlib.nullcontext(), streams.stream_rules(), contextlib.nullcontext(), streams.stream_rules()):
        with rules:
            assert torch.equal(tier.fetch(tier.stash(x)())(), x)


def test_pinned_memory_is_not_rounded_up():
    pool, count = PinnedPool(CPU), 2**12 + 200
    pool.expected = 100 * 4 * count
    tensors = [pool.empty(count, torch.float32).fill_(index) for index in range(100)]
    assert [x.unique().tolist() for x in tensors] == [[index] for index in range(100)]
    assert all(len(block).bit_count() == 1 for block in pool.blocks) and pool.size < 1.1 * pool.expected


def test_pinned_memory_is_reused_by_any_size_once_no_view_is_left():
    pool, rng = PinnedPool(CPU), random.Random(0)
    pool.empty(2**16, torch.uint8)
    view = pool.empty(100, torch.bfloat16).fill_(-1)[10:20]
    for _ in range(50):
        tensors = [pool.empty(rng.randrange(1500), torch.float32).fill_(index) for index in range(5)]
        assert all((x == index).all() for index, x in enumerate(tensors))
    del tensors
    gc.collect()
    assert (view == -1).all() and len(pool.empty(2**16 - 256, torch.uint8)) and pool.size == 2**16


def test_a_rank_counts_on_its_share_of_the_machine(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with mock.patch("psutil.virtual_memory", lambda: types.SimpleNamespace(available=8 * 2**30)):
        HostMemory(CPU).reserve(2**30)
        with pytest.raises(autopar.UsageError, match="each of this machine's 8 ranks"):
            HostMemory(CPU).reserve(2**30 + 1)


def test_weights_that_are_only_cast_travel_in_16_bits_and_follow_every_write():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)), torch.randn(4, 8)
    how = {"precision": "bf16", "hardware": "rtx4090", "backend": "eager"}
    resident = autopar.compile(copy.deepcopy(model), offload="none", **how)
    moved, start = set(), HostMemory._start

    def noting(tier, stream, slab, target, source, result):
        moved.update([(slab.shape, source.dtype)] if source is slab.memory else [])
        return start(tier, stream, slab, target, source, result)

    with mock.patch.object(HostMemory, "_start", noting), streams.stream_rules() as rules:
        offloaded = autopar.compile(model, offload="parameters", example_args=x, **how)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (offloaded, resident)]
        views = []
        for step in range(4):
            outputs = [each(x) for each in (offloaded, resident)]
            torch.testing.assert_close(*outputs, rtol=0, atol=0)
            if step == 0:
                for output, optimizer in zip(outputs, optimizers, strict=True):
                    output.square().sum().backward()
                    optimizer.step()
            elif step == 1:  # the script writes through this only after the next call
                views = [offloaded[0].weight.to_local(), resident[0].weight.data]
            else:
                for view in views:
                    view.mul_(2)
    assert not rules.races
    assert {dtype for shape, dtype in moved if len(shape) == 2} == {torch.bfloat16}
    assert ((16,), torch.float32) in moved  # the norm's
