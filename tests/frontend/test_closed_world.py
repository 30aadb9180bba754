"""No kind of object, way of asking or second run of a function makes a trace differ from the model."""

import argparse
import collections
import contextlib
import copy
import decimal
import enum
import functools
import gc
import hashlib
import heapq
import inspect
import json
import logging
import os
import random
import socket
import statistics
import sys
import tempfile
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train

LIBRARY = types.ModuleType("kit")
LIBRARY.__file__ = "/site-packages/kit.py"
SOURCE = "import torch\ndef doubled(x): return x * 2 if type(x) is torch.Tensor else x"
exec(compile(SOURCE, LIBRARY.__file__, "exec"), vars(LIBRARY))


def subclass(base, *args):
    return type("Own", (base,), {})(*args)


OWNERS = {
    "a module": lambda: types.ModuleType("settings"),
    "a class": lambda: type("Settings", (), {}),
    "a function": lambda: lambda: None,
    "an enum": lambda: enum.Enum("Task", "MAIN").MAIN,
    "a float": lambda: subclass(float, 1.0),
    "a tuple": lambda: subclass(tuple),
    "a logger": lambda: subclass(logging.Logger, "own"),
    "a generator": lambda: subclass(random.Random, 0),
    "an optimizer": lambda: subclass(torch.optim.SGD, [nn.Parameter(torch.ones(1))]),
}
OF_PYTHON = {"an ordered dict": collections.OrderedDict, "a partial": lambda: functools.partial(print)}


@pytest.mark.parametrize("kind", OWNERS | OF_PYTHON)
def test_a_setting_on_any_kind_of_object_is_followed(kind):
    def script(wrap):
        owner = (OWNERS | OF_PYTHON)[kind]()
        if kind in OF_PYTHON:
            owner.gain = 1.0
        m = model(lambda m, x: net(m, x) * getattr(m.owner, "gain", 1.0), owner=owner)
        return train(wrap(m), before=lambda _, step: step and setattr(owner, "gain", 1.0 + step))

    same(script)


@pytest.mark.parametrize("kind", OWNERS)
def test_a_new_attribute_on_any_kind_of_object_is_stored_at_each_call(kind):
    def forward(m, x):
        m.owner.last = (out := net(m, x)).detach().sum()
        return out

    same(lambda wrap: train(wrap(model(forward, owner=OWNERS[kind]())), after=lambda m, _: m.owner.last))


def scaled(wrap, scale, before=None, **attributes):
    return train(wrap(model(lambda m, x: net(m, x) * scale(m), **attributes)), before=before)


def new_key_of_a_group(wrap):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    group = optimizer.param_groups[0]
    return scaled(wrap, lambda _: optimizer.param_groups[0].get("ramp", 1), lambda _, i: i and group.update(ramp=i + 1))


def setting_of_a_metaclass(wrap):
    kind = type("Meta", (type,), {"gain": 1})("Settings", (), {})
    return scaled(wrap, lambda _: kind.gain, lambda _, step: setattr(type(kind), "gain", step + 1))


def flag_in_argv(wrap):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [])
        return scaled(wrap, lambda _: 1 + sys.argv.count("-v"), lambda *_: sys.argv.append("-v"))


def counter_far_away(wrap):
    def tick(m):
        (meter := m.up.up.up.up.up.up.up.up.up.up).calls += 1
        return meter.calls

    meter = argparse.Namespace(calls=0)
    top = functools.reduce(lambda inner, _: argparse.Namespace(up=inner), range(9), meter)
    return scaled(wrap, tick, up=top), meter.calls


def bound_of_a_slice(wrap):
    count = torch.tensor(2)
    return train(wrap(model(lambda m, x: net(m, x)[:count])), before=lambda *_: count.add_(1))


def classes_of_tensors(wrap):
    def forward(m, x):
        kind, weight = type(x), m.a.weight
        tests = [kind is torch.Tensor, type(weight).__name__ == "Parameter", weight.__class__ is nn.Parameter]
        tests += [isinstance(kind, type), type(int) is type, type("Made", (), {}).__module__ == __name__]
        return LIBRARY.doubled(net(m, x)) * sum(tests)

    found = train(wrap(model(forward)))
    assert "type" not in globals() | vars(LIBRARY)
    return found


def selective_checkpoint(wrap):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return train(wrap(model(lambda m, x: checkpoint(net, m, x, use_reentrant=False, context_fn=contexts))))


