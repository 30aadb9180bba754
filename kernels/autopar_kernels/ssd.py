"""Mamba-2's scan, which autopar/ops/scans/ssd.py defines. The decays between pairs of positions stay in registers.

One kernel carries the state from chunk to chunk, or its gradient the other way, and stores it as it reaches each. The
chunks are then independent: a second kernel gives their output, and a third their gradients.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 64


@triton.jit
def _tile(x, strides, row, start, head, length, width, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """The pointers to a chunk of one head, and which of them lie inside the tensor."""
    offsets, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :]
    first = x + row * strides[0] + tl.cast(start, tl.int64) * strides[1] + head * strides[2]
    inside = (offsets < tl.cast(length - start, tl.int32)) & (columns < width)
    return first + (offsets * strides[1] + columns * strides[3]), inside


@triton.jit
def _load(x, strides, row, start, head, length, width, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    pointers, inside = _tile(x, strides, row, start, head, length, width, WIDTH, CHUNK)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def _store(values, x, strides, row, start, head, length, width):
    pointers, inside = _tile(x, strides, row, start, head, length, width, values.shape[1], values.shape[0])
    tl.store(pointers, values.to(x.dtype.element_ty), mask=inside)


@triton.jit
def _state(states, index, width, features, WIDTH: tl.constexpr, FEATURES: tl.constexpr):
    """The pointers to one of a row of dense states, and which of them lie inside it."""
    rows, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, FEATURES)[None, :]
    return states + index * width * features + (rows * features + columns), (rows < width) & (columns < features)


@triton.jit
def _load_state(states, index, width, features, WIDTH: tl.constexpr, FEATURES: tl.constexpr):
    pointers, inside = _state(states, index, width, features, WIDTH, FEATURES)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def _steps(dt, A, row, start, head, length, heads, CHUNK: tl.constexpr):
    """A chunk's steps; the log of the decay from its start up to and with each position; and the last of those."""
    positions = start + tl.arange(0, CHUNK)
    steps = tl.load(dt + (row * length + positions) * heads + head, mask=positions < length, other=0.0)
    exponents = tl.cumsum(steps * tl.load(A + head), 0)
    return steps, exponents, tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, exponents, 0.0), 0)


@triton.jit
def _decays(exponents, CHUNK: tl.constexpr):
    """By target and source. It is 0 if the source is later."""
    is_seen = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    return tl.exp(tl.where(is_seen, exponents[:, None] - exponents[None, :], float("-inf")))


@triton.jit
def _dot(a, b, DTYPE: tl.constexpr):
    return tl.dot(a.to(DTYPE), b.to(DTYPE))


