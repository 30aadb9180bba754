"""Microbatches on one device give the whole batch's numbers, or are refused with the reason."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.models import Lambda, Stack, llama, text
from tests.parity import assert_same_state, assert_same_step, assert_trains_alike, pair


def counting(m, x):
    y = m.stack(x)
    m.seen += (y.detach() > 0).sum((0, 1))
    return y.square().mean()


def balanced(m, x):
    hidden = m.stack.blocks[0](x)
    shares = hidden.softmax(-1).mean((0, 1))
    return m.stack.blocks[1](hidden).square().mean() + shares.square().sum()


def contrastive(m, x):
    features = m.stack(x).mean(1)
    return F.cross_entropy(features @ features.flip(1).T * m.scale, torch.arange(len(x)))


def through(backward):
    """A step whose hidden values pass through a custom backward, which also has a side input, as a router's loss is."""
    methods = {"forward": staticmethod(lambda ctx, x, side: x.clone()), "backward": staticmethod(backward)}
    function = type("Custom", (torch.autograd.Function,), methods)

    def step(m, x):
        hidden = m.stack.blocks[0](x)
        return m.stack.blocks[1](function.apply(hidden, hidden.square().mean())).square().mean()

    return step


def scan(u):
    state, states = torch.zeros_like(u[:, 0]), []
    for position in range(u.size(1)):
        states.append(state := (0.9 * state + u[:, position]).tanh())
    return torch.stack(states, 1)


STEPS = {
    "a loop": ("early", lambda m, x: scan(m.stack(x.repeat(1, 3, 1))).square().mean()),
    "reversed gradient": ("early", through(lambda ctx, grad: (-0.5 * grad.flip(-1), None))),
    "a loss that joins in": ("kept", through(lambda ctx, grad: (grad, grad.new_ones(())))),
    "clipped gradient": ("kept", through(lambda ctx, grad: (grad.clamp(-1e-3, 1e-3), None))),
    "shifted gradient": ("kept", through(lambda ctx, grad: (grad + 1e-3, None))),
    "squared gradient": ("kept", through(lambda ctx, grad: (grad * grad, None))),
    "filled gradient": ("kept", through(lambda ctx, grad: (grad.masked_fill(torch.arange(8) < 2, 1e-2), None))),
    "mean": ("early", lambda m, x: m.stack(x).square().mean()),
    "penalty": ("early", lambda m, x: m.stack(x).square().mean() + m.stack.blocks[0].up.weight.square().sum() + 3),
    "a buffer of sums": ("early", counting),
    "rows second": ("early", lambda m, x: m.stack(x.transpose(0, 1)).square().mean()),
    "two views": ("early", lambda m, x: m.stack(torch.cat([x, x.flip(-1)])).square().mean()),
    "mixed first": ("early", lambda m, x: m.stack(x * m.scale + x.roll(1, 0) - x.mean(0)).square().mean()),
    "root of a mean": ("kept", lambda m, x: m.stack(x).square().mean().sqrt()),
    "largest": ("kept", lambda m, x: m.stack(x).amax()),
    "balance": ("kept", balanced),
    "contrastive": ("kept", contrastive),
    "loss outside": ("kept", lambda m, x: (m.stack(x), x.sum() * m.scale, m.stack(x).mean(0))),
}


def stepping(function):
    model = Lambda(function, stack=Stack(), scale=nn.Parameter(torch.tensor(0.7)))
    model.register_buffer("seen", torch.zeros(8, dtype=torch.long))
    return model.double()


