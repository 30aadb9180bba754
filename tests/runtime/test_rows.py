"""Batches whose number of rows changes from call to call, or from rank to rank."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms import Join

import autopar
from autopar.codegen.transport import Place
from autopar.compiler import driver, planning
from tests.models import Lambda, Stack, one_layer, text
from tests.parity import assert_same_state, assert_same_step, pair


def rows(count, length=6):
    return torch.randn(count, length, 8, dtype=torch.float64)


def work_for(compiled, plain, batches):
    """How many solves, and how many compilations, the batches take."""
    with (
        mock.patch.object(planning, "search", wraps=planning.search) as search,
        mock.patch.object(driver.Compiler, "build", autospec=True, side_effect=driver.Compiler.build) as build,
    ):
        for batch in batches:
            assert_same_step(compiled, plain, **batch)
    return search.call_count, build.call_count


def fifty_batches(least, **options):
    draw = random.Random(1).randint
    models = pair(one_layer(), hardware=autopar.Hardware(1e9, 2**34, 1e9, 1e12, 0), **options)
    solves, compilations = work_for(*models, (text(draw(least, 12), draw(4, 60)) for _ in range(50)))
    assert solves <= 2 and compilations <= 3
    return any(node.strategy.startswith("S0 =") for region in models[0].plan.regions for node in region.nodes)


def test_fifty_batches_of_any_size_take_two_solves_and_three_compilations(two):
    fifty_batches(1, mesh=1)
    assert two.run(fifty_batches, 2, strategy="fsdp") == [True, True]


def normalized(m, x):
    return F.batch_norm(m.f(x).mT, None, None, training=True).square().mean() + m.f(x).var()


def numbered(m, x):
    return m.f(x) * torch.arange(x.size(0))[:, None, None]


def odd_or_even(m, x):
    return m.f(x) * (2 if x.size(0) % 2 else 3) / x.size(0)


def contrasts(m, x):
    h = m.f(x).mean(1)
    return F.cross_entropy(h @ h.T, torch.arange(h.size(0)))


def any_rows(forward):
    compiled, plain = pair(Lambda(forward, f=Stack().double()), strategy="ddp")
    for count in (4, 7, 3, 6, 2, 1, 5):
        x = rows(count).requires_grad_()
        gradients = [torch.autograd.grad(model(x).sin().sum(), x) for model in (compiled, plain)]
        torch.testing.assert_close(*gradients)
        assert_same_step(compiled, plain, x)


@pytest.mark.parametrize("forward", [normalized, numbered, odd_or_even, contrasts])
def test_what_depends_on_the_number_of_rows_is_the_whole_batchs(forward, two):
    two.run(any_rows, forward)


def rows_as_positions():
    for use in (
        lambda h, n: h.roll(n, 1),
        lambda h, n: h[:, n],
        lambda h, n: F.pad(h, (n, 0))[:, :8],
    ):
        compiled, plain = pair(Lambda(lambda m, x, use=use: use(m.a(x), x.size(0)), a=nn.Linear(8, 8)), strategy="ddp")
        for count in (4, 6, 5):
            assert_same_step(compiled, plain, torch.randn(count, 8))


def test_the_number_of_rows_is_the_whole_batchs_as_a_position_too(two):
    two.run(rows_as_positions)


def pooled(m, x):
    h = m.f(x)
    return F.batch_norm(h.flatten(0, 1), None, None, training=True).sin().mean() + F.mse_loss(h, x)


def own_rows_and_lengths():
    compiled, plain = pair(Lambda(pooled, f=Stack().double()), batch="local")
    programs = set()
    for shapes in ([(3, 5), (2, 9)], [(1, 7), (4, 4)], [(2, 6), (2, 3)]):
        parts = [rows(*shape) for shape in shapes]
        losses = compiled(parts[dist.get_rank()]), plain(torch.cat([x.flatten(0, 1) for x in parts])[None])
        torch.testing.assert_close(*losses)
        torch.autograd.backward(losses)
        assert_same_state(compiled, plain)
        programs.add(compiled.graphs[0])
    assert len(programs) == 1


def test_a_mean_is_over_all_ranks_elements_whatever_their_rows_and_lengths(two):
    two.run(own_rows_and_lengths)


def dropout_on_unequal_rows():
    model = pair(Lambda(lambda m, x: F.dropout(x * m.w), w=nn.Parameter(torch.ones(8))), batch="local", strategy="ddp")[
        0
    ]
    model(torch.ones(2, 32, 8))
    return (model(torch.ones(3 - dist.get_rank(), 32, 8)) == 0).flatten(1).tolist()


def test_no_two_rows_share_a_dropout_mask(two):
    masks = [tuple(row) for rank in two.run(dropout_on_unequal_rows) for row in rank]
    assert len(set(masks)) == 5


def masks_of_two_programs(batch):
    """A reentrant checkpoint and gradient caching run a call without gradients, and then with them."""

    def drops(m, x):
        time_first = F.dropout((x * m.w).transpose(0, 1).contiguous())
        return F.dropout(time_first.transpose(0, 1).flatten(0, 1)).view(x.shape) + F.dropout(x[:, 0, 0])[:, None, None]

    model = pair(Lambda(drops, w=nn.Parameter(torch.ones(8))), batch=batch, strategy="ddp")[0]
    x = torch.ones(5 if batch == "global" else 3 - dist.get_rank(), 6, 8)
    with torch.no_grad():
        model(torch.ones(4, 6, 8))
        torch.manual_seed(0)
        first = model(x)
    torch.manual_seed(0)
    assert first.any() and torch.equal(first, model(x))


@pytest.mark.parametrize("batch", ["global", "local"])
def test_one_seed_gives_the_same_masks_whether_or_not_ranks_run_their_own_rows(batch, two):
    two.run(masks_of_two_programs, batch)


def a_mean_over_rows_of_two_lengths():
    """Each loss is given with what it is on the ranks' tokens, joined."""
    x = rows(8, 12)
    parts = [x[:5], x[5:, :10]]
    tokens, firsts = torch.cat([part.flatten(0, 1) for part in parts])[None], x[:, :1]
    for loss, joined in (
        (lambda m, x: m.f(x)[:, 0].mean(0).sum(), firsts),
        (lambda m, x: m.f(x).mean(), tokens),  # the bias's gradient depends on no row's values
        (lambda m, x: m.f(x).mean((0, 1)).square().sum(), tokens),
    ):
        compiled, plain = pair(Lambda(loss, f=nn.Linear(8, 8).double()), batch="local", strategy="fsdp")
        compiled(parts[dist.get_rank()]).backward()
        plain(joined).backward()
        assert_same_state(compiled, plain)
    counting = Lambda(lambda m, x: (m.f(x) / torch.ones(x.shape[:2]).sum()).square().sum(), f=nn.Linear(8, 8).double())
    with pytest.raises(autopar.UsageError, match="one length"):
        pair(counting, batch="local", strategy="fsdp")[0](parts[dist.get_rank()])


