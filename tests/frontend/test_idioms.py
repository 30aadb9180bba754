"""What models do beyond tensor arithmetic gives plain PyTorch's result: from a graph, or else uncompiled."""

import array
import collections
import functools
import io
import logging
import random
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.models import Lambda
from tests.parity import assert_same_state, assert_same_step, pair, whole

LABELS = torch.arange(6) % 4


def model_of(forward, **attributes):
    return Lambda(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 4), **attributes).double()


def rows(*shape):
    return torch.randn(*(shape or (6, 8)), dtype=torch.float64)


def net(m, x):
    return m.b(m.a(x).tanh())


def assert_same_steps(models, count=3):
    for _ in range(count):
        assert_same_step(*models, rows())
    torch.testing.assert_close(*({name: whole(x) for name, x in each.state_dict().items()} for each in models))


def penalty(m, x):
    scale = torch.ones((), requires_grad=True)
    loss = F.cross_entropy(net(m, x) * scale, LABELS)
    return loss + torch.autograd.grad(loss, scale, create_graph=True)[0] ** 2


def meta_learning(m, x):
    (gradient,) = torch.autograd.grad(F.cross_entropy(net(m, x), LABELS), m.b.weight, create_graph=True)
    return F.cross_entropy(F.linear(m.a(x), m.b.weight - gradient), LABELS)


def forces(m, x):
    h = m.a(x.requires_grad_()).view(1, 2, 6, 4)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        energy = F.scaled_dot_product_attention(h, h, h, is_causal=True).square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0]


def forces_of_a_loop(m, x):
    state = 0
    for column in m.a(x.requires_grad_()).unbind(1):
        state = (state + column).tanh()
    return torch.autograd.grad(state.sum(), x, create_graph=True)[0]


def clipped_weights(m, x):
    m.a.weight.data = m.a.weight.data.clamp(-0.1, 0.1)
    return net(m, x)


def frozen_meanwhile(m, x):
    m.b.requires_grad_(False)
    result = net(m, x)
    m.b.requires_grad_(True)
    return result + m.b(x)


def marks_a_weight(m, x):
    factor = 2 if hasattr(m.a.weight, "is_used") else 1
    m.a.weight.is_used = True
    return net(m, x) * factor


@functools.cache
def triangle(size):
    return torch.ones(size, size, dtype=torch.float64).tril()


def first_call(m, x):
    factor, m.is_first = torch.tensor(3.0 if m.is_first else 1.0), False
    return net(m, x) * factor


def catches(m, x):
    try:
        return net(m, x) * float(x.numpy().max())
    except RuntimeError:
        return net(m, x)


def inverts(m, x):
    try:
        return net(m, x) + torch.linalg.inv(x[:4, :4] * 0).sum()
    except torch.linalg.LinAlgError:
        return net(m, x)


def seeds_python(m, x):
    random.seed(0)
    return net(m, x) * random.random()


COMPILED = [
    penalty,
    meta_learning,
    forces,
    forces_of_a_loop,
    clipped_weights,
    frozen_meanwhile,
    marks_a_weight,
    first_call,
    catches,
    inverts,
    seeds_python,
    lambda m, x: net(m, x) * (2 if type(x) is torch.Tensor else 3),
    lambda m, x: triangle(6) @ net(m, x),
    lambda m, x: net(m, x) * {"0": 2, "1": 3}.get(f"{(x[0, 0] > 0).long()}", 4),
    lambda m, x: net(m, x) * len(str(int(x[0, 0] * 100))),
    lambda m, x: net(m, x) * (2 if isinstance(x.max().item(), float) else 3),
]


@pytest.mark.parametrize("forward", COMPILED)
def test_an_idiom_compiles(forward, caplog):
    models = pair(model_of(forward, is_first=True))
    assert_same_steps(models)
    assert models[0].plan is not None and "uncompiled" not in caplog.text


def inner_backward(m, x):
    F.cross_entropy(m.b(x), LABELS).backward()
    return m.a(x)


def swaps_data(m, x):
    real, m.a.weight.data = m.a.weight.data, m.a.weight.data.sign()
    result = net(m, x)
    m.a.weight.data = real
    return result


def hooks_a_weight(m, x):
    m.a.weight.register_hook(lambda grad: grad / 2)
    return net(m, x)


