"""Predictions for clusters. Nothing here needs a GPU.

python benchmarks/clusters.py published    # beside runs that the torchtitan team measured
python benchmarks/clusters.py grid         # beside the best hand-written layout that fits
"""

import argparse
import csv
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import autopar

FIELDS = {
    "hidden": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
}
LLAMAS = {
    name: dict(zip(FIELDS.values(), sizes, strict=True))
    for name, sizes in {
        "8B": (4096, 32, 32, 8, 14336, 128256),
        "70B": (8192, 80, 64, 8, 28672, 128256),
        "405B": (16384, 126, 128, 8, 53248, 128256),
    }.items()
}
# The model, the devices, the global batch, and the tokens in a row.
GRID = [
    ("8B", 8, 32, 2048),
    ("8B", 8, 16, 8192),
    ("8B", 8, 1, 131072),
    ("8B", 24, 24, 8192),
    ("8B", 64, 64, 2048),
    ("8B", 64, 4, 131072),
    ("70B", 32, 32, 4096),
    ("70B", 64, 8, 32768),
    ("70B", 256, 256, 8192),
    ("70B", 256, 8, 131072),
    ("405B", 256, 64, 8192),
    ("405B", 1024, 512, 8192),
]


def example(sizes: dict[str, int], batch: int, seq: int, device: str = "meta") -> tuple[Any, dict[str, torch.Tensor]]:
    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, max_position_embeddings=seq))
        return model.train(), dict.fromkeys(("input_ids", "labels"), torch.empty(batch, seq, dtype=torch.int64))


def published() -> None:
    print("| model | hardware | mesh | options | measured tokens/s per GPU | predicted | error |\n" + "|---" * 7 + "|")
    for row in csv.DictReader(Path(__file__).with_name("published.csv").read_text().splitlines()):
        batch, seq, measured = int(row["global_batch"]), int(row["seq"]), float(row["tokens_per_s_per_gpu"])
        model, inputs = example({field: int(row[column]) for column, field in FIELDS.items()}, batch, seq)
        options = {name: row[name] for name in ("strategy", "recompute", "backend")}
        plan = autopar.plan(
            model, row["mesh"], example_kwargs=inputs, hardware=row["hardware"], precision="bf16", **options
        )
        rate = batch * seq / plan.step_time / math.prod(plan.mesh.shape)
        cells = (
            row["model"],
            row["hardware"],
            row["mesh"],
            ", ".join(options.values()),
            f"{measured:,.0f}",
            f"{rate:,.0f}",
        )
        print(f"| {' | '.join(cells)} | {rate / measured - 1:+.1%} |", flush=True)


def grid() -> None:
    print("| model | H100s | batch x tokens | mesh | step, s | best by hand | gain |\n" + "|---" * 7 + "|")
    for name, devices, batch, seq in GRID:
        model, inputs = example(LLAMAS[name], batch, seq)
        plan = autopar.plan(model, devices, example_kwargs=inputs, hardware="h100", precision="bf16")
        best = min((entry for entry in plan.baselines if entry.step_time), key=lambda e: e.step_time, default=None)
        by_hand = f"{best.name}, {best.recompute} | {best.step_time / plan.step_time:.2f}x" if best else "none fits |"
        shape = "x".join(map(str, plan.mesh.shape))
        print(f"| {name} | {devices:,} | {batch} x {seq:,} | {shape} | {plan.step_time:.2f} | {by_hand} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["published", "grid"])
    {"published": published, "grid": grid}[parser.parse_args().what]()
