"""Step time of autopar beside DDP, FSDP2 and tensor parallelism, each with and without torch.compile.

    export ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
    torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 benchmarks/step_time.py [WORKLOAD ...]

The three settings give all set-ups one matmul library. Without them, `--against autopar+MKL` shows how much autopar
gains by picking another. `autopar+gloo` is autopar without shared memory. With one process, `--against plain+compile`
sets it beside torch.compile. `drop-in` is `autopar.DistributedDataParallel`. All step a fused AdamW.

The set-ups take turns, and each figure is the median over the rounds of its time divided by autopar's in that round.
"""

import argparse
import datetime
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import hand_tuned
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from workloads import (
    Workload,
    bert,
    convnext,
    gpt2,
    gpt_oss,
    gptj,
    llama,
    lopsided,
    mamba2,
    padded,
    qwen_moe,
    skewed,
    trainer,
    vit,
)

import autopar

WORKLOADS = {
    "llama-wide": llama(hidden=1024, layers=4, vocab=4096, batch=2, seq=128),
    "llama-long": llama(hidden=256, layers=8, vocab=16384, batch=4, seq=1024),
    "llama-padded": padded(llama(hidden=384, layers=3, vocab=32000, batch=4, seq=384)),
    "llama-small": llama(hidden=512, layers=6, vocab=8192, batch=6, seq=192),
    "bert": bert(hidden=384, layers=4, vocab=16384, batch=8, seq=128),
    "convnext": convnext(batch=16, size=128),
    "gpt2": gpt2(hidden=512, layers=4, vocab=8192, batch=4, seq=256),
    "vit": vit(hidden=384, layers=4, batch=8),
}
PADDED = {"llama-lopsided": lopsided(llama(hidden=384, layers=3, vocab=32000, batch=4, seq=384))}
"""Run only when named."""
_QWEN = qwen_moe(hidden=512, layers=4, vocab=4096, batch=4, seq=256, experts=32, choices=4)
EXPERTS = {"qwen-moe": _QWEN, "qwen-moe-skewed": skewed(_QWEN)}
"""Run only when named, with `--against` some of DDP, FSDP2 and transformers' own EP and EP-shared.

`autopar+no-guests` leaves an uneven load as it is.
"""
WRITTEN_OUT = {
    "gpt-oss": gpt_oss(hidden=256, layers=2, vocab=4096, batch=2, seq=1536),
    "gpt-j": gptj(hidden=256, layers=2, vocab=4096, batch=2, seq=1536),
    "mamba2": mamba2(hidden=256, layers=4, vocab=4096, batch=2, seq=1024),
}
"""Their attention or scan is written out. Run only when named, with `--against DDP,DDP+compile`."""
BASELINES = {
    "DDP": hand_tuned.ddp,
    "FSDP2": hand_tuned.fsdp,
    "TP": hand_tuned.tensor_parallel,
    "EP": hand_tuned.expert_parallel,
    "EP-shared": functools.partial(hand_tuned.expert_parallel, shares_batch=True),
    "plain": hand_tuned.alone,
}


def set_up(name: str, workload: Workload) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    model, batch = workload.build().train(), workload.draw()
    kind, _, compiled = name.partition("+")
    if "images" in batch and kind in BASELINES:
        model.to(memory_format=torch.channels_last if kind != "FSDP2" else torch.contiguous_format)
        batch["images"] = batch["images"].contiguous(memory_format=torch.channels_last)
    if kind in ("DDP", "FSDP2", "EP", "drop-in"):
        whole, ranks = batch, dist.get_world_size()
        batch = {key: value.chunk(ranks)[dist.get_rank()] for key, value in whole.items()}
        if "attention_mask" in batch:  # each token weighs the same, however many its rank has
            batch["num_items_in_batch"] = (whole["labels"][:, 1:] != -100).sum() / ranks
    if name == "autopar+MKL":
        with mock.patch("autopar.codegen.backend.cpu.matmuls.prefers_onednn", return_value=False):
            return trainer(autopar.compile(model, example_kwargs=batch), model, batch)
    if name == "autopar+gloo":
        with mock.patch.dict(os.environ, AUTOPAR_SHARED_MEMORY="0"):
            return trainer(autopar.compile(model, DeviceMesh.from_group(dist.new_group(), "cpu")), model, batch)
    if name == "autopar+no-guests":
        return mock.patch("autopar.ops.experts.guests.most_copies", lambda _: 0)(set_up("autopar", workload))
    if kind in ("autopar", "drop-in"):
        parallel = autopar.compile(model) if kind == "autopar" else autopar.DistributedDataParallel(model)
        return trainer(parallel, parallel, batch)
    parallel = BASELINES[kind](model, bool(compiled))
    return trainer(parallel, parallel, batch, fused=True)


def measure(workload: Workload, names: list[str], rounds: int) -> dict[str, list[float]]:
    torch.compiler.reset()
    steps, losses = {}, {}
    for name in names:
        steps[name] = set_up(name, workload)
        loss = [steps[name]() for _ in range(3)][-1]
        dist.all_reduce(loss)
        losses[name] = loss.item() / dist.get_world_size()
        assert abs(losses[name] / losses["autopar"] - 1) < 1e-3, f"the set-ups train differently: {losses}"
    return take_turns(steps, rounds)


def take_turns(steps: dict[str, Callable[[], Tensor]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS | PADDED | EXPERTS | WRITTEN_OUT)
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--against", default="DDP,DDP+compile,FSDP2,FSDP2+compile,TP,TP+compile,autopar+gloo")
    args = parser.parse_args()
    torch.set_num_threads(1)
    # torch.compile would take code for one vector width out of the cache for another.
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/autopar-benchmarks")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{torch.backends.cpu.get_cpu_capability()}"
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    others = args.against.split(",")

    def row(*cells: str) -> None:
        if dist.get_rank() == 0:
            print(f"| {' | '.join(cells)} |", flush=True)

    row("workload", "autopar", *others)
    row(*["---"] * (len(others) + 2))
    least = []
    for name in args.workloads:
        times = measure((WORKLOADS | PADDED | EXPERTS | WRITTEN_OUT)[name], ["autopar", *others], args.rounds)
        ratios = [statistics.median(a / b for a, b in zip(times[o], times["autopar"], strict=True)) for o in others]
        row(name, f"{statistics.median(times['autopar']):.2f} s", *(f"{ratio:.2f}x" for ratio in ratios))
        least.append(
            min(ratio for other, ratio in zip(others, ratios, strict=True) if other.partition("+")[0] in BASELINES)
        )
    if dist.get_rank() == 0:
        print(f"Against the best of each row, in the geometric mean: {statistics.geometric_mean(least):.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
