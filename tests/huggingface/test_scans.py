"""Transformers' Mamba-2 and delta rules become one operator each, unless the script has changed them."""

import functools
import importlib
from unittest import mock

import pytest
import torch
import transformers as hf

import autopar
from autopar.frontend.structure import split
from autopar.integrations.transformers import offered, scans
from autopar.ops.scans.operators import BACKWARDS, delta_rule, ssd_scan
from tests.cards import as_on_a_gpu, winning
from tests.models import text
from tests.parity import assert_same_state, assert_same_step, pair

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "pad_token_id": 0, "use_cache": False}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}


def mamba2(**changes):
    sizes = {"num_heads": 4, "head_dim": 8, "state_size": 6, "n_groups": 2, "chunk_size": 8}
    return hf.Mamba2ForCausalLM(hf.Mamba2Config(**SIZES | sizes | changes)).train()


def falcon_h1():
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 8}
    return hf.FalconH1ForCausalLM(hf.FalconH1Config(**SIZES, **ATTENTION, **sizes)).train()


def qwen3_5():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"linear_key_head_dim": 6, "linear_value_head_dim": 8, "layer_types": ["linear_attention"]}
    return hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**SIZES, **ATTENTION, **heads, **sizes)).train()


def called(compiled):
    return {node.target for graph in compiled.graphs for node in graph.graph.nodes}


def trains(build, op, **options):
    compiled, plain = pair(build(), **options)
    is_real = torch.arange(70) >= torch.arange(4)[:, None]
    assert_same_step(compiled, plain, **text(4, 70) | {"attention_mask": is_real.long()})
    assert {op, BACKWARDS[op]} <= called(compiled) and not compiled.plan.plain


def test_a_mamba2_of_repeated_blocks_trains():
    trains(functools.partial(mamba2, num_hidden_layers=4), ssd_scan)


@torch.no_grad()
def test_an_evaluation_that_returns_its_recurrent_state_compiles():
    models, ids = pair(mamba2().eval()), text(2, 12)["input_ids"]
    ours, theirs = (split(model(ids, use_cache=True))[1] for model in models)
    assert ssd_scan in called(models[0]) and len(theirs) > 2
    torch.testing.assert_close(ours, theirs)


def test_a_gated_delta_rule_trains():
    trains(qwen3_5, delta_rule)


def under_tensor_parallelism():
    trains(falcon_h1, ssd_scan, strategy="tp")


def test_a_hybrid_trains_under_tensor_parallelism(two):
    two.run(under_tensor_parallelism)


def test_one_program_serves_all_lengths():
    (compiled, plain), programs = pair(mamba2()), []
    for length in (12, 21, 9, 16):
        assert_same_step(compiled, plain, **text(2, length))
        programs.append(compiled.graphs[0])
    assert programs[1] is programs[2] is programs[3]


def in_bfloat16():
    with as_on_a_gpu(), winning("triton"):
        compiled, plain = pair(mamba2(), backend="inductor", precision="bf16")
        batch = text(1, 70)
        for model in (compiled, plain):
            model(**batch).loss.backward()
    assert ssd_scan in called(compiled) and torch.ops.aten.convolution.default not in called(compiled)
    assert_same_state(compiled, plain, tolerance=0.05)


def test_a_mamba2_trains_on_a_pretend_card(interpreter):
    interpreter(in_bfloat16)


@pytest.mark.parametrize("kind", ["bamba", "nemotron_h", "zamba2", "qwen3_next", "kimi_linear"])
def test_the_references_of_other_models_are_recognized(kind):
    library = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    offers = map(offered.offer_of, vars(library).values())
    assert [scans._is_replaceable(offer) for offer in offers if offer and offer.kernel in scans._FORMS] == [True]


def test_activations_grow_linearly_with_the_length():
    with torch.device("meta"):
        model = mamba2()
    options = {"hardware": "h100", "recompute": "none", "microbatches": 1}
    short, long = (autopar.plan(model, 1, example_kwargs=text(1, n), **options).peak_memory for n in (2**15, 2**16))
    assert long <= 2 * short


def modeling(model):
    return importlib.import_module(type(model).__module__)


def test_a_patched_helper_or_function_is_traced_as_it_is():
    compiled, plain = pair(mamba2())
    batch, library = text(2, 12), modeling(plain)
    assert_same_step(compiled, plain, **batch)
    scan, segment_sum = library.mamba2_chunk_scan, library.segment_sum
    patches = {
        "segment_sum": lambda x: segment_sum(x.clamp(max=-3)),
        "mamba2_chunk_scan": functools.wraps(scan)(lambda x, *args, **kwargs: scan(x, *args, **kwargs) * x.cos()),
    }
    for name, patch in patches.items():
        with mock.patch.object(library, name, patch):
            assert_same_step(compiled, plain, **batch)


def test_an_edited_file_is_not_taken_for_the_release():
    reference = offered.offer_of(modeling(mamba2()).mamba2_chunk_scan).reference
    assert {part.__name__ for part in offered.released_parts(reference)} >= {reference.__name__, "segment_sum"}
    offered._matches_record.cache_clear()
    with mock.patch("pathlib.Path.read_bytes", return_value=b"edited"):
        parts = offered.released_parts(reference)
    offered._matches_record.cache_clear()
    assert not parts
