"""Frozen weights in few bits: from `quantize`, from torchao, and from checkpoints."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import autopar
from autopar.checkpoint.export import export
from autopar.ops.packing import FORMATS, pack, unpack, unpacked
from tests.models import Lambda, llama, text
from tests.parity import SLOW_CHIPS, assert_same_step, whole


@pytest.mark.parametrize(
    ("format", "loss"), [("nf4", 0.1), ("bnb_fp4", 0.13), ("int8", 0.01), ("float8", 0.03), ("mxfp8", 0.03)]
)
def test_a_format_loses_what_its_bits_suggest_and_nothing_the_second_time(format, loss):
    x = torch.randn(3, 5, 128) * torch.logspace(-9, 9, 5)[:, None]
    x[0, 0] = 0
    y = unpack(packed := pack(x, format, FORMATS[format].block), format, x.dtype)
    assert ((y - x).norm(dim=-1) <= 1.5 * loss * x.norm(dim=-1)).all() and torch.equal(
        y, unpacked(packed, format, x.dtype)
    )
    torch.testing.assert_close(unpack(pack(y, format, FORMATS[format].block), format, x.dtype), y, atol=0, rtol=1e-6)


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(hidden_size=64, intermediate_size=128), config)


def trained(folder, options):
    plain = adapted()
    if dist.get_rank() == 0:
        safetensors.torch.save_file(plain.state_dict(), folder / "model.safetensors")
    dist.barrier()
    with torch.device("meta"):
        model = adapted()
    options = {"backend": "eager", "hardware": SLOW_CHIPS} | options
    compiled = autopar.compile(model, weights=folder / "model.safetensors", **options)
    name = "base_model.model.model.layers.0.mlp.up_proj.weight"
    before, weight = plain.get_parameter(name).clone(), compiled.get_parameter(name)
    plain.load_state_dict({key: whole(x) for key, x in compiled.state_dict().items()})
    assert 0 < (plain.get_parameter(name) - before).norm() < 0.15 * before.norm()
    assert_same_step(compiled, plain, **text())
    held = torch.tensor(weight.to_local().nbytes)
    dist.all_reduce(held)
    assert held <= {"nf4": 0.3, "int8": 0.55}[options["quantize"]] * 2 * before.numel()
    assert compiled.plan.parameters[name].dtype == "uint8"
    assert f"{sum(x.numel() for x in plain.parameters()):,} parameters" in str(compiled.plan)

    autopar.save(folder / "run", compiled)
    other = autopar.compile(adapted(), **options)
    autopar.load(folder / "run", other)
    assert torch.equal(whole(other.get_parameter(name)), plain.get_parameter(name))
    with torch.no_grad():
        weight[0] = 0
    assert not whole(weight)[0].any() and whole(weight)[1:].any()


@pytest.mark.parametrize("options", [{"quantize": "nf4", "strategy": "fsdp"}, {"quantize": "int8", "stages": 2}])
def test_adapters_get_the_gradients_of_the_dequantized_model(two, tmp_path, options):
    two.run(trained, tmp_path, options)
    export(tmp_path / "run", tmp_path / "adapter")
    assert all("lora" in key for key in safetensors.torch.load_file(tmp_path / "adapter/adapter_model.safetensors"))


def merges(safe_merge):
    compiled = autopar.compile(adapted(), quantize="nf4", strategy="fsdp", backend="eager", hardware=SLOW_CHIPS)
    compiled.load_state_dict((plain := adapted()).state_dict())
    compiled.double().float()
    names = [name for name, x in compiled.named_parameters() if x.to_local().dtype == torch.uint8]
    assert any("q_proj" in name for name in names), "loading and casting leave the weights packed"
    plain.load_state_dict({key: whole(x) for key, x in compiled.state_dict().items()})
    batch = text()
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(compiled(**batch).loss, plain(**batch).loss)
        compiled.merge_adapter(safe_merge=safe_merge), plain.merge_adapter(safe_merge=safe_merge)
    torch.testing.assert_close({key: whole(x) for key, x in compiled.state_dict().items()}, dict(plain.state_dict()))
    assert compiled.get_parameter(next(x for x in names if "up_proj" in x)).to_local().dtype == torch.uint8


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merged_adapter_is_not_rounded_away(two, safe_merge):
    two.run(merges, safe_merge)


def test_a_quantized_model_offloads_exports_dense_and_cannot_be_unfrozen(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 3)).requires_grad_(False), torch.randn(2, 64)
    compiled = autopar.compile(model, quantize="nf4", backend="eager", offload="parameters", offload_to=tmp_path)
    autopar.save(tmp_path / "run", compiled)
    export(tmp_path / "run", tmp_path / "dense")
    plain = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 3))
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "dense/model.safetensors"))
    torch.testing.assert_close(compiled(x), plain(x))
    with pytest.raises(autopar.UsageError, match="is nf4, and here it is not quantized"):
        autopar.load(tmp_path / "run", plain)
    with pytest.raises(autopar.UsageError, match="quantized, so it cannot be trained"):
        compiled.requires_grad_()(x)


@pytest.mark.parametrize("kind", ["nf4", "int8", "float8", "activations too"])
def test_torchaos_weights_keep_their_values_and_their_size(kind):
    import torchao.quantization as ao

    model, x = nn.Sequential(nn.Linear(128, 256, bias=False), nn.LayerNorm(256)), torch.randn(4, 128)
    plain = copy.deepcopy(model)
    if kind == "nf4":
        model[0].weight = nn.Parameter(ao.to_nf4(model[0].weight.data), False)
    else:
        configs = {"int8": ao.Int8WeightOnlyConfig, "float8": ao.Float8WeightOnlyConfig}
        ao.quantize_(model, configs.get(kind, ao.Int8DynamicActivationInt8WeightConfig)())
    if kind == "activations too":
        with pytest.raises(autopar.UsageError, match="0.weight is a Int8Tensor of torchao"):
            autopar.compile(model)
        return
    weight = model[0].weight
    plain[0].weight = nn.Parameter(weight.get_original_weight() if kind == "nf4" else weight.dequantize(), False)
    assert autopar.plan(model, example_args=x).predicted.memory["parameters"] < 0.3 * plain[0].weight.nbytes
    assert_same_step(autopar.compile(model, backend="eager"), plain, x)


def test_float8_and_mxfp4_checkpoints_load_with_their_scales(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes = torch.randn(200, 256).to(torch.float8_e4m3fn)
    scales = {"a_scale": torch.rand(()), "b_scale": torch.rand(200, 1), "c_scale_inv": torch.rand(2, 2)}
    blocks, exponents = (
        torch.randint(256, (2, 6, 2, 16), dtype=torch.uint8),
        torch.randint(120, 130, (2, 6, 2), dtype=torch.uint8),
    )
    stored = {name: codes.clone() for name in "abc"} | scales | {"d_blocks": blocks, "d_scales": exponents}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    by_block = scales["c_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)[:200]
    wanted = {
        name: codes.float() * x for name, x in zip("abc", (scales["a_scale"], scales["b_scale"], by_block), strict=True)
    }
    wanted["d"] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
    model = Lambda(None, **{name: nn.Parameter(torch.empty_like(x, device="meta")) for name, x in wanted.items()})
    torch.testing.assert_close(dict(autopar.compile(model, weights=tmp_path).state_dict()), wanted)
