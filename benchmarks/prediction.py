"""Predicted beside measured step time on two ranks, over many plans, with a measured hardware profile.

    torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 benchmarks/prediction.py [WORKLOAD ...]

The plans of one workload take turns. The first is the one that autopar chooses. A shared machine's speed drifts after
the profile, so the matmul rate is measured again in each round, and the second error allows for its change.
"""

import argparse
import datetime
import statistics

import torch
import torch.distributed as dist
from step_time import WORKLOADS, take_turns
from workloads import Workload, trainer

import autopar
from autopar.distributed.profile import profile

PLANS = [
    {},
    *({"strategy": strategy} for strategy in ("ddp", "fsdp", "tp")),
    *({"strategy": strategy, "recompute": "full"} for strategy in ("ddp", "fsdp", "tp")),
    {"strategy": "fsdp", "recompute": "selective"},
]


def measure(workload: Workload, rounds: int) -> tuple[dict[str, float], dict[str, list[float]], float]:
    """Each plan's predicted and measured seconds, and how many times slower matmuls have become since the profile."""
    steps, predicted, hardware = {}, {}, profile("cpu")
    for options in PLANS:
        torch.manual_seed(0)
        label = ", ".join(options.values()) or "none"
        model = autopar.compile(workload.build().train(), hardware=hardware, **options)
        steps[label] = trainer(model, model, workload.draw())
        for _ in range(2):
            steps[label]()
        predicted[label] = model.plan.step_time
    rates = []

    def probe() -> None:
        rates.append(profile("cpu", 8).matmul_rate(torch.float32))

    times = take_turns({**steps, "probe": probe}, rounds)
    return predicted, times, hardware.matmul_rate(torch.float32) / statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["llama-wide", "gpt2", "vit"], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    errors: dict[str, list[float]] = {"error": [], "error without drift": []}
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    say(f"| workload | options | predicted, s | measured, s | {' | '.join(errors)} | / the chosen plan's |")
    say("|---" * 7 + "|")
    for name in args.workloads:
        predicted, times, drift = measure(WORKLOADS[name], args.rounds)
        for label, seconds in predicted.items():
            measured, ratios = statistics.median(times[label]), map(float.__truediv__, times[label], times["none"])
            for own, scale in zip(errors.values(), (1, drift), strict=True):
                own.append(scale * seconds / measured - 1)
            cells = [f"{seconds:.3f}", f"{measured:.3f}", *(f"{own[-1]:+.0%}" for own in errors.values())]
            say(f"| {name} | {label} | {' | '.join(cells)} | {statistics.median(ratios):.2f} |", flush=True)
    for kind, own in errors.items():
        sizes = [abs(error) for error in own]
        say(f"The {kind} has a median of {statistics.median(sizes):.1%}, and is at most {max(sizes):.0%}.")


if __name__ == "__main__":
    main()
