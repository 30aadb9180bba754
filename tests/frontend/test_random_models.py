"""Models that are composed at random from idioms, in scripts that are too, each beside its plain twin.

For a long run: `python -m tests.frontend.test_random_models FIRST LAST`.
"""

import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.parity import SLOW_CHIPS, whole


class Block(nn.Module):
    """An idiom is a function of a block and of the rows that come to it."""

    def __init__(self, idiom):
        super().__init__()
        self.idiom, self.linear, self.norm = idiom, nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("mean", torch.zeros(4))
        self.settings, self.table = types.SimpleNamespace(scale=1.0), np.ones(12_000)
        self.calls, self.is_first, self.last, self.queue = 0, True, None, []
        self.draws, self.schedule = np.random.default_rng(0), iter(np.linspace(1, 2, 99).tolist())

    def forward(self, x):
        return IDIOMS[self.idiom](self, x).tanh()


def counts(m, x):
    m.calls += 1
    return m.linear(x) / m.calls


def averages(m, x):
    m.mean.lerp_(x.detach().mean(0), 1.0 if m.is_first else 0.5)
    m.is_first = False
    return m.linear(x - m.mean.clone())


def remembers(m, x):
    result, m.last = m.linear(x) + (0 if m.last is None else m.last), x.detach().mean(0)
    return result


def sets_its_bias(m, x):
    if m.is_first:
        m.linear.bias.data, m.is_first = x.detach().mean(0), False
    return m.linear(x)


def swaps_its_weight(m, x):
    real, m.linear.weight.data = m.linear.weight.data, m.linear.weight.data.sign()
    result = m.linear(x)
    m.linear.weight.data = real
    return result


def hooks_a_gradient(m, x):
    if (h := m.linear(x)).requires_grad:
        h.register_hook(lambda grad: 3 * grad)
    return h + x


def penalizes(m, x):
    if not torch.is_grad_enabled():
        return x
    scale = torch.ones((), dtype=x.dtype, requires_grad=True)
    loss = F.cross_entropy(m.linear(x) * scale, torch.arange(len(x)) % 4)
    return x + torch.autograd.grad(loss, scale, create_graph=True)[0]


def probes(m, x):
    if (loss := m.linear(x.detach()).square().mean()).requires_grad:
        loss.backward()
    return x


