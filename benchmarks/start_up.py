"""Seconds from `compile` to the end of the first step, with empty caches and again with full ones.

    python benchmarks/start_up.py [--layers 4 32] [--compilers autopar torch.compile] [--caches FOLDER]

Each start is a new process. Importing torch and transformers, and building the model, are not counted. The seconds are
CPU time, with that of the C++ compiler. Everything runs on one thread, so on an idle machine that is the clock's time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def start(layers: int, compiler: str) -> tuple[float, float]:
    """The seconds until the first step has ended, and those of the second."""
    import torch
    from workloads import llama, trainer

    import autopar

    torch.set_num_threads(1)
    workload = llama(hidden=256, layers=layers, vocab=4096, batch=2, seq=256)
    model, batch, began = workload.build().train(), workload.draw(), cpu_seconds()
    model = autopar.compile(model) if compiler == "autopar" else torch.compile(model)
    (step := trainer(model, model, batch))()
    started = cpu_seconds()
    step()
    return started - began, cpu_seconds() - started


def start_anew(layers: str, compiler: str, folder: Path) -> tuple[float, float]:
    """`start`, in a new process whose caches all lie in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    env = os.environ | dict.fromkeys(("AUTOPAR_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(folder))
    env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's workers would not be counted
    command = [sys.executable, __file__, "--once", "--layers", layers, "--compilers", compiler]
    first, second = map(float, subprocess.check_output(command, env=env).split())
    return first, second


def report(layers: str, compilers: list[str], caches: Path, repeats: int) -> None:
    """Fill each compiler's caches. Then they take turns, and the figures are medians."""
    folders, cold = {name: caches / f"{name}-{layers}" for name in compilers}, {}
    for name, folder in folders.items():
        was_empty = not folder.exists()
        seconds = start_anew(layers, name, folder)[0]
        cold[name] = f"{seconds:.1f} s" if was_empty else "not empty"
    rounds = [{name: start_anew(layers, name, folder) for name, folder in folders.items()} for _ in range(repeats)]
    for name in compilers:
        warm, step = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        print(f"| {layers} | {name} | {cold[name]} | {warm:.2f} s | {step:.1f} s |", flush=True)
    if len(compilers) == 2:
        ratios = ", ".join(f"{each[compilers[0]][0] / each[compilers[1]][0]:.3f}" for each in rounds)
        print(f"| {layers} | each round's ratio | | {ratios} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=["4", "32"])
    parser.add_argument("--compilers", nargs="+", default=["autopar", "torch.compile"])
    parser.add_argument("--repeats", type=int, default=3, help="how many starts with full caches")
    parser.add_argument("--caches", help="keep the caches in this folder, and use those that are there")
    parser.add_argument("--once", action="store_true", help="start once in this process, with the caches as they are")
    args = parser.parse_args()
    if args.once:
        print(*start(int(args.layers[0]), args.compilers[0]))
        return
    print("| layers | compiler | empty caches | full caches | the next step |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for layers in args.layers:
            report(layers, args.compilers, Path(args.caches or temporary).resolve(), args.repeats)


if __name__ == "__main__":
    main()
