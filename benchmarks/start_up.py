"""Seconds from `compile` to the end of the first step, with empty caches and again with full ones.

    python benchmarks/start_up.py

Each start is a new process. Importing torch and transformers, and building the model, are not counted.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time


def start(layers: int, compiler: str) -> float:
    import torch
    from workloads import llama, trainer

    import autopar

    torch.set_num_threads(1)
    workload = llama(hidden=256, layers=layers, vocab=4096, batch=2, seq=256)
    model, batch, began = workload.build().train(), workload.draw(), time.perf_counter()
    model = autopar.compile(model) if compiler == "autopar" else torch.compile(model)
    trainer(model, model, batch)()
    return time.perf_counter() - began


def main() -> None:
    print("| layers | compiler | empty caches | full caches |\n|---|---|---|---|")
    for layers, compiler in itertools.product(("4", "32"), ("autopar", "torch.compile")):
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | dict.fromkeys(("AUTOPAR_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            command = [sys.executable, __file__, layers, compiler]
            cold, warm = (float(subprocess.check_output(command, env=env)) for _ in range(2))
        print(f"| {layers} | {compiler} | {cold:.1f} s | {warm:.1f} s |", flush=True)


if __name__ == "__main__":
    print(start(int(sys.argv[1]), sys.argv[2])) if sys.argv[1:] else main()
