"""Activation memory and time of inference under a cap, beside eager PyTorch, on models with hand-written attention.

    python benchmarks/chunked_inference.py memory
    python benchmarks/chunked_inference.py time

The cap leaves activations a tenth of what they take in eager PyTorch.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import autopar
from autopar.cli.measure import peak_bytes


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q * q.size(-1) ** -0.5) @ k.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


class Transition(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class PairBlock(nn.Module):
    """The pair stack of an Evoformer block: a triangle multiplication, both triangle attentions, and a transition."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.sides, self.out = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.biases = nn.ModuleList(nn.Linear(width, heads) for _ in range(2))
        self.attentions = nn.ModuleList(Attention(width, heads) for _ in range(2))
        self.transition = Transition(width)

    def forward(self, pairs: Tensor) -> Tensor:
        left, right = self.sides(self.norm(pairs)).sigmoid().chunk(2, -1)
        pairs = pairs + self.out(torch.einsum("ikc,jkc->ijc", left, right) / len(pairs))
        for bias, attention in zip(self.biases, self.attentions, strict=True):
            pairs = attention(pairs, bias(pairs).permute(2, 0, 1)).transpose(0, 1)
        return self.transition(pairs)


def vit() -> tuple[nn.Module, Tensor]:
    blocks = (nn.Sequential(Attention(192, 3), Transition(192)) for _ in range(2))
    return nn.Sequential(*blocks), torch.randn(1, 4096, 192)


def evoformer() -> tuple[nn.Module, Tensor]:
    return PairBlock(32, 4), torch.randn(256, 256, 32)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@torch.no_grad()
def compare(build: Callable[[], tuple[nn.Module, Tensor]], what: str, backend: str) -> str:
    model, x = build()
    free = autopar.plan(model, example_args=x, inference=True, backend="eager")
    fixed = free.predicted.memory["parameters"] + free.predicted.memory["inputs and buffers"]
    theirs = peak_bytes(lambda: model(x), list)
    cap = fixed + theirs // 10
    compiled = autopar.compile(copy.deepcopy(model), inference=True, memory=cap, backend=backend)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
    if what == "time":
        ratios = [seconds(lambda: compiled(x)) / seconds(lambda: model(x)) for _ in range(7)]
        return f"{statistics.median(ratios):.2f} of eager's time"
    ours = peak_bytes(lambda: compiled(x), list)
    return f"{ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB, {1 - ours / theirs:.0%} less"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--backend", default="inductor")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for build in (vit, evoformer):
        print(f"{build.__name__}: {compare(build, args.what, args.backend)}", flush=True)


if __name__ == "__main__":
    main()
