"""Which tensors an export has."""

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch import nn

import autopar
from autopar.cli.main import main
from tests.ddp_twins import HARDWARE
from tests.models import VOCAB, llama, one_layer


def exit_code(tmp_path):
    return main(["export", str(tmp_path / "run"), str(tmp_path / "out")])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "around",
    [
        lambda own, other: {"model": own, "ema": {"model": other}, "step": torch.tensor(3)},
        lambda own, other: {"app": {"model": own, "average": other}},
        lambda own, other: own | {"average": other},
    ],
)
def test_an_export_has_only_the_models_tensors(tmp_path, around):
    own, other = (dict(nn.Linear(4, 4).state_dict()) for _ in range(2))
    dcp.save(around(own, other), checkpoint_id=tmp_path / "run", no_dist=True)
    assert exit_code(tmp_path) == 0
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), own)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_two_models_is_refused(tmp_path):
    state = {name: {"model": nn.Linear(4, 4).state_dict()} for name in ("student", "teacher")}
    dcp.save(state, checkpoint_id=tmp_path / "run", no_dist=True)
    assert exit_code(tmp_path) == 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_in_config", [False, True])
def test_weights_that_the_script_has_tied_are_exported_under_each_name(tmp_path, is_in_config):
    (config := llama().config).tie_word_embeddings = is_in_config
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.weight, model.model.layers[1].mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
    autopar.save(tmp_path / "run", model)
    assert exit_code(tmp_path) == 0
    assert ("lm_head.weight" in load_file(tmp_path / "out" / "model.safetensors")) != is_in_config
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("added_tokens", [0, 3])
def test_an_export_has_all_adapters_and_embeddings_that_the_base_lacks(tmp_path, added_tokens):
    one_layer().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(VOCAB + added_tokens, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    model.add_adapter("second", peft.LoraConfig(r=4, base_model_name_or_path=base.name_or_path))
    model.save_pretrained(tmp_path / "wanted")
    autopar.save(tmp_path / "run", model)
    assert exit_code(tmp_path) == 0
    for name in ("adapter_model.safetensors", "second/adapter_model.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / "out" / name), load_file(tmp_path / "wanted" / name))
    assert peft.PeftConfig.from_pretrained(tmp_path / "out" / "second").r == 4


def exports_a_wrapped_adapter(tmp_path):
    prompt = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    for name, config in {"lora": peft.LoraConfig(r=2), "prompt": prompt}.items():
        model, folder = peft.get_peft_model(one_layer(), config), tmp_path / name
        wanted = {key: x.clone() for key, x in peft.get_peft_model_state_dict(model).items()}
        autopar.save(folder / "run", autopar.DistributedDataParallel(model, strategy="fsdp", hardware=HARDWARE))
        if torch.distributed.get_rank() == 0:
            assert exit_code(folder) == 0
            torch.testing.assert_close(load_file(folder / "out" / "adapter_model.safetensors"), wanted)


def test_an_export_is_of_ddps_module_and_has_what_peft_computes(two, tmp_path):
    two.run(exports_a_wrapped_adapter, tmp_path)
