"""`generate()` gives transformers' own results, from planned graphs with a sharded cache."""

import copy
import dataclasses
import functools
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers as hf
from accelerate.utils import convert_outputs_to_fp32

import autopar
from autopar.compiler.driver import Compiler
from autopar.integrations.transformers.decoding.generation import Generation
from autopar.ops import sdpa
from autopar.runtime.feeding import Feeder
from tests.models import VOCAB, gpt2, llama, text
from tests.parity import SLOW_CHIPS, assert_same_step, whole

SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": None, "bos_token_id": 1}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "use_sliding_window": True}
MODELS = {
    "sliding": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**SMALL, **MIXED)),
    "experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL | {"num_hidden_layers": 1}, num_local_experts=4)),
    "encoder-decoder": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCAB, **T5)),
    "hybrid": lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"])),
}


def compiled_pair(model, **options):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return autopar.compile(copy.deepcopy(model), backend="eager", hardware=SLOW_CHIPS, **options), model


def prompts(length=6):
    mask = (torch.arange(length) >= torch.tensor([[0], [2]])).long()
    return {"input_ids": torch.randint(3, VOCAB, (2, length)) * mask, "attention_mask": mask}


def assert_generates_alike(compiled, plain, inputs, **settings):
    found = []
    for model in (compiled, plain):
        torch.manual_seed(1)
        with mock.patch.object(logging.getLogger("autopar"), "warning") as warning:
            found.append(model.generate(**inputs, **{"max_new_tokens": 7} | settings))
        assert not [call for call in warning.call_args_list if "generate()" in str(call)]
    torch.testing.assert_close(
        *({key: x[key] for key in ("sequences", "scores")} if isinstance(x, dict) else x for x in found),
        atol=1e-3,
        rtol=1e-3,
    )
    return found


def each_kind(name):
    compiled, plain = compiled_pair(MODELS[name]().eval(), inference=True)
    for beams in (1, 2) if name == "sliding" else (2,):
        assert_generates_alike(
            compiled, plain, prompts(), num_beams=beams, return_dict_in_generate=True, output_scores=True
        )


@pytest.mark.parametrize("name", MODELS)
def test_greedy_and_beam_search_on_two_ranks(two, name):
    two.run(each_kind, name)


def with_clocks_apart():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval(), inference=True)
    ids, rank = torch.arange(3, 9)[None], torch.distributed.get_rank()
    wanted, streamer = plain.generate(ids, max_new_tokens=8), None if rank else mock.Mock()
    assert torch.equal(compiled.generate(ids, max_new_tokens=8, streamer=streamer), wanted)
    assert rank or streamer.put.call_count == 9

    def is_late(_, ids, *rest, **__):
        return torch.full((len(ids),), ids.size(1) > 12 - 2 * rank)

    with mock.patch.object(hf.MaxTimeCriteria, "__call__", is_late):
        assert torch.equal(compiled.generate(ids, max_new_tokens=8, max_time=1.0), wanted[:, :11])

    drawn = itertools.count()
    with mock.patch("torch.argmax", lambda x, dim: torch.tensor([3 + rank * (next(drawn) > 4)])):
        pytest.raises(autopar.UsageError, compiled.generate, ids, max_new_tokens=8).match("different batches")


def test_ranks_may_differ_in_their_streamers_and_clocks_but_not_in_their_tokens(two):
    two.run(with_clocks_apart)


def test_a_call_may_come_from_inside_another_or_from_another_thread():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval(), inference=True)
    inputs, found = [prompts(), prompts()], []
    for model in (compiled, plain):

        def look_ahead(ids, scores, model=model):
            return scores.scatter(1, model.generate(ids[:, -3:], max_new_tokens=2)[:, -1:], -torch.inf)

        found.append([model.generate(**inputs[0], max_new_tokens=5, logits_processor=[look_ahead])])
        with ThreadPoolExecutor(2) as pool:
            found[-1] += pool.map(lambda x, model=model: model.generate(**x, max_new_tokens=30), inputs)
    torch.testing.assert_close(*found)


