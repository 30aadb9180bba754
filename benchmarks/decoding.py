"""The time of a whole call of `generate()`, on one prompt and one thread a rank. The tokens must be the plain ones.

    torchrun --nproc-per-node 1 --standalone --local-addr 127.0.0.1 benchmarks/decoding.py [MODEL] [--against ...]

A call makes 48 tokens, and its time includes the prompt and all fixed costs. The set-ups take turns. All but autopar's
run on the first rank alone.
"""

import argparse
import copy
import datetime
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from step_time import take_turns
from torch import Tensor

import autopar
from autopar.distributed.profile import profile

PROMPT, TOKENS = "The three laws of motion were first stated by", 48


def generating(name: str, model: Any, ids: Tensor) -> Callable[..., Any]:
    settings: dict[str, Any] = {"input_ids": ids, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    if name.startswith("autopar"):
        quantize = name.partition("+")[2] or None
        model = autopar.compile(copy.deepcopy(model).requires_grad_(False), inference=True, quantize=quantize)
    elif dist.get_rank():
        return lambda **_: None
    elif name == "torch.compile":
        (config := transformers.CompileConfig(mode=None))._compile_all_devices = True  # type: ignore[arg-type, attr-defined]
        settings |= {"cache_implementation": "static", "max_cache_len": 128, "compile_config": config}
    return functools.partial(model.generate, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--against", default="torch.compile,autopar+int8,autopar+nf4")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = copy.deepcopy(model)  # its weights were mapped from the file, which is slower to read than memory
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(PROMPT, return_tensors="pt").input_ids
    ways = {name: generating(name, model, ids) for name in ("plain", "autopar", *filter(None, args.against.split(",")))}
    for settings in ({"max_new_tokens": TOKENS}, {"max_new_tokens": 12, "num_beams": 3}):
        ours, wanted = ways["autopar"](**settings), ways["plain"](**settings)
        assert dist.get_rank() or torch.equal(ours, wanted), settings
    steps = {name: functools.partial(way, max_new_tokens=TOKENS) for name, way in ways.items()}
    take_turns(steps, 1)  # type: ignore[arg-type]
    times = take_turns(steps, args.rounds)  # type: ignore[arg-type]
    least = sum(p.nbytes for p in model.parameters()) / dist.get_world_size() / profile("cpu", 10).memory_bandwidth
    if dist.get_rank() == 0:
        print("| set-up | a call | speed, plain = 1 |\n|---|---|---|")
        for name, own in times.items():
            ratio = statistics.median(a / b for a, b in zip(times["plain"], own, strict=True))
            print(f"| {name} | {statistics.median(own):.2f} s | {ratio:.2f}x |")
        share = TOKENS * least / statistics.median(times["autopar"])
        print(f"autopar reads its weights at {share:.0%} of the memory bandwidth.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
