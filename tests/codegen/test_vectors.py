"""What stands in for operators on a few rows gives their results."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from autopar import _torch
from autopar.codegen.backend.cpu.vectors import FEW_ROWS
from autopar.ops import attention
from autopar.ops.packing import multiplied, pack, packed_mm, unpack

aten = torch.ops.aten


def few_queries():
    """The first row sees some keys, and the second none."""
    k, v = torch.randn(2, 2, 2, 16, 8)
    marks = torch.tensor([9, 4, -1, -1]).view(2, 2, 1), torch.arange(16).view(1, 16, 1)
    return torch.randn(2, 6, 2, 8), k, v, *marks, None, False, 0.3


CASES = {
    aten.mm.default: lambda: (torch.randn(3, 256), torch.randn(515, 256).T),
    aten.addmm.default: lambda: (torch.randn(512), torch.randn(1, 256), torch.randn(512, 256).T),
    packed_mm: lambda: (None, torch.randn(2, 128), pack(torch.randn(8, 128), "int8", 64), True, "int8"),
    attention: few_queries,
}


@pytest.mark.parametrize("op", FEW_ROWS, ids=str)
def test_it_agrees_with_the_operator(op):
    torch.manual_seed(0)
    arguments = CASES[op]()
    torch.testing.assert_close(FEW_ROWS[op](*arguments), op(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("definition", [FEW_ROWS[packed_mm], multiplied], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("format", "block"), [("nf4", 16), ("nf4", 64), ("bnb_fp4", 64), ("int8", 32), ("float8", 64)])
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("length", [3, 40])
def test_a_packed_weight_multiplies_as_the_dense_one(definition, format, block, transposed, length):
    weight = pack(torch.randn(length, 128), format, block)
    dense = unpack(weight, format, torch.float32)
    dense = dense.T if transposed else dense
    bias, x = torch.randn(dense.size(1)), torch.randn(2, len(dense))
    torch.testing.assert_close(definition(bias, x, weight, transposed, format), x @ dense + bias, atol=1e-4, rtol=1e-4)


def test_codes_that_spell_a_nan_or_a_denormal_pass_through_inductor():
    x, weight = torch.randn(1, 64), pack(torch.randn(64, 64), "int8", 64)
    weight[..., :12] = torch.tensor([0x7F800001, -1, 1], dtype=torch.int32).view(torch.uint8)

    def both_ways(op):
        return lambda x, weight: [op(None, x, weight, transposed, "int8") for transposed in (True, False)]

    compiled = _torch.compile_boxed(make_fx(both_ways(FEW_ROWS[packed_mm]))(x, weight), [x, weight])
    torch.testing.assert_close(list(compiled([x, weight])), both_ways(packed_mm)(x, weight), atol=1e-4, rtol=1e-4)
