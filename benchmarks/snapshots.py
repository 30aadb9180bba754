"""Record what the compiler makes of many small set-ups, and compare two records. It needs no process group.

python benchmarks/snapshots.py record FOLDER [NAME ...]    # a NAME may be a pattern, such as 'llama-*'
python benchmarks/snapshots.py diff OLD NEW                # fails if a step is over 1% slower, or min_memory is higher
"""

import argparse
import fnmatch
import functools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import autopar
from autopar.api import traced_plan
from autopar.codegen.chunks import LoopCode
from autopar.codegen.emit import Emitter
from autopar.codegen.tracing import Code
from autopar.codegen.transfers import TransferCode
from autopar.codegen.transport import Place
from autopar.planner.bind import bind
from autopar.schedule.instructions import Schedule
from autopar.schedule.listing import listing
from autopar.schedule.lower import lower

Example = tuple[nn.Module, dict[str, Tensor]]
MIB, GIB = 2**20, 2**30
SLOWEST = 1.01
FILES = ("plan.json", "listing.txt", "code.txt")

CPU = {"hardware": autopar.Hardware(1e11, 64 * GIB, memory_bandwidth=2e10, link_bandwidth=2e9, link_latency=1e-4)}
H100 = {"hardware": "h100", "precision": "bf16"}
LEAST = {"memory": 1}
"""Nothing fits, so the set-up records `min_memory`."""


