"""A model in stages trains as the plain one does, and the script does not notice."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import autopar
from tests.models import Lambda, Stack, gpt2, llama, text
from tests.parity import SLOW_CHIPS, assert_same_state, assert_same_step, assert_trains_alike, pair, whole


def skipping(m, x):
    """As in a U-Net, with the first layer's weight used again at the end."""
    seen = []
    for index, block in enumerate(m.blocks):
        seen.append(x := block(x + seen[-index] if index > len(m.blocks) // 2 else x))
    return (x + seen[0]) @ m.blocks[0].up.weight.T


def skips(schedule, is_inside):
    stages, ending = dist.get_world_size(), (lambda y: y.square().mean()) if is_inside else (lambda y: y)
    model = Lambda(lambda m, x: ending(skipping(m, x)), blocks=Stack(depth=2 * stages).blocks).double()
    compiled, plain = pair(model, stages=stages, microbatches=5, schedule=schedule)
    assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(7, 8, dtype=torch.float64)})
    held = sum(p.to_local().numel() for p in compiled.parameters())
    assert compiled.plan.pipeline.schedule == schedule and 0 < held < 0.6 * sum(p.numel() for p in plain.parameters())


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_three_and_four_stages_under_each_schedule(three, four, schedule):
    three.run(skips, schedule, True)
    four.run(skips, schedule, schedule == "zero-bubble")


def sharded(options):
    compiled, plain = pair(gpt2(), (2, 2), stages=2, microbatches=2, **options)
    assert_trains_alike(compiled, plain, lambda: text(batch=6 + (options == {})))
    assert max(sum(p.to_local().numel() for p in compiled.parameters()), 1) < 0.7 * sum(
        p.numel() for p in plain.parameters()
    )


@pytest.mark.parametrize("options", [{}, {"strategy": "fsdp", "recompute": "full"}])
def test_stages_that_are_sharded_too(four, options):
    four.run(sharded, options)


def scripted(folder):
    compiled, plain = pair(llama(tie_word_embeddings=True), stages=2, microbatches=2, accumulate=2, optimizer="adamw")
    runs = [(model, torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)) for model in (compiled, plain)]
    for length in (12, 9, 15):
        batches, norms = [text(length=length) for _ in range(2)], []
        for model, optimizer in runs:
            for batch in batches:
                (model(**batch).loss / 2).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*norms)
    assert compiled._autopar_runner.program.schedule.graph.symbols, "one program serves all lengths"
    with torch.no_grad():
        batch = text(batch=1)
        torch.testing.assert_close(*(model.eval()(**batch).logits for model in (compiled, plain)))
    assert (compiled.plan.stages, compiled.plan.microbatches) == (2, 1)
    state = get_model_state_dict(compiled, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(state, plain.state_dict())

    autopar.save(folder, *runs[0])
    for options in ({"strategy": "fsdp"}, {"stages": 2}):
        other = autopar.compile(
            copy.deepcopy(plain).train(), backend="eager", hardware=SLOW_CHIPS, example_kwargs=text(), **options
        )
        autopar.load(folder, other, optimizer := torch.optim.AdamW(other.parameters()))
        for ours, theirs in zip(other.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(whole(ours), theirs)
            torch.testing.assert_close(whole(optimizer.state[ours]["exp_avg"]), runs[1][1].state[theirs]["exp_avg"])


def test_accumulating_clipping_changing_lengths_evaluating_and_resuming(two, tmp_path):
    two.run(scripted, tmp_path)


def own_rows():
    compiled, plain = pair(Stack(), stages=2, microbatches=2, batch="local")
    x = torch.randn(6, 8)
    compiled(x.chunk(2)[dist.get_rank()]).square().mean().backward()
    plain(x).square().mean().backward()
    assert_same_state(compiled, plain)


def unsplittable():
    model = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(8, 8), nn.BatchNorm1d(8))))
    compiled, plain = pair(model.double(), stages=2)
    assert_same_step(compiled, plain, torch.randn(6, 8, dtype=torch.float64))
    assert (compiled.plan.stages, compiled.plan.microbatches) == (2, 1)


@pytest.mark.parametrize("case", [own_rows, unsplittable])
def test_other_ways_to_feed_stages(two, case):
    two.run(case)


def test_a_slow_link_leads_to_a_pipeline_and_a_fast_one_does_not():
    with torch.device("meta"):
        model = Lambda(lambda m, x: m.stack(x).mean(), stack=Stack(512, 2048, depth=4))
        x = torch.empty(8, 128, 512)
    fast = autopar.Hardware(flops=1e11, memory=2**33, memory_bandwidth=1e10, link_bandwidth=5e9, link_latency=1e-4)
    plans = [autopar.plan(model, 2, example_args=x, hardware=h) for h in (fast, replace(fast, link_bandwidth=2.5e7))]
    assert [plan.stages for plan in plans] == [1, 2] and plans[1].step_time < 1.5 * plans[0].step_time
