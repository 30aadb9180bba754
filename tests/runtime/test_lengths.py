"""Batches whose length changes from call to call, or from rank to rank."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.compiler import call
from autopar.compiler.tracing import trace
from tests.models import Lambda, Stack, gpt2, one_layer, text
from tests.parity import assert_same_state, assert_same_step, pair


def programs_for(compiled, plain, batches):
    """How many programs, and how many traces, the batches take."""
    programs = set()
    with mock.patch.object(call, "trace", wraps=trace) as tracer:
        for batch in batches:
            assert_same_step(compiled, plain, **batch)
            programs.add(compiled.graphs[0])
    return len(programs), tracer.call_count


def rows(*lengths, batch=4):
    return [{"x": torch.randn(batch, length, 8, dtype=torch.float64)} for length in lengths]


def twelve_lengths():
    lengths = random.Random(0).sample(range(4, 100), 12)
    models = pair(one_layer(), strategy="fsdp", hardware=autopar.Hardware(1e9, 2**34, 1e9, 1e12, 0))
    return programs_for(*models, (text(4, n) for n in lengths))


def test_twelve_lengths_take_two_programs(two):
    assert two.run(twelve_lengths) == [(2, 3)] * 2


def one_rank_changes_an_attribute():
    compiled, plain = pair(Stack().double())
    programs_for(compiled, plain, rows(9, 7, 12))
    if dist.get_rank() == 0:
        compiled.blocks[0].dropout.inplace = 0  # it was False
    assert programs_for(compiled, plain, rows(13, 7, 5, 6, 10))[0] == 2


def test_ranks_that_remember_different_lengths_start_again_together(two):
    two.run(one_rank_changes_an_attribute)


def sharded_by_position():
    compiled, plain = pair(Stack().double(), strategy="ddp")
    assert programs_for(compiled, plain, rows(48, 24, 16, 88, batch=1))[0] == 2
    assert any(node.strategy.startswith("S") for region in compiled.plan.regions for node in region.nodes)
    assert programs_for(compiled, plain, rows(21, 13, 30, batch=1))[0] == 1


def test_padded_lengths_can_be_sharded_and_others_still_work(two):
    two.run(sharded_by_position)


def branches(m, x):
    return m.w * x.sum(1) if x.size(1) > 20 else m.w * x.amax(1) / x.size(1) ** 0.5


def rounds_up(m, x):
    return (F.pad(x, (0, 0, 0, -x.size(1) % 4)).unflatten(1, (-1, 4)).amax(2) * m.w).mean()


def loops_in_python(m, x):
    return sum(x[:, i] * m.w * i for i in range(x.size(1)))


def asks_for_an_int(m, x):
    return (x * m.w).sum() * (2 if isinstance(x.size(1), int) else 3)


def looks_through_a_window(m, x):
    positions, heads = torch.arange(x.size(1)), (x * m.w)[:, None]
    return F.scaled_dot_product_attention(heads, heads, heads, positions[:, None] - positions < 16)


@pytest.mark.parametrize("forward", [branches, rounds_up, loops_in_python, asks_for_an_int, looks_through_a_window])
def test_what_depends_on_the_length_is_never_carried_to_another(forward):
    model = Lambda(forward, w=nn.Parameter(torch.ones(8, dtype=torch.float64)))
    programs_for(*pair(model), rows(9, 7, 1, 12, 21, 2, 17, 22, 16))


def test_two_lengths_that_were_equal_may_part():
    model = Lambda(lambda m, x, y: (m.f(x) @ y.mT).softmax(-1), f=nn.Linear(8, 8).double())
    sizes = [(5, 5), (7, 7), (9, 9), (6, 11), (13, 4), (3, 3)]
    assert programs_for(*pair(model), [{"x": rows(a)[0]["x"], "y": rows(b)[0]["x"]} for a, b in sizes])[0] == 3


def test_calls_of_two_lengths_share_a_backward_pass_and_return_their_lengths():
    compiled, plain = pair(Lambda(lambda m, x: (m.f(x), m.f(x).sum(), x.size(1) + 1), f=Stack().double()))
    batches = rows(5, 9, 14)
    for model in (compiled, plain):
        results = [model(**batch) for batch in batches]
        assert [(type(length), length) for _, _, length in results] == [(int, 6), (int, 10), (int, 15)]
        sum(y.square().sum() for y, _, _ in results).backward()
    assert_same_state(compiled, plain)


def test_a_new_length_is_not_compiled_for():
    model = Lambda(lambda m, x: (x * m.w).sin().reshape(-1).mean(), w=nn.Parameter(torch.ones(8, dtype=torch.float64)))
    compiled, plain = pair(model, backend="inductor")
    counts = []
    for batch in rows(40, 13, 37, 45, 21, 30):
        assert_same_step(compiled, plain, **batch)
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert counts[0] < counts[1] == counts[-1]


def test_the_cap_holds_for_the_longest():
    model = Lambda(lambda m, x: m.stack(x).square().mean(), stack=Stack(8, 256, 4).double())
    cap = autopar.plan(model, 1, example_kwargs=rows(64)[0], backend="eager", optimizer="sgd").peak_memory
    compiled, plain = pair(model, memory=cap, microbatches=1)
    for batch in rows(61, 30, 175, 50, 190):
        assert_same_step(compiled, plain, **batch)
        assert compiled.plan.peak_memory <= cap
        assert compiled.plan.inputs["x"].shape[1] >= batch["x"].size(1)
    assert any(region.recompute or region.chunks for region in compiled.plan.regions)


def own_lengths(build, mesh, **options):
    """Each rank drops the padding that its own rows can do without."""
    compiled, plain = pair(build(), mesh, batch="local", **options)
    programs, ranks = set(), dist.get_world_size()
    for length in (15, 11, 16):
        batch = text(2 * ranks, length)
        own = {name: x.chunk(ranks)[dist.get_rank()] for name, x in batch.items()}
        used = int(own["attention_mask"].sum(1).max())
        losses = compiled(**{name: x[:, :used] for name, x in own.items()}).loss, plain(**batch).loss
        torch.testing.assert_close(*losses)
        torch.autograd.backward(losses)
        assert_same_state(compiled, plain)
        programs.add(compiled.graphs[0])
    assert len(programs) == 1


def test_ranks_pad_to_their_own_lengths(two, four):
    two.run(own_lengths, partial(gpt2, n_layer=1), None)
    four.run(own_lengths, one_layer, (2, 2), strategy="fsdp")


def own_lengths_with_the_loss_outside():
    compiled, plain = pair(Stack().double(), batch="local")
    first, second = (batch["x"].requires_grad_() for batch in rows(5, 9, batch=3))
    mine = (first, second)[dist.get_rank()].detach().requires_grad_()
    compiled(mine).square().mean().backward()
    ((plain(first).square().mean() + plain(second).square().mean()) / 2).backward()
    assert_same_state(compiled, plain)
    torch.testing.assert_close(mine.grad, 2 * (first, second)[dist.get_rank()].grad)


def own_lengths_that_cannot_work():
    x, layer = rows(5 + dist.get_rank())[0]["x"].float(), nn.Linear(8, 8)
    cases = [
        (lambda m, x: m.f(x).sum() * (1 / x.size(1)), {}, "one length"),
        (lambda m, x: m.f(x).sum() + torch.ones(x.size(1)).sum(), {}, "one length"),
        (lambda m, x: m.f(x).flip(0), {}, "needed by the other ranks"),
        (lambda m, x: m.f(x) - x.amax(0), {}, "needed by the other ranks"),
        (lambda m, x: m.f(x) * (2 if x.size(1) > 5 else 3), {}, "other work at some of these lengths"),
        (lambda m, x: m.f(x), {"strategy": "tp"}, "strategy='tp'"),
    ]
    for forward, options, reason in cases:
        model = pair(Lambda(forward, f=layer), batch="local", **options)[0]
        with pytest.raises(autopar.UsageError, match=f"split by batch alone, but .*{reason}.*Pad all ranks"):
            model(x)
    with pytest.raises(autopar.UsageError, match="if each has some"):
        model(x[: dist.get_rank()])


@pytest.mark.parametrize("case", [own_lengths_with_the_loss_outside, own_lengths_that_cannot_work])
def test_other_lengths_on_each_rank(two, case):
    two.run(case)
