"""`precision="fp8"` is torchao's arithmetic, on the large matmuls alone, and the same under every plan."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import autopar
from autopar.ir.hardware import PRESETS
from tests.models import Lambda, Stack, text
from tests.parity import SLOW_CHIPS, whole


def gradients(model, *args, **kwargs):
    output = model(*args, **kwargs)
    (output["loss"] if isinstance(output, dict) else output.float().square().mean()).backward()
    return torch.cat([whole(p.grad).flatten() for p in model.parameters()])


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def in_float8(plan):
    return {
        node.name.partition(":")[0] for region in plan.regions for node in region.nodes if node.name.endswith(".weight")
    }


def test_a_layer_matches_torchaos_and_differs_from_bf16():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, x = nn.Sequential(nn.Linear(128, 64)), torch.randn(48, 128).bfloat16().float()
    config = Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True)
    theirs = convert_to_float8_training(copy.deepcopy(model), config=config)
    found = []
    for each in (
        *(autopar.compile(copy.deepcopy(model), precision=p, backend="eager") for p in ("fp8", "bf16")),
        theirs,
    ):
        with torch.autocast("cpu", torch.bfloat16):
            y = each(given := x.clone().requires_grad_())
        y.backward(x[:, :64].bfloat16())
        found.append([y.float(), given.grad, each[0].weight.grad])
    for ours, narrow, wanted in zip(*found, strict=True):
        assert error(ours, wanted) < 4e-3 < 2e-2 < error(narrow, wanted)


def under_plans():
    model, x = Lambda(lambda m, x: m.stack(x).square().mean(), stack=Stack(64, 128)), torch.randn(4, 8, 64)
    x[0] *= 50  # so that the ranks and the microbatches find different maxima
    ways = [{"strategy": name} for name in ("ddp", "fsdp", "tp")] + [
        {"stages": 2, "microbatches": 2},
        {"precision": "bf16"},
    ]
    options = {"precision": "fp8", "backend": "eager", "hardware": SLOW_CHIPS}
    compiled = [autopar.compile(copy.deepcopy(model), **options | way) for way in ways]
    *found, narrow = (gradients(each, x) for each in compiled)
    assert max(error(each, found[0]) for each in found) < error(narrow, found[0]) / 3, [
        error(x, found[0]) for x in (*found, narrow)
    ]
    gathered = [sum(c.bytes for c in each.plan.predicted.collectives if c.kind == "all-gather") for each in compiled]
    assert gathered[1] < 0.3 * sum(p.nbytes for p in model.parameters())


def test_the_gradients_do_not_depend_on_the_plan_and_weights_travel_in_float8(two):
    two.run(under_plans)


def test_experts_run_in_float8_but_the_router_and_the_head_do_not():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, vocab_size=64, num_key_value_heads=1, num_experts=64))
    compiled, batch = (
        [autopar.compile(copy.deepcopy(model), precision=p, backend="eager") for p in ("fp8", "bf16")],
        text(),
    )
    assert error(*(gradients(each, **batch) for each in compiled)) < 0.3
    assert 0.02 < error(*(each.model.layers[0].mlp.experts.down_proj.grad for each in compiled)) < 0.6
    assert in_float8(compiled[0].plan) == {f"model.layers.0.self_attn.{name}_proj" for name in "qo"}


def test_a_gpu_needs_float8_matmuls_and_large_ones():
    with torch.device("meta"):
        model, x = (
            Lambda(lambda m, x: F.gelu(m.b(m.a(x))), a=nn.Linear(2048, 2048), b=nn.Linear(2048, 512)),
            torch.empty(64, 2048),
        )
    assert in_float8(autopar.plan(model, example_args=x, precision="fp8", hardware="h100")) == {"a"}
    with pytest.raises(autopar.UsageError, match="a100 has none"):
        autopar.plan(model, example_args=x, precision="fp8", hardware=replace(PRESETS["a100"]))
