"""What padding still costs: a step on a padded batch, over one on a dense batch with as many live tokens.

    python benchmarks/padding.py [NAME ...]

It takes the CPU time of forward and backward, on one thread and with Inductor. The set-ups take turns.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from torch import nn
from workloads import Batch, llama

import autopar
from autopar.runtime.jit import compact

ROUNDS = 7


def classifier(dropout: float) -> Callable[[], nn.Module]:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3, "num_attention_heads": 6}
    config = transformers.BertConfig(**sizes, vocab_size=2000, attention_probs_dropout_prob=dropout)
    return lambda: transformers.BertForSequenceClassification(config)


MODELS = {
    "bert": (classifier(0.1), 128),
    "bert-no-attention-dropout": (classifier(0.0), 128),
    "llama": (llama(hidden=384, layers=3, vocab=8000, batch=8, seq=256).build, 256),
}
"""Each with the length of its 8 rows."""


def batch_of(name: str, lengths: torch.Tensor) -> Batch:
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    ids = torch.randint(2000, mask.shape)
    labels = ids.masked_fill(mask == 0, -100) if name == "llama" else torch.randint(2, lengths.shape)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def seconds(model: nn.Module, batch: Batch) -> float:
    model.zero_grad()
    start = time.thread_time()
    model(**batch).loss.backward()
    return time.thread_time() - start


def main() -> None:
    torch.set_num_threads(1)
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        build, length = MODELS[name]
        lengths = torch.tensor([16, 2, 11, 5, 9, 7, 10, 4]) * length // 16
        padded, plain = batch_of(name, lengths), build().train()
        batches = {"dense": batch_of(name, torch.full((8,), length // 2)), "compact": padded, "by matmul": padded}
        models = {way: autopar.compile(copy.deepcopy(plain)) for way in batches}
        for way, model in models.items():
            with mock.patch.object(compact, "MIN_STEPS", 2**30 if way == "by matmul" else compact.MIN_STEPS):
                seconds(model, batches[way])
        rounds = [{way: seconds(model, batches[way]) for way, model in models.items()} for _ in range(ROUNDS)]
        ratios = {way: statistics.median(each[way] / each["dense"] for each in rounds) for way in list(models)[1:]}
        print(name, *(f"{way} {ratio:.2f}" for way, ratio in ratios.items()), sep=", ", flush=True)


if __name__ == "__main__":
    main()
