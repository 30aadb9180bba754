"""The parts of benchmarks/gpu.py that race autopar against its rivals: whole steps, offload, float8 and decoding."""

import copy
import functools
import gc
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from gpu_parts import options
from hand_tuned import by_block
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers.models.llama import modeling_llama
from workloads import Batch, bert, convnext, gpt2, gpt_oss, llama, lopsided, mamba2, qwen_moe, trainer, vit

import autopar
from autopar.ir.hardware import this_machine

if TYPE_CHECKING:
    from gpu import Run

Way = Callable[[], Tensor]

IN_BF16 = {
    "llama-1b": llama(2048, 16, 32000, 4, 4096, heads=32),
    "small": llama(512, 8, 8192, 2, 128),
    "qwen-moe": qwen_moe(2048, 2, 32000, 4, 4096, experts=128, choices=8),
}
"""Their weights are in bf16 too."""
MIXED = {
    "llama": llama(2048, 8, 32000, 4, 4096, heads=16),
    "llama-padded": lopsided(llama(2048, 8, 32000, 16, 1024, heads=16)),
    "gpt2": gpt2(768, 12, 50257, 16, 1024, heads=12),
    "bert": bert(768, 12, 30522, 32, 512, heads=12),
    "vit": vit(768, 12, 96),
    "convnext": convnext(96, 224, "convnext_tiny"),
    "gpt-oss": gpt_oss(1024, 4, 32000, 2, 4096),
    "mamba2": mamba2(1024, 4, 32000, 2, 2048),
}
"""Their weights are in float32, under autocast."""
BY_BLOCK = ("llama-1b", "llama", "gpt2", "bert", "qwen-moe")
"""Compiled whole, these attend under a dense mask. Compiled block by block, they do not."""


def race(
    run: "Run", name: str, ways: dict[str, Way], tolerance: float, warm_up: int = 6, calls: int = 3
) -> dict[str, float]:
    """Median seconds of a call. The ways take turns, autopar's first, and their first results must agree."""
    firsts = {key: warmed(run, way, 0 if run.is_tiny else warm_up) for key, way in ways.items()}
    times = in_turns(ways, *((1, 1) if run.is_tiny else (5, calls)))
    for key, (result, size) in firsts.items():
        torch.testing.assert_close(result, firsts["autopar"][0], rtol=tolerance, atol=0)
        ratio = statistics.median(a / b for a, b in zip(times[key], times["autopar"], strict=True))
        run.write(f"{name}, {key}", ms=1e3 * statistics.median(times[key]), ratio=ratio, gib=size / 2**30)
    return {key: statistics.median(own) for key, own in times.items()}


def warmed(run: "Run", way: Way, calls: int) -> tuple[Tensor, int]:
    """The first result, and the most that a later call reserves beyond what lay on the GPU before, as the weights did.

    Reserved memory counts fragments, and what a CUDA graph keeps.
    """
    if run.device == "cpu":
        return way().float(), 0
    gc.collect()
    torch.cuda.empty_cache()
    before, first = torch.cuda.memory_reserved(), way().float().cpu()
    for _ in range(calls):
        way()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    way().cpu()
    return first, torch.cuda.max_memory_reserved() - before


def in_turns(ways: dict[str, Way], rounds: int, calls: int) -> dict[str, list[float]]:
    """A turn is so many `calls` with no wait between them. The first round only fills the allocator's cache."""
    times: dict[str, list[float]] = {key: [] for key in ways}
    for count in [1, *[calls] * rounds]:
        for key, way in ways.items():
            start = time.perf_counter()
            [way() for _ in range(count)][-1].cpu()
            times[key].append((time.perf_counter() - start) / count)
    return {key: own[1:] for key, own in times.items()}


def step(run: "Run", name: str) -> None:
    """Forward, backward and a fused AdamW, beside `torch.compile`. The Llama of 1B also meets Liger."""
    workload, is_mixed = llama(64, 1, 32, 1, 8) if run.is_tiny else (IN_BF16 | MIXED)[name], name in MIXED
    torch.manual_seed(0)
    with torch.device(run.device):
        model: Any = workload.build().to(torch.float32 if is_mixed else torch.bfloat16).train()
    batch = {key: x.to(run.device) for key, x in workload.draw().items()}
    if hasattr(model, "config"):
        model.config.use_cache = False

    def rival(own: nn.Module, is_compiled: bool = False) -> Way:
        forward = torch.compile(own, dynamic=False, disable=run.is_tiny or not is_compiled)
        return trainer(torch.autocast(run.device, torch.bfloat16, is_mixed)(forward), own, batch, fused=True)

    precision = {"precision": "bf16"} if is_mixed else {}
    ours: Any = autopar.compile(copy.deepcopy(model), **precision, **options(run))
    ways = {"autopar": trainer(ours, ours, batch, fused=True), "torch.compile": rival(copy.deepcopy(model), True)}
    if name == "mamba2":  # Inductor fails on transformers' scan under torch 2.11
        del ways["torch.compile"]
    if name in BY_BLOCK:
        own = copy.deepcopy(model)
        ways["torch.compile by block"] = rival(own if run.is_tiny else by_block(own))
    if name == "small":
        ways["torch.compile with CUDA graphs"] = with_cuda_graphs(run, copy.deepcopy(model), batch)
    if name == "llama-1b" and not run.is_tiny and importlib.util.find_spec("liger_kernel"):
        ways["Liger"] = with_liger(own := copy.deepcopy(model), rival(own))
    if name in ("small", "mamba2"):
        ways["plain"] = rival(model)
    del model
    race(run, name, ways, 2e-2)
    size = ours.plan.peak_memory - ours.plan.predicted.memory["parameters"]
    run.write(f"{name}, predicted", ms=1e3 * ours.plan.step_time, gib=size / 2**30)


