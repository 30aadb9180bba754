"""Loops over a list of experts, as tutorials write them, split their tokens."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar import ops
from autopar.compiler.tracing import trace
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments
from tests.cards import as_on_a_gpu
from tests.parity import SLOW_CHIPS, assert_same_state, assert_same_step, loss_of, pair, whole

WIDTH, EXPERTS, TOP = 6, 3, 2


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 5), nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def normed():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.GELU(), nn.Linear(7, WIDTH))


class Mixture(nn.Module):
    def __init__(self, loop, expert=Gated):
        super().__init__()
        self.loop, self.first, self.router = loop, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(expert() for _ in range(EXPERTS))

    def forward(self, x):
        scores = self.router(x := self.first(x)).softmax(-1)
        return self.loop(self, x, *scores.topk(TOP)), scores.flatten(0, -2).mean(0).square().sum()


def by_where(m, x, gates, choices):
    out = torch.zeros_like(x)
    for i, expert in enumerate(m.experts):
        batch, token, slot = torch.where(choices == i)
        out[batch, token] += gates[batch, token, slot, None] * expert(x[batch, token])
    return out


def by_one_hot(m, x, gates, choices):
    x, gates, masks = x.flatten(0, 1), gates.flatten(0, 1), F.one_hot(choices.flatten(0, 1), EXPERTS).permute(2, 1, 0)
    out = torch.zeros_like(x)
    for i in range(EXPERTS):
        slots, tokens = torch.where(masks[i])
        if tokens.shape[0] == 0:
            continue
        out.index_add_(0, tokens, m.experts[i](x[None, tokens].reshape(-1, WIDTH)) * gates[tokens, slots, None])
    return out


def by_busy_experts(m, x, gates, choices):
    x, gates, masks = x.flatten(0, 1), gates.flatten(0, 1), F.one_hot(choices.flatten(0, 1), EXPERTS).permute(2, 1, 0)
    out = torch.zeros_like(x)
    for i in (masks.sum((-1, -2)) > 0).nonzero():
        slots, tokens = torch.where(masks[i].squeeze(0))
        out.index_add_(0, tokens, m.experts[i](x[tokens]) * gates[tokens, slots, None])
    return out


def by_flat_masks(m, x, gates, choices):
    out, dense = torch.zeros_like(x), x.new_zeros(*x.shape[:2], EXPERTS).scatter(-1, choices, gates).view(-1, EXPERTS)
    for i, expert in enumerate(m.experts):
        mask = (choices == i).any(dim=-1)
        if (flat := mask.view(-1)).any():
            out[mask] += (expert(x.view(-1, WIDTH)[flat]) * dense[flat, i].unsqueeze(1)).squeeze(1)
    return out


def by_repeating(m, x, gates, choices):
    rows, flat = x.flatten(0, 1).repeat_interleave(TOP, dim=0), choices.view(-1)
    out = torch.empty_like(rows)
    for i, expert in enumerate(m.experts):
        out[flat == i] = expert(rows[flat == i])
    return (out.view(*gates.shape, -1) * gates.unsqueeze(-1)).sum(-2)


def by_slot(m, x, gates, choices):
    x, gates, choices, out = x.flatten(0, 1), gates.flatten(0, 1), choices.flatten(0, 1), 0 * x.flatten(0, 1)
    for slot in range(TOP):
        for i, expert in enumerate(m.experts):
            tokens = (choices[:, slot] == i).nonzero().squeeze(-1)
            if len(tokens) > 0:
                y = expert(x.index_select(0, tokens)) * gates[tokens, slot].unsqueeze(-1)
                out = out.scatter_add(0, tokens[:, None].expand(-1, WIDTH), y)
    return out


def by_two_masks(m, x, gates, choices):
    out = torch.zeros_like(x)
    for i, expert in enumerate(m.experts):
        mask = (choices == i).any(-1)
        out[mask] += expert(x[mask]) * gates[choices == i][:, None]
    return out


def on_selected(compiled):
    return [
        node for region in compiled.plan.regions for node in region.nodes if "on_selected" in node.name and node.flops
    ]


def draw(rows=4, length=9):
    return torch.randn(rows, length, WIDTH, dtype=torch.float64)


def splits(loop, expert, rows=4, length=9, **options):
    compiled, plain = pair(Mixture(loop, expert).double(), **options)
    for _ in range(2):
        assert_same_step(compiled, plain, draw(rows, length))
    nodes = on_selected(compiled)
    assert not compiled.plan.plain and len(nodes) >= 2 * EXPERTS
    assert all(node.strategy.partition(" = ")[2].startswith("S") for node in nodes), str(compiled.plan)


LOOPS = [by_one_hot, by_busy_experts, by_flat_masks, by_repeating, by_slot, by_two_masks]


@pytest.mark.parametrize("loop", LOOPS)
def test_each_spelling_splits_its_tokens(two, loop):
    two.run(splits, loop, normed if loop is by_one_hot else Gated)


def test_a_single_row_splits_by_position_and_some_ranks_select_nothing(two):
    two.run(splits, by_where, Gated, 1, 2)


def test_in_microbatches(two):
    two.run(splits, by_where, normed, microbatches=2)


def with_an_idle_expert():
    model = Mixture(by_flat_masks).double()
    compiled, plain = pair(model)
    for bias in (0, -100):
        for each in (compiled, plain):
            each.zero_grad()
            each.load_state_dict(plain.state_dict() | {"router.bias": torch.tensor([0, bias, 0]).double()})
        assert_same_step(compiled, plain, draw())
    assert compiled.experts[1].up.weight.grad is None and not compiled.plan.plain


def test_an_expert_that_is_skipped_gets_no_gradient(two):
    two.run(with_an_idle_expert)


def with_work(work):
    def loop(m, x, gates, choices):
        x, out = x.flatten(0, 1), torch.zeros_like(x.flatten(0, 1))
        for i, expert in enumerate(m.experts):
            (tokens,) = torch.where(choices.flatten(0, 1)[:, 0] == i)
            out[tokens] += work(expert(x[tokens]), tokens)
        return out

    return loop


class Averaging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad / len(grad)


def is_crowded(count):
    return count > 11


MIXING = {
    "a mean": lambda y, _: y - y.mean(0),
    "a softmax": lambda y, _: y.softmax(0),
    "the count": lambda y, _: y / y.size(0),
    "the length": lambda y, tokens: y * (len(tokens) > 11),
    "the length, passed on": lambda y, tokens: y * (1 if is_crowded(len(tokens)) else 2),
    "a loss for each row": lambda y, _: y * F.kl_div(y, y.softmax(-1), reduction="batchmean"),
    "a loss with soft labels": lambda y, _: y * F.cross_entropy(y, y.softmax(-1)),
    "a single row": lambda y, _: y * y.squeeze().dim(),
    "the positions": lambda y, tokens: y * tokens[:, None],
    "a capacity": lambda y, tokens: y * torch.isin(tokens, tokens[:4])[:, None],
    "a backward of its own": lambda y, _: Averaging.apply(y),
}


@pytest.mark.parametrize("name", MIXING)
def test_work_that_mixes_the_rows_or_knows_their_places_runs_plain(name):
    model = Mixture(with_work(MIXING[name]), lambda: nn.Linear(WIDTH, WIDTH)).double()
    traced, _ = trace(model, model.forward, Arguments.of((), (draw(),), {}), Mode(True))
    called = {node.call.op for node in traced.graph.nodes if node.call}
    assert ops.host.plain in called and ops.on_selected not in called


def summing():
    compiled, plain = pair(Mixture(with_work(lambda y, _: y * y.sum(0)), lambda: nn.Linear(WIDTH, WIDTH)).double())
    assert_same_step(compiled, plain, draw())
    assert any(node.strategy.startswith("P") for node in on_selected(compiled))


def test_a_sum_over_the_rows_is_the_whole_batchs(two):
    two.run(summing)


def dropping():
    model = Mixture(with_work(lambda y, _: F.dropout(y, 0.25)), lambda: nn.Linear(WIDTH, WIDTH))
    for expert in model.experts:
        nn.init.zeros_(expert.weight), nn.init.ones_(expert.bias)
    compiled = autopar.compile(model, backend="eager", hardware=SLOW_CHIPS)
    (out := compiled(draw(4, 100).float())[0]).sum().backward()
    assert on_selected(compiled) and abs((out == 0).float().mean() - 0.25) < 0.05
    assert not torch.equal(*out.chunk(2))
    torch.testing.assert_close(sum(whole(each.bias.grad) for each in compiled.experts), out.sum(0))


def test_dropout_differs_between_ranks_and_backward_repeats_it(two):
    two.run(dropping)


def test_under_autocast_and_at_changing_lengths():
    compiled, plain = pair(Mixture(by_one_hot))
    for length in (9, 12, 7):
        x = draw(4, length).float()
        for model in (compiled, plain):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model(x))
            loss.backward()
        assert_same_state(compiled, plain, 0.03)
    assert any(node.target is ops.on_selected for graph in compiled.graphs for node in graph.graph.nodes)


def on_a_card():
    with as_on_a_gpu():
        compiled, plain = pair(Mixture(by_two_masks), backend="inductor", hardware=replace(SLOW_CHIPS, device="cuda"))
        assert_same_step(compiled, plain, draw().float())
    assert on_selected(compiled)


def test_on_a_card(interpreter):
    interpreter(on_a_card)
