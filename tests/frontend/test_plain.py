"""Functions that run in plain PyTorch between graphs."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.frontend.test_values import Seeded, draws, layers, programs_for
from tests.models import Lambda
from tests.parity import assert_same_step, pair


def plain_names(model):
    return {entry.name for entry in model.plan.plain}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 6), nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        self.register_buffer("load", torch.zeros(6))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        result, self.balance = torch.zeros_like(x), weights.mean()
        for index, expert in enumerate(self.experts):
            if (mask := choices == index).any():
                result[mask] += expert(x[mask]) * weights[mask, None].softmax(0)
                self.load[index] += mask.sum()
        return result


def routes():
    parts = layers(first=Experts().double(), second=Experts().double())
    model = Lambda(lambda m, x: m.b(m.second(m.first(m.a(x)))).square().mean() + m.first.balance, **parts)
    compiled, plain = pair(model)
    for x in [*draws(4, 16), draws(1, 1)[0].expand(16, 8)]:
        for each in (compiled, plain):
            each.zero_grad()
        assert_same_step(compiled, plain, x)
    assert any(p.grad is None for p in compiled.parameters())
    assert plain_names(compiled) == {"Experts.forward"}
    assert "Experts.forward" in str(compiled.plan)
    assert any(node.strategy.startswith(("S", "P")) for r in compiled.plan.regions for node in r.nodes if node.flops)


def test_a_loop_that_mixes_an_experts_tokens_runs_plain_and_idle_ones_get_no_gradient(two):
    two.run(routes)


def positions_of(lengths):
    return torch.cat([torch.arange(n) for n in lengths.tolist()])


def test_bookkeeping_leaves_the_graph_at_once():
    compiled, plain = pair(Lambda(lambda m, x, lengths: m.a(x) * positions_of(lengths)[:, None], **layers()))
    assert programs_for(compiled, plain, zip(draws(3), torch.tensor([[2, 4], [5, 1], [3, 3]]), strict=True)) == 1
    assert plain_names(compiled) == {"positions_of"}


class Augment(nn.Module):
    def __init__(self):
        super().__init__()
        self.fill = nn.Parameter(torch.randn(8).double())

    def hide(self, x):
        x[torch.tensor(np.random.rand(len(x)) < 0.5)] = self.fill
        return x


def augments():
    compiled, plain = pair(Lambda(lambda m, x: m.b(m.augment.hide(m.a(x))), **layers(augment=Augment())))
    for seed, x in enumerate(draws(3)):
        assert_same_step(Seeded(compiled, seed + 100 * dist.get_rank()), Seeded(plain, seed), x)
    assert plain_names(compiled) == {"Augment.hide"}


def test_a_mask_that_numpy_draws_is_the_same_on_all_ranks(two):
    two.run(augments)


def through_numpy(m, x):
    h = m.a(x)
    return m.b(h * torch.from_numpy(np.sign(h.detach().numpy())))


def last_resort():
    compiled, plain = pair(Lambda(through_numpy, **layers()), strategy="fsdp")
    assert programs_for(compiled, plain, draws(3)) == 1
    assert len(plain_names(compiled)) == 1


def test_what_no_graph_can_hold_still_trains(two):
    two.run(last_resort)


def test_an_operator_with_a_size_of_its_own_runs_plain():
    compiled, plain = pair(Lambda(lambda m, x: m.a(x).sum() * x.round().unique().softmax(0).square().sum(), **layers()))
    assert programs_for(compiled, plain, [x * k for k, x in enumerate(draws(6), 1)]) <= 3
    assert plain_names(compiled) == {"torch.unique"}


def iterates(m, x):
    for _ in range(int(x[0, 0].abs() * 50) % 40):
        x = m.a(x).tanh()
    return m.b(x)


def test_a_number_that_never_settles_costs_few_traces():
    compiled, plain = pair(Lambda(iterates, **layers()))
    assert programs_for(compiled, plain, draws(14)) <= 7
    assert plain_names(compiled)


class Scaled(nn.Module):
    def forward(self, x):
        return x * self.scale * float(np.sign(x.detach().numpy()).mean()) * self.mode


def test_a_plain_function_sees_what_the_forward_pass_has_set():
    def forward(m, x):
        m.scaled.scale, m.scaled.mode = m.a(x), 2
        result = m.scaled(m.b(x))
        m.scaled.scale, m.scaled.mode = None, 3
        return result

    programs_for(*pair(Lambda(forward, **layers(scaled=Scaled()))), draws(3))


class Recurrent(nn.Module):
    def __init__(self, mixes_rows):
        super().__init__()
        self.inner, self.mixes_rows = nn.Linear(8, 8).double(), mixes_rows

    def forward(self, x):
        state, found = torch.zeros_like(x[:, 0]), []
        for step in x.unbind(1):
            state = (
                self.inner(state) + step + self.mixes_rows * state.mean(0)
                if self.mixes_rows
                else self.inner(state) + step
            ).tanh()
            found.append(state)
        return torch.stack(found, 1)


def scan(x, decay):
    state, found = 0, []
    for position in range(x.size(1)):
        found.append(state := state * decay.sigmoid() + x[:, position])
    return torch.stack(found, 1)


def scans(m, x):
    return m.b(scan(m.recurrent(m.a(x)), m.a.bias)).square().mean()


def sequences(*lengths):
    return [torch.randn(4, length, 8, dtype=torch.float64) for length in lengths]


def test_a_loop_over_positions_does_not_grow_the_graph():
    model = Lambda(scans, **layers(recurrent=Recurrent(0)))
    plans = [autopar.plan(model, 2, example_args=x, hardware="h100") for x in sequences(9, 90)]
    assert len({sum(len(region.nodes) for region in plan.regions) for plan in plans}) == 1
    assert plans[1].step_time > 3 * plans[0].step_time


def loops(mixes_rows, lengths=(12, 9, 17, 10)):
    compiled, plain = pair(Lambda(scans, **layers(recurrent=Recurrent(mixes_rows))))
    programs = programs_for(compiled, plain, sequences(*lengths))
    rolled = [node for region in compiled.plan.regions for node in region.nodes if node.name.endswith("loop")]
    return programs, [node.strategy.startswith("S") for node in rolled]


def test_a_loop_splits_by_what_it_keeps_apart_and_serves_all_lengths(two):
    assert two.run(loops, 0) == [(2, [True, True])] * 2
    assert two.run(loops, 1e-6, (12, 9)) == [(2, [True])] * 2


def test_a_generator_of_the_models_own_draws_as_it_would():
    models = pair(Lambda(lambda m, x: m.a(x) * m.generator.random(), **layers(generator=random.Random(0))))
    for x in draws(3):
        assert_same_step(*models, x)


def test_a_mistake_in_the_model_is_reported_with_its_line():
    model = autopar.compile(Lambda(lambda m, x: m.a(x[:, :3]), **layers()), backend="eager")
    with pytest.raises(autopar.CaptureError, match=r"test_plain.py:\d+"):
        model(*draws(1))
    assert type(model.a.weight) is nn.Parameter


def weighted(m, x):
    pairs = zip(m.a(x).split(2, 1), x.mean(-1).split(2, 1), strict=True)
    return torch.cat([(h * w.unsqueeze(-1) + m.b.bias).sum(dim=0).to(x.dtype) for h, w in pairs])


def numbered(m, x):
    return torch.cat([h * index for index, h in enumerate(m.a(x).split(2, 1))], 1)


@pytest.mark.parametrize(("forward", "is_joined"), [(weighted, True), (numbered, False)])
def test_the_same_work_on_each_chunk_is_done_once_on_the_whole(forward, is_joined):
    compiled, plain = pair(Lambda(forward, **layers()))
    assert_same_step(compiled, plain, *sequences(31))
    nodes = [node.name for region in compiled.plan.regions for node in region.nodes]
    assert (not compiled.plan.plain and not any("cat" in name for name in nodes)) == is_joined
