"""Muon's step on sharded parameters, beside the same step of one process on whole ones.

    torchrun --nproc-per-node 2 benchmarks/muon.py

The two take turns. While the first rank steps the plain model, the others sleep. Each figure is the median ratio of the
rounds. Wall time means little unless each rank has a core to itself, so each rank's CPU time is given too.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from workloads import llama

import autopar

TARGET = 0.65
"""Of one process's time, on two ranks."""


def seconds(step: Callable[[], object]) -> tuple[float, float]:
    """By the clock, and of all of this process's threads."""
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - wall, time.process_time() - cpu


def muon_for(model: nn.Module) -> torch.optim.Muon:
    return torch.optim.Muon([p for p in model.model.layers.parameters() if p.ndim == 2], lr=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--strategy", default="fsdp")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = llama(args.hidden, args.layers, vocab=256, batch=2, seq=16)
    plain, batch = workload.build(), workload.draw()
    model = autopar.compile(copy.deepcopy(plain), strategy=args.strategy, backend="eager")
    for each in (model, plain):
        each(**batch).loss.backward()
    ours, theirs = muon_for(model).step, muon_for(plain).step if dist.get_rank() == 0 else lambda: None
    own = [(seconds(ours), seconds(theirs)) for _ in range(1 + args.rounds)][1:]
    dist.all_gather_object(ranks := [None] * dist.get_world_size(), own)
    if dist.get_rank() == 0:
        alone = [plain for _, plain in own]
        wall, cpu = (statistics.median(each[kind] for each in alone) for kind in (0, 1))
        print(f"one process: {wall:.3f} s by the clock, {cpu:.3f} s of CPU time. The target is {TARGET} of that.")
        for rank, rounds in enumerate(ranks):
            pairs = [(sharded, base) for (sharded, _), base in zip(rounds, alone, strict=True)]
            wall, cpu = (statistics.median(a[kind] / b[kind] for a, b in pairs) for kind in (0, 1))
            print(f"rank {rank}: {wall:.2f} by the clock, {cpu:.2f} in CPU time")


if __name__ == "__main__":
    main()
