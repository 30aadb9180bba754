"""What `autopar.metrics` gives, beside the wall clock and a peak that is measured from outside; and what it costs.

torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 benchmarks/monitoring.py

The cost is the time inside the recorder's and the stopwatch's functions, which is too little for a race to show.
"""

import cProfile
import pstats
import time

import torch
import torch.distributed as dist
from workloads import llama

import autopar
from autopar.cli.measure import peak_bytes
from autopar.runtime.monitor.recorder import WINDOW
from autopar.runtime.parameters.composite import tensors_in


def main() -> None:
    torch.manual_seed(0)
    workload = llama(hidden=384, layers=4, vocab=8192, batch=4, seq=192)
    model = autopar.compile(workload.build().train(), strategy="fsdp", memory="2GiB", backend="eager")
    optimizer, batch = torch.optim.AdamW(model.parameters()), workload.draw()

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    starts = []
    for _ in range(WINDOW + 4):
        starts.append(time.perf_counter())
        step()
    found, wall = autopar.metrics(model), (starts[-1] - starts[-1 - WINDOW]) / WINDOW
    peak = peak_bytes(step, lambda: [*model.parameters(), *tensors_in(list(optimizer.state.values()))])
    with cProfile.Profile() as profile:
        step()
    own = [row[2] for (file, _, _), row in pstats.Stats(profile).stats.items() if "monitor/" in file or "stopw" in file]
    if dist.get_rank() == 0:
        print(found, end="\n\n")
        print(f"step time {found.step_time / wall:.3f} of the wall clock's, peak {found.peak_memory / peak:.3f} of the")
        print(f"measured one, and {sum(own) / wall:.2%} of a step spent in measuring")


if __name__ == "__main__":
    main()
