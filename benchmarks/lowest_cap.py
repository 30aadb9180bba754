"""CPU seconds to find the lowest cap and to plan for it, beside a plan without a cap, on 2 CPU ranks.

python benchmarks/lowest_cap.py [shufflenet_v2_x0_5] [convnext_atto]
"""

import sys
import time
from typing import Any

import timm
import torch
import torchvision
from workloads import Classifier, images

import autopar

MODELS = {
    "shufflenet_v2_x0_5": torchvision.models.shufflenet_v2_x0_5,
    "convnext_atto": lambda: timm.create_model("convnext_atto"),
}


def seconds(model: torch.nn.Module, **options: Any) -> tuple[float, int]:
    """With the plan's peak, or the lowest cap."""
    start = time.process_time()
    try:
        peak = autopar.plan(model, 2, example_kwargs=images(16, 128)(), **options).peak_memory
    except autopar.InfeasibleError as error:
        peak = error.min_memory
    return time.process_time() - start, peak


def main() -> None:
    print("| model | no cap | finding the lowest | planning for it | together / no cap |\n" + "|---" * 5 + "|")
    for name in sys.argv[1:] or MODELS:
        model = Classifier(MODELS[name]())
        free, (finding, lowest) = seconds(model)[0], seconds(model, memory=1)
        planning = seconds(model, memory=lowest)[0]
        cells = " | ".join(f"{each:.0f} s" for each in (free, finding, planning))
        print(f"| {name} | {cells} | {(finding + planning) / free:.1f} |", flush=True)


if __name__ == "__main__":
    main()
