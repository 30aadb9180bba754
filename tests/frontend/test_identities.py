"""A trace gets stand-ins: fakes for tensors, copies for containers and symbols for numbers. The model must not tell."""

import argparse
import functools
import json
import operator
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.frontend.test_reach import compiled, model, net, rows, same, train

EMPTY, DEFAULTS = torch.zeros(6, 4), {"scale": 2.0}


class Box:
    __match_args__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


class Beta:
    __match_args__ = ("value",)
    value = 1.0


@pytest.mark.parametrize(
    ("is_new", "key", "contexts"),
    [
        (lambda old, x: old != id(x), id, [rows(7), rows(8)]),
        (lambda old, x: old != id(x), id, [{"x": rows(7)}, {"x": rows(8)}]),
        (lambda old, x: old is None or old() is not x, weakref.ref, [rows(7), rows(8)]),
    ],
)
def test_a_model_knows_an_argument_again(is_new, key, contexts):
    def forward(m, x, context):
        if is_new(m.key, context):
            m.key, m.cached = key(context), net(m, x).detach()
        return net(m, x) * m.cached

    same(lambda wrap: train(wrap(model(forward, key=None)), 4, draw=lambda i: [rows(i), contexts[i // 2]]), False)


def test_a_memoized_function_knows_an_argument_again():
    def script(wrap):
        mean, context = functools.cache(lambda x: x.mean()), rows(7)
        m = wrap(model(lambda m, x, context: net(m, x) * mean(context)))
        return train(m, 2, lambda *_: context.add_(1), draw=lambda step: [rows(step), context])

    same(script, compiles=False)


def with_default(m, x, other=EMPTY):
    return net(m, x) * (1 if other is EMPTY else 3)


@pytest.mark.parametrize(
    ("forward", "draw"),
    [
        (lambda m, x: net(m, x) * m.weights.get(x, 1), lambda m: [next(iter(m.weights))]),
        (lambda m, *views: sum(net(m, x) for x in dict.fromkeys(views)), lambda m: [rows(0)] * 2),
        (lambda m, a, b: net(m, a["x"]) * (1 + (a is b)), lambda m: [{"x": rows(0)}] * 2),
        (lambda m, a, b: net(m, a[0]) * (1 + (a is b)), lambda m: [(rows(0),)] * 2),
        (lambda m, x, options: net(m, x) * (1 + (options is DEFAULTS)), lambda m: [rows(0), DEFAULTS]),
        (with_default, lambda m: [rows(0), EMPTY]),
        (with_default, lambda m: [rows(0)]),
    ],
)
def test_an_argument_keeps_its_identity(forward, draw):
    same(lambda wrap: train(m := wrap(model(forward, weights={rows(0): 3})), 2, draw=lambda _: draw(m)), False)


def test_a_namespace_that_is_held_and_passed_is_one_object():
    def forward(m, x, settings):
        m.settings.scale *= 2
        return net(m, x) * settings.scale

    def script(wrap):
        m = wrap(model(forward, settings=argparse.Namespace(scale=1.0)))
        return train(m, draw=lambda step: [rows(step), m.settings])

    same(script)


def test_what_is_passed_stored_and_returned_stays_one_object():
    def forward(m, batch):
        record, outputs = {"rows": 6}, [net(m, batch.inner["x"])]
        m.history.append(record)
        m.batch, m.box = batch, Box(outputs)
        return outputs, record, batch.inner

    m = compiled(model(forward, history=[]))
    for step in range(2):
        outputs, record, inner = m(batch := Box({"x": rows(step)}))
        assert m.batch is batch and inner is batch.inner and m.box.inner is outputs and m.history[step] is record
    assert m.plan


def by_pattern(box):
    match box:
        case Box(Beta(value)):
            return value


@pytest.mark.parametrize(
    ("read", "outer", "inner"),
    [
        (operator.attrgetter("inner.value"), Box, Beta),
        (operator.attrgetter("inner.value"), types.SimpleNamespace, lambda: types.ModuleType("settings")),
        (by_pattern, Box, Beta),
        (lambda box: float("{0.inner.value}".format(box)), Box, Beta),  # noqa: UP030, UP032
        (lambda box: float(len(repr(box))), types.SimpleNamespace, argparse.Namespace),
    ],
)
def test_a_setting_that_no_code_names_is_compared(read, outer, inner):
    def script(wrap):
        m = model(lambda m, x: net(m, x) * m.read(m.box), read=read, box=outer(inner=inner()))
        return train(wrap(m), 2, lambda m, step: setattr(m.box.inner, "value", 10.0**step))

    same(script)


def test_a_later_import_is_seen(monkeypatch):
    m = compiled(model(lambda m, x: net(m, x) * (1 + ("some.tracker" in sys.modules))))
    before = m(rows(0))
    monkeypatch.setitem(sys.modules, "some.tracker", types.ModuleType("some.tracker"))
    torch.testing.assert_close(m(rows(0)), 2 * before)


def test_an_array_follows_the_buffer_whose_memory_it_shares():
    def script(wrap):
        m = model(lambda m, x: net(m, x) * m.count.add_(1).numel() * float(m.array[0]), count=nn.Buffer(torch.ones(1)))
        m.array = m.count.numpy()
        return train(wrap(m), 2)

    same(script, compiles=False)


dispatched = functools.singledispatch(lambda _: 1)
dispatched.register(float, lambda _: 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda number: 1 + hasattr(number, "real") + 2 * hasattr(number, "node"),
        lambda number: len(json.dumps([round(number)], default=str) + json.dumps([number / number], default=str)),
        lambda number: ord(np.array([number, 1]).dtype.kind),
        lambda number: dispatched(number),
        lambda number: tree_map_only(float, lambda x: 3 * x, [number])[0],
    ],
)
def test_a_symbol_passes_for_a_number(use):
    same(lambda wrap: train(wrap(model(lambda m, x: net(m, x) * use(x.mean().item()))), 2), compiles=False)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, labels: (y * F.one_hot(labels, 4)).sum(),
        lambda y, labels: F.binary_cross_entropy(y.sigmoid()[:, 0], labels / 3),
        F.cross_entropy,
    ],
)
def test_a_bad_label_raises_after_what_the_model_did_before(loss):
    def forward(m, x, labels):
        m.calls += 1
        return loss(m.norm(net(m, x)), labels)

    def script(wrap):
        m, labels = wrap(model(forward, calls=0, norm=nn.BatchNorm1d(4))), torch.arange(6) % 4
        first = m(rows(0), labels)
        with pytest.raises((IndexError, RuntimeError)):
            m(rows(1), labels + 1)
        return first, m.calls, m.state_dict()

    same(script)


@pytest.mark.parametrize("view", [lambda h: h.unfold(1, 2, 3)[..., 0], lambda h: h.view(6, 8).t_()[0]])
def test_a_write_goes_through_an_unusual_view(view):
    def forward(m, x):
        view(h := m.a(x)).mul_(2)
        return m.b(h)

    same(lambda wrap: train(wrap(model(forward)), 1), compiles=False)


def test_a_picked_feature_has_gradients_behind_a_norm():
    same(lambda wrap: train(wrap(model(lambda m, x: m.norm(net(m, x)).sigmoid()[:, 0], norm=nn.BatchNorm1d(4))), 1))


def test_the_model_catches_the_error_of_a_draw():
    def forward(m, x, weights):
        try:
            return net(m, x) * (2 + weights.multinomial(1))
        except RuntimeError:
            return net(m, x)

    same(lambda wrap: train(wrap(model(forward)), 2, draw=lambda step: [rows(step), torch.tensor([1.0 - step])]))


def test_draws_in_float64_are_finer_than_in_float32():
    draws = compiled(model(lambda m, x: (net(m, x), torch.rand(30_000, dtype=torch.float64))))(rows(0))[1]
    assert len(draws.unique()) == len(draws) and 0.49 < draws.mean() < 0.51 and 0 <= draws.min() <= draws.max() < 1


def test_a_write_goes_through_an_unsafe_chunk():
    def forward(m, x):
        (h := m.a(x) * 1).unsafe_chunk(2, 1)[1].detach().mul_(2)
        return m.b(h)

    same(lambda wrap: train(wrap(model(forward)), 1))


def test_an_expanded_output_shares_its_rows():
    def script(wrap):
        _, means = wrap(model(lambda m, x: (net(m, x), x.mean(0).expand(3, 8))))(rows(0))
        means[0, 0] = 7
        return means

    same(script)


@pytest.mark.parametrize(
    "use",
    [
        lambda m, n: m.table(n) is None,
        lambda m, n: m.table.weight[n] is None,
        lambda m, n: m.table.weight.gather(0, n[:, None]) is None,
        lambda m, n: torch.bernoulli(n / 3) * 0,
        lambda m, n: torch.normal(0.0, 3.0 - n) * 0,
        lambda m, n: torch.linalg.inv((4.0 - n).diag()),
    ],
)
def test_a_bad_value_raises_after_the_changes_before_it(use):
    def forward(m, x, numbers):
        return m.norm(net(m, x)), use(m, numbers)

    def script(wrap):
        m = wrap(model(forward, table=nn.Embedding(4, 2), norm=nn.BatchNorm1d(4)))
        first = m(rows(0), torch.arange(4))
        with pytest.raises((IndexError, RuntimeError)):
            m(rows(1), torch.arange(4) + 1)
        return first, m.state_dict()

    same(script)


def test_a_backward_writes_to_the_scripts_gradient():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad.clamp_(-1, 1))

    def script(wrap):
        wrap(model(lambda m, x: Clipped.apply(net(m, x))))(rows(0)).backward(given := rows(1, 6, 4))
        return given

    same(script, compiles=False)


def test_a_hook_that_steps_a_parameter_waits_for_a_gradient():
    def script(wrap):
        m, seen = wrap(model(lambda m, x: (m.a(x), m.b(x)))), []
        m.a.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for step in range(3):
            m(rows(step))[step % 2].sum().backward()
        return seen

    same(script)
