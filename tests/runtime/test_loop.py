"""Ordinary training loops, on two ranks, against the same loop on plain PyTorch."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from tests.models import VOCAB, Lambda, Stack, llama, one_layer, text
from tests.parity import assert_same_state, assert_same_step, pair, whole


def assert_same_weights(compiled, plain, **tolerance):
    weights = {name: whole(parameter) for name, parameter in compiled.named_parameters()}
    torch.testing.assert_close(weights, dict(plain.named_parameters()), **tolerance)


def follows(loop, **options):
    """Runs `loop(model)` on both, which returns numbers to compare."""
    compiled, plain = pair(Stack().double(), **options)
    results = []
    for model in (compiled, plain):
        torch.manual_seed(1)
        results.append(loop(model))
    torch.testing.assert_close(*results)
    assert_same_weights(compiled, plain)


def loss(model, rows=4):
    return model(torch.randn(rows, 8, dtype=torch.float64)).square().mean()


def every_optimizer(model):
    seen = []
    for kind in (torch.optim.SGD, torch.optim.AdamW):
        for form in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == flag] for flag in (True, False))
            optimizer = kind([{"params": matrices, "weight_decay": 0.1}, {"params": rest, "lr": 0.02}], lr=0.01, **form)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            for _ in range(2):
                (loss(model) + loss(model)).backward()  # two forwards before one backward
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return seen


def evaluates_and_freezes(model):
    optimizer, seen = torch.optim.AdamW(model.parameters()), []
    for step, rows in enumerate((4, 4, 3, 1)):  # a short last batch, and one smaller than the mesh
        model.blocks[0].requires_grad_(step != 1)
        loss(model.train(), rows).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            seen.append(loss(model.eval()).item())
    return seen


def accumulates(model):
    optimizer, seen = torch.optim.AdamW(model.parameters()), []
    for passes, to_none in ((3, True), (2, False), (3, False), (4, True), (3, True)):
        for _ in range(passes):
            loss(model, 64).backward()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad(to_none)
    return seen


@pytest.mark.parametrize(
    ("loop", "options"),
    [
        (every_optimizer, {"strategy": "tp"}),
        (evaluates_and_freezes, {"strategy": "fsdp"}),
        (accumulates, {"strategy": "ddp", "accumulate": 3}),
        (accumulates, {"strategy": "fsdp", "accumulate": 3}),
    ],
)
def test_loops(two, loop, options):
    two.run(follows, loop, **options)


def reductions():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[-1] += "all_reduce" in func.name() and args[0].numel() > 1
            return func(*args, **kwargs or {})

    model, counts = pair(Stack().double(), strategy="ddp", accumulate=3)[0], []
    for _ in range(3):
        result = loss(model, 64)
        counts.append(0)
        with Spy(), mock.patch("autopar._torch.clean_slate", contextlib.nullcontext):  # which would hide from the spy
            result.backward()
    assert all(p.grad.placements == p.placements for p in model.parameters())
    return counts


def test_accumulated_gradients_are_reduced_once(two):
    first, second, last = two.run(reductions)[0]
    assert first == second == 0 < last


def test_accumulation_needs_room_for_another_copy_of_the_gradients():
    model, x = Stack(64, 256), torch.ones(512, 64)
    once, twice = (autopar.plan(model, 1, example_args=x, accumulate=n, backend="eager").peak_memory for n in (1, 2))
    assert twice - once == pytest.approx(sum(p.nbytes for p in model.parameters()), rel=0.02)


def scales_float16():
    compiled, plain = pair(Stack(), strategy="fsdp")
    scales, x = [], torch.randn(4, 8)
    for model in (compiled, plain):
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 2.0**24, 2, 2**-6)
        for _ in range(4):
            with torch.autocast("cpu", torch.float16):
                result = model(x).float().square().mean()
            scaler.scale(result).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert 2**6 <= scales[0] == scales[1] < 2**24  # the first steps overflow and are skipped, and the last are not
    assert_same_weights(compiled, plain, rtol=0, atol=1e-3)


def test_autocast_with_a_gradient_scaler(two):
    two.run(scales_float16)


def with_lora():
    import peft

    return peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )


def lora():
    compiled, plain = pair(with_lora(), strategy="fsdp", optimizer="adamw")
    assert_same_step(compiled, plain, **text())
    trained = sum(p.nbytes for p in plain.parameters() if p.requires_grad)
    assert compiled.plan.predicted.memory["optimizer"] == 2 * trained // 2


def test_frozen_weights_cost_no_optimizer_memory(two):
    two.run(lora)


def own_rows(cut):
    return slice(cut) if dist.get_rank() == 0 else slice(cut, None)


def local_with_the_loss_inside():
    compiled, plain = pair(one_layer(), batch="local")
    for rows, cut in ((4, 2), (3, 2)):
        batch = text(rows)
        losses = compiled(**{name: x[own_rows(cut)] for name, x in batch.items()}).loss, plain(**batch).loss
        torch.testing.assert_close(*losses)
        torch.autograd.backward(losses)
        assert_same_state(compiled, plain)


def local_with_the_loss_outside():
    model = Lambda(lambda m, x, shift: m.norm(m.linear(x + shift)), linear=nn.Linear(8, 4), norm=nn.BatchNorm1d(4))
    compiled, plain = pair(model.double(), batch="local", unbatched=["shift"])
    x, shift, labels = torch.randn(6, 8).double().requires_grad_(), torch.randn(8).double(), torch.randint(4, (6,))
    mine = x[own_rows(4)].detach().requires_grad_()
    F.cross_entropy(compiled(mine, shift=shift), labels[own_rows(4)]).backward()
    logits = plain(x, shift)
    ((F.cross_entropy(logits[:4], labels[:4]) + F.cross_entropy(logits[4:], labels[4:])) / 2).backward()
    assert_same_state(compiled, plain)
    torch.testing.assert_close(mine.grad, 2 * x.grad[own_rows(4)])


def local_in_every_dtype():
    model = autopar.compile(Lambda(lambda _, x: x.flip(0)), batch="local", backend="eager")
    for dtype in (torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.complex64):
        x = (torch.arange(4) % 3).to(dtype)
        assert torch.equal(model(x[own_rows(2)]), x.flip(0)[own_rows(2)])


def local_mistakes():
    model = autopar.compile(Lambda(lambda m, x, y: x.sum(0) + y.sum()), batch="local", backend="eager")
    with pytest.raises(autopar.UsageError, match="unbatched="):
        model(torch.ones(2, 3), torch.ones(2 + dist.get_rank()))
    with pytest.raises(autopar.UsageError, match="one row for each"):
        model(torch.ones(2, 3), torch.ones(2))
    with pytest.raises(autopar.UsageError, match="batch='local'"):
        autopar.compile(Stack(), backend="eager")(torch.ones(4, 8) * dist.get_rank())


@pytest.mark.parametrize(
    "case", [local_with_the_loss_inside, local_with_the_loss_outside, local_in_every_dtype, local_mistakes]
)
def test_each_rank_passes_its_own_rows(two, case):
    two.run(case)


def generates():
    plain, prompt = llama(initializer_range=0.5).eval(), torch.randint(VOCAB, (2, 5))
    compiled = autopar.compile(copy.deepcopy(plain), strategy="fsdp", backend="eager", example_args=prompt)
    program = compiled.graphs[0]
    for sampling in (False, True):
        torch.manual_seed(0)
        wanted = plain.generate(prompt, max_new_tokens=6, do_sample=sampling)
        torch.manual_seed(dist.get_rank())
        assert torch.equal(compiled.generate(prompt, max_new_tokens=6, do_sample=sampling), wanted)
    assert compiled.graphs[0] is program
    assert all(p.to_local().numel() < p.numel() for p in compiled.parameters())
    with pytest.raises(autopar.UsageError, match="different batches"):
        compiled.generate(prompt, max_new_tokens=2 + dist.get_rank())


def test_generate_gives_the_originals_tokens(two):
    two.run(generates)


def steps_with_adam(kind, options):
    compiled, plain = pair(
        nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4).requires_grad_(False), nn.Linear(4, 2)),
        backend="inductor",
        strategy="fsdp",
    )
    optimizers = [kind(model.parameters(), 0.1, weight_decay=0.1, **options) for model in (compiled, plain)]
    with (
        mock.patch.object(torch, "_fused_adam_", wraps=torch._fused_adam_) as adam,
        mock.patch.object(torch, "_fused_adamw_", wraps=torch._fused_adamw_) as adamw,
    ):
        for x in torch.randn(3, 4, 8):
            for model, optimizer in zip((compiled, plain), optimizers, strict=True):
                model(x).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(list(map(whole, compiled.parameters())), list(plain.parameters()))
    ours, theirs = (optimizer.state_dict() for optimizer in optimizers)
    assert ours["param_groups"] == theirs["param_groups"]
    for index, state in theirs["state"].items():
        torch.testing.assert_close({name: whole(x) for name, x in ours["state"][index].items()}, state)
    return adam.call_count + adamw.call_count


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.Adam, {"amsgrad": True, "maximize": True})]
)
def test_adam_steps_in_one_kernel_and_keeps_its_own_state(two, kind, options):
    assert two.run(steps_with_adam, kind, options) == [3, 3]
