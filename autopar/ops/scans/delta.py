"""The gated delta rule by matmuls. For each head, with a state S of (features, width):

    S = exp(decay[t])[:, None] * S        S += beta[t] * outer(k[t], v[t] - k[t] @ S)        y[t] = q[t] @ S

`decay` has one number for all features, or one for each, as in Kimi's form. The heads of a group share q and k. Matmuls
run in the dtype of `v`; decays, states and the triangular solve have that of `decay`.
"""

import torch
from torch import Tensor

from autopar.ops.scans.segments import MAX_CHUNK, Way, exponent_range, from_chunks, in_chunks


def chunk_of(decay_width: int) -> int:
    """With a decay for each feature, a chunk has that many for each pair of its positions."""
    return MAX_CHUNK if decay_width == 1 else 16


def _forward(v: Tensor, q: Tensor, k: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    length, groups, dtype = v.size(1), k.size(2), v.dtype
    chunk = min(length, chunk_of(decay.size(3)))
    v, q, k, decay, beta = (in_chunks(x, chunk, groups).contiguous() for x in (v, q, k, decay, beta[..., None]))
    exponents = decay.cumsum(-2)
    from_start, to_end = _decays(exponents), _decays(exponents[..., -1:, :] - exponents)
    query_scores, key_scores = _scores(q, k, exponents)

    # What a position writes depends on what the earlier ones of its chunk wrote, which is a triangular system.
    identity = torch.eye(chunk, dtype=beta.dtype, device=beta.device)
    inverse = torch.linalg.solve_triangular(key_scores * beta, identity, upper=False, unitriangular=True)
    mixing = (inverse * beta.mT).to(dtype)
    written, erased, keys = mixing @ v, mixing @ (k * from_start).to(dtype), (k * to_end).to(dtype).mT

    state, states, updates = torch.unflatten(state, 1, (groups, -1)), [], []
    for write, erase, key, across in zip(written, erased, keys, from_start[..., -1:, :].mT, strict=True):
        states.append(state.to(dtype))
        updates.append(write - erase @ states[-1])
        state = torch.addcmul(key @ updates[-1], state, across)
    y = (q * from_start).to(dtype) @ torch.stack(states) + query_scores.to(dtype) @ torch.stack(updates)
    return from_chunks(y, length), state.flatten(1, 2)


def _scores(q: Tensor, k: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """The products of each query, and of each key, with the keys up to its position, decayed by then."""
    if exponents.size(-1) == 1:
        decays = _decays((exponents - exponents.mT).tril())
        return (q @ k.mT).tril() * decays, (k @ k.mT).tril(-1) * decays
    is_later = torch.ones(k.size(-2), k.size(-2), dtype=torch.bool, device=k.device).triu(1)[..., None]
    decays = _decays((exponents.unsqueeze(-2) - exponents.unsqueeze(-3)).masked_fill(is_later, 0))
    both = (decays * k.unsqueeze(-3)).to(k.dtype) @ torch.stack([q, k], -1)
    return both[..., 0].tril(), both[..., 1].tril(-1)


def _decays(exponents: Tensor) -> Tensor:
    return exponents.clamp(*exponent_range(exponents.dtype)).exp()


MATMULS = Way(_forward)