COMPILING = [new_key_of_a_group, setting_of_a_metaclass, flag_in_argv, counter_far_away, bound_of_a_slice]


@pytest.mark.parametrize("script", [*COMPILING, classes_of_tensors, selective_checkpoint])
def test_a_script_that_compiles_agrees_with_its_twin(script):
    same(script)


def state_in_c(wrap):
    return [
        scaled(wrap, lambda m: float(np.random.Generator(m.bits).random()), bits=np.random.PCG64(0)),
        scaled(wrap, lambda m: m.digest.update(b"a") or m.digest.digest()[0], digest=hashlib.sha1()),
        scaled(wrap, lambda m: 1 + m.lock.locked(), lambda m, i: i == 1 and m.lock.acquire(), lock=threading.Lock()),
    ]


def listed_environment(wrap):
    with pytest.MonkeyPatch.context() as patch:
        return scaled(
            wrap, lambda _: sum(x[:4] == "RUN_" for x in os.environ), lambda _, i: patch.setenv(f"RUN_{i}", "")
        )


def round_robin(wrap):
    def take(m):
        m.turns[key] = value = m.turns.pop(key := next(iter(m.turns)))
        return value

    return scaled(wrap, take, turns={"a": 1, "b": 2})


def lookups(wrap):
    found = []
    for hold, is_in in [
        (lambda p: {p: 1}, lambda p, held: p in held),
        (lambda p: {id(p)}, lambda p, held: id(p) in held),
        (lambda p: (p,), lambda p, held: any(p is other for other in held)),
    ]:
        m = model(lambda m, x: net(m, x) + sum(p.sum() for p in m.parameters() if m.is_in(p, m.held)), is_in=is_in)
        m.held = hold(m.a.bias)
        found.append(train(wrap(m), 1))
    return found


def new_key_that_is_a_parameter(wrap):
    m = model(lambda m, x: m.norms.update({m.a.bias: x.norm()}) or net(m, x), norms={})
    return train(wrap(m), 1, after=lambda m, _: m.norms[m.a.bias])


def dict_that_is_passed_twice(wrap):
    m = model(lambda m, x, source, target: target.update(h=m.a(x)) or m.b(source.get("h", x)))
    return train(wrap(m), 1, draw=lambda step: [rows(step), shared := {}, shared])


def dict_that_is_passed_and_held(wrap):
    m = model(lambda m, x, sizes: m.sizes.update(rows=len(x)) or net(m, x) * sizes["rows"], sizes={"rows": 1})
    return train(wrap(m), 2, draw=lambda step: [rows(step), m.sizes])


class Lean:
    def __init__(self, kept, extra=None):
        self.kept, self.extra = kept, extra

    def __reduce__(self):
        return Lean, (self.kept,)


def result_that_pickles_less(wrap):
    return wrap(model(lambda m, x: Lean(net(m, x), m.a(x))))(rows(0)).extra


def grad_mode_left_off(wrap):
    with torch.enable_grad():
        wrap(model(lambda m, x: (net(m, x), torch.set_grad_enabled(False))[0]))(rows(0))
        return torch.is_grad_enabled()


def under_checkpoint(function, **attributes):
    return model(lambda m, x: checkpoint(function, m, x, use_reentrant=False), **attributes)


def hook_under_checkpoint(wrap):
    m, seen = under_checkpoint(net), []
    m.a.register_forward_hook(lambda _module, _args, out: seen.append(out.detach()))
    return train(wrap(m), 2), seen


def sum_under_checkpoint(wrap):
    def add(m, x):
        m.total = m.total + x.sum()
        return net(m, x)

    return train(wrap(under_checkpoint(add, total=torch.zeros(()))), 2, after=lambda m, _: m.total)


def context_of_a_checkpoint(wrap):
    @contextlib.contextmanager
    def doubled():
        gains[0] = 2
        try:
            yield
        finally:
            gains[0] = 1

    def forward(m, x):
        contexts = {"context_fn": lambda: (doubled(), doubled())}
        return checkpoint(lambda x: net(m, x * gains[0]), x, use_reentrant=False, **contexts)

    gains = [1]
    return train(wrap(model(forward)), 1)


def first_run_of_a_reentrant_checkpoint(wrap):
    def part(m, h):
        return m.b(h.tanh() if torch.is_grad_enabled() else h.sign())

    return train(wrap(model(lambda m, x: checkpoint(part, m, m.a(x), use_reentrant=True))), 1)


