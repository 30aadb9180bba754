"""Random sequences of tensor operations do to a sharded parameter what they do to a plain twin."""

import copy
import io
import pickle
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

import autopar
from autopar.distributed.world import join
from autopar.ir.layout import P, R, stored
from autopar.runtime.parameters.shards import Form, Share
from autopar.runtime.parameters.tensors import Sharded, shard
from tests.parity import whole


def dim(x, rng):
    return rng.randrange(x.ndim)


def assign_item(x, rng):
    x[rng.randrange(len(x))] = rng.random()


def assign_masked(x, rng):
    x[x > 0.5] = -0.25


def assign_rows(x, rng):
    x[[0, len(x) - 1][: len(x)]] = torch.randn(x.shape[1:], dtype=x.dtype)


VIEWS = [
    lambda x, rng: x.select(dim(x, rng), 0) if x.ndim > 1 else x[:],
    lambda x, rng: x[rng.randrange(len(x)) :],
    lambda x, rng: x[..., ::2],
    lambda x, rng: x.transpose(0, -1),
    lambda x, rng: x.unsqueeze(dim(x, rng)) if x.ndim < 4 else x.detach(),
    lambda x, rng: x.reshape(-1),
    lambda x, rng: x.chunk(2, dim(x, rng))[-1],
    lambda x, rng: x.data,
    lambda x, rng: x.diagonal() if x.ndim > 1 else x.contiguous(),
]
COPIES = [
    lambda x, rng: x * 2 - x.abs(),
    lambda x, rng: torch.where(x > 0, x, torch.randn(x.shape, dtype=x.dtype)),
    lambda x, rng: x.clone().float().double(),
    lambda x, rng: x + torch.randn(x.size(-1), dtype=x.dtype),
    lambda x, rng: x.sum(dim(x, rng), keepdim=True),
    lambda x, rng: x[torch.tensor([0, 0, len(x) - 1])],
    lambda x, rng: torch.cat([x, x.flip(0)]),
    lambda x, rng: x.cumsum(dim(x, rng)).softmax(-1),
    lambda x, rng: torch.randn_like(x) / (1 + x.norm()),
    lambda x, rng: x.new_ones(x.shape).maximum(x),
    lambda x, rng: torch._foreach_mul([x, x[0]], [2.0, 3.0])[0],
    lambda x, rng: copy.deepcopy(x.detach().clone()),
]
WRITES = [
    assign_item,
    assign_masked,
    assign_rows,
    lambda x, rng: x.mul_(0.5).add_(1),
    lambda x, rng: x.clamp_(-0.7, 0.9),
    lambda x, rng: x.zero_().add_(torch.randn(x.shape, dtype=x.dtype)),
    lambda x, rng: x.normal_(),
    lambda x, rng: x.copy_(torch.randn(x.size(-1), dtype=x.dtype)),
    lambda x, rng: x.sub_(x.mean()),
    lambda x, rng: x.index_fill_(dim(x, rng), torch.tensor([0]), 3.0),
    lambda x, rng: x.masked_fill_(x < 0, 0.1),
    lambda x, rng: x.fill_(torch.tensor(0.3)).addcmul_(x.clone(), x.clone()),
    lambda x, rng: torch.tanh(x.clone(), out=x),
    lambda x, rng: torch._foreach_add_([x], [torch.randn(x.shape, dtype=x.dtype)]),
    lambda x, rng: torch.ops.aten._foreach_sin.out([torch.randn(x.shape, dtype=x.dtype)], out=[x]),
    lambda x, rng: nn.init.orthogonal_(x) if x.ndim == 2 and x.is_contiguous() else nn.init.uniform_(x),
]
READS = [
    lambda x, rng: [x.norm(p).item() for p in (1, 2, 3, 0, torch.inf, -torch.inf)],
    lambda x, rng: [float(f(x)) for f in (torch.sum, torch.max, torch.min, torch.mean, torch.median, torch.argmax)],
    lambda x, rng: [bool((x > 0).any()), bool(x.isfinite().all()), torch.equal(x, x.clone()), int((x > 0).sum())],
    lambda x, rng: [norm.item() for norm in torch._foreach_norm([x, x * 2])],
    lambda x, rng: x.tolist(),
    lambda x, rng: x.detach().numpy().tolist(),
    lambda x, rng: [float(f"{x.sum():.9f}"), len(repr(x.detach().round() + 0))],
    lambda x, rng: x.max(dim(x, rng)).values.tolist(),
    lambda x, rng: saved(x).tolist(),
]


def saved(x):
    torch.save(x, file := io.BytesIO())
    found = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(found) in (torch.Tensor, nn.Parameter)
    return found


def play(parameter, seed):
    """Every value that is read on the way, and at the end all tensors, so that aliasing shows too."""
    rng, held, seen = random.Random(seed), [parameter], []
    torch.manual_seed(seed)
    with torch.no_grad():
        for _ in range(14):
            x, kind = rng.choice([parameter, *held]), rng.choice([VIEWS, VIEWS, COPIES, WRITES, WRITES, READS, None])
            if kind is None:
                parameter.data = rng.choice([torch.randn(parameter.shape, dtype=x.dtype), parameter.data * 0.9])
                continue
            result = rng.choice(kind)(x, rng)
            if kind is not WRITES:
                (seen if kind is READS else held).append(result)
    return seen, [x.tolist() for x in held]


