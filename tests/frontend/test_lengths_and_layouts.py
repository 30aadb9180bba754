"""What a trace has found at one length, number or layout, and must not take to hold at another."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train
from tests.parity import SLOW_CHIPS, assert_same_step, pair


def scan(x, turn):
    state, found = x[:, 0], []
    for position in range(x.size(1)):
        found.append(state := turn(state + x[:, position], position).tanh())
    return found


def last_ten(x):
    return torch.stack(scan(x, lambda h, _: h)[-10:], 1)


def test_a_loop_whose_result_stops_following_its_length():
    def script(wrap):
        m = wrap(model(lambda m, x: last_ten(net(m, x)).mean(1)))
        return train(m, 3, draw=lambda step: [rows(step, 2, (12, 14, 8)[step], 8)])

    same(script)


def test_a_loop_follows_the_cpus_own_autocast():
    def weighed(x, weight):
        state = x[:, 0]
        for position in range(x.size(1)):
            state = (state @ weight + x[:, position]).softmax(-1)
        return state

    def script(wrap):
        with torch.autocast("cpu"):
            return wrap(model(lambda m, x: weighed(m.a(x), m.a.weight)))(rows(0, 2, 9, 8))

    same(script)


def dropped_when_long(x):
    state = 0
    for position in range(x.size(1)):
        state = F.dropout(state + x[:, position], 0.5 * (position == 15))
    return state


def test_backward_has_the_mask_of_a_loop_that_draws_only_when_long():
    m = compiled(model(lambda m, x: dropped_when_long(x * m.a.bias)))
    for length in (9, 10, 16):
        x = rows(0, 2, length, 8).requires_grad_()
        (y := m(x)).sum().backward()
        assert torch.equal(y == 0, x.grad[:, 0] == 0)
    assert (y == 0).any()


def rescaled_when_long(x):
    state = 0
    for position in range(x.size(1)):
        state = (state + x[:, position]).tanh()
        if position % 16 == 15:
            state = state / state.abs().max()
    return state


def normalized_by_rows_when_long(x):
    state = 0
    for position in range(x.size(1)):
        state = (state + x[:, position]).softmax(0 if position == 15 else 1)
    return state


def splits_rows(loop):
    models = pair(model(lambda m, x: loop(net(m, x))), strategy="ddp")
    for length in (9, 10, 18):
        assert_same_step(*models, rows(length, 4, length, 8))


@pytest.mark.parametrize("loop", [rescaled_when_long, normalized_by_rows_when_long])
def test_a_loop_that_mixes_its_rows_only_when_long(two, loop):
    two.run(splits_rows, loop)


def averaged_updates(x, weight, rate):
    state = x[:, 0]
    for position in range(x.size(1)):
        state = torch.addmm(x[:, position], state, weight, alpha=rate(x)).tanh()
    return state


@pytest.mark.parametrize(("rate", "is_rolled"), [(lambda x: 0.25, True), (lambda x: 1 / len(x), False)])
def test_a_loop_is_not_split_if_a_matmul_is_scaled_by_its_rows(rate, is_rolled):
    m = model(lambda m, x: averaged_updates(m.a(x), m.a.weight, rate))
    plan = autopar.plan(m, 2, example_args=rows(0, 4, 9, 8), hardware=SLOW_CHIPS, strategy="ddp")
    assert bool(plan.plain) == is_rolled


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_a_number_of_numpys_keeps_its_type(dtype):
    def largest(x):
        return np.abs(x.detach().numpy()).astype(dtype).max()

    same(lambda wrap: train(wrap(model(lambda m, x: (net(m, x), torch.tensor(largest(x)))))))


def test_an_attribute_of_an_input_at_changing_lengths():
    def tagged(step):
        x = rows(step, 4 + 2 * step, 8)
        x.scale = 1.0 + step
        return [x]

    same(lambda wrap: train(wrap(model(lambda m, x: net(m, x) * x.scale)), 4, draw=tagged), compiles=False)


@pytest.mark.parametrize("use", [lambda s: s**2, lambda s: s**3, lambda s: s % 0.5])
def test_a_number_of_either_sign(use):
    def script(wrap):
        m = wrap(model(lambda m, x: net(m, x) * use(x.mean().item())))
        return train(m, draw=lambda step: [rows(step) + (1, -1, -2)[step]])

    same(script)


def test_batch_norm_keeps_channels_last():
    def forward(m, x):
        y = m.norm(x.contiguous(memory_format=torch.channels_last))
        return y, y.flatten(1).mul_(2)

    same(lambda wrap: train(wrap(model(forward, norm=nn.BatchNorm2d(3))), 1, draw=lambda _: [rows(0, 2, 3, 4, 4)]))
