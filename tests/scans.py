"""The recurrences position by position, as their papers define them, and operands for them."""

import functools

import torch


def ssd_by_steps(x, dt, A, B, C, state):
    B, C = (y.repeat_interleave(x.size(2) // y.size(2), 2) for y in (B, C))
    state, outputs = 0 if state is None else state, []
    for x_t, dt_t, B_t, C_t in zip(*(y.unbind(1) for y in (x, dt[..., None], B, C)), strict=True):
        state = (dt_t * A[:, None]).exp()[..., None] * state + (dt_t * x_t)[..., None] * B_t[..., None, :]
        outputs.append((state * C_t[..., None, :]).sum(-1))
    return torch.stack(outputs, 1), state


def delta_by_steps(v, q, k, decay, beta, state):
    q, k = (y.repeat_interleave(v.size(2) // y.size(2), 2) for y in (q, k))
    state, outputs = 0 if state is None else state, []
    for v_t, q_t, k_t, decay_t, beta_t in zip(*(y.unbind(1) for y in (v, q, k, decay, beta)), strict=True):
        state = decay_t.exp()[..., None] * state
        error = v_t - (k_t[..., None] * state).sum(-2)
        state = state + beta_t[..., None, None] * k_t[..., None] * error[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2))
    return torch.stack(outputs, 1), state


def _operands(kind, rows=2, length=5, heads=6, groups=2, width=3, features=5, dtype=torch.float64, rate=0.3):
    """With a first state. The log of a step's decay is about `-rate`."""
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*shape):
        return torch.randn(shape, dtype=wide)

    x, gate = normal(rows, length, heads, width).to(dtype), normal(rows, length, heads).sigmoid()
    a, b = normal(2, rows, length, groups, features)
    if kind == "ssd":
        return [x, gate, -rate * normal(heads).exp(), a.to(dtype), b.to(dtype), normal(rows, heads, width, features)]
    decay = -rate * normal(rows, length, heads, 1 if kind == "delta" else features).square()
    keys = (b / b.norm(dim=-1, keepdim=True)).to(dtype)
    return [x, a.to(dtype), keys, decay, gate, normal(rows, heads, features, width)]


OPERANDS = {kind: functools.partial(_operands, kind) for kind in ("ssd", "delta", "delta by feature")}
