"""Under SGD, each trainer on two ranks reaches the weights and logs that it has without autopar."""

import functools
import importlib
import os
import random

import datasets
import peft
import pytest
import sentence_transformers as st
import torch
import transformers
import trl
from safetensors.torch import load_file

import autopar
from autopar.huggingface import Trainer, adapt
from tests.frameworks import OPTIONS, assert_same_weights, fresh_ranks, weights, world_size
from tests.models import VOCAB, llama, tokenizer

on_two = pytest.fixture(scope="module")(fresh_ranks)

SETTINGS = {
    "logging_steps": 1,
    "save_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.5,
    "max_grad_norm": 1.0,
    "lr_scheduler_type": "linear",
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "gradient_checkpointing": False,
    "report_to": [],
}


def sentences(lengths):
    """The lengths repeat, so that two ranks differ in every batch and yet few shapes occur."""
    return [" ".join(f"w{i}" for i in torch.randint(VOCAB - 3, (lengths[row % 4],))) + " " for row in range(16)]


def language_model():
    return llama(num_hidden_layers=1, pad_token_id=0, eos_token_id=1, bos_token_id=None)


def plain(kind, model, folder, settings):
    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    rows = [{"input_ids": torch.randint(1, VOCAB, (length,))} for length in (9, 5, 3, 4) * 4]
    return kind(model(language_model()), transformers.TrainingArguments(folder, **settings), collate, rows, rows[:7])


def sft(kind, model, folder, settings, **more):
    data = datasets.Dataset.from_dict({"text": sentences((8, 4, 2, 3))})
    arguments, held_out = (
        trl.SFTConfig(folder, **settings),
        data.select(range(0, 16, 4)),
    )  # equally long, as TRL averages the ranks' means
    return kind(model(language_model()), arguments, None, data, held_out, tokenizer(), **more)


