"""Operators whose arguments, decompositions or views are unusual."""

import pytest
import torch

from tests.models import Lambda
from tests.parity import assert_same_step, pair


@torch.library.custom_op("tests::running_sum", mutates_args=())
def running_sum(x: torch.Tensor, *, layout: str = "rows", dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return x.cumsum(0 if layout == "rows" else 1, dtype=dtype)


running_sum.register_fake(lambda x, *, layout="rows", dtype=torch.float64: torch.empty_like(x, dtype=dtype))

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

CASES = {
    "a library's `layout`": lambda x: x * running_sum(x.detach(), layout="columns", dtype=x.dtype),
    "a library's default dtype": lambda x: x * running_sum(x.detach()),
    "a triangle's indices": lambda x: (x @ x.T)[tuple(torch.triu_indices(4, 4, 1))],
    "evenly spaced integers": lambda x: x[:, torch.linspace(4.3, 1, 50, dtype=torch.long)],
}


@pytest.mark.parametrize("case", CASES)
def test_it_compiles_and_agrees(case):
    compiled, plain = pair(Lambda(lambda m, x: CASES[case](m.weight), weight=torch.nn.Parameter(torch.randn(4, 6))))
    assert_same_step(compiled, plain, torch.ones(1))
    assert compiled.plan and not compiled.plan.plain


def test_a_model_may_compute_nothing():
    compiled, plain = pair(Lambda(lambda _, rows: torch.broadcast_shapes((rows, 1), (3,))))
    assert compiled(2) == plain(2)


@pytest.mark.parametrize("end", [lambda x: x.relu().to_sparse(), lambda x: flash(*[x[None, None]] * 3)])
def test_a_result_that_no_graph_gives(end):
    compiled, plain = pair(Lambda(lambda m, x: end(m.layer(x)), layer=torch.nn.Linear(6, 6)))
    x = torch.randn(4, 6)
    torch.testing.assert_close(compiled(x), plain(x))
