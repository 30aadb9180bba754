"""Mamba-2's scan by matmuls. For each head, with a state S of (width, features):

    S = exp(dt[t] * A) * S + dt[t] * outer(x[t], B[t])        y[t] = S @ C[t]

The heads of a group share B and C. Matmuls run in the dtype of `x`; decays and states have that of `dt`.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from autopar.ops.scans.segments import MAX_CHUNK, Way, exponent_range, from_chunks, in_chunks

CHUNK = MAX_CHUNK


class _Segment:
    """What both passes start from. Tensors are (chunks, rows, groups, heads of a group, ...), with positions last."""

    def __init__(self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor) -> None:
        self.length, self.groups = x.size(1), B.size(2)
        self.x, self.dt = self.chunked(x), self.chunked(dt[..., None]).contiguous()
        self.A = A.view(self.groups, -1, 1, 1)
        self.B, self.C = (self.chunked(y).mT.squeeze(3).contiguous() for y in (B, C))
        self.exponents = (self.dt * self.A).cumsum(-1)
        """The log of the decay from a chunk's start up to and with each position."""
        self.to_end = _decays(self.exponents[..., -1:] - self.exponents)
        self.across = _decays(self.exponents[..., -1:].clone())
        self.inputs = torch.mul(self.x, self.dt, out=x.new_empty(self.x.shape))
        self.decayed = _by_group(torch.mul(self.inputs, self.to_end, out=torch.empty_like(self.inputs)))
        self.states, self.last = _carried(state, self.across, self.decayed @ self.B, reverse=False)
        """Before each chunk, by group; and after the last."""

    def chunked(self, x: Tensor) -> Tensor:
        return in_chunks(x, min(CHUNK, self.length), self.groups).mT

    def joined(self, x: Tensor) -> Tensor:
        return from_chunks(x.mT, self.length)

    def pairs(self) -> tuple[Tensor, Tensor]:
        """By source and target in a chunk: the decay between them, and B . C, which is 0 if the source is later."""
        decays = _decays(self.exponents - self.exponents.mT)
        return decays, (self.B @ self.C.mT).triu_().unsqueeze(3)


def _forward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    s = _Segment(*tensors)
    decays, scores = s.pairs()
    y = s.inputs @ torch.mul(decays, scores, out=scores.new_empty(decays.shape))
    del decays
    y.addcmul_((s.states @ s.C.mT).view(y.shape), _decays(s.exponents))
    return s.joined(y), s.last


def _backward(grad: Tensor, dlast: Tensor, *tensors: Tensor) -> list[Tensor]:
    s = _Segment(*tensors)
    dy, wide = s.chunked(grad).contiguous(), s.dt.dtype

    def dots(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).view(dy.shape).sum(-2, keepdim=True, dtype=wide)

    # Through the states
    dread = _by_group(torch.mul(dy, _decays(s.exponents.clone()), out=torch.empty_like(dy)))
    dexponents, dC = dots(dread, s.states @ s.C.mT), dread.mT @ s.states
    dstates, dfirst = _carried(dlast, s.across, dread @ s.C, reverse=True)
    ddecayed, dB = dstates @ s.B.mT, s.decayed.mT @ dstates
    dto_end = dots(ddecayed, s.decayed)
    dacross = (dstates * s.states).view(*dy.shape[:4], 1, -1).sum(-1, keepdim=True, dtype=wide)
    dexponents -= dto_end
    dexponents[..., -1:] += dto_end.sum(-1, keepdim=True) + dacross * s.across
    del dread, dstates, s.states, s.decayed

    # Within the chunks
    decays, scores = s.pairs()
    weights = torch.mul(decays, scores, out=scores.new_empty(decays.shape))
    dinputs = (dy @ weights.mT).addcmul_(ddecayed.view(dy.shape), s.to_end)
    dweights = s.inputs.mT @ dy
    dscores = decays.mul_(dweights).sum(3).triu_().to(dy.dtype)
    dB += dscores @ s.C
    dC += dscores.mT @ s.B
    ddecays = dweights.mul_(weights)
    ddecays.diagonal(0, -2, -1).zero_()  # it would cancel, and leave its rounding
    dexponents += ddecays.sum(-2, keepdim=True, dtype=wide) - ddecays.sum(-1, keepdim=True, dtype=wide).mT
    del decays, weights, dweights, ddecays, ddecayed

    dsteps = dexponents.flip(-1).cumsum(-1).flip(-1)
    ddt, dA = dots(dinputs, s.x).addcmul_(dsteps, s.A), (dsteps * s.dt).sum((0, 1, 4, 5)).flatten()
    dB, dC = (s.joined(y.unsqueeze(3).mT) for y in (dB, dC))
    return [s.joined(dinputs.mul_(s.dt)), s.joined(ddt).squeeze(-1), dA, dB, dC, dfirst]


def _decays(exponents: Tensor) -> Tensor:
    """It overwrites them."""
    return exponents.clamp_(*exponent_range(exponents.dtype)).exp_()


def _by_group(x: Tensor) -> Tensor:
    """With the heads of a group as one matrix, so that one matmul with B or C serves them all."""
    return x.flatten(3, 4)


def _carried(state: Tensor, decays: Tensor, additions: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """The state as it reaches each chunk, which decays it and adds to it; and as it leaves the last."""
    shape = (*decays.shape[1:4], *state.shape[2:])
    reached, current = torch.empty_like(additions), state.reshape(shape)
    steps = list(zip(reached.view(-1, *shape), additions.view(-1, *shape), decays, strict=True))
    for place, addition, decay in reversed(steps) if reverse else steps:
        place.copy_(current)
        current = torch.addcmul(addition, current, decay)
    return reached, current.view(state.shape)


def fits_kernel(x: Any, B: Any) -> bool:
    """Whether autopar's Triton kernels take these tensors or types. They hold a head's state in registers."""
    return bool(x.dtype.itemsize == 2 and x.shape[3] <= 64 and B.shape[3] <= 128)


def _kernel(name: str, *tensors: Tensor) -> Any:
    return getattr(importlib.import_module("autopar_kernels.ssd"), name)(*tensors)  # which imports Triton


MATMULS = Way(_forward, _backward, lambda *tensors: _Segment(*tensors).last)
TRITON = Way(functools.partial(_kernel, "forward"), functools.partial(_kernel, "backward"), is_segmented=False)
