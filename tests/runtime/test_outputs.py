"""Large outputs, which stay sharded while a loss outside the model works on them."""

import copy
import gc
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.passes import traced
from autopar.runtime.outputs.deferred_gather import DeferredGathers
from autopar.runtime.outputs.tensors import SplitTensor
from tests.models import Lambda, one_layer, text
from tests.parity import SLOW_CHIPS, assert_same_state, pair, whole

ROWS, LENGTH, CLASSES = 4, 5, 24


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def with_accuracy(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten()) * (1 + (out.argmax(-1) == y).sum().item())


def distilled(out, y):
    teacher = torch.randn_like(out).softmax(-1)
    return F.kl_div((out / 2).log_softmax(-1), teacher, reduction="batchmean")


def hooked(out, y):
    out.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return out.square().mean()


def through_its_gradient(out, y):
    (grad,) = torch.autograd.grad(out.sin().sum(), out)
    return (out * grad).sum()


def in_place(out, y):
    before, view = out.exp(), (x := out * 2)[..., :3]
    x.mul_(3)
    return view.sum() + before.sin().mean() + x.transpose_(1, 2)[:, 0].sum()


def written_to_a_file(out, y):
    torch.save(out, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert repr(out).startswith("tensor(") and out.tolist() == loaded.tolist() == copy.deepcopy(out.detach()).tolist()
    return (out * torch.from_numpy(out.detach().numpy())).sum()


def with_a_metric_in_inference_mode(out, y):
    with torch.inference_mode():
        hits = (out.detach()[:, 1:].reshape(-1, CLASSES).argmax(-1) == y[:, 1:].flatten()).sum().item()
    return out.square().mean() * (1 + hits)


def gathered_in_inference_mode(out, y):
    doubled = out * 2
    with torch.inference_mode():
        out.tolist()
    return doubled.relu_().sum()


def kept_through_data(out, y):
    (memory := torch.zeros(0)).data = out.detach() * 2
    return (out * memory * out.detach().clone().apply_(abs)).sum()


ON_PARTS = [
    lambda out, y: F.cross_entropy(out[:, :-1].reshape(-1, CLASSES), y[:, 1:].flatten()),
    lambda out, y: F.cross_entropy(out.mT, y, torch.rand(CLASSES).double(), label_smoothing=0.1),
    lambda out, y: F.mse_loss(out, torch.randn(out.shape).double()) + F.l1_loss(out, torch.ones_like(out)),
    lambda out, y: F.binary_cross_entropy_with_logits(out, torch.rand_like(out)),
    lambda out, y: (out.log_softmax(-1).gather(-1, y.clamp(0)[..., None])[..., 0] * (y > 3)).sum(),
    lambda out, y: Cube.apply(out).std() + out.abs().amax() + out.mean(0).square().sum(),
    lambda out, y: F.huber_loss(*out.chunk(2, -1), reduction="none").mean((1, 2)).softmax(0)[0],
    lambda out, y: F.dropout(out, 0.5).sum(),
    *(with_accuracy, distilled, hooked, through_its_gradient, with_a_metric_in_inference_mode),
]
ON_WHOLES = [
    lambda out, y: (out[0] - out[-1]).square().sum(),
    lambda out, y: (out.flatten(1) @ out.flatten(1).T).logsumexp(0).sum(),
    lambda out, y: out[y > 3].mean(),
    *(in_place, written_to_a_file, gathered_in_inference_mode, kept_through_data),
]


def models(mesh=None, **options):
    return pair(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, CLASSES)).double(), mesh, **options)


def batch(rows=ROWS):
    y = torch.randint(CLASSES, (rows, LENGTH))
    y[0, 2:] = -100
    return torch.randn(rows, LENGTH, 8, dtype=torch.float64), y


def all_are_large():
    return mock.patch.object(traced, "LARGE_OUTPUT", 0)


def gathers_in_a_step(compiled, plain, loss, rows=ROWS):
    (x, y), losses = batch(rows), []
    with mock.patch.object(
        DeferredGathers, "gather_all", autospec=True, side_effect=DeferredGathers.gather_all
    ) as gather:
        for model in (compiled, plain):
            model.zero_grad()
            with torch.random.fork_rng():
                losses.append(loss(model(x), y))
            losses[-1].backward()
    assert type(losses[0]) is torch.Tensor
    torch.testing.assert_close(*losses)
    assert_same_state(compiled, plain)
    return gather.call_count


def any_loss(mesh, strategy):
    with all_are_large():
        compiled, plain = models(mesh, strategy=strategy)
        assert [gathers_in_a_step(compiled, plain, loss) for loss in ON_PARTS] == [0] * len(ON_PARTS)
        assert isinstance(compiled(batch()[0]), SplitTensor)
        for loss in ON_WHOLES:
            compiled, plain = models(mesh, strategy=strategy)
            assert [gathers_in_a_step(compiled, plain, loss) for _ in range(2)] == [1, 0]
            assert type(compiled(batch()[0])) is torch.Tensor


@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
def test_a_loss_gives_plain_numbers_and_gathers_only_if_it_must(two, strategy):
    two.run(any_loss, (2,), strategy)


