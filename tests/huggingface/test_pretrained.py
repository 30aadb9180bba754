"""A pretrained model that is read in shards is the one that transformers would have loaded."""

import copy
import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from transformers import AutoModelForCausalLM

import autopar
from autopar.api import open_weights
from autopar.huggingface import from_pretrained
from autopar.runtime.parameters.loading import point_at
from tests.frameworks import OPTIONS
from tests.models import VOCAB, gpt2, llama, one_layer, text
from tests.parity import assert_same_step, whole

LAYERS = ["q_proj", "down_proj"]


def eagerly(kind, source, **arguments):
    return kind.from_pretrained(source, **arguments)


def state(model):
    return {name: whole(x).detach() for name, x in [*model.state_dict().items(), *model.named_buffers()]}


def on_both(script, *args):
    for load in (from_pretrained, eagerly):
        torch.manual_seed(0)
        yield script(load, *args)


def unread(model):
    return {name for name, x in model.named_parameters() if getattr(x, "reader", None)}


def new_head(load, folder):
    return load(hf.AutoModelForSequenceClassification, folder / "llama", num_labels=3, dtype=torch.bfloat16)


def grown_vocabulary(load, folder):
    model = load(AutoModelForCausalLM, folder / "gpt2")
    model.resize_token_embeddings(VOCAB + 3)
    return model


def dora_and_a_saved_head(load, folder):
    config = peft.LoraConfig(target_modules=LAYERS, use_dora=True, modules_to_save=["lm_head"])
    return peft.get_peft_model(load(AutoModelForCausalLM, folder / "llama").bfloat16(), config)


def stored_adapter(load, folder):
    return peft.PeftModel.from_pretrained(load(AutoModelForCausalLM, folder / "llama"), folder / "adapter")


def merged_adapter(load, folder):
    return load(peft.AutoPeftModelForCausalLM, folder / "adapter").merge_and_unload()


def stacked_experts(load, folder):
    return load(AutoModelForCausalLM, folder / "mixtral")


def layers_kept_in_float32(load, folder):
    return load(hf.AutoModelForSeq2SeqLM, folder / "t5", dtype=torch.float16)


def shards_of_torchs(load, folder):
    return copy.deepcopy(load(AutoModelForCausalLM, folder / "bin"))


SCRIPTS = {
    new_head: ["score"],
    grown_vocabulary: ["wte"],
    dora_and_a_saved_head: ["lora_"],
    stored_adapter: ["lora_"],
    merged_adapter: LAYERS,
    stacked_experts: [],
    layers_kept_in_float32: [],
    shards_of_torchs: [],
}
"""Each with the parameters that may be in memory before `compile`."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    mixtral = hf.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=3)
    t5 = hf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, vocab_size=VOCAB)
    models = {"llama": one_layer(), "gpt2": gpt2(n_layer=1), "mixtral": hf.MixtralForCausalLM(mixtral)}
    models |= {"t5": hf.T5ForConditionalGeneration(t5), "wide": llama(num_hidden_layers=1, hidden_size=96)}
    for name, model in models.items():
        model.save_pretrained(folder / name)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=LAYERS)
    adapted = peft.get_peft_model(eagerly(AutoModelForCausalLM, folder / "llama"), config)
    for x in (x for x in adapted.parameters() if x.requires_grad):
        torch.nn.init.normal_(x)
    adapted.save_pretrained(folder / "adapter")
    models["llama"].config.save_pretrained(folder / "bin")
    tensors = models["llama"].state_dict()
    where = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(where.values()):
        torch.save({name: x for name, x in tensors.items() if where[name] == file}, folder / "bin" / file)
    (folder / "bin/pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    return folder


def loads_alike(script, folder):
    ours, theirs = on_both(script, folder)
    names = {name for name, _ in ours.named_parameters() if not any(part in name for part in SCRIPTS[script])}
    assert unread(ours) >= names
    compiled = autopar.compile(ours, **OPTIONS)
    held = sum(compiled.get_parameter(name).to_local().numel() for name in names)
    assert held < 0.6 * sum(theirs.get_parameter(name).numel() for name in names)
    torch.testing.assert_close(state(compiled), state(theirs), rtol=0, atol=0)
    assert [x.requires_grad for x in compiled.parameters()] == [x.requires_grad for x in theirs.parameters()]


@pytest.mark.parametrize("script", SCRIPTS)
def test_what_a_script_does_before_compile_gives_the_plain_result(two, folder, script):
    two.run(loads_alike, script, folder)


def trains(folder):
    ours, theirs = on_both(lambda load: load(AutoModelForCausalLM, folder / "llama"))
    early, batch = list(ours.parameters()), text()
    assert autopar.plan(ours, 2, example_kwargs=batch, **OPTIONS).peak_memory and len(unread(ours)) == len(early)
    assert_same_step(compiled := autopar.compile(ours, **OPTIONS), theirs, **batch)
    for parameters in (early, list(theirs.parameters())):
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        torch.optim.SGD(parameters, lr=1).step()
    torch.testing.assert_close(state(compiled), state(theirs))


def test_it_is_planned_unread_and_trains_through_the_old_parameters(two, folder):
    two.run(trains, folder)


def on_meta(kind, folder, **settings):
    with torch.device("meta"):
        return kind.from_config(hf.AutoConfig.from_pretrained(folder, **settings))


def adapts_on_meta(folder):
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=LAYERS)
    model = peft.get_peft_model(on_meta(hf.AutoModelForSequenceClassification, folder / "llama"), config)
    found = state(autopar.compile(model, weights=folder / "bin", **OPTIONS))
    plain = state(peft.get_peft_model(eagerly(hf.AutoModelForSequenceClassification, folder / "llama"), config))
    for name, x in plain.items():
        if "lora_A" in name or "score" in name:
            assert found[name].std().item() == pytest.approx(x.std().item(), rel=0.4)
        else:
            torch.testing.assert_close(found[name], x)


def test_a_trainer_may_call_a_model_from_the_meta_device_before_it_is_compiled(folder):
    """As TRL's do under `precompute_ref_log_probs`."""
    model, ids = on_meta(AutoModelForCausalLM, folder / "llama"), torch.arange(6)[None]
    point_at(model, open_weights(model, folder / "llama"), is_quiet=True)
    torch.testing.assert_close(model(ids).logits, eagerly(AutoModelForCausalLM, folder / "llama")(ids).logits)