def test_later_tokens_go_straight_to_their_program():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval(), inference=True)
    for count in (7, 20):
        with mock.patch.object(Feeder, "run", autospec=True, side_effect=Feeder.run) as fed:
            settings = {"return_dict_in_generate": True, "output_scores": True}
            assert_generates_alike(compiled, plain, prompts(), max_new_tokens=count, **settings)
        assert fed.call_count == 3
        for model in (compiled, plain):
            model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def quantized():
    model = gpt2(n_layer=1, n_embd=64, eos_token_id=None).eval().requires_grad_(False)
    compiled, plain = compiled_pair(model, inference=True, quantize="int8")
    plain.load_state_dict({key: whole(x) for key, x in compiled.state_dict().items()})
    assert_generates_alike(compiled, plain, prompts(), return_dict_in_generate=True, output_scores=True)
    text = compiled.generate.func._graphs.runner.program.plan.to_json()
    assert "uint8" in text and "float32[64, 256]" not in text  # no weight is expanded


def test_quantized_weights_give_the_dequantized_models_tokens(two):
    two.run(quantized)


def with_an_image():
    vision = hf.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    words = hf.LlamaConfig(**SMALL | {"num_hidden_layers": 1, "vocab_size": VOCAB + 1})
    config = hf.LlavaConfig(vision_config=vision, text_config=words, image_token_index=VOCAB)
    compiled, plain = compiled_pair(hf.LlavaForConditionalGeneration(config).eval(), inference=True)
    inputs = prompts(8) | {"pixel_values": torch.randn(2, 3, 8, 8)}
    inputs["input_ids"][:, 2:6] = VOCAB
    assert_generates_alike(compiled, plain, inputs, suppress_tokens=[VOCAB])


def test_a_prompt_with_an_image(two):
    two.run(with_an_image)


def test_a_models_own_generate_may_read_the_cache():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 4, "num_mel_bins": 4}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = hf.WhisperConfig(**sizes, vocab_size=VOCAB, pad_token_id=0, eos_token_id=2, decoder_start_token_id=1)
    compiled, plain = compiled_pair(hf.WhisperForConditionalGeneration(config).eval(), inference=True)
    settings = {"return_dict_in_generate": True, "output_scores": True, "begin_suppress_tokens": []}
    assert_generates_alike(compiled, plain, {"input_features": torch.randn(2, 4, 8)}, **settings)


def between_steps():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None), strategy="fsdp")
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in (compiled, plain)]
    for step, length in enumerate((6, 9, 5, 12)):
        with mock.patch.object(Compiler, "compile", side_effect=AssertionError) if step == 3 else mock.patch.dict({}):
            assert_same_step(compiled, plain, **text())
            placements = [p.placements for p in compiled.parameters()]
            assert_generates_alike(
                compiled, plain, prompts(length), do_sample=step == 2, top_k=5, repetition_penalty=1.2
            )
        assert [p.placements for p in compiled.parameters()] == placements
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    plan = compiled.generate.func._graphs.runner.program.plan
    assert all(entry.layout != "R" for name, entry in plan.parameters.items() if name.startswith("tensors."))


def test_sampling_between_training_steps_compiles_nothing_again(two):
    two.run(between_steps)


def beside_offloaded_moments(folder):
    model = llama(num_hidden_layers=1, eos_token_id=None)
    compiled, plain = compiled_pair(model, offload="optimizer", offload_to=folder)
    optimizers = [torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3) for model in (compiled, plain)]
    for _ in range(2):
        assert_same_step(compiled, plain, **text())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_generates_alike(compiled, plain, prompts())
        assert all(state["exp_avg"].share.is_offloaded for state in optimizers[0].state.values())


def test_an_offloaded_optimizer_stays_away_meanwhile(two, tmp_path):
    beside_offloaded_moments(tmp_path)
    two.run(beside_offloaded_moments, tmp_path)


