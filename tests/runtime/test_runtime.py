"""The compiled module in a training loop."""

import copy
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from tests.models import Lambda, Stack, gpt2, llama, text
from tests.parity import SLOW_CHIPS, assert_same_state, assert_same_step, assert_trains_alike, pair, whole


def language_model(name, mesh, rows, options):
    compiled, plain = pair({"gpt2": gpt2, "llama": llama}[name](), mesh, **options)
    assert_trains_alike(compiled, plain, lambda: text(rows))
    assert list(compiled.state_dict()) == list(plain.state_dict())
    return sum(p.to_local().numel() for p in compiled.parameters()) / sum(p.numel() for p in plain.parameters())


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 1), ({"strategy": "fsdp", "recompute": "full"}, 0.52), ({"strategy": "tp", "recompute": "selective"}, 0.55)],
)
def test_language_models_train(two, name, options, share):
    assert max(two.run(language_model, name, 2, 4, options)) <= share


@pytest.mark.parametrize(("mesh", "rows", "options"), [((2, 2), 4, {"strategy": "tp"}), ((4,), 1, {})])
def test_language_models_train_on_four_ranks(four, mesh, rows, options):
    four.run(language_model, "llama", mesh, rows, options)


def smallest():
    model, batch = llama(), text()
    with pytest.raises(autopar.InfeasibleError, match="parameters") as caught:
        autopar.compile(copy.deepcopy(model), example_kwargs=batch, memory=1, backend="eager", optimizer="sgd")
    compiled, plain = pair(model, memory=caught.value.min_memory)
    assert_same_step(compiled, plain, **batch)
    assert compiled.plan.peak_memory <= caught.value.min_memory
    assert any(region.recompute for region in compiled.plan.regions)


def test_min_memory_is_a_cap_that_works(two):
    two.run(smallest)


def ordinary_loop(built, foreach):
    def optimize(model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=foreach)

    plain = Stack().double()
    twin = copy.deepcopy(plain)
    if dist.get_rank() == 1:
        nn.init.zeros_(twin.blocks[0].up.weight)  # rank 0's weights count
    early = optimize(twin)
    compiled = autopar.compile(twin, init_device_mesh("cpu", (2,)), strategy="fsdp", backend="eager")
    optimizers = early if built == "before" else optimize(compiled), optimize(plain)
    with torch.no_grad():
        compiled.eval()(torch.randn(2, 8, dtype=torch.float64))
    for _ in range(3):
        x, y = torch.randn(2, 4, 8, dtype=torch.float64)
        for model, optimizer in zip((compiled.train(), plain), optimizers, strict=True):
            optimizer.zero_grad()
            (model(x).square().mean() + model(y).abs().mean()).backward()
            model(x + y).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    torch.testing.assert_close([whole(p) for p in compiled.parameters()], list(plain.parameters()))
    assert all(isinstance(p, DTensor) and p.grad.placements == p.placements for p in compiled.parameters())
    assert all(p.to_local().untyped_storage().nbytes() == p.numel() * 4 for p in compiled.parameters())


@pytest.mark.parametrize(("built", "foreach"), [("before", False), ("after", True)])
def test_stock_optimizers_clipping_and_accumulation(two, built, foreach):
    two.run(ordinary_loop, built, foreach)


