"""What goes to a function in plain PyTorch and comes back, and what that does on a branch that its trial missed."""

import enum
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

import autopar
from autopar.frontend.data_dependent import guards
from tests.frontend.test_plain import plain_names
from tests.frontend.test_reach import compiled, model, rows, same, train


def apply(function, *args):
    """It runs plain."""
    next(x for x in args if torch.is_tensor(x)).detach().numpy()
    return function(*args)


def scan(step, xs):
    state = torch.zeros_like(xs[:, 0])
    for position in range(xs.size(1)):
        state = step(state + xs[:, position])
    return state[:, None] + xs


def layers():
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(2))


@pytest.mark.parametrize("name", ["apply", "scan"])
def test_a_closure_has_its_variables_as_they_were_at_the_call(name):
    def forward(m, x):
        for rate, layer in enumerate(m.layers, 1):
            gate = m.a.bias.sigmoid()
            x = (scan if name == "scan" else apply)(lambda z: layer(z).tanh() * gate / rate, x)  # noqa: B023
        return m.b(x)

    same(lambda wrap: train(wrap(model(forward, layers=layers())), 1, draw=lambda step: [rows(step, 2, 9, 8)]))
    (m := compiled(model(forward, layers=layers())))(rows(0, 2, 9, 8))
    assert plain_names(m) == {name}


class Level(enum.IntEnum):
    LOW, HIGH = 2, 3


class Forgetful:
    gain = 1

    def __getstate__(self):
        return {}


def records(m, h):
    path = []
    return apply(lambda z: path.append(z.detach()) or z, h) * path[0]


def changes_a_module_later(m, h):
    h, act.negative_slope = apply((act := nn.LeakyReLU(0.9)).forward, h), 0.1
    return apply(act, h)


def changes_a_function_later(m, h):
    def field(z):
        return z.tanh()

    for field.step in (2, 3):
        h = apply(lambda f, z: f(z) * f.step, field, h)
    return h


def changes_what_torch_wraps(m, h):
    wrapped = torch.enable_grad()((act := nn.LeakyReLU(0.9)).forward)
    h, act.negative_slope = apply(wrapped, h), 0.1
    return apply(wrapped, h)


def defines_a_class(m, h):
    for rate in (2, 3):

        class Scale:
            def __call__(self, z):
                return z * rate  # noqa: B023

        h = apply(Scale(), h)
    return h


def forgets(m, h):
    (settings := Forgetful()).gain = 3
    return apply(lambda s, z: z * s.gain, settings, h)


def marks_a_tensor(m, h):
    h.scale = 3
    return apply(lambda z: z * getattr(z, "scale", 1), h)


def gets_its_list_back(m, h):
    apply(lambda _, items: items, h, kept := [h]).append(h * 2)
    return sum(kept)


def rounds_what_is_saved(m, h):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda x: x):
        return apply(torch.square, h)


def sets_numpys_errors(m, h):
    with np.errstate(divide="raise"):
        return apply(lambda z: z * (2 if np.geterr()["divide"] == "raise" else 1), h)


def chooses_a_kernel(m, h):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return apply(lambda z: z * (1 + torch.backends.cuda.flash_sdp_enabled()), h)


def writes_to_a_view_through_numpy(m, h):
    apply(lambda z: torch.from_numpy(z.numpy()[:, :4]), (copy := h.detach() * 2)).clamp_(min=0)
    return h * copy


def switches_grad_back_on(m, h):
    with torch.no_grad():
        return apply(torch.enable_grad()(torch.tanh), h)


def sums_what_is_trained(m, h):
    with torch.no_grad():
        scale = apply(lambda _, layer: sum(x.sum() for x in layer.parameters() if x.requires_grad), h, m.a)
    return h * scale


def changes_what_a_hook_reads(m, h):
    h = apply(lambda z, box: (y := z * 1).register_hook(lambda g: g * box[0]) and y, h, box := [1])
    box[0] = 3
    return h


def writes_to_what_is_saved(m, h):
    h = apply(lambda z, scale: z * scale, h, m.scale.data)
    m.scale.data.add_(1)
    return h