def sft_with_lora(*args):
    return sft(*args, peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def dpo(kind, model, folder, settings, **more):
    columns = {
        "prompt": sentences((3, 3, 2, 2)),
        "chosen": sentences((5, 2, 3, 1)),
        "rejected": sentences((2, 4, 1, 2)),
    }
    data, policy = datasets.Dataset.from_dict(columns), language_model()
    reference = None if more else language_model()
    given = {"train_dataset": data, "eval_dataset": data.select(range(4)), "processing_class": tokenizer()}
    return kind(model(policy), reference, args=trl.DPOConfig(folder, **settings), **given, **more)


def dpo_with_lora(*args):
    return dpo(*args, peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def seq2seq(kind, model, folder, settings):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": VOCAB}
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )
    words = tokenizer()
    pairs = zip(sentences((7, 4, 2, 3)), sentences((2, 3, 5, 1)), strict=True)
    rows = [{"input_ids": words(a).input_ids, "labels": words(b).input_ids} for a, b in pairs]
    arguments = transformers.Seq2SeqTrainingArguments(
        folder, **settings, predict_with_generate=True, generation_max_length=5
    )
    return kind(model(t5), arguments, transformers.DataCollatorForSeq2Seq(words, t5), rows, rows[:7])


def embeddings(kind, model, folder, settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCAB, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    source, parts = os.path.join(os.path.dirname(folder), "source"), (transformers.BertModel(config), tokenizer())
    for part in parts if world_size() == 1 else ():
        part.save_pretrained(source)
    encoder = st.SentenceTransformer(source, device="cpu")
    data = datasets.Dataset.from_dict(
        {"a": sentences((7, 4, 2, 3)), "b": sentences((2, 3, 7, 1)), "score": [0.1, 0.9] * 8}
    )
    arguments = st.SentenceTransformerTrainingArguments(folder, **settings)
    encoder = model(encoder)
    evaluator = importlib.import_module(
        "sentence_transformers.sentence_transformer.evaluation"
    ).EmbeddingSimilarityEvaluator(*data[:8].values())
    return kind(
        encoder,
        arguments,
        data,
        data.select(range(4)),
        st.sentence_transformer.losses.CosineSimilarityLoss(encoder),
        evaluator,
    )


CASES = {
    plain: transformers.Trainer,
    sft: trl.SFTTrainer,
    sft_with_lora: trl.SFTTrainer,
    dpo: trl.DPOTrainer,
    dpo_with_lora: trl.DPOTrainer,
    seq2seq: transformers.Seq2SeqTrainer,
    embeddings: st.SentenceTransformerTrainer,
}


def run(build, folder, resume=None):
    """The trainer compiles the model, but in the cases where the script does."""
    torch.manual_seed(0)
    kind, model, settings = CASES[build], lambda model: model, SETTINGS
    if world_size() == 1:
        settings = SETTINGS | {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    elif build in (plain, sft_with_lora, dpo):
        kind, model = Trainer if build is plain else adapt(kind), lambda x: autopar.compile(x, batch="local", **OPTIONS)
    else:
        kind = adapt(kind, **OPTIONS | ({"batch": "local"} if build is seq2seq else {}))
    trainer = build(kind, model, folder, settings)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    trainer.train(resume)
    keys = ("loss", "grad_norm", "eval_loss")
    logs = [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]
    assert world_size() == 1 or trainer.model.plan.model.name
    assert world_size() == 1 or build is not dpo or trainer.ref_model.plan.model.name
    predictions = trainer.predict(trainer.eval_dataset).predictions[:7].tolist() if build is seq2seq else None
    return logs, weights(trainer.model), predictions


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_it_trains_evaluates_saves_and_resumes(on_two, build, tmp_path):
    logs, wanted, predictions = run(build, str(tmp_path / "plain"))
    assert len(logs) == 5
    first = on_two(run, build, str(tmp_path / "first"))
    resumed = on_two(run, build, str(tmp_path / "second"), str(tmp_path / "first/checkpoint-1"))
    for ours in (first, resumed):
        assert ours[0] == pytest.approx(logs, abs=5e-4)
        assert_same_weights(ours[1], wanted)
        assert ours[2] == predictions
    saved, theirs = (
        load_file(next((tmp_path / name / "checkpoint-2").glob("*.safetensors"))) for name in ("first", "plain")
    )
    torch.testing.assert_close(saved, theirs, rtol=0, atol=2e-5)


def packed(wrap, folder, **more):
    data = datasets.Dataset.from_dict({"text": sentences((8, 4, 2, 3))})
    arguments = trl.SFTConfig(folder, **SETTINGS | {"eval_strategy": "no", "save_strategy": "no"} | more)
    return wrap(trl.SFTTrainer)(
        llama(num_hidden_layers=1, initializer_range=0.2), arguments, None, data, None, tokenizer()
    )


def packing(wrap, folder):
    return packed(wrap, folder, packing=True, max_length=13)


def without_padding(wrap, folder):
    return packed(wrap, folder, padding_free=True, max_length=None, max_steps=1, gradient_accumulation_steps=1)


def batch_norm(wrap, folder, kind=transformers.Trainer):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    rows = [{"pixel_values": torch.randn(3, 16, 16) * (1 + i), "labels": i % 2} for i in range(16)]
    arguments = transformers.TrainingArguments(folder, **SETTINGS | {"learning_rate": 0.05})
    return wrap(kind)(transformers.ResNetForImageClassification(config), arguments, None, rows, rows[:7])


class SelfDistilling(transformers.Trainer):
    """Its call without gradients goes through DDP, and so reads the first rank's statistics."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        is_training = model.training
        with torch.no_grad():
            target = model.eval()(**inputs).logits
        outputs = model.train(is_training)(**inputs)
        loss = outputs.loss + (outputs.logits - target).square().mean()
        return (loss, outputs) if return_outputs else loss


def self_distillation(wrap, folder):
    return batch_norm(wrap, folder, SelfDistilling)


def resumed_batch_norm(wrap, folder):
    batch_norm(wrap, folder).train()
    trainer = batch_norm(wrap, folder)
    trainer.train = functools.partial(trainer.train, f"{folder}/checkpoint-1")
    return trainer


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, *_):
        outputs = model(**inputs)
        self.accelerator.backward(loss := outputs.loss + outputs.logits.square().mean())
        return loss.detach()


def own_step(wrap, folder):
    return batch_norm(wrap, folder, OwnStep)


def dpo_after_sft(wrap, folder):
    """The second trainer adds an adapter, as its reference, to the model that the first has compiled."""
    settings = SETTINGS | {"eval_strategy": "no", "save_strategy": "no", "max_steps": 1}
    (first := sft_with_lora(wrap(trl.SFTTrainer), lambda x: x, folder, settings)).train()
    return dpo(wrap(trl.DPOTrainer), lambda _: first.model, folder, settings, peft_config=None)


def beside_ddp(build, folder, options):
    found = []
    for name, wrap in (("ours", lambda kind: adapt(kind, **OPTIONS | options)), ("theirs", lambda kind: kind)):
        torch.manual_seed(0)
        (trainer := build(wrap, f"{folder}/{name}")).train()
        keys = ("loss", "grad_norm", "eval_loss", "num_tokens")
        found.append([entry[key] for entry in trainer.state.log_history for key in keys if key in entry])
        found.append(weights(trainer.model))
    assert found[0] == pytest.approx(found[2], abs=5e-4)
    assert_same_weights(found[1], found[3])


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (packing, {}),
        (without_padding, {"strategy": "tp"}),
        (batch_norm, {}),
        (resumed_batch_norm, {}),
        (own_step, {}),
        (self_distillation, {}),
        (dpo_after_sft, {}),
    ],
    ids=["packing", "without_padding", "batch_norm", "resumed", "own_step", "self_distillation", "dpo_after_sft"],
)
def test_it_gives_the_numbers_of_its_own_ddp(on_two, build, options, tmp_path):
    on_two(beside_ddp, build, str(tmp_path), options)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def evaluations(folder):
    """The second rank has one sample of the last batch, and then none. The twin's batches are the ranks'."""
    settings = SETTINGS | {"eval_strategy": "no"}
    torch.manual_seed(0)

    def adapted(kind):
        return kind if world_size() == 1 else adapt(kind, batch="local", **OPTIONS)

    trainer = dpo(adapted(trl.DPOTrainer), lambda x: x, folder, settings)
    found = [trainer.evaluate(trainer.train_dataset.select(range(3)))["eval_loss"]]

    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=2)
        return {
            "input_ids": ids,
            "attention_mask": (ids != 2).long(),
            "labels": torch.stack([x["labels"] for x in rows]),
        }

    config = llama(num_hidden_layers=1, pad_token_id=2, num_labels=1, initializer_range=0.3, use_cache=False).config
    rows = [{"input_ids": torch.randint(3, VOCAB, (length,)), "labels": torch.randn(())} for length in (3, 4, 9, 6, 5)]
    model, arguments = (
        transformers.LlamaForSequenceClassification(config),
        transformers.TrainingArguments(folder, **settings),
    )
    output = adapted(OwnLoss)(model, arguments, collate).predict(rows)
    return [*found, output.metrics["test_loss"], *output.predictions.flatten().tolist()]


def test_fillers_count_in_no_loss_and_no_classifier_pools_one(on_two, tmp_path):
    assert on_two(evaluations, str(tmp_path)) == pytest.approx(evaluations(str(tmp_path)), abs=1e-4)


def draws_around_loading_the_best(folder):
    settings = SETTINGS | {"eval_steps": 1, "load_best_model_at_end": True}
    trainer = plain(adapt(transformers.Trainer, **OPTIONS), lambda x: x, folder, settings)
    trainer.compute_metrics = lambda _: {"earliness": -trainer.state.global_step}
    trainer.args.metric_for_best_model, trainer.args.greater_is_better = "earliness", True
    callback, drawn = transformers.TrainerCallback(), []
    callback.on_step_begin = lambda *_, **__: drawn.append(random.random())
    trainer.add_callback(callback)
    trainer.train()
    return trainer.state.best_global_step, [*drawn, random.random()]


def test_loading_the_best_model_does_not_rewind_the_random_state(on_two, tmp_path):
    best, drawn = on_two(draws_around_loading_the_best, str(tmp_path))
    assert best == 1 and len(set(drawn)) == 3


def test_mixing_trainers_in_the_wrong_order_is_refused():
    with pytest.raises(autopar.UsageError, match=r"adapt\(SFTTrainer\)"):
        type("Mixed", (trl.SFTTrainer, Trainer), {})


def grpo(folder):
    """Sampling is greedy, so a group's completions are equal, and the gradient is that of the entropy bonus.

    That is each rank's own mean, and so the whole batch's only if all completions have one length.
    """
    torch.manual_seed(0)
    settings = {
        "per_device_train_batch_size": 4 // world_size(),
        "gradient_accumulation_steps": 1,
        "eval_strategy": "no",
    }
    sampling = {"num_generations": 2, "max_completion_length": 4, "top_k": 1, "entropy_coef": 5.0}
    sampling["generation_kwargs"] = {"min_new_tokens": 4}
    arguments = trl.GRPOConfig(folder, **SETTINGS | settings, **sampling, shuffle_dataset=False)
    kind = trl.GRPOTrainer if world_size() == 1 else adapt(trl.GRPOTrainer, **OPTIONS)
    model, data = language_model(), datasets.Dataset.from_dict({"prompt": sentences((3, 2, 3, 2))})
    start, words = weights(model), tokenizer()
    scorer = transformers.LlamaForSequenceClassification(llama(num_hidden_layers=1, num_labels=1).config)
    rewards = [lambda completions, **_: list(map(len, completions)), scorer]
    trainer = kind(model, rewards, arguments, data, processing_class=words, reward_processing_classes=[None, words])
    trainer.train()
    assert world_size() == 1 or trainer.reward_funcs[1].plan.model.name
    return [entry["reward"] for entry in trainer.state.log_history[:2]], weights(trainer.model), start


def test_grpo_samples_and_trains(on_two, tmp_path):
    ours, (rewards, wanted, start) = on_two(grpo, str(tmp_path / "ours")), grpo(str(tmp_path / "plain"))
    assert ours[0] == pytest.approx(rewards, abs=1e-5)
    assert_same_weights(ours[1], wanted, start)
