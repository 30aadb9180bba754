"""A graph is never stale, and is not traced again for what it did not read."""

import collections
import contextvars
import dataclasses
import os
import threading
import types
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.compiler import call
from tests.models import Lambda, llama, text
from tests.parity import SLOW_CHIPS, assert_same_step, pair

X = torch.linspace(-2, 2, 12).view(3, 4)
SCALE, SQUASH, TABLE, FAR = 1.0, torch.tanh, {"scale": [1.0]}, torch.ones(4)
SETTINGS, CONTEXT, LOCAL = types.ModuleType("settings"), contextvars.ContextVar("scale", default=1.0), threading.local()
SETTINGS.scale = LOCAL.scale = REVERSAL = 1.0
CALLS = []


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float = 1.0


class Base(nn.Module):
    scale = 1.0

    def shift(self, x):
        return x + SCALE


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return x * 1

    @staticmethod
    def backward(_ctx, grad):
        return grad * -REVERSAL


def helper(x):
    return x * FAR * TABLE["scale"][0] * float(os.environ.get("AUTOPAR_TEST_SCALE", 1))


def settings():
    return SETTINGS


class Reading(Base):
    def __init__(self):
        super().__init__()
        self.linear, self.slots, self.unread = nn.Linear(4, 4), Slots(), 0
        self.deep = types.SimpleNamespace(scale=1.0)
        for _ in range(5):
            self.deep = types.SimpleNamespace(inner=self.deep)

    def shift(self, x):
        return super().shift(x)

    def forward(self, x):
        x = torch.stack([SQUASH(row) for row in Reversal.apply(self.linear(x))])
        deep = self.deep.inner.inner.inner.inner.inner
        factors = (self.scale, self.slots.scale, deep.scale, settings().scale, CONTEXT.get(), LOCAL.scale)
        return helper(self.shift(x)) * sum(factors) * getattr(self, "la" + "te".lower(), 1)


def patch_each(models, owner, name, value):
    for model in models:
        setattr(owner(model), name, value)


CHANGES = {
    "a global in super()": lambda patch, _: patch.setitem(globals(), "SCALE", 2.0),
    "a function in a comprehension": lambda patch, _: patch.setitem(globals(), "SQUASH", torch.sin),
    "a helper": lambda patch, _: patch.setitem(globals(), "helper", torch.cos),
    "a helper's container": lambda patch, _: patch.setitem(TABLE, "scale", [2.0]),
    "a helper's tensor": lambda patch, _: patch.setitem(globals(), "FAR", torch.arange(4.0)),
    "a global in backward": lambda patch, _: patch.setitem(globals(), "REVERSAL", 2.0),
    "a module's setting": lambda patch, _: patch.setattr(SETTINGS, "scale", 2.0),
    "a thread's setting": lambda patch, _: patch.setattr(LOCAL, "scale", 2.0),
    "the environment": lambda patch, _: patch.setenv("AUTOPAR_TEST_SCALE", "2"),
    "a class attribute": lambda patch, _: patch.setattr(Base, "scale", 2.0),
    "one that hides it": lambda patch, _: patch.setattr(Reading, "scale", 2.0, raising=False),
    "a base's method": lambda patch, _: patch.setattr(Base, "shift", lambda _, x: x - 1),
    "a layer's class": lambda patch, _: patch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight + m.bias),
    "a function of torch": lambda patch, _: patch.setattr(torch, "stack", lambda rows: torch.vstack(rows[::-1])),
    "a slot": lambda _, models: patch_each(models, lambda m: m.slots, "scale", 2.0),
    "a far object": lambda _, models: patch_each(models, lambda m: m.deep.inner.inner.inner.inner.inner, "scale", 2.0),
    "a computed name": lambda _, models: patch_each(models, lambda m: m, "late", 2.0),
    "a context variable": lambda *_: CONTEXT.set(2.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, monkeypatch):
    def run():
        models = pair(Reading())
        assert_same_step(*models, X)
        CHANGES[name](monkeypatch, models)
        assert_same_step(*models, X)

    contextvars.copy_context().run(run)


def test_a_hook_on_all_modules_is_followed():
    assert_same_step(*(models := pair(Reading())), X)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if type(m) is nn.Linear else y):
        assert_same_step(*models, X)
    assert_same_step(*models, X)


@pytest.fixture
def traces():
    with mock.patch.object(call, "trace", wraps=call.trace) as spy:
        yield spy


def test_what_was_not_read_needs_no_trace(traces):
    model, _ = pair(Reading())
    for step in range(3):
        model.unread, model.logged = step, torch.ones(step)
        CALLS.append(step)
        model(X)
    assert traces.call_count == 1


def test_hooks_collect_activations_from_one_trace(traces):
    def collect(model):
        seen, by_name = [], collections.defaultdict(list, linear=[])
        for step in range(3):
            with model.linear.register_forward_hook(
                lambda _m, _x, y: seen.append(y.detach()) or by_name["linear"].append(y)
            ):
                model(X + step)
        return seen, by_name["linear"]

    compiled, plain = pair(Reading())
    torch.testing.assert_close(collect(compiled), collect(plain))
    assert traces.call_count == 1


def counting(_m, x):
    CALLS[:] = [len(CALLS), sum(CALLS) + 1]
    return x * CALLS[-1]


def test_a_counter_far_from_the_model_counts_each_call_once():
    def run(model):
        CALLS[:] = []
        return [model(X) for _ in range(3)]

    torch.testing.assert_close(*map(run, pair(Lambda(lambda m, x: counting(m, x)))))


def test_a_branch_on_an_input_takes_each_side_with_one_trace(traces):
    models = pair(Lambda(lambda m, x: m.linear(x).tanh() if x.sum() > 1 else m.linear(x), linear=nn.Linear(4, 4)))
    for shift in (0, 1, -1, 2):
        assert_same_step(*models, X + shift)
    assert traces.call_count == 2


def test_rotary_frequencies_grow_and_are_reset():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    models = pair(llama(num_hidden_layers=1, max_position_embeddings=8, rope_parameters=rope, initializer_range=0.2))
    for length in (6, 12, 10, 6, 12):
        assert_same_step(*models, **text(2, length))


def test_entries_set_in_a_dict_argument_reach_the_caller():
    def forward(m, features):
        features["embedding"] = m.linear(features["x"])
        return features["embedding"].sum()

    given = [{"x": X}, {"x": X}]
    for model, features in zip(pair(Lambda(forward, linear=nn.Linear(4, 4))), given, strict=True):
        model(features)
    torch.testing.assert_close(*given)


def test_examples_leave_a_lazy_set_up_to_the_first_call():
    def forward(m, x):
        if not m.is_ready:
            m.rows, m.is_ready = len(x), True
        return m.a(x) / m.rows

    plain, model = (Lambda(forward, a=nn.Linear(4, 4), is_ready=False, rows=None) for _ in range(2))
    model.load_state_dict(plain.state_dict())
    autopar.plan(model, 1, example_args=torch.ones(2, 4), hardware=SLOW_CHIPS)
    compiled = autopar.compile(model, example_args=torch.ones(3, 4), backend="eager", hardware=SLOW_CHIPS)
    assert not compiled.is_ready
    for rows in (5, 3):
        torch.testing.assert_close(compiled(torch.ones(rows, 4)), plain(torch.ones(rows, 4)))


def test_a_flag_that_the_forward_pass_sets_is_set_again_after_a_reset():
    def forward(m, x):
        m.was_called = True
        return x * 2

    model = autopar.compile(Lambda(forward, was_called=False), backend="eager")
    for _ in range(3):
        model.was_called = False
        model(X)
        assert model.was_called
