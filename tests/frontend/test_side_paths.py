"""The model's tensors and code where no torch function mode sees them: inside torch's functions, and in backward."""

import collections
import enum
import gc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.autograd import Variable

from tests.frontend.test_crossing import apply as in_plain_pytorch
from tests.frontend.test_reach import LIBRARY, compiled, model, net, rows, same, train

Pair = collections.namedtuple("Pair", "first second")
SETTINGS = {"scale": 1.0}


def scale():
    return SETTINGS["scale"]


def function(backward):
    """The identity, with `backward(gradient, *tensors)`."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *tensors):
            ctx.save_for_backward(*tensors)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors), *[None] * len(ctx.saved_tensors)

    return Function.apply


def hooked(x, hook):
    x.register_hook(hook)
    return x


MASKED, BY_NUMBER = function(torch.mul), function(lambda gradient, x: gradient * x.tolist()[0][0])


@pytest.mark.parametrize(
    "use",
    [
        lambda m, h: MASKED(h, m.pair.first),
        lambda m, h: BY_NUMBER(h, m.pair.first),
        lambda m, h: hooked(h, lambda gradient: gradient * m.pair.first),
        lambda m, h: h * Variable(m.pair.first),
        lambda m, h: m.cell(h, m.pair)[0],
    ],
)
def test_a_tensor_in_a_tuple_is_no_constant(use):
    def script(wrap):
        m = model(lambda m, x: m.b(use(m, m.a(x))), cell=nn.LSTMCell(8, 8), pair=None)
        return train(wrap(m), 2, lambda m, step: setattr(m, "pair", Pair(rows(step + 5), rows(step + 9))))

    same(script)


def test_nor_is_another_tensor_in_its_memory():
    def script(wrap):
        m = model(lambda m, x: net(m, x * nn.Parameter(m.held[0], requires_grad=False)), held=None)
        return train(wrap(m), 2, lambda m, step: setattr(m, "held", (rows(step + 5),)))

    same(script, compiles=False)


class Width:
    def __index__(self):
        return int(scale())


class Scaled:
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return args[0] * scale()


@torch.overrides.wrap_torch_function(lambda x: (x,))
def overridable(x):
    return x * scale()


REVERSED = function(lambda gradient: -scale() * gradient)


def attack(m, x):
    (gradient,) = torch.autograd.grad(REVERSED(m.a(start := x.detach().requires_grad_())).sum(), start)
    return net(m, x + gradient)


def unpacks(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x * scale()):
        return net(m, x)


def distance(a, b):
    return (a - b).abs().sum(1) * scale()


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: net(m, x)[:, : Width()],
        lambda m, x: torch.mul(net(m, x), Scaled()),
        lambda m, x: overridable(net(m, x)),
        lambda m, x: F.triplet_margin_with_distance_loss(m.a(x), x, -x, distance_function=distance),
        attack,
        unpacks,
    ],
)
def test_what_the_script_reads_inside_a_torch_function_is_compared(forward):
    same(lambda wrap: train(wrap(model(forward)), 2, lambda _, step: SETTINGS.update(scale=1.0 + step)))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_closure_of_a_function_that_only_torch_leads_to_is_compared(is_frozen, monkeypatch):
    gain = 1.0

    def change(_, step):
        nonlocal gain
        gain = 1.0 + step

    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.matmul(a, b) * gain)
    try:
        if is_frozen:
            gc.freeze()
        same(lambda wrap: train(wrap(model(lambda m, x: net(m, x @ m.a.weight))), 2, change), compiles=not is_frozen)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (F, "softmax", lambda h: F.softmax(h, -1)),
        (F, "dropout", nn.Dropout(0.0)),
        (torch.Tensor, "tanh", lambda h: h.tanh()),
        (torch.Tensor, "norm", lambda h: h * h.norm()),
        (torch.Tensor, "softmax", lambda h: F.softmax(h, -1)),
        (torch, "relu", F.relu),
        (F, "softmax", lambda h: in_plain_pytorch(lambda z: F.softmax(z, -1), h)),
    ],
)
def test_a_patch_around_a_function_of_torchs_runs_once(owner, name, use, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs) * scale())

    def script(wrap):
        return train(wrap(model(lambda m, x: m.b(use(m.a(x))))), 2, lambda _, step: SETTINGS.update(scale=2.0 + step))

    same(script)


def test_statistics_that_an_operator_updates_without_saying_so():
    def forward(m, x):
        mean, var = torch.batch_norm_update_stats(x, m.norm.running_mean, m.norm.running_var, 0.1)
        return net(m, (x - mean) / var)

    same(lambda wrap: train(wrap(model(forward, norm=nn.BatchNorm1d(8))), 2))


@pytest.mark.parametrize("name", ["__matmul__", "softmax"])
def test_an_operator_that_is_patched_between_calls(name):
    original, layer = getattr(torch.Tensor, name), nn.Softmax(-1)

    def script(wrap):
        def change(_, step):
            if step:
                patch.setattr(torch.Tensor, name, lambda *args: 2 * original(*args))

        with pytest.MonkeyPatch.context() as patch:
            return train(wrap(model(lambda m, x: net(m, m.layer(x @ m.a.weight)), layer=layer)), 2, change)

    same(script)


def values_that_change(wrap):
    class Mode(enum.Enum):
        WIDE = [1.0]

    class Table:
        def __getitem__(self, _):
            return 1.0

    def forward(m, x):
        return net(m, x)[m.cut] * Mode.WIDE.value[0] * float(m.record["gain"]) * m.table[0]

    records = np.ones(1, dtype=[("gain", "f4")])
    m = model(forward, cut=slice(stop := torch.tensor(2)), record=records[0], table=Table())
    changes = [
        lambda: stop.add_(1),
        lambda: Mode.WIDE.value.insert(0, 2.0),
        lambda: records["gain"].fill(3),
        lambda: setattr(Table, "__getitem__", lambda *_: 5.0),
    ]
    return train(wrap(m), 5, lambda _, step: step and changes[step - 1]())


def divergence_that_is_registered_later(wrap):
    class Posterior(distributions.Normal):
        pass

    m = wrap(model(lambda m, x: distributions.kl_divergence(Posterior(m.a(x), 1.0), Posterior(x, 1.0))))
    register = distributions.register_kl(Posterior, Posterior)
    return train(m, 2, lambda _, step: step and register(lambda p, q: (p.loc - q.loc).abs()))


def owner_of_a_registered_backward(wrap):
    class Annealer:
        def backward(self, _ctx, gradient):
            return gradient * self.gain

    @torch.library.custom_op("side_paths::annealed", mutates_args=())
    def annealed(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    annealed.register_fake(torch.empty_like)
    annealed.register_autograd((annealer := Annealer()).backward)
    m = wrap(model(lambda m, x: torch.ops.side_paths.annealed(net(m, x))))
    return train(m, 2, lambda _, step: setattr(annealer, "gain", 1.0 + step))


def library_in_an_attribute(wrap):
    m = model(lambda m, x: net(m, x) * m.tracker.config.scale, tracker=LIBRARY)
    return train(wrap(m), 2, lambda _, step: setattr(LIBRARY.config, "scale", 1.0 + step))


def dtype_of_an_idle_autocast(wrap):
    m = wrap(model(lambda m, x: net(m, x) * 100 * torch.finfo(torch.get_autocast_dtype("cpu")).eps))
    first = m(rows(0))
    with torch.autocast("cpu", torch.float16, enabled=False):
        return first, m(rows(0))


@pytest.mark.parametrize(
    "script",
    [
        values_that_change,
        divergence_that_is_registered_later,
        owner_of_a_registered_backward,
        library_in_an_attribute,
        dtype_of_an_idle_autocast,
    ],
)
def test_a_change_is_followed(script):
    same(script)


def test_checks_that_are_switched_on_later_raise(monkeypatch):
    m = compiled(model(lambda m, x: distributions.Normal(m.a(x), x).mean * float(np.tanh(np.float64(1) / 0))))
    monkeypatch.setattr(distributions.Distribution, "_validate_args", False)
    with np.errstate(divide="ignore"):
        m(rows(0))
        distributions.Distribution.set_default_validate_args(True)
        with pytest.raises(Exception, match="parameter scale"):
            m(rows(0))
        m(rows(0).abs())
    with np.errstate(divide="raise"), pytest.raises(Exception, match="divide by zero"):
        m(rows(0).abs())


def clip(gradient):
    (gradient := gradient.clone()).data = gradient.data.clamp(-1e-3, 1e-3)
    return gradient


CLIPPED = function(clip)


def copies_of_chunks(m, x):
    h = m.a(x)
    chunks = [chunk.contiguous() for chunk in h.split(1, 1)]
    h.zero_()
    return torch.cat(chunks, 1)


def chunks_without_gradients(m, x):
    h = m.a(x)
    with torch.no_grad():
        chunks = h.split(1, 1)
    return torch.cat([2 * chunk for chunk in chunks], 1) + h


def chunks_joined_into(m, x):
    torch.cat([2 * chunk for chunk in x.split(1, 1)], 1, out=(out := torch.zeros_like(x)))
    return net(m, out)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(CLIPPED(m.a(x))),
        copies_of_chunks,
        chunks_without_gradients,
        chunks_joined_into,
        lambda m, x: net(m, x).take(torch.tensor(3)),
        lambda m, x: (net(m, x), torch.fft.irfft(m.a.weight), torch.fft.irfft(m.b.weight)),
    ],
)
def test_a_graph_computes_what_its_twin_does(forward):
    same(lambda wrap: train(wrap(model(forward)), 1))


def test_a_loss_that_is_summed_in_place_over_calls():
    def forward(m, x):
        m.total += m.a(x).square().mean()
        return m.b(x)

    def script(wrap):
        m = wrap(model(forward, total=0))
        (m(rows(0)).sum() + m(rows(1)).sum() + m.total).backward()
        return [p.grad for p in m.parameters()]

    same(script)


def test_a_warning_that_a_filter_makes_an_error_can_be_caught():
    def forward(m, x):
        try:
            warnings.warn("deprecated", stacklevel=1)
        except UserWarning:
            x = 2 * x
        return net(m, x)

    with warnings.catch_warnings(action="error"):
        same(lambda wrap: wrap(model(forward))(rows(0)), compiles=False)


def test_draws_keep_to_their_ranges_and_to_vmap():
    def forward(m, x):
        each, alike = (torch.vmap(F.dropout, randomness=kind)(x) for kind in ("different", "same"))
        narrow, waves = torch.empty_like(x, dtype=torch.bfloat16), torch.empty_like(x, dtype=torch.complex64)
        return each, alike, narrow.uniform_(1, 2), torch.rand_like(waves), waves.normal_(), net(m, x[:, :8])

    torch.manual_seed(0)
    each, alike, narrow, uniform, normal, _ = (m := compiled(model(forward)))(torch.ones(64, 64))
    assert m.plan and (alike == alike[0]).all() and not (each == each[0]).all()
    assert 1 <= narrow.min() < narrow.max() < 2
    assert abs(uniform.mean() - (0.5 + 0.5j)) < 0.02 and abs(normal.imag.var() - 0.5) < 0.05
