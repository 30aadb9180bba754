"""Step time of autopar, with default options, beside a Llama that is split by hand for torch's `Schedule1F1B`.

    torchrun --nnodes 2 ... benchmarks/pipeline.py

It is meant for two ranks on a slow link. docs/pipelines.md says how to make one. The set-ups take turns, as in
step_time.py, and need its three settings to share one matmul library.
"""

import datetime
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from step_time import take_turns
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from workloads import Batch, llama, trainer

import autopar

WORKLOAD = llama(hidden=512, layers=8, vocab=4096, batch=8, seq=128)


class Half(nn.Module):
    def __init__(self, model: Any, is_first: bool) -> None:
        super().__init__()
        inner, middle = model.model, len(model.model.layers) // 2
        self.start = inner.embed_tokens if is_first else nn.Identity()
        self.layers, self.rotary = inner.layers[:middle] if is_first else inner.layers[middle:], inner.rotary_emb
        self.end = nn.Identity() if is_first else nn.Sequential(inner.norm, model.lm_head)

    def forward(self, x: Tensor) -> Tensor:
        x = self.start(x)
        tables = self.rotary(x, torch.arange(x.size(1))[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return self.end(x)  # type: ignore[no-any-return]


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def by_hand(model: nn.Module, batch: Batch, microbatches: int) -> Callable[[], Tensor]:
    half = Half(model, is_first := dist.get_rank() == 0)
    stage = PipelineStage(half, dist.get_rank(), 2, torch.device("cpu"))
    schedule, optimizer = Schedule1F1B(stage, microbatches, next_token_loss), torch.optim.AdamW(half.parameters(), 1e-4)

    def step() -> Tensor:
        losses: list[Tensor] = []
        schedule.step(batch["input_ids"]) if is_first else schedule.step(target=batch["labels"], losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else torch.zeros(())

    return step


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    steps, losses = {}, []
    for microbatches in (0, 4, 8):
        torch.manual_seed(0)
        model, batch = WORKLOAD.build().train(), WORKLOAD.draw()
        if microbatches:
            steps[name := f"Schedule1F1B, {microbatches} microbatches"] = by_hand(model, batch, microbatches)
        else:
            steps[name := "autopar"] = trainer(ours := autopar.compile(model), ours, batch)
        losses.append([steps[name]() for _ in range(3)][-1])
    times = take_turns(steps, 9)
    if dist.get_rank() == 1:
        torch.testing.assert_close(losses[1:], losses[:1] * 2, rtol=1e-3, atol=0)
        print(ours.plan)
        for name, own in times.items():
            ratio = statistics.median(a / b for a, b in zip(own, times["autopar"], strict=True))
            print(f"{name}: {statistics.median(own):.2f} s, {ratio:.2f}x autopar's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
