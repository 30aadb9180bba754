"""The peak memory that the operating system sees stays under the cap."""

import ctypes
import gc
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers as hf

import autopar
from autopar.cli.measure import peak_bytes, resident, resident_peak, rise_in_memory
from tests.models import Lambda, Stack, llama
from tests.parity import SLOW_CHIPS
from tests.ranks import Ranks


def peaks(share):
    """The cap, as a share of what no cap needs, then the predicted and the measured peak."""
    gc.collect()  # an earlier model that was freed later would leave holes in the heap
    x, options = torch.randn(8192, 128), {"backend": "eager"}
    model = Stack(128, 1024, depth=4)
    cap = int(share * autopar.plan(model, example_args=x, **options).peak_memory)
    return measured(autopar.compile(model, memory=cap, **options), x, cap)


def skewed_peaks(factor):
    """Under a cap with nothing to spare, and with all tokens sent to the first rank's experts."""
    config = hf.Qwen3MoeConfig(hidden_size=256, moe_intermediate_size=128, num_experts=8)
    experts = hf.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    model = Lambda(lambda m, x: m.experts(x, x[:, :1].abs().long() % 2, x[:, :1]).square().mean(), experts=experts)
    x, options = torch.randn(8192, 256), {"backend": "eager", "strategy": "ep", "batch": "local"}
    with mock.patch("autopar.solver.restrictions.BY_EXPERT", [factor]):
        cap = autopar.plan(model, example_args=x, **options).peak_memory
        model = autopar.compile(model, memory=cap, **options)
        peak = measured(model, x, cap)[2]
    return cap, model.plan.experts[0].splits, peak


def offloaded_peaks(folder):
    """Of a step, of saving and of loading, under a quarter of a rank's state."""
    with torch.device("meta"):
        model = Stack(512, 2048, depth=12)
    cap, x = 2 * sum(p.numel() for p in model.parameters()), torch.randn(256, 512)
    model = autopar.compile(model, memory=cap, offload_to=folder, backend="eager")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    step()
    saving = (
        lambda: autopar.save(f"{folder}/saved", model, optimizer),
        lambda: autopar.load(f"{folder}/saved", model, optimizer),
    )
    return cap, model.plan.predicted.memory, [rise_in_memory(work) for work in (step, *saving)]


def staged_peaks(schedule):
    x, options = torch.randn(8192, 128), {"backend": "eager", "stages": 2, "microbatches": 4, "schedule": schedule}
    model = Lambda(lambda m, x: m.stack(x).mean(), stack=Stack(128, 1024, depth=4))
    peak = measured(model := autopar.compile(model, **options), x, 0)[2]
    return model.plan.pipeline.predicted[torch.distributed.get_rank()].peak_memory, peak


def staggered_peaks():
    x, options = torch.randn(8192, 512), {"backend": "eager", "strategy": "tp"}
    hardware = replace(SLOW_CHIPS, flops=1e10, memory_bandwidth=1e11, link_bandwidth=5e7, link_latency=1e-3)
    model = Lambda(lambda m, x: m.stack(x).mean(), stack=Stack(512, 256))
    _, predicted, peak = measured(model := autopar.compile(model, hardware=hardware, **options), x, 0)
    assert any(loop.staggered for region in model.plan.regions for loop in region.chunks)
    return predicted, peak


def generation_peaks(beams):
    """Under a cap that the weights and the cache nearly fill, after a prompt that must therefore be chunked."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_key_value_heads": 4, "max_position_embeddings": 1024}
    model, ids = (
        llama(**sizes, num_attention_heads=4, eos_token_id=None).eval(),
        torch.randint(3, 50, (4 // beams, 1020)),
    )
    cache = 2 * model.config.num_hidden_layers * 4 * 1024 * 256 * 4
    cap = (sum(p.nbytes for p in model.parameters()) + cache) // 2 + 24 * 10**6
    model = autopar.compile(model, memory=cap, backend="eager", inference=True)
    return cap, peak_bytes(lambda: model.generate(ids, max_new_tokens=4, num_beams=beams), model.parameters)


def measured(model, x, cap):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state():
        return [x, *model.parameters(), *(tensor for entry in optimizer.state.values() for tensor in entry.values())]

    peak = peak_bytes(step, state)
    return cap, model.plan.peak_memory, peak


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_measured_peak_is_under_the_cap_and_near_the_prediction(tmp_path):
    ranks = Ranks(2, "spawn")
    try:
        for cap, predicted, peak in (found for share in (1, 0.4) for found in ranks.run(peaks, share)):
            assert 0.8 * predicted <= peak <= cap
        for factor in ("exchange", "expert"):
            for cap, splits, peak in ranks.run(skewed_peaks, factor):
                assert splits == (factor,) and peak <= cap
        for predicted, peak in (x for name in ("1f1b", "zero-bubble") for x in ranks.run(staged_peaks, name)):
            assert 0.95 * predicted <= peak <= predicted
        for predicted, peak in ranks.run(staggered_peaks):
            assert 0.95 * predicted <= peak <= predicted
        for cap, kinds, (step, *others) in ranks.run(offloaded_peaks, tmp_path):
            assert max(step + kinds["parameters"] + kinds["optimizer"], *others) <= cap
        for cap, peak in (found for beams in (1, 2) for found in ranks.run(generation_peaks, beams)):
            assert 0.5 * cap <= peak <= cap
    finally:
        ranks.close()


def resident_above_the_libraries(folder):
    """With no help from the measuring code, and after the script has raised malloc's threshold and filled its heap."""

    def trained(model, x, **options):
        model = autopar.compile(model, backend="eager", offload_to=folder, **options)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return step

    trained(Stack(), torch.randn(4, 8), offload="all")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident()
    torch.empty(2**25 - 2**16, dtype=torch.uint8)
    model = Stack(1024, 4096, depth=12)  # the cap does not count the compiler's own graphs, which take some 20 MB
    cap = 2 * sum(p.numel() for p in model.parameters())
    return (resident_peak(trained(model, torch.randn(128, 1024), memory=cap)) - before) / cap


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_compile_keeps_an_eighth_of_the_state_resident_by_itself(tmp_path):
    ranks = Ranks(1)
    try:
        assert ranks.run(resident_above_the_libraries, tmp_path)[0] <= 1.1
    finally:
        ranks.close()


def stays_resident():
    """Of 16 MiB that is freed below something that stays."""
    before = resident()
    freed, _kept = (torch.ones(2**22) for _ in range(2))
    del freed
    return resident() - before > 1.5 * 2**24


def malloc_under_a_cap_and_afterwards():
    model = autopar.compile(Stack(), memory="1GiB")
    during = stays_resident()
    del model
    gc.collect()
    return during, stays_resident()


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_malloc_keeps_memory_again_once_the_model_is_gone():
    ranks = Ranks(1)
    try:
        assert ranks.run(malloc_under_a_cap_and_afterwards) == [(False, True)]
    finally:
        ranks.close()