class Tower(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


class ConvNet(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(2)
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(self.head(x.mean((2, 3))), labels)


def tower(width: int, blocks: int, *rows: int) -> Callable[[], Example]:
    return lambda: (Tower(width, blocks), {"x": torch.empty(*rows, width)})


def convnet() -> Example:
    return ConvNet(), {"images": torch.empty(32, 3, 128, 128), "labels": torch.zeros(32, dtype=torch.long)}


def text(kind: str, task: str, rows: int, length: int, inputs: str, **config: Any) -> Callable[[], Example]:
    """A model of transformers. With no labels among its `inputs`, it is frozen and in evaluation mode."""

    def make() -> Example:
        import transformers

        transformers.logging.set_verbosity_error()
        model = getattr(transformers, f"AutoModelFor{task}").from_config(
            transformers.AutoConfig.for_model(kind, num_hidden_layers=2, use_cache=False, **config)
        )
        kwargs = {name: torch.ones(rows, length, dtype=torch.long) for name in inputs.split()}
        if task == "SequenceClassification":
            kwargs["labels"] = torch.ones(rows, dtype=torch.long)
        return model.train("labels" in kwargs).requires_grad_("labels" in kwargs), kwargs

    return make


SMALL = {"hidden_size": 256, "num_attention_heads": 4, "vocab_size": 8192}
LARGE = {"hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 32768, "intermediate_size": 8192}
MODELS = {
    "tower": tower(512, 3, 8, 256),
    "deep": tower(256, 12, 1, 8192),
    "wide": tower(4096, 4, 32, 1024),
    "long": tower(4096, 4, 1, 262144),
    "conv": convnet,
    "llama": text("llama", "CausalLM", 8, 256, "input_ids labels", intermediate_size=768, **SMALL),
    "padded": text("llama", "CausalLM", 8, 256, "input_ids attention_mask labels", intermediate_size=768, **SMALL),
    "large": text("llama", "CausalLM", 16, 2048, "input_ids labels", num_key_value_heads=8, **LARGE),
    "frozen": text("llama", "CausalLM", 8, 512, "input_ids", num_key_value_heads=8, **LARGE),
    "reward": text("llama", "SequenceClassification", 8, 256, "input_ids attention_mask", pad_token_id=0, **SMALL),
    "gpt2": text("gpt2", "CausalLM", 4, 256, "input_ids labels", **SMALL),
    "bert": text("bert", "MaskedLM", 8, 128, "input_ids attention_mask labels", intermediate_size=1024, **SMALL),
    "moe": text("mixtral", "CausalLM", 8, 256, "input_ids labels", num_key_value_heads=4, **SMALL),
}

SETUPS: dict[str, tuple[int | tuple[int, ...], dict[str, Any]]] = {
    # A name starts with its model's.
    "tower-1": (1, CPU),
    "tower-1-least": (1, CPU | LEAST),
    "tower-1-tight": (1, CPU | {"memory": 120 * MIB}),
    "tower-2": (2, CPU),
    "tower-2-least": (2, CPU | LEAST),
    "tower-2-loose": (2, CPU | {"memory": 110 * MIB}),
    "tower-2-tight": (2, CPU | {"memory": 68 * MIB}),
    "tower-2x2": ((2, 2), CPU),
    "tower-2-ddp": (2, CPU | {"strategy": "ddp"}),
    "tower-2-ddp-least": (2, CPU | LEAST | {"strategy": "ddp"}),
    "tower-2-fsdp": (2, CPU | {"strategy": "fsdp"}),
    "tower-2-fsdp-least": (2, CPU | LEAST | {"strategy": "fsdp"}),
    "tower-2-fsdp-tight": (2, CPU | {"memory": 80 * MIB, "strategy": "fsdp"}),
    "tower-2-tp": (2, CPU | {"strategy": "tp"}),
    "tower-2-tp-least": (2, CPU | LEAST | {"strategy": "tp"}),
    "tower-2-microbatches": (2, CPU | {"microbatches": 4}),
    "tower-2-microbatches-least": (2, CPU | LEAST | {"microbatches": 4}),
    "tower-1-uneven": (1, CPU | {"microbatches": 3}),
    "tower-2-stages": (2, CPU | {"stages": 2}),
    "tower-2-stages-least": (2, CPU | LEAST | {"stages": 2, "microbatches": 4}),
    "tower-2x2-zerobubble": ((2, 2), CPU | {"stages": 2, "microbatches": 4, "schedule": "zero-bubble"}),
    "tower-2-local": (2, CPU | {"batch": "local"}),
    "tower-2-accumulate": (2, CPU | {"accumulate": 4, "compress": "bf16"}),
    "tower-2-disk": (2, CPU | {"offload": "all", "offload_to": "."}),
    "tower-2-recompute": (2, CPU | {"recompute": "full", "backend": "eager"}),
    "tower-2-inference-least": (2, CPU | LEAST | {"inference": True}),
    "deep-1-least": (1, CPU | LEAST),
    "deep-1-nested": (1, CPU | {"memory": 165 * MIB}),
    "deep-2-interleaved": (2, CPU | {"stages": 2, "microbatches": 1, "schedule": "interleaved"}),
    "wide-8": (8, H100),
    "wide-8-least": (8, H100 | LEAST),
    "wide-8-loose": (8, H100 | {"memory": 3 * GIB}),
    "wide-8-tight": (8, H100 | {"memory": 1800 * MIB}),
    "wide-8-fp8": (8, H100 | {"precision": "fp8"}),
    "wide-8-optimizer": (8, H100 | {"offload": "optimizer"}),
    "wide-8-parameters": (8, H100 | {"offload": "parameters", "strategy": "fsdp"}),
    "wide-8-parameters-least": (8, H100 | LEAST | {"offload": "parameters", "strategy": "fsdp"}),
    "wide-16": (16, H100),
    "wide-16-loose": (16, H100 | {"memory": 2 * GIB}),
    "wide-16-stages": (16, H100 | {"stages": 2}),
    "wide-1-least": (1, H100 | LEAST),
    "wide-1-tight": (1, H100 | {"memory": 6 * GIB}),
    "long-1-activations": (1, H100 | {"offload": "activations"}),
    "long-1-least": (1, H100 | LEAST),
    "long-1-tight": (1, H100 | {"memory": 26 * GIB}),
    "long-1-onboard-least": (1, H100 | LEAST | {"offload": "none"}),
    "conv-1": (1, CPU),
    "conv-2": (2, CPU),
    "conv-2-loose": (2, CPU | {"memory": 42 * MIB}),
    "conv-2-least": (2, CPU | LEAST),
    "conv-8": (8, H100),
    "llama-1": (1, CPU),
    "llama-1-least": (1, CPU | LEAST),
    "llama-1-tight": (1, CPU | {"memory": 115 * MIB}),
    "llama-2": (2, CPU),
    "llama-2-tight": (2, CPU | {"memory": 75 * MIB}),
    "llama-2-fsdp-least": (2, CPU | LEAST | {"strategy": "fsdp"}),
    "llama-2x2": ((2, 2), CPU),
    "llama-2-tp": (2, CPU | {"strategy": "tp"}),
    "llama-2-stages": (2, CPU | {"stages": 2, "microbatches": 4}),
    "padded-2": (2, CPU),
    "padded-1-microbatches": (1, CPU | {"microbatches": 2}),
    "large-8": (8, H100),
    "large-8-loose": (8, H100 | {"memory": 1600 * MIB}),
    "large-1-fp8": (1, H100 | {"precision": "fp8"}),
    "frozen-1-nf4": (1, H100 | {"quantize": "nf4", "inference": True}),
    "frozen-2-inference": (2, H100 | {"inference": True}),
    "frozen-1-inference-least": (1, H100 | LEAST | {"inference": True}),
    "frozen-2-decode": (2, H100 | {"decode": 64}),
    "reward-2": (2, CPU),
    "gpt2-2": (2, CPU),
    "gpt2-2-loose": (2, CPU | {"memory": 64 * MIB}),
    "gpt2-1-least": (1, CPU | LEAST | {"microbatches": 1}),
    "bert-2": (2, CPU),
    "bert-2-loose": (2, CPU | {"memory": 58 * MIB}),
    "moe-2-ep": (2, CPU | {"strategy": "ep"}),
    "moe-2-ep-least": (2, CPU | LEAST | {"strategy": "ep"}),
    "moe-8": (8, H100),
}


@functools.cache
def example(model: str) -> Example:
    with torch.device("meta"):
        return MODELS[model]()


def emitted(schedule: Schedule, plan: autopar.Plan) -> Iterator[str]:
    """The code of each stage's first device: each distinct function once, and the order of the calls."""
    emitter = Emitter(Place.first(plan.stage_mesh, plan.hardware.device), plan.options.backend)
    tasks = [task for stage in range(plan.stages) for task in emitter.emit(schedule, stage).values()]
    numbers: dict[str, int] = {}
    for task in filter(None, tasks):
        calls = [numbers.setdefault(source(routine.code), len(numbers)) for routine in task]
        yield f"# calls {calls}"
    yield from (f"# function {number}\n{each}" for each, number in numbers.items())


def source(code: Code | LoopCode | TransferCode) -> str:
    if isinstance(code, TransferCode):
        return f"{code.name} {code.sizes}"
    if isinstance(code, LoopCode):
        parts = (part for body in code.bodies.values() for part in body)
        return "\n".join([f"# {code.size} in chunks of {code.width}", *map(source, parts)])
    modules = (each for each in code.module.modules() if isinstance(each, torch.fx.GraphModule))
    return "\n".join(each.graph.python_code("self").src.strip() for each in modules)


def record(name: str, folder: Path) -> dict[str, Any]:
    """Write a set-up's files, and return its figures."""
    (mesh, options), (model, inputs) = SETUPS[name], example(name.partition("-")[0])
    options, start = dict(options), time.process_time()
    try:
        plan, traced, *_ = traced_plan(model, mesh, None, inputs, options.pop("hardware"), None, None, options)
    except autopar.InfeasibleError as error:
        return {"min_memory": error.min_memory, "seconds": time.process_time() - start}
    seconds, graph = time.process_time() - start, traced.graph_for(plan)
    schedule = lower(graph, bind(plan, graph))
    without_lines = re.sub(r'"line": "[^"]*"', '"line": ""', plan.to_json())  # they move when a model's file is edited
    texts = (without_lines, listing(schedule), "\n".join(emitted(schedule, plan)))
    for file, content in zip(FILES, texts, strict=True):
        (folder / file).write_text(content)
    return {"step_time": plan.step_time, "peak_memory": plan.peak_memory, "seconds": seconds}


def record_all(root: Path, patterns: list[str]) -> None:
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(SETUPS, pattern)]:
        sys.exit(f"no set-up is called {unknown[0]}. There are {', '.join(SETUPS)}.")
    os.environ["AUTOPAR_CACHE"] = ""
    for name in SETUPS:
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"]):
            shutil.rmtree(folder := root / name, ignore_errors=True)
            folder.mkdir(parents=True)
            figures = record(name, folder)
            (folder / "figures.json").write_text(json.dumps(figures))
            print(f"{name:28}", *(f"{key} {number:.4g}" for key, number in figures.items()), sep="  ", flush=True)


def compare(old: Path, new: Path) -> tuple[str, bool]:
    """How two records of one set-up differ, and whether the new one is worse."""
    before, after = (json.loads((folder / "figures.json").read_text()) for folder in (old, new))
    seconds = f"{before['seconds']:.1f} s -> {after['seconds']:.1f} s"
    if before.keys() != after.keys():
        return f"{seconds:18}{'now fits' if 'step_time' in after else 'no longer fits'}", "step_time" in before
    if "min_memory" in after:
        ratio = after["min_memory"] / before["min_memory"]
        return f"{seconds:18}min_memory {ratio:.4f}", ratio > 1
    ratio = after["step_time"] / before["step_time"]
    changed = [file for file in FILES if (old / file).read_text() != (new / file).read_text()]
    return f"{seconds:18}step_time  {ratio:.4f}  changed: {', '.join(changed) or 'nothing'}", ratio > SLOWEST


def diff(old: Path, new: Path) -> None:
    """Of the set-ups that both folders have."""
    names = [name for name in SETUPS if all((root / name / "figures.json").exists() for root in (old, new))]
    if not names:
        sys.exit(f"{old} and {new} have no set-up in common")
    worse = []
    for name in names:
        line, is_worse = compare(old / name, new / name)
        print(f"{name:28}{line}")
        if is_worse:
            worse.append(name)
    print(f"{len(names)} of {len(SETUPS)} set-ups were compared")
    if worse:
        sys.exit(f"worse: {', '.join(worse)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording, diffing = commands.add_parser("record"), commands.add_parser("diff")
    recording.add_argument("folder", type=Path)
    recording.add_argument("names", nargs="*")
    recording.set_defaults(run=lambda args: record_all(args.folder, args.names))
    diffing.add_argument("old", type=Path)
    diffing.add_argument("new", type=Path)
    diffing.set_defaults(run=lambda args: diff(args.old, args.new))
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
