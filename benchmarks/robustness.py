"""What a long run depends on. Each check starts ranks of its own on this machine, and exits non-zero if it fails.

python benchmarks/robustness.py loading    # 1 GB of safetensors on 4 ranks: the rise in each rank's memory
python benchmarks/robustness.py lengths    # 50 batches of different lengths: how many solve or compile
python benchmarks/robustness.py saves      # 2 ranks are killed at 20 random moments while they save
python benchmarks/robustness.py death      # one rank is killed in a step: how soon the other one ends
python benchmarks/robustness.py leak       # memory over 1,000 steps
"""

import argparse
import ctypes
import datetime
import gc
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from workloads import llama

import autopar
from autopar.cli.measure import rise_in_memory
from autopar.planner.candidates import candidates

OPTIONS = {"backend": "eager", "strategy": "fsdp", "hardware": autopar.Hardware(1e11, 2**34, 1e10, 1e9, 1e-4)}
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["autopar", "torch._dynamo"])


class Ranks:
    """Each runs `function(say, *args)`."""

    def __init__(self, size: int, function: Callable[..., None], *args: Any) -> None:
        self._store, self._queue = (
            dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False),
            context.Queue(),
        )
        given = [(rank, size, self._store.port, function, self._queue, *args) for rank in range(size)]
        self.processes = [context.Process(target=serve, args=each, daemon=True) for each in given]
        for process in self.processes:
            process.start()

    def hear(self) -> Any:
        return self._queue.get(timeout=600)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def serve(rank: int, size: int, port: int, function: Callable[..., None], queue: Any, *args: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    function(queue.put, *args)
    dist.barrier()


def layers(count: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def load_weights(say: Any, folder: str) -> None:
    with torch.device("meta"):
        small, model = layers(1, 8), layers(16, 4096)
    autopar.compile(small, **OPTIONS)  # so that starting the process groups is not counted
    say(rise_in_memory(lambda: autopar.compile(model, weights=folder, **OPTIONS)))


def loading(folder: str) -> bool:
    tensors = layers(16, 4096).state_dict()
    total, largest = sum(x.nbytes for x in tensors.values()), max(x.nbytes for x in tensors.values())
    save_file(tensors, Path(folder, "model.safetensors"))
    ranks = Ranks(4, load_weights, folder)
    worst, limit = max(ranks.hear() for _ in range(4)), total / 4 + largest
    print(
        f"Of {total / 1e6:,.0f} MB, the worst rank's memory rises by {worst / 1e6:.0f}. The limit is {limit / 1e6:.0f}."
    )
    ranks.kill()
    return bool(worst <= limit)


def save_forever(say: Any, folder: str) -> None:
    """Every weight and every moment is the step's number, so that a mix of two saves would show."""
    model = autopar.compile(layers(4, 512), **OPTIONS)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in model.parameters()})
    first = autopar.load(folder, model, optimizer)["step"] if Path(folder, "checkpoint.json").exists() else None
    tensors = [x.detach() for p in model.parameters() for x in (p, optimizer.state[p]["momentum_buffer"])]
    is_whole = first is None or all(bool((x.full_tensor() == first).all()) for x in tensors)
    for step in itertools.count(start := (first or 0) + 1):
        for tensor in tensors:
            tensor.fill_(step)
        autopar.save(folder, model, optimizer, step=step)
        if step == start:
            say(is_whole)


def saves(folder: str) -> bool:
    rng, whole = random.Random(0), []
    for _ in range(21):
        ranks = Ranks(2, save_forever, folder)
        whole.append(ranks.hear() and ranks.hear())
        time.sleep(rng.uniform(0, 0.5))
        ranks.kill()
    print(f"{sum(whole[1:])} of 20 restarts found a whole checkpoint.")
    return all(whole)


def train(say: Any, steps: int) -> None:
    model, x = autopar.compile(layers(3, 64), **OPTIONS), torch.ones(8, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps + 1):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (500, steps):  # the first steps fill torch.distributed's log of recent collectives
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            say((dist.get_rank(), psutil.Process().memory_info().rss, len(gc.get_objects())))


def lengths(_folder: str) -> bool:
    torch.manual_seed(0)
    workload, builds, times = llama(hidden=64, layers=2, vocab=256, batch=4, seq=256), [], []
    model, counters = autopar.compile(workload.build()), torch._dynamo.utils.counters["inductor"]
    with mock.patch("autopar.planner.search.candidates", wraps=candidates) as solver:
        for length in random.Random(0).sample(range(32, 256), 50):
            start, ids = time.perf_counter(), torch.randint(256, (4, length))
            model(input_ids=ids, labels=ids).loss.backward()
            builds.append((model.graphs[0], sum(n for name, n in counters.items() if name.startswith("fxgraph_cache"))))
            times.append(time.perf_counter() - start)
    compiling = sum(after != before for before, after in itertools.pairwise([None, *builds]))
    print(
        f"Of 50 lengths, {solver.call_count} solve and {compiling} compile. The first two take {times[0]:.0f} and"
        f" {times[1]:.0f} s, and the median {sorted(times)[25]:.2f} s."
    )
    return compiling <= 3


def death(_folder: str) -> bool:
    ranks = Ranks(2, train, 10**9)
    ranks.hear()
    survivor, victim = ranks.processes
    victim.kill()
    start = time.perf_counter()
    survivor.join(330)
    print(f"The other rank ends with status {survivor.exitcode} after {time.perf_counter() - start:.1f} s.")
    ended = bool(survivor.exitcode)
    ranks.kill()
    return ended


def leak(_folder: str) -> bool:
    ranks = Ranks(2, train, 1500)
    before, after = (report for report in [ranks.hear() for _ in range(4)] if report[0] == 0)
    print(f"Over 1,000 steps: {(after[1] - before[1]) / 1e3:+.0f} kB, and {after[2] - before[2]:+} Python objects.")
    ranks.kill()
    return bool(after[1] - before[1] < 2**20 and after[2] - before[2] < 100)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (loading, lengths, saves, death, leak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(not checks[parser.parse_args().check](scratch))
