"""What sharded parameters cost an optimizer: its step beside the same optimizer on plain tensors of the shards' sizes.

torchrun --nproc-per-node 2 benchmarks/optimizer.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from workloads import llama

import autopar

WORKLOADS = {"hidden 64": llama(64, 8, 256, 2, 8), "hidden 512": llama(512, 4, 8192, 2, 8)}
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW, foreach": partial(torch.optim.AdamW, foreach=True),
    "AdamW, fused": partial(torch.optim.AdamW, fused=True),
    "SGD with momentum": partial(torch.optim.SGD, momentum=0.9),
}
ROUNDS = 30


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    for size, workload in WORKLOADS.items():
        torch.manual_seed(0)
        model = autopar.compile(workload.build(), strategy="fsdp", backend="eager")
        model(**workload.draw()).loss.backward()
        plain = [p.to_local().detach().clone().requires_grad_() for p in model.parameters()]
        for twin, parameter in zip(plain, model.parameters(), strict=True):
            twin.grad = parameter.grad.to_local().clone()
        for name, build in OPTIMIZERS.items():
            steps = [build(parameters, lr=1e-6).step for parameters in (model.parameters(), plain)]
            rounds = [list(map(seconds, steps)) for _ in range(ROUNDS)][2:]
            ratio, base = statistics.median(a / b for a, b in rounds), statistics.median(b for _, b in rounds)
            if dist.get_rank() == 0:
                print(f"{size:11} {name:18} {ratio:.2f}x of {base * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
