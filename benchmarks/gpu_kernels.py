"""Forward and backward of each fused layer: autopar's kernels, Inductor's code, and Liger-Kernel's if it is installed.

The layers that memory bounds are given as a share of the card's measured copy bandwidth, and the head with its loss as
a share of its measured matmul rate. benchmarks/gpu.py runs this.
"""

import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopar
import autopar_kernels as kernels
from autopar._torch import keep_gpu_busy
from autopar.ops import autotune

if TYPE_CHECKING:
    from gpu import Run

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Case:
    inputs: list[Tensor]
    plain: Callable[..., Any]
    ours: Callable[..., Any]
    """Takes the gradient of the result first, and does both passes."""
    liger: Callable[..., Any]
    """Takes Liger's functional module first."""
    passes: int
    """How many tensors of the first input's size the two passes must read or write."""


def seconds(run: Callable[[], object], device: str, is_tiny: bool) -> float:
    """Of a call, by the GPU's clock. The host starts well ahead, as autograd takes it longer than a kernel runs."""
    times, calls = [], 1 if is_tiny else 10
    for _ in range(2 if is_tiny else 6):
        if device == "cuda":
            keep_gpu_busy(0.02)
        times.append(autotune.seconds(run, torch.device(device), calls, autotune.Clock.GPU) / calls)
    return statistics.median(times[1:])


def cases(tokens: int, hidden: int, device: str) -> dict[str, Case]:
    def r(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=BF16, device=device, requires_grad=True)

    def norm(centers: bool) -> Callable[..., Any]:
        def both(grad: Tensor, x: Tensor, residual: Tensor, weight: Tensor) -> Any:
            _, total, mean, scale = kernels.norm(x, residual, weight, None, 1e-6, centers, BF16)
            return kernels.norm_backward(grad, total, None, weight, mean if centers else None, scale, BF16)

        return both

    def gated(kind: str) -> Callable[..., Any]:
        return lambda grad, *args: (kernels.gated(*args, kind), kernels.gated_backward(grad, *args, kind))

    rows, wide, width = [r(tokens, hidden), r(tokens, hidden), r(hidden)], [r(tokens, 4 * hidden) for _ in "12"], 64
    cos, sin = (r(1, tokens, width).detach() for _ in "12")
    heads = r(1, tokens, hidden // width, width).transpose(1, 2)
    return {
        "RMSNorm with the add": Case(
            rows,
            lambda x, residual, weight: F.rms_norm(x + residual, [hidden], weight, 1e-6),
            norm(False),
            lambda liger, x, residual, weight: liger.liger_rms_norm(x + residual, weight, 1e-6),
            7,
        ),
        "LayerNorm with the add": Case(
            rows,
            lambda x, residual, weight: F.layer_norm(x + residual, [hidden], weight, None, 1e-6),
            norm(True),
            lambda liger, x, residual, weight: liger.liger_layer_norm(
                x + residual, weight, torch.zeros_like(weight), 1e-6
            ),
            7,
        ),
        "rotary": Case(
            [heads],
            lambda x: x * cos + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin,
            lambda grad, x: (kernels.rotary(x, cos, sin, False, BF16), kernels.rotary(grad, cos, sin, True, BF16)),
            lambda liger, x: liger.liger_rope(x, x[:, :1].detach().clone(), cos, sin)[0],
            4,
        ),
        "SwiGLU": Case(wide, lambda a, b: F.silu(a) * b, gated("silu"), lambda liger, *x: liger.liger_swiglu(*x), 8),
        "GeGLU": Case(
            wide,
            lambda a, b: F.gelu(a, approximate="tanh") * b,
            gated("tanh"),
            lambda liger, *x: liger.liger_geglu(*x),
            8,
        ),
    }


class Head(nn.Linear):
    def forward(self, x: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        return F.cross_entropy(super().forward(x).float(), labels)


def report(run: "Run", tokens: int, hidden: int, vocab: int, options: dict[str, Any]) -> None:
    """At the tiny sizes the rivals are not compiled."""
    device, is_gpu, liger = run.device, not run.is_tiny, None
    if is_gpu and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
    block, square = (torch.randn(size, dtype=BF16, device=device) for size in (8 * tokens * hidden, (hidden * 4,) * 2))
    bandwidth = 2 * block.nbytes / seconds(block.clone, device, run.is_tiny)
    rate = 2 * len(square) ** 3 / seconds(lambda: square @ square, device, run.is_tiny)
    run.write("the card's rates", copy_gb_per_second=bandwidth / 1e9, matmul_tflops=rate / 1e12)

    def row(name: str, least: float, *ways: Callable[[], object] | None) -> None:
        named = zip(("autopar", "inductor", "liger"), ways, strict=True)
        times = {whose: seconds(way, device, run.is_tiny) for whose, way in named if way}
        run.write(name, **{f"{whose}_us": t * 1e6 for whose, t in times.items()}, share=least / times["autopar"])

    def differentiated(
        function: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor | None
    ) -> Callable[[], object]:
        return lambda: torch.autograd.grad(function(*inputs), inputs, grad)

    for name, case in cases(tokens, hidden, device).items():
        grad, detached = torch.randn_like(case.inputs[0]), [x.detach() for x in case.inputs]
        row(
            name,
            case.passes * grad.nbytes / bandwidth,
            lambda: case.ours(grad, *detached),  # noqa: B023
            differentiated(torch.compile(case.plain, dynamic=False, disable=not is_gpu), case.inputs, grad),
            liger and differentiated(lambda *x: case.liger(liger, *x), case.inputs, grad),  # noqa: B023
        )
    head, labels = Head(hidden, vocab, False, device, BF16), torch.randint(vocab, (tokens,), device=device)
    inputs = [torch.randn(tokens, hidden, dtype=BF16, device=device, requires_grad=True), head.weight]
    ours = autopar.compile(head, **options)
    theirs = torch.compile(head, dynamic=False, disable=not is_gpu)
    row(
        "linear and cross entropy",
        6 * tokens * hidden * vocab / rate,
        differentiated(lambda x, _: ours(x, labels), inputs, None),
        differentiated(lambda x, _: theirs(x, labels), inputs, None),
        liger and differentiated(lambda *x: liger.liger_fused_linear_cross_entropy(*x, labels), inputs, None),
    )
