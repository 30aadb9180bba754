"""Tensor parallelism on a slow link: autopar's plan with its staggered loops, without them, and written by hand.

Run it on two ranks, as docs/speed.md shows. Each figure is the median over the rounds of a set-up's time divided by
that of the staggered plan in the same round.
"""

import argparse
import datetime
import statistics
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
from step_time import WORKLOADS, set_up, take_turns
from torch import Tensor
from workloads import Workload, trainer

import autopar


def unstaggered(plan: autopar.Plan) -> autopar.Plan:
    regions = (replace(x, chunks=tuple(loop for loop in x.chunks if not loop.staggered)) for x in plan.regions)
    return replace(plan, regions=tuple(regions))


def compiled(workload: Workload, plan: autopar.Plan | None) -> tuple[Callable[[], Tensor], autopar.Plan]:
    torch.manual_seed(0)
    model, batch = workload.build().train(), workload.draw()
    parallel = autopar.compile(model, example_kwargs=batch, strategy="tp", plan=plan)
    return trainer(parallel, parallel, batch), parallel.plan


def race(name: str, others: list[str], rounds: int) -> str:
    staggered, plan = compiled(WORKLOADS[name], None)
    steps = {"staggered": staggered, "plain": compiled(WORKLOADS[name], unstaggered(plan))[0]}
    steps |= {other: set_up(other, WORKLOADS[name]) for other in others}
    losses = {kind: [step() for _ in range(2)][-1].item() for kind, step in steps.items()}
    assert max(losses.values()) < 1.001 * min(losses.values()), f"the set-ups train differently: {losses}"
    times = take_turns(steps, rounds)
    own = times.pop("staggered")
    ratios = {kind: statistics.median(a / b for a, b in zip(x, own, strict=True)) for kind, x in times.items()}
    sending = sum(each.seconds for each in plan.predicted.collectives)
    return (
        f"{name}: {statistics.median(own):.2f} s, predicted {plan.step_time:.2f} s, with the link busy for"
        f" {sending:.2f} s; " + ", ".join(f"{kind} {ratio:.2f}x" for kind, ratio in ratios.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["llama-small"], help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against", nargs="*", default=["TP"], help="set-ups of step_time.py, such as TP+compile")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=20))
    for name in args.workloads:
        line = race(name, args.against, args.rounds)
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
