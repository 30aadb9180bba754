"""Check parity on one GPU, and measure a training step beside eager PyTorch and torch.compile.

    python benchmarks/gpu.py          # one GPU
    python benchmarks/gpu.py --cpu    # the same code on tiny sizes, to keep it working

Sharded plans are checked by two gloo ranks that share the card. The exit status is non-zero if any check fails.
"""

import argparse
import copy
import datetime
import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from workloads import Workload, gpt2, llama, trainer

import autopar

SLOW_CHIPS = autopar.Hardware(flops=1e6, memory=2**36, memory_bandwidth=1e9, link_bandwidth=1e15, link_latency=0.0)
"""Makes the solver split even a small model."""


def check_parity(name: str, workload: Workload, device: str, padded: bool = False, **options: Any) -> None:
    torch.manual_seed(0)
    plain = workload.build().to(device).train()
    batch = {key: value.to(device) for key, value in workload.draw().items()}
    if padded:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"]).tril(batch["input_ids"].size(1) // 2)
    compiled = autopar.compile(copy.deepcopy(plain), **options)
    is_narrow = options.get("precision") == "bf16"
    compiled(**batch).loss.backward()
    with torch.autocast(device, torch.bfloat16, enabled=is_narrow):
        loss = plain(**batch).loss
    loss.backward()
    floor = 1e-2 * max(p.grad.norm() for p in plain.parameters())  # some gradients are zero but for rounding
    error = max(
        ((p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad) - q.grad).norm() / max(q.grad.norm(), floor)
        for p, q in zip(compiled.parameters(), plain.parameters(), strict=True)
    )
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"  {name:34} worst gradient off by {error:.1e}", flush=True)
    assert error < (5e-2 if is_narrow else 1e-3), name


def check_sharded(rank: int, port: int, device: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"), LOCAL_RANK="0")
    timeout = datetime.timedelta(minutes=5)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    small = llama(hidden=128, layers=1, vocab=101, batch=2, seq=32)
    check_parity("Llama, 2 ranks, FSDP, recomputed", small, device, strategy="fsdp", recompute="full", backend="eager")
    check_parity("GPT-2, 2 ranks, tensor parallel", gpt2(128, 1, 101, 2, 32), device, strategy="tp", backend="eager")
    if device == "cuda":
        check_parity("Llama, 2 ranks, Inductor", small, device, padded=True, hardware=SLOW_CHIPS)
    dist.destroy_process_group()


def set_up(name: str, workload: Workload, device: str) -> tuple[Callable[[], Tensor], nn.Module]:
    torch.manual_seed(0)
    with torch.device(device):
        model, batch = workload.build().train(), workload.draw()
    if name == "autopar":
        model = autopar.compile(model, precision="bf16")
        return trainer(model, model, batch), model
    forward = torch.compile(model, dynamic=False) if name == "torch.compile" else model
    return trainer(torch.autocast(device, torch.bfloat16)(forward), model, batch), model


def measure(workload: Workload, device: str, rounds: int) -> None:
    is_cuda = device == "cuda"
    synchronize = torch.cuda.synchronize if is_cuda else lambda: None
    steps, peaks, models = {}, {}, {}
    for name in ("eager", "torch.compile", "autopar"):
        gc.collect()
        others = torch.cuda.memory_allocated() if is_cuda else 0
        steps[name], models[name] = set_up(name, workload, device)
        for _ in range(3):
            if is_cuda:
                torch.cuda.reset_peak_memory_stats()
            steps[name]()
        peaks[name] = f"{(torch.cuda.max_memory_allocated() - others) / 2**30:.2f} GiB" if is_cuda else "not measured"
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            synchronize()
            start = time.perf_counter()
            step()
            synchronize()
            times[name].append(time.perf_counter() - start)
    for name in steps:
        print(f"  {name:14} {statistics.median(times[name]) * 1e3:8.1f} ms   peak memory {peaks[name]}")
    plan: Any = models["autopar"].plan
    print(f"  {'(predicted)':14} {plan.step_time * 1e3:8.1f} ms   peak memory {plan.peak_memory / 2**30:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    device = "cpu" if parser.parse_args().cpu else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --cpu runs without one")
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}\nParity")
    small = llama(hidden=128, layers=1, vocab=101, batch=2, seq=32)
    check_parity("Llama, float32, padded", small, device, padded=True, backend="eager")
    if device == "cuda":
        check_parity("Llama, bf16, Inductor", small, device, precision="bf16")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(check_sharded, (store.port, device), nprocs=2)
    print("A training step of a Llama in bf16", flush=True)
    if device == "cuda":
        measure(llama(hidden=2048, layers=8, vocab=32000, batch=4, seq=2048, heads=16), device, rounds=10)
    else:
        measure(llama(hidden=32, layers=1, vocab=32, batch=1, seq=8), device, rounds=2)


if __name__ == "__main__":
    main()
