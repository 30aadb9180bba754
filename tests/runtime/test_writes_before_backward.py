"""Writes between a call and its backward pass that autograd does not count."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from autopar.runtime.parameters.fingerprints import differs, fingerprint
from tests.frontend.test_boundary import compare, gradients, net, rows
from tests.parity import SLOW_CHIPS


def test_an_argument_that_backward_recomputes_from_may_be_refilled():
    def script(model):
        array, total = np.zeros((6, 8), np.float32), 0
        for step in range(3):
            array[:] = rows(step).numpy()
            total = total + model(torch.from_numpy(array)).square().sum()
        total.backward()
        return gradients(model)

    compare(lambda m, x: net(m, (x - 0.5) / 2), script, options={"recompute": "full"})


def decaying(m, x):
    m.b.weight.data.mul_(0.9)
    return net(m, x)


def clamping(m, x):
    m.b.weight.data.clamp_(-0.1, 0.1)
    return net(m, x)


def rebind(model, _x, _out):
    model.b.weight.data = model.b.weight.data * 2


UNSEEN_WRITES = {
    "a weight": (net, lambda model, x, out: model.b.weight.data.mul_(2), None),
    "an input": (net, lambda model, x, out: x.data.mul_(2), None),
    "an output that backward does not read": (net, lambda model, x, out: out.data.mul_(2), None),
    "a clamp in a second call": (clamping, lambda model, x, out: model(x), None),
    "a weight's memory": (net, rebind, "a weight has changed"),
    "an output": (lambda m, x: net(m, x).tanh(), lambda model, x, out: out.data.mul_(0.5), "output 0 has changed"),
    "an output, to the same sum": (
        lambda m, x: (net(m, x) > 0).float().add(net(m, x) * 0).relu(),
        lambda model, x, out: out.data.copy_(out.data.roll(1)),
        "output 0 has changed",
    ),
    "a written weight": (clamping, lambda model, x, out: model.b.weight.data.mul_(2), "b.weight has changed"),
    "a decay in a second call": (decaying, lambda model, x, out: model(x), "b.weight has changed"),
}


@pytest.mark.parametrize("name", UNSEEN_WRITES)
def test_a_write_through_data_before_backward_gives_torchs_gradient_or_raises(name):
    forward, write, error = UNSEEN_WRITES[name]

    def script(model):
        write(model, x := rows(), out := model(x))
        out.square().sum().backward()
        return gradients(model)

    with pytest.raises(autopar.UsageError, match=error) if error else contextlib.nullcontext():
        compare(forward, script)


ALIASES = [
    None,
    lambda x: x.detach().numpy(),
    lambda x: x[1].data,
    lambda x: torch.t(x).data,
    lambda x: np.asarray(x.view(-1).detach()),
    lambda x: torch.from_dlpack(x.T.detach()),
]


@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_through_an_alias_of_a_weight_that_backward_recomputes_from_is_refused(alias):
    def script(model):
        held = None if alias else model.a.weight.data
        loss = model(rows()).square().sum()
        (alias(model.a.weight) if alias else held)[0] *= -1
        loss.backward()

    with pytest.raises(autopar.UsageError, match="weight has changed"):
        compare(net, script, options={"recompute": "full"})


def test_a_trace_knows_data_while_another_backward_pass_is_due():
    def script(model):
        loss = model(rows()).square().sum() + model(rows(1, 4)).sum()
        loss.backward()
        return gradients(model)

    compare(lambda m, x: net(m, x) * net(m, x).data, script)


def hooked(m, x):
    (hidden := m.a(x)).register_hook(lambda grad: grad * (m.scale * 2))
    return m.b(hidden + m.scale * 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    ("forward", "recompute", "error"),
    [
        (hooked, "auto", None),
        (hooked, "full", "scale has changed between"),
        (lambda m, x: Reversed.apply(net(m, x), m.scale), "auto", "modified by an inplace operation"),
    ],
)
def test_a_hook_reads_a_tensor_as_it_is_in_backward(forward, recompute, error):
    def script(model):
        model.scale = scale = torch.ones(())
        out = model(rows())
        scale.fill_(3)
        out.square().sum().backward()
        return gradients(model)

    with pytest.raises(Exception, match=error) if error else contextlib.nullcontext():
        compare(forward, script, options={"recompute": recompute}, scale=torch.ones(()))


def test_a_tensor_that_a_hook_has_collected_may_change_before_backward():
    def script(model):
        seen = []
        for layer in (model.a, model.b):
            layer.register_forward_hook(lambda _, args, out: seen.extend([out, out.detach()]))
        loss = model(rows()).sum()
        for x in seen:
            x.mul_(2)
        (loss + seen[0].square().sum()).backward()
        return seen, gradients(model)

    compare(net, script)


def test_a_fingerprint_shows_what_a_sum_would_not():
    x = torch.eye(128).log()
    changed = (x.roll(1, 0), x.clamp(max=-1e-30), x[1:])
    assert [bool(differs(y, fingerprint(x))) for y in (x.t(), *changed)] == [False, True, True, True]


def changes_weights_before_backward():
    layers = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2))
    options = {"backend": "eager", "hardware": SLOW_CHIPS, "strategy": "ddp", "recompute": "full"}
    model = autopar.compile(nn.Sequential(*layers), **options)
    loss = model(rows()).square().sum()
    model[0][0].weight.data.clamp_(-9, 9)
    loss.backward(retain_graph=True)
    model[0][0].weight.data.mul_(2)
    with pytest.raises(autopar.UsageError, match="a weight has changed through `.data`"):
        loss.backward()
    held = model[0][0].weight.data
    loss = model(rows()).square().sum()
    held[0].neg_()
    with pytest.raises(autopar.UsageError, match="weight has changed"):
        loss.backward()
    loss = model(x := rows()).square().sum()
    x.numpy()[:] *= 2
    with pytest.raises(autopar.UsageError, match="input has changed between a call and its backward pass"):
        loss.backward()


def test_a_write_through_data_to_a_weight_that_backward_recomputes_from_is_refused(two):
    changes_weights_before_backward()
    two.run(changes_weights_before_backward)
