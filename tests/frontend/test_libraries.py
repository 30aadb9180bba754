"""Ways in which widely used libraries write their layers. Each compiles, and gives plain PyTorch's result."""

import copy
import types
import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from autopar.frontend.data_dependent.guards import Guards
from tests.frontend.test_reach import model, net, rows, same, train
from tests.parity import SLOW_CHIPS

REGISTRY = """
class State:
    def __init__(self, old=None):
        self.scales = dict(old.scales) if old else {}

state = State()

def scale(name):
    global state
    state = State(state)
    return state.scales.setdefault(name, 2.0)
"""


@pytest.fixture(autouse=True)
def compiles_every_call(caplog):
    yield
    assert not [x for x in caplog.get_records("call") if "uncompiled" in x.getMessage()]


def test_a_library_renews_its_registry_at_each_call():
    def script(wrap):
        library = types.ModuleType("registry")
        library.__file__ = "/site-packages/registry.py"
        exec(compile(REGISTRY, library.__file__, "exec"), vars(library))
        m = wrap(model(lambda m, x: net(m, x) * library.scale("torch")))
        return train(m, 4, lambda _, step: step == 3 and library.state.scales.update(torch=5.0))

    same(script)


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


class Irrep(tuple):
    def __len__(self):
        raise NotImplementedError


def by_a_numpy_integer(m, x):
    scale = np.random.choice([1, 2])
    return net(m, x) * (3 if ~(scale > 1) else 5)


def with_an_empty_cache(m, x):
    scale, m.cache = len(m.cache) + 1, {}
    return net(m, x) * scale


def cast_through_data(m, x):
    weight = m.a.weight.t()
    m.a.weight.data = m.a.weight.data.to(x.dtype)
    return net(m, x @ weight)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: Pair(x, net(m, x)).second * m.irrep[1],
        by_a_numpy_integer,
        with_an_empty_cache,
        cast_through_data,
    ],
)
def test_an_idiom(forward):
    same(lambda wrap: train(wrap(model(forward, cache={"old": 1}, irrep=Irrep((1, -1)))), 4))


