"""Seconds from `compile` to the end of the first step, with empty caches and again with full ones.

    python benchmarks/start_up.py [--layers 4 32] [--compilers autopar torch.compile]

Each start is a new process. Importing torch and transformers, and building the model, are not counted. The seconds are
CPU time, with that of the C++ compiler. Everything runs on one thread, so on an idle machine that is the clock's time.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=["4", "32"])
    parser.add_argument("--compilers", nargs="+", default=["autopar", "torch.compile"])
    parser.add_argument("--once", action="store_true", help="start once in this process, with the caches as they are")
    args = parser.parse_args()
    if args.once:
        print(*start(int(args.layers[0]), args.compilers[0]))
        return
    print("| layers | compiler | empty caches | full caches | the next step |\n|---|---|---|---|---|")
    for layers, compiler in itertools.product(args.layers, args.compilers):
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | dict.fromkeys(("AUTOPAR_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's workers would not be counted
            command = [sys.executable, __file__, "--once", "--layers", layers, "--compilers", compiler]
            (cold, _), (warm, step) = (map(float, subprocess.check_output(command, env=env).split()) for _ in range(2))
        print(f"| {layers} | {compiler} | {cold:.1f} s | {warm:.1f} s | {step:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