@pytest.mark.parametrize(
    "use",
    [
        records,
        changes_a_module_later,
        changes_a_function_later,
        changes_what_torch_wraps,
        defines_a_class,
        forgets,
        marks_a_tensor,
        gets_its_list_back,
        rounds_what_is_saved,
        sets_numpys_errors,
        chooses_a_kernel,
        writes_to_a_view_through_numpy,
        switches_grad_back_on,
        sums_what_is_trained,
        changes_what_a_hook_reads,
        writes_to_what_is_saved,
        lambda m, h: apply(lambda task, z: z * (1 + (task is m.task)), m.task, h),
        lambda m, h: h * apply(lambda x: x * (1 + (x is m.a.bias and type(x) is nn.Parameter)), m.a.bias),
        lambda m, h: h * getattr(apply(lambda z: setattr(y := z * 2, "scale", 3) or y, h), "scale", 1),
        lambda m, h: h * (1 + (apply(lambda z: list(Level)[int(z.argmax()) % 2], h) is Level.HIGH)),
        lambda m, h: apply(lambda z: z.detach_() * 2, h) + h + m.a.bias,
        lambda m, h: apply(lambda z: torch.batch_norm_update_stats(z.detach(), m.scale, None, 0.1) and z, h),
    ],
)
def test_the_function_and_its_caller_see_the_same_objects(use):
    def script(wrap):
        m = model(lambda m, x: m.b(use(m, m.a(x))), task=types.SimpleNamespace())
        m.register_buffer("scale", torch.ones(8))
        return train(wrap(m), 2)

    same(script, compiles=False)


def halves(m, h):
    m.b.weight.data.mul_(0.5)
    return h


def halves_through_numpy(m, h):
    m.b.weight.detach().numpy()[:] *= 0.5
    return h


def appends(m, h):
    m.losses.append(h.mean())
    return h


def refuses(m, h):
    raise ValueError("too large")


class Shifted(torch.autograd.Function):
    """Like a kernel of one's own, it runs no torch function on `bias`."""

    @staticmethod
    def forward(ctx, x, bias):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0)


class Rare(nn.Module):
    def __init__(self, act, owner):
        super().__init__()
        self.act, self.owners = act, [owner]

    def forward(self, h):
        return self.act(self.owners[0], h) if h.detach().numpy().max() > 50 else h


@pytest.mark.parametrize(
    "act",
    [halves, halves_through_numpy, appends, refuses, lambda m, h: h + m.last, lambda m, h: Shifted.apply(h, m.a.bias)],
)
def test_a_branch_that_the_trial_missed(act):
    def forward(m, x):
        m.last = (h := m.a(x)).detach()
        try:
            return m.b(m.rare(h))
        except ValueError:
            return m.b(-h)

    def script(wrap):
        m = model(forward, losses=[], last=None)
        m.rare = Rare(act, m)
        whole = wrap(m)
        for scale in (1, 1, 200):
            (whole(rows(0) * scale).sum() + sum(m.losses)).backward()
        return [x.grad for x in m.parameters()], m.state_dict()

    same(script, compiles=False)


def tries_to_add(h, other):
    try:
        return h + other.mean()
    except Exception:
        return h


@pytest.mark.parametrize(
    ("use", "is_tried"),
    [
        (tries_to_add, False),
        (lambda h, x: h * (1 + torch.is_tensor(x)), False),
        (lambda h, x: h * (1 + (type(x) is torch.Tensor)), True),
    ],
)
def test_a_function_looks_at_a_tensor_that_another_module_has_stored(use, is_tried):
    def forward(m, x):
        m.last = (h := m.a(x)).detach()
        return m.b(h + m.rare(200 * (x if is_tried else h)))

    def script(wrap):
        m = model(forward, last=None)
        m.rare = Rare(lambda owner, h: use(h, owner.last), m)
        return train(wrap(m), 1)

    same(script, compiles=False)


def test_a_returned_view_of_a_buffer_follows_it():
    def script(wrap):
        m = model(lambda m, x: (m.a(x), apply(torch.flatten, m.table)))
        m.register_buffer("table", torch.ones(2, 2))
        _, view = wrap(m)(rows(0))
        m.table.add_(1)
        return view

    same(script, compiles=False)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.count.add_(1)
        return gradient, None


def test_a_write_to_a_buffer_in_its_backward_is_not_lost_silently():
    m = model(lambda m, x: apply(Counted.apply, m.a(x), m.count))
    m.register_buffer("count", torch.zeros(()))
    with pytest.raises(autopar.UsageError, match="writes to a copy of count"):
        compiled(m)(rows(0)).sum().backward()


class Recomputed(torch.autograd.Function):
    """Given the parameters it is an ODE solver's adjoint, and otherwise a reversible block."""

    @staticmethod
    def forward(ctx, x, function, *parameters):
        ctx.function = function
        ctx.save_for_backward(x, *parameters)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            y = ctx.function(x := x.detach().requires_grad_())
        if not parameters:
            y.backward(gradient)
            return x.grad, None
        first, *rest = torch.autograd.grad(y, [x, *parameters], gradient, materialize_grads=True)
        return first, None, *rest


def adjoint(m, h):
    h.detach().numpy()
    return Recomputed.apply(h, m.b, *m.b.parameters())


def reversible(m, h):
    context = m.a.weight[0]
    return apply(Recomputed.apply, h, lambda z: m.b(z * context))


@pytest.mark.parametrize("use", [adjoint, reversible])
def test_its_backward_runs_a_module_again(use):
    same(lambda wrap: train(wrap(model(lambda m, x: use(m, x * m.a.bias))), 2))


