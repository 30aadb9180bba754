"""Seconds from `compile` to the end of the first step, with empty caches and again with full ones.

    python benchmarks/start_up.py

Each start is a new process. Importing torch and transformers, and building the model, are not counted.
"""

import os
import subprocess
import sys
import tempfile
import time


def start(layers: int) -> float:
    import torch
    from workloads import llama, trainer

    import autopar

    torch.set_num_threads(1)
    workload = llama(hidden=256, layers=layers, vocab=4096, batch=2, seq=256)
    model, batch, began = workload.build().train(), workload.draw(), time.perf_counter()
    model = autopar.compile(model)
    trainer(model, model, batch)()
    return time.perf_counter() - began


def main() -> None:
    print("| layers | empty caches | full caches | share |\n|---|---|---|---|")
    for layers in (4, 32):
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | dict.fromkeys(("AUTOPAR_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            cold, warm = (
                float(subprocess.check_output([sys.executable, __file__, str(layers)], env=env)) for _ in "12"
            )
        print(f"| {layers} | {cold:.1f} s | {warm:.1f} s | {warm / cold:.2f} |", flush=True)


if __name__ == "__main__":
    print(start(int(sys.argv[1]))) if sys.argv[1:] else main()
