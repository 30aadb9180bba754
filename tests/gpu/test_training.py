"""Models train on one GPU as they do in plain PyTorch."""

import gc
import itertools
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import autopar
from autopar.runtime import replay
from tests.cards import winning
from tests.gpu.twins import BF16, dense, no_fallbacks, padded, pair, trains
from tests.huggingface.test_experts import gpt_oss, qwen
from tests.models import VOCAB, gpt2, llama, text
from tests.parity import assert_same_state, assert_same_step, whole
from tests.passes.test_live_tokens import Multiplications


def wide(**sizes):
    return llama(**{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1} | sizes)


def packed():
    return dense(2) | {"position_ids": torch.arange(128, device="cuda").expand(2, -1) % 50, "use_cache": False}


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCAB, **sizes, dropout_rate=0, decoder_start_token_id=0)
    )


def bert():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.BertForMaskedLM(
        hf.BertConfig(vocab_size=4099, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )


def sparsely_labelled():
    ids = dense()["input_ids"]
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand_like(ids, dtype=torch.float32) > 0.15, -100)}


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.AvgPool2d(2), nn.Conv2d(16, 8, 1))


CASES = {
    "llama": (wide, dense, {}),
    "llama in bf16": (wide, dense, BF16),
    "an odd vocabulary, padded": (lambda: wide(vocab_size=1027), padded, BF16),
    "packed": (wide, packed, BF16),
    "gpt2, recomputed": (lambda: gpt2(n_positions=48), padded, {"recompute": "full"}),
    "a head with a bias and an odd vocabulary": (bert, sparsely_labelled, BF16),
    "a length that cuDNN takes only as it is fixed": (wide, lambda: dense(4, 197), BF16),
    "t5": (t5, padded, {}),
    "microbatches": (wide, padded, {"microbatches": 2}),
    "experts": (lambda: qwen(num_experts_per_tok=12), padded, BF16),
    "experts with biases and sinks": (gpt_oss, padded, {}),
    "convolutions": (convolutional, lambda: {"input": torch.randn(4, 3, 16, 16, device="cuda")}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_alike(name):
    build, draw, options = CASES[name]
    trains(build, draw, steps=5, **options)


@pytest.mark.parametrize("way", ["cudnn", "flash", "variable-length flash", "tiles"])
def test_each_way_to_attend(way):
    with winning(way), mock.patch.dict("autopar.ops.autotune._VERDICTS", clear=True):
        trains(wide, dense if way in ("cudnn", "flash") else lambda: padded(4, 128), backend="eager", **BF16)


@pytest.mark.parametrize("way", ["runs", "gathered"])
def test_padding_is_left_out_and_a_batch_from_the_cpu_needs_no_wait(way):
    with winning(way), mock.patch.dict("autopar.ops.autotune._VERDICTS", clear=True):
        with mock.patch.object(replay, "MAX_SECONDS", 0):  # a CUDA graph multiplies every token
            compiled = trains(lambda: wide(num_key_value_heads=4, vocab_size=1027), lambda: padded(4, 128), **BF16)
        batch = text(4, 128)
        try:
            torch.cuda.set_sync_debug_mode("error")
            with Multiplications() as work:
                compiled(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    weights = sum(x.weight.numel() for x in compiled.modules() if isinstance(x, nn.Linear))
    assert 0 < work.count <= 1.15 * 3 * weights * batch["attention_mask"].sum()


def test_lengths_change():
    lengths = itertools.cycle([48, 33, 70, 41])
    trains(wide, lambda: padded(4, next(lengths)), steps=4, **BF16)


def test_float8():
    """Its rounding moves each gradient by about a tenth."""
    sizes = {"hidden_size": 1024, "intermediate_size": 1024}
    compiled = trains(lambda: wide(**sizes), lambda: dense(8), precision="fp8", tolerance=0.3)
    assert any("scaled_mm" in graph.code for graph in compiled.graphs)


def test_float16_with_a_scaler():
    compiled, plain = pair(wide(), backend="eager")
    batch = padded()
    for model in (compiled, plain):
        scaler, optimizer = torch.amp.GradScaler(), torch.optim.SGD(model.parameters(), 0.1)
        with torch.autocast("cuda", torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
    assert_same_state(compiled, plain, 0.01)


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_adapters_on_quantized_weights(format):
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    compiled, plain = pair(peft.get_peft_model(wide(), config), quantize=format)
    plain.load_state_dict({key: whole(x) for key, x in compiled.state_dict().items()})
    assert_same_step(compiled, plain, **padded())


def test_the_start_asks_nothing_of_a_cpp_compiler():
    """Inductor's search for the CPU's vector width took over a minute on the GPU's host."""
    with mock.patch("torch._inductor.cpu_vec_isa.valid_vec_isa_list", side_effect=AssertionError):
        trains(lambda: wide(intermediate_size=72), lambda: dense(3, 40))


@pytest.mark.parametrize(("draw", "is_replayed"), [(dense, True), (padded, True), (dense, False)])
def test_a_healthy_step_never_makes_the_host_wait(draw, is_replayed):
    with winning("tiles"), mock.patch.dict("autopar.ops.autotune._VERDICTS", clear=True):
        with mock.patch.object(replay, "MAX_SECONDS", replay.MAX_SECONDS * is_replayed):
            compiled, batch = trains(wide, draw, steps=6, **BF16), draw()
        torch.cuda.set_sync_debug_mode("error")
        try:
            compiled(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("share", [1, 0.6, 0.35])
def test_the_peak_is_under_the_cap_and_near_the_prediction(share):
    gc.collect()  # earlier tests' models
    with torch.device("cuda"):
        model = llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=4, vocab_size=8192)
    batch, options = dense(16, 1024), {"precision": "bf16", "offload": "none"}
    cap = int(share * autopar.plan(model, example_kwargs=batch, **options).peak_memory)
    others = torch.cuda.memory_allocated() - sum(p.nbytes for p in model.parameters())
    model = autopar.compile(model, memory=cap, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    with no_fallbacks():
        for step in range(4):
            if step == 1:
                torch.cuda.reset_peak_memory_stats()
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated() - others
    print(f"cap {cap}, predicted {model.plan.peak_memory}, measured {peak}")
    assert 0.8 * model.plan.peak_memory <= peak <= cap


@pytest.mark.parametrize("beams", [1, 2])
def test_generation(beams):
    compiled, plain = pair(wide(eos_token_id=None, initializer_range=0.2).eval(), inference=True)
    for _ in range(3):
        ids = torch.randint(3, VOCAB, (2, 9), device="cuda")
        with no_fallbacks(), winning("a CUDA graph"):
            ours = compiled.generate(ids, max_new_tokens=12, num_beams=beams)
        assert torch.equal(ours, plain.generate(ids, max_new_tokens=12, num_beams=beams))


def test_the_trainer_moves_the_model_and_trains(tmp_path):
    from autopar.huggingface import Trainer

    plain, rows = wide(), [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, VOCAB, (8, 16))]
    (model := wide()).load_state_dict(plain.state_dict())
    model = autopar.compile(model, batch="local", backend="eager")
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1}
    for kind, trained in ((Trainer, model), (hf.Trainer, plain)):
        kind(trained, hf.TrainingArguments(tmp_path, **settings), train_dataset=rows).train()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