@triton.jit
def carry_kernel(
    x, x_strides, B, B_strides, dt, A, first, reached, last, length, heads, members,
    width: tl.constexpr, features: tl.constexpr,
    REVERSE: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, CHUNK: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """In `REVERSE`, `x` is the output's gradient and `B` is C."""
    index = tl.program_id(0).to(tl.int64)
    row, head, chunks = index // heads, index % heads, tl.cdiv(length, CHUNK)
    pointers, inside = _state(first, index, width, features, WIDTH, FEATURES)
    state = tl.load(pointers, mask=inside, other=0.0)
    for turn in range(chunks):
        chunk = chunks - 1 - turn if REVERSE else turn
        place, _ = _state(reached, index * chunks + chunk, width, features, WIDTH, FEATURES)
        tl.store(place, state.to(reached.dtype.element_ty), mask=inside)
        steps, exponents, total = _steps(dt, A, row, chunk * CHUNK, head, length, heads, CHUNK)
        factors = tl.exp(exponents) if REVERSE else tl.exp(total - exponents) * steps
        values = _load(x, x_strides, row, chunk * CHUNK, head, length, width, WIDTH, CHUNK) * factors[:, None]
        keys = _load(B, B_strides, row, chunk * CHUNK, head // members, length, features, FEATURES, CHUNK)
        state = state * tl.exp(total) + _dot(tl.trans(values), keys, DTYPE)
    pointers, _ = _state(last, index, width, features, WIDTH, FEATURES)
    tl.store(pointers, state, mask=inside)


@triton.jit
def output_kernel(
    x, x_strides, B, B_strides, C, C_strides, y, y_strides, dt, A, states, length, heads, members,
    width: tl.constexpr, features: tl.constexpr,
    WIDTH: tl.constexpr, FEATURES: tl.constexpr, CHUNK: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """A program has one chunk of one group, and goes over its heads."""
    index, chunks, groups = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), heads // members
    row, chunk, group = index // (chunks * groups), index // groups % chunks, index % groups
    start = chunk * CHUNK
    queries = _load(C, C_strides, row, start, group, length, features, FEATURES, CHUNK)
    scores = _dot(queries, tl.trans(_load(B, B_strides, row, start, group, length, features, FEATURES, CHUNK)), DTYPE)
    for member in range(members):
        head = group * members + member
        steps, exponents, _ = _steps(dt, A, row, start, head, length, heads, CHUNK)
        state = _load_state(states, (row * heads + head) * chunks + chunk, width, features, WIDTH, FEATURES)
        read = _dot(queries, tl.trans(state), DTYPE) * tl.exp(exponents)[:, None]
        values = _load(x, x_strides, row, start, head, length, width, WIDTH, CHUNK)
        result = read + _dot(scores * _decays(exponents, CHUNK) * steps[None, :], values, DTYPE)
        _store(result, y, y_strides, row, start, head, length, width)


@triton.jit
def gradients_kernel(
    x, x_strides, B, B_strides, C, C_strides, dy, dy_strides, dx, dx_strides, dB, dB_strides, dC, dC_strides,
    ddt, dlogs, dt, A, states, dstates, length, heads, members,
    width: tl.constexpr, features: tl.constexpr,
    WIDTH: tl.constexpr, FEATURES: tl.constexpr, CHUNK: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """As above. `dlogs` is the gradient of each step's `dt * A`, and `ddt` leaves out what comes from that."""
    index, chunks, groups = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), heads // members
    row, chunk, group = index // (chunks * groups), index // groups % chunks, index % groups
    start, offsets = chunk * CHUNK, tl.arange(0, CHUNK)
    keys = _load(B, B_strides, row, start, group, length, features, FEATURES, CHUNK)
    queries = _load(C, C_strides, row, start, group, length, features, FEATURES, CHUNK)
    scores = _dot(queries, tl.trans(keys), DTYPE)
    dscores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for member in range(members):
        head = group * members + member
        steps, exponents, total = _steps(dt, A, row, start, head, length, heads, CHUNK)
        values = _load(x, x_strides, row, start, head, length, width, WIDTH, CHUNK)
        given = _load(dy, dy_strides, row, start, head, length, width, WIDTH, CHUNK)
        state = _load_state(states, (row * heads + head) * chunks + chunk, width, features, WIDTH, FEATURES)
        dstate = _load_state(dstates, (row * heads + head) * chunks + chunk, width, features, WIDTH, FEATURES)

        # Through the states
        dacross = tl.sum(tl.sum(dstate.to(tl.float32) * state.to(tl.float32), 1), 0) * tl.exp(total)
        dexponents = tl.sum(given * _dot(queries, tl.trans(state), DTYPE), 1) * tl.exp(exponents)
        dinputs = _dot(keys, tl.trans(dstate), DTYPE) * tl.exp(total - exponents)[:, None]
        dto_end = tl.sum(dinputs * values, 1) * steps

        # Within the chunk
        decays = _decays(exponents, CHUNK)
        dinputs += _dot(tl.trans(scores * decays), given, DTYPE)
        dpairs = _dot(given, tl.trans(values), DTYPE) * decays * steps[None, :]
        dscores += dpairs
        ddecays = tl.where(offsets[:, None] > offsets[None, :], dpairs * scores, 0.0)
        dexponents += tl.sum(ddecays, 1) - tl.sum(ddecays, 0)

        earlier = tl.cumsum(dto_end, 0) - dto_end
        own, is_real = (row * length + start + offsets) * heads + head, start + offsets < length
        tl.store(dlogs + own, tl.cumsum(dexponents, 0, reverse=True) + earlier + dacross, mask=is_real)
        tl.store(ddt + own, tl.sum(dinputs * values, 1), mask=is_real)
        _store(dinputs * steps[:, None], dx, dx_strides, row, start, head, length, width)

    # In a loop of their own, as the registers cannot hold these sums beside the rest.
    dkeys, dqueries = _dot(tl.trans(dscores), queries, DTYPE), _dot(dscores, keys, DTYPE)
    for member in range(members):
        head = group * members + member
        steps, exponents, total = _steps(dt, A, row, start, head, length, heads, CHUNK)
        at = (row * heads + head) * chunks + chunk
        dread = _load(dy, dy_strides, row, start, head, length, width, WIDTH, CHUNK) * tl.exp(exponents)[:, None]
        dqueries += _dot(dread, _load_state(states, at, width, features, WIDTH, FEATURES), DTYPE)
        factors = tl.exp(total - exponents) * steps
        written = _load(x, x_strides, row, start, head, length, width, WIDTH, CHUNK) * factors[:, None]
        dkeys += _dot(written, _load_state(dstates, at, width, features, WIDTH, FEATURES), DTYPE)
    _store(dkeys, dB, dB_strides, row, start, group, length, features)
    _store(dqueries, dC, dC_strides, row, start, group, length, features)


def forward(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    dt, A, y = dt.contiguous(), A.contiguous(), x.new_empty(x.shape)
    with torch.cuda.device_of(x):
        states, last = _carry(x, dt, A, B, state, reverse=False)
        output_kernel[_grid(B)](*_strided(x, B, C, y), dt, A, states, *_sizes(x, B), **_constants(x, B), num_warps=4)
    return y, last


def backward(
    grad: Tensor, dlast: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> list[Tensor]:
    dt, A = dt.contiguous(), A.contiguous()
    dx, dB, dC, ddt, dlogs = (y.new_empty(y.shape) for y in (x, B, C, dt, dt))
    with torch.cuda.device_of(x):
        states, _ = _carry(x, dt, A, B, state, reverse=False)
        dstates, dfirst = _carry(grad, dt, A, C, dlast, reverse=True)
        tensors = (*_strided(x, B, C, grad, dx, dB, dC), ddt, dlogs, dt, A, states, dstates)
        gradients_kernel[_grid(B)](*tensors, *_sizes(x, B), **_constants(x, B), num_warps=8, num_stages=1)
    return [dx, ddt.addcmul_(dlogs, A), (dlogs * dt).sum((0, 1)), dB, dC, dfirst]


def _carry(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, first: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    rows, length, heads, width = x.shape
    reached, last = x.new_empty(rows, heads, triton.cdiv(length, CHUNK), width, B.size(3)), first.new_empty(first.shape)
    tensors = (*_strided(x, B), dt, A, first.contiguous(), reached, last)
    carry_kernel[(rows * heads,)](*tensors, *_sizes(x, B), reverse, **_constants(x, B), num_warps=4)
    return reached, last


def _grid(B: Tensor) -> tuple[int]:
    return (B.size(0) * triton.cdiv(B.size(1), CHUNK) * B.size(2),)


def _strided(*tensors: Tensor) -> list[Any]:
    """Each with its strides. Offsets inside a tile must fit in 32 bits."""
    near = (x if max(x.stride(1), x.stride(3)) < 2**23 else x.contiguous() for x in tensors)
    return [item for x in near for item in (x, x.stride())]


def _sizes(x: Tensor, B: Tensor) -> tuple[int, ...]:
    return x.size(1), x.size(2), x.size(2) // B.size(2), x.size(3), B.size(3)


def _constants(x: Tensor, B: Tensor) -> dict[str, Any]:
    """Triton's interpreter cannot multiply matrices in bfloat16.

    No block is narrower than 64. With one of 32, Triton 3.6's code for an H100 was wrong, and read out of bounds.
    """
    width, features = (max(64, triton.next_power_of_2(y.size(3))) for y in (x, B))
    narrow = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}.get(x.dtype, tl.float32)
    dtype = tl.float32 if triton.knobs.runtime.interpret else narrow
    return {"WIDTH": width, "FEATURES": features, "CHUNK": CHUNK, "DTYPE": dtype}