def own_prompts():
    compiled, plain = compiled_pair(MODELS["sliding"]().eval(), inference=True, batch="local")
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    inputs = prompts() if rank else {"input_ids": torch.randint(3, VOCAB, (1, 3))}
    for settings in ({"do_sample": True, "repetition_penalty": 3.0}, {"max_new_tokens": 3 + 4 * rank}):
        assert_generates_alike(compiled, plain, inputs, **settings)
    settings = {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True}
    ours, theirs = assert_generates_alike(compiled, plain, inputs, **settings)
    name = next(key for key in ("cache", "past_key_values") if key in ours)
    for layer, wanted in zip(ours[name].layers, theirs[name].layers, strict=True):
        assert layer.get_seq_length() == wanted.get_seq_length()
        torch.testing.assert_close(layer.keys[:, :, -3:], wanted.keys[:, :, -3:], atol=1e-3, rtol=1e-3)
    early = assert_generates_alike(compiled, plain, inputs, **settings | {"max_new_tokens": 3 + 4 * rank})
    assert early[0][name].get_seq_length() == (early[1][name].get_seq_length() if rank else 0)
    same, drawn = torch.arange(3, 9).expand(1, -1), []
    for model in (compiled, plain):
        torch.manual_seed(rank)
        drawn.append(model.generate(same, do_sample=True, temperature=9.0, max_new_tokens=7))
    assert torch.equal(*drawn), "each rank draws for itself"


def finishes_early():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval(), batch="local")
    rank = torch.distributed.get_rank()
    settings = {"max_new_tokens": 2 + 2 * rank, "return_dict_in_generate": True, "output_hidden_states": True}
    found = (model.generate(torch.tensor([[3, 4 + rank]]), **settings) for model in (compiled, plain))
    torch.testing.assert_close(*(x.past_key_values.layers[0].keys for x in found), atol=1e-3, rtol=1e-3)


def test_a_rank_that_finishes_early_gets_a_cache_of_its_own_tokens(two):
    two.run(finishes_early)


def test_ranks_with_prompts_of_their_own_share_the_graphs(two):
    two.run(own_prompts)


def rows_that_would_show_in_a_joined_batch():
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}}
    ids = torch.arange(3, 6 + 8 * torch.distributed.get_rank())[None]
    tuned = {"num_hidden_layers": 1, "moe_layers": [], "no_rope_layers": [0], "floor_scale": 4, "attn_scale": 2.0}
    for settings in ({}, rope | {"max_position_embeddings": 6}, tuned):
        if settings is tuned:  # it scales a query by its place in the cache
            model = hf.Llama4ForCausalLM(hf.Llama4TextConfig(**SMALL | tuned, intermediate_size_mlp=32)).eval()
        else:
            model = llama(num_hidden_layers=1, eos_token_id=None, **settings).eval()
        found = []
        for each in compiled_pair(model, batch="local"):
            if not settings:
                each.lm_head.register_forward_hook(lambda _, args, y, found=found: found.append(y.detach()))
            output = each.generate(ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
            found += output.logits if settings else ()
        torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_no_hook_frequency_or_position_shows_other_ranks_prompts(two):
    two.run(rows_that_would_show_in_a_joined_batch)


def test_a_hook_sees_the_true_logits_of_a_finished_row():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval())
    inputs, found = prompts(), []
    tokens = plain.generate(**inputs, max_new_tokens=1)[:, -1]
    while tokens[0] == tokens[1]:  # one row must go on
        tokens = plain.generate(**(inputs := prompts()), max_new_tokens=1)[:, -1]
    end = int(tokens[0])
    for model in (compiled, plain):
        model.lm_head.register_forward_hook(lambda _, args, y: found.append(y.detach()))
        model.generate(**inputs, max_new_tokens=2, eos_token_id=end, pad_token_id=0)
    torch.testing.assert_close(found[:2], found[2:], atol=1e-3, rtol=1e-3)


def test_a_finished_rows_cache_is_not_read():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None, max_position_embeddings=512).eval())
    inputs, forward = prompts(400), sdpa.forward
    end = int(plain.generate(**inputs, max_new_tokens=2)[0, -1])
    for scores, wanted in ((False, [1, 404]), (True, [406])):
        with mock.patch.object(sdpa, "forward", side_effect=forward) as attention:
            settings = {"return_dict_in_generate": scores, "output_scores": scores}
            assert_generates_alike(compiled, plain, inputs, eos_token_id=end, pad_token_id=0, **settings)
        assert [call.args[1].size(2) for call in attention.call_args_list[-len(wanted) :]] == wanted


def test_a_second_batch_size_gets_a_tokens_graph_with_its_sizes_compiled_in():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval())
    for rows in (2, 1):
        assert_generates_alike(compiled, plain, {name: x[:rows] for name, x in prompts().items()})
        assert compiled.generate.func._graphs.runner.program.linker._library is None