def seeds(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return m.linear(x) + torch.randn(4)


def loop(m, x):
    state = 0
    for column in torch.cat([x, m.linear(x)], 1).unbind(1):
        state = (state + column).tanh() * m.settings.scale
    return x * state[:, None]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


def selects(m, x):
    result, chosen = x.clone(), x[:, 1] > 0
    result[chosen] = m.linear(x[chosen])
    return result


def writes_in_place(m, x):
    h = m.linear(x)
    h[:, :2] *= m.settings.scale
    return h.add_(x).relu_()


def distills(m, x):
    with torch.no_grad():
        m.linear.weight.clamp_(-0.4, 0.4)
        target = m.linear(x.flip(1))
    return m.linear(x) - target


def queues(m, x):
    m.queue = [*m.queue[-1:], x.detach()[0]]
    return m.linear(x) + sum(m.queue)


def retains(m, x):
    if (h := m.linear(x)).requires_grad:
        h.retain_grad()
    return h * x


def attends(m, x):
    future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
    return (m.linear(x) @ x.T * m.settings.scale).masked_fill(future, -torch.inf).softmax(-1) @ x


IDIOMS = {
    "reversal": lambda m, x: Reversed.apply(m.linear(x), m.settings.scale),
    "item": lambda m, x: m.linear(x) / (1 + x.abs().max().item()),
    "straight": lambda m, x: (h := m.linear(x)) + (h.round() - h).detach(),
    "twice": lambda m, x: m.norm(m.linear(m.norm(m.linear(x)).sin())),
    "reentrant": lambda m, x: checkpoint(m.linear, x, use_reentrant=True) if x.requires_grad else x,
    "layer": lambda m, x: m.linear(x),
    "norm": lambda m, x: m.norm(m.linear(x)),
    "checkpoint": lambda m, x: checkpoint(m.linear, x, use_reentrant=False),
    "setting": lambda m, x: m.linear(x) * m.settings.scale,
    "table": lambda m, x: m.linear(x) * float(m.table[-1]),
    "attribute": lambda m, x: m.linear(x) * getattr(m.linear.weight, "gain", 1),
    "mode": lambda m, x: m.linear(x) if m.training else x,
    "branch": lambda m, x: m.linear(x) if x[0, 0] > 0 else x.sin(),
    "key": lambda m, x: m.linear(x) * {"rows6": 2}.get(f"rows{x.size(0)}", 1),
    "numpy": lambda m, x: m.linear(x) * float(np.abs(x.detach().numpy()).max()),
    "draw": lambda m, x: m.linear(x) * random.random(),
    "generator": lambda m, x: m.linear(x) * m.draws.random(),
    "iterator": lambda m, x: m.linear(x) * next(m.schedule),
    "loop": lambda m, x: loop(m, x),
} | {
    each.__name__: each
    for each in (
        counts,
        averages,
        remembers,
        sets_its_bias,
        swaps_its_weight,
        hooks_a_gradient,
        penalizes,
        probes,
        seeds,
        selects,
        writes_in_place,
        distills,
        queues,
        retains,
        attends,
    )
}


class Model(nn.Module):
    def __init__(self, idioms):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList(map(Block, idioms))

    def forward(self, x):
        x = feature = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x, feature


CHANGES = [
    lambda m: None,
    lambda m: m.train(not m.training),
    lambda m: setattr(m.settings, "scale", m.settings.scale / 2),
    lambda m: m.table.fill(m.table[0] + 1),
    lambda m: setattr(m.linear.weight, "gain", 2),
    lambda m: setattr(m, "is_first", True),
    lambda m: m.linear.bias.requires_grad_(not m.linear.bias.requires_grad),
    lambda m: m.register_forward_hook(lambda _m, _x, y: y * 2),
    lambda m: m.linear.weight.register_hook(lambda grad: -grad),
]
WATCHES = [lambda x: None, lambda x: None, torch.Tensor.retain_grad, lambda x: x.register_hook(lambda grad: grad / 3)]


def script(seed, wrap):
    """Yields what it sees at each step."""
    choices = random.Random(seed)
    torch.manual_seed(seed), random.seed(seed)
    model = wrap(Model(choices.choices(sorted(IDIOMS), k=choices.randint(1, 3))).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(4):
        optimizer.zero_grad()
        with torch.set_grad_enabled(is_trained := choices.random() < 0.8):
            result, feature = model(torch.randn(choices.choice((4, 4, 6, 8)), 4, dtype=torch.float64))
        if is_trained:
            choices.choice(WATCHES)(feature)
            (result.square().sum() + feature.mean()).backward()
            optimizer.step()
        gradients = {name: None if x.grad is None else whole(x.grad).clone() for name, x in model.named_parameters()}
        state = {name: whole(x).clone() for name, x in model.state_dict().items()}
        yield result, feature.grad if feature.retains_grad else None, gradients, state
        change = choices.choice(CHANGES)
        for block in model.blocks:
            change(block)


def compare(seed):
    """How many steps agree. Only an intermediate's gradient may be refused."""
    wanted, steps = list(script(seed, lambda model: model)), 0
    try:
        for found in script(seed, lambda model: autopar.compile(model, backend="eager", hardware=SLOW_CHIPS)):
            torch.testing.assert_close(found, wanted[steps], msg=lambda text: f"seed {seed}: {text}")
            steps += 1
    except autopar.UsageError as error:
        assert "retain_grad" in str(error), seed
    return steps


def test_random_models_agree_with_their_twins():
    assert sum(map(compare, range(8))) >= 24


@pytest.mark.parametrize("seed", [8, 9])
def test_random_models_agree_on_two_ranks(two, seed):
    assert min(two.run(compare, seed)) > 0


if __name__ == "__main__":
    for each in range(*map(int, sys.argv[1:])):
        print(each, compare(each), flush=True)