def with_cuda_graphs(run: "Run", model: nn.Module, batch: Batch) -> Way:
    train = trainer(
        torch.compile(model, dynamic=False, mode="reduce-overhead", disable=run.is_tiny), model, batch, True
    )
    return lambda: train().clone()


def with_liger(model: nn.Module, way: Way) -> Way:
    """Liger also patches the Llama's module, which the other ways share. That lasts only while this one runs."""
    with mock.patch.dict(vars(modeling_llama)):
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
        return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)(way)


def built(run: "Run", layers: int, rows: int, tokens: int) -> tuple[Any, Batch]:
    workload = llama(64, 1, 32, 1, 16) if run.is_tiny else llama(4096, layers, 32000, rows, tokens, heads=32)
    torch.manual_seed(0)
    with torch.device(run.device):
        return workload.build().train(), workload.draw()


def offload(run: "Run") -> None:
    """A Llama of 1.2B parameters, under a cap of half its state."""
    model, batch = built(run, 4, 2, 4096)
    given = {"offload": "all"} if run.is_tiny else {"memory": 8 * model.num_parameters()}
    ours = autopar.compile(copy.deepcopy(model), precision="bf16", **options(run), **given)
    dist.init_process_group("cuda:nccl,cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=policy, offload_policy=CPUOffloadPolicy())
    ways = {"autopar": trainer(ours, ours, batch), "FSDP2": trainer(model, model, batch, True)}
    race(run, "offload", ways, 2e-2, warm_up=0, calls=1)


def float8(run: "Run") -> None:
    """A Llama of 0.7B parameters, beside torchao's tensorwise recipe under `torch.compile`."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_in_a_block(_: nn.Module, name: str) -> bool:
        return name != "lm_head"

    model, batch = built(run, 2, 2, 4096)
    ours = autopar.compile(copy.deepcopy(model), precision="fp8", **options(run))
    convert_to_float8_training(model, module_filter_fn=is_in_a_block, config=Float8LinearConfig(emulate=run.is_tiny))
    theirs = torch.autocast(run.device, torch.bfloat16)(torch.compile(model, dynamic=False, disable=run.is_tiny))
    race(run, "float8", {"autopar": trainer(ours, ours, batch), "torchao": trainer(theirs, model, batch, True)}, 2e-2)


def decoding(run: "Run") -> None:
    """One prompt and a Llama of 4B parameters, beside `torch.compile` with a static cache.

    In bf16 a tie between random logits may fall either way, so only the first token's scores are compared.
    """
    model, batch = built(run, 16, 1, 128)
    model.config.max_position_embeddings = 1024
    model, count = model.bfloat16().eval(), 3 if run.is_tiny else 256
    settings = {"max_new_tokens": count, "eos_token_id": None, "return_dict_in_generate": True, "output_scores": True}
    static = {"cache_implementation": "static", "disable_compile": run.is_tiny}

    def generate(model: transformers.GenerationMixin, **more: Any) -> Tensor:
        result: Any = model.generate(batch["input_ids"], **settings, **more)  # type: ignore[misc, arg-type]
        return result.scores[0].norm()  # type: ignore[no-any-return]

    ours: Any = autopar.compile(copy.deepcopy(model), inference=True, **options(run))
    if run.is_tiny:  # an emulated card has fused attention only for training
        model.set_attn_implementation("eager")
    ways = {"autopar": functools.partial(generate, ours), "static": functools.partial(generate, model, **static)}
    seconds = race(run, "decoding", dict(ways), 2e-2, warm_up=1, calls=1)["autopar"] / count
    read = sum(p.nbytes for name, p in model.named_parameters() if "embed" not in name)
    run.write("decoding", share_of_bandwidth=read / seconds / this_machine(model.device).memory_bandwidth)
