"""Steps that are replayed as CUDA graphs, and what scripts do around them."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import autopar
from autopar.runtime import replay
from tests.cards import winning
from tests.gpu.twins import BF16, dense, pair, trains
from tests.huggingface.test_experts import qwen
from tests.models import Lambda, Stack
from tests.parity import assert_same_state


@contextlib.contextmanager
def replays():
    with winning("a CUDA graph"), mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replayed:
        replayed.side_effect = torch._C._CUDAGraph.replay
        yield replayed


def loss(model, x):
    return model(x).sub(x).square().mean()


def accumulates(model, x, _):
    for scale in (1, 2, 3):
        loss(model, x * scale).backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def keeps_its_outputs(model, x, _):
    (y := model(x)).square().mean().backward()
    return y


def keeps_a_gradient(model, x, _):
    loss(model, x := x.clone().requires_grad_()).backward()
    return x.grad


def retains_the_graph(model, x, _):
    (y := model(x)).square().mean().backward(retain_graph=True)
    other = model(x.flip(0))
    (y * other).mean().backward()


def skips_a_backward(model, x, step):
    found = loss(model, x)
    if step != 5:
        found.backward()
    return found


def evaluates(model, x, _):
    found = loss(model, x)
    with torch.no_grad():
        y = model.eval()(x)
    model.train()
    found.backward()
    return y


def loads_and_freezes(model, x, step):
    if step == 5:
        model.load_state_dict(
            {name: value.flip(-1) if value.ndim else value for name, value in model.state_dict().items()}
        )
    model[0].weight.requires_grad_(step != 7)
    loss(model, x).backward()


def uses_another_stream(model, x, step):
    stream = torch.cuda.Stream() if step % 2 else torch.cuda.current_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        loss(model, x * 2).backward()
    torch.cuda.current_stream().wait_stream(stream)


def empties_the_cache(model, x, _):
    found = loss(model, x)
    torch.cuda.empty_cache()
    torch.full((2**20,), torch.nan, device="cuda")
    found.backward()


HABITS = [
    *(accumulates, keeps_its_outputs, keeps_a_gradient, retains_the_graph, skips_a_backward),
    *(evaluates, loads_and_freezes, uses_another_stream, empties_the_cache),
]


@pytest.mark.parametrize("habit", HABITS)
def test_a_script_gets_what_it_would_without_graphs(habit):
    models = pair(nn.Sequential(nn.Linear(64, 128, False), nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 64)))
    batches, found = torch.randn(10, 256, 64, device="cuda"), []
    with replays() as replayed:
        for model in models:
            optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
            for step, x in enumerate(batches):
                optimizer.zero_grad(set_to_none=step % 3 > 0)
                seen.append(habit(model, x, step))
                optimizer.step()
            found.append(seen)
    assert replayed.call_count >= 4
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert_same_state(*models)


def test_dropout_differs_between_replays_and_backward_repeats_it():
    model = Lambda(lambda m, x: nn.functional.dropout(x * m.scale, 0.5), scale=nn.Parameter(torch.ones(64)))
    compiled, x, seen = autopar.compile(model.cuda()), torch.ones(8, 64, device="cuda"), set()
    with winning("a CUDA graph"):
        for _ in range(6):
            compiled.zero_grad()
            (y := compiled(x)).sum().backward()
            assert torch.equal(compiled.scale.grad, y.sum(0))
            seen.add(tuple(y.flatten().tolist()))
    assert len(seen) == 6


def test_a_small_step_is_replayed():
    with replays() as replayed:
        trains(Stack, lambda: {"x": torch.randn(6, 8, device="cuda")}, steps=6)
    assert replayed.call_count >= 6


def test_experts_in_bf16_are_replayed_with_each_batchs_routing():
    with replays() as replayed:
        trains(lambda: qwen(num_experts_per_tok=12), lambda: dense(4, 48), steps=7, **BF16)
    assert replayed.call_count >= 8


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train_and_are_not_replayed(kind):
    def build():
        return Lambda(lambda m, x: m.rnn(x)[0], rnn=kind(16, 24, 2, batch_first=True, bidirectional=True))

    with replays() as replayed:
        trains(build, lambda: {"x": torch.randn(4, 9, 16, device="cuda")}, steps=5)
    assert not replayed.called


def test_a_failed_capture_leaves_the_gpu_as_it_was():
    stream, x = torch.cuda.current_stream(), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        replay.record(lambda: [x * x.sum().item()])
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing()
    assert torch.rand(4, device="cuda").sum() > 0
    torch.cuda.empty_cache()
    run, (y,) = replay.record(lambda: [x * 2])
    x += 1
    run()
    assert y.tolist() == [4] * 4
