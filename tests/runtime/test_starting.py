"""Models that are built on the meta device, and what becomes of the parameters that `compile` replaces."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import DTensor

import autopar
from autopar.runtime.parameters.initialization import OneAtATime
from tests.models import Lambda, Stack, gpt2, llama, text
from tests.parity import SLOW_CHIPS, assert_same_step, assert_trains_alike, whole

OPTIONS = {"backend": "eager", "hardware": SLOW_CHIPS}


def on_meta(build):
    with torch.device("meta"):
        return build()


def held(model):
    return sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())


def loads(build, folder, mesh=None):
    plain = type(build()).from_pretrained(folder).train()
    model = on_meta(build)
    model.get_decoder().get_submodule("norm" if build is llama else "ln_f").to_empty(
        device="cpu"
    )  # a real one is read too
    compiled = autopar.compile(model, mesh, weights=folder, **OPTIONS)
    assert held(compiled) < 1.1 / dist.get_world_size()
    assert_same_step(compiled, plain, **text())


def test_each_rank_reads_its_shards_from_an_index(four, tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="30KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    four.run(loads, llama, tmp_path, (2, 2))


def test_a_checkpoint_without_the_head_fills_a_tied_model(two, tmp_path):
    gpt2().transformer.save_pretrained(tmp_path)
    two.run(loads, gpt2, tmp_path)


def refuses(folder):
    model = on_meta(llama)
    with pytest.raises(autopar.UsageError) as caught:
        autopar.compile(model, weights=folder, **OPTIONS)
    assert all(parameter.is_meta for parameter in model.parameters())
    return str(caught.value)


def test_missing_and_misshapen_tensors_are_named(two, tmp_path):
    llama().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors | {"lm_head.weight": torch.ones(3, 32)}, tmp_path / "model.safetensors")
    for message in two.run(refuses, tmp_path):
        assert "model.norm.weight is missing" in message
        assert "lm_head.weight is [3, 32] there, and [53, 32] in the model" in message
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    assert "cannot read the weights" in two.run(refuses, tmp_path)[1]


def initializes(build):
    """Returns the most that was whole at once, as a share of the model."""
    torch.manual_seed(dist.get_rank())
    most, dispatch = [0], OneAtATime.__torch_dispatch__

    def watched(mode, *args, **kwargs):
        result = dispatch(mode, *args, **kwargs)
        most[0] = max(most[0], sum(tensor.untyped_storage().nbytes() for tensor in mode.tensors))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OneAtATime, "__torch_dispatch__", watched)
        compiled = autopar.compile(on_meta(build), **OPTIONS)
    torch.manual_seed(0)
    plain, values = build(), {name: whole(x) for name, x in compiled.state_dict().items()}
    for name, theirs in plain.state_dict().items():
        assert values[name].mean().item() == pytest.approx(theirs.mean().item(), abs=0.01), name
        assert values[name].std().item() == pytest.approx(theirs.std().item(), rel=0.2), name
        assert not theirs.std() or not torch.equal(*values[name][:16].chunk(2))
        assert len(values[name].unique()) > 0.9 * len(theirs.unique())  # the shards are not copies
    plain.load_state_dict(values)
    assert len(list(compiled.parameters())) == len(list(plain.parameters()))
    assert_same_step(compiled, plain, **text())  # this compares the rotary frequencies too
    return most[0] / sum(x.nbytes for x in plain.parameters())


@pytest.mark.parametrize("build", [llama, gpt2])
def test_the_models_own_initialization_runs_a_tensor_at_a_time(two, build):
    assert max(two.run(initializes, build)) < 0.3


class Scaled(nn.Sequential):
    def reset_parameters(self):
        for layer in self:
            layer.weight.mul_(0).add_(3)
            layer.weight[1] = 5


def goes_back_to_a_tensor():
    compiled = autopar.compile(on_meta(lambda: Scaled(*(nn.Linear(4, 4) for _ in range(3)))), **OPTIONS)
    return [whole(layer.weight)[:, 0].tolist() for layer in compiled]


def test_a_parents_initializer_may_change_its_children(two):
    assert two.run(goes_back_to_a_tensor)[1] == [[3, 5, 3, 3]] * 3


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_what_nothing_initializes_is_refused(kind):
    model = on_meta(lambda: Lambda(lambda m, x: m.linear(x) * m.scale, linear=nn.Linear(4, 4)))
    if kind == "parameter":
        model.scale = nn.Parameter(torch.ones(4, device="meta"))
    else:
        model.register_buffer("scale", torch.ones(4, device="meta"), persistent=False)
    with pytest.raises(autopar.UsageError, match="gives a value to scale"):
        autopar.compile(model, **OPTIONS)
    assert model.linear.weight.is_meta


def test_initialization_that_only_the_constructor_does_is_refused():
    model = on_meta(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    nn.init.zeros_(model[1].weight)
    with pytest.raises(autopar.UsageError, match="does more to 1.weight than"):
        autopar.compile(model, **OPTIONS)


def test_a_fresh_adapter_changes_nothing_or_is_refused():
    def adapted(kind=peft.LoraConfig, **settings):
        return on_meta(lambda: peft.get_peft_model(llama(), kind(target_modules=["q_proj", "down_proj"], **settings)))

    values = autopar.compile(adapted(init_lora_weights="gaussian", r=2), **OPTIONS).state_dict()
    firsts, seconds = (torch.cat([x.flatten() for n, x in values.items() if f"lora_{key}" in n]) for key in "AB")
    assert firsts.std().item() == pytest.approx(1 / 2, rel=0.2) and not seconds.any()
    for model in (adapted(use_dora=True), adapted(peft.LoHaConfig)):
        with pytest.raises(autopar.UsageError, match="gives a value to"):
            autopar.compile(model, **OPTIONS)


def seeded_differently():
    plain = Stack()
    torch.manual_seed(dist.get_rank() + 1)
    compiled = autopar.compile(copy.deepcopy(plain) if dist.get_rank() == 0 else Stack(), **OPTIONS)
    assert all(isinstance(parameter, DTensor) for parameter in compiled.parameters())
    assert_same_step(compiled, plain, torch.linspace(-1, 1, 32).view(4, 8))


def test_ranks_that_were_seeded_differently_train_one_model(two):
    two.run(seeded_differently)


def reaches_parameters_by_side_paths():
    def build():
        torch.manual_seed(0)
        layer = nn.Linear(8, 8).double()
        bias = layer.bias
        return Lambda(lambda m, x: m.layer(x) @ m.kept[0] * bias, layer=layer, kept=(layer.weight,))

    compiled = autopar.compile(build(), strategy="fsdp", backend="eager")
    assert_trains_alike(compiled, build(), lambda: {"x": torch.randn(4, 8, dtype=torch.float64)})


def test_a_parameter_in_a_tuple_or_closure_is_still_the_models(two):
    two.run(reaches_parameters_by_side_paths)


def keeps_an_old_list():
    model = Stack()
    old = list(model.parameters())
    autopar.compile(model, backend="eager")(torch.ones(4, 8)).sum().backward()
    sharing = nn.Linear(8, 8)
    sharing.bias = old[0]
    with pytest.raises(autopar.UsageError, match="belongs to another compiled model"):
        autopar.compile(sharing, backend="eager")
    before = [whole(p).clone() for p in model.parameters()]
    torch.optim.SGD(old, lr=1).step()
    torch.testing.assert_close([whole(p + p.grad) for p in model.parameters()], before)


def test_parameters_taken_before_compile_lead_to_the_new_ones(two):
    two.run(keeps_an_old_list)


def dcgan_init(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight.data, 0, 0.02)


def applied():
    return nn.Sequential(nn.Linear(4, 4)).apply(dcgan_init)


def with_identity():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight = nn.Parameter(torch.eye(4))
    return model


@pytest.mark.parametrize("build", [applied, with_identity])
def test_what_the_script_initializes_and_the_meta_device_forgets_is_refused(build):
    model = on_meta(build)
    with pytest.raises(autopar.UsageError, match=r"the script uses `.data` at .*test_starting.py"):
        autopar.compile(model, **OPTIONS)


def test_the_script_may_initialize_through_data_after_compiling():
    model = autopar.compile(on_meta(lambda: nn.Sequential(nn.Linear(64, 64))), **OPTIONS)
    model.apply(dcgan_init)
    assert whole(model[0].weight).std().item() == pytest.approx(0.02, rel=0.1)