def gradients(parameter):
    x = torch.randn(4, parameter.size(1), dtype=parameter.dtype)
    for _ in range(2):
        loss = (
            F.linear(x, parameter).tanh().sum() + parameter.square().sum() + parameter.norm() * parameter[0, :2].sum()
        )
        loss.backward()
    assert isinstance(parameter.grad, DTensor) == isinstance(parameter, DTensor)
    return parameter.grad.tolist()


def agree(mesh, layouts, rounds):
    world = join(mesh, "cpu")
    for layout in layouts:
        for seed in range(rounds):
            torch.manual_seed(seed)
            plain = nn.Parameter(torch.randn([(6, 4), (5, 3), (1, 7)][seed % 3], dtype=torch.float64))
            form = Form(tuple(plain.shape), layout, world)
            twin = nn.Parameter(Sharded(Share(plain.detach() / 2, form)) if P in layout else shard(plain, form))
            ours, theirs = ((play(p, seed), gradients(p)) for p in (twin, plain))
            torch.testing.assert_close(ours, theirs, msg=lambda text: f"{layout}, seed {seed}: {text}")  # noqa: B023
            assert isinstance(twin, DTensor) and twin.share.form.layout == tuple(R if p == P else p for p in layout)


def test_on_one_axis(two):
    two.run(agree, (2,), [(R,), (P,), stored((0,), (2,)), stored((1,), (2,))], 30)


def test_on_two_axes(four):
    four.run(agree, (2, 2), [stored(dims, (2, 2)) for dims in ((0, 1), (None, 0), (1, None))], 9)


def unseeded():
    form = Form((4, 4), (R,), join((2,), "cpu"))
    x = shard(torch.zeros(4, 4), form)
    torch.manual_seed(dist.get_rank())
    x.normal_()
    x[0] += torch.randn(4)
    return x.to_local().tolist()


def test_where_ranks_write_different_values_the_first_ranks_count(two):
    first, second = two.run(unseeded)
    assert first == second


def through_numpy():
    plain = torch.randn(4, 4)
    sharded, arrays = shard(plain, Form((4, 4), stored((0,), (2,)), join((2,), "cpu"))), []
    for x in (sharded, plain):
        array = x.numpy()
        array[abs(array) < 0.5] = 0
        x.add_(1)
        array[1:, 2] *= 3
        np.clip(array, -1, 2, out=array)
        np.fill_diagonal(array, 7)
        x[3].numpy().fill(5)
        array.copy().fill(0)
        arrays.append(pickle.loads(pickle.dumps(x.numpy())))
    assert type(arrays[0]) is np.ndarray and arrays[0].tolist() == arrays[1].tolist() == whole(sharded).tolist()


def test_a_write_to_the_array_of_a_sharded_tensor_reaches_it(two):
    two.run(through_numpy)


def past_the_dispatch():
    world = join((2,), "cpu")

    def used(x, z):
        F.batch_norm(torch.arange(8.0).view(2, 4), x[0], x[1], training=True)
        return torch.tensor([x[2, 1], x[3, 3]]), x.apply_(abs).tolist(), z.conj().imag.tolist()

    plain = torch.randn(4, 4), torch.randn(4, 4, dtype=torch.complex64)
    sharded = [shard(x, Form((4, 4), stored((0,), (2,)), world)) for x in plain]
    torch.testing.assert_close(used(*sharded), used(*plain))


def reparametrized():
    layers = nn.Linear(4, 4), nn.Linear(4, 4)
    layers[1].weight = nn.Parameter(shard(layers[0].weight, Form((4, 4), stored((0,), (2,)), join((2,), "cpu"))))
    layers[0].weight.data.copy_(layers[1].weight.full_tensor())
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", nn.Tanh())
        parametrize.remove_parametrizations(layer, "weight")
    torch.testing.assert_close(whole(layers[1].weight), layers[0].weight)


def test_a_sharded_weight_can_be_parametrized(two):
    two.run(reparametrized)


def test_what_torch_does_past_the_dispatch_reaches_the_shards(two):
    two.run(past_the_dispatch)


def refusals():
    x = shard(torch.randn(4, 4), Form((4, 4), stored((0,), (2,)), join((2,), "cpu")))
    with pytest.raises(ValueError, match="read-only"):
        x.numpy().flat[0] = 1
    with pytest.raises(ValueError, match="Assign to `.data`"):
        x.t_()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(x)
    for share in (lambda x: x.untyped_storage().fill_(0), torch.from_dlpack, lambda x: x.share_memory_()):
        with pytest.raises(ValueError, match="full_tensor"):
            share(x)
    with pytest.raises(ValueError, match="cannot share the memory"):
        torch.zeros(4, 4).data = x
    dist.all_reduce(y := x.clone())
    torch.testing.assert_close(whole(y), 2 * whole(x))


def test_what_cannot_reach_the_shards_is_refused(two):
    two.run(refusals)


def patched_on_an_earlier_reference():
    weight = (layer := nn.Linear(4, 4)).weight
    wanted, original = 2 * F.softmax(weight, -1), F.softmax
    autopar.compile(layer, backend="eager", strategy="fsdp")(torch.ones(2, 4))
    with mock.patch.object(F, "softmax", lambda *args, **kwargs: 2 * original(*args, **kwargs)):
        torch.testing.assert_close(F.softmax(weight, -1), wanted)


def test_a_scripts_patch_runs_once_on_a_parameter_that_compile_has_replaced(two):
    two.run(patched_on_an_earlier_reference)
