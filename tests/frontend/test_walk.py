"""What the walk over a model's objects must find, and what a trace must leave alone."""

import collections
import functools
import operator
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.frontend.test_reach import model, net, rows, same, train


class Task:
    weight = 1.0


class Heavy(Task):
    weight = 3.0


def large():
    return np.ones(20_000)


def keys():
    return {Task(): 1}, lambda x: next(iter(x)).weight, lambda m: setattr(next(iter(m.held)), "weight", 2.0)


def large_array_by_key():
    return (
        {"of a language": {"en": large()}},
        lambda x: sum(y[k][0] for y in x.values() for k in y),
        lambda m: m.held["of a language"]["en"].fill(2),
    )


def large_array_by_name():
    return types.SimpleNamespace(en=large()), lambda x: getattr(x, "EN".lower())[0], lambda m: m.held.en.fill(2)


def large_array_that_is_reached_twice():
    held = types.SimpleNamespace(unread=(array := large()), read=array)
    return held, lambda x: x.read[0], lambda _: array.fill(2)


def bound_of_a_deque():
    return collections.deque(maxlen=3), lambda x: x.maxlen, lambda m: setattr(m, "held", collections.deque(maxlen=2))


def kind_of_container():
    return [1], lambda x: 1 + isinstance(x, list), lambda m: setattr(m, "held", {1})


def class_of_an_object():
    return Task(), lambda x: x.weight, lambda m: setattr(m.held, "__class__", Heavy)


def list_in_a_getter():
    return operator.itemgetter(index := [0]), lambda x: x(np.arange(1, 4))[0], lambda _: index.insert(0, 2)


def setting_of_a_memoized_function():
    settings = types.SimpleNamespace(base=2.0)
    scale = functools.cache(lambda: settings.base)
    return scale, lambda x: x(), lambda _: (setattr(settings, "base", 3.0), scale.cache_clear(), scale())


@pytest.mark.parametrize(
    "make",
    [
        keys,
        large_array_by_key,
        large_array_by_name,
        large_array_that_is_reached_twice,
        bound_of_a_deque,
        kind_of_container,
        class_of_an_object,
        list_in_a_getter,
        setting_of_a_memoized_function,
    ],
)
def test_a_change_is_followed(make):
    def script(wrap):
        held, read, change = make()
        m = wrap(model(lambda m, x: net(m, x) * float(read(m.held)), held=held))
        return train(m, 2, lambda m, step: step and change(m))

    same(script)


class Window(list):
    def append(self, item):
        del self[:-1]
        super().append(item)


def list_with_its_own_append(wrap):
    m = wrap(model(lambda m, x: m.recent.append(x.mean()) or net(m, x), recent=Window()))
    return train(m, 4, after=lambda m, _: list(m.recent))


def generator_before_a_branch(wrap):
    def forward(m, x):
        noisy = net(m, x + torch.randn(x.shape, generator=m.generator))
        return noisy if x.mean() > 5 else -noisy

    m = wrap(model(forward, generator=torch.Generator().manual_seed(1)))
    return train(m, draw=lambda step: [rows(step) + 10 * step])


def lengths_that_change_after_a_split(wrap):
    def forward(m, x, lengths):
        pieces = m.a(x)[None, None].split((lengths := lengths.clone()).tolist(), 2)
        lengths.copy_(lengths.flip(0))
        return torch.cat([F.scaled_dot_product_attention(y, y, y) for y in pieces], 2)

    return train(wrap(model(forward)), 1, draw=lambda step: [rows(step), torch.tensor([2, 4])])


@pytest.mark.parametrize(
    "script", [list_with_its_own_append, generator_before_a_branch, lengths_that_change_after_a_split]
)
def test_a_script_that_compiles_agrees_with_its_twin(script):
    same(script)


class Spikes(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.histogram, self.counts = np.zeros(2), counts

    def count(self):
        self.histogram[0] += 1
        self.counts["spikes"] += 1

    def forward(self, x):
        if x.numpy().max() > 20:
            self.count()
        return x


def rare_branch_of_a_plain_function(wrap):
    m = wrap(
        model(lambda m, x: net(m, m.spikes(x) / (50 if x.max() > 20 else 1)), spikes=Spikes(collections.Counter()))
    )
    return train(
        m, 2, after=lambda m, _: [m.spikes.histogram, dict(m.spikes.counts)], draw=lambda step: [rows(step) * 50**step]
    )


def draw_that_is_memoized(wrap):
    order = functools.cache(lambda: np.random.permutation(8).tolist())
    return train(wrap(model(lambda m, x: net(m, x[:, order()]))), 2)


def sparse_argument(wrap):
    m = wrap(model(lambda m, x, edges: edges[0] @ net(m, x)))
    return train(m, 2, draw=lambda step: [rows(step), [rows(step, 6, 6).relu().to_sparse()]])


def teacher_that_is_passed(wrap):
    teacher = nn.BatchNorm1d(8)
    m = wrap(model(lambda m, x, teacher: net(m, teacher(x))))
    return train(m, 2, after=lambda *_: teacher.state_dict(), draw=lambda step: [rows(step), teacher])


def index_error_that_is_caught(wrap):
    def forward(m, ids):
        try:
            return net(m, m.table(ids))
        except IndexError:
            return net(m, m.table(ids.clamp(max=9)))

    return train(wrap(model(forward, table=nn.Embedding(10, 8))), 2, draw=lambda step: [torch.tensor([1, 9 + step])])


def adjacency_that_is_made_sparse(wrap):
    m = wrap(model(lambda m, x: (x @ x.T).relu().to_sparse() @ net(m, x)))
    return train(m, 2)


@pytest.mark.parametrize(
    "script",
    [
        rare_branch_of_a_plain_function,
        draw_that_is_memoized,
        sparse_argument,
        teacher_that_is_passed,
        index_error_that_is_caught,
        adjacency_that_is_made_sparse,
    ],
)
def test_a_script_that_may_run_plain_agrees_with_its_twin(script):
    same(script, compiles=False)