def test_a_mean_over_rows_of_unequal_length(two):
    two.run(a_mean_over_rows_of_two_lengths)


def returns_as_many_prototypes_as_rows():
    def both(m, x):
        return m.layer(x), F.normalize(m.layer.weight)

    compiled, x = pair(Lambda(both, layer=nn.Linear(4, 4)), batch="local")[0], torch.randn(2, 4)
    with pytest.raises(autopar.UsageError, match="for 8 rows one is .*4, 4"):
        compiled(x)
    compiled.function = lambda m, x: (y := m.layer(x), (y @ x.T).T)
    assert [y.shape for y in compiled(x)] == [(2, 4)] * 2


def test_an_output_that_is_only_as_long_as_the_batch_is_not_shared_out(two):
    two.run(returns_as_many_prototypes_as_rows)


def returns_rows_that_are_no_tensor():
    for name, pack in ("list", lambda y: y.argmax(1).tolist()), ("Normal", lambda y: torch.distributions.Normal(y, 1)):
        model = Lambda(lambda m, x: {"result": m.pack(m.layer(x))}, layer=nn.Linear(3, 3), pack=pack)
        with pytest.raises(autopar.UsageError, match=f"a {name} for all 4 rows"):
            pair(model, batch="local")[0](torch.randn(2, 3))
    model.pack = lambda y: (y, y.shape)
    with pytest.raises(autopar.UsageError, match="counts all 4 rows"):
        pair(model, batch="local")[0](torch.randn(2, 3))
    model.pack = lambda y: (y, y.size(1))
    assert pair(model, batch="local")[0](torch.randn(2, 3))["result"][1] == 3
    model.pack = lambda y: [y.sum(), y.mean(), y.amax(), y.amin()]
    assert len(pair(model, batch="local")[0](torch.randn(2, 3))["result"]) == 4
    model.pack = lambda y: (y,)
    compiled = pair(model, batch="local")[0]
    for count in (2, 3):
        compiled(torch.randn(count, 3))
    compiled.pack = lambda y: (y, len(y))
    for count in (3, 2):  # the second has the graph of an earlier program
        with pytest.raises(autopar.UsageError, match=f"counts all {2 * count} rows"):
            compiled(torch.randn(count, 3))


def test_an_object_with_all_ranks_rows_is_not_returned(two):
    two.run(returns_rows_that_are_no_tensor)


def keeps_and_slices(m, x):
    m.penalty = (h := m.a(x)).square().mean()
    return (y := m.b(h.tanh())), y[:, 0], h


def one_rank_runs_out():
    compiled, plain = pair(Lambda(keeps_and_slices, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), batch="local")
    x, rank, optimizer = torch.randn(6, 4), dist.get_rank(), torch.optim.SGD(compiled.parameters(), 0.0)
    with Join([compiled]):
        for rows in [x[rank : rank + 2], x[4:]][: 2 - rank]:
            optimizer.zero_grad()
            (compiled(rows)[1].sin().mean() + compiled.penalty).backward()
            optimizer.step()
    (plain(x[4:])[1].sin().mean() + plain.penalty).backward()
    assert_same_state(compiled, plain)
    with pytest.raises(autopar.UsageError, match="hooks, retains"), Join([compiled]):
        y, _, h = compiled(x)
        h.retain_grad()
        y.sum().backward()


def test_a_rank_that_has_run_out_follows_views_and_stored_tensors(two):
    two.run(one_rank_runs_out)


def extremes():
    def function(m, x):
        return (y := x @ m.weight).real.amax(0), y.imag.amin(0), y.abs().amax()

    model = Lambda(function, weight=nn.Parameter(torch.randn(8, 8, dtype=torch.complex128)))
    with mock.patch.object(Place, "shares_memory", False):
        compiled, plain = pair(model, strategy="fsdp")
        assert_same_step(compiled, plain, x := torch.randn(4, 8, dtype=torch.complex128))
        for row in (0, 3):
            spoilt = x.index_fill(0, torch.tensor(row), torch.nan)
            torch.testing.assert_close(compiled(spoilt), plain(spoilt), equal_nan=True)


def test_a_nan_on_one_rank_wins_a_maximum_and_complex_weights_train(two):
    two.run(extremes)
