"""Ring attention as the planner's choice: its numbers, its memory, and what it composes with."""

import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import autopar
from autopar.analysis import conversions
from autopar.codegen import collectives
from autopar.distributed.world import join
from autopar.ir.hardware import PRESETS
from autopar.ir.layout import Shard
from autopar.solver.offloading import Offloading
from autopar.solver.restrictions import Restrictions
from tests.cards import as_on_a_gpu
from tests.models import VOCAB, Lambda, Stack, llama
from tests.parity import assert_same_step, pair


def splitting(*factors):
    """Attention takes these factors wherever it can, and a ring's tokens are dealt out one by one."""

    def broken_by(self, node, strategy):
        if not (node.call and "attention" in node.call.name):
            return 0
        rings = [(x, n) for x, n in zip(strategy.splits, self._mesh, strict=True) if x and x.factor == "ring"]
        has_runs = any(split.outer * size < node.call.named["q"].shape[2] for split, size in rings)
        return has_runs + sum(a != b for a, b in zip(strategy.factors, factors, strict=True))

    return mock.patch.object(Restrictions, "broken_by", broken_by)


def attention_splits(plan):
    nodes = (
        node for region in plan.regions for node in region.nodes if re.search("[:._]attention(_backward)?$", node.name)
    )
    return {tuple(split and split.partition("/")[0] for split in node.splits) for node in nodes}


def mistral(layers=1, kv_heads=2):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": kv_heads}
    config = transformers.MistralConfig(vocab_size=VOCAB, num_hidden_layers=layers, sliding_window=30, **sizes)
    return transformers.MistralForCausalLM(config)


def packed(length):
    ids = torch.randint(VOCAB, (2, length))
    positions = torch.stack([torch.cat([torch.arange(first), torch.arange(length - first)]) for first in (3, 41)])
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


def trains(mesh, factors, lengths, kv_heads=2):
    with splitting(*factors):
        compiled, plain = pair(mistral(kv_heads=kv_heads), mesh, stages=1, microbatches=1)
        programs = set()
        for length in lengths:
            assert_same_step(compiled, plain, **packed(length))
            assert attention_splits(compiled.plan) == {factors}
            programs.add(compiled.graphs[0])
    assert "ring" in {entry.kind for entry in compiled.plan.predicted.collectives}
    return len(programs)


def test_documents_under_a_window_on_three_ranks(three):
    three.run(trains, (3,), ("ring",), [69])


@pytest.mark.parametrize(("factor", "kv_heads"), [("kv", 2), ("head", 1)])
def test_a_ring_beside_a_split_by_head(four, factor, kv_heads):
    four.run(trains, (2, 2), ("ring", factor), [68], kv_heads)


def test_lengths_that_vary_share_a_program(two):
    assert two.run(trains, (2,), ("ring",), [80, 112, 96, 64])[0] == 2


def trains_on_cards():
    with as_on_a_gpu(kernels_win=False), splitting("ring"):
        compiled, plain = pair(with_a_loss(Attending(1, 4)), backend="inductor", stages=1)
        assert_same_step(compiled, plain, torch.randn(1, 66, 16))
    return {str(node.target) for graph in compiled.graphs for node in graph.graph.nodes}


def test_on_pretend_cards(two_interpreters):
    assert "autopar.ring_attention_backward.default" in two_interpreters(trains_on_cards)


class Attending(nn.Module):
    """A block with a wide MLP, or with `hidden` small one whose memory is nearly all attention's."""

    def __init__(self, heads, hidden, width=16, **attention):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(width, 3 * heads * width), Stack(width, hidden, depth=1)
        self.heads, self.attention = heads, {"is_causal": True} | attention

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.mlp(x + F.scaled_dot_product_attention(q, k, v, **self.attention).mean(1))


def with_a_loss(*blocks):
    return Lambda(lambda m, x: m.blocks(x).square().mean(), blocks=nn.Sequential(*blocks))


def trains_at_the_least_cap(folder):
    model, x = with_a_loss(*(Attending(3, 256) for _ in range(3))), torch.randn(1, 514, 16)
    options = {"offload": "activations", "offload_to": folder, "stages": 1}
    with splitting("ring"):
        with pytest.raises(autopar.InfeasibleError) as refusal:
            pair(model, memory=1000, **options)[0](x)
        compiled, plain = pair(model, memory=refusal.value.min_memory, **options)
        assert_same_step(compiled, plain, x)
    return compiled.plan


def test_chunks_and_offloaded_activations_compose_with_a_ring(two, tmp_path):
    plan = two.run(trains_at_the_least_cap, str(tmp_path))[0]
    looped = {name for region in plan.regions for loop in region.chunks for name in loop.splits}
    assert attention_splits(plan) == {("ring",)} and plan.offload.activations
    assert any("attention_backward" in name for name in looped) and any(".mlp." in name for name in looped)


