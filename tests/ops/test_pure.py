"""Another library's kernel, wrapped as flash-attn wraps its own: its backward writes to tensors that it is given."""

import torch
from torch import Tensor, nn

import autopar
from autopar.testing import check_rules
from tests.models import Lambda
from tests.parity import assert_same_step, pair, rules_restored


@torch.library.custom_op("tests::scan", mutates_args=())
def scan(x: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return (x.cumsum(1) * scale).sin(), x.cumsum(1)


@torch.library.custom_op("tests::scan_backward", mutates_args=("dx", "unused"))
def scan_backward(grad: Tensor, sums: Tensor, dx: Tensor, unused: Tensor | None, scale: float = 1.0) -> Tensor:
    dx.copy_((grad * (sums * scale).cos() * scale).flip(1).cumsum(1).flip(1))
    return grad.sum(1)


scan.register_fake(lambda x, scale: (torch.empty_like(x), torch.empty_like(x)))
scan_backward.register_fake(lambda grad, *_: grad.sum(1))


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, sums = scan(x, 0.5)
        ctx.save_for_backward(sums)
        return y

    @staticmethod
    def backward(ctx, grad):
        wide = grad.new_empty(*grad.shape[:-1], 2 * grad.size(-1))
        scan_backward(grad, *ctx.saved_tensors, dx := wide[..., : grad.size(-1)], None, 0.5)
        return dx


def with_and_without_rules():
    def step():
        compiled, plain = pair(Lambda(lambda m, x: Scan.apply(m.f(x)), f=nn.Linear(6, 6).double()))
        assert_same_step(compiled, plain, torch.randn(4, 5, 6).double())
        assert not compiled.plan.plain
        return [node.splits != (None,) for r in compiled.plan.regions for node in r.nodes if "scan" in node.name]

    with rules_restored():
        without = step()
        autopar.register_rule(scan)(lambda *_: "b _ d -> b _ d, b _ d")
        autopar.register_rule(scan_backward)(lambda *_: "b _ d, b _ d, b _ d, _ -> b d, b _ d")
        assert len(check_rules(Scan.apply, torch.randn(6, 5, 6).double().requires_grad_())) >= 4
        return without, step()


def test_it_runs_whole_and_splits_once_it_has_rules(two):
    assert two.run(with_and_without_rules)[0] == ([False, False], [True, True])
