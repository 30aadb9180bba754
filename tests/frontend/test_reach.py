"""State that a model reaches in roundabout ways, and writes that no version counter shows."""

import builtins
import collections
import configparser
import copy
import functools
import itertools
import math
import os
import random
import signal
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pack_padded_sequence

import autopar
from tests.models import Lambda
from tests.parity import SLOW_CHIPS, loss_of

LIBRARY = types.ModuleType("tracker")
LIBRARY.__file__, LIBRARY.config = "/site-packages/tracker.py", types.SimpleNamespace(scale=1.0)


def net(m, x):
    return m.b(m.a(x).tanh())


def rows(step, *shape):
    return torch.randn(shape or (6, 8), generator=torch.Generator().manual_seed(step)) + 0.3


def model(forward, **attributes):
    return Lambda(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 4), **attributes)


def compiled(module):
    return autopar.compile(module, backend="eager", hardware=SLOW_CHIPS)


def train(m, steps=3, before=None, after=None, draw=lambda step: [rows(step)]):
    """Each step's outputs, arguments, gradients and state, and what `after` returns."""
    seen = []
    for step in range(steps):
        if before:
            before(m, step)
        out = m(*(args := draw(step)))
        loss_of(out).backward()
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        kept = [tensors, [p.grad for p in m.parameters()], m.state_dict(), after and after(m, step)]
        seen.append([out, copy.deepcopy(kept)])
        m.zero_grad()
    return seen


def same(script, compiles=True):
    """`script(wrap)` must give the same if `wrap` compiles the model as if it does nothing."""
    found, made = [], []
    for wrap in (lambda m: made.append(compiled(m)) or made[-1], lambda m: m):
        torch.manual_seed(0)
        np.random.seed(0)
        found.append(script(wrap))
    torch.testing.assert_close(*found)
    assert not compiles or made[0].plan


def section_of_a_parser(wrap):
    parser = configparser.ConfigParser()
    parser["train"] = {}
    m = model(lambda m, x: net(m, x) * float(m.section["scale"]), section=parser["train"])
    return train(wrap(m), before=lambda _, step: parser.set("train", "scale", str(step + 1)))


def base_of_a_distribution(wrap):
    normal = torch.distributions.Normal(torch.zeros(4), torch.ones(4), validate_args=False)
    m = model(lambda m, x: m.prior.log_prob(net(m, x)), prior=torch.distributions.Independent(normal, 1, False))
    return train(wrap(m), before=lambda _, step: setattr(normal, "scale", torch.ones(4) + step))


def config_of_a_library(wrap):
    m = model(lambda m, x: net(m, x) * LIBRARY.config.scale)
    return train(wrap(m), before=lambda _, step: setattr(LIBRARY.config, "scale", 1.0 + step))


def name_in_builtins(wrap):
    m = model(lambda m, x: net(m, x) * GAIN)  # noqa: F821
    try:
        return train(wrap(m), before=lambda _, step: setattr(builtins, "GAIN", 1.0 + step))
    finally:
        del builtins.GAIN


def bound_methods_of_containers(wrap):
    def forward(m, x):
        m.report((out := net(m, x) * m.get("scale", 1.0)).detach())
        return out

    settings, log = {}, []
    m = model(forward, get=settings.get, report=log.append)
    return train(wrap(m), before=lambda _, step: settings.update(scale=1.0 + step)), log


def method_added_to_tensors(wrap):
    m = model(lambda m, x: net(m, x).squash())
    try:
        return train(wrap(m), before=lambda _, step: setattr(torch.Tensor, "squash", lambda x: x.tanh() * (1 + step)))
    finally:
        del torch.Tensor.squash


