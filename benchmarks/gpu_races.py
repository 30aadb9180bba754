"""The parts of benchmarks/gpu.py that race offload, float8, padding and decoding against a rival each."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import transformers
from gpu_parts import options
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from workloads import Batch, Workload, llama, lopsided, trainer

import autopar
from autopar.ir.hardware import this_machine

if TYPE_CHECKING:
    from gpu import Run


def race(run: "Run", name: str, ways: dict[str, Callable[[], Tensor]], tolerance: float) -> dict[str, float]:
    """Median seconds. The ways take turns, autopar's first, and their first results must agree."""
    ours, theirs = (way().cpu() for way in ways.values())
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=tolerance, atol=0)
    times: dict[str, list[float]] = {key: [] for key in ways}
    for _ in range(1 if run.is_tiny else 9):
        for key, way in ways.items():
            start = time.perf_counter()
            way().cpu()
            times[key].append(time.perf_counter() - start)
    medians = {key: statistics.median(own) for key, own in times.items()}
    speed = statistics.median(b / a for a, b in zip(*times.values(), strict=True))
    run.write(name, **{f"{key}_ms": 1e3 * seconds for key, seconds in medians.items()}, speed=speed)
    return medians


def built(run: "Run", layers: int, rows: int, tokens: int) -> tuple[Any, Batch]:
    workload = llama(64, 1, 32, 1, 16) if run.is_tiny else llama(4096, layers, 32000, rows, tokens, heads=32)
    torch.manual_seed(0)
    with torch.device(run.device):
        return workload.build().train(), workload.draw()


def offload(run: "Run") -> None:
    """A Llama of 2.1B parameters, under a cap of half its state."""
    model, batch = built(run, 8, 2, 4096)
    given = {"offload": "all"} if run.is_tiny else {"memory": 8 * model.num_parameters()}
    ours = autopar.compile(copy.deepcopy(model), precision="bf16", **options(run), **given)
    dist.init_process_group("cuda:nccl,cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=policy, offload_policy=CPUOffloadPolicy())
    race(run, "offload", {"autopar": trainer(ours, ours, batch), "fsdp2": trainer(model, model, batch, True)}, 2e-2)


def float8(run: "Run") -> None:
    """A Llama of 1.2B parameters, beside torchao's tensorwise recipe under `torch.compile`."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_in_a_block(_: nn.Module, name: str) -> bool:
        return name != "lm_head"

    model, batch = built(run, 4, 2, 4096)
    ours = autopar.compile(copy.deepcopy(model), precision="fp8", **options(run))
    convert_to_float8_training(model, module_filter_fn=is_in_a_block, config=Float8LinearConfig(emulate=run.is_tiny))
    theirs = torch.autocast(run.device, torch.bfloat16)(torch.compile(model, dynamic=False, disable=run.is_tiny))
    race(run, "float8", {"autopar": trainer(ours, ours, batch), "torchao": trainer(theirs, model, batch, True)}, 2e-2)


def padding(run: "Run") -> None:
    """A Llama of 1.2B parameters on a batch that is half padding, beside `torch.compile`."""
    model, batch = built(run, 4, 8, 2048)
    ids = batch["input_ids"].repeat(4 if run.is_tiny else 1, 1).cpu()
    on_host = lopsided(Workload(lambda: model, lambda: {"input_ids": ids})).draw()
    on_card = {name: x.to(run.device) for name, x in on_host.items()}
    ours = autopar.compile(copy.deepcopy(model), precision="bf16", **options(run))
    theirs = torch.autocast(run.device, torch.bfloat16)(torch.compile(model, dynamic=False, disable=run.is_tiny))
    rival = trainer(theirs, model, on_card, True)
    for name, given in {"padding, batch on the GPU": on_card, "padding, batch on the CPU": on_host}.items():
        race(run, name, {"autopar": trainer(ours, ours, given), "torch.compile": rival}, 5e-2)


def decoding(run: "Run") -> None:
    """One prompt and a Llama of 4B parameters, beside `torch.compile` with a static cache.

    In bf16 a tie between random logits may fall either way, so only the first token's scores are compared.
    """
    model, batch = built(run, 16, 1, 128)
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
    seconds = race(run, "decoding", dict(ways), 2e-2)["autopar"] / count
    read = sum(p.nbytes for name, p in model.named_parameters() if "embed" not in name)
    run.write("decoding", share_of_bandwidth=read / seconds / this_machine(model.device).memory_bandwidth)
