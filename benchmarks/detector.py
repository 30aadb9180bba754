"""CPU seconds for steps of torchvision's Faster R-CNN at changing sizes, plain and compiled, taking turns.

python benchmarks/detector.py
"""

import copy
import statistics
import time

import torch
from torch import Tensor, nn
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import autopar

STEPS = 14


def batch(step: int) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    images = [torch.rand(3, 80 + 5 * step + index, 100 + 3 * index) for index in range(2)]
    boxes = [torch.tensor([[5.0, 5, 40 + step, 50 + k] for k in range(1 + (step + index) % 3)]) for index in range(2)]
    return images, [{"boxes": x, "labels": torch.ones(len(x), dtype=torch.long)} for x in boxes]


def timed(model: nn.Module, step: int) -> tuple[float, Tensor]:
    torch.manual_seed(step)
    inputs, start = batch(step), time.process_time()
    (loss := sum(model(*inputs).values())).backward()
    return time.process_time() - start, loss


def main() -> None:
    torch.set_num_threads(1)
    sizes = {"num_classes": 3, "min_size": 96, "max_size": 128, "box_batch_size_per_image": 32}
    plain = fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None, **sizes)
    compiled, ratios = autopar.compile(copy.deepcopy(plain)), []
    for step in range(STEPS):
        (theirs, wanted), (ours, loss) = timed(plain, step), timed(compiled, step)
        torch.testing.assert_close(loss, wanted)
        ratios.append(ours / theirs)
        print(f"step {step + 1}: plain {theirs:.2f} s, autopar {ours:.2f} s", flush=True)
    print(f"From the second step on, the median ratio is {statistics.median(ratios[1:]):.2f}.")


if __name__ == "__main__":
    main()
