"""Calls of each kernel, on odd sizes and strides. They run on a GPU, or under Triton's interpreter."""

import torch
import torch.nn.functional as F

import autopar_kernels as kernels
from autopar.ops import tiles
from autopar.ops.scoring import seeing


def cases(dtype, device="cpu"):
    def r(*shape):
        """With gaps between the elements, and between the rows."""
        return torch.randn(*shape[:-1], 2 * shape[-1] + 3, device=device).to(dtype)[..., 1:-2:2]

    def wide(*shape):
        return torch.rand(shape, device=device) + 0.5

    f32 = torch.float32
    for centers in (False, True):
        yield kernels.norm, (r(2, 3, 37), None, r(37), None, 1e-5, centers, dtype)
        yield kernels.norm, (r(2, 3, 37).transpose(0, 1), wide(3, 2, 37), r(37), r(37), 1e-5, centers, dtype)
        mean = wide(5, 1) if centers else None
        yield kernels.norm_backward, (r(5, 37), r(5, 37), None, r(37), mean, wide(5, 1), dtype)
        yield kernels.norm_backward, (r(5, 37), r(5, 37), r(5, 37), r(37), mean, wide(5, 1), f32)
    for transposed in (False, True):
        yield kernels.rotary, (r(2, 3, 5, 6).transpose(1, 2), wide(2, 1, 3, 6), r(3, 6), transposed, dtype)
    for kind in ("silu", "none", "tanh"):
        yield kernels.gated, (r(2, 1031) * 3, r(2, 1031), kind)
        yield kernels.gated_backward, (r(3, 37), r(3, 37) * 3, r(37, 3).T, kind)
    hidden = r(3, 4099) * 20
    hidden[0, :4097] = hidden[1] = -torch.inf
    yield kernels.softmax_statistics, (hidden,)
    yield kernels.softmax_statistics, (r(2, 2, 53),)
    target = torch.tensor([[4098], [-1], [7]], device=device)
    yield kernels.logits_gradient, (r(3, 4099), wide(3, 1), wide(3, 1), target, wide(3, 1), dtype)


def exact(item):
    if isinstance(item, torch.dtype):
        return torch.float64
    return item.double() if isinstance(item, torch.Tensor) and item.is_floating_point() else item


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def check(dtype, device="cpu"):
    """Returns the operators that it checked."""
    for op, args in cases(dtype, device):
        before = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
        for got, wanted in zip(listed(op(*args)), listed(kernels.REFERENCES[op](*map(exact, args))), strict=True):
            rounding = max(torch.finfo(got.dtype).eps, 2e-5)
            torch.testing.assert_close(
                got.double(), wanted, rtol=rounding, atol=2e-5, msg=lambda m, op=op: f"{op}: {m}"
            )
        assert all(torch.equal(a, b) for a, b in zip(args, before, strict=True) if isinstance(a, torch.Tensor))
    return {str(op) for op, _ in cases(dtype, device)}


def route(dtype, device="cpu"):
    """What the kernels give for a run of the slots, on odd sizes and strides, and what they should."""
    from autopar_kernels.routing import combine_, permute

    x, slots = torch.randn(5, 2063, device=device).to(dtype)[:, 1::2], torch.randperm(15, device=device).view(5, 3) - 1
    tokens, gates = torch.tensor([4, 0, 0, 2, 3, 1, 4], device=device), torch.rand(3, 5, device=device).T
    found, wanted = [permute(x, tokens)], [x[tokens]]
    for weights in (gates, None):
        combine_(total := x.float().contiguous(), wanted[0], slots, 4, weights)
        shares = ((slots >= 4) & (slots < 11)) * (1 if weights is None else weights)
        found.append(total)
        wanted.append(x.float() + (wanted[0][(slots - 4).clamp(0, 6)].float() * shares[..., None]).sum(1))
    return found, wanted


