"""Rows of several documents, and ranks of unequal lengths under plans that split more than the batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import autopar
from autopar.integrations.transformers.padding import can_be_padded
from tests.models import VOCAB, llama
from tests.parity import assert_same_state, pair

DOCUMENTS = [[(3, 5, 2), (6, 4)], [(2, 5), (7,)]]
"""For each rank, the lengths of each row's documents."""


def packed(rows):
    """As a collator for flash attention makes it."""
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batches = [collate([{"input_ids": ids.tolist()} for ids in row]) for row in rows]
    return batches[0] | {
        name: torch.cat([x[name] for x in batches]) for name in ("input_ids", "labels", "position_ids")
    }


def as_documents_alone(options):
    compiled, plain = pair(llama(initializer_range=0.2), batch="local", outputs="all", **options)
    ranks = [[[torch.randint(VOCAB, (n,)) for n in row] for row in rows] for rows in DOCUMENTS]
    alone = [
        [plain(ids[None], labels=ids[None], num_items_in_batch=26) for row in rows for ids in row] for rows in ranks
    ]
    wanted = sum(x.loss for own in alone for x in own)
    wanted.backward()
    for _ in range(2):
        compiled.zero_grad()
        found = compiled(**packed(ranks[dist.get_rank()]), use_cache=False)
        found.loss.backward()
    logits = torch.cat([x.logits[0] for x in alone[dist.get_rank()]])
    torch.testing.assert_close((found.loss, found.logits.flatten(0, 1)), (wanted, logits), rtol=1e-4, atol=1e-4)
    assert_same_state(compiled, plain)
    return compiled.plan.stages, compiled.plan.microbatches


@pytest.mark.parametrize(
    "options",
    [{"strategy": "fsdp"}, {"strategy": "tp"}, {"microbatches": 2}, {"stages": 2, "microbatches": 2}],
    ids=lambda options: "-".join(map(str, next(iter(options.items())))),
)
def test_attention_stays_inside_each_document(two, options):
    assert two.run(as_documents_alone, options)[0] == (options.get("stages", 1), options.get("microbatches", 1))


def test_one_program_serves_trls_head_at_all_lengths():
    utils = pytest.importorskip("trl.trainer.utils")
    models = [copy.deepcopy(model) for model in [llama(num_hidden_layers=1, initializer_range=0.2)] * 2]
    statistics = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    for model in models:
        model.config.final_logit_softcapping, model.config.logit_scale = 3.0, 1.5
        utils.add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", *statistics))
    compiled, plain, programs = autopar.compile(models[0], backend="eager", outputs="all"), models[1], []
    for length in (5, 9, 8):
        batch = packed([[torch.randint(VOCAB, (n,)) for n in (length, 4)]])
        found, wanted = (model(**batch, fused_lm_head=True) for model in (compiled, plain))
        torch.testing.assert_close(dict(found), dict(wanted), rtol=1e-4, atol=1e-4)
        for outputs in (found, wanted):
            (outputs.loss + outputs.entropy.mean()).backward()
        programs.append(compiled.graphs[0])
    assert_same_state(compiled, plain)
    assert programs[1] is programs[2]


def classifies():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCAB, num_labels=6, initializer_range=0.2, **sizes)
    compiled, plain = pair(transformers.BertForSequenceClassification(config).eval(), batch="local", strategy="tp")
    ids = torch.randint(1, VOCAB, (2, 2, 6))[dist.get_rank(), :, : 6 - 2 * dist.get_rank()]
    with torch.no_grad():
        found, wanted = (x(ids, torch.ones_like(ids), output_hidden_states=True) for x in (compiled, plain))
        torch.testing.assert_close(dict(found), dict(wanted), rtol=1e-4, atol=1e-4)
        with pytest.raises(autopar.UsageError, match="Pad all ranks to one length"):
            compiled(ids)  # nothing would hide the padding
        config.num_labels, config.hidden_size = 2, 6  # as long as the longer rows
        compiled, plain = pair(transformers.BertForQuestionAnswering(config).eval(), batch="local", strategy="tp")
        found, wanted = (x(ids, torch.ones_like(ids)).start_logits for x in (compiled, plain))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_an_encoder_is_padded_only_behind_a_mask(two):
    two.run(classifies)


def test_nothing_is_padded_that_might_read_the_padding():
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = torch.ones(2, 6, dtype=torch.long)

    def is_padded(model, **more):
        return can_be_padded(model, {"input_ids": ids, "attention_mask": ids} | more, [[(2, 6)], [(2, 9)]])

    answers = transformers.BertForQuestionAnswering(transformers.BertConfig(**sizes))
    assert is_padded(answers) and not is_padded(answers, start_positions=ids[:, 0], end_positions=ids[:, 0])
    assert not is_padded(transformers.ConvBertForMaskedLM(transformers.ConvBertConfig(**sizes, embedding_size=16)))
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    assert not is_padded(llama(max_position_embeddings=8, rope_parameters=rope))
    vision = transformers.CLIPVisionConfig(**sizes, intermediate_size=16)
    assert is_padded(
        transformers.LlavaForConditionalGeneration(
            transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
        )
    )
    model = llama()
    model.enable_input_require_grads()
    assert is_padded(model) and not is_padded(type("OwnModel", (type(model),), {})(model.config))
    peft = pytest.importorskip("peft")
    assert not is_padded(peft.get_peft_model(llama(), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)))
    model.model.norm.register_forward_hook(lambda _module, _args, x: x - x.mean(1, keepdim=True))
    assert not is_padded(model)
