"""Under `batch="local"` a stored tensor has all ranks' rows, and a returned one only this rank's."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.frontend.test_boundary import gradients, rows
from tests.models import Lambda
from tests.parity import SLOW_CHIPS


def stores_features(m, x):
    m.hidden = m.a(x)
    m.penalty = m.hidden.square().mean()
    return m.b(m.hidden)


def own_losses_on_what_is_stored():
    torch.manual_seed(0)
    plain = Lambda(stores_features, a=nn.Linear(8, 8), b=nn.Linear(8, 4))
    model = autopar.compile(copy.deepcopy(plain), backend="eager", hardware=SLOW_CHIPS, strategy="fsdp", batch="local")

    def loss(model, out, rank):
        return out.mean() + (model.hidden[3 * rank :][:3] * rows(rank, 3)).sum() + (1 + rank) * model.penalty

    rank = dist.get_rank()
    loss(model, model(rows()[3 * rank :][:3]), rank).backward()
    (sum(loss(plain, out, rank) for rank, out in enumerate(plain(rows()).split(3))) / 2).backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_the_ranks_own_losses_on_a_stored_tensor_are_averaged(two):
    two.run(own_losses_on_what_is_stored)


def stores_what_it_returns(m, x, resumes=False):
    hidden = m.a(x) + m.state.sum() if resumes else m.a(x)
    m.first, m.state = hidden[:, 0], hidden.detach()
    return hidden


def writes_to_its_own_rows():
    model = Lambda(stores_what_it_returns, a=nn.Linear(8, 8))
    model = autopar.compile(model, backend="eager", hardware=SLOW_CHIPS, strategy="fsdp", batch="local")
    model(x := rows(dist.get_rank(), 3)).mul_(2).sum().backward()
    model(x).mul_(2)
    with pytest.raises(autopar.UsageError, match="both returns and stores"):
        model.first.sum().backward()
    model(x)
    out = model(x, resumes=True)
    if dist.get_rank():
        out.detach()[0] = 0
    with pytest.raises(autopar.UsageError, match="both returns and stores"):
        model(x, resumes=True)
    with torch.inference_mode():
        assert torch.equal(model(x), model.state.chunk(2)[dist.get_rank()])


def test_a_stored_tensor_that_has_missed_a_write_to_the_returned_rows_is_refused(two):
    two.run(writes_to_its_own_rows)


def reads_after_a_write():
    options = {"backend": "eager", "hardware": SLOW_CHIPS, "strategy": "fsdp", "batch": "local"}
    model = autopar.compile(Lambda(stores_what_it_returns, a=nn.Linear(8, 8)), **options)
    x = rows(dist.get_rank(), 3)
    writes = (torch.Tensor.zero_, lambda y: y[0].mul_(2), lambda y: y.data.add_(1), torch.nn.ReLU(inplace=True))
    for write, mode in itertools.product(writes, (contextlib.nullcontext, torch.inference_mode)):
        with mode():
            out = model(x)
            row, kept = model.state[0], copy.deepcopy(model.state)
            assert type(kept) is type(out + 1) is torch.Tensor and repr(model.state) == repr(kept)
            write(out)
            assert model.state.detach().shape == (6, 8) and out.isfinite().all()
            for read in (model.state.sum, model.first.tolist, row.clone, functools.partial(torch.cat, [model.state])):
                with pytest.raises(autopar.UsageError, match="both returns and stores"):
                    read()
    out = model(x)
    model.state.zero_()
    with pytest.raises(autopar.UsageError, match="both returns and stores"):
        out.sum()

    def stores_its_loss(m, x):
        m.last = (loss := m.a(x).sum()).detach()
        return loss

    model = autopar.compile(Lambda(stores_its_loss, a=nn.Linear(8, 8)), **options)
    (loss := model(x).div_(4)).backward()
    assert model.last == loss


def test_reading_a_copy_that_has_missed_a_write_is_refused_and_a_scalar_is_no_copy(two):
    two.run(reads_after_a_write)


def writes_that_no_counter_here_shows():
    def stores_its_argument(m, x):
        m.first = x[:, 0]
        return m.a(x)

    def local(forward):
        options = {"backend": "eager", "hardware": SLOW_CHIPS, "strategy": "fsdp", "batch": "local"}
        return autopar.compile(Lambda(forward, a=nn.Linear(8, 8)), **options)

    refused = functools.partial(pytest.raises, autopar.UsageError, match="both returns and stores")
    model, x = local(stores_what_it_returns), rows(dist.get_rank(), 3)
    array = model(x).detach().numpy()
    assert model.state.isfinite().all()
    array[0] = 0
    with refused():
        model.state.sum()
    for is_read in (False, True):
        out, state = model(x), model.state
        if dist.get_rank():
            out.detach()[0] = 0
        elif is_read:
            state.sum()
        with refused() if is_read else contextlib.nullcontext():
            model(x)
        with refused():
            state.sum()
    model = local(stores_its_argument)
    for write in (torch.Tensor.neg_, lambda y: y.numpy().fill(1)):
        model(x)
        assert torch.equal(model.first.chunk(2)[dist.get_rank()], x[:, 0])
        with refused():
            model.first.zero_()
        write(x)
        with refused():
            model.first.sum()


def test_a_copy_misses_no_write_by_numpy_by_another_rank_or_to_an_argument(two):
    two.run(writes_that_no_counter_here_shows)
