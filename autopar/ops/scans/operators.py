"""The operators of both recurrences, and the choice of how a GPU runs them.

ssd_scan(x, dt, A, B, C, state?)               -> (y, last state)
delta_rule(v, q, k, decay, beta, state?)       -> (y, last state)
either one's backward(grad, dlast?, the same)  -> the gradients of all six
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ops import autotune
from autopar.ops.defining import define
from autopar.ops.scans import delta, libraries, segments, ssd
from autopar.ops.scans.segments import Way

Shapes = Sequence[Sequence[int]]

TRIAL_POSITIONS = 2000


@dataclass(frozen=True)
class Recurrence:
    """What differs between the recurrences. `Shapes` are those of the five operands."""

    matmuls: Way
    kernels: Callable[..., dict[str, Way]]
    """Given the operands, the other ways that a GPU has for 16-bit numbers."""
    state_shape: Callable[[Shapes], tuple[int, ...]]
    chunk: Callable[[Shapes], int]
    constrain: Callable[..., Sequence[Tensor]]
    """Turns normal random numbers into operands on which the recurrence is stable."""
    reader: int
    """The place of the operand that only reads the state, so that the last state gives it no gradient."""

    def state(self, operands: Sequence[Tensor], given: Tensor | None) -> Tensor:
        """The first state, or its gradient: zeros unless it is given."""
        if given is not None:
            return given
        dtype = torch.promote_types(operands[0].dtype, torch.float32)
        return operands[0].new_zeros(self.state_shape([x.shape for x in operands]), dtype=dtype)

    def way(self, operands: Sequence[Tensor], is_backward: bool) -> Way:
        if not autotune.on_gpu(operands[0]) or operands[0].element_size() != 2:
            return self.matmuls
        ways = {"matmuls": self.matmuls, **self.kernels(*operands)}
        key = ("scan", is_backward, *((tuple(x.shape[2:]), x.dtype) for x in operands))
        trials = {name: functools.partial(_tried, way, is_backward) for name, way in ways.items()}
        return ways[autotune.name_of_fastest(key, trials, lambda: self._sample(operands))]

    def _sample(self, like: Sequence[Tensor]) -> list[Tensor]:
        """The two gradients, operands and a state. It is at most one segment, and leaves the generators alone."""
        first, generator = like[0], torch.Generator(like[0].device).manual_seed(0)
        length = min(TRIAL_POSITIONS, segments.segment_length(first.shape, first.device.type), max(first.size(1), 100))

        def normal(x: Tensor, shape: Sequence[int]) -> Tensor:
            return x.new_empty(shape).normal_(generator=generator)

        drawn = [normal(x, (len(x), length, *x.shape[2:]) if x.ndim > 1 else x.shape) for x in like]
        state = self.state(like, None)
        gradients = normal(first, drawn[0].shape), normal(state, state.shape)
        return [*gradients, *self.constrain(*drawn), normal(state, state.shape)]


def _tried(way: Way, is_backward: bool, grad: Tensor, dlast: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
    """What the autotuner compares. The terms of A's gradient mostly cancel, so its rounding is held against dt's."""
    if not is_backward:
        return segments.forward(way, tensors[:-1], tensors[-1])
    first, second, third, *others = segments.backward(way, grad, dlast, tensors[:-1], tensors[-1])
    return [first, *([torch.cat([second.flatten(), third])] if third.ndim == 1 else [second, third]), *others]


def _stable_ssd(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Sequence[Tensor]:
    return x, dt.sigmoid() / 8, -A.abs(), B, C


def _stable_delta(v: Tensor, q: Tensor, k: Tensor, decay: Tensor, beta: Tensor) -> Sequence[Tensor]:
    return v, q, k / k.norm(dim=-1, keepdim=True), -decay.sigmoid() / 8, beta.sigmoid()


SSD = Recurrence(
    ssd.MATMULS,
    lambda x, _dt, _A, B, _C: ({"triton": ssd.TRITON} if ssd.fits_kernel(x, B) else {}) | libraries.for_ssd(),
    lambda shapes: (shapes[0][0], *shapes[0][2:], shapes[3][3]),
    lambda _: ssd.CHUNK,
    _stable_ssd,
    reader=4,
)
DELTA_RULE = Recurrence(
    delta.MATMULS,
    lambda _v, _q, _k, decay, _beta: libraries.for_delta_rule(decay.size(3)),
    lambda shapes: (shapes[0][0], shapes[0][2], shapes[2][3], shapes[0][3]),
    lambda shapes: delta.chunk_of(shapes[3][3]),
    _stable_delta,
    reader=1,
)


def _define(name: str, names: str, recurrence: Recurrence) -> tuple[Any, Any]:
    def forward(*tensors: Any) -> Any:
        *operands, state = tensors
        with _torch.without_autocast():
            return segments.forward(recurrence.way(operands, False), operands, recurrence.state(operands, state))

    def backward(grad: Tensor, dlast: Tensor | None, *tensors: Any) -> Any:
        *operands, state = tensors
        dlast, state = (recurrence.state(operands, x) for x in (dlast, state))
        with _torch.without_autocast():
            return tuple(segments.backward(recurrence.way(operands, True), grad, dlast, operands, state))

    def fake_forward(*tensors: Any) -> Any:
        return tensors[0].new_empty(tensors[0].shape), recurrence.state(tensors[:-1], None)

    def fake_backward(_grad: Tensor, _dlast: Tensor | None, *tensors: Any) -> Any:
        return *(x.new_empty(x.shape) for x in tensors[:-1]), recurrence.state(tensors[:-1], None)

    arguments = ", ".join(f"Tensor {each}" for each in names.split()) + ", Tensor? state"
    gradients = ", ".join(["Tensor"] * 6)
    return (
        define(f"{name}({arguments}) -> (Tensor, Tensor)", forward, fake_forward),
        define(f"{name}_backward(Tensor grad, Tensor? dlast, {arguments}) -> ({gradients})", backward, fake_backward),
    )


ssd_scan, ssd_scan_backward = _define("ssd_scan", "x dt A B C", SSD)
delta_rule, delta_rule_backward = _define("delta_rule", "v q k decay beta", DELTA_RULE)

RECURRENCES = {ssd_scan: SSD, ssd_scan_backward: SSD, delta_rule: DELTA_RULE, delta_rule_backward: DELTA_RULE}
BACKWARDS = {ssd_scan: ssd_scan_backward, delta_rule: delta_rule_backward}


class Scan(torch.autograd.Function):
    """`Scan.apply(op, *operands, state)` is either operator with its backward. It keeps only its arguments."""

    @staticmethod
    def forward(ctx: Any, op: Any, *tensors: Tensor | None) -> Any:
        ctx.op, ctx.unreached = op, {1: RECURRENCES[op].reader}
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return op(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, dlast: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        found = BACKWARDS[ctx.op](torch.zeros_like(tensors[0]) if grad is None else grad, dlast, *tensors)
        needed = list(ctx.needs_input_grad[1:])
        needed[RECURRENCES[ctx.op].reader] &= grad is not None
        return None, *(x if is_needed else None for x, is_needed in zip(found, needed, strict=True))
