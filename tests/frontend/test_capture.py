"""What unedited models do, on two ranks with everything split."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.models import Lambda, Stack, llama, text
from tests.parity import assert_same_state, assert_same_step, assert_trains_alike, loss_of, pair, whole


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def tied():
    model = Lambda(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model.b.weight = model.a.weight
    return model


def frozen_and_unused():
    model = Lambda(lambda m, x: m.b(m.a(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 4), unused=nn.Linear(3, 3))
    model.b.weight.requires_grad_(False)
    return model


def with_average(m, x):
    y = m.a(x)
    result = y * m.mean  # backward needs the value from before the update
    with torch.no_grad():
        scale = m.a(x).abs().mean()
        m.mean = 0.9 * m.mean + 0.1 * y.mean(0)
        m.steps += 1
    return result / scale


def averaging():
    model = Lambda(with_average, a=nn.Linear(8, 4))
    model.register_buffer("mean", torch.ones(4))
    model.register_buffer("steps", torch.zeros((), dtype=torch.int64))
    return model


def in_place(m, x):
    y = m.a(x)
    y[:, :2] *= 3
    y += x
    return F.relu(y, inplace=True)


def checkpointed(reentrant):
    return Lambda(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=reentrant), a=nn.Linear(8, 8), b=Stack(depth=1))


MODELS = {
    "tied": tied,
    "frozen and unused": frozen_and_unused,
    "batch norm": lambda: Lambda(lambda m, x: m.n(m.n(m.a(x)).sin()), a=nn.Linear(8, 4), n=nn.BatchNorm1d(4)),
    "buffers by hand": averaging,
    "custom backward": lambda: Lambda(lambda m, x: m.b(Reverse.apply(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 2)),
    "in place": lambda: Lambda(in_place, a=nn.Linear(8, 8)),
    "checkpointed": lambda: checkpointed(False),
    "checkpointed reentrantly": lambda: checkpointed(True),
    "constants": lambda: Lambda(
        lambda m, x: m.a(x) * torch.tensor([1.0, 2.0]) + m.c, a=nn.Linear(8, 2), c=torch.ones(2)
    ),
    "returns a parameter": lambda: Lambda(lambda m, x: (m.a.bias, x, m.a(x), m.a(x)), a=nn.Linear(8, 2)),
    "scalar parameter": lambda: Lambda(lambda m, x: x * m.s, s=nn.Parameter(torch.tensor(2.0))),
    "spectral norm": lambda: Lambda(lambda m, x: m.a(x), a=nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4))),
    "weight norm": lambda: Lambda(lambda m, x: m.a(x), a=nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))),
    "recurrent": lambda: Lambda(lambda m, x: m.a(x.view(2, 2, 8))[0], a=nn.LSTM(8, 4)),
    "encoder layer": lambda: Lambda(lambda m, x: m.a(x.view(2, 2, 8)), a=nn.TransformerEncoderLayer(8, 2, 8, 0.0)),
}


def trains(name):
    assert_trains_alike(*pair(MODELS[name]().double()), lambda: {"x": torch.randn(4, 8, dtype=torch.float64)})


@pytest.mark.parametrize("name", MODELS)
def test_model_trains(two, name):
    two.run(trains, name)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    parts: dict
    note: str


def structures():
    def forward(m, first, *, more, scale=1.0):
        y = m.a(first["x"][0] + more.left) * scale
        return Result({"y": [y, None], "count": more.right.sum()}, "done")

    compiled, plain = pair(Lambda(forward, a=nn.Linear(8, 4)).double())
    x, found = torch.randn(4, 8, dtype=torch.float64), []
    for model in (compiled, plain):
        leaf = x.clone().requires_grad_()
        result = model({"x": [leaf]}, more=Pair(x, torch.arange(4)), scale=2.0)
        assert (type(result), result.note, result.parts["y"][1]) == (Result, "done", None)
        assert type(result.parts["y"][0]) is torch.Tensor
        loss_of(result).backward()
        found.append((result.parts, leaf.grad))
    torch.testing.assert_close(*found)
    assert_same_state(compiled, plain)


def test_nested_inputs_and_outputs_and_an_input_that_requires_grad(two):
    two.run(structures)


def variants():
    switch = Lambda(lambda m, x: m.n(m.d(m.a(x))) + (m.b(x) if m.adapter else 0), adapter=True)
    switch.a, switch.b, switch.n, switch.d = nn.Linear(8, 4), nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout(0.0)
    models = pair(switch.double())
    changes = [
        lambda m: None,
        lambda m: m.eval(),
        lambda m: m.train(),
        lambda m: setattr(m, "adapter", False),
        lambda m: m.a.bias.requires_grad_(False),
        lambda m: m.n.register_forward_hook(lambda _m, _x, y: y * 3),
        lambda m: setattr(m.d, "p", 1.0),
    ]
    for change, rows in zip(changes, (4, 4, 3, 4, 4, 4, 4), strict=True):
        for model in models:
            change(model)
            model.zero_grad()
        x = torch.randn(rows, 8, dtype=torch.float64)
        assert_same_step(*models, x)
    with torch.no_grad():
        torch.testing.assert_close(models[0](x), models[1](x))
        assert not models[0](x).requires_grad


def test_each_change_gets_its_own_variant(two):
    two.run(variants)


def hugging_face_outputs():
    model = llama()
    model.gradient_checkpointing_enable()
    batch = text()
    compiled, plain = pair(model)
    result = compiled(**batch)
    assert (type(result), result.logits, list(result)) == (type(plain(**batch)), None, ["loss"])
    assert_same_step(compiled, plain, **batch)
    with torch.no_grad():
        ours, theirs = compiled.eval()(**batch), plain.eval()(**batch)
    torch.testing.assert_close(ours.logits, theirs.logits)
    torch.testing.assert_close(ours.past_key_values.layers[1].keys, theirs.past_key_values.layers[1].keys)
    everything = autopar.compile(copy.deepcopy(plain).train(), backend="eager", outputs="all")
    torch.testing.assert_close(everything(**batch).logits, theirs.logits)


def test_hugging_face_outputs(two):
    two.run(hugging_face_outputs)


def unused_output():
    heads = Lambda(lambda m, x: (m.a(x), (m.b(x) * 0).log() + m.a(x)), a=nn.Linear(8, 2), b=nn.Linear(8, 2))
    compiled, plain = pair(heads)
    x = torch.randn(4, 8)
    for model in (compiled, plain):
        model(x)[0].square().sum().backward()
    assert compiled.b.weight.grad is None
    assert whole(compiled.a.weight.grad).isfinite().all()
    assert_same_state(compiled, plain)


def test_an_unused_output_gives_no_gradient_and_no_nan(two):
    two.run(unused_output)


def test_an_unused_argument_does_not_shift_the_others():
    model = autopar.compile(Lambda(lambda m, b, c, a=None: b - c * torch.tensor([2.0])), backend="eager")
    a, b, c = torch.randn(3, 4)
    torch.testing.assert_close(model(b=b, c=c), b - 2 * c)
    torch.testing.assert_close(model(a=a, b=b, c=c), b - 2 * c)


def test_a_changed_input_is_changed_for_the_caller():
    model = autopar.compile(Lambda(lambda m, x, y: m.a(x.mul_(2) + y), a=nn.Linear(2, 2)), backend="eager")
    x = torch.ones(3, 2)
    model(x, torch.ones(3, 2))
    assert x.eq(2).all()
    torch.testing.assert_close(model(x, x), model.a(torch.full((3, 2), 8.0)))
    assert x.eq(4).all()


def test_planning_allocates_nothing():
    with torch.device("meta"):
        model, x = Stack(2**16, 2**18), torch.empty(2**12, 2**16)
    plan = autopar.plan(model, 64, example_args=x, hardware="h100")
    up = next(node for region in plan.regions for node in region.nodes if node.name == "blocks.1.up:addmm")
    assert (up.flops, up.results) == (2 * 2**12 * 2**16 * 2**18, ("float32[4096, 262144]",))
    assert up.line.startswith("models.py:")