def checkpoint_round_trip(folder):
    def start(**options):
        model = autopar.compile(gpt2(), backend="eager", **options)
        return model, torch.optim.AdamW(model.parameters(), eps=1e-3)

    def train(model, optimizer):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    batch = text()
    first, second = start(strategy="tp"), start(strategy="fsdp")
    train(*first)
    assert first[0].transformer.h[0].attn.c_attn.weight.placements[0].split_factor == 3  # by head
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*first), strict=True)), checkpoint_id=folder)
    state = dict(zip(("model", "optimizer"), get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=folder)  # before the first call lays the parameters out
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for run in (first, second):
        train(*run)
    torch.testing.assert_close(*({name: whole(p) for name, p in run[0].named_parameters()} for run in (first, second)))


def test_a_tensor_parallel_gpt2_round_trips_through_distributed_checkpoint(two, tmp_path):
    two.run(checkpoint_round_trip, tmp_path)


def dropout(options):
    def forward(m, x):
        return m.drop(m.a(x).exp()), m.drop(x)

    model, _ = pair(Lambda(forward, a=nn.Linear(64, 64), drop=nn.Dropout(0.25)), **options)
    torch.manual_seed(dist.get_rank())
    x = torch.ones(64, 64)
    y, other = model(x)
    y.sum().backward()
    torch.testing.assert_close(whole(model.a.bias.grad), y.detach().sum(0))  # backward saw forward's mask
    return [(tensor != 0).tolist() for tensor in (y, other, model(x)[0])]


def test_dropout(two):
    results = [two.run(dropout, options) for options in ({}, {"strategy": "tp"}, {"recompute": "full"})]
    assert all(masks == results[0][0] for ranks in results for masks in ranks)  # whatever the rank and the layout
    first, other_node, next_step = map(torch.tensor, results[0][0])
    assert first.float().mean() == pytest.approx(0.75, abs=0.03)
    for a, b in ((first[:32], first[32:]), (first[:, :32], first[:, 32:]), (first, other_node), (first, next_step)):
        assert (a == b).float().mean() == pytest.approx(0.625, abs=0.04)


def test_random_operators_match_in_distribution():
    def forward(_, x):
        weights = torch.tensor([1.0, 3.0])
        return (
            torch.randn_like(x),
            torch.rand_like(x),
            torch.randint(2, 5, x.shape),
            torch.bernoulli(x + 0.2),
            weights.multinomial(len(x), True),
            x.clone().exponential_(2),
        )

    samples = autopar.compile(Lambda(forward), backend="eager")(torch.zeros(40_000))
    wanted = [(0, 1), (0.5, 12**-0.5), (3, (2 / 3) ** 0.5), (0.2, 0.4), (0.75, 3**0.5 / 4), (0.5, 0.5)]
    for sample, moments in zip(samples, wanted, strict=True):
        assert (sample.float().mean().item(), sample.float().std().item()) == pytest.approx(moments, abs=0.02)


_watched, _alive = [], []


@torch.library.custom_op("tests::watch", mutates_args=())
def watch(x: torch.Tensor, is_backward: bool) -> torch.Tensor:
    """In forward, remembers its result. In backward, counts how many of those are alive."""
    result = x.clone()
    if is_backward:
        _alive.append(sum(reference() is not None for reference in _watched))
    else:
        _watched.append(weakref.ref(result.untyped_storage()))
    return result


watch.register_fake(lambda x, _: torch.empty_like(x))
watch.register_autograd(lambda ctx, grad: (watch(grad, True), None))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_saved_tensors_are_freed_during_backward(backend):
    def block():
        return Lambda(
            lambda m, x: m.c(watch(m.b(watch(m.a(x), False)), False)), **{name: nn.Linear(8, 8) for name in "abc"}
        )

    _watched.clear()
    _alive.clear()
    model = autopar.compile(nn.Sequential(block(), block(), block()), backend=backend, recompute="none")
    loss = model(torch.randn(4, 8)).sum()
    assert sum(reference() is not None for reference in _watched) == 6
    loss.backward()
    assert _alive == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_equal_gradients_do_not_share_memory(backend):
    biases = {name: nn.Parameter(torch.ones(4)) for name in "ab"}
    model = autopar.compile(Lambda(lambda m, x: (x + (m.a + m.b)).sin(), **biases), backend=backend)
    for _ in range(2):
        first, second = torch.autograd.grad(model(torch.ones(3, 4)).sum(), [model.a, model.b])
        assert torch.equal(first, second)
        assert first.data_ptr() != second.data_ptr()


def no_dtensor_dispatch():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            (seen if DTensor in types else plain).add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    model, seen, plain = pair(Stack(), strategy="fsdp")[0], set(), set()
    model(torch.ones(4, 8))
    with Spy():
        model(torch.ones(4, 8)).sum().backward()
    assert seen <= {"detach"}  # by which autograd stores a gradient
    assert {"addmm", "broadcast_", "all_to_all_single"} <= plain


def test_the_step_runs_on_local_tensors(two):
    two.run(no_dtensor_dispatch)


def bf16():
    compiled, plain = pair(
        Stack(16, 32), strategy="fsdp", precision="bf16", hardware=replace(SLOW_CHIPS, link_bandwidth=1e7)
    )
    x = torch.randn(256, 16)
    compiled(x).square().mean().backward()
    plain(x).square().mean().backward()
    assert_same_state(compiled, plain, tolerance=0.05)
    dtypes = {"broadcast_": set(), "all_to_all_single": set()}  # how CPUs gather, and how they reduce

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ in dtypes and 256 <= args[0].numel() < 1024:  # weights, not activations
                dtypes[func.overloadpacket.__name__].add(args[0].dtype)
            return func(*args, **kwargs or {})

    with Spy():
        compiled(x).sum().backward()
    return list(dtypes.values())


def test_bf16_gathers_narrow_and_reduces_wide(two):
    assert two.run(bf16)[0] == [{torch.bfloat16}, {torch.float32}]


def test_autocast_gets_its_own_variant():
    compiled, plain = pair(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    x = torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(x), plain(x))
    torch.testing.assert_close(compiled(x), plain(x))


def test_backward_twice_and_double_backward():
    compiled, plain = pair(Stack().double())
    x = torch.randn(4, 8, dtype=torch.float64)
    losses = [model(x).square().sum() for model in (compiled, plain)]
    for loss in losses:
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_state(compiled, plain)
    with pytest.raises((RuntimeError, autopar.UsageError), match="retain_graph"):
        losses[0].backward()
    with pytest.raises(autopar.UsageError, match="create_graph"):
        torch.autograd.grad(compiled(x).sum(), list(compiled.parameters()), create_graph=True)


def stale_weight():
    model, _ = pair(Stack(), strategy="tp")
    loss = model(torch.randn(4, 8)).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_weight_changed_before_backward_is_an_error(two):
    two.run(stale_weight)


def test_the_result_is_the_model():
    model = Stack()
    model.note = "kept"
    compiled = autopar.compile(model, backend="eager")
    assert (compiled.plan, compiled.graphs, compiled.note, isinstance(compiled, Stack)) == (None, [], "kept", True)
    x = torch.randn(4, 8)
    y = compiled(x)
    assert "blocks_0_forward" in compiled.graphs[0].code
    assert any("up_addmm = torch.ops.aten.addmm" in graph.code for graph in compiled.graphs)
    twin = copy.deepcopy(compiled)
    nn.init.zeros_(compiled.blocks[0].up.weight)
    torch.testing.assert_close(twin(x), y)
    assert type(pickle.loads(pickle.dumps(compiled))) is Stack
    with pytest.raises(autopar.UsageError, match="already compiled"):
        autopar.compile(compiled)