def test_weights_fill_a_base_under_new_adapters_and_a_new_head(two, folder):
    two.run(adapts_on_meta, folder)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_an_adapter_that_was_loaded_to_the_meta_device_is_refused(folder):
    model = peft.PeftModel.from_pretrained(on_meta(AutoModelForCausalLM, folder / "llama"), folder / "adapter")
    with pytest.raises(autopar.UsageError, match="got values on the meta device"):
        autopar.compile(model, weights=folder / "llama", **OPTIONS)


def in_4_bits(folder, name, quant_type, is_nested):
    """By each way to a base in 4 bits. Rows of 96, 48 and 32 elements share blocks of 64 with their neighbours."""
    import bitsandbytes

    bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=is_nested)

    def adapted(load, source, **arguments):
        base = load(AutoModelForCausalLM, folder / source, device_map="cpu", **arguments)
        torch.manual_seed(0)
        found = [key for key, x in base.named_modules() if isinstance(x, bitsandbytes.nn.Linear4bit)]
        config = peft.LoraConfig(target_modules="all-linear" if name == "gpt2" else found, r=2, init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(base, False), config).train()

    if dist.get_rank() == 0:
        eagerly(AutoModelForCausalLM, folder / name, quantization_config=bits).save_pretrained(folder / f"{name}-4")
    dist.barrier()
    plain = adapted(eagerly, name, quantization_config=bits)
    packed = {key: x for key, x in plain.named_parameters() if hasattr(x, "quant_state")}
    dense = {key: bitsandbytes.functional.dequantize_4bit(x.data, x.quant_state) for key, x in packed.items()}
    for model in (
        adapted(from_pretrained, name, quantization_config=bits),
        adapted(from_pretrained, f"{name}-4"),
        adapted(eagerly, name, quantization_config=bits),
    ):
        compiled = autopar.compile(model, **OPTIONS)
        for key, x in dense.items():
            found = compiled.get_parameter(key)
            torch.testing.assert_close(whole(found), x.T if name == "gpt2" else x, rtol=1e-4, atol=0)
            assert name == "gpt2" or found.to_local().nbytes <= 0.1 * x.nbytes
    assert_same_step(compiled, plain, **(batch := text()))
    assert not compiled.plan.plain
    merged = compiled.merge_and_unload()
    autopar.save(folder / f"{name}-run", autopar.compile(merged, **OPTIONS))
    return plain(**batch).loss.item(), batch


@pytest.mark.parametrize(
    ("name", "quant_type", "is_nested"), [("wide", "nf4", True), ("llama", "fp4", False), ("gpt2", "nf4", False)]
)
def test_bitsandbytes_codes_are_taken_over_trained_on_merged_and_exported(two, folder, name, quant_type, is_nested):
    from autopar.cli.main import main

    pytest.importorskip("bitsandbytes")
    loss, batch = two.run(in_4_bits, folder, name, quant_type, is_nested)[0]
    main(["export", str(folder / f"{name}-run"), str(folder / f"{name}-merged")])
    assert eagerly(AutoModelForCausalLM, folder / f"{name}-merged")(**batch).loss.item() == pytest.approx(
        loss, rel=1e-4
    )


def generates_with_adapted_experts(folder):
    targets = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], "target_modules": []}
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **targets)
    ours, theirs = on_both(lambda load: peft.get_peft_model(stacked_experts(load, folder), config).eval())
    prompt = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "max_new_tokens": 3}
    assert autopar.compile(ours, **OPTIONS).generate(**prompt).tolist() == theirs.generate(**prompt).tolist()


def test_lora_on_experts_generates(two, folder):
    two.run(generates_with_adapted_experts, folder)
