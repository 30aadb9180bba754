"""Outputs that share memory with each other, with an argument, or with the model's own tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.passes import traced
from tests.frontend.test_boundary import compare, gradients, net, rows, stepped_through
from tests.models import Lambda
from tests.parity import SLOW_CHIPS, whole


def test_an_output_that_is_a_view_of_another_shares_its_memory_and_its_gradient():
    def forward(m, x):
        out = net(m, x).view(-1, 2, 2)
        return out, out[:, 0], out.chunk(2, -1)[1].detach()

    def script(model):
        found = []
        for count in (6, 4, 5, 7):
            out, first, last = model(rows(count, count))
            first *= 3
            (out.square().sum() + first.sum()).backward()
            found += [out, last]
        return found, gradients(model)

    compare(forward, script)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x):
    (view := x[:]).register_hook(torch.neg)
    return view[1:]


@pytest.mark.parametrize("view", [Reversal.apply, hooked])
def test_a_view_keeps_a_backward_of_its_own(view):
    def script(model):
        out, other = model(rows())
        (out.square().sum() + other.sum()).backward()
        return gradients(model)

    compare(lambda m, x: (out := net(m, x), view(out)), script)


def pooled(m, x):
    first = (hidden := m.a(x).view(-1, 2, 4))[:, 0]
    return hidden, first, m.b(first.repeat(1, 2))


def hooked_on_the_way(m, x):
    return (out := net(m, x)), hooked(out), out.sin()


def views_with_gradients_of_their_own(forward):
    def script(model):
        found = []
        for count in (6, 4, 8):
            base, view, other = model(rows(count, count))
            if forward is pooled:
                view.retain_grad()
            (base.sum() + view.sum() + other.square().sum()).backward()
            found.append(view.grad if forward is pooled else None)
            base.detach().clamp_(min=0)
            view.detach().add_(1)
            found += [base, view]
        return found, gradients(model)

    large, traced.LARGE_OUTPUT = traced.LARGE_OUTPUT, 0
    try:
        compare(forward, lambda model: torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, script(model)))
    finally:
        traced.LARGE_OUTPUT = large


@pytest.mark.parametrize("forward", [pooled, hooked_on_the_way])
def test_a_view_that_is_hooked_or_computed_from_shares_its_memory(two, forward):
    views_with_gradients_of_their_own(forward)
    two.run(views_with_gradients_of_their_own, forward)


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_such_a_view_or_its_base_is_differentiated_only_through_that_one(written):
    def script(model, used=written):
        outputs = model(rows())
        outputs[written].mul_(3)
        (outputs[used].square().sum() + outputs[2].sum()).backward()
        return outputs, gradients(model)

    compare(pooled, script)
    with pytest.raises(autopar.UsageError, match="differentiates another that shares its memory"):
        compare(pooled, lambda model: script(model, 1 - written))


def views_of_state():
    def forward(m, x):
        m.prototypes = m.b.weight.detach()
        return net(m, x) + m.memory[:6], m.memory[:6], m.a.weight.t()

    def script(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            out, memory, weight = model(rows(step))
            (out.square().mean() + weight[0].sum()).backward()
            optimizer.step()
            memory[step] = 1
            weight.data.clamp_(-0.2, 0.2)
        return out, whole(model.prototypes), whole(model.a.weight), gradients(model)

    compare(forward, script, memory=torch.zeros(8, 4))


def test_a_view_of_a_weight_or_a_buffer_stays_one(two):
    views_of_state()
    two.run(views_of_state)


def test_outputs_that_overlap_share_their_memory():
    def forward(m, x):
        out = net(m, x)
        return out[:, :3], out[:, 1:]

    def script(model):
        found = []
        for count in (6, 4, 5, 7):
            first, second = model(rows(count, count))
            first *= 3
            found.append(stepped_through(model, second))
        return found

    compare(forward, script)


def test_outputs_that_do_not_overlap_do_not_keep_their_base():
    model = Lambda(lambda m, x: m.a(x).view(-1, 2, 4).unbind(1), a=nn.Linear(8, 8))
    first, second = autopar.compile(model, backend="eager", hardware=SLOW_CHIPS)(rows())
    assert first._base is None and second._base is None


def with_views(m, batch):
    out = net(m, batch["x"])
    wide = m.a(batch["x"][:, None].expand(-1, 3, -1))
    return out, out.view(len(out), 2, 2)[:, 0], batch, batch["x"][:, 2:], wide[:, 1:], wide[:, :-1]


def views_on_ranks(batch):
    torch.manual_seed(0)
    plain = Lambda(with_views, a=nn.Linear(8, 8), b=nn.Linear(8, 4))
    model = autopar.compile(copy.deepcopy(plain), backend="eager", hardware=SLOW_CHIPS, strategy="fsdp", batch=batch)
    own = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3) if batch == "local" else slice(None)

    def script(model, x):
        out, first, returned, last, later, earlier = model(given := {"x": x})
        assert returned is given and last.data_ptr() == x[:, 2:].data_ptr()
        first *= 3
        later *= 2
        (out.square().mean() + earlier.square().mean()).backward()
        return out, gradients(model)

    large, traced.LARGE_OUTPUT = traced.LARGE_OUTPUT, 0
    try:
        ours, (out, wanted) = script(model, rows()[own].clone()), script(plain, rows())
    finally:
        traced.LARGE_OUTPUT = large
    torch.testing.assert_close((ours[0].tolist(), ours[1]), (out[own].tolist(), wanted), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch", ["local", "global"])
def test_views_and_containers_of_a_ranks_own_rows_and_of_an_output_that_stays_split(two, batch):
    two.run(views_on_ranks, batch)
