"""One trace serves many calls. Each must find, and change, what plain PyTorch's would."""

import collections
import dataclasses
import functools
import queue
import sqlite3
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train
from tests.parity import SLOW_CHIPS, assert_same_state, loss_of


class Scaled(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden / float(np.abs(hidden.detach().numpy()).max())


class Scan(nn.Linear):
    def forward(self, x):
        states = [x[:, 0]]
        for position in range(1, x.size(1)):
            states.append(super().forward(x[:, position] + states[-1]).tanh())
        return torch.stack(states, 1)


# The script replaces an object by its like


def layer_that_runs_plain(wrap, kind=Scaled, shape=()):
    m = wrap(model(lambda m, x: m.b(m.layer(x)), layer=kind(8, 8)))
    return train(m, 2, lambda m, step: step and setattr(m, "layer", kind(8, 8)), draw=lambda step: [rows(step, *shape)])


def layer_that_loops(wrap):
    return layer_that_runs_plain(wrap, Scan, (2, 9, 8))


class Noting(nn.Module):
    def forward(self, x):
        self.notes["scale"] = x.detach().mean()
        return self.scaled(x)

    def scaled(self, x):
        return x * self.notes.get("scale", 1.0) / float(np.abs(x.detach().numpy()).max())


def dict_that_a_plain_function_reads(wrap):
    m = wrap(model(lambda m, x: m.noting(m.a(x)), noting=Noting()))
    return train(m, 2, lambda m, _: setattr(m.noting, "notes", {}))


def module_that_is_a_key(wrap):
    def renew(m, _step):
        seen.clear()
        m.b = nn.Linear(8, 4)
        m.b.register_forward_hook(lambda module, _, out: seen.update({module: out.detach()}))

    seen = {}
    return train(wrap(model(net)), 2, renew, lambda m, _: seen.get(m.b))


def closure_of_a_new_hook(wrap):
    def renew(m, _step):
        def hook(_module, _args, out):
            nonlocal seen
            seen = out.detach()

        seen, m.b = None, nn.Linear(8, 4)
        m.b.register_forward_hook(hook)
        readers.append(lambda: seen)

    readers = []
    return train(wrap(model(net)), 2, renew, lambda *_: readers[-1]())


def record_with_slots(wrap):
    def forward(m, x):
        m.record.out = (out := net(m, x)).detach()
        return out

    kind = dataclasses.make_dataclass("Record", ["out"], slots=True, namespace={"__module__": __name__})
    return train(wrap(model(forward)), 2, lambda m, _: setattr(m, "record", kind(None)), lambda m, _: m.record.out)


def array_that_starts_again(wrap):
    def advance(m, step):
        m.position = np.zeros(8, "float32") if step % 2 == 0 else np.add(m.position, 1, out=m.position)

    return train(wrap(model(lambda m, x: net(m, x + torch.from_numpy(m.position)))), before=advance)


def function_picked_by_name(wrap):
    m = model(lambda m, x: getattr(m.choices, m.kind)(net(m, x)), choices=types.SimpleNamespace(), kind="chosen")
    return train(wrap(m), 2, lambda m, step: setattr(m.choices, "chosen", (torch.tanh, F.relu)[step]))


# The first call differs


def first_call_stores_elsewhere(wrap):
    def forward(m, x):
        m.seen[m.phase] = (out := net(m, x)).detach()
        m.phase = "later"
        return out

    return train(wrap(model(forward, seen={}, phase="first")), 2, after=lambda m, _: m.seen)


def halved_later(x, is_first):
    return x / float(np.abs(x.detach().numpy()).max()) * (1 if is_first else 0.5)


def first_call_tells_a_plain_function(wrap):
    def forward(m, x):
        out, m.is_first = halved_later(net(m, x), m.is_first), False
        return out

    return train(wrap(model(forward, is_first=True)), 2)


# The call writes where no attribute leads


def list_of_a_class(wrap):
    class Collecting(nn.Linear):
        seen = []  # noqa: RUF012

        def forward(self, x):
            self.seen.append(x.detach())
            return super().forward(x)

    return train(wrap(nn.Sequential(Collecting(8, 4))), 2), Collecting.seen


def default_of_a_method(wrap):
    class Ramp:
        def next(self, calls={"count": 0}):  # noqa: B006
            calls["count"] += 1
            return calls["count"]

    return train(wrap(model(lambda m, x: net(m, x) * m.ramp.next(), ramp=Ramp())))


def hook_on_all_modules(wrap):
    def collect(seen, module, _args, out):
        if type(module) is nn.Linear:
            seen.append(out.detach())
        else:
            seen.append(len(list(module.children())))

    seen = []
    with nn.modules.module.register_module_forward_hook(functools.partial(collect, seen)):
        return train(wrap(model(net)), 2), seen


def patch_that_counts(wrap):
    def linear(*args):
        counts["linear"] += 1
        return original(*args)

    counts, original = collections.Counter(linear=0), F.linear
    with mock.patch.object(F, "linear", linear):
        return train(wrap(model(net)), 2), dict(counts)


def settings_that_are_memoized(wrap, size=None):
    def forward(m, x):
        settings("train").sizes.append(len(x))
        return net(m, x) * settings("train").scale

    settings = functools.lru_cache(size)(lambda _name: types.SimpleNamespace(sizes=[]))
    seen = train(wrap(model(forward)), 2, lambda _, step: setattr(settings("train"), "scale", 1.0 + step))
    return seen, settings("train").sizes


def settings_in_a_bounded_cache(wrap):
    return settings_that_are_memoized(wrap, 4)


def numbers_written_to_constants(wrap):
    def forward(m, x):
        torch.max(x[0], 0, out=(top := torch.zeros(()), place := torch.zeros((), dtype=torch.int64)))
        return net(m, x) * (top.item() + place.item())

    return train(wrap(model(forward)), 2)


def bits_of_a_counter(wrap):
    def forward(m, x):
        m.state = (m.state * 5 + 3) & 15
        return net(m, x) * m.state

    return train(wrap(model(forward, state=2)), after=lambda m, _: torch.tensor(m.state))


def work_that_fx_would_leave_out(wrap):
    return train(wrap(model(lambda m, x: net(m, x) * (1 if torch.fx._symbolic_trace.is_fx_tracing() else 2))), 1)


def ctc_under_autocast(wrap):
    m = model(lambda m, x: F.ctc_loss(m.b(x).log_softmax(-1), torch.tensor([[1, 2]]), [6], [2]))
    with torch.autocast("cpu", torch.bfloat16):
        return wrap(m)(rows(0, 6, 1, 8))


def feature_beside_an_unused_distance(wrap):
    m = wrap(model(lambda m, x: (m.b(hidden := m.a(x)), hidden, (hidden[:, None] - hidden).square().sum(-1).sqrt())))
    out, feature, _ = m(rows(0))
    feature.retain_grad()
    loss_of(out).backward()
    return feature.grad, m.a.weight.grad


def pieces_that_are_copied(wrap):
    def forward(m, x, sizes):
        hidden = m.a(x)
        pieces = [piece.contiguous().add_(1) for piece in hidden.split(sizes.tolist(), 1)]
        return m.b(torch.cat(pieces, 1) * hidden)

    return train(wrap(model(forward)), 1, draw=lambda step: [rows(step), torch.tensor([3, 5])])


# A plain function passes no gradient to an operand


def either(first, second, x):
    return 2 * (first if x.numpy()[0, 0] > 0 else second)


def branch_that_a_plain_function_ignores(wrap):
    m = model(lambda m, x: m.b(either(m.a(x), m.c(x), x)), c=nn.Linear(8, 8))
    return train(wrap(m), 2, draw=lambda step: [rows(step).abs() * (-1) ** step])


def both_scaled(first, second):
    return first / (scale := float(np.abs(first.detach().numpy()).max())), second / scale


def result_that_the_script_ignores(wrap):
    m, seen = wrap(model(lambda m, x: both_scaled(m.a(x), m.b(x)))), []
    for port in (0, 1):
        loss_of(m(rows(0))[port]).backward()
        seen.append([p.grad for p in m.parameters()])
        m.zero_grad()
    return seen


@pytest.mark.parametrize(
    "script",
    [
        layer_that_runs_plain,
        layer_that_loops,
        dict_that_a_plain_function_reads,
        module_that_is_a_key,
        closure_of_a_new_hook,
        record_with_slots,
        array_that_starts_again,
        function_picked_by_name,
        first_call_stores_elsewhere,
        first_call_tells_a_plain_function,
        list_of_a_class,
        default_of_a_method,
        hook_on_all_modules,
        patch_that_counts,
        settings_that_are_memoized,
        settings_in_a_bounded_cache,
        numbers_written_to_constants,
        bits_of_a_counter,
        work_that_fx_would_leave_out,
        ctc_under_autocast,
        feature_beside_an_unused_distance,
        pieces_that_are_copied,
        branch_that_a_plain_function_ignores,
        result_that_the_script_ignores,
    ],
)
def test_a_compiled_script_agrees_with_its_twin(script):
    same(script)


def test_a_patch_of_torch_may_assign_to_its_closure():
    def linear(*args):
        nonlocal calls
        calls += 1
        return original(*args)

    calls, original = 0, F.linear
    with mock.patch.object(F, "linear", linear):
        train(compiled(model(net)), 2)
    assert calls == 4


def test_a_librarys_tracker_hears_of_each_call():
    library = types.ModuleType("tracker")
    source = "def log(): db.execute('insert into calls values (1)')\ndef post(): queue.put(1)"
    exec(compile(source, "/site-packages/tracker.py", "exec"), vars(library))
    library.db, library.queue = sqlite3.connect(":memory:"), queue.Queue()
    library.db.execute("create table calls (one)")
    for report in (library.log, library.post):
        train(compiled(model(lambda m, x: m.report() or net(m, x), report=report)))
    assert library.db.execute("select count(*) from calls").fetchone()[0] == library.queue.qsize() == 3
    library.db.close()


def test_a_method_that_returns_its_model_returns_the_compiled_one():
    class WithPrior(nn.Linear):
        def set_prior(self, prior):
            self.bias.detach().copy_(prior)
            return self

    m = compiled(WithPrior(8, 4))
    assert m.set_prior(torch.ones(4)) is m and m.bias.eq(1).all()


def _ignored_branch_on_ranks(wrap):
    def build():
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        return model(lambda m, x: m.layers(either(m.a(x), m.c(x), x)), c=nn.Linear(8, 8), layers=layers)

    ours, plain = wrap(build()), build()
    for m in (ours, plain):
        loss_of(m(rows(0, 8, 8).abs())).backward()
    assert plain.c.weight.grad is None
    assert_same_state(getattr(ours, "module", ours), plain)


@pytest.mark.parametrize("wrap", [autopar.compile, autopar.DistributedDataParallel])
def test_a_branch_that_a_plain_function_ignores_gets_no_gradient_on_two_ranks(two, wrap):
    two.run(_ignored_branch_on_ranks, functools.partial(wrap, backend="eager", hardware=SLOW_CHIPS))
