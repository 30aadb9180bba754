"""Calls of each kernel, on odd sizes and strides. Checked in a process of their own, under Triton's interpreter."""

import torch

import autopar_kernels as kernels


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
