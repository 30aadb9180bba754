"""Which tensors an export has."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch import nn

import autopar
from autopar.cli.main import main
from tests.models import llama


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
