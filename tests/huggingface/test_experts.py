"""Stock mixtures of experts, under each way of splitting them."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import autopar
from autopar import _torch, ops
from autopar.compiler.tracing import trace
from autopar.distributed.world import join
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments
from autopar.ops.experts import dispatch, guests
from tests.models import VOCAB, one_layer, text
from tests.parity import SLOW_CHIPS, assert_same_state, assert_same_step, pair
from tests.random_graphs import random_plan

DECODER = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}


def mixtral(**more):
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4, **more))


def qwen(**more):
    return hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**DECODER | {"num_experts": 12, "moe_intermediate_size": 16} | more)
    )


def gpt_oss():
    return hf.GptOssForCausalLM(hf.GptOssConfig(**DECODER, num_local_experts=4, sliding_window=4, swiglu_limit=0.1))


def deepseek():
    sizes = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "q_lora_rank": 8}
    sizes |= {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "head_dim": 8}
    return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**DECODER | sizes, moe_intermediate_size=16))


def nemotron():
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
    shared = {name: size for name, size in DECODER.items() if name != "num_hidden_layers"}
    return hf.NemotronHForCausalLM(hf.NemotronHConfig(**shared, **sizes, hybrid_override_pattern="E", use_cache=False))


def balanced():
    return mixtral(output_router_logits=True, router_aux_loss_coef=0.5)


def with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"])
    return peft.get_peft_model(qwen(), config)


def one_token():
    batch = text()
    return batch | {"input_ids": torch.full_like(batch["input_ids"], 7)}


def expert_parallel(build, mesh=None, draw=text, **options):
    compiled, plain = pair(build(), mesh, strategy="ep", **options)
    assert_same_step(compiled, plain, **draw())
    (layer,) = compiled.plan.experts
    weights = [entry for name, entry in compiled.plan.parameters.items() if len(entry.shape) == 3]
    assert layer.splits[-1] in ("exchange", "expert") and all(entry.layout.endswith("S0") for entry in weights)
    assert autopar.Plan.from_json(compiled.plan.to_json()) == compiled.plan and layer.name in str(compiled.plan)
    return layer


@pytest.mark.parametrize("build", [balanced, deepseek, nemotron, with_lora])
def test_expert_parallelism_gives_the_plain_gradients(two, build):
    two.run(expert_parallel, build)


def test_on_two_axes_and_recomputed(four):
    layer = four.run(expert_parallel, mixtral, (2, 2), recompute="full")[0]
    assert layer.splits == ("token", "exchange") and layer.bytes > 0


def between_nodes():
    with mock.patch.object(dispatch.Dispatch, "run", autospec=True, side_effect=dispatch.Dispatch.run) as run:
        hardware = replace(SLOW_CHIPS, devices_per_node=2)
        expert_parallel(lambda: qwen(num_experts_per_tok=4), (4,), hardware=hardware)
    return {len(each.hops) for call in run.call_args_list for each in call.args[1]}


def test_tokens_are_relayed_between_nodes(four):
    assert four.run(between_nodes) == [{2}] * 4


def skewed():
    with mock.patch.object(dispatch.Dispatch, "run", autospec=True, side_effect=dispatch.Dispatch.run) as run:
        assert expert_parallel(qwen, draw=one_token).splits == ("exchange",)
    return [len(call.args[1]) for call in run.call_args_list]


def test_skew_takes_more_rounds_and_idle_experts_get_zeros(four):
    assert four.run(skewed) == [[2, 2]] * 4


def with_guests(factor, **options):
    with (
        mock.patch.object(guests.Guests, "settle", autospec=True, side_effect=guests.Guests.settle) as settle,
        mock.patch("autopar.solver.restrictions.BY_EXPERT", [factor]),
    ):
        expert_parallel(lambda: qwen(num_experts_per_tok=1), draw=one_token, **options)
    return settle.call_count


@pytest.mark.parametrize(("factor", "recompute"), [("exchange", "full"), ("expert", "none")])
def test_an_idle_rank_hosts_a_busy_ranks_expert(two, factor, recompute):
    assert two.run(with_guests, factor, recompute=recompute) == [1, 1]


def test_on_a_slow_link_no_expert_travels(two):
    assert two.run(with_guests, "exchange", hardware=replace(SLOW_CHIPS, link_bandwidth=1e3)) == [0, 0]


def split_by(factors, build):
    """A random plan, but for the experts."""
    plain, batch, mesh = build(), text(), (2,) * len(factors)
    model = copy.deepcopy(plain)

    def draw():
        traced, _ = trace(model, model.forward, Arguments.of((), (), batch), Mode(True))
        return random_plan(traced, mesh, 0, experts=factors)

    compiled = autopar.compile(model, mesh, plan=join(mesh, "cpu").from_first(draw), backend="eager")
    assert_same_step(compiled, plain, **batch)
    assert compiled.plan.experts[0].splits == factors


@pytest.mark.parametrize(
    ("factors", "build"),
    [(("inner", "expert"), gpt_oss), (("exchange", "inner"), mixtral)],
)
def test_any_two_ways_of_splitting_combine(four, factors, build):
    four.run(split_by, factors, build)


def own_lengths():
    compiled, plain = pair(qwen(), strategy="ep", batch="local")
    loads, wanted = autopar.huggingface.ExpertLoads(compiled), autopar.huggingface.ExpertLoads(plain)
    for lengths in ((9, 14), (13, 6)):
        rows = [torch.randint(3, VOCAB, (2, length)) for length in lengths]
        compiled(input_ids=rows[dist.get_rank()], labels=rows[dist.get_rank()]).loss.backward()
        sum(plain(input_ids=x, labels=x).loss * (x.size(1) - 1) / (sum(lengths) - 2) for x in rows).backward()
        torch.testing.assert_close(loads.read(), wanted.read())
    assert_same_state(compiled, plain)
    assert not any(isinstance(x, torch.Tensor) and x.any() for x in loads.read().values())
    calls = (node for graph in compiled.graphs for node in graph.graph.nodes if node.target is ops.routed_experts)
    assert [_torch.named_arguments(node.target, node.args, {})["ranks"] for node in calls] == [2]


def test_ranks_with_lengths_of_their_own_exchange_tokens_and_count_loads(two):
    two.run(own_lengths)


def test_a_changed_activation_is_traced_again_and_a_watched_one_still_runs():
    compiled, plain = pair(gpt_oss())
    seen = []
    for limit in (0.1, 0.02):
        for model in (compiled, plain):
            model.model.layers[0].mlp.experts.limit = limit
        assert_same_step(compiled, plain, **text())
    compiled, plain = pair(mixtral())
    for model in (compiled, plain):
        model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, __, y: seen.append(y.detach()))
    assert_same_step(compiled, plain, **text())
    torch.testing.assert_close(seen[0].sum(), seen[1].sum())


def loads(folder):
    plain = mixtral()
    if not dist.get_rank():
        plain.save_pretrained(folder / "source")
    dist.barrier()
    with torch.device("meta"):
        empty = mixtral()
    options = {"backend": "eager", "hardware": SLOW_CHIPS}
    compiled = autopar.compile(empty, weights=folder / "source", strategy="ep", **options)
    assert_same_step(compiled, plain, **text())
    autopar.save(folder / "saved", compiled)
    other = autopar.compile(mixtral(), strategy="ddp", **options)
    autopar.load(folder / "saved", other)
    torch.testing.assert_close(
        {k: x.full_tensor() for k, x in other.named_parameters()}, dict(plain.named_parameters())
    )


def test_a_checkpoint_with_a_tensor_for_each_expert_loads_and_resumes_under_another_plan(two, tmp_path):
    from safetensors.torch import load_file

    two.run(loads, tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in load_file(tmp_path / "source/model.safetensors")


def test_what_cannot_be_met_is_refused():
    options = {"example_kwargs": text(), "strategy": "ep", "hardware": SLOW_CHIPS, "backend": "eager"}
    with pytest.raises(autopar.UsageError, match="this model has none"):
        autopar.plan(one_layer(), 2, **options)
    with pytest.raises(autopar.UsageError, match="divides the 4 experts"):
        autopar.plan(mixtral(), (3,), **options)
