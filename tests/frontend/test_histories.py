"""Where a call meets what autograd knows beyond it: its inputs' histories, later calls, and further backward passes."""

import math
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, grad

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train
from tests.parity import SLOW_CHIPS, loss_of


def with_gradients(m, out):
    loss_of(out).backward()
    return out, [p.grad for p in m.parameters()], m.state_dict()


def forces(m, positions, edges):
    energy = net(m, positions).sum() + net(m, edges).square().sum()
    return energy + grad(energy, positions, retain_graph=True)[0]


def timed_forces(m, positions, edges):
    energy = net(m, positions).sum() + net(m, edges).square().sum()
    return (energy + grad(energy, positions, retain_graph=True)[0]) * (time.time() > 0)


@pytest.mark.parametrize("forward", [forces, timed_forces])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_an_inner_gradient_follows_the_history_of_the_other_inputs(forward, is_leaf):
    def script(wrap):
        m, found = wrap(model(forward)), []
        for edges_of in (lambda x: rows(1).requires_grad_() * 2, lambda x: x - x.roll(1, 0), lambda x: x):
            x = rows(0).requires_grad_() if is_leaf else rows(0).requires_grad_() * 2
            found.append(with_gradients(m, m(x, edges_of(x))))
        return found

    same(script)


def test_an_inner_gradient_of_a_weight_goes_on_into_an_earlier_call():
    def adapt(m, x, state):
        state = m.a(x + state).tanh()
        (update,) = grad(state.square().mean(), m.a.weight, retain_graph=True)
        return m.b(F.linear(x, m.a.weight - update)), state

    def script(wrap):
        m = wrap(model(adapt))
        return with_gradients(m, m(rows(0), m(rows(1), rows(2).requires_grad_())[1]))

    same(script)


def test_an_input_retains_an_inner_gradient_too():
    def script(wrap):
        m, x = wrap(model(forces)), rows(0).requires_grad_() * 2
        x.retain_grad()
        return with_gradients(m, m(x, rows(1))), x.grad

    same(script, compiles=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_gradient_that_torchscript_takes_is_differentiated_again():
    @torch.jit.script
    def slope(y, x):
        found = torch.autograd.grad([y], [x], create_graph=True)[0]
        assert found is not None
        return found

    def script(wrap):
        m = wrap(model(lambda m, x: m.b(slope((F.silu(m.a(x)) * x).sum(), x))))
        return with_gradients(m, m(rows(0).requires_grad_()))

    same(script, compiles=False)


def test_a_hook_on_several_gradients_runs():
    def script(wrap):
        def forward(m, x):
            y = m.b(hidden := m.a(x))
            torch.autograd.graph.register_multi_grad_hook([hidden, y], seen.append)
            return y

        seen = []
        return train(wrap(model(forward)), 2), seen

    same(script, compiles=False)


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g * ctx.scale, None


def reversal(m, x):
    return m.b(Scaled.apply(m.a(x), m.u.add_(1)))


def power_iteration(m, x):
    weight = m.a.weight
    m.u.data = F.normalize(weight.data @ m.u.data, dim=0)
    return m.b(F.linear(x, weight / m.u.dot(weight.sum(1))))


def moving_codebook(m, x):
    m.u.data.add_(x.mean(0))
    return m.b(m.a(x) * m.u)


def cloned_codebook(m, x):
    m.u.data.add_(x.mean(0))
    return m.b(Scaled.apply(m.norm(m.a(x)) * m.u.clone(), 2))


@pytest.mark.parametrize("forward", [reversal, power_iteration, moving_codebook, cloned_codebook])
def test_two_calls_write_a_buffer_before_their_backward_reads_it(forward):
    def script(wrap):
        m = model(forward, norm=nn.BatchNorm1d(8))
        m.register_buffer("u", rows(9, 8))
        m = wrap(m)
        return with_gradients(m, m(rows(0)) * m(rows(1)))

    same(script, compiles=forward is cloned_codebook)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_recomputation_reads_the_mask_that_forward_had(dtype):
    def step(wrap):
        torch.manual_seed(0)
        m = model(lambda m, x: m.b(F.linear(x, m.a.weight * m.mask.float()).tanh()))
        m.register_buffer("mask", (rows(1, 8, 8) > 0).to(dtype))
        out = (m := wrap(m))(rows(0))
        m.mask.data.logical_not_()
        return with_gradients(m, out)

    ours = step(lambda m: autopar.compile(m, backend="eager", hardware=SLOW_CHIPS, recompute="full"))
    torch.testing.assert_close(ours, step(lambda m: m))


def test_a_weight_behind_a_custom_backward_that_returns_none_gets_no_gradient():
    class Stopped(Function):
        @staticmethod
        def forward(ctx, x, scale):
            return x * scale

        @staticmethod
        def backward(ctx, g):
            return None, g.sum(0)

    def script(wrap):
        m = wrap(model(lambda m, x: (Stopped.apply(m.b(x), m.a.bias[:4]), m.b(x))))
        return with_gradients(m, m(rows(0))[0])

    same(script)


def test_each_backward_pass_draws_anew_and_keeps_the_masks_of_forward():
    def forward(m, x):
        (noisy := m.a.weight * 1).register_hook(lambda g: g + torch.randn_like(g))
        return noisy.sum() + F.dropout(m.b.weight).sum()

    m = compiled(model(forward))
    out = m(rows(0))
    first, second = (grad(out, [m.a.weight, m.b.weight], retain_graph=True) for _ in range(2))
    assert m.plan and (first[0] != second[0]).all() and torch.equal(first[1], second[1])


def test_a_caught_division_by_a_number_that_turns_zero():
    def forward(m, x):
        try:
            scale = 1 / x.relu().sum().item()
        except ZeroDivisionError:
            scale = math.pi
        return net(m, x) * scale

    same(lambda wrap: train(wrap(model(forward)), 4, draw=lambda step: [-rows(2).abs() if step == 2 else rows(step)]))
