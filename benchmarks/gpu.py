"""Check parity on one GPU, and time each kernel and a whole step of a 1B Llama beside Inductor and Liger-Kernel.

    python benchmarks/gpu.py [parity] [kernels] [step]    # one GPU; `pip install liger-kernel` adds its column
    TRITON_INTERPRET=1 python benchmarks/gpu.py --cpu     # the same code on tiny sizes, to keep it working

Sharded plans are checked by two gloo ranks that share the card. The exit status is non-zero if any check fails.
"""

import argparse
import copy
import datetime
import gc
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import gpu_kernels
import torch
import torch.distributed as dist
from torch import Tensor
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


def set_up(name: str, workload: Workload, device: str) -> tuple[Callable[[], Tensor], Any]:
    """The weights are bf16."""
    torch.manual_seed(0)
    with torch.device(device):
        model, batch = workload.build().bfloat16().train(), workload.draw()
    model.config.use_cache = False
    if name == "autopar":
        model = autopar.compile(model, backend="inductor" if device == "cuda" else "eager")
    if name == "Liger":  # this also changes the classes, so it comes last
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    forward = torch.compile(model, dynamic=False, disable=device == "cpu") if name == "torch.compile" else model
    return trainer(forward, model, batch), model


def measure(workload: Workload, device: str, rounds: int) -> None:
    """Activation memory is what is allocated when backward begins, beyond the weights and the optimizer's state."""
    is_cuda, tokens = device == "cuda", workload.draw()["input_ids"].numel()
    allocated = torch.cuda.memory_allocated if is_cuda else lambda: 0
    names = ["autopar", "torch.compile", *["Liger"] * bool(is_cuda and importlib.util.find_spec("liger_kernel"))]
    for name in names:
        step, model = set_up(name, workload, device)
        for _ in range(3):
            step()
        gc.collect()
        marks = [allocated()]
        hook = model.register_forward_hook(lambda *_: marks.append(allocated()))  # noqa: B023
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        step()
        hook.remove()
        peak, times = torch.cuda.max_memory_allocated() if is_cuda else 0, []
        for _ in range(rounds):
            start = time.perf_counter()
            step().item()
            times.append(time.perf_counter() - start)
        memory = f"peak {peak / 2**30:.2f} GiB, activations {(marks[-1] - marks[0]) / 2**30:.2f} GiB"
        print(
            f"  {name:14} {tokens / statistics.median(times):10,.0f} tokens/s   {memory if is_cuda else ''}", flush=True
        )
        if name == "autopar":
            rate, size = tokens / model.plan.step_time, model.plan.peak_memory / 2**30
            print(f"  {'(predicted)':14} {rate:10,.0f} tokens/s   peak {size:.2f} GiB")
        del step, model
        gc.collect()


def parity(device: str) -> None:
    small = llama(hidden=128, layers=1, vocab=101, batch=2, seq=160 if device == "cuda" else 32)
    check_parity("Llama, float32, padded", small, device, padded=True, backend="eager")
    if device == "cuda":
        check_parity("Llama, bf16, Inductor", small, device, precision="bf16")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(check_sharded, (store.port, device), nprocs=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["parity", "kernels", "step"])
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    device = "cpu" if args.cpu else "cuda"
    if args.cpu and not os.environ.get("TRITON_INTERPRET"):
        parser.error("--cpu needs TRITON_INTERPRET=1")
    elif not args.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU; --cpu runs without one")
    print(f"{'CPU' if args.cpu else torch.cuda.get_device_name()}, torch {torch.__version__}")
    if "parity" in args.parts:
        print("Parity")
        parity(device)
    if "kernels" in args.parts:
        print("Kernels, forward and backward")
        gpu_kernels.report(*((4, 64, 128) if args.cpu else (16384, 2048, 128256)), device)
    if "step" in args.parts:
        print("A training step of a Llama in bf16", flush=True)
        measure(llama(32, 1, 32, 1, 8) if args.cpu else llama(2048, 16, 32000, 4, 4096, heads=32), device, rounds=10)


if __name__ == "__main__":
    main()
