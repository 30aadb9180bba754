"""The compiled model has a class and an identity of its own. A script must not be able to tell."""

import copy
import functools
import pickle
import types
from unittest import mock

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import autopar
from tests.frontend.test_reach import model, net, rows, same, train


def parametrized_later(wrap):
    return train(wrap(nn.Linear(8, 4)), 2, lambda m, step: step and parametrizations.weight_norm(m))


def parametrization_removed(wrap):
    m = wrap(parametrizations.weight_norm(nn.Linear(8, 4)))
    return train(m, 2, lambda m, step: step and parametrize.remove_parametrizations(m, "weight"))


def class_that_is_mixed_in(wrap):
    class Doubled:
        def forward(self, x):
            return 2 * super().forward(x)

    def mix(m, _step):
        m.__class__ = type("Mixed", (Doubled, type(m)), {})

    return train(wrap(nn.Linear(8, 4)), 2, lambda m, step: step and mix(m, step))


def model_that_is_a_key(wrap):
    m = wrap(model(lambda m, x: net(m, x) * m.scales.get(m, 1.0)))
    m.scales = dict.fromkeys(m.modules(), 2.0)
    return train(m, 1)


def forward_that_is_patched_for_a_while(wrap):
    with mock.patch.object(m := wrap(model(net)), "forward", m.a):
        first = train(m, 1)
    return first, train(m, 1)


@pytest.mark.parametrize(
    "script",
    [
        parametrized_later,
        parametrization_removed,
        class_that_is_mixed_in,
        model_that_is_a_key,
        forward_that_is_patched_for_a_while,
    ],
)
def test_a_script_agrees_with_its_twin(script):
    same(script)


class Recursive(nn.Linear):
    def forward(self, x, depth=2):
        return self(super().forward(x), depth - 1) if depth else x


def test_a_model_that_calls_itself_goes_through_a_later_wrapper():
    def script(wrap):
        inner = (m := wrap(Recursive(8, 8))).forward
        m.forward = lambda *args: 2 * inner(*args)
        return train(m, 1)

    same(script, compiles=False)


def test_a_model_may_call_a_compiled_one():
    def script(wrap):
        teacher = wrap(model(net))
        return train(wrap(model(lambda m, x: net(m, x) - teacher(x).detach())), 2)

    same(script, compiles=False)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def encode(self, x, teacher=None):
        return self.a(x) + (teacher is self)

    def forward(self, x, teacher=None):
        return self.encode(x, teacher).tanh()


def doubled(m, x):
    return 2 * m.a(x)


def test_a_method_is_wrapped_on_the_instance():
    def script(wrap):
        m = wrap(Encoder())
        m.encode = functools.partial(lambda old, *args: 2 * old(*args), m.encode)
        return m.encode(rows(0))

    same(script)


def test_a_model_is_passed_itself():
    same(lambda wrap: ((m := wrap(Encoder())).encode(rows(0), m), m(rows(0), teacher=m)))


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_the_scripts_forward(copier):
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # Dynamo then patches nn.Module's `__setstate__`

    def script(wrap):
        m = wrap(Encoder())
        m.forward = functools.partial(doubled, m)
        (other := copier(m)).a.bias.data.add_(1)
        return m(rows(0)), other(rows(0))

    same(script, compiles=False)


def in_mixed_precision(m):
    """As `Accelerator.prepare` wraps a method."""
    m._original_forward = m.forward
    m.forward = types.MethodType(torch.autocast("cpu", torch.bfloat16)(m.forward.__func__), m)
    return m


@pytest.mark.parametrize("is_original", [False, True])
def test_a_copy_runs_a_wrapped_method_on_its_own_weights(is_original):
    compiled = in_mixed_precision(autopar.compile(plain := Encoder(), backend="eager"))
    (other := copy.deepcopy(plain if is_original else compiled)).a.weight.data.zero_()
    wanted = other.a.bias.tanh().expand(4, 8)
    torch.testing.assert_close(other._original_forward(torch.ones(4, 8)), wanted)
    torch.testing.assert_close(other(torch.ones(4, 8)), wanted if is_original else wanted.bfloat16())
    assert compiled.plan is None and (is_original or other.plan)


def test_a_model_stays_compiled_when_accelerate_unwraps_it():
    m = in_mixed_precision(autopar.compile(Encoder(), backend="eager"))
    assert accelerate.utils.extract_model_from_parallel(m, keep_fp32_wrapper=False)(rows(0)).dtype == torch.float32
    assert m.plan


def test_a_script_sheds_a_decorator_of_forward():
    class Frozen(nn.Linear):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    m = autopar.compile(Frozen(8, 4), backend="eager")
    assert not m(rows(0)).requires_grad
    assert m.forward.__wrapped__(m, rows(0)).requires_grad
    m.forward = types.MethodType(Frozen.forward.__wrapped__, m)
    assert m(rows(0)).requires_grad


def test_the_model_asks_for_a_parameters_exact_class():
    class Scaled(nn.Parameter):
        pass

    def script(wrap):
        m = model(lambda m, x: net(m, x) * (1 if type(m.a.weight) is nn.Parameter else 2))
        m.a.weight = Scaled(m.a.weight.data)
        return train(wrap(m), 1)

    same(script, compiles=False)
