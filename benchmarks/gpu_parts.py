"""The parts of benchmarks/gpu.py."""

import copy
import datetime
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gpu_kernels
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from workloads import Workload, gpt2, llama, padded, qwen_moe, t5

import autopar
from autopar import ops
from autopar.ops.prepared import Prepared

if TYPE_CHECKING:
    from gpu import Run

SLOW_CHIPS = autopar.Hardware(
    flops=1e6, memory=2**36, memory_bandwidth=1e9, link_bandwidth=1e15, link_latency=0.0, device="cuda"
)
"""Makes the solver split even a small model."""


def machine(run: "Run") -> None:
    if run.device == "cuda" and not torch.cuda.is_available():
        sys.exit(1)
    run.write("machine", card=torch.cuda.get_device_name() if run.device == "cuda" else "none", torch=torch.__version__)


def options(run: "Run") -> dict[str, Any]:
    """An emulated card is too slow to be measured."""
    if run.device == "cpu":
        return {"backend": "eager"}
    return {"hardware": "h100"} if run.is_tiny else {}


def check(run: "Run", name: str, workload: Workload, **given: Any) -> None:
    torch.manual_seed(0)
    plain = workload.build().to(run.device).train()
    batch = {key: value.to(run.device) for key, value in workload.draw().items()}
    compiled = autopar.compile(copy.deepcopy(plain), **options(run) | given)
    is_narrow = given.get("precision") == "bf16"
    for _ in range(1 if run.is_tiny else 4):  # the last are replayed as CUDA graphs
        compiled.zero_grad()
        compiled(**batch).loss.backward()
    with torch.autocast(run.device, torch.bfloat16, enabled=is_narrow):
        loss = plain.cpu()(**{k: x.cpu() for k, x in batch.items()}).loss if run.is_tiny else plain(**batch).loss
    loss.backward()
    ours = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in compiled.parameters()]
    theirs = [p.grad.cpu() for p in plain.parameters()]
    floor = 1e-2 * max(g.norm() for g in theirs)  # some gradients are zero but for rounding
    error = float(max((a.cpu() - b).norm() / max(b.norm(), floor) for a, b in zip(ours, theirs, strict=True)))
    if not dist.is_initialized() or dist.get_rank() == 0:
        run.write(name, worst_gradient=error)
    assert error < (5e-2 if is_narrow else 1e-3), name


def parity(run: "Run") -> None:
    small = llama(hidden=128, layers=1, vocab=1027, batch=2, seq=32 if run.is_tiny else 256)
    check(run, "Llama, bf16, Inductor", small, precision="bf16")
    check(run, "Llama, bf16, padded", padded(small), precision="bf16", backend="eager")
    check(run, "T5, float32, learned bias", t5(64, 1, 101, 2, 16 if run.is_tiny else 160), backend="eager")


def sharded(run: "Run") -> None:
    """Two gloo ranks share the card."""

    def rank(index: int, folder: str) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"), LOCAL_RANK="0")
        store, timeout = dist.FileStore(f"{folder}/store", 2), datetime.timedelta(minutes=5)
        dist.init_process_group("gloo", store=store, rank=index, world_size=2, timeout=timeout)
        small = llama(hidden=128, layers=1, vocab=101, batch=2, seq=32)
        check(run, "Llama, 2 ranks, FSDP, recomputed", small, strategy="fsdp", recompute="full", backend="eager")
        check(run, "GPT-2, 2 ranks, tensor parallel", gpt2(128, 1, 101, 2, 32), strategy="tp", backend="eager")
        if run.device == "cuda":
            check(run, "Llama, 2 ranks, padded, Inductor", padded(small), hardware=SLOW_CHIPS)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(i, folder)) for i in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))


def experts(run: "Run") -> None:
    """Forward and backward of a layer of Qwen3-30B-A3B's experts, beside transformers' grouped matmuls."""
    tokens, hidden, count, choices = (8, 64, 4, 2) if run.is_tiny else (16384, 2048, 128, 8)
    with torch.device(run.device):
        plain = qwen_moe(hidden, 1, 32, 1, 1, count, choices).build().bfloat16().model.layers[0].mlp.experts
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
        gates, chosen = torch.rand(tokens, count, dtype=torch.bfloat16).topk(choices)
    is_emulated = run.is_tiny and run.device == "cuda"  # such a card has no histogram of integers
    plain.config._experts_implementation = "eager" if is_emulated else "grouped_mm"
    layers = {"autopar_ms": autopar.compile(copy.deepcopy(plain), **options(run)), "transformers_ms": plain}

    def both(layer: torch.nn.Module) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(layer(x, chosen, gates), (x, gates, *layer.parameters()), x)

    gates.requires_grad_()
    ours, theirs = (both(layer)() for layer in layers.values())
    error = max(float((a - b).float().norm() / b.float().norm()) for a, b in zip(ours, theirs, strict=True))
    times = {name: gpu_kernels.seconds(both(layer), run.device, run.is_tiny) * 1e3 for name, layer in layers.items()}
    run.write("experts", **times, speed=times["transformers_ms"] / times["autopar_ms"], worst_gradient=error)
    assert error < 5e-2


def attention(run: "Run") -> None:
    """Forward and backward of causal attention with grouped heads, beside PyTorch's call with a dense mask."""
    batch, heads, tokens, width = (1, 2, 32, 16) if run.is_tiny else (4, 32, 4096, 128)
    q, k, v = (
        torch.randn(batch, tokens, count, width, dtype=torch.bfloat16, device=run.device)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, heads // 2, heads // 2)
    )
    positions = torch.arange(tokens, device=run.device)
    documents = (positions // (tokens // 4))[None, :, None]
    packed = ((documents == documents.mT) & (positions[:, None] >= positions))[None]
    step = Prepared()  # the marks are read once for all layers
    for name, marks, mask in (("causal", None, None), ("four documents", -documents, packed)):

        def ours(marks: Tensor | None = marks) -> object:
            with torch.no_grad(), step.shared():
                visibility = (marks, marks, None, True, width**-0.5)
                return ops.attention_backward(q, q, k, v, *ops.attention(q, k, v, *visibility), *visibility)

        def theirs(mask: Tensor | None = mask) -> object:
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
            return torch.autograd.grad(out, (q, k, v), q)

        times = (gpu_kernels.seconds(way, run.device, run.is_tiny) * 1e3 for way in (ours, theirs))
        run.write(f"attention, {name}", **dict(zip(("autopar_ms", "torch_ms"), times, strict=True)))


def kernels(run: "Run") -> None:
    gpu_kernels.report(run, *((4, 64, 128) if run.is_tiny else (16384, 2048, 50257)), options(run))
