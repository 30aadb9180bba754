"""Under SGD, `Trainer` on two ranks gives one process's weights and logs."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import autopar
from autopar.huggingface import Trainer
from tests.models import VOCAB, one_layer
from tests.parity import SLOW_CHIPS, whole
from tests.ranks import Ranks


def collate(rows):
    """Pads to the longest, so that the ranks differ in length and in their numbers of labels."""
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def run(folder, resume=None):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    torch.manual_seed(0)
    model = one_layer()
    rows = [{"input_ids": torch.randint(1, VOCAB, (length,))} for length in (3, 5, 9, 4) * 8]
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")
    launch = map(str, (dist.get_rank(), dist.get_rank(), ranks, ranks, "127.0.0.1", 1, 1)) if ranks > 1 else ()
    with mock.patch.dict(os.environ, dict(zip(names, launch, strict=False))):
        sizes = {"per_device_train_batch_size": 4 // ranks, "per_device_eval_batch_size": 4 // ranks}
        every = {"logging_steps": 1, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 4, "max_steps": 4}
        rest = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 1.0, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **sizes, **every, **rest)
        if ranks > 1:
            model = autopar.compile(model, batch="local", strategy="fsdp", backend="eager", hardware=SLOW_CHIPS)
        trainer = (Trainer if ranks > 1 else transformers.Trainer)(model, arguments, collate, rows, rows[:4])
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
        trainer.train(resume)
    logs = [
        entry[key] for entry in trainer.state.log_history for key in ("loss", "grad_norm", "eval_loss") if key in entry
    ]
    return logs, {name: whole(tensor).tolist() for name, tensor in model.state_dict().items()}


def test_trainer_trains_evaluates_saves_and_resumes(tmp_path):
    logs, weights = run(str(tmp_path / "plain"))
    assert len(logs) == 9
    ranks = Ranks(2)  # Accelerate's state lasts as long as its process
    try:
        first = ranks.run(run, str(tmp_path / "first"))[0]
        resumed = ranks.run(run, str(tmp_path / "second"), str(tmp_path / "first/checkpoint-2"))[0]
    finally:
        ranks.close()
    for our_logs, our_weights in (first, resumed):
        assert our_logs == pytest.approx(logs, abs=2e-4)
        torch.testing.assert_close(our_weights, weights, rtol=0, atol=1e-5)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first/checkpoint-4").state_dict()
    assert {name: tensor.tolist() for name, tensor in saved.items()} == first[1]