def function_that_torchs_attention_calls(wrap):
    softmax, m = F.softmax, model(lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(8, 2))
    with pytest.MonkeyPatch.context() as patch:
        return train(
            wrap(m), 2, lambda _, step: step and patch.setattr(F, "softmax", lambda x, dim: softmax(3 * x, dim))
        )


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def class_of_a_layer(wrap):
    return train(wrap(model(net)), before=lambda m, step: step and setattr(m.a, "__class__", Doubled))


def lists_in_a_list(wrap):
    def forward(m, x):
        m.seen[1].append((out := net(m, x)).detach())
        return out

    m = wrap(model(forward, seen=[[], []]))
    return train(m, before=lambda m, step: step == 2 and setattr(m, "seen", [[], []]), after=lambda m, _: m.seen)


class Event:
    step = None


def appended_objects_and_arrays(wrap):
    def forward(m, x):
        m.log.append((Event(), np.zeros(2)))
        return net(m, x)

    def stamp(m, step):
        m.log[-1][0].step = m.log[-1][1][0] = step

    train(m := wrap(model(forward, log=[])), after=stamp)
    return [(event.step, array) for event, array in m.log]


def record_that_is_stored_twice(wrap):
    def forward(m, x):
        m.last = record = {"mean": (out := net(m, x)).detach().mean()}
        m.log.append(record)
        return out

    m = wrap(model(forward, last=None, log=[]))
    return train(m, after=lambda m, step: m.last.update(step=step)), m.log


def statistics_before_and_after(wrap):
    def forward(m, x):
        old, out, new = m.norm.running_mean.tolist(), m.norm(net(m, x)), m.norm.running_mean.tolist()
        return out + (new[0] - old[0])

    return train(wrap(model(forward, norm=nn.BatchNorm1d(4))), 2)


def counts_by_class(wrap):
    def forward(m, x):
        m.used.update((out := net(m, x)).argmax(1).tolist())
        return out

    return train(wrap(model(forward, used=collections.Counter())), 4, after=lambda m, _: dict(m.used))


def floats_round_in_pythons_order(wrap):
    def forward(m, x):
        m.calls += 1
        return net(m, x) * (math.ceil(m.calls * 0.1 * 10) - m.calls + 1)

    return train(wrap(model(forward, calls=0)), 4)