@pytest.mark.parametrize(
    "script",
    [
        *(state_in_c, listed_environment, round_robin, lookups, new_key_that_is_a_parameter, grad_mode_left_off),
        *(dict_that_is_passed_twice, dict_that_is_passed_and_held, result_that_pickles_less),
        *(hook_under_checkpoint, sum_under_checkpoint, context_of_a_checkpoint, first_run_of_a_reentrant_checkpoint),
    ],
)
def test_a_script_that_may_run_uncompiled_agrees_with_its_twin(script):
    same(script, compiles=False)


def swapped(module, name, value):
    """Calls that make a setting of Python's own differ, and then put it back."""
    get, put = getattr(module, f"get{name}"), getattr(module, f"set{name}")
    return functools.partial(put, value), functools.partial(put, get())


ASKED = {
    "gc": (lambda: gc.isenabled(), gc.disable, gc.enable),
    "sys": (lambda: sys.getswitchinterval() > 0.01, *swapped(sys, "switchinterval", 0.02)),
    "socket": (lambda: socket.getdefaulttimeout() is None, *swapped(socket, "defaulttimeout", 500)),
    "decimal": (lambda: decimal.getcontext().prec > 5, *swapped(decimal, "context", decimal.Context(prec=3))),
    "logging": (
        lambda: logging.getLoggerClass() is logging.Logger,
        *swapped(logging, "LoggerClass", logging.RootLogger),
    ),
}


@pytest.mark.parametrize("module", ASKED)
def test_what_python_itself_is_asked_is_asked_at_each_call(module):
    ask, change, restore = ASKED[module]

    def script(wrap):
        try:
            return scaled(wrap, lambda _: 1 + ask(), lambda _, step: step == 1 and change())
        finally:
            restore()

    same(script, compiles=False)


def test_a_thread_that_the_model_starts_runs_at_each_call():
    def script(wrap):
        def start(_):
            (thread := threading.Thread(target=runs.append, args=(1,))).start()
            return thread.join() or 1

        runs = []
        return scaled(wrap, start), runs

    same(script, compiles=False)


def test_pure_parts_of_python_compile_also_while_a_finalizer_asks_the_system():
    def scale(_):
        gc.collect()
        pair = collections.namedtuple("Pair", "a b")(*heapq.nlargest(2, json.loads("[1, 3, 2]")))
        logging.getLogger("model").debug("%s", pair)
        with warnings.catch_warnings(), contextlib.suppress(KeyError):
            return statistics.fmean(copy.deepcopy(pair)) + len(inspect.signature(net).parameters)

    def leave_garbage(*_):
        cycle = types.SimpleNamespace(file=tempfile.NamedTemporaryFile())  # noqa: SIM115
        cycle.itself = cycle

    same(lambda wrap: scaled(wrap, scale, leave_garbage))


def on_copied_targets(m, x):
    targets = copy.deepcopy([{"boxes": x, "again": x, "scale": torch.tensor(2.0)}])[0]
    targets["boxes"][:, :2] *= targets["scale"]
    return net(m, targets["again"] + x)


def on_copied_views(m, x):
    whole, first = copy.deepcopy((x, x[0]))
    first += 1
    return net(m, whole)


@pytest.mark.parametrize("forward", [on_copied_targets, on_copied_views])
def test_tensors_may_be_copied_deeply(forward, caplog):
    same(lambda wrap: train(wrap(model(forward))), compiles=forward is on_copied_targets)
    assert "plain PyTorch" not in caplog.text


def test_a_checkpointed_function_prints_as_often_as_torchs(capsys):
    train(compiled(under_checkpoint(lambda m, x: print("run") or net(m, x))), 2)
    assert capsys.readouterr().out.split() == ["run"] * 4


def looks_for_a_replaced_parameter():
    for key in (id, lambda p: p):
        m = model(lambda m, x: net(m, x) * (id(m.a.weight) in m.skipped or m.a.weight in m.skipped))
        m.skipped = {key(m.a.weight)}
        with pytest.raises(autopar.CaptureError, match="has replaced that parameter"):
            autopar.compile(m, backend="eager", strategy="fsdp")(rows(0))


def test_looking_for_a_parameter_that_has_been_sharded_since_is_refused(two):
    two.run(looks_for_a_replaced_parameter)