def test_a_model_that_a_processor_changes_between_tokens_is_traced_anew():
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval())
    inputs, found = prompts(), []
    for model in (compiled, plain):

        def change(ids, scores, model=model):
            model.model.norm.variance_epsilon = 9.0 if ids.size(1) > 11 else 1e-6
            return scores

        settings = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_scores": True}
        found.append(model.generate(**inputs, **settings, logits_processor=[change]).scores)
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_returned_cache_goes_on_and_other_loops_fall_back(caplog):
    compiled, plain = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval())
    ours, theirs = assert_generates_alike(compiled, plain, prompts(), return_dict_in_generate=True, output_scores=True)
    name = next(key for key in ("cache", "past_key_values") if key in ours)
    with torch.no_grad():
        for _ in range(2):
            steps = [model(x.sequences[:, -1:], **{name: x[name]}) for model, x in ((compiled, ours), (plain, theirs))]
            torch.testing.assert_close(*(step.logits for step in steps), atol=1e-4, rtol=1e-4)
    for _ in range(2):
        settings = {"input_ids": ours.sequences[:1], "prompt_lookup_num_tokens": 2, "max_new_tokens": 4}
        assert torch.equal(compiled.generate(**settings), plain.generate(**settings))
    assert caplog.text.count("as prompt_lookup_num_tokens is set") == 1


def cramped():
    """On this link a token would rather have whole weights, which fit the cap, but not beside a long prompt."""
    model = llama(num_hidden_layers=1, vocab_size=8192, eos_token_id=None, max_position_embeddings=512).eval()
    hardware = dataclasses.replace(SLOW_CHIPS, flops=1e12, link_latency=1.0)
    return model, {"hardware": hardware, "memory": int(1.2 * sum(p.nbytes for p in model.parameters()))}


def after_a_short_prompt():
    model, options = cramped()
    compiled, cuts = autopar.compile(copy.deepcopy(model), backend="eager", inference=True, **options), []
    for length, may_compile in ((6, True), (250, True), (250, False)):
        with mock.patch.dict({}) if may_compile else mock.patch.object(Compiler, "compile", side_effect=AssertionError):
            assert_generates_alike(compiled, model, prompts(length))
        cuts.append(any(p.placements[0].is_shard() for p in compiled.parameters()))
    assert cuts == [False, True, True]


def test_the_tokens_layouts_leave_room_for_the_prompt(two):
    model, options = cramped()
    plan = autopar.plan(model, 2, example_kwargs=prompts(250), decode=6, **options)
    assert plan.peak_memory <= plan.predicted.memory_cap == options["memory"]
    two.run(after_a_short_prompt)


def test_a_length_that_cannot_fit_is_refused_and_a_plan_gives_the_caches_bytes():
    model, inputs = llama(num_hidden_layers=1).eval(), prompts()
    plan = autopar.plan(model, 2, example_kwargs=inputs, decode=994, strategy="tp", hardware="h100")
    assert plan.decode.cache_bytes == 2 * 2 * 1000 * 8 * 4 and "That is one token" in str(plan)
    assert autopar.Plan.from_json(plan.to_json()) == plan
    compiled, streamer = autopar.compile(model, backend="eager", inference=True, memory="1MB"), mock.Mock()
    with pytest.raises(autopar.InfeasibleError, match="2 rows of 9006 tokens cannot be generated"):
        compiled.generate(**inputs, max_new_tokens=9000, streamer=streamer)
    assert streamer.put.call_count == 1, "the prompt alone"


def counting_keys(use):
    """A Llama, which transformers marks as fit for a static cache, whose attention also does `use(output, keys)`."""

    def attention(module, query, key, value, attention_mask, **kwargs):
        output, _ = hf.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
        return use(output, key), None

    hf.AttentionInterface.register("counting", attention)
    hf.AttentionMaskInterface.register("counting", hf.AttentionMaskInterface()["sdpa"])
    model = llama(num_hidden_layers=1, eos_token_id=None)
    model.config._attn_implementation = "counting"
    return model