def floor_division_of_a_float(wrap):
    m = model(lambda m, x: net(m, x) * (x.max().item() // 0.1))
    return train(wrap(m), draw=lambda step: [rows(step).clamp(max=(0.75, 1.0, 0.5)[step])])


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.from_numpy(np.random.rand(*x.shape)).float()


jitter.register_fake(torch.empty_like)


def operator_that_draws(wrap):
    return train(wrap(model(lambda m, x: net(m, jitter(x) - jitter(x)))), 1)


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, writes):
        ctx.mark_dirty(x)
        return x.add_(1) if writes else x

    @staticmethod
    def backward(_ctx, grad):
        return grad / 2, None


def scores_that_are_marked_dirty(wrap):
    def forward(m, x):
        q = Halving.apply(m.a(x[0]), True).view(2, 40, 8)
        return Halving.apply(q @ q.mT, False).softmax(-1) @ q

    return train(wrap(model(forward)), 1, draw=lambda step: [rows(step, 1, 80, 8)])


def projection_of_one_packed_step(wrap):
    m = Lambda(lambda m, x, lengths: m.rnn(pack_padded_sequence(x, lengths))[1][1], rnn=nn.LSTM(8, 6, proj_size=3))
    return train(wrap(m), 1, draw=lambda step: [rows(step, 3, 2, 8), torch.tensor([1, 1])])


def counted_through_data(m, h):
    m.counts.data.add_(torch.from_numpy(np.bincount(h.detach().numpy().argmax(1), minlength=8)))
    return h / m.counts


def counted_through_numpy(m, h):
    np.add.at(m.counts.numpy(), h.detach().numpy().argmax(1), 1)
    return h / m.counts


def counted_in_a_loop(m, h):
    state, states = 0, []
    for position in range(8):
        states.append(state := (state + h[:, position]).tanh())
        m.counts.data.add_(1)
    return torch.stack(states, 1)


def logs_outliers(m, h):
    if (is_far := np.abs(h.detach().numpy()).max(1) > 20).any():
        m.log.append(int(is_far.sum()))
    return h[:2] * 1 if is_far.any() else h * 1


def with_a_spike(step):
    return [rows(step) * (100 if step == 1 else 1)]


def rare_append_in_a_plain_function(wrap):
    m = model(lambda m, x: m.b(logs_outliers(m, m.a(x)).tanh()), log=[])
    return train(wrap(m), after=lambda m, _: m.log, draw=with_a_spike)


@pytest.mark.parametrize(
    "script",
    [
        section_of_a_parser,
        base_of_a_distribution,
        config_of_a_library,
        name_in_builtins,
        bound_methods_of_containers,
        method_added_to_tensors,
        function_that_torchs_attention_calls,
        class_of_a_layer,
        lists_in_a_list,
        appended_objects_and_arrays,
        record_that_is_stored_twice,
        statistics_before_and_after,
        counts_by_class,
        floats_round_in_pythons_order,
        floor_division_of_a_float,
        operator_that_draws,
        scores_that_are_marked_dirty,
        projection_of_one_packed_step,
        rare_append_in_a_plain_function,
    ],
)
def test_a_script_that_compiles_agrees_with_its_twin(script):
    same(script)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(counted_through_data(m, m.a(x))),
        lambda m, x: m.b(counted_through_numpy(m, m.a(x))),
        lambda m, x: m.b(counted_in_a_loop(m, m.a(x))),
    ],
)
def test_a_plain_function_writes_to_a_buffer_through_an_alias(forward):
    same(lambda wrap: train(wrap(model(forward, counts=nn.Buffer(torch.ones(8)))), 2))


def loudest(h):
    return h[:, int(np.abs(h.detach().numpy()).sum(0).argmax())]


def writes_to_the_view(m, x):
    loudest(h := m.a(x)).zero_()
    return m.b(h)


def writes_to_the_base(m, x):
    column = loudest(h := m.a(x))
    return m.b(h.add_(1)) + column[:, None]


def centered(h, part):
    h -= float(np.median(h.detach().numpy()))
    return part * 2


def passes_a_view_and_its_base(m, x):
    return centered(h := m.a(x), h[:, :4]) + m.b(h)


def changes_the_shape_of_its_argument(m, x):
    return net(m, x.unsqueeze_(0))


@pytest.mark.parametrize(
    "forward", [writes_to_the_view, writes_to_the_base, passes_a_view_and_its_base, changes_the_shape_of_its_argument]
)
def test_a_write_that_no_graph_can_pass_on(forward):
    same(lambda wrap: train(wrap(model(forward)), 1), compiles=False)


def test_a_plain_functions_view_may_be_written_to_if_its_base_is_done_with():
    same(lambda wrap: train(wrap(model(lambda m, x: loudest(m.a(x)).relu_())), 1))


def notes_a_spike(m, h):
    if np.abs(h.detach().numpy()).max() > 20:
        m.health["spike"] = True
    return h * 1


def rare_flag_of_a_plain_function(wrap):
    m = model(lambda m, x: m.b(notes_a_spike(m, m.a(x)).tanh()) / (1 + m.health["spike"]), health={"spike": False})
    return train(wrap(m), after=lambda m, _: m.health, draw=with_a_spike)


def adds_to_the_total(m, h):
    m.totals["sum"] = m.totals["sum"] + len(h.detach().numpy())
    return h * 1


def entry_that_forward_and_a_plain_function_set(wrap):
    def forward(m, x):
        m.totals["sum"] = x.sum()
        return m.b(adds_to_the_total(m, m.a(x)))

    return train(wrap(model(forward, totals={})), 2, after=lambda m, _: m.totals)