def forked_noise(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return net(m, x + torch.randn_like(x))


def seeds_the_generator(m, x):
    torch.default_generator.manual_seed(0)
    return net(m, x + torch.randn_like(x))


def counts_classes(m, x):
    m.counts[x.argmax().item()] += 1
    return net(m, x) * float(m.counts[:48].sum())


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(grad)
        return None, ctx.x.grad


def tags_its_result(m, x):
    (result := net(m, x)).tag = 1
    return result


UNCOMPILED = [
    inner_backward,
    swaps_data,
    hooks_a_weight,
    forked_noise,
    seeds_the_generator,
    counts_classes,
    tags_its_result,
    lambda m, x: Recomputed.apply(m.b, m.a(x)),
    lambda m, x: net(m, x) + (0 if m.b.bias.grad is None else m.b.bias.grad.clone()),
    lambda m, x: net(m, x) * (2 if x.data_ptr() == m.a.weight.data_ptr() else 3),
    lambda m, x: net(m, x) * next(m.steps),
    lambda m, x: net(m, x) * int(m.digits.read(1)),
    lambda m, x: net(m, x) + torch.randn(4, generator=torch.Generator().manual_seed(3)),
    lambda m, x: net(m, x) * m.far.inner.inner.inner.draws.random(),
    lambda m, x: m.b(checkpoint(m.norm, m.a(x), use_reentrant=False)),
]


@pytest.mark.parametrize("forward", UNCOMPILED)
def test_an_idiom_runs_uncompiled_and_says_so(forward, caplog):
    far = types.SimpleNamespace(draws=np.random.default_rng(0))
    for _ in range(3):
        far = types.SimpleNamespace(inner=far)
    parts = {"steps": iter(range(1, 9)), "far": far, "norm": nn.BatchNorm1d(8), "counts": np.ones(20_000)}
    assert_same_steps(pair(model_of(forward, digits=io.StringIO("123"), **parts)))
    assert caplog.text.count("runs uncompiled") == 1


def uncompiled_on_shards():
    assert_same_steps(pair(model_of(inner_backward), strategy="fsdp"))
    compiled, plain = pair(model_of(net), strategy="fsdp")
    assert_same_step(compiled, plain, x := rows())
    weights = [w := rows(8, 8).requires_grad_(), w.detach().requires_grad_()]
    for model, weight in zip((compiled, plain), weights, strict=True):
        torch.func.functional_call(model, {"a.weight": 2 * weight}, x).square().sum().backward()
    torch.testing.assert_close(*(weight.grad for weight in weights))
    assert_same_step(compiled, plain, x)
    with pytest.raises(autopar.CaptureError, match="own rows"):
        pair(model_of(swaps_data), batch="local")[0](x)


def test_uncompiled_calls_on_two_ranks(two):
    two.run(uncompiled_on_shards)


def test_an_uncompiled_call_does_not_ignore_the_cap():
    with pytest.raises(autopar.CaptureError, match=r"(?s)`backward`.*test_idioms.py:\d+.*memory"):
        pair(model_of(inner_backward), memory="1GiB")[0](rows())


def test_the_model_compiles_again_after_a_call_that_unfreezes():
    def forward(m, x):
        m.a.requires_grad_(True)
        return net(m, x)

    model = model_of(forward)
    model.a.requires_grad_(False)
    assert_same_steps(models := pair(model))
    assert models[0].plan is not None


@pytest.mark.parametrize("read", [time.perf_counter, lambda: np.random.default_rng().random()])
def test_the_clock_and_entropy_are_read_at_each_call(read):
    model, x = pair(model_of(lambda m, x: net(m, x) * read()))[0], rows()
    assert len({model(x)[0, 0].item() for _ in range(3)}) == 3


def test_older_views_keep_the_data_that_forward_replaces():
    models = pair(model_of(clipped_weights))
    olds = [model.a.weight.data for model in models]
    assert_same_steps(models, 1)
    torch.testing.assert_close(*olds)


def test_an_argument_that_is_returned_is_itself():
    assert pair(model_of(lambda m, x: (net(m, x), x)))[0](x := rows())[1] is x


def test_a_new_leaf_that_a_hook_collects_gets_its_gradient():
    def saliency(model):
        model.a.requires_grad_(False).register_forward_hook(lambda _m, _x, y: seen.append(y.requires_grad_()))
        model(x).square().sum().backward()
        return seen.pop().grad

    seen, x = [], rows()
    torch.testing.assert_close(*map(saliency, pair(model_of(net))))


def test_forward_mode_differentiation():
    x, direction = rows(), rows()
    with torch.no_grad():
        torch.testing.assert_close(*(torch.func.jvp(m, (x,), (direction,)) for m in pair(model_of(net))))


def test_a_tensor_that_is_passed_twice_is_one():
    models, x = pair(model_of(lambda m, x, y: net(m, x + y) * (2 if x is y else 3))), rows()
    for other in (rows(), x, rows()):
        assert_same_step(*models, x, other)


def test_strides_and_attributes_of_an_argument():
    def run(model):
        x, tagged = torch.arange(48.0).double().view(8, 6), torch.ones(6, 8).double()
        tagged.weight_of_batch = 2
        return model(x.T.clone(memory_format=torch.contiguous_format)), model(x.T), x, model(tagged)

    model = model_of(lambda m, x: net(m, x.contiguous().div_(48)) * getattr(x, "weight_of_batch", 1))
    torch.testing.assert_close(*map(run, pair(model)))


def test_the_layout_that_an_argument_passes_on():
    def forward(m, x):
        h = x * m.a.bias
        return h * (2 if h.is_contiguous(memory_format=torch.channels_last) else 1)

    models, x = pair(model_of(forward)), rows(2, 3, 4, 8)
    for each in (x, x.contiguous(memory_format=torch.channels_last)):
        assert_same_step(*models, each)


def test_a_loggers_level(caplog):
    models = pair(model_of(lambda m, x: net(m, x) * (1 + logging.getLogger("script").isEnabledFor(logging.DEBUG))))
    assert_same_steps(models, 1)
    with caplog.at_level(logging.DEBUG, "script"):
        assert_same_steps(models, 1)


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = nn.Linear(8, 8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        states = [0]
        for column in self.used(x).unbind(1):
            states.append((states[-1] + column).tanh())
        return torch.stack(states[1:], 1)


def idle_in_a_loop(options):
    models = pair(nn.Sequential(Scan(), Scan()).double(), **options)
    assert_same_steps(models, 2)
    assert models[0][0].idle.grad is None and any("loop" in graph.code for graph in models[0].graphs)


def scanned(x, weight):
    state = 0
    for column in x.unbind(1):
        state = (state + column * weight[0]).tanh()
    return state


def by_numpy(x, weight):
    return x * weight * float(np.abs(x.detach().numpy()).max())


@pytest.mark.parametrize("function", [scanned, by_numpy])
def test_a_parameter_that_is_an_argument_of_a_loop_or_plain_function_gets_its_gradient(function):
    assert_same_steps(pair(model_of(lambda m, x: function(m.a(x), m.gain), gain=nn.Parameter(torch.ones(8)))))


def test_a_parameter_that_a_loop_leaves_out_gets_no_gradient(two):
    idle_in_a_loop({})
    two.run(idle_in_a_loop, {"stages": 2, "microbatches": 2})


class Settings(dict):
    def items(self):
        return list(super().items())


class Owner:
    scale = 1.0


def optimizer():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)


HOLDERS = {
    "a dict's subclass": (lambda: Settings(k=1.0), lambda x: x["k"], lambda x: x.update(k=2.0)),
    "a large array": (lambda: np.ones(20_000), lambda x: float(x[-1]), lambda x: x.fill(2)),
    "a large list": (lambda: [1.0] * 20_000, lambda x: x[-1], lambda x: x.__setitem__(-1, 2.0)),
    "a buffer": (lambda: array.array("d", [1]), lambda x: x[0], lambda x: x.__setitem__(0, 2)),
    "an optimizer": (optimizer, lambda x: x.param_groups[0]["lr"], lambda x: x.param_groups[0].update(lr=2.0)),
    "a tensor's attribute": (lambda: torch.ones(1), lambda x: getattr(x, "k", 1), lambda x: setattr(x, "k", 2)),
    "a computed name": (
        lambda: types.SimpleNamespace(part0=Owner()),
        lambda x: getattr(x, f"part{len(LABELS) % 2}").scale,
        lambda x: setattr(x.part0, "scale", 2),
    ),
    "a chain": (lambda: collections.ChainMap({"k": 1}), lambda x: x["k"], lambda x: x.update(k=2)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_inside_an_object_is_followed(name):
    make, read, change = HOLDERS[name]
    models = pair(model_of(lambda m, x: net(m, x) * read(m.held), held=make()))
    assert_same_steps(models, 1)
    for model in models:
        change(model.held)
    assert_same_steps(models, 1)


@pytest.mark.parametrize("refer", [weakref.proxy, lambda x: types.MappingProxyType(vars(x))])
def test_a_change_behind_a_proxy_is_followed(refer):
    owner, models = Owner(), pair(model_of(lambda m, x: net(m, x) * functools.reduce(scale_of, [m.owner], 1)))
    for model in models:
        model.owner = refer(owner)
    for owner.scale in (2.0, 3.0):  # noqa: B020
        assert_same_steps(models, 1)


def scale_of(_, owner):
    return owner["scale"] if isinstance(owner, types.MappingProxyType) else owner.scale


def test_a_length_in_a_key_is_guarded_and_one_in_a_message_is_not():
    def keyed(m, x):
        return m.a(x) * {"len16": 2}.get(f"len{x.size(1)}", 1)

    def checked(m, x):
        torch._assert(x.ndim == 3, f"{x.size(1)} is a length")
        return m.a(x)

    for forward, count in ((keyed, 4), (checked, 2)):
        models, programs = pair(model_of(forward)), []
        for length in (12, 17, 16, 13):
            assert_same_step(*models, rows(2, length, 8))
            programs.append(models[0].plan)
        assert len(set(map(id, programs))) <= count


def scan(m, x):
    state, found = 0, []
    for step in m.a(x).unbind(1):
        found.append(state := m.turn(m, state + step))
    return torch.stack(found, 1)


def test_a_loop_runs_backward_as_it_ran_forward():
    models, x = (
        pair(model_of(lambda m, x: scan(m, x), turn=lambda m, h: h.tanh() if m.training else h / 2)),
        rows(4, 12, 8),
    )
    for model in models:
        loss = model(x).square().sum()
        model.eval()
        loss.backward()
        assert not model.training
    assert models[0].plan.plain
    assert_same_state(*models)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: grad / grad.norm().clamp(min=1))


TURNS = {
    "nothing": (lambda m, h: F.layer_norm(h.view(-1, 2, 4).softmax(-1).flatten(1), [8]), True),
    "a large norm": (lambda m, h: torch.where(h.abs().max() > 5, h / 2, h), False),
    "a rare comparison": (lambda m, h: h * (h.flip(0, 1) < 3), False),
    "the number of rows": (lambda m, h: h / h.numel(), False),
    "positions": (lambda m, h: h * torch.arange(h.numel()).view(h.shape), False),
    "a reshape": (lambda m, h: h.T.reshape(h.shape), False),
    "its backward": (lambda m, h: Clipped.apply(h), False),
}


@pytest.mark.parametrize("name", TURNS)
def test_a_loop_is_split_only_if_nothing_mixes_its_rows(name):
    turn, is_rolled = TURNS[name]
    plan = autopar.plan(
        model_of(lambda m, x: scan(m, x), turn=turn), 2, example_args=rows(4, 7, 8), hardware="h100", strategy="ddp"
    )
    assert bool(plan.plain) == is_rolled


@pytest.mark.parametrize("copy", [torch.clone, F.normalize])
def test_a_copy_is_not_changed_under_backward(copy):
    model = model_of(lambda m, x: m.a(x) @ copy(m.bank).T)
    model.register_buffer("bank", rows(5, 8))
    x, models = rows(), pair(model, recompute="full")
    for each in models:
        loss = each(x).square().sum()
        each.bank.add_(2)
        loss.backward()
    assert_same_state(*models)


def test_state_that_backward_reads_must_not_change_before_it():
    settings = {"strength": 1.0}

    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: -grad * settings["strength"])

    loss = pair(model_of(lambda m, x: Reversal.apply(m.a(x))))[0](rows()).sum()
    settings["strength"] = 2.0
    with pytest.raises(autopar.UsageError, match="strength"):
        loss.backward()


class Carry(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, side: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))


@pytest.mark.parametrize("used", [0, 1])
def test_a_constant_gradient_counts_only_if_its_output_does(used):
    models, x = pair(model_of(lambda m, x: (Carry.apply((h := m.a(x)).tanh(), h.square().mean()), m.b(h)))), rows()
    for model in models:
        model(x)[used].square().sum().backward()
    assert_same_state(*models)


def same_seed():
    model, x = pair(model_of(lambda m, x: F.dropout(m.a(x))), strategy="fsdp")[0], rows(8, 8)
    model(x)
    with torch.no_grad():
        model(rows(6, 8))
        torch.manual_seed(1)
        first = model(x)
    torch.manual_seed(1)
    torch.testing.assert_close(model(x), first)


def test_one_seed_gives_one_mask_in_every_program(two):
    two.run(same_seed)
