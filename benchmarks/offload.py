"""One CPU process trains a Llama of 200M parameters under a cap far below its state, beside plain PyTorch in memory.

    python benchmarks/offload.py FOLDER [--share 0.125]

Its peak is the rise of the resident high-water mark over the second step, with the state that stays in
memory. Then the two take turns, with the three settings of step_time.py for one matmul library.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from workloads import llama, trainer

import autopar
from autopar.cli.measure import rise_in_memory

WORKLOAD = llama(hidden=1024, layers=10, vocab=32000, batch=4, seq=384, heads=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=1 / 8, help="the cap, as a share of the state")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    batch = WORKLOAD.draw()
    with tempfile.TemporaryDirectory(dir=args.folder) as saved:
        WORKLOAD.build().save_pretrained(saved)  # type: ignore[operator]
        with torch.device("meta"):
            model = WORKLOAD.build().train()
        count = sum(parameter.numel() for parameter in model.parameters())
        cap = int(16 * count * args.share)
        ours = autopar.compile(model, memory=cap, offload_to=args.folder, weights=saved)
        step = trainer(ours, ours, batch)
        losses = [step()]
        print(ours.plan)
        held = sum(ours.plan.predicted.memory.get(kind, 0) for kind in ("parameters", "optimizer"))
        rise = rise_in_memory(lambda: losses.append(step()))
        print(f"{count:,} parameters, cap {cap / 1e6:.0f} MB. A step's peak: {(held + rise) / 1e6:.0f} MB.", flush=True)
        plain = type(model).from_pretrained(saved).train()  # type: ignore[attr-defined]
        theirs, ratios = trainer(plain, plain, batch), []
        wanted = [theirs(), theirs()]
        for _ in range(args.rounds):
            times = [time.perf_counter()]
            for each, found in ((step, losses), (theirs, wanted)):
                found.append(each())
                times.append(time.perf_counter())
            ratios.append((times[1] - times[0]) / (times[2] - times[1]))
    torch.testing.assert_close(losses, wanted, rtol=1e-4, atol=0)
    print(f"A step takes {times[1] - times[0]:.1f} s, {statistics.median(ratios):.2f}x plain PyTorch's. Losses agree.")


if __name__ == "__main__":
    main()