class Averaged(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x.mean(0) if self.total.grad is None else self.total.grad
        return super().forward(x) + self.total


def test_a_buffers_grad_is_asked_for(caplog):
    def set_grad(m, step):
        m.total.grad = torch.ones(8) if step == 2 else None

    same(lambda wrap: train(wrap(Averaged()), 4, set_grad))
    assert "one of those has some" in caplog.text
    caplog.clear()


def is_positive(h):
    return bool(h.sum() > 0)


def scaled_by_numpy(h):
    return h * float(h.detach().numpy().max()) if is_positive(h) else h


def test_an_answer_is_not_taken_for_another_callers_when_a_function_leaves_the_graph():
    def forward(m, x):
        h = net(m, x).exp()
        return scaled_by_numpy(h) * (2 if is_positive(-h) else 3)

    same(lambda wrap: train(wrap(model(forward))))


def test_anchors_are_cached_beside_their_shape():
    def forward(m, x):
        if m.shape != x.shape:
            m.anchors, m.shape = torch.arange(len(x))[:, None], x.shape
        return net(m, x) + m.anchors

    same(lambda wrap: train(wrap(model(forward, anchors=torch.empty(0), shape=None))))


def test_a_weak_reference_to_a_temporary_is_renewed():
    def forward(m, x):
        m.inverse = weakref.ref(temporary := torch.distributions.TanhTransform())
        return temporary(net(m, x))

    same(lambda wrap: train(wrap(model(forward, inverse=None))))


class Tagged(nn.Parameter):
    __torch_function__ = nn.Parameter.__torch_function__


def test_a_subclass_turns_its_operators_off():
    same(lambda wrap: train(wrap(model(lambda m, x: net(m, x) * m.scale, scale=Tagged(torch.rand(4))))))


class Hiding(nn.Sequential):
    def named_parameters(self, prefix="", recurse=True):
        return ((name, x) for name, x in super().named_parameters(prefix, recurse) if name[0] != "0")


def test_named_parameters_is_overridden():
    def make():
        return Hiding(nn.Linear(8, 8), nn.Linear(8, 4))

    same(lambda wrap: train(wrap(make()), after=lambda m, _: m[0].weight.grad))


class Metric(nn.Linear):
    calls = 0

    def __hash__(self):
        return hash((id(self), self.calls))

    def forward(self, x):
        self.calls = 1
        return super().forward(x)


def test_a_module_hashes_its_state():
    twins = [nn.Sequential(first, nn.Linear(8, 4)) for first in (Metric(8, 8), nn.Linear(8, 8))]
    plans = [autopar.plan(x, 1, example_args=rows(0), hardware=SLOW_CHIPS) for x in twins]
    assert plans[0].model.fingerprint == plans[1].model.fingerprint


def marks_a_weight(m, h, notes):
    h.register_hook(lambda g: setattr(m.a.weight, "note", g.sum()))


def fills_a_new_list(m, h, notes):
    m.notes = []
    h.register_hook(m.notes.append)


def fills_an_argument(m, h, notes):
    h.register_hook(notes.append)


@pytest.mark.parametrize("hook", [marks_a_weight, fills_a_new_list, fills_an_argument])
def test_what_backward_stores_is_not_lost(hook, caplog):
    def forward(m, x, notes):
        hook(m, h := m.a(x), notes)
        return m.b(h.tanh())

    def script(wrap):
        m, notes = wrap(model(forward, notes=[])), []
        m(rows(0), notes).sum().backward()
        return notes, m.notes, getattr(m.a.weight, "note", None)

    same(script, compiles=False)
    caplog.clear()


def take_step(h, time):
    return (h * 0.5, time + 1) if h.abs().mean() < 100 else (h * 0.1, time)


def test_a_solver_that_rejects_its_steps_on_guesses_is_not_traced_for_long():
    def forward(m, x):
        h, time = net(m, x), 0
        while time < 3:
            h, time = take_step(h, time)
        return h

    with mock.patch.object(Guards, "add", autospec=True, side_effect=Guards.add) as add:
        same(lambda wrap: train(wrap(model(forward)), 1))
    assert add.call_count < 50


def fills_each_text(m, texts):
    for text in texts:
        text.update(embedding=net(m, text["x"]))
    return texts[0]["embedding"] * texts[1]["embedding"]


def pops_its_labels(m, batch):
    labels = batch.pop("labels")
    batch["extra"]["seen"], batch["extra"] = labels + 1, {"was": batch["extra"]}
    return net(m, batch["x"] * labels)


def assigns_to_a_graph(m, graph):
    graph.x = m.a(graph.x).tanh()
    del graph.labels
    return m.b(graph.x)


class AttrDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def reads_an_entry_as_an_attribute(m, batch):
    batch["x"] = batch.x + 1
    return net(m, batch.x)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("forward", "make"),
    [
        (fills_each_text, lambda x: [{"x": x}, {"x": x + 1}]),
        (pops_its_labels, lambda x: {"labels": x + 1, "x": x, "extra": {}}),
        (assigns_to_a_graph, lambda x: types.SimpleNamespace(x=x, labels=x + 1)),
        (reads_an_entry_as_an_attribute, lambda x: AttrDict(x=x)),
    ],
)
def test_edits_inside_an_argument_reach_the_caller(forward, make, verify):
    def script(m):
        batches = [make(rows(step)) for step in range(2)]
        outputs = list(map(m, batches))
        sum(outputs).sum().backward()
        return outputs, [getattr(x, "__dict__", x) for x in batches], [x.grad for x in m.parameters()]

    plain = model(forward)
    twin = autopar.compile(copy.deepcopy(plain), backend="eager", hardware=SLOW_CHIPS, verify=verify)
    torch.testing.assert_close(script(twin), script(plain))
