"""The whole GPU check in ten minutes of one card: parity, a 1B Llama's step beside its rivals, and each kernel.

    python benchmarks/gpu.py [PART ...] [-o results.jsonl]   # `pip install liger-kernel` adds Liger
    python benchmarks/gpu.py step                            # other models' steps too, beside torch.compile
    python benchmarks/gpu.py offload float8 decoding         # float8 needs torchao
    python benchmarks/gpu.py --tiny                          # sizes that an emulated card can finish
    TRITON_INTERPRET=1 python benchmarks/gpu.py --cpu        # the same without CUDA, to keep the script working

The most telling parts come first. Each runs in a process of its own with a time limit, and each result is written as it
comes, so a crash or a hang costs one part. The exit status is non-zero if any part fails or is cut short.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

PARTS = {
    "parity": 70,
    "step:llama-1b": 240,
    "sharded": 80,
    "experts": 50,
    "attention": 60,
    "kernels": 100,
    "step:small": 100,
}
"""With the most seconds that each may take. What one leaves over goes to the later ones, up to the whole limit."""
STEPS = ("llama", "llama-padded", "gpt2", "bert", "vit", "convnext", "qwen-moe", "gpt-oss", "mamba2")
RACES = {f"step:{name}": 240 for name in STEPS} | {"offload": 180, "float8": 210, "decoding": 180}
"""These run only by name."""


@dataclass(frozen=True)
class Run:
    device: str
    is_tiny: bool
    path: Path | None

    def write(self, name: str, **figures: object) -> None:
        shown = (f"{key} {x:,.4g}" if isinstance(x, float) else f"{key} {x}" for key, x in figures.items())
        print(f"  {name:36} {', '.join(shown)}", flush=True)
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"name": name, **figures}) + "\n")


def work(part: str, run: Run) -> None:
    """torch is imported only here, as a process that has started CUDA cannot fork."""
    os.setpgrp()
    name, *arguments = part.split(":")
    getattr(importlib.import_module("gpu_races" if name in (*RACES, "step") else "gpu_parts"), name)(run, *arguments)


def outcome(part: str, run: Run, seconds: float) -> str:
    process = multiprocessing.get_context("fork").Process(target=work, args=(part, run))
    process.start()
    try:
        process.join(max(0, seconds))
    finally:
        if is_late := process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
    return "out of time" if is_late else f"failed with exit code {process.exitcode}" if process.exitcode else "done"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS | RACES) + "; `step` is all steps")
    parser.add_argument("-o", "--output", type=Path, help="a file to add one line of JSON to for each result")
    parser.add_argument("--minutes", type=float, help="the limit for the usual parts; by default 9.5, or 60 if tiny")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    if args.cpu and not os.environ.get("TRITON_INTERPRET"):
        parser.error("--cpu needs TRITON_INTERPRET=1")
    if unknown := set(args.parts) - {*PARTS, *RACES, "step"}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    run = Run("cpu" if args.cpu else "cuda", args.cpu or args.tiny, args.output)
    if args.cpu:
        importlib.import_module("gpu_races")  # once, and not in each part
    minutes = args.minutes or (60 if run.is_tiny else 9.5)
    start, allowed, outcomes = time.monotonic(), 0.0, []
    if outcome("machine", run, 6 * minutes) != "done":
        sys.exit("there is no GPU; --cpu runs without one")
    for part, seconds in (PARTS | RACES).items():
        if not {part, part.partition(":")[0]} & set(args.parts or PARTS):
            continue
        print(part, flush=True)
        allowed = max(allowed, time.monotonic() - start) + seconds * minutes / 9.5
        allowed = allowed if args.parts else min(allowed, 60 * minutes)
        outcomes.append(outcome(part, run, allowed - (time.monotonic() - start)))
        run.write(part, outcome=outcomes[-1], elapsed=time.monotonic() - start)
    sys.exit(set(outcomes) != {"done"})


if __name__ == "__main__":
    main()
