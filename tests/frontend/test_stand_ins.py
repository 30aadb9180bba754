"""Where a symbol, a guess or a plain call stands in for what torch does: each model beside its plain twin."""

import contextlib
import numbers

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.frontend.data_dependent import guards
from tests.frontend.test_boundary import compare, gradients, net, rows
from tests.models import Lambda
from tests.parity import SLOW_CHIPS

SCALES = {7: 3.0}


def caught(n):
    try:
        return SCALES[n]
    except Exception:
        return 1.0


def suppressed(n):
    with contextlib.suppress(TypeError, KeyError):
        return SCALES[n]
    return 1.0


def by_class(n):
    return 2.0 if isinstance(n, numbers.Integral) and n > 6 else 1.0


def by_type(n):
    return 2.0 if type(n) is int and n > 6 else 1.0


def matched(n):
    match n:
        case int() if n > 6:
            return 2.0
    return 1.0


@pytest.mark.parametrize("scale", [caught, suppressed, by_class, by_type, matched])
def test_a_size_that_varies_is_an_int_to_the_model(scale):
    def script(model):
        with torch.no_grad():
            return [model(rows(0, count)) for count in (4, 5, 7)]

    compare(lambda m, x: m.a(x) * scale(x.size(0)), script)


def test_a_size_that_varies_stays_among_the_numbers_that_are_logged():
    def forward(m, x):
        return m.a(x), {k: v for k, v in {"tokens": x.numel(), "name": "a"}.items() if isinstance(v, int | float)}

    compare(forward, lambda model: [model(rows(0, count)) for count in (4, 5)])


def step(model):
    model(rows()).square().sum().backward()
    return gradients(model)


def with_side_loss(m, x):
    h = m.a(x)
    m.side = h.square().mean()
    return h.tanh()


def frozen_input(m, x):
    return m.b(checkpoint(m.a, x, use_reentrant=True))


def stored_loss(m, x):
    return m.b(checkpoint(with_side_loss, m, m.a(x), use_reentrant=True)) + m.side


def listed_result(m, x):
    h, (inner,) = checkpoint(lambda x: (m.a(x).tanh(), [m.a(x).sin()]), m.a(x), use_reentrant=True)
    return m.b(h * inner)


def nested(m, x):
    def outer(x):
        return checkpoint(with_side_loss, m, x, use_reentrant=True) * m.side

    return m.b(checkpoint(outer, m.a(x), use_reentrant=True))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("forward", [frozen_input, stored_loss, listed_result, nested])
def test_a_reentrant_checkpoint_records_only_what_torchs_does(forward):
    compare(forward, step)


def rounding():
    return saved_tensors_hooks(lambda x: (x * 4).round() / 4 if x.is_floating_point() and x.ndim else x, lambda x: x)


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, h: F.silu(h) * h.tanh(),
        lambda m, h: m.a.bias * (h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()),
        lambda m, h: F.cross_entropy(h, torch.arange(6)),
    ],
)
def test_hooks_on_saved_tensors_see_what_torch_saves(layer):
    def forward(m, x):
        with rounding():
            return layer(m, m.a(x))

    compare(forward, step)


def test_hooks_around_one_call_do_not_reach_the_next():
    def script(model):
        with rounding():
            model(rows())
        return step(model)

    compare(net, script)


class Averaging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, *given):
        return torch.stack([x for x in given if x is not None]).mean(0)


@pytest.mark.parametrize(
    ("finish", "compiles"),
    [(lambda a, b: (a, b), False), (lambda a, b: (a.tanh(), a + b), False), (lambda a, b: (a * b, a + b), True)],
)
def test_a_custom_backward_sees_which_results_have_no_gradient(finish, compiles):
    def script(model):
        model(rows())[0].sum().backward()
        return gradients(model)

    compare(lambda m, x: finish(*Averaging.apply(m.a(x))), script, compiles)


@pytest.mark.parametrize("is_weight", [lambda p: isinstance(p, nn.Parameter), lambda p: p.is_leaf])
def test_an_argument_that_is_a_parameter_is_another_kind_of_call(is_weight):
    weight = nn.Parameter(torch.ones(8))
    compare(
        lambda m, x, p: m.a(x) * p * (2 if is_weight(p) else 1),
        lambda model: [model(rows(), p) for p in (weight, weight * 1, weight)],
    )


def truncated(x):
    return nn.init.trunc_normal_(torch.empty_like(x), a=-1, b=1)


def rejected(x):
    noise = torch.randn_like(x)
    while (outside := noise.abs() > 1).any():
        noise = torch.where(outside, torch.randn_like(x), noise)
    return noise


@pytest.mark.parametrize("sample", [truncated, rejected])
def test_a_loop_that_never_ends_on_guesses_runs_plain(sample, monkeypatch):
    monkeypatch.setattr(guards, "MAX_GUESSES", 8)
    model = Lambda(lambda m, x: (m.a(x), sample(x)), a=nn.Linear(8, 8))
    model = autopar.compile(model, backend="eager", hardware=SLOW_CHIPS)
    first, second = (model(rows())[1] for _ in range(2))
    assert max(first.abs().max(), second.abs().max()) <= 1 and not torch.equal(first, second)