def peaks():
    """Beside the input: predicted, and by the allocator's own events."""
    x = torch.randn(1, 768, 16)
    with splitting("ring"):
        model = autopar.compile(with_a_loss(Attending(12, 4)), (dist.get_world_size(),), backend="eager", stages=1)
        model(x).backward()
    assert attention_splits(model.plan) == {("ring",)}
    model.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model(x).backward()
    events = sorted((x for x in profile.profiler.kineto_results.events() if x.nbytes()), key=lambda x: x.start_ns())
    return model.plan.peak_memory - x.nbytes, max(itertools.accumulate(event.nbytes() for event in events))


def test_a_ranks_peak_falls_with_their_number(two, three, four):
    found = {ranks.size: ranks.run(peaks) for ranks in (two, three, four)}
    assert all(0.85 * predicted < measured <= predicted for own in found.values() for predicted, measured in own), found
    highest = {size: max(measured for _, measured in own) for size, own in found.items()}
    assert highest[3] < 0.72 * highest[2] and highest[4] < 0.55 * highest[2]


@pytest.mark.parametrize(
    "attention",
    [{"dropout_p": 0.1}, {"is_causal": False, "attn_mask": torch.zeros(1, 1, 1, 512)}],
    ids=["dropout", "a dense mask"],
)
def test_what_the_ring_cannot_compute_is_not_offered_it(attention):
    with splitting("ring"):
        plan = autopar.plan(Attending(1, 4, **attention), (2,), example_args=torch.ones(1, 512, 16), hardware="h100")
    assert attention_splits(plan) and ("ring",) not in attention_splits(plan)


def test_the_planner_takes_a_ring_where_the_heads_are_too_few_and_the_keys_too_many():
    with torch.device("meta"):
        model = llama(hidden_size=1280, num_attention_heads=10, num_key_value_heads=10, num_hidden_layers=1)
    ids = torch.zeros(1, 2**23, dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    plan = autopar.plan(model, (64,), example_kwargs=inputs, hardware="h100", precision="bf16")
    (sent,) = (entry.bytes for entry in plan.predicted.collectives if entry.kind == "ring")
    pair_of_keys = 2 * 2**23 // 64 * 1280
    forward, backward = pair_of_keys * 63 * 2, pair_of_keys * (63 * 2 + 64 * 4)
    assert sent in (pytest.approx(backward), pytest.approx(forward + backward))  # forward has room to gather the keys
    assert autopar.Plan.from_json(plan.to_json()) == plan


def converts_between_far_digits():
    place, whole = join((3,), "cpu").place, torch.arange(2 * 6 * 3 * 1200).view(2, -1)

    def part(outer):
        return whole.unflatten(1, (outer, 3, -1))[:, :, dist.get_rank()].flatten(1)

    for old, new in [(2, 7200), (7200, 1), (4, 1200), (2400, 3600)]:
        moves = [hop.move for hop in conversions.convert(whole.shape, (Shard(1, old),), (Shard(1, new),), (3,))]
        assert moves == (["all-gather", "slice"] if old == 2400 else ["all-to-all"])
        assert torch.equal(
            collectives.converted(part(old), whole.shape, (Shard(1, old),), (Shard(1, new),), place), part(new)
        )


def test_dealt_tokens_convert_to_and_from_runs(three):
    three.run(converts_between_far_digits)


def test_the_error_says_how_much_host_memory_would_do():
    with torch.device("meta"):
        model, x = with_a_loss(Stack(256, 256, depth=16)), torch.empty(1, 2**16, 256)

    def plan(host_memory):
        hardware = replace(PRESETS["h100"], host_memory=host_memory)
        return autopar.plan(model, example_args=x, hardware=hardware, memory=8 * x.nbytes)

    with pytest.raises(autopar.InfeasibleError, match="^the host's memory is short") as refusal:
        plan(x.nbytes)
    need = int(re.search(r"host_memory=(\d+)", str(refusal.value))[1])
    assert need < 17 * x.nbytes and plan(need).offload.host_memory <= need


def test_the_simulation_corrects_the_solvers_count_of_host_memory():
    with torch.device("meta"):
        model, x = with_a_loss(Stack(256, 256, depth=16)), torch.empty(1, 2**16, 256)
    hardware, send = replace(PRESETS["h100"], host_memory=40 * x.nbytes, host_bandwidth=1e15), Offloading._send
    with mock.patch.object(Offloading, "_send", lambda self, size, *rest: send(self, size * 0.85, *rest)):
        plan = autopar.plan(model, example_args=x, hardware=hardware, memory=14 * x.nbytes)
    assert 30 * x.nbytes < plan.offload.host_memory <= 40 * x.nbytes and not plan.candidates[0].is_smallest


def test_the_planner_deals_out_the_tokens_of_packed_rows():
    with torch.device("meta"):
        model = llama(hidden_size=384, num_attention_heads=3, num_key_value_heads=3, num_hidden_layers=1)
    ids, positions = torch.zeros(1, 2**16, dtype=torch.long), torch.arange(2**16)[None] % 50_000
    inputs = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
    plan = autopar.plan(model, (4,), example_kwargs=inputs, hardware="h100", precision="bf16")
    nodes = [node for region in plan.regions for node in region.nodes if re.search("attention(_backward)?$", node.name)]
    assert len(nodes) == 2 and {node.splits for node in nodes} <= {("ring/16384",), ("query/16384",)}
