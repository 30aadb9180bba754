"""The planner finds an optimizer's state, and what its step needs, from its class or a function that makes it."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import autopar
from autopar.cli.measure import peak_bytes

X = torch.randn(4, 512)


def layers(bias=False):
    return nn.Sequential(*(nn.Linear(512, 512, bias=bias) for _ in range(4)))


def planned(optimizer, model=None):
    return autopar.plan(model or layers(), example_args=X, optimizer=optimizer, backend="eager")


class Wasteful(optim.Optimizer):
    """It keeps three copies of a parameter, and its step makes eight more. It reads a value, and wants a rate."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p]["history"] = [torch.zeros_like(p) for _ in range(3)]
            if p.grad.norm() > 0:
                p -= sum([p.grad * 1e-9 for _ in range(6)])


def eight_bits(parameters):
    return pytest.importorskip("torchao.optim").AdamW8bit(parameters)


@pytest.mark.parametrize(
    ("optimizer", "size"),
    [
        (optim.SGD, 0),
        (partial(optim.SGD, momentum=0.9), 4),
        (partial(optim.AdamW, amsgrad=True, fused=True), 12),
        (optim.Adafactor, 2 * 4 / 512),
        (optim.Muon, 4),
        (eight_bits, 2 * (1 + 4 / 256)),
        (Wasteful, 12),
    ],
)
def test_the_state_is_found(optimizer, size):
    plan = planned(optimizer)
    assert plan.predicted.memory.get("optimizer", 0) == pytest.approx(size * 4 * 512**2, rel=0.01, abs=2000)
    assert autopar.Plan.from_json(plan.to_json()).options == plan.options


def test_what_an_optimizer_does_not_take_is_left_to_adamw():
    def both(parameters):
        return optim.Muon([p for p in parameters if p.ndim == 2]), optim.AdamW([p for p in parameters if p.ndim < 2])

    alone, together = (planned(each, layers(bias=True)).options for each in (optim.Muon, both))
    assert alone.optimizer == together.optimizer == pytest.approx((4 * 512 + 8) / 513, abs=1e-3)


def test_the_step_counts_against_the_cap():
    model = autopar.compile(layers(), optimizer=Wasteful, backend="eager")
    optimizer = Wasteful(model.parameters(), 0)

    def step():
        model(X).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    peak = peak_bytes(step, lambda: [*model.parameters()] * 4)
    assert planned(12).peak_memory < peak <= model.plan.peak_memory < 1.1 * peak


def test_bad_optimizers_are_refused():
    model = layers()
    before = model[0].weight.clone()
    for optimizer, message in [
        (lambda _: optim.SGD(model.parameters()), "and no others"),
        (lambda _: 3, "has made a int"),
        (lambda: None, "cannot be tried out"),
        (optim.SGD(model.parameters()), "an optimizer's class"),
    ]:
        with pytest.raises(autopar.UsageError, match=message):
            planned(optimizer, model)
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("options", "dtype", "copies"),
    [
        ({}, torch.float32, 4),
        ({}, torch.bfloat16, 5),
        ({"backend": "eager"}, torch.float32, 5),
        ({"optimizer": partial(optim.AdamW, foreach=True)}, torch.float32, 5),
    ],
)
def test_on_a_gpu_only_the_fused_step_has_no_temporaries(options, dtype, copies):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16))).to(dtype)
    plan = autopar.plan(model, example_args=X.to(dtype), hardware="h100", **options)
    assert plan.peak_memory / sum(x.nbytes for x in model.parameters()) == pytest.approx(copies, abs=0.2)