def choose(dtype, device="cpu"):
    """Both products of the chosen experts, and what they should be. The expert that nobody chooses is all NaN."""
    from autopar_kernels.experts import times_chosen

    def normal(*shape):
        return (torch.randn(shape, device=device) / 4).to(dtype)

    choices, gates = torch.tensor([[2, 0], [-1, 2], [4, 3]], device=device), torch.rand(3, 2, device=device)
    x, up, down, biases = normal(3, 530), normal(4, 11, 530).mT, normal(4, 11, 37), normal(4, 37)
    up[1] = down[1] = biases[1] = torch.nan
    own, is_chosen = choices.clamp(0, 3), ((choices >= 0) & (choices < 4))[..., None]
    hidden = (torch.einsum("td,tcdw->tcw", x.float(), up.float()[own]) * is_chosen).to(dtype)
    rows = torch.einsum("tcd,tcdw->tcw", hidden.float(), down.float()[own]) + biases[own]
    found = times_chosen(x, up, None, choices), times_chosen(hidden.flatten(0, 1), down, biases, choices, gates)
    return found, (hidden.flatten(0, 1), (rows * is_chosen * gates[..., None]).sum(1).to(dtype))


def multiply(dtype, device="cpu"):
    """Rows times weights of odd sizes, either way round and in two dtypes, and what that should be."""
    from autopar_kernels.linears import times_each

    def normal(*shape):
        """In float32, with values that 16 bits hold, as the interpreter rounds to those in a way of its own."""
        return (torch.randn(shape, device=device) / 8).bfloat16().float()

    weights, biases = (
        [normal(37, 300).T, normal(300, 64).to(dtype), normal(300, 1)],
        [normal(74)[::2], normal(64), normal(1)],
    )
    found, wanted = [], []
    for x, own in ((normal(1, 300).to(dtype), []), (normal(300, 19).to(dtype).T, biases)):
        found += times_each(x, weights, own)
        wanted += [(x.double() @ w.double() + b).to(dtype) for w, b in zip(weights, own or [0] * 3, strict=True)]
    return found, wanted


def decode(dtype, device="cpu"):
    """Over many spans, some with nothing to see, an odd width, and queries that see different keys."""
    from autopar_kernels.decoding import attend

    q, (k, v) = (
        torch.randn(2, 6, 2, 24, device=device).to(dtype),
        torch.randn(2, 2, 1, 2200, 24, device=device).to(dtype),
    )
    positions = torch.arange(2200, device=device)
    visible = (positions >= torch.tensor([[[0]], [[70]]], device=device)) & (positions < positions[2140:2142, None])
    wanted = F.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), visible[:, None], scale=0.3, enable_gqa=True
    )
    return attend(q, k, v, visible, 0.3)[0].float(), wanted


def attend(dtype, width, kind, queries=300, keys=300, device="cpu"):
    """Both passes of the attention kernel, and of plain operators in float64."""

    def normal(heads, tokens):
        return torch.randn(2, tokens, heads, width, device=device).to(dtype).transpose(1, 2)

    query, key = (torch.arange(count, device=device)[None, :, None] for count in (queries, keys))
    rows = torch.tensor([[[keys]], [[keys // 2 + 3]]], device=device)
    marks = {
        "padded": (query * 0, (key >= rows).long()),
        "window": (torch.cat([query, 270 - query], -1) - 2**40, torch.cat([key, -key], -1) - 2**40),
        "documents": tuple(torch.cat([x // 290, -(x // 290)], -1) for x in (query, key)),
        "stripes": (query * 0, key // 128 % 2),
        "blind in the middle": (torch.where(query == 140, -1, query // 128), key // 128),
    }.get(kind, (None, None))
    draws = torch.rand(2, 2, queries, device=device) if kind == "dropout" else None
    bias = torch.randn(1, 2, queries, keys, device=device).to(dtype) if kind == "bias" else None
    if bias is not None:
        bias[:, :, 1] = -torch.inf
    mask = (key.mT < query + 140)[None] & (key.mT != 300) if kind == "a dense mask" else None
    scoring = seeing(*marks, mask, kind in CAUSAL, width**-0.5)
    scoring = scoring._replace(bias=bias, draws=draws, dropout=0.3 * (draws is not None))
    if kind == "blind in the middle":
        scoring = scoring._replace(fill=-1e4, safe=False)
    tensors = normal(2, queries), normal(2, queries), normal(1, keys), normal(1, keys)
    found = tiles._BOTH_PASSES["tiles"](*tensors, scoring)
    wanted = tiles._BOTH_PASSES["plain attention"](*map(exact, tensors), scoring._replace(bias=exact(bias)))
    for ours, theirs in zip(found, wanted, strict=True):
        if theirs is not None:
            assert (ours - theirs).norm() <= max(1e-5, 2 * torch.finfo(dtype).eps) * theirs.norm()


CAUSAL = ("padded", "documents", "dropout")
ATTENTIONS = (*CAUSAL, "window", "stripes", "bias", "a dense mask", "blind in the middle")
