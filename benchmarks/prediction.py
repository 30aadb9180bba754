"""Predicted beside measured step time on two ranks, over many plans, with a measured hardware profile.

    torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 benchmarks/prediction.py [WORKLOAD ...]

The plans of one workload take turns. The first is the one that autopar chooses.
"""

import argparse
import statistics

import torch
import torch.distributed as dist
from step_time import WORKLOADS, take_turns
from workloads import trainer

import autopar
from autopar.runtime.profile import profile

PLANS = [
    {},
    *({"strategy": strategy} for strategy in ("ddp", "fsdp", "tp")),
    *({"strategy": strategy, "recompute": "full"} for strategy in ("ddp", "fsdp", "tp")),
    {"strategy": "fsdp", "recompute": "selective"},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["llama-wide", "gpt2", "vit"], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    hardware, errors = profile("cpu"), []
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    say("| workload | options | predicted, s | measured, s | error | / the chosen plan's |\n" + "|---" * 6 + "|")
    for name in args.workloads:
        steps, predicted = {}, {}
        for options in PLANS:
            torch.manual_seed(0)
            label = ", ".join(options.values()) or "none"
            model = autopar.compile(WORKLOADS[name].build().train(), hardware=hardware, **options)
            steps[label] = trainer(model, model, WORKLOADS[name].draw())
            for _ in range(2):
                steps[label]()
            predicted[label] = model.plan.step_time
        times = take_turns(steps, args.rounds)
        for label, own in times.items():
            errors.append(predicted[label] / statistics.median(own) - 1)
            ratio = statistics.median(map(float.__truediv__, own, times["none"]))
            cells = f"{predicted[label]:.3f} | {statistics.median(own):.3f} | {errors[-1]:+.0%} | {ratio:.2f}"
            say(f"| {name} | {label} | {cells} |", flush=True)
    say(f"Median error over {len(errors)} plans: {statistics.median(map(abs, errors)):.1%}")


if __name__ == "__main__":
    main()