def bound_generators(wrap):
    m = model(lambda m, x: net(m, x) * m.draw(), draw=random.Random(1).random)
    other = model(lambda m, x: net(m, x) * m.tick(), tick=itertools.count(1).__next__)
    return train(wrap(m)), train(wrap(other))


def cached_parametrizations(wrap):
    nn.utils.parametrizations.spectral_norm((m := model(net)).a)
    m.a.parametrizations.weight[0]._v.copy_(F.normalize(rows(0, 8), dim=0))
    m = wrap(m)
    with parametrize.cached():
        return m(rows(0)), m(rows(1)), m.state_dict()


class Lean:
    def __init__(self):
        self.name, self.scale = "lean", 2.0

    def __getstate__(self):
        return {"name": self.name}


def argument_that_pickles_less(wrap):
    m = model(lambda m, x, given: net(m, x) * getattr(given, "scale", 1.0))
    return train(wrap(m), 1, draw=lambda step: [rows(step), Lean()])


def copy_only_if_channels_are_last(wrap):
    def forward(m, x):
        (hidden := m.conv(x)).contiguous().add_(1)
        return hidden

    m = Lambda(forward, conv=nn.Conv2d(3, 4, 1))
    return train(wrap(m), 1, draw=lambda step: [rows(step, 2, 3, 3, 3).contiguous(memory_format=torch.channels_last)])


def hook_that_collects_and_raises(wrap):
    def catch(_module, args):
        caught.append(args[0].detach())
        raise ValueError

    caught, m = [], model(net)
    m.b.register_forward_pre_hook(catch)
    with pytest.raises(ValueError):
        wrap(m)(rows(0))
    return caught


@pytest.mark.parametrize(
    "script",
    [
        rare_flag_of_a_plain_function,
        entry_that_forward_and_a_plain_function_set,
        bound_generators,
        cached_parametrizations,
        argument_that_pickles_less,
        copy_only_if_channels_are_last,
        hook_that_collects_and_raises,
    ],
)
def test_a_script_that_may_run_uncompiled_agrees_with_its_twin(script):
    same(script, compiles=False)


def test_what_the_model_asks_of_the_system_happens_at_each_call(tmp_path, monkeypatch):
    def announces(m, x):
        os.environ["PHASE_OF_THE_TEST"] = "forward"
        return net(m, x)

    asks = compiled(model(lambda m, x: net(m, x) * os.access(m.path, os.F_OK), path=str(tmp_path / "flag")))
    assert not asks(rows(0)).any()
    (tmp_path / "flag").touch()
    assert asks(rows(0)).all()
    m = compiled(model(announces))
    for _ in range(2):
        monkeypatch.setenv("PHASE_OF_THE_TEST", "loading")
        m(rows(0))
        assert os.environ["PHASE_OF_THE_TEST"] == "forward"


def test_a_signal_that_arrives_in_a_trace_is_handled_after_it():
    def handle(*_):
        seen.append(float(m.a.weight.detach().sum()))

    def forward(m, x):
        arrive()
        return net(m, x)

    arrive = functools.partial(signal.raise_signal, signal.SIGUSR2)  # as if from outside: no trace sees that call
    seen, m, before = [], compiled(model(forward)), signal.signal(signal.SIGUSR2, handle)
    try:
        m(rows(0))
        assert signal.getsignal(signal.SIGUSR2) is handle
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert seen == [float(m.a.weight.detach().sum())] and not m.plan.plain


@pytest.mark.parametrize("read", [lambda owner: f"{owner}", lambda owner: next(iter(vars(owner).values()))])
def test_a_list_that_is_only_appended_to_by_name_may_be_read_through_its_owner(read):
    def forward(m, x):
        m.stats.losses.append(1.0)
        return net(m, x) * len(read(m.stats))

    same(lambda wrap: train(wrap(model(forward, stats=types.SimpleNamespace(losses=[])))))
