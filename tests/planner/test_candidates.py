"""Meshes, microbatches, stages, offload and nesting compete in one search, so no option forces a faster plan."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

import autopar
from autopar.ir.hardware import PRESETS
from autopar.report.page import page
from tests.models import Lambda, Stack

MIB = 2**20


def plan(rows, mesh=1, width=1024, depth=4, **options):
    with torch.device("meta"):
        model = Lambda(lambda m, x: m.stack(x).square().mean(), stack=Stack(width, 4 * width, depth))
        x = torch.empty(*rows, width)
    return autopar.plan(model, mesh, example_args=x, **{"hardware": "h100", "precision": "bf16"} | options)


def smallest(*args, **options):
    with pytest.raises(autopar.InfeasibleError) as caught:
        plan(*args, memory=1, **options)
    return caught.value.min_memory


@pytest.mark.parametrize(
    ("rows", "mesh", "cap", "forced"),
    [
        ((1, 65536), 1, 1900, [{"offload": "optimizer"}, {"offload": "activations"}]),
        ((64, 512), 1, 700, [{"microbatches": count, "offload": "optimizer"} for count in (8, 32)]),
        ((16, 512), 2, 520, [{"strategy": "fsdp"}, {"stages": 2}, {"offload": "optimizer"}]),
    ],
    ids=["one-long-row", "state-and-rows", "two-devices"],
)
def test_no_option_forces_a_faster_plan(rows, mesh, cap, forced):
    default = plan(rows, mesh, memory=cap * MIB)
    assert default.peak_memory <= cap * MIB
    assert default.step_time <= 1.03 * min(plan(rows, mesh, memory=cap * MIB, **each).step_time for each in forced)


def test_offload_and_microbatches_are_chosen_together_and_the_plan_says_what_else_was_tried():
    found = plan((64, 512), memory=700 * MIB)
    assert found.microbatches > 1 and 0 < len(found.offload.optimizer) < len(found.parameters)
    chosen, *others = found.candidates
    assert (chosen.outcome, chosen.microbatches, chosen.offloads) == ("chosen", found.microbatches, True)
    assert (chosen.step_time, chosen.peak_memory) == (found.step_time, found.peak_memory)
    assert {each.microbatches for each in others} == {1, 2, 4, 8, 16, 32, 64}
    assert any(each.outcome.startswith("skipped: it needs about") and not each.offloads for each in others)
    assert all(each.estimate > 0 and each.outcome != "chosen" for each in others)
    assert autopar.Plan.from_json(found.to_json()).candidates == found.candidates
    assert str(chosen) in str(found) and all(str(each) in page(found) for each in others)


def test_without_a_cap_only_the_plain_candidate_is_solved():
    found = plan((64, 512))
    assert [str(each) for each in found.candidates if each.step_time] == ["mesh 1"]


def test_options_filter_the_candidates():
    found = plan((16, 512), 4, stages=2, microbatches=4, offload="none")
    assert {(each.stages, each.microbatches, each.offloads) for each in found.candidates} == {(2, 4, False)}


def test_a_named_schedule_is_kept_although_a_plan_without_stages_is_faster():
    found = plan((1, 512), 2, schedule="interleaved")
    assert {(each.stages, each.schedule) for each in found.candidates} == {(2, "interleaved")}


def test_a_batch_without_rows_has_a_plan():
    assert plan((0, 512), 2).microbatches == 1


def test_offload_keeps_to_the_hosts_memory():
    roomy = plan((4, 512), memory=400 * MIB)
    hardware = replace(PRESETS["h100"], host_memory=roomy.offload.host_memory * 9 // 10)
    cramped = plan((4, 512), memory=400 * MIB, hardware=hardware)
    assert cramped.peak_memory <= 400 * MIB and cramped.offload.host_memory <= hardware.host_memory
    assert cramped.step_time > roomy.step_time


def test_min_memory_is_a_cap_that_works_in_another_process_at_other_speeds():
    cap = smallest((8, 64), 2, 256, stages=2)
    script = (
        "from dataclasses import replace; from tests.planner.test_candidates import PRESETS, plan;"
        "hardware = replace(PRESETS['h100'], flops=1e12, link_latency=1e-3);"
        f"print(plan((8, 64), 2, 256, stages=2, memory={cap}, hardware=hardware).peak_memory)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=True)
    assert 0 < int(result.stdout) <= cap


def test_estimates_know_that_a_cheap_node_is_costly_to_recompute_from_a_matmul():
    """Backward reads only the sums, as with an adapter beside each frozen matmul."""

    def forward(m, x):
        for layer in m.layers:
            x = layer(x)
        return x.square().mean()

    def block():
        frozen = {"up": torch.nn.Linear(2048, 8192, bias=False), "down": torch.nn.Linear(8192, 2048, bias=False)}
        for layer in frozen.values():
            layer.requires_grad_(False)
        shift = torch.nn.Parameter(torch.empty(8192))
        return Lambda(lambda m, x: m.down((m.up(x) + m.shift).sin()), shift=shift, **frozen)

    with torch.device("meta"):
        model, x = Lambda(forward, layers=torch.nn.ModuleList(block() for _ in range(12))), torch.empty(2, 8192, 2048)
    options = {"example_args": x, "hardware": "h100", "backend": "eager", "offload": "none"}
    roomy = autopar.plan(model, 1, **options)
    tight = autopar.plan(model, 1, memory=roomy.peak_memory * 3 // 5, **options)
    (whole,) = (each for each in tight.candidates if each.microbatches == 1 and not each.is_smallest)
    assert tight.microbatches == 2 and whole.outcome == "skipped: it cannot be faster"
    assert whole.estimate > 1.05 * roomy.step_time


def test_the_loop_around_a_loss_waits_for_a_cap_if_it_is_costly():
    with torch.device("meta"):
        head = torch.nn.Linear(64, 2**14, bias=False)
        model = Lambda(lambda m, x, y: torch.nn.functional.cross_entropy(m.head(x), y), head=head)
        options = {"example_args": (torch.empty(512, 64), torch.empty(512).long()), "hardware": "h100"}
    roomy = autopar.plan(model, 1, **options)
    tight = autopar.plan(model, 1, memory=roomy.peak_memory * 3 // 4, microbatches=1, offload="none", **options)
    assert not any(region.chunks for region in roomy.regions) and any(region.chunks for region in tight.regions)
    assert tight.step_time > 1.03 * roomy.step_time


def test_estimates_know_that_a_microbatch_reads_only_its_devices_experts():
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 2048, "num_hidden_layers": 1, "vocab_size": 1024}
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, use_cache=False))
    ids = dict.fromkeys(("input_ids", "labels"), torch.zeros(128, 1024, dtype=torch.long))
    options = {"example_kwargs": ids, "hardware": "h100", "precision": "bf16"}
    free, forced = (autopar.plan(model, (8,), microbatches=count, **options) for count in ("auto", 16))
    estimates = [x.estimate for x in free.candidates if (x.stages, x.microbatches, x.is_smallest) == (1, 16, False)]
    assert estimates and max(estimates) <= 1.25 * forced.step_time
