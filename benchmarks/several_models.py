"""Is one cap kept by a student, a frozen teacher and a distillation loss that the script computes from their logits?

    torchrun --nproc-per-node 2 benchmarks/several_models.py [--caps MIB ...] [--offload-to FOLDER] [--ddp]

Both models are told the same `memory`. The peak is measured as in memory.py, on the worst rank, after three steps: the
first shows the loss, and the models may be planned again in the next two. It fails if a cap is passed.
"""

import argparse
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from workloads import llama

import autopar
from autopar.cli.measure import peak_bytes

STUDENT = llama(hidden=384, layers=3, vocab=4096, batch=4, seq=256)
TEACHER = llama(hidden=768, layers=3, vocab=4096, batch=4, seq=256)
TEMPERATURE = 2.0


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    targets = F.softmax(teacher / TEMPERATURE, -1)
    return F.kl_div(F.log_softmax(student / TEMPERATURE, -1), targets, reduction="batchmean")


def measure(teacher_first: bool, is_ddp: bool, **options: Any) -> tuple[int, int]:
    """The measured peak, and the bytes of the teacher's weights on this device."""
    torch.manual_seed(0)
    wrap = autopar.DistributedDataParallel if is_ddp else functools.partial(autopar.compile, batch="local")
    student = wrap(STUDENT.build().train(), **options)
    teacher = wrap(TEACHER.build().eval().requires_grad_(False), **options)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4)
    ids = STUDENT.draw()["input_ids"].chunk(dist.get_world_size() if dist.is_initialized() else 1)[0]

    def step() -> None:
        order = (teacher, student) if teacher_first else (student, teacher)
        logits = {model: model(input_ids=ids, use_cache=False).logits for model in order}
        distillation_loss(logits[student], logits[teacher]).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    # AdamW's two moments are each as large as the parameter.
    peak = torch.tensor(peak_bytes(step, lambda: [*student.parameters()] * 3 + [*teacher.parameters()]))
    if dist.is_initialized():
        dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak), teacher.plan.predicted.memory.get("parameters", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--caps", type=int, nargs="+", default=[200, 260], help="in MiB")
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--offload-to")
    parser.add_argument("--ddp", action="store_true", help="wrap both in autopar.DistributedDataParallel")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows, passed = ["| cap, MiB | called first | measured | the teacher's weights |\n|---|---|---|---|"], False
    for cap in args.caps:
        for first in ("student", "teacher"):
            options = {"memory": cap * 2**20, "backend": args.backend, "offload_to": args.offload_to}
            peak, weights = measure(first == "teacher", args.ddp, **options)
            passed |= (is_over := peak > cap * 2**20)
            rows.append(f"| {cap} | {first} | {peak / 2**20:.0f}{' OVER THE CAP' * is_over} | {weights / 2**20:.0f} |")
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("\n".join(rows))
    sys.exit(passed)


if __name__ == "__main__":
    main()
