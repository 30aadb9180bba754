"""An output from which others are computed gets its whole gradient."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import autopar
from tests.frontend.test_idioms import model_of, rows
from tests.parity import assert_same_state, pair


def layered(m, x):
    first = m.a(x).tanh()
    second = F.dropout(m.a(first) + first, m.rate).sin()
    return m.b(second) + first[:, :4], second, first


def hooked(outputs):
    outputs[1].register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    outputs[2].register_hook(lambda grad: -2 * grad)
    (outputs[0].square().sum() + outputs[1].sum()).backward()


def retained(outputs):
    outputs[2].retain_grad()
    sum(x.square().sum() for x in outputs).backward()
    return outputs[2].grad


def asked_for(outputs):
    loss = outputs[0].square().sum() + outputs[2].sum()
    found = torch.autograd.grad(loss, outputs[1:], retain_graph=True)
    loss.backward()
    return found


def intermediates():
    models = pair(model_of(layered, rate=0.0))
    for use, count in itertools.product((hooked, retained, asked_for), (6, 10)):
        x = rows(count, 8)
        torch.testing.assert_close(*(use(model(x)) for model in models))
        assert_same_state(*models)
    assert models[0].plan is not None


def test_an_output_that_is_an_intermediate_has_its_whole_gradient(two):
    intermediates()
    two.run(intermediates)


def test_an_intermediate_inside_a_gated_activation():
    models, x = pair(model_of(lambda m, x: (m.b((gate := F.silu(m.a(x))) * m.a(x.flip(0))), gate))), rows()
    for model in models:
        logits, gate = model(x)
        gate.register_hook(lambda grad: grad / 10)
        logits.sum().backward()
    assert_same_state(*models)


def intermediate_before_dropout():
    def forward(m, x):
        return F.dropout(h := m.a(x), 0.5), h

    model = pair(model_of(forward))[0]
    for count in (6, 8, 10):
        dropped, h = model(rows(count, 8))
        h.retain_grad()
        dropped.sum().backward()
        torch.testing.assert_close(h.grad, 2 * (dropped != 0).double())
        assert not torch.equal(*(dropped != 0).chunk(2))


def test_an_intermediate_gets_the_programs_own_dropout(two):
    two.run(intermediate_before_dropout)


def test_an_intermediate_inside_a_plain_function_is_refused():
    def forward(m, x):
        return m.b(h := m.a(x) * float(x.numpy().max())), h

    logits, h = pair(model_of(forward))[0](rows())
    h.retain_grad()
    with pytest.raises(autopar.UsageError, match="retain_grad"):
        logits.sum().backward()
