"""Code that depends on the values in tensors, and stays in the graph."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.runtime.host import Host
from tests.models import Lambda
from tests.parity import assert_same_state, assert_same_step, pair


def layers(**more):
    return {"a": nn.Linear(8, 8).double(), "b": nn.Linear(8, 8).double(), **more}


def draws(count, rows=6):
    return [torch.randn(rows, 8, dtype=torch.float64) + shift for shift in torch.linspace(-1, 1, count)]


def programs_for(compiled, plain, batches):
    programs = set()
    for batch in batches:
        assert_same_step(compiled, plain, *(batch if isinstance(batch, tuple) else [batch]))
        programs.add(compiled.graphs[0])
    return len(programs)


def branches(m, x):
    h = m.a(x)
    return m.b(h).tanh() if h.sum() + x.sum() > 0 else h


def picks_rows(m, x):
    h = m.a(x)
    return m.b(h[h[:, 0] > h[:, 0].median()]).square().mean() + m.b(h[x[:, 1] > x[:, 1].min()]).sum()


def writes_rows(m, x):
    h, mask = m.a(x).clone(), x.sum(1) > x.sum(1).mean()
    h[mask] = m.b(h[mask])
    h[~mask] += m.a.bias
    return h


def selects(m, x):
    return m.a(x).masked_select(x > x.mean()).square().mean()


def finds(m, x):
    rows, columns = (x > x.mean()).nonzero(as_tuple=True)
    return m.a(x)[rows, columns].sin().sum() / rows.size(0)


def scatters(m, x):
    mask = (x[:, :1] >= x[:, 0].topk(3).values[-1]).expand_as(x)
    return m.b(m.a(x).masked_scatter(mask, m.b(x[:4])))


def repeats(m, x):
    return m.b(m.a(x).repeat_interleave((m.a(x).detach().abs().sum(1) % 2).long() + 1, 0)).mean()


def scales(m, x):
    h = m.a(x)
    m.largest = h.abs().max().item()
    return m.b(h / m.largest)


def cuts(m, x):
    return m.b(m.a(x)[: (x > x.mean()).sum(0).max().item()]).square().mean()


def counts(m, x):
    m.calls += 1
    return m.a(x) * m.calls * (2 if m.calls % 4 == 0 else 1)


CASES = [
    *((branches, 2), (picks_rows, 1), (writes_rows, 2), (selects, 1), (finds, 1), (scatters, 1)),
    *((repeats, 1), (scales, 1), (cuts, 2), (counts, 2)),
]


def stays_in_the_graph(forward, most):
    compiled, plain = pair(Lambda(forward, **layers(calls=0, largest=0.0)))
    assert programs_for(compiled, plain, draws(8)) <= most
    assert (compiled.calls, compiled.largest) == (plain.calls, pytest.approx(plain.largest))
    assert all(entry.name.startswith("the counter") for entry in compiled.plan.plain)


@pytest.mark.parametrize(("forward", "most"), CASES)
def test_values_take_few_programs(forward, most, two):
    two.run(stays_in_the_graph, forward, most)


def test_counts_go_through_inductor():
    assert programs_for(*pair(Lambda(selects, **layers()), backend="inductor"), draws(3)) == 1


def test_a_mask_may_pick_one_row_or_none():
    models = pair(Lambda(lambda m, x, mask: m.a(x)[mask].square().sum(), **layers()))
    programs_for(*models, [(x, torch.arange(6) < n) for x, n in zip(draws(5), (3, 0, 1, 6, 0), strict=True)])


def test_the_plan_has_room_for_the_most_that_a_mask_picks():
    def peak(forward):
        examples = torch.randn(509, 8).double(), torch.arange(509) < 3
        model = Lambda(forward, a=nn.Linear(8, 4096).double())
        return autopar.plan(model, 1, example_args=examples, backend="eager", recompute="none").peak_memory

    assert peak(lambda m, x, mask: m.a(x[mask]).sin().sum()) >= peak(lambda m, x, mask: m.a(x).sin().sum())


def checks(m, x):
    h = m.a(x)
    if not h.isfinite().all():
        raise FloatingPointError("not finite")
    torch._check_tensor_all(x < 50, lambda: "too large")
    return m.norm(h)


def failed_assertions():
    compiled, plain = pair(Lambda(checks, **layers(norm=nn.BatchNorm1d(8).double())))
    first, second = draws(2)
    assert_same_step(compiled, plain, first)
    with pytest.raises(FloatingPointError, match="not finite"):
        compiled(first / 0)
    with pytest.raises(RuntimeError, match="too large"):
        compiled(first + 100)
    assert_same_step(compiled, plain, second)


def test_a_failed_assertion_raises_the_models_own_error_on_every_rank(two):
    two.run(failed_assertions)


def normalizes_and_branches(m, x):
    h = m.norm(m.a(x))
    return m.b(h) if x.sum() + 0 * h.sum() > 0 else h.sin()


def one_rank_disagrees(batch):
    compiled, plain = pair(Lambda(normalizes_and_branches, **layers(norm=nn.BatchNorm1d(8).double())), batch=batch)
    check = Host.guard

    def lopsided(self, handle, x):
        check(self, handle, ~x if dist.get_rank() == 1 else x)

    with mock.patch.object(Host, "guard", lopsided):
        for step, x in enumerate(draws(2) * 2, 1):
            rows = x.chunk(2)[dist.get_rank()] if batch == "local" else x
            wanted = plain(x).chunk(2)[dist.get_rank()] if batch == "local" else plain(x)
            torch.testing.assert_close(compiled(rows), wanted)
            torch.testing.assert_close(dict(compiled.named_buffers()), dict(plain.named_buffers()))
            assert compiled.norm.num_batches_tracked == step


@pytest.mark.parametrize("batch", ["global", "local"])
def test_a_guard_that_fails_on_one_rank_sends_all_one_way_and_updates_buffers_once(batch, two):
    two.run(one_rank_disagrees, batch)


def transcribes(m, x, labels):
    sizes, frames = (labels > 0).sum(1), torch.tensor([9, 7, 8, 2])
    log_probs = m.a(x).log_softmax(-1).transpose(0, 1)
    flat = F.ctc_loss(log_probs, labels.masked_select(labels > 0), frames, sizes, zero_infinity=True)
    return flat + F.ctc_loss(log_probs, labels, frames, sizes, reduction="sum", zero_infinity=True)


def ctc():
    def batch():
        labels = torch.randint(1, 8, (4, 5)) * (torch.arange(5) < torch.randint(1, 6, (4, 1)))
        return torch.randn(4, 9, 8, dtype=torch.float64), labels

    assert programs_for(*pair(Lambda(transcribes, **layers())), [batch() for _ in range(4)]) == 1


def test_ctc_loss(two):
    two.run(ctc)


def packs(m, x, lengths):
    q = m.a(x).view(1, -1, 2, 4).transpose(1, 2)
    pieces = zip(*(torch.split(each, lengths.tolist(), dim=2) for each in (q, q.sin(), q.cos())), strict=True)
    found = [F.scaled_dot_product_attention(*each).transpose(1, 2).contiguous() for each in pieces]
    return m.b(torch.cat(found, 1).flatten(2))


def test_attention_within_pieces_is_one_operator():
    compiled, plain = pair(Lambda(packs, **layers()))
    cuts = [(4, 4, 4), (2, 7, 3), (5, 2, 5), (3, 3, 6)]
    assert programs_for(compiled, plain, zip(draws(4, 12), map(torch.tensor, cuts), strict=True)) == 2
    assert sum(node.name.endswith(":attention") for region in compiled.plan.regions for node in region.nodes) == 1


def test_a_piece_that_is_used_otherwise_is_a_slice():
    def forward(m, x, lengths):
        first, second = m.a(x).split(lengths.tolist())
        return first.sum(0) * second.mean(0), second

    programs_for(*pair(Lambda(forward, **layers())), zip(draws(3), torch.tensor([[2, 4], [3, 3], [1, 5]]), strict=True))


def test_torchs_transformer_looks_at_its_mask():
    model = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True).double()
    compiled, plain = pair(model)
    x, causal = torch.randn(2, 5, 8).double(), model.generate_square_subsequent_mask(5).double()
    for mask in (causal, causal.T, causal):
        assert_same_step(compiled, plain, x, x, tgt_mask=mask)


def test_a_module_may_be_converted_in_the_forward_pass():
    compiled, plain = pair(
        Lambda(lambda m, x: m.b.to(torch.float64)(m.a(x)), a=nn.Linear(8, 8).double(), b=nn.Linear(8, 8))
    )
    assert programs_for(compiled, plain, draws(2)) == 1


def seeded(model, seed, *args, **kwargs):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return model(*args, **kwargs)


def host_draws(draw):
    def forward(m, x):
        for layer in (m.a, m.b):
            x = x if draw() < 0.4 else layer(x)
        return m.a(x) * draw()

    compiled, plain = pair(Lambda(forward, **layers()))
    for seed, x in enumerate(draws(8)):
        # The other rank's generators are elsewhere, and must not matter.
        assert_same_step(Seeded(compiled, seed + 100 * dist.get_rank()), Seeded(plain, seed), x)


class Seeded:
    def __init__(self, model, seed):
        self.named_parameters, self.named_buffers = model.named_parameters, model.named_buffers
        self._model, self._seed = model, seed

    def __call__(self, *args, **kwargs):
        return seeded(self._model, self._seed, *args, **kwargs)


def python_draw():
    return random.random()


def numpy_draw():
    return np.random.uniform(0, 1)


@pytest.mark.parametrize("draw", [python_draw, numpy_draw])
def test_draws_on_the_host_are_the_first_ranks(draw, two):
    two.run(host_draws, draw)


class Dropping(nn.Module):
    def __init__(self, rescales):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3))
        self.head, self.rescales = nn.Linear(8, 8), rescales

    def forward(self, x):
        for layer in self.layers:
            if torch.rand([]) >= 0.4:
                x = layer(x) * 2 if self.rescales else layer(x)
        return self.head(x)


def drops_layers(rescales):
    compiled, plain = pair(Dropping(rescales).double())
    programs = set()
    for seed, x in enumerate(draws(5)):
        compiled.zero_grad(), plain.zero_grad()
        assert_same_step(Seeded(compiled, seed), Seeded(plain, seed), x)
        programs.add(compiled.graphs[0])
    return len(programs)


def test_layer_drop_takes_one_program_if_it_only_skips(two):
    assert two.run(drops_layers, False) == [1, 1]
    assert two.run(drops_layers, True)[0] > 1


def drops_and_masks(m, x, mask=None):
    x = m.common(x)
    for layer in m.layers:
        if torch.rand([]) < 0.5:
            continue
        x = layer(x) if mask is None else layer(x) * mask
    return x


def test_layer_drop_is_proved_again_when_the_model_does_other_work():
    common = nn.Linear(8, 8).requires_grad_(False)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), common) for _ in range(2))
    models, x = pair(Lambda(drops_and_masks, common=common, layers=layers)), torch.randn(4, 8, requires_grad=True)
    for is_thawed, mask in (False, None), (True, None), (True, torch.rand(8)):
        for seed, model in itertools.product(range(4), models):
            model.common.requires_grad_(is_thawed)
            torch.manual_seed(seed)
            model(x, mask).sin().sum().backward()
        assert_same_state(*models)


def drops_or_scales(m, x):
    for layer in m.layers:
        if torch.rand([]) < 0.5:
            x = layer(x)
        elif m.scales:
            x = 2 * x
    return x


def test_layer_drop_sees_a_setting_that_only_a_skip_reads():
    models, x = (
        pair(Lambda(drops_or_scales, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(2)))),
        torch.randn(4, 8),
    )
    for scales, seed, model in itertools.product((False, True), (0, 2), models):
        model.scales = scales
        torch.manual_seed(seed)
        model(x.requires_grad_()).sin().sum().backward()
    assert_same_state(*models)


def turns_on_its_input(m, x):
    return m.a(x) / x.abs().max().item() if x.mean() > 0 else m.a(x).sin()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_guards_hold_in_a_call_that_a_backward_pass_makes(use_reentrant):
    models = pair(Lambda(turns_on_its_input, a=nn.Linear(8, 8)))
    batches = [(torch.randn(4, 8) + shift).requires_grad_() for shift in (1, -1, 2)]
    for model in models:
        losses = (checkpoint(lambda x, f=model: f(x).square().sum(), x, use_reentrant=use_reentrant) for x in batches)
        sum(losses).backward()
    assert_same_state(*models)


def scan(layer, x, heat):
    states = [x[:, 0]]
    for position in range(x.size(1)):
        state = layer(states[-1] + x[:, position]).tanh() * heat
        states.append(state - state.mean(0) if heat < 0.5 else state)
    return torch.stack(states, 1)


def test_a_loop_is_studied_again_when_a_float_sends_it_another_way():
    model = Lambda(lambda m, x: scan(m.a, x, x.mean().sigmoid().item()), a=nn.Linear(8, 8))
    compiled, plain = pair(model, microbatches=2)
    for shift in (1, 2, -1):
        assert_same_step(compiled, plain, torch.randn(4, 8, 8) + shift)


def drops_by_chance(m, x):
    h = m.a(x) * (order := torch.randperm(8))
    return F.dropout(h) if order[0] > 3 else h


def test_a_calls_draws_do_not_depend_on_the_programs_that_were_tried_for_it():
    model, x = pair(Lambda(drops_by_chance, a=nn.Linear(8, 8)))[0], torch.rand(4, 8)
    up, down = ({k: (seeded(model, k, x), torch.rand(())) for k in seeds} for seeds in (range(8), range(7, -1, -1)))
    torch.testing.assert_close(up, down)
    assert len({int((y == 0).sum()) > 4 for y, _ in up.values()}) == 2