@pytest.mark.parametrize("name", STEPS)
def test_whatever_follows_from_sums_over_rows_is_exact(name):
    compiled, plain = pair(stepping(STEPS[name][1]), microbatches=3)
    inputs = [torch.randn(5, 4, 8, dtype=torch.float64, generator=torch.manual_seed(1)).requires_grad_() for _ in "ab"]
    outputs = [model(x) for model, x in zip((compiled, plain), inputs, strict=True)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        sum(3 * x.sin().sum() for x in (output if isinstance(output, tuple) else [output])).backward()
    assert_same_state(compiled, plain)
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    entry = compiled.plan.pipeline
    assert entry.rows == (2, 2, 1) and (entry.passes == "early") == (STEPS[name][0] == "early")


@pytest.mark.parametrize(
    "truncate", [torch.Tensor.long, lambda x: x.bfloat16().int(), lambda x: torch.zeros(8, dtype=torch.long).copy_(x)]
)
def test_a_sum_over_rows_is_finished_before_it_becomes_an_integer(truncate):
    model = Lambda(lambda m, x: ((y := m.a(x)).mean(), truncate(y.sigmoid().sum(0))), a=nn.Linear(8, 8))
    compiled, plain = pair(model, microbatches=3)
    torch.testing.assert_close(compiled(x := torch.randn(6, 8, generator=torch.manual_seed(0))), plain(x))


def test_labels_are_counted_first_and_other_outputs_may_get_a_gradient_after_all():
    compiled, plain = pair(llama(), microbatches=2, outputs="all")
    batch = text(batch=5) | {"use_cache": False}
    assert_same_step(compiled, plain, **batch)
    assert compiled.plan.pipeline.passes == "early"
    for model in (compiled, plain):
        output = model(**batch)
        output.loss.backward(retain_graph=True)
        (0.5 * output.loss).backward(retain_graph=True)
        (output.loss + output.logits.square().mean()).backward()
    assert_same_state(compiled, plain)


def test_dropout_draws_what_it_does_for_the_whole_batch():
    model, x, found = (
        Lambda(lambda m, x: m.stack(x.transpose(0, 1)), stack=Stack(dropout=0.5)),
        torch.randn(5, 3, 8),
        [],
    )
    for count in (1, 2):
        compiled = autopar.compile(copy.deepcopy(model), backend="eager", microbatches=count)
        torch.manual_seed(1)
        (y := compiled(x)).square().sum().backward()
        found.append((y, [p.grad for p in compiled.parameters()]))
    torch.testing.assert_close(*found)


def test_float16_gradients_get_the_losss_scale_from_the_start():
    model = Lambda(lambda m, x: m.stack(x).float().square().mean() * 1e-7, stack=Stack())
    compiled, plain = pair(model, microbatches=2)
    for scale in (0.0, 0.0, 2.0**24, 2.0**24, 2.0**22):
        x = torch.randn(4, 8)
        for each in (compiled, plain):
            each.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = each(x)
            (loss * scale).backward()
        assert_same_state(compiled, plain, 2e-2)


def test_a_tight_cap_leads_to_microbatches_and_batch_norm_to_a_reason():
    x, options = torch.randn(64, 64, 8), {"backend": "eager", "hardware": "h100", "recompute": "none"}
    model = Lambda(lambda m, x: m.stack(x), stack=Stack(8, 64, depth=3))
    cap = autopar.plan(model, example_args=x, **options).peak_memory // 3
    compiled, plain = pair(model, memory=cap, **options)
    assert_trains_alike(compiled, plain, lambda: {"x": x})
    assert compiled.plan.microbatches > 1 and compiled.plan.pipeline.passes == "again"
    with pytest.raises(autopar.InfeasibleError):
        autopar.plan(model, example_args=x, memory=cap, strategy="ddp", **options)

    normed = nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(8, 8), nn.BatchNorm1d(64), nn.GELU())))
    with pytest.raises(autopar.UsageError, match=r"cannot run as 2 microbatches: 1:\S+ .*needs all rows at once"):
        autopar.plan(normed, example_args=x, microbatches=2)
    with pytest.raises(autopar.InfeasibleError) as error:
        autopar.plan(normed, example_args=x, memory=1, hardware="h100")
    plan = autopar.plan(normed, example_args=x, memory=error.value.min_memory * 11 // 10, hardware="h100")
    assert plan.microbatches == 1 and "not split into microbatches: 1:" in str(plan)
    assert autopar.plan(normed.eval(), example_args=x, microbatches=2).microbatches == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 5}, "only 4 rows"),
        ({"microbatches": 0}, "whole number from 1"),
        ({"stages": 3}, "outermost axis"),
        ({"stages": 2, "schedule": "interleaved", "microbatches": 2}, "too few for 4 parts"),
        ({"stages": 1, "schedule": "1f1b"}, "is for a pipeline"),
    ],
)
def test_an_option_that_cannot_be_met_says_why(options, message):
    with pytest.raises(autopar.UsageError, match=message):
        autopar.plan(Stack(depth=1), 2, example_args=torch.randn(4, 8), **options)