def test_a_modules_hook_finds_its_own_parameters_in_backward():
    def script(wrap):
        m, by_row = model(lambda m, x: apply(m.b, m.a(x))), {}
        m.b.register_full_backward_hook(lambda layer, _, found: by_row.update({layer.bias: found[0]}))
        wrap(m)(rows(0)).square().sum().backward()
        return by_row[m.b.bias]

    same(script)


class Tagged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.bias = bias
        return x + bias

    @staticmethod
    def backward(ctx, gradient):
        ctx.bias.by_row = gradient
        return gradient, gradient.sum(0)


def test_an_attribute_that_its_backward_sets_is_not_lost_silently():
    with pytest.raises(autopar.UsageError, match="writes to a copy of a.bias"):
        compiled(model(lambda m, x: apply(Tagged.apply, x, m.a.bias)))(rows(0)).sum().backward()


def scan_and_root(xs):
    state = xs[:, 0]
    for position in range(xs.size(1)):
        state = (state + xs[:, position]).tanh()
    return state, (state * 0).sqrt()


@pytest.mark.parametrize("function", [scan_and_root, lambda xs: apply(scan_and_root, xs[:, :2])])
def test_a_result_that_is_not_differentiated_spoils_no_gradient(function):
    def script(wrap):
        m = model(lambda m, x: function(m.a(x)))
        wrap(m)(rows(0, 2, 9, 8))[0].sum().backward()
        return m.a.weight.grad

    same(script)


@pytest.mark.parametrize("loss", [nn.MultiMarginLoss, nn.MultiLabelMarginLoss])
def test_a_margin_loss_without_a_batch_is_a_scalar(loss):
    target = torch.tensor(1 if loss is nn.MultiMarginLoss else [1, 3, -1, 0])
    same(lambda wrap: train(wrap(model(lambda m, x: loss(reduction="none")(m.b(x[0]), target))), 1))


def test_a_slice_of_a_parameter_in_an_evaluation_leaves_the_caller_in_the_graph():
    m = compiled(model(lambda m, x: x * apply(lambda z, table: table[: len(z)], x, m.a.weight)))
    with torch.no_grad():
        torch.testing.assert_close(m(rows(0)), rows(0) * m.a.weight[:6])
    assert plain_names(m) == {"apply"}


def test_a_hook_fills_the_scripts_list():
    def hooked(z, log):
        (y := z * 2).register_hook(log.append)
        return y

    def script(wrap):
        wrap(model(lambda m, x, log: m.b(apply(hooked, m.a(x), log))))(rows(0), log := []).sum().backward()
        return log

    same(script, compiles=False)


def test_a_shuffle_that_changed_nothing_in_its_trial():
    def forward(m, x):
        random.shuffle(m.order)
        for index in m.order:
            x = m.layers[index](x)
        return x

    def script(wrap):
        random.seed(0)
        return train(wrap(model(forward, layers=layers(), order=[0, 1])))

    same(script, compiles=False)


def test_a_loop_that_would_never_end_on_the_trials_values(monkeypatch):
    def forward(m, x):
        while (rate := random.random()) > 0.3:
            pass
        return m.a(x) * rate

    def script(wrap):
        random.seed(0)
        return train(wrap(model(forward)), 2)

    monkeypatch.setattr(guards, "MAX_GUESSES", 3)
    same(script)


def test_an_observer_shapes_its_statistics_in_the_first_call():
    def script(wrap):
        observer = quantization.default_fused_per_channel_wt_fake_quant()
        return train(wrap(model(lambda m, x: x @ m.observer(m.a.weight), observer=observer)))

    same(script, compiles=False)


def scan_and_tell(xs):
    state = torch.zeros_like(xs[:, 0])
    for position in range(xs.size(1)):
        state = (state + xs[:, position]).tanh()
    return state, xs.size(1) > 8


def test_a_loop_gives_other_constants_at_another_length():
    def forward(m, x):
        state, is_long = scan_and_tell(m.a(x))
        return m.b(-state if is_long else state)

    same(lambda wrap: train(wrap(model(forward)), draw=lambda step: [rows(step, 2, 7 + step, 8)]))


def test_a_draw_that_cannot_decide_is_joined_by_a_value_in_place():
    def forward(m, x):
        skips = torch.rand([]) < 0.0
        skips |= x.sum() > 0
        return m.b(m.a(-x if skips else x))

    same(lambda wrap: train(wrap(model(forward)), 1))


def test_a_dropped_layer_that_overflows_spoils_no_gradient():
    def forward(m, x):
        x = m.a(x)
        for layer in m.layers:
            if torch.rand([]) < 1e-9:
                x = layer(x)
        return m.b(x)

    m = compiled(model(forward, layers=layers()))
    nn.init.constant_(m.layers[0].weight, torch.inf)
    m(rows(0)).sum().backward()
    assert m.a.weight.grad.isfinite().all()
