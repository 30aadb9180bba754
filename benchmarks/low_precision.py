"""What float8 and compressed gradients do to a small Llama's loss, and what compression saves on a slow link.

    torchrun --nproc-per-node 2 ... benchmarks/low_precision.py loss [--plot docs/low-precision.svg]
    torchrun --nnodes 2 ... benchmarks/low_precision.py speed

`loss` trains on the bytes of the language reference that comes with Python. Every run has the same start and batches,
and the planner is told that the link is slow, so that it compresses. A final loss is the mean of the last 20 steps.
`speed` is meant for two ranks on a slow link; docs/pipelines.md says how to make one.
"""

import argparse
import datetime
import pydoc_data.topics
import statistics
from typing import Any

import torch
import torch.distributed as dist
from step_time import take_turns
from workloads import llama, trainer

import autopar

SLOW_LINK = autopar.Hardware(flops=1e11, memory=2**33, memory_bandwidth=1e10, link_bandwidth=5e7, link_latency=1e-4)
RUNS: dict[str, dict[str, str]] = {"bf16": {}, "fp8": {"precision": "fp8"}}
RUNS |= {f"compress={kind}": {"compress": kind} for kind in ("bf16", "fp8", "powersgd")}
STEPS, ROWS, TOKENS = 200, 4, 64


def losses(options: dict[str, Any]) -> list[float]:
    text = torch.tensor(list("\n".join(pydoc_data.topics.topics.values()).encode()))
    rows = text.unfold(0, TOKENS, TOKENS)
    torch.manual_seed(0)
    batches = rows[torch.randperm(len(rows))[: STEPS * ROWS]].split(ROWS)
    model = llama(hidden=128, layers=2, vocab=256, batch=ROWS, seq=TOKENS, heads=4).build().train()
    model = autopar.compile(
        model, strategy="ddp", backend="eager", hardware=SLOW_LINK, **{"precision": "bf16"} | options
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, pct_start=0.1, cycle_momentum=False)
    found = []
    for ids in batches:
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        found.append(loss.item())
    assert model.plan.predicted.collectives and bool(model.plan.compressed) == ("compress" in options)
    return found


def plot(curves: dict[str, list[float]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    _, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, curve in curves.items():
        axes.plot(range(5, STEPS + 1, 5), torch.tensor(curve).view(-1, 5).mean(1), label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="loss, the mean of 5 steps")
    axes.legend(frameon=False)
    plt.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


def loss(path: str | None) -> None:
    curves = {name: losses(options) for name, options in RUNS.items()}
    finals = {name: statistics.fmean(curve[-20:]) for name, curve in curves.items()}
    if dist.get_rank() == 0:
        print("| run | final loss | beside bf16 |\n|---|---|---|")
        for name, final in finals.items():
            print(f"| {name} | {final:.4f} | {final / finals['bf16'] - 1:+.2%} |")
        if path:
            plot(curves, path)


def speed() -> None:
    workload, steps = llama(hidden=512, layers=4, vocab=4096, batch=4, seq=64), {}
    for kind in (None, "bf16", "fp8", "powersgd"):
        torch.manual_seed(0)
        model = autopar.compile(workload.build().train(), strategy="ddp", compress=kind)
        steps[str(kind)] = trainer(model, model, workload.draw())
    take_turns(steps, 2)
    times = take_turns(steps, 5)
    for name, own in times.items() if dist.get_rank() == 0 else ():
        ratio = statistics.median(a / b for a, b in zip(times["None"], own, strict=True))
        print(f"compress={name}: {statistics.median(own):.2f} s, {ratio:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("loss", "speed"))
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    loss(args.plot) if args.what == "loss" else speed()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
