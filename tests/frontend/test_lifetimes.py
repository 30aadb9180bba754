"""What outlasts a call: a memoized function's tensors, objects that are held weakly, and lists that only grow."""

import functools
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train


def memoized(wrap, change, size=None):
    settings = types.SimpleNamespace(scale=2.0)

    @functools.lru_cache(size)
    def table(m, count):
        return m.a.weight.new_ones(count, 1) * settings.scale, torch.ones(4, device=m.a.weight.device)

    def before(m, step):
        settings.scale += 1
        change(table, held[0], step) if held else None

    def forward(m, x):
        held[:] = [m]
        return net(m, x) * table(m, len(x))[0] * table(m, len(x))[1][0].item()

    held = []
    return train(wrap(model(forward)), 4, before, draw=lambda step: [rows(step, 6 - (step == 1), 8)])


def setting_that_changes(wrap):
    return memoized(wrap, lambda *_: None)


def bounded_cache(wrap):
    return memoized(wrap, lambda *_: None, 1)


def cache_that_is_filled_again(wrap):
    return memoized(wrap, lambda table, m, step: step == 2 and (table.cache_clear(), table(m, 6)), 8)


def result_that_the_script_changes(wrap):
    return memoized(wrap, lambda table, m, _: table(m, 6)[1].add_(1))


def result_that_the_model_changes(wrap):
    total = functools.cache(lambda: torch.ones(4))
    return train(wrap(model(lambda m, x: net(m, x) + total().add_(1))), after=lambda *_: total())


@pytest.mark.parametrize(
    "script",
    [
        setting_that_changes,
        bounded_cache,
        cache_that_is_filled_again,
        result_that_the_script_changes,
    ],
)
def test_a_memoized_function_keeps_its_tensors(script, caplog):
    same(script)
    assert "uncompiled" not in caplog.text


def draw(wrap):
    noise = functools.cache(lambda: torch.randn(4))
    return train(wrap(model(lambda m, x: net(m, x) + noise())))


@pytest.mark.parametrize("script", [draw, result_that_the_model_changes])
def test_a_memoized_tensor_that_no_graph_can_stand_for(script):
    same(script, compiles=False)


def test_a_plan_for_a_gpu_leaves_no_tensor_in_a_cache():
    table = functools.cache(lambda device: torch.ones(4, device=device))

    def forward(m, x):
        assert table(x.device).is_cuda
        return net(m, x) * table(x.device)

    assert not autopar.plan(model(forward), 1, example_args=rows(0), hardware="h100").plain
    assert not table.cache_info().currsize


class Teacher:
    def __init__(self):
        self.scale = 2.0

    def __call__(self, x):
        return x * self.scale


def closure():
    return lambda x: x * 2


@pytest.mark.parametrize(
    ("make", "use", "compiles"),
    [
        (Teacher, lambda teacher, x: teacher(x), True),
        (lambda: nn.Linear(4, 4).requires_grad_(False), lambda teacher, x: teacher(x), True),
        (closure, lambda teacher, x: teacher(x), False),
        (lambda: torch.full((4,), 2.0), torch.mul, False),
        (lambda: np.full(4, 2.0, np.float32), lambda array, x: x * torch.tensor(array), False),
    ],
)
def test_an_object_that_is_held_weakly_dies_when_the_script_drops_it(make, use, compiles, caplog):
    def script(wrap):
        held = [make()]
        m = model(lambda m, x: net(m, x) if m.teacher() is None else use(m.teacher(), net(m, x)))
        m.teacher = weakref.ref(held[0])
        return train(wrap(m), 3, lambda _, step: step == 2 and held.clear())

    same(script, compiles)
    assert ("uncompiled" in caplog.text) != compiles


def test_a_layer_that_the_model_comes_to_hold_weakly_is_refused():
    m = model(lambda m, x: m.weak()(net(m, x)) if m.weak() else net(m, x), last=nn.Tanh())
    m.weak = weakref.ref(m.last)
    train(m := compiled(m), 1)
    del m.last
    with pytest.raises(autopar.UsageError, match="holds weak only weakly"):
        m(rows(0))


class History:
    def __init__(self):
        self.sizes = []


class Slotted(History):
    __slots__ = ("sizes",)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = []


LIBRARY = {}
SOURCE = "by_table = lambda x: str(vars(x))\nby_name = lambda x: str(getattr(x, 'SIZES'.lower()))"
exec(compile(SOURCE, "/site-packages/describing.py", "exec"), LIBRARY)


@pytest.mark.parametrize("make", [History, Slotted, Layer, lambda: types.SimpleNamespace(sizes=[])])
@pytest.mark.parametrize("read", [lambda x: pickle.dumps(x), LIBRARY["by_table"], LIBRARY["by_name"]])
def test_a_list_that_only_grows_counts_if_its_owner_is_read_whole(make, read):
    def forward(m, x):
        m.history.sizes.append(1)
        return net(m, x) * len(read(m.history)) / 100

    same(lambda wrap: train(wrap(model(forward, history=make()))))