def test_rows_may_be_split_over_two_axes(four):
    four.run(any_loss, (2, 2), "auto")


def any_rows():
    with all_are_large():
        compiled, plain = models(strategy="fsdp")
        return [gathers_in_a_step(compiled, plain, ON_PARTS[0], rows) for rows in (4, 6, 5, 8, 1)]


def test_the_batch_size_may_change(two):
    assert two.run(any_rows) == [[0] * 5] * 2


def read_alone(when):
    def look(out):
        return out.exp().mean().item(), out[-1, 0].tolist()

    def loss(out, y):
        seen.extend([look(out)] if when == "before" and dist.get_rank() == 0 else [])
        kept.extend([out] if when == "later" and dist.get_rank() == 0 else [])
        seen.extend([(out * dist.get_rank()).sum().item()] if when == "differently" else [])
        return ON_PARTS[0](out, y)

    seen, kept = [], []
    with all_are_large():
        compiled, plain = models()
        gathers_in_a_step(compiled, plain, loss)
        gathers_in_a_step(compiled, plain, ON_PARTS[0])
        seen += map(look, kept)
        gathers_in_a_step(compiled, plain, ON_PARTS[0])
    torch.testing.assert_close(seen[:1], seen[1:])
    return len(seen)


@pytest.mark.parametrize(("when", "counts"), [("before", [2, 0]), ("later", [2, 0]), ("differently", [2, 2])])
def test_one_rank_may_read_an_output_alone(two, when, counts):
    assert two.run(read_alone, when) == counts


def chained():
    with all_are_large():
        (first, plain), (second, other) = models(), pair(nn.Linear(CLASSES, 3).double())
        x = batch()[0]
        second(first(x)).square().sum().backward()
        other(plain(x)).square().sum().backward()
    assert_same_state(first, plain)
    assert_same_state(second, other)


def test_an_output_may_feed_another_compiled_model(two):
    two.run(chained)


def transposed():
    def forward(m, x):
        return m.a(x).transpose(1, 2), m.a(x).tanh().transpose(0, 1)[:, :, :4]

    with all_are_large():
        found = []
        for model in pair(Lambda(forward, a=nn.Linear(8, 6)), strategy="ddp"):
            first, second = model(torch.linspace(-1, 1, 96).view(4, 3, 8))
            flat = first.transpose(1, 2).view(-1, 6)
            (flat.square().mean() + second.transpose(0, 1)[0].sum()).backward()
            found.append([flat + 0, first.stride(), second.is_contiguous(), whole(model.a.weight.grad)])
            found[-1].append(first.tolist() and first.transpose(1, 2).view(-1))
    torch.testing.assert_close(*found)


def test_an_output_is_transposed_in_memory_as_the_models_is(two):
    transposed()
    two.run(transposed)


def keeps_nothing():
    with all_are_large():
        compiled, kept = models()[0], []
        for _ in range(4):
            (out := compiled(batch()[0])).square().mean().backward()
            kept.append(out.argmax(-1))
        del out
        gc.collect()
        assert not SplitTensor._living
        for change in (torch.Tensor.zero_, lambda x: x.data[1, 1, 1].zero_()):
            product = models()[0](batch()[0]) * (changed := torch.ones(ROWS, LENGTH, CLASSES))
            change(changed)
            with pytest.raises(autopar.UsageError, match="changed in place"):
                product.tolist()
            del product
        assert type(models(outputs="all")[0](batch()[0])) is torch.Tensor
    assert type(models()[0](batch()[0])) is torch.Tensor


def test_small_results_keep_no_output_alive_and_small_outputs_are_plain(two):
    two.run(keeps_nothing)


@pytest.mark.parametrize(
    "use",
    [torch.sum, lambda x: x.sum(), lambda x: 2 * x, lambda x: x[0], lambda x: torch.cat([x])]
    + [len, lambda x: x == 1, lambda x: torch.is_tensor(x) and x.detach().cpu().mean()],
)
def test_an_optional_output_that_is_left_out_raises_when_it_is_used(use):
    def forward(m, x):
        return {"loss": m.a(x).square().mean(), "aux": m.b(x), "absent": None}

    model = Lambda(forward, a=nn.Linear(8, 4), b=nn.Linear(8, 4))
    found = autopar.compile(model, backend="eager", hardware=SLOW_CHIPS)(torch.ones(2, 8))
    assert found["absent"] is None and found["aux"] is not None and not hasattr(found["aux"], "dtype")
    assert [key for key, x in found.items() if isinstance(x, torch.Tensor) and x.detach().dim() == 0] == ["loss"]
    with pytest.raises(autopar.UsageError, match="`aux` is not computed.*outputs='all'"):
        use(found["aux"])


def test_hidden_states_that_the_script_asks_for_are_not_left_out():
    (compiled, plain), inputs = pair(one_layer()), text()
    found, wanted = (model(**inputs, output_hidden_states=True) for model in (compiled, plain))
    for outputs in (found, wanted):
        (outputs.loss + outputs.hidden_states[0].square().sum()).backward()
    assert found.logits is found[1] is None and list(found) == list(wanted)
    assert_same_state(compiled, plain)
