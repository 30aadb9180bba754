"""Under a cap the planner finds loops by itself, and they give the same numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.models import Lambda, Residual
from tests.parity import assert_same_step, pair, whole


def attend(m, x):
    """With a softmax, it would be fused."""
    q, k, v = m.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return ((q @ k.mT).sigmoid() @ v).sum()


def convolutions():
    layers = nn.Sequential(nn.Conv2d(2, 32, 3), nn.ReLU(), nn.Conv2d(32, 2, 3))
    return Lambda(lambda m, x: m.layers(x).square().mean(), layers=layers)


CASES = {
    "head and loss": (
        lambda: Lambda(lambda m, x: F.cross_entropy(m.head(x), torch.arange(len(x)) % 512), head=nn.Linear(4, 512)),
        (509, 4),  # a prime number of rows, so that the last chunk is short
    ),
    "mlp": (lambda: Lambda(lambda m, x: m.mlp(x).square().mean(), mlp=Residual(4, 256)), (1, 512, 4)),
    "attention by hand": (lambda: Lambda(attend, qkv=nn.Linear(4, 12)), (1, 256, 4)),
    "convolutions": (convolutions, (16, 2, 16, 16)),
}


def trains_in_chunks(name, **options):
    build, shape = CASES[name]
    x = torch.randn(shape, dtype=torch.float64)
    unchunked = autopar.plan(build().double(), example_args=x, recompute="none", optimizer="sgd", backend="eager")
    compiled, plain = pair(build().double(), memory=unchunked.peak_memory // 4, **options)
    assert_same_step(compiled, plain, x)
    assert any(region.chunks for region in compiled.plan.regions)
    assert "chunks around" in str(compiled.plan)
    assert autopar.Plan.from_json(compiled.plan.to_json()) == compiled.plan


@pytest.mark.parametrize("name", CASES)
def test_a_quarter_of_the_memory(name):
    trains_in_chunks(name)


def test_loops_compose_with_sharding(two):
    two.run(trains_in_chunks, "head and loss", strategy="tp")


def test_a_loop_through_inductor():
    trains_in_chunks("head and loss", backend="inductor")


def test_a_higher_cap_gets_larger_chunks_and_the_highest_none():
    build, shape = CASES["attention by hand"]

    def plan(**options):
        return autopar.plan(build(), 1, example_args=torch.empty(shape), inference=True, backend="eager", **options)

    peak = plan().peak_memory
    counts = [sum(chunk.count for chunk in plan(memory=peak // share).regions[0].chunks) for share in (1, 3, 10)]
    assert 0 == counts[0] < counts[1] <= 4 < counts[2]


def test_attention_over_many_rows_is_chunked_by_row():
    """By query, each turn would copy all the keys and values."""
    model, x = Lambda(attend, qkv=nn.Linear(8, 24)), torch.empty(64, 64, 8)
    cap = autopar.plan(model, 1, example_args=x, inference=True).peak_memory // 8
    (loop,) = autopar.plan(model, 1, example_args=x, inference=True, memory=cap).regions[0].chunks
    assert (loop.size, loop.splits[":bmm"]) == (64, "b")


def test_batch_statistics_are_never_taken_from_a_chunk():
    layers = nn.Sequential(nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 3))
    model, x = (
        Lambda(lambda m, x: m.layers(x).square().mean(), layers=layers).double(),
        torch.randn(8, 2, 16, 16).double(),
    )
    with pytest.raises(autopar.InfeasibleError) as caught:
        autopar.plan(model, example_args=x, memory=1, optimizer="sgd", backend="eager")
    assert_same_step(*pair(model, memory=caught.value.min_memory), x + torch.arange(8).view(8, 1, 1, 1))


def test_dropout_in_a_loop_draws_the_same_mask():
    def gradient(**options):
        torch.manual_seed(0)
        model, _ = pair(Lambda(lambda m, x: m.mlp(x).square().mean(), mlp=Residual(4, 256, 0.5)).double(), **options)
        model(torch.randn(512, 4, dtype=torch.float64)).backward()
        return whole(model.mlp.up.weight.grad), model.plan

    wanted, plan = gradient()
    got, chunked = gradient(memory=plan.peak_memory // 5)
    assert chunked.regions[0].chunks
    torch.testing.assert_close(got, wanted)


def test_sums_over_chunks_accumulate_in_float32():
    model = Lambda(lambda m, x: (x[:, None] * m.ones).abs().sum(0), ones=torch.ones(512, dtype=torch.bfloat16))
    compiled = autopar.compile(model, backend="eager", inference=True, memory=2**16)
    x = torch.cat([torch.full((32,), 128.0), torch.full((992,), 0.25)]).bfloat16()  # bf16 would drop the small terms
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0)
    assert compiled.plan.regions[0].chunks[0].count >= 32
