"""Offloaded state trains as resident state does, whatever the script does with it."""

import copy
import errno
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

import autopar
from autopar.ir.hardware import PRESETS
from autopar.runtime.offload.background import started
from autopar.runtime.offload.folder import Folder
from tests.models import VOCAB, Lambda, Stack, llama, text
from tests.parity import assert_same_state, assert_trains_alike, pair


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("autopar.runtime.offload.tier.PIECE", 50)


def whole(model):
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in model.state_dict().items()}


OPTIMIZERS = {
    "parameters": lambda ps: torch.optim.AdamW(ps, 1e-2, amsgrad=True),
    "optimizer": lambda ps: torch.optim.AdamW(ps, 1e-2),
    "all": lambda ps: torch.optim.SGD(ps, 1e-2, momentum=0.9, foreach=True),
    "activations": lambda ps: torch.optim.RMSprop(ps, 1e-3),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_script_gives_the_plain_models_results(kind, tmp_path, small_pieces):
    plain = Stack(depth=3).double()
    model = copy.deepcopy(plain)
    runs = [(each, OPTIMIZERS[kind](each.parameters())) for each in (model, plain)]  # before `compile`
    runs[0] = autopar.compile(model, backend="eager", offload=kind, offload_to=tmp_path / "away"), runs[0][1]
    scalers = [torch.amp.GradScaler("cpu") for _ in runs]
    for batches in torch.randn(3, 2, 4, 8, dtype=torch.float64):
        for (each, optimizer), scaler in zip(runs, scalers, strict=True):
            optimizer.zero_grad()
            for x in batches:
                scaler.scale(each(x).square().mean()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            each.blocks[0].up.weight.data[1].mul_(0.5)
    assert_same_state(runs[0][0], plain)
    torch.testing.assert_close(whole(runs[0][0]), plain.state_dict())
    state = [x for entry in runs[0][1].state.values() for x in entry.values() if x.ndim]
    assert {hasattr(x, "share") and x.share.is_offloaded for x in state} == {kind != "activations"}

    autopar.save(tmp_path / "saved", *runs[0])
    other = autopar.compile(Stack(depth=3).double(), backend="eager", offload="all", offload_to=tmp_path / "away")
    runs[0] = other, OPTIMIZERS[kind](other.parameters())
    autopar.load(tmp_path / "saved", *runs[0])
    for each, optimizer in runs:
        optimizer.zero_grad()
        each(batches[0]).sum().backward()
        optimizer.step()
    torch.testing.assert_close(whole(other), plain.state_dict())


def test_frozen_weights_are_read_from_their_file_until_they_are_written(tmp_path):
    plain, x = Stack(depth=3).requires_grad_(False), torch.randn(4, 8)
    safetensors.torch.save_file(plain.state_dict(), file := tmp_path / "model.safetensors")
    stored = file.read_bytes()
    with torch.device("meta"):
        model = Stack(depth=3).requires_grad_(False)
    options = {"offload": "parameters", "offload_to": tmp_path, "inference": True, "backend": "eager"}
    compiled = autopar.compile(model, weights=file, **options)
    torch.testing.assert_close(compiled(x), plain(x))
    assert all(p.share.held.source for p in compiled.parameters())
    for each in (compiled, plain):
        each.blocks[1].up.weight.mul_(2)
    torch.testing.assert_close(compiled(x), plain(x))
    assert file.read_bytes() == stored
    file.write_bytes(stored + b" ")
    with pytest.raises(autopar.UsageError, match="has been written to"):
        compiled(x)


def test_the_planner_offloads_only_what_does_not_fit(tmp_path):
    with torch.device("meta"):
        model, x = Lambda(lambda m, x: m.stack(x).mean(), stack=Stack(1024, 4096, depth=8)), torch.empty(16, 1024)
    state = 16 * sum(p.numel() for p in model.parameters())
    plans = [autopar.plan(model, example_args=x, hardware="h100", memory=int(n * state)) for n in (1.5, 0.8, 0.3)]
    assert plans[0].offload is None
    assert 0.2 * state < plans[1].offload.host_memory < 0.5 * state < plans[2].offload.host_memory < 0.95 * state
    assert plans[0].step_time < plans[1].step_time < plans[2].step_time
    assert autopar.Plan.from_json(plans[2].to_json()) == plans[2] and "Offloaded to the host's memory" in str(plans[2])
    with pytest.raises(autopar.InfeasibleError, match="With offload_to=<a folder> about"):
        autopar.plan(model, example_args=x, memory=state // 2)
    with pytest.raises(autopar.InfeasibleError, match="the host's memory is short"):
        autopar.plan(model, example_args=x, memory=state // 2, hardware=replace(PRESETS["h100"], host_memory=2**20))
    with pytest.raises(autopar.UsageError, match="needs offload_to"):
        autopar.plan(model, example_args=x, offload="all")


def test_a_folder_is_shared_swept_and_checked_for_room(tmp_path):
    (killed := tmp_path / "autopar-killed.offload").write_bytes(b"left")
    (tmp_path / "theirs.txt").touch()
    first, second = (Folder(str(tmp_path), torch.device("cpu")) for _ in range(2))
    assert not killed.exists() and len(os.listdir(tmp_path)) == 3
    del first, second
    assert os.listdir(tmp_path) == ["theirs.txt"]
    compiled = autopar.compile(Stack(), backend="eager", offload="optimizer", offload_to=tmp_path)
    full = mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(autopar.UsageError, match=r"cannot offload .* No space left"):
        compiled(torch.randn(4, 8))


def test_a_disk_that_fills_after_the_reservation_loses_nothing(tmp_path, caplog):
    """The plan has no room for the optimizer's state."""
    compiled, plain = pair(Stack().double(), offload="parameters", offload_to=tmp_path)
    compiled(x := torch.randn(4, 8, dtype=torch.float64))
    fallocate = os.posix_fallocate

    def full(file, *args):
        if os.readlink(f"/proc/self/fd/{file}").startswith(str(tmp_path)):
            raise OSError(errno.ENOSPC, "No space left on device")
        fallocate(file, *args)

    with mock.patch("os.posix_fallocate", full):
        assert_trains_alike(compiled, plain, lambda: {"x": x})
        assert not caplog.text
        for model in (compiled, plain):
            model(x).sum().backward()
            torch.optim.AdamW(model.parameters()).step()
    torch.testing.assert_close(whole(compiled), plain.state_dict())
    assert caplog.text.count("stays in memory") == 1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_impossible_cap_names_one_that_fits(accumulate):
    with torch.device("meta"):
        model, x = Lambda(lambda m, x: m.stack(x).square().mean(), stack=Stack(512, 2048, 6)), torch.empty(256, 512)
    options = {"offload": "all", "offload_to": "unused", "accumulate": accumulate, "microbatches": 1}
    options |= {"example_args": x, "backend": "eager", "hardware": autopar.Hardware(1e11, 2**34, 1e10, 1e9, 1e-4)}
    with pytest.raises(autopar.InfeasibleError) as caught:
        autopar.plan(model, memory=1, **options)
    assert autopar.plan(model, memory=caught.value.min_memory, **options).peak_memory <= caught.value.min_memory


def gradient_from_another_stage(folder):
    """The first layer's backward pass reads only what the second stage has."""

    def forward(m, x):
        for layer in m.layers:
            x = layer(x).tanh()
        return x.square().mean()

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    compiled, plain = pair(model, stages=2, microbatches=2, offload="parameters", offload_to=folder)
    assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(4, 4, 4)})
    assert compiled.plan.offload.parameters


def test_a_parameter_stays_if_its_gradient_comes_from_another_stage(two, tmp_path):
    two.run(gradient_from_another_stage, tmp_path)


def together(folder, options):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.Qwen3MoeConfig(**sizes, vocab_size=VOCAB, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2)
    model = hf.Qwen3MoeForCausalLM(config) if options.get("strategy") else llama(tie_word_embeddings=True)
    compiled, plain = pair(model, offload="all", offload_to=folder, **options)
    assert_trains_alike(compiled, plain, text)
    assert (
        compiled.plan.offload.activations and len(compiled.plan.offload.parameters) >= len(compiled.plan.parameters) - 1
    )


@pytest.mark.parametrize("options", [{"strategy": "ep"}, {"stages": 2, "microbatches": 2}])
def test_offload_with_experts_and_with_stages(two, tmp_path, options):
    two.run(together, tmp_path, options)


def test_a_thread_that_is_slow_to_go_on_keeps_no_tensor_alive():
    may_start, may_go_on = threading.Event(), threading.Event()

    class Slow(ThreadPoolExecutor):
        def submit(self, *args):
            (future := super().submit(*args)).add_done_callback(lambda _: may_go_on.wait(60))
            return future

    with Slow(1) as thread:
        given = torch.ones(4)
        wait = started(thread, lambda x: may_start.wait(60) and x + 1, given)
        may_start.set()
        tensors = [weakref.ref(given), weakref.ref(wait())]
        del given, wait
        alive = [x() is not None for x in tensors]
        may_go_on.set()
    assert alive == [False, False]


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_output_may_go_without_a_gradient(microbatches, tmp_path):
    model = Lambda(lambda m, x: (h := m.a(x).tanh(), m.b(h)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    models, x = pair(model, offload="all", offload_to=tmp_path, microbatches=microbatches), torch.randn(4, 8)
    for port in (0, 1, 0):
        for each in models:
            each(x)[port].sin().sum().backward()
        assert_same_state(*models)