def attending(attend, window=None):
    """A model whose attention is `attend(scores, values)`."""

    def attention(module, query, key, value, attention_mask, **kwargs):
        return attend(query @ key.mT + attention_mask, value).transpose(1, 2), None

    hf.AttentionInterface.register("own", attention)
    hf.AttentionMaskInterface.register("own", hf.AttentionMaskInterface()["eager"])
    sizes = SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    return hf.MistralForCausalLM(hf.MistralConfig(**sizes, sliding_window=window, attn_implementation="own"))


def local_window():
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "eos_token_id": None}
    return hf.GPTNeoForCausalLM(hf.GPTNeoConfig(**sizes, attention_types=[[["local"], 1]], window_size=8))


NEEDING_ITS_LENGTH = {
    "slice": local_window,
    "mul": lambda: counting_keys(lambda x, keys: x * keys.size(2)),
    "mean": lambda: counting_keys(lambda x, keys: x + keys.mean((1, 2))[:, None, None]),
    "select": lambda: counting_keys(lambda x, keys: x + keys[:, 0, -1, None, None]),
    "bmm": lambda: attending(lambda scores, v: scores.sigmoid() @ (v / v.abs().amax(-1, keepdim=True))),
    "arange": lambda: attending(lambda scores, v: (scores + torch.arange(v.size(2))).softmax(-1) @ v, window=4),
    "branches": lambda: counting_keys(lambda x, keys: 2 * x if keys.size(2) > 9 else x),
}


@pytest.mark.parametrize("reason", NEEDING_ITS_LENGTH)
def test_a_model_that_spare_slots_would_mislead_runs_uncompiled(reason, caplog):
    compiled, plain = compiled_pair(NEEDING_ITS_LENGTH[reason]().eval(), inference=True)
    settings = prompts() | {"max_new_tokens": 7, "return_dict_in_generate": True, "output_scores": True}
    torch.testing.assert_close(*(x.generate(**settings).scores for x in (compiled, plain)), atol=1e-3, rtol=1e-3)
    assert f" {reason} " in caplog.text


def test_a_cache_with_state_of_its_own_starts_each_call_anew():
    config = hf.MiniMaxConfig(**SMALL, num_local_experts=2, layer_types=["full_attention", "linear_attention"])
    compiled, plain = compiled_pair(hf.MiniMaxForCausalLM(config).eval(), inference=True)
    for _ in range(2):
        settings = prompts() | {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
        torch.testing.assert_close(*(x.generate(**settings).scores for x in (compiled, plain)), atol=1e-3, rtol=1e-3)


def test_rotary_frequencies_that_an_earlier_call_has_stretched_stay_so():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pair = compiled_pair(llama(num_hidden_layers=1, max_position_embeddings=4, rope_parameters=rope).eval())
    for model in pair:
        model.model.rotary_emb(torch.zeros(1), torch.arange(30)[None])
    assert_generates_alike(*pair, prompts(), max_new_tokens=1, return_dict_in_generate=True, output_scores=True)


def test_a_model_that_checks_the_length_of_its_cache_runs_uncompiled():
    def checked(x, keys):
        assert keys.size(2) < 100
        return x

    settings = prompts() | {"max_new_tokens": 2}
    assert torch.equal(*(x.generate(**settings) for x in compiled_pair(counting_keys(checked).eval())))


def test_a_hook_sees_the_passes_that_it_would_without_autopar():
    found = []
    for model in compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval(), inference=True):
        found.append(seen := [])
        model.model.norm.register_forward_hook(lambda _module, _args, output, seen=seen: seen.append(output))
        model.generate(torch.arange(3, 8)[None], max_new_tokens=3)
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_wrapper_of_forward_is_called_but_accelerates_leaves_the_graphs():
    pair = compiled_pair(llama(num_hidden_layers=1, eos_token_id=None).eval(), inference=True)
    pair[0].forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(pair[0].forward))
    assert isinstance(pair[0].generate.func, Generation)
    for model in pair:

        @functools.wraps(model.forward)
        def contrary(*args, forward=model.forward, **kwargs):
            return dataclasses.replace(output := forward(*args, **kwargs), logits=-output.logits)

        model.forward = contrary
    assert torch.equal(*(model.generate(torch.arange(3, 8)[None], max_new_tokens=3) for model in pair))
